"""A float64 run as the judge: a result must be about as near to it as stock's is."""

import copy
from functools import cache

import numpy as np
from onnx import helper, numpy_helper

from ortweld.checking import reference
from ortweld.rewriter.files import protos
from random_graphs.builder import F16, F32, F64

TIMES_STOCKS_ERROR, LAST_BITS = 10, 16
MASKED = 1e8
"""Beyond this a value is a mask's, and says nothing about the error of its neighbours."""
NEAR_OVERFLOW = 1e36
"""A sum of masks' values that is this large may overflow on the way, in another order."""
# Their sums may be taken in any order, and stock's may happen to be exact.
SUMMING_OPS = {
    *("MatMul", "Gemm", "Conv", "Einsum", "Softmax", "Sum"),
    *("LayerNormalization", "RMSNormalization", "BatchNormalization"),
    *("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"),
}


def in_float64(model):
    model = copy.deepcopy(model)
    graphs = [model.graph]
    for node in protos.nodes(model):
        graphs += protos.subgraphs(node)
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i in (F32, F16):
                attribute.i = F64
            widen(attribute.t)
        if node.op_type == "ConstantOfShape" and not node.attribute:
            zero = numpy_helper.from_array(np.zeros(1))
            node.attribute.append(helper.make_attribute("value", zero))
    for graph in graphs:
        del graph.value_info[:]
        for tensor in graph.initializer:
            widen(tensor)
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type in (F32, F16):
                value.type.tensor_type.elem_type = F64
    return model


def widen(tensor):
    if tensor.data_type in (F32, F16):
        array = numpy_helper.to_array(tensor).astype(np.float64)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def float64_run(model, feed):
    """It runs when first asked, since most results equal stock's."""

    @cache
    def run():
        wide = {name: x.astype("f8") if x.dtype.kind == "f" else x for name, x in feed.items()}
        with np.errstate(all="ignore"):
            return reference.NodeByNode(in_float64(model)).run(wide)

    return run


def may_differ(node, habit, provider):
    """Whether docs/numerics.md lets the node's result differ from stock's on such data."""
    reductions = {each.s for each in node.attribute if each.name == "reduction"}
    is_sum = node.op_type in SUMMING_OPS or (provider == "cuda" and b"add" in reductions)
    # Stock may erase a NaN in these.
    is_extreme = node.op_type in ("ReduceMax", "ReduceMin") or reductions & {b"max", b"min"}
    return (is_sum and habit in ("offset", "masks")) or (is_extreme and habit != "offset")


def after_one_hot_products(model):
    """Stock spreads a NaN through all their rows, so what it counts or picks later may differ."""
    makers = {name: node for node in protos.nodes(model) for name in node.output}

    def is_one_hot(name):
        maker = makers.get(name)
        if maker and maker.op_type in ("Cast", "Transpose"):
            return is_one_hot(maker.input[0])
        return maker and maker.op_type in ("OneHot", "Equal")

    return downstream(model, lambda node: node.op_type == "MatMul" and is_one_hot(node.input[0]))


def downstream(model, test):
    """The names in the main graph whose values pass through a node that meets the test."""
    functions = {function.name: function for function in model.functions}

    def inside(node):
        yield node
        bodies = [*protos.subgraphs(node), *filter(None, [functions.get(node.op_type)])]
        for child in (child for body in bodies for child in body.node):
            yield from inside(child)

    found = set()
    for node in model.graph.node:
        if any(test(each) or found.intersection(each.input) for each in inside(node)):
            found.update(node.output)
    return found


def inaccuracy(ours, stocks, exact, epsilon, is_reordered=False):
    """What is wrong with `ours`, if anything. `stocks` are the results of stock's runs."""
    if ours.shape != stocks[0].shape:
        return f"has the shape {ours.shape}, not {stocks[0].shape}"
    ours = ours.astype(np.float64)
    stocks = np.array(stocks, np.float64)
    if np.allclose(ours, stocks[0], rtol=epsilon, atol=0, equal_nan=True):
        return None
    exact = np.asarray(exact(), np.float64)
    is_infinite = np.isinf(exact) & (stocks == exact).all(0)
    if (ours != exact)[is_infinite].any():
        return f"is {ours[is_infinite].tolist()}, where it must be infinite"
    is_finite = np.isfinite(exact) & np.isfinite(stocks).all(0)
    if is_reordered:
        is_finite &= ~(np.isinf(ours) & (np.abs(exact) > NEAR_OVERFLOW))
    is_masked = np.abs(exact) > MASKED
    for group in (is_finite & is_masked, is_finite & ~is_masked):
        error = np.abs(ours[group] - exact[group]).max(initial=0)
        stocks_error = np.abs(stocks[:, group] - exact[group]).max(initial=0)
        scale = np.abs(exact[group]).max(initial=1)
        if not error <= TIMES_STOCKS_ERROR * stocks_error + LAST_BITS * epsilon * scale:
            return f"is off by {error:.3g}, and stock's by {stocks_error:.3g}"
    return None
