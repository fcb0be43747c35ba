"""Every rule, in the order in which they run. docs/internals/rewrites.md describes them.

Rules pass nothing to one another but the graph, and the comments say where their order matters.
A rule makes no change that pays only if a later one fires, unless it can be sure of that.
"""

from ortweld.rewriter.options import RULES
from ortweld.rewriter.ort_bugs import table as guards
from ortweld.rewriter.rules import (
    algebra,
    bags,
    blocks,
    choose,
    convolutions,
    dense,
    device_if,
    device_loop,
    einsum,
    emulate,
    expanded_indices,
    experts,
    float16,
    fuse,
    gates,
    gather,
    gather_nd,
    head_layouts,
    heads,
    hoist,
    imitate,
    index_checks,
    known_if,
    layout,
    loop_filters,
    loop_tidying,
    mask_assignments,
    mask_coordinates,
    mask_filters,
    mask_padding,
    neighbours,
    one_hot,
    opsets,
    padding,
    picked_experts,
    pieces,
    plan,
    quantization,
    repeated_weights,
    reroll,
    roundings,
    sampling,
    scan,
    scatter,
    segments,
    selection,
    slices,
    small_floats,
    sorts,
    sparse_products,
    stacks,
    standard_scatter,
    sums,
    term_lists,
    tidy,
    transposes,
    unflatten,
    vectorize,
)
from ortweld.rewriter.rules.rule import Analysis, Rule

_COMPARING = (
    "gather",
    "algebra",
    "segment-softmax",
    "message-passing",
    "scatter",
    "plan",
    "gather-nd",
    "masks",
)
_LOOP_RULES = ("hoist", "vectorize", "scan", "fuse", "device-loop")

PREPARING = (
    guards.BEFORE_ANY_CHANGE,
    # These read an exporter's spelling, before any rule changes it.
    Rule("emulate", emulate.legacy_casts),
    Rule("emulate", emulate.folded_norms),
    # An unread node would count as a reader, and keep a value out of a kernel.
    Rule("tidy", tidy.dead_nodes, serves=RULES, summary="removed unread nodes"),
    Rule("tidy", tidy.cast_likes, serves=RULES, summary="turned CastLike nodes into Casts"),
    Rule("tidy", tidy.unused_biases, serves=RULES, summary="removed biases with no effect"),
    Rule("emulate", emulate.integer_types),
    Rule("emulate", small_floats.search),
    # The branch that is inlined may repeat what lies outside it, so repeats go after it.
    Rule("known-if", known_if.search),
    guards.FIRST,
    Rule("tidy", tidy.repeats, serves=_COMPARING, summary="removed no-ops and repeated nodes"),
)

REWRITING = (
    # `bags`, `one-hot` and `gather` write standard gathers and scatters, for the rules after them.
    Rule("bags", bags.search),
    # `bags` reads its Loop as it was exported. The other rules for loops read a tidy one.
    Rule("tidy", loop_tidying.search, serves=_LOOP_RULES, summary="simplified loops"),
    Rule("hoist", hoist.no_ops),
    Rule("hoist", hoist.sizes),
    # A body's copies are alike only once their sizes are gone. One copy may then be tidied further.
    Rule("tidy", reroll.search, serves=_LOOP_RULES, summary="rolled loops up again"),
    Rule("tidy", loop_tidying.search, serves=_LOOP_RULES, summary="simplified loops"),
    Rule("vectorize", loop_filters.search),
    Rule("vectorize", vectorize.search),
    Rule("hoist", hoist.invariants),
    # These come before any rule that could round a float16 value anew.
    Rule("dense", float16.large_weights),
    Rule("emulate", float16.lacking_islands),
    Rule("float16", float16.islands, serves=RULES, summary="spelled out the float32 steps"),
    Analysis("float16", float16.find_nodes_left_to_stock, serves=RULES),
    # These write standard gathers of matrices, which the fuser is sure to take.
    Rule("experts", picked_experts.search),
    Rule("experts", experts.blocks),
    Rule("experts", experts.flat_matrices),
    Rule("experts", experts.einsums),
    # An assignment takes in its own filters. Padding is judged on standard nodes, before they fuse.
    Rule("segments", segments.search),
    Analysis("masks", mask_assignments.recount),
    Rule("tidy", mask_coordinates.search, serves=("masks",), summary="joined masks' coordinates"),
    Rule("masks", mask_assignments.search, standard_ops=False),
    Rule("masks", mask_filters.updates, standard_ops=False),
    Rule("masks", mask_filters.search, standard_ops=False),
    Rule("masks", mask_padding.search, standard_ops=False),
    Rule("blocks", blocks.windows, standard_ops=False),
    # A body has to be as it was exported, before a kernel takes a part of it.
    Rule("scan", scan.loops, standard_ops=False),
    Rule("scan", scan.unrolled, standard_ops=False),
    Rule("one-hot", one_hot.search),
    Rule("gather", gather.search),
    Rule("algebra", sorts.search),
    # No other rule has moved or fused the arithmetic on all pairs yet.
    Rule("fuse", selection.search),
    # Einsums and 1x1 convolutions become products, which are then split, and then moved. All that
    # needs the gathers and scatters as standard nodes, so no kernel takes them before.
    Rule("algebra", padding.sums),
    Rule("algebra", padding.overwrites),
    Rule("algebra", padding.columns),
    Rule("algebra", term_lists.between_transposes, standard_ops=False),
    Rule("algebra", term_lists.grids, standard_ops=False),
    Rule("algebra", term_lists.sums, standard_ops=False),
    Rule("algebra", repeated_weights.search),
    Rule("algebra", unflatten.search),
    Rule("algebra", pieces.search),
    Rule("einsum", einsum.search),
    Rule("algebra", sparse_products.search, standard_ops=False),
    Rule("algebra", transposes.products),
    Rule("algebra", transposes.sums),
    Rule("algebra", neighbours.search),
    Rule("algebra", algebra.batch_norms),
    Rule("algebra", algebra.splits),
    Rule("algebra", algebra.moves),
    Rule("algebra", sums.reductions),
    Rule("algebra", stacks.search),
    Rule("algebra", sums.scatters),
    Rule("algebra", sums.of_scatters),
    Rule("fuse", sampling.search),
    Rule("message-passing", fuse.missed_means),
    Rule("message-passing", fuse.indexing_regions, serves=("segment-softmax", "fuse", "experts")),
    Rule("message-passing", fuse.missed_gathers),
    Rule("fuse", sampling.missed),
    Rule("heads", expanded_indices.search, standard_ops=False),
    # `slices` writes a ScatterElements, which `scatter` takes.
    Rule("scatter", slices.search, standard_ops=False),
    Rule("blocks", blocks.updates, standard_ops=False),
    Rule("scatter", scatter.search, standard_ops=False),
    # A plan is shared between the custom nodes made so far.
    Rule("plan", plan.search),
    # A gate that is a sum changes what its choice costs.
    Rule("fuse", gates.search),
    Rule("choose", choose.search, serves=choose.NAMES),
    # From here on, no node moves into or out of a branch.
    Rule("gather-nd", gather_nd.search),
    Rule("emulate", opsets.raising, serves=choose.NAMES),
    # `dense` takes products in 16 bits before `emulate` widens whatever is left.
    Rule("dense", convolutions.search),
    Rule("tidy", head_layouts.search, serves=("heads",), summary="laid out repeated heads"),
    Rule("dense", dense.swapped_keys, serves=("heads",)),
    Rule("heads", heads.search),
    Rule("dense", dense.scaled_keys, standard_ops=False),
    Rule("tidy", tidy.own_sizes, serves=("dense",), summary="made Expands' shapes constant"),
    Rule("layout", layout.search),
    Rule("dense", dense.search),
    Rule("fuse", fuse.dense_regions),
    Rule("emulate", quantization.search),
    Rule("emulate", emulate.sequences),
    Rule("emulate", emulate.narrow_types),
    # It writes what stock must run as it is, so it follows the emulation of types.
    Rule("scatter", standard_scatter.search, standard_ops=True),
    Rule("emulate", roundings.search),
    Rule("tidy", tidy.filled_sides, serves=("fuse",), summary="shrank Where's filled operands"),
    # Elementwise kernels take what no larger one did, with the Casts that emulation added.
    Analysis("fuse", fuse.review_folding),
    Rule("fuse", fuse.conditions_and_types),
    Rule("fuse", fuse.plain_arithmetic),
    # A check can be dropped only once every node that reads the index is known.
    Rule("plan", index_checks.search),
    Rule("known-if", known_if.unsettled),
    *guards.BEFORE_NESTING,
    Rule("guard", opsets.int32_indices, is_finishing=True),
    Rule("guard", mask_padding.guard, is_finishing=True),
    Rule("device-if", device_if.search),
    # An If around a DeviceLoop becomes a DeviceIf in the next round.
    Rule("device-loop", device_loop.search),
    *guards.AFTER_NESTING,
    # It changes the types themselves, by which all other rules go.
    Rule("imitate", imitate.search, serves=("emulate",)),
)
