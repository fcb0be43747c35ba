"""A whole test from a seed: a model, the options to rewrite it with, and data sets."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx
from onnx import helper

import ortweld
from random_graphs import (
    arithmetic,
    batches,
    choosing,
    control_flow,
    convolutions,
    experts,
    force_fields,
    ill_conditioned,
    loops,
    masks,
    networks,
    polynomials,
    recurrences,
    rows,
    scatters,
    spellings,
    tensors,
    term_lists,
)
from random_graphs.builder import BF16, BOOL, F16, F32, F64, I32, I64, MAX_SIZE, Model, Scope
from random_graphs.wild_data import HABITS, wild_feed


def step(scope):
    patterns, weights = zip(*PATTERNS.items(), strict=True)
    patterns[scope.random.choice(len(patterns), p=np.array(weights) / sum(weights))](scope)


# A rule's patterns go here, with how often each is drawn.
PATTERNS = {
    arithmetic.elementwise: 3,
    arithmetic.where_tree: 6,
    arithmetic.guarded_root: 1,
    arithmetic.times_reciprocal: 0.3,
    arithmetic.heavy_where: 5,
    arithmetic.linear: 2,
    arithmetic.conversion: 2,
    arithmetic.where_in_any_type: 1,
    arithmetic.float8_round_trip: 0.5,
    arithmetic.view: 3,
    arithmetic.shape_of_anything: 4,
    arithmetic.reshape_by_other_sizes: 0.3,
    arithmetic.window: 0.5,
    arithmetic.quantized: 2,
    arithmetic.contrib: 0.7,
    scatters.message_passing: 10,
    scatters.segment_softmax: 3,
    scatters.edge_scores: 2,
    rows.edge_function: 7,
    rows.attention: 2,
    rows.flattened_product: 1,
    rows.all_pairs: 1.5,
    rows.tiny_products: 1,
    batches.messages: 4,
    batches.tokens: 3,
    experts.grouped_products: 2,
    experts.picked_experts: 1,
    experts.weighted_picks: 0.5,
    experts.repeated_heads: 1.5,
    experts.expanded_index: 1,
    experts.chained_scatters: 1,
    choosing.samples: 2,
    choosing.selection: 2,
    force_fields.padded_sum: 2,
    force_fields.tensor_product: 3,
    force_fields.convolution_gradients: 1.5,
    force_fields.linear_by_degree: 0.5,
    force_fields.filters: 0.7,
    force_fields.joined_gradient: 0.7,
    force_fields.assigned: 1,
    force_fields.sum_of_scatters: 1.5,
    force_fields.stacked: 0.5,
    force_fields.norm_with_statistics: 0.5,
    force_fields.contraction: 0.5,
    force_fields.repeated_matrix: 0.7,
    force_fields.padded_rows: 0.5,
    polynomials.polynomial: 0.7,
    term_lists.listed_product: 2,
    term_lists.flattened_product: 0.5,
    networks.edge_network: 6,
    networks.neighbours: 3,
    networks.einsum: 3,
    networks.product_per_edge: 1,
    networks.projected_ends: 1,
    networks.small_matrices: 1,
    networks.gate: 1,
    tensors.lone_product: 1.5,
    tensors.attention: 4,
    tensors.rotation: 1,
    tensors.convolution: 2,
    convolutions.separable_blocks: 1,
    tensors.large_weights: 1,
    tensors.wide_layer: 1.5,
    tensors.small_float_moves: 1,
    scatters.element_scatter: 2,
    scatters.scatter_by_tuples: 1,
    scatters.masked_columns: 1,
    scatters.assigned_columns: 1,
    scatters.gather_along_an_axis: 1,
    scatters.constant_rows: 0.5,
    masks.assignment: 2,
    masks.accumulation: 0.7,
    masks.filtered_edges: 2,
    masks.block: 0.5,
    masks.windows: 0.5,
    masks.segment_sum: 2,
    spellings.bags: 1.5,
    spellings.one_hot_product: 1,
    spellings.assigned_slices: 1,
    recurrences.looped: 2.5,
    recurrences.unrolled: 1,
    recurrences.farthest_points: 0.5,
    ill_conditioned.centred_sum: 1,
    ill_conditioned.masked_class: 0.5,
    ill_conditioned.difference: 1,
    ill_conditioned.hidden_sum: 0.5,
    ill_conditioned.masked_norm: 0.5,
    ill_conditioned.large_halves: 2,
    ill_conditioned.padding_row: 0.3,
    partial(control_flow.branch, steps=step): 7,
    control_flow.light_branch: 3,
    partial(control_flow.loop, steps=step): 2,
    loops.independent: 1.5,
    loops.updates: 1.5,
    loops.solver: 1.5,
    loops.recorded: 0.7,
    loops.reread: 0.7,
    partial(control_flow.scan, steps=step): 1,
    partial(control_flow.sequence_map, steps=step): 0.4,
    partial(control_flow.function, steps=step): 2,
}


@dataclass(frozen=True)
class Recipe:
    """Each step has a seed of its own, so that any of them can be left out."""

    seed: int
    steps: tuple
    outputs: tuple | None = None
    """The positions of the outputs to keep, if not all."""

    @staticmethod
    def of(seed):
        return Recipe(seed, tuple(range(np.random.default_rng([seed, 1]).integers(1, 7))))


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    options: dict
    feeds: list
    outputs: list
    types: tuple
    is_stale: bool
    habit: str
    wild_feed: dict
    inputs: list
    shapes: set
    """Those of its tensors."""


def generate(recipe, provider, static_sizes=None):
    """A model whose sizes are fixed gets the `static_sizes`, if any are given."""
    random = np.random.default_rng([recipe.seed, 2])
    options = {"target": "cuda" if provider == "cuda" or random.random() < 0.4 else "cpu"}
    opset = int(random.choice([11, 12, 13, 14, 15, 16, 17, *[18, 19, 20, 21, 22, 23] * 2]))
    extra = [F32, F32, F32, F64, F16, I32, I64]
    # A model for CUDA keeps bf16 nodes that the CPU lacks.
    extra += [BF16, BF16] * (opset >= 13 and options["target"] == provider)
    types = tuple({int(random.choice(extra)) for _ in range(random.integers(1, 3))})
    is_static = random.random() < 0.2
    drawn = sizes_for(random)
    shared = Model(opset, types, is_static, static_sizes or drawn)
    shared.prefix = str(random.choice(["t", "t", "v", "ortweld_value_"]))
    scope = Scope(shared, random)
    for k in recipe.steps:
        scope.random = np.random.default_rng([recipe.seed, 3, k])
        step(scope)

    scope.random = np.random.default_rng([recipe.seed, 4])
    made = list(dict.fromkeys(scope.made)) or [scope.data()]
    outputs = [t for t in made if t is made[-1] or scope.chance(0.45)]
    if recipe.outputs is not None:
        outputs = [outputs[k] for k in recipe.outputs if k < len(outputs)] or outputs[-1:]
    graph = scope.graph(shared.inputs, outputs)
    graph.initializer.extend(shared.initializers)
    is_stale = declare(scope, graph, [t for t in made if t not in outputs])
    domains = [("", opset), ("com.microsoft", 1), *[("local", 1)] * bool(shared.functions)]
    opsets = [helper.make_opsetid(*pair) for pair in domains]
    model = helper.make_model(
        graph, ir_version=10, opset_imports=opsets, functions=shared.functions
    )

    options |= options_for(np.random.default_rng([recipe.seed, 5]), types)
    sizes = [drawn if shared.is_static else sizes_for(random) for _ in range(4)]
    feeds = [feed_for(random, shared.inputs, each) for each in sizes]
    habit = str(random.choice(HABITS))
    fullest = max(feeds, key=lambda feed: sum(x.size for x in feed.values()))
    wild = wild_feed(random, shared.inputs, fullest, habit)
    known = shared.inputs, shared.shapes
    return Case(model, options, feeds, outputs, types, is_stale, habit, wild, *known)


def sizes_for(random):
    choices = [0, 1, 1, *list(range(2, MAX_SIZE + 1)) * 3]
    sizes = {name: int(random.choice(choices)) for name in "NEC"}
    sizes["E"] *= sizes["N"] > 0 or random.random() < 0.2
    # A plan checks its whole index, even one that is then broadcast to no updates.
    sizes["K"] = 1 if random.random() < 0.5 and sizes["N"] else sizes["E"]
    return sizes | {"L": int(random.choice(choices))}


def declare(scope, graph, values):
    """Gives intermediate values declarations, of which some are stale, as outputs' may be."""
    if scope.chance(0.5):
        graph.value_info.extend(map(scope.model.value_info, values))
    is_stale = BF16 not in scope.model.types and scope.chance(0.15)
    for value in (*graph.value_info, *graph.output) if is_stale else ():
        for dim in value.type.tensor_type.shape.dim:
            if scope.chance(0.3):
                dim.dim_value = scope.choice(1, 2, 7)
    return is_stale


def feed_for(random, inputs, sizes):
    feed = {}
    for tensor in inputs:
        shape = [sizes.get(n, n) for n in tensor.shape]
        if not shape and tensor.below is None and random.random() < 0.1:
            shape = [1]  # ONNX Runtime lets callers pass a scalar so
        if tensor.below == "trips":
            array = random.integers(0, 4, shape)
        elif tensor.below is not None:
            rows = sizes.get(tensor.below, tensor.below)
            array = random.integers(-rows * (random.random() < 0.3), max(rows, 1), shape)
        elif tensor.dtype == BOOL:
            array = random.random(shape) < 0.5
        else:
            array = random.integers(-3, 4, shape)
        feed[tensor.name] = np.asarray(array).astype(helper.tensor_dtype_to_np_dtype(tensor.dtype))
    return feed


def options_for(random, types):
    options = {}
    if random.random() < 0.5:
        options["dims"] = {"N": 100_000, "E": 1_000_000}
    if random.random() < 0.2:
        options["strategy"] = str(random.choice(["branch", "predicate", "vote", "compact"]))
    if random.random() < 0.15:
        options["deterministic"] = True
    if random.random() < 0.2:
        options["fast_math"] = True
    if BF16 in types and random.random() < 0.15:
        options["imitate"] = "bf16"
    elif random.random() < 0.2:
        options["skip"] = [r for r in ortweld.RULES if r != "emulate" and random.random() < 0.25]
    if "imitate" not in options and random.random() < 0.12:
        options["standard_ops"] = True
    return options


def smaller(recipe, outputs):
    """Recipes with a step or an output less."""
    for k in recipe.steps:
        yield replace(recipe, steps=tuple(n for n in recipe.steps if n != k), outputs=None)
    kept = recipe.outputs if recipe.outputs is not None else tuple(range(outputs))
    for k in kept if len(kept) > 1 else ():
        yield replace(recipe, outputs=tuple(n for n in kept if n != k))
