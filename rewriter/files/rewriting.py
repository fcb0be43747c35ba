"""Rewriting a model that is a file, or is already in memory."""

from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import onnx
import onnx_ir as ir

from ortweld.errors import ModelError, first_cause
from ortweld.rewriter.files import other_tools, protos, weights
from ortweld.rewriter.files.loading import LoadedModel, PathLike, load
from ortweld.rewriter.files.saving import save, superseded_weights
from ortweld.rewriter.options import Options
from ortweld.rewriter.pipeline import Result, rewrite_ir
from ortweld.rewriter.report import Report
from ortweld.rewriter.running import Progress


@overload
def rewrite(
    model: onnx.ModelProto, target: str = ..., **options: Any
) -> Result[onnx.ModelProto]: ...
@overload
def rewrite(model: ir.Model, target: str = ..., **options: Any) -> Result[ir.Model]: ...
def rewrite(model: onnx.ModelProto | ir.Model, target: str = "cpu", **options: Any) -> Result[Any]:
    """Rewrite a model for a provider. `Options` lists the keyword arguments.

    The result's model has the type that was given, and the argument is left untouched.
    """
    settings = Options(target=target, **options)
    if isinstance(model, ir.Model):
        graphs = model.graphs()
        tensors = (value.const_value for graph in graphs for value in graph.initializers.values())
        is_external = any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
        return rewrite_ir(model, _keeping_weights(settings) if is_external else settings)
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"expected an onnx.ModelProto or onnx_ir.Model, not {type(model).__name__}")
    return rewrite_loaded(LoadedModel.copied(model), settings)


def rewrite_file(
    source: PathLike, destination: PathLike, target: str = "cpu", **options: Any
) -> Report:
    """Rewrite a model of any size. The destination is replaced whole or not at all."""
    settings = Options(target=target, **options)
    loaded = load(source)
    result = rewrite_loaded(loaded, settings, will_be_saved=True)
    files = save(result.model, destination, loaded.weight_files)
    result.report.warnings += leftover_warnings(files)
    return result.report


def rewrite_loaded(
    loaded: LoadedModel,
    options: Options,
    progress: Progress = lambda stage: None,
    *,
    will_be_saved: bool = False,
) -> Result[onnx.ModelProto]:
    """If no rule applies, the result's model is the loaded proto itself.

    Only `save` can take a result that `will_be_saved`, since it still has weights to lay out.
    """
    if not will_be_saved and weights.external_tensors(loaded.proto):
        options = _keeping_weights(options)
    if not options.changes_meaning and (what := protos.unrepresentable(loaded.proto)):
        warning = f"the model holds {what}, which the rewriter would lose, so no rule ran"
        return Result(loaded.proto, Report(options.target, warnings=[warning]))
    if options.standard_ops:
        other_tools.require_definitions(loaded.proto, loaded.label)
    names = [(tensor, tensor.name) for tensor in protos.tensors(loaded.proto)]
    try:
        result = rewrite_ir(loaded.to_ir(), options, progress)
        changed = result.report.changed
        if other_tools.has_merged_definitions(loaded.proto):
            result.report.needs_library = result.report.needs_library_before_1_27 = True
            result.report.warnings.append(
                f"its custom nodes no longer each have their own definition. {other_tools.ADVICE}"
            )
        return Result(ir.to_proto(result.model) if changed else loaded.proto, result.report)
    except ModelError as error:
        if other_tools.is_rewritten(loaded.proto):
            other_tools.add_advice(error)
        raise
    except ir.serde.SerdeError as error:
        raise ModelError(f"{loaded.label} is malformed: {first_cause(error)}") from error
    finally:
        for tensor, name in names:
            if tensor.name != name:
                tensor.name = name


def _keeping_weights(options: Options) -> Options:
    """For a result that goes on reading the original's weights file."""
    return replace(options, skip=(*options.skip, "layout"))


def leftover_warnings(files: list[Path]) -> list[str]:
    return [
        f"the output no longer uses {file.name!r}: delete it unless another model does"
        for file in superseded_weights(files)
    ]
