"""What must hold of a rewritten model, and shrinking a test of which it does not."""

import copy
import os
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest import mock

import harness
import numpy as np
import onnx
import onnxruntime as ort

import ortweld
from ortweld.checking import reference, runners
from ortweld.checking.runners import RunError
from ortweld.customops.library import PROVIDERS
from ortweld.customops.schemas import DOMAIN, NESTING_OPS
from ortweld.rewriter.files import protos
from random_graphs import accuracy
from random_graphs.builder import BF16, F16, F64, I32, I64
from random_graphs.generator import Recipe, generate, smaller

ROUNDING = {BF16: 2**-7, F16: 2**-10}


class Failure(AssertionError):
    def __init__(self, stage, detail):
        super().__init__(f"{stage}: {detail}")
        self.stage = stage


@contextmanager
def stage(name):
    try:
        yield
    except Exception as error:
        raise Failure(name, f"{type(error).__name__}: {error}") from error


def unoptimized(model):
    options = runners.quiet_options(threads=1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    with runners.running():
        session = ort.InferenceSession(model.SerializeToString(), options, [PROVIDERS["cpu"]])
    return by_name(session)


def by_name(session):
    names = [output.name for output in session.get_outputs()]

    def run(feed):
        with runners.running():
            return dict(zip(names, session.run(names, feed), strict=True))

    return run


def types_in(case):
    """Some patterns bring inputs of a type of their own."""
    return {*case.types, *(value.type.tensor_type.elem_type for value in case.model.graph.input)}


def mismatch(case, expected, actual):
    rounding = max(ROUNDING.get(dtype, 2**-18) for dtype in types_in(case))
    for tensor, (name, wanted) in zip(case.outputs, expected.items(), strict=True):
        found = actual[name]
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}"
        tolerance = 0 if tensor.exact else 8 * rounding * max(tensor.bound, 4)
        if not np.allclose(found.astype("f8"), wanted.astype("f8"), 0, tolerance, equal_nan=True):
            return f"{name} is {found.tolist()}, not {wanted.tolist()}"
    return None


def answers(case, provider):
    """(feed, outputs) for each data set that the original has an undisputed answer to."""
    try:
        if BF16 not in case.types:
            return stock_answers(case, provider)
    except RunError as error:
        if not error.is_missing_kernel:
            return []
    # What stock makes of a stale or loose declaration is not known without it.
    ranks = [len(value.type.tensor_type.shape.dim) for value in case.model.graph.input]
    feeds = [feed for feed in safe_feeds(case) if [x.ndim for x in feed.values()] == ranks]
    if provider == "cuda":
        feeds = [feed for feed in feeds if not fails_on_stock_cuda(case, feed)]
    run, found = reference.NodeByNode(case.model).run, []
    for feed in () if case.is_stale else feeds:
        with suppress(RunError):
            found.append((feed, run(feed)))
    return found


def safe_feeds(case):
    """Stock's Einsum can divide by an empty size, which ends the process.

    A Max of shapes does not broadcast to 0, and stock then leaves half of the indices unset.
    """
    nodes = list(protos.nodes(case.model))
    shapes = {node.output[0] for node in nodes if node.op_type == "Shape"}
    has_max = any(node.op_type == "Max" and node.input[0] in shapes for node in nodes)
    joins_indices = has_max and any(node.op_type in ("GatherND", "ScatterND") for node in nodes)
    if not joins_indices and all(node.op_type != "Einsum" for node in nodes):
        return case.feeds
    return [feed for feed in case.feeds if all(x.size for x in feed.values())]


def fails_on_stock_cuda(case, feed):
    """There a standard node may fail: a reduction or a norm of nothing, or a ScatterND of
    integers or doubles."""
    ops = {node.op_type for node in protos.nodes(case.model)}
    keeps_scatters = "scatter" in case.options.get("skip", ()) or "standard_ops" in case.options
    if keeps_scatters and "ScatterND" in ops and not {I32, I64, F64}.isdisjoint(types_in(case)):
        return True
    may_be_empty = "Loop" in ops or any(x.size == 0 for x in feed.values())  # as a bag may be
    return any(op.startswith(("Reduce", "BatchNorm")) for op in ops) and may_be_empty


def fails_on(case, feed, provider):
    """Whether stock fails on the original, for another cause than a missing kernel."""
    run = None
    with suppress(RunError):
        run = runners.on_stock(case.model, provider)
        run(feed)
        return False
    with suppress(RunError):
        run = run or unoptimized(case.model)
    return run is not None


def stock_answers(case, provider):
    """Stock's optimizer has faults of its own, and trusts some stale declarations."""
    plain, optimized, found = unoptimized(case.model), runners.on_stock(case.model, provider), []
    for feed in safe_feeds(case):
        try:
            expected = plain(feed)
            if not mismatch(case, expected, optimized(feed)):
                found.append((feed, expected))
        except RunError as error:
            if error.is_missing_kernel:
                raise
    return found


def lacks_stock_cuda_kernel(model):
    """Its ScatterND reduces few types, and its Cast does not saturate bf16 to float8."""
    nodes = list(protos.nodes(onnx.ModelProto(functions=model.functions)))
    return casts_to_float8(nodes) or any(node.op_type == "ScatterND" for node in nodes)


def casts_to_float8(nodes):
    types = {each.i for node in nodes for each in node.attribute if each.name == "to"}
    return not types.isdisjoint({onnx.TensorProto.FLOAT8E4M3FN, onnx.TensorProto.FLOAT8E5M2})


def blind_spots(model):
    """The checker misses stale sizes after a Loop, and beside an op that it does not know."""
    return sum(n.op_type == "Loop" or n.domain == "com.microsoft" for n in protos.nodes(model))


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def compare(name, case, known, load):
    """Gives what it loaded."""
    with stage(f"{name}, loading"):
        run = load()
    for feed, expected in known:
        with stage(f"{name}, running"):
            actual = run(feed)
        if problem := mismatch(case, expected, actual):
            shapes = {key: x.shape for key, x in feed.items()}
            raise Failure(f"{name}, result", f"{problem} on {shapes}")
    return run


def may_hang(case):
    """On CUDA, stock has not come back from models that scatter a maximum or minimum of NaN."""
    settings = (each for node in protos.nodes(case.model) for each in node.attribute)
    return any(each.name == "reduction" and each.s in (b"max", b"min") for each in settings)


def check_wild_data(case, provider, run):
    """A run that stock finishes must finish, and be about as near to a float64 run."""
    has_halves = F16 in types_in(case)
    # A model for CUDA rounds float16 at each node, as stock does there.
    rounds_otherwise = has_halves and case.options["target"] != provider
    if BF16 in case.types or case.is_stale or "fast_math" in case.options or rounds_otherwise:
        return Counter()
    feed = case.wild_feed
    if not safe_feeds(replace(case, feeds=[feed])) or (provider == "cuda" and may_hang(case)):
        return Counter()
    try:
        stocks = [runners.on_stock(case.model, provider)(feed), unoptimized(case.model)(feed)]
    except RunError:
        return Counter()
    if any(x.shape != stocks[1][name].shape for name, x in stocks[0].items()):
        return Counter()  # a fault of stock's optimizer
    with stage("wild data, running"):
        actual = run(feed)
    exact = accuracy.float64_run(case.model, feed)
    unsure = accuracy.downstream(case.model, lambda n: accuracy.may_differ(n, case.habit, provider))
    if case.habit in ("garbage", "masks"):
        discrete = {name for name, x in stocks[0].items() if x.dtype.kind != "f"}
        unsure |= discrete & accuracy.after_one_hot_products(case.model)
    epsilon = ROUNDING[F16] if has_halves else 2**-23
    for tensor, name in zip(case.outputs, stocks[0], strict=True):
        if name in unsure and not tensor.is_judged:
            continue
        results = [each[name] for each in stocks]
        with suppress(RunError):  # a few ops have no float64 form
            problem = accuracy.inaccuracy(
                actual[name], results, lambda n=name: exact()[n], epsilon, name in unsure
            )
            if problem:
                raise Failure("wild data, result", f"with {case.habit}, {name} {problem}")
    return Counter(["wild data"])


def may_misjudge_sizes(case):
    """Stock takes an Einsum's sizes from its first operand, and may then refuse a bound output."""
    return any(node.op_type == "Einsum" for node in protos.nodes(case.model))


def check_capture(case, model, known):
    """On one data set, of arrays that NumPy has a type for and that have an address."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for output in model.graph.output:  # I/O binding enforces what may be stale
        output.type.tensor_type.ClearField("shape")
    for feed, expected in known:
        if all(x.size and x.dtype.kind in "biuf" for x in (*feed.values(), *expected.values())):
            with stage("capturing"):
                replay = harness.CapturedRun(model, feed, list(expected.values()))
                results = [replay(feed) for _ in range(4)][-1]
            if problem := mismatch(case, expected, dict(zip(expected, results, strict=True))):
                raise Failure("captured, result", problem)
            return


def check(recipe, provider):
    """Raises Failure, or gives what the test covered."""
    case = generate(recipe, provider)
    if not (known := answers(case, provider)):
        return Counter(["no answer"])
    with stage("rewriting"):
        result = ortweld.rewrite(case.model, **case.options)
    model, report = result.model, result.report
    keeps_bad_cast = provider == "cuda" and casts_to_float8(harness.all_nodes(model.graph))
    if not report.changed or keeps_bad_cast:
        known = [(feed, answer) for feed, answer in known if not fails_on(case, feed, provider)]
        if not known:
            return Counter(["no answer"])
    run = compare("kernels", case, known, lambda: runners.with_library(model, provider, threads=1))
    may_capture = provider == "cuda" and report.capture_blockers == []
    if may_capture and (report.changed or not may_misjudge_sizes(case)):
        check_capture(case, model, known)
    if not report.changed:
        return Counter(["unchanged"])
    covered = check_wild_data(case, provider, run)

    may_show_stale = case.is_stale and blind_spots(model) < blind_spots(case.model)
    if is_valid(case.model) and not report.needs_library and not may_show_stale:
        with stage("checker"):
            onnx.checker.check_model(model, full_check=True)
    with stage("rewriting again"):
        again = ortweld.rewrite(model, **case.options)
        assert again.model == model, again.report.applied
    custom = [node.op_type for node in protos.nodes(model) if node.domain == DOMAIN]
    if not set(custom).isdisjoint(NESTING_OPS) and provider == "cpu":
        compare("nested models", case, known, lambda: by_name(harness.session(model, threads=1)))
    if custom and "standard_ops" in case.options:
        raise Failure("standard ops", f"the model has {custom}")
    if "imitate" in case.options:
        if not report.needs_library:
            with stage("fallback, loading"):
                runners.on_stock(model, provider)
    elif custom:
        if report.needs_library:
            if case.options["target"] == "cuda" and lacks_stock_cuda_kernel(model):
                return Counter(["needs the library"])
            raise Failure("fallback", "the model is said to need the library")
        compare("fallback", case, known, lambda: runners.on_stock(model, provider))
        with stage("restoring"):
            restored = ortweld.restore(copy.deepcopy(model))
        compare("restored", case, known, lambda: runners.on_stock(restored, provider))
    return covered + Counter(["rewritten", *report.counts(), *set(custom)])


def shrink(recipe, provider, failure):
    """The smallest recipe found that fails at the same stage, and its failure."""
    for candidate in smaller(recipe, len(generate(recipe, provider).outputs)):
        try:
            check(candidate, provider)
        except Failure as other:
            if other.stage == failure.stage:
                return shrink(candidate, provider, other)
    return recipe, failure


def way_for(seed):
    """The kernels for bf16 that this processor would not choose get their turn too."""
    return mock.patch.dict(os.environ, ORTWELD_BF16=("amx", "float32", "emulated")[seed % 3])


def check_seed(seed, provider):
    """Like `check`, and a failure is shrunk and comes with its model."""
    with way_for(seed):
        try:
            return check(Recipe.of(seed), provider)
        except Failure as first:
            print(f"seed {seed} fails, and is being shrunk: {first}", flush=True)
            recipe, failure = shrink(Recipe.of(seed), provider, first)
    case = generate(recipe, provider)
    text = onnx.printer.to_text(case.model)
    raise AssertionError(f"seed {seed}: {failure}\n{recipe} {case.options}\n{text}") from failure
