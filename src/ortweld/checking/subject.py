"""A model that is to be checked, and what is known about it."""

from __future__ import annotations

import copy
import mmap
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortweld.checking.feeds import Feed
from ortweld.checking.runners import running
from ortweld.customops.library import import_onnxruntime, require_cuda
from ortweld.customops.schemas import TARGET_KEY
from ortweld.errors import ModelError, OptionError
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.files import LoadedModel, PathLike, load, protos
from ortweld.rewriter.files.weights import Extent
from ortweld.rewriter.fixed_inputs import FixedInputs
from ortweld.rewriter.options import Options
from ortweld.rewriter.repairs import REPAIRED_KEY, confirmed_nodes, repaired
from ortweld.rewriter.report import Report
from ortweld.rewriter.targets import TARGETS

_LARGE_WEIGHT = 2**20


@dataclass(frozen=True)
class Analysis:
    """A private copy with its functions inlined, to trace indices and conditions in."""

    model: ir.Model
    facts: Facts
    whole: bool
    """If not, the model is one that onnx-ir cannot hold, and this is only its inputs."""
    pinned: Feed
    """The inputs that the model takes and its rewrite no longer does. They are constants here."""

    @staticmethod
    def of(loaded: LoadedModel, rewritten: onnx.ModelProto) -> Analysis:
        whole = protos.unrepresentable(loaded.proto) is None
        proto = copy.deepcopy(loaded.proto) if whole else _inputs_only(loaded.proto)
        model = LoadedModel(proto, loaded.label, loaded.weight_files).to_ir()
        for function in model.functions.values():
            shared = function.opset_imports.keys() & model.opset_imports.keys()
            function.opset_imports.update({key: model.opset_imports[key] for key in shared})
        pinned = _fix_inputs_like(model, rewritten)
        for value in model.graph.inputs:
            _name_dimensions(value)
        with running():
            if model.functions:
                InlinePass()(model)
            return Analysis(model, Facts(model), whole, pinned)


def _name_dimensions(value: ir.Value) -> None:
    """One without a name becomes `x[0]`, which `--dim` can set."""
    if value.shape is None:
        return
    value.shape = shape = value.shape.copy()
    for axis, dim in enumerate(shape):
        if dim < 0 if isinstance(dim, int) else not dim.value:
            shape[axis] = f"{value.name}[{axis}]"


def load_lightly(source: PathLike | bytes, spill: Path) -> LoadedModel:
    """With its large weights moved to the file `spill`. A check makes many copies of a model."""
    loaded = load(source)
    with spill.open("wb") as stream:
        for tensor in loaded.proto.graph.initializer:
            if len(data := tensor.raw_data) < _LARGE_WEIGHT:
                continue
            stream.write(bytes(-stream.tell() % mmap.PAGESIZE))
            Extent(spill, stream.tell(), len(data)).assign_to(tensor)
            stream.write(data)
            tensor.ClearField("raw_data")
    # Protobuf frees nothing until the whole message goes.
    return replace(loaded, proto=copy.deepcopy(loaded.proto))


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def repaired_like(loaded: LoadedModel, rewritten: onnx.ModelProto) -> tuple[LoadedModel, list[str]]:
    """With the repairs that the rewritten model has had, in standard ops, and what they were."""
    own = metadata_of(loaded.proto)
    metadata = metadata_of(rewritten)
    if REPAIRED_KEY not in metadata or metadata[REPAIRED_KEY] == own.get(REPAIRED_KEY):
        return loaded, []
    # A file that ortweld wrote is repaired only on request.
    is_requested = True if TARGET_KEY in own else None
    # Without the scatter rule, a repair takes the spelling that stock can run.
    options = Options(repair=is_requested, repair_nodes=confirmed_nodes(metadata), skip=["scatter"])
    report = Report("cpu")
    try:
        model = repaired(loaded.to_ir(), options, report)
    except OptionError as error:
        raise ModelError(f"--repair-node was used on another model: {error}") from error
    return replace(loaded, proto=ir.to_proto(model)), report.repairs


def _fix_inputs_like(model: ir.Model, rewritten: onnx.ModelProto) -> Feed:
    fixed = FixedInputs.recorded_in(metadata_of(rewritten))
    try:
        changes = fixed.apply(model)
    except OptionError as error:
        raise ModelError(f"--pin or --shape was used on another model: {error}") from error
    constants = (
        (name, model.graph.initializers.get(name)) for name in changes if name in fixed.pin
    )
    return {name: v.const_value.numpy() for name, v in constants if v and v.const_value is not None}


def target_of(model: onnx.ModelProto, requested: str | None) -> str:
    """Where to run: as asked, else on the provider that the model was rewritten for."""
    stated = metadata_of(model).get(TARGET_KEY, "cpu")
    target = Options(target=requested or (stated if stated in TARGETS else "cpu")).target
    import_onnxruntime()
    if target == "cuda":
        require_cuda()
    return target


def _inputs_only(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    defaults = {t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    inputs = [value for value in graph.input if value.name not in defaults]
    return onnx.helper.make_model(onnx.helper.make_graph([], "inputs", inputs, []))
