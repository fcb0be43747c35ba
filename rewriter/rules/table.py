"""Every rule, in the order in which they run. docs/rewrites.md describes them."""

from __future__ import annotations

from ortweld.rewriter.options import RULES
from ortweld.rewriter.rules import (
    algebra,
    bags,
    choose,
    columns,
    dense,
    device_if,
    einsum,
    emulate,
    float16,
    fuse,
    gates,
    gather,
    gather_nd,
    guards,
    imitate,
    index_checks,
    known_if,
    message_passing,
    neighbours,
    norms,
    one_hot,
    opsets,
    plan,
    quantization,
    roundings,
    rows,
    scatter,
    segment_softmax,
    slices,
    small_floats,
    standard_scatter,
    sums,
    tidy,
)
from ortweld.rewriter.rules.rule import Rule

_COMPARING = (
    "gather",
    "algebra",
    "segment-softmax",
    "message-passing",
    "scatter",
    "plan",
    "gather-nd",
)

PREPARING = (
    Rule("emulate", emulate.legacy_casts),
    Rule("emulate", emulate.folded_norms),
    Rule("tidy", tidy.dead_nodes, serves=RULES, summary="removed unread nodes"),
    Rule("tidy", tidy.cast_likes, serves=RULES, summary="turned CastLike nodes into Casts"),
    Rule("emulate", emulate.integer_types),
    Rule("emulate", small_floats.search),
    Rule("known-if", known_if.search),
    Rule("tidy", tidy.repeats, serves=_COMPARING, summary="removed no-ops and repeated nodes"),
)
"""After these, an exporter's scatters show their shape, and with it the exporter's bugs."""

REWRITING = (
    Rule("bags", bags.search),
    Rule("one-hot", one_hot.search),
    Rule("gather", gather.search),
    Rule("einsum", einsum.search),
    Rule("algebra", neighbours.search),
    Rule("algebra", algebra.batch_norms),
    Rule("algebra", algebra.splits),
    Rule("algebra", algebra.moves),
    Rule("algebra", sums.reductions),
    Rule("algebra", sums.scatters),
    Rule("message-passing", rows.scatters),
    Rule("segment-softmax", segment_softmax.search),
    Rule("message-passing", message_passing.search),
    Rule("fuse", rows.positions),
    Rule("message-passing", message_passing.gathers_left),
    Rule("scatter", columns.search, standard_ops=False),
    Rule("scatter", slices.search, standard_ops=False),
    Rule("scatter", scatter.search, standard_ops=False),
    Rule("plan", plan.search),
    Rule("fuse", gates.search),
    Rule("choose", choose.search, serves=choose.NAMES),
    # From here on, no node moves into or out of a branch.
    Rule("gather-nd", gather_nd.search),
    Rule("dense", float16.search),
    Rule("fuse", norms.search),
    Rule("emulate", opsets.raising, serves=choose.NAMES),
    Rule("dense", dense.swapped_keys),
    Rule("dense", dense.search),
    Rule("fuse", norms.narrow_ops),
    Rule("emulate", quantization.search),
    Rule("emulate", emulate.sequences),
    Rule("emulate", emulate.narrow_types),
    Rule("scatter", standard_scatter.search, standard_ops=True),
    Rule("emulate", roundings.search),
    Rule("tidy", tidy.filled_sides, serves=("fuse",), summary="shrank Where's filled operands"),
    Rule("fuse", fuse.search),
    Rule("fuse", fuse.chains),
    Rule("plan", index_checks.search),
    Rule("known-if", known_if.unsettled),
    Rule("guard", guards.float16_products, is_finishing=True),
    Rule("guard", guards.quantized_results, is_finishing=True),
    Rule("guard", guards.clips_after_relus, is_finishing=True),
    Rule("guard", guards.overcounted_pools, is_finishing=True),
    Rule("guard", guards.captured_casts, is_finishing=True),
    Rule("guard", guards.empty_expands, is_finishing=True),
    Rule("guard", guards.merged_views, is_finishing=True),
    Rule("guard", opsets.int32_indices, is_finishing=True),
    Rule("device-if", device_if.search),
    # Once more, for what now follows a custom node.
    Rule("guard", guards.quantized_results, is_finishing=True),
    Rule("guard", guards.clips_after_relus, is_finishing=True),
    Rule("imitate", imitate.search, serves=("emulate",)),
)

ENABLING_RULES = ("known-if", "dense", "emulate", "imitate", "guard")
"""After one of these, the table runs again if it has declined a node of the types below."""
REVISITED_OPS = ("If", "GatherElements", "ScatterElements", "ScatterND")
