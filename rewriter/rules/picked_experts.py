"""Where all experts run and a gather then picks some for each token, only those run.

    GatherElements<axis=1>(Transpose(Relu(MatMul(x, w[G,K,N]))), Expand(ids[T,k,1]))
    GatherElements<axis=1>(Concat(Relu(MatMul(x, w0)), Relu(MatMul(x, w1)), ...), Expand(ids))
        ->   Relu(MatMul(x[T,1,1,K], Gather(w, ids)))

The fuser then makes grouped products of these, which copy no matrix.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import cache, partial

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, indexing
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.graphs import attribute, is_read_once, op_of, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.picking import Build, Picking, Roles, arranged
from ortweld.rewriter.editing.sizes import SizeBuilder
from ortweld.rewriter.editing.welding import require_weldable
from ortweld.rewriter.rules.rule import Finding, each

_LEAST_OPSET = 13
# How many experts there must be to each pick.
_LEAST_SHARE = 2
# CUDA's tiles read this many elements at a time.
_PACK = 8


@dataclass(frozen=True)
class _Picks:
    roles: Roles
    """Of the gather's data."""
    result_roles: Roles
    count: int
    """For each token."""
    ids: Build
    tokens: Callable[[ir.Value], ir.Value]
    sizes: dims.Shape = ()
    """What `ids` and `tokens` have to compute."""


def _layout(roles: Roles) -> Roles:
    return (*range(len(roles) - 2), "expert", "feature")


def _along_axis(editor: Editor, node: ir.Node) -> _Picks | None:
    facts, (data, indices) = editor.facts, operands(node)
    shape, space = facts[data].shape or (), facts[indices].shape or ()
    spread = indexing.as_broadcast(facts, indices)
    own, axis = spread.source_shape(facts), attribute(node, "axis", 0)
    if len(space) != len(shape) or not -len(shape) <= axis < len(shape) or not own:
        return None
    axis %= len(shape)
    count, source = space[axis], spread.source
    picks_rows = axis < len(shape) - 1 and own[-1] == 1 and space[-1] == shape[-1]
    if not (picks_rows and isinstance(count, int) and isinstance(source, ir.Value)):
        return None
    roles: Roles = (*range(axis), "expert", *range(axis, len(shape) - 2), "feature")
    tokens, asked = ((*sizes[:axis], *sizes[axis + 1 : -1]) for sizes in (shape, space))
    add, builder = partial(editor.add, node), SizeBuilder(editor, node, (data, indices))

    def ids() -> ir.Value:
        is_whole = own[:-1] == space[:-1]
        whole = source if is_whole else add("Expand", source, builder.vector((*space[:-1], 1)))
        return arranged(editor, node, whole, roles, _layout(roles)[:-1])

    def first_tokens(value: ir.Value) -> ir.Value:
        """The index may be for fewer tokens. If it is for more, the Reshape fails as stock does."""
        sizes = facts[value].shape or ()
        for k in (k for k, size in enumerate(asked) if size != tokens[k] == sizes[k] != 1):
            length = builder.vector([asked[k]])
            kept = add("Slice", value, [0], length, [k])
            # In a Concat, ONNX Runtime might put a -1 for the length.
            only_here = [int(axis == k) for axis in range(len(sizes))]
            value = add("Reshape", kept, add("Mul", length, only_here))
            sizes = (*sizes[:k], asked[k], *sizes[k + 1 :])
            facts[value] = replace(facts[value], shape=sizes)
        return value

    # One token would be broadcast to all that the index asks for, where stock fails.
    if any(have == 1 != size for have, size in zip(tokens, asked, strict=True)):
        return None
    is_plain = own[:-1] == space[:-1] and tokens == asked
    return _Picks(roles, roles, count, ids, first_tokens, () if is_plain else space[:-1])


def _by_pairs(editor: Editor, node: ir.Node, axis: int) -> _Picks | None:
    """`every[tokens, ids]`, with the experts along this axis."""
    facts, (data, pairs) = editor.facts, operands(node)
    shape, space = facts[data].shape or (), facts[pairs].shape or ()
    if len(shape) != 3 or attribute(node, "batch_dims") or space[-1:] != (2,) or len(space) > 3:
        return None
    tokens, count = shape[1 - axis], dims.product(space[1:-1])
    # That the names agree only tells what it costs.
    is_by_token = tokens != 1 and not dims.names_of(tokens).isdisjoint(dims.names_of(space[0]))
    if len(space) < 2 or not is_by_token or not isinstance(count, int):
        return None
    add = partial(editor.add, node)

    @cache
    def coordinate(k: int) -> ir.Value:
        column = add("Gather", pairs, editor.scalar(k), axis=-1)
        return column if len(space) == 3 else add("Unsqueeze", column, [1])

    def named_tokens(value: ir.Value) -> ir.Value:
        return add(
            "GatherND", add("Squeeze", value, [1]), add("Unsqueeze", coordinate(1 - axis), [2])
        )

    roles: Roles = (0, "expert", "feature") if axis else ("expert", 0, "feature")
    result_roles: Roles = _layout(roles) if len(space) == 3 else (0, "feature")
    return _Picks(roles, result_roles, count, partial(coordinate, axis), named_tokens)


def _is_needed_elsewhere(editor: Editor, value: ir.Value, inside: Container[ir.Node]) -> bool:
    def keeps_it(reader: ir.Node) -> bool:
        sizes = editor.facts[reader.outputs[0]].contents if op_of(reader) == "Shape" else None
        if sizes is None or reader.outputs[0].is_graph_output():
            return reader not in inside
        return not SizeBuilder(editor, reader, avoid=[value]).can_build(sizes)

    return value.is_graph_output() or any(map(keeps_it, value.consumers()))


def _require_gain(editor: Editor, node: ir.Node, picking: Picking, share: float) -> None:
    """`share` is the number of experts to each pick."""
    require(editor.opset >= _LEAST_OPSET, f"it takes opset {_LEAST_OPSET}")
    require_weldable(editor, node)
    inside = {node, *picking.skipped}
    require(inside.isdisjoint(editor.left_to_stock), "it would round float16 values anew")
    made = (value for each in picking.skipped for value in each.outputs)
    is_shared = any(_is_needed_elsewhere(editor, value, inside) for value in made)
    require(not is_shared, "other nodes read what all of its experts compute")
    is_device = editor.target.is_device
    require(share >= _LEAST_SHARE, "it picks too many experts")
    has_packs = all(size % _PACK == 0 for matrix in picking.matrices for size in matrix)
    require(has_packs or not is_device, f"its experts' sizes are not multiples of {_PACK}")


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts, (data, indices) = editor.facts, operands(node)
    if facts[indices].foldable or facts[indices].on_host or not is_read_once(data):
        return None
    if node.op_type == "GatherElements":
        picks = _along_axis(editor, node)
    else:
        picks = _by_pairs(editor, node, 1) or _by_pairs(editor, node, 0)
    if picks is None:
        return None
    sizes = dict(zip(picks.roles[:-1], facts[data].shape or (), strict=False))
    experts, layout = sizes["expert"], _layout(picks.roles)
    if not isinstance(experts, int) or picks.count < 1:
        return None
    picking = Picking(editor, node, sizes, layout, picks.ids, picks.tokens)
    try:
        build = picking.plan((data,), picks.roles)
    except Declined:
        if picking.has_experts:
            raise
        return None
    if not picking.matrices:
        return None
    _require_gain(editor, node, picking, experts / picks.count)
    skipped = {value for each in picking.skipped for value in each.outputs}
    require(
        SizeBuilder(editor, node, {indices, *skipped}).can_build(picks.sizes),
        "its sizes are unknown",
    )

    def rewrite() -> None:
        editor.replace_node(node, arranged(editor, node, build(), layout, picks.result_roles))

    return Finding(node, f"runs {picks.count} of {experts} experts for each token", rewrite)


search = each("GatherElements", "GatherND", match=_match)
