"""Adds the models that tests/frozen lacks: python tests/freeze.py

A frozen model is a promise that later releases run it, so this never replaces one.

It must run with the release that makes the promise. The released rewriter cannot be made to write
every feature that the manual describes and the library runs, so the custom nodes of the models
named `by_hand_*` are written out in tests/format_1. Their results too are the released library's.
"""

from pathlib import Path

import numpy as np
import onnx
from format_1 import chains as chain_sources
from format_1 import programs, rows, scatters
from format_1.sources import Source
from harness import floats, indices, parse, run_kernels, weld
from kernels import test_attention as attention
from kernels import test_products as products
from kernels import test_scatter_kernels as scatter
from rules import test_algebra as algebra
from rules import test_chains as chains
from rules import test_device_if as gates
from rules import test_fusion as fusion
from rules import test_heavy_branches as heavy
from rules import test_message_passing as passing
from rules import test_narrow_types as narrow
from rules import test_rows_rule as row_rule

FROZEN = Path(__file__).with_name("frozen")


def one_for_each_op():
    """name -> (model, feed, rewrite options)"""
    table = {"d": floats(4, 2), "i": indices(4, 9, 1), "u": floats(9, 2)}
    graph = {
        name: x if name == "x" else x[:90] for name, x in passing.graph_feed(2, 3, (2, 1)).items()
    }
    pair = {"x": floats(9), "w": floats(9, seed=1)}
    condition = {"x": floats(3, 4), "w": floats(4), "limit": np.array(0, np.float32)}
    plain = parse(
        """(float[R,2] d, int64[E,1] i, float[E,2] u) => (float[R,2] y) {
            s = Shape(u) ix = Expand(i, s) y = ScatterElements<reduction = "add">(d, ix, u)
        }"""
    )
    network, network_feed, _ = narrow.small_network()
    angles = {name: products.whole(1, 4, 10, seed=k) for k, name in enumerate(("cos", "sin"))}
    image = {"x": products.whole(2, 3, 7, 9)}
    convolution = products.model_of(
        image,
        "c = Conv<pads = [0, 1, 2, 3], strides = [2, 1], dilations = [1, 2]>(x, w, b) y = Relu(c)",
        4,
        w=products.whole(8, 3, 2, 3),
        b=products.whole(8),
    )
    return {
        "scatter_elements": (scatter.elements_model(table, "mean"), table, {}),
        "scatter_nd": (scatter.nd_model(table, "max"), table, {}),
        "aggregate_sum": (plain, table, {}),
        "aggregate_mean": (
            passing.layer(graph, f"{passing.MESSAGES['leaky'][0]} {passing.MEAN}"),
            graph,
            {},
        ),
        "group": (passing.two_layers(graph), graph, {}),
        "segment_softmax": (passing.layer(graph, passing.SOFTMAX, "float[E,2,1] y"), graph, {}),
        "rows_attention": (row_rule.layer(row_rule.ATTENTION), row_rule.feed_of(edges=60), {}),
        "rows_planned": (row_rule.two_layers(), row_rule.feed_of(edges=60), {}),
        "rows_products": (algebra.interaction(), algebra.graph_feed(edges=60), {}),
        "rows_norm": (chains.model_of(chains.NORMS["rms"]), {"x": floats(2, 3, chains.C)}, {}),
        "device_if": (gates.gated("nested"), next(gates.feeds()), {"target": "cuda"}),
        "device_if_known_shapes": (gates.gated("nested"), next(gates.feeds()), {"target": "cuda"}),
        "fused_where": (parse(fusion.NESTED), pair, {}),
        "fused_if": (fusion.reduced_condition("If", keepdims=1), condition, {}),
        "conditional": (
            heavy.branching("uneven", "If", 8),
            next(heavy.feeds(8)),
            {"target": "cuda"},
        ),
        "dense": (network, network_feed, {}),
        "tiled_attention": (parse(attention.ATTENTION), attention.attention_feed(5, 7), {}),
        "tiled_rotation": (
            parse(attention.ROTATION),
            angles | {"x": products.whole(2, 4, 3, 10)},
            {},
        ),
        "tiled_convolution": (convolution, image, {}),
        "imitated": (network, network_feed, {"imitate": "bf16"}),
    }


def sources():
    for name, parts in one_for_each_op().items():
        yield name, Source(*parts)
    for module in (programs, rows, scatters, chain_sources):
        yield from module.sources()


def stored(array):
    """NumPy's files cannot hold the types of ml_dtypes, and float32 holds them exactly."""
    is_numpys = array.dtype.type.__module__ == "numpy"
    return array if is_numpys else array.astype(np.float32)


def freeze(name, source):
    model = source.model
    if source.options is not None:
        options = dict(source.options)
        model = weld(model, options.pop("target", "cpu"), **options)
    arrays = {value.name: source.feed[value.name] for value in model.graph.input}
    results = run_kernels(model, arrays, "cpu")
    for value, result in zip(model.graph.output, results, strict=True):
        arrays[value.name] = result
    onnx.save(model, FROZEN / f"{name}.onnx")
    np.savez_compressed(FROZEN / f"{name}.npz", **{key: stored(x) for key, x in arrays.items()})


if __name__ == "__main__":
    for name, source in sources():
        if not (FROZEN / f"{name}.onnx").exists():
            freeze(name, source)
