"""Coordinates that are taken apart, and only index all together, stay one tensor.

    i, j = torch.where(mask); y[i, j] = f(x[i, j])   ->   y[mask] = f(x[mask])

The exporters join them again by a Concat. For a read, the legacy one computes flat positions.
"""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs, masks, rowwise
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, made_by, op_of, operands
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.rules.rule import Finding, each

_Factors = tuple[dims.Dim, ...]
"""Of each coordinate, in a sum of them all."""


def _match(editor: Editor, node: ir.Node) -> Finding | None:
    facts, coordinates = editor.facts, node.outputs[0]
    mask = masks.mask_of_coordinates(facts, coordinates)
    space = facts[mask].shape or ()
    # Stock's GatherND is no faster than what it replaces, so a kernel has to follow.
    if len(space) < 2 or editor.options.standard_ops:
        return None
    sums = _sums_of_columns(facts, coordinates, len(space))
    readers = dict.fromkeys(reader for value in sums for reader in value.consumers())
    ends = [n for n in readers if n.outputs[0] not in sums and op_of(n) != "Shape"]
    joins = [end for end in ends if _joins_all(facts, end, sums, coordinates)]
    reads = [end for end in ends if _reads_flat(facts, end, sums, space)]
    # If other nodes need single coordinates, the NonZero stays and nothing is gained.
    if not ends or len(joins) + len(reads) < len(ends):
        return None
    if any(value.is_graph_output() for value in sums):
        return None

    def rewrite() -> None:
        for join in joins:
            editor.forward(join.outputs[0], coordinates)
        for read in reads:
            _read_by_coordinates(editor, read, coordinates)

    return Finding(node, "its columns index only together", rewrite)


def _sums_of_columns(facts: Facts, coordinates: ir.Value, rank: int) -> dict[ir.Value, _Factors]:
    sums: dict[ir.Value, _Factors] = {}
    for cut in coordinates.consumers():
        for value in cut.outputs if op_of(cut) in rowwise.CUTS else ():
            match list(rowwise.cuts(facts, cut, value).items()):
                case [(1, kept)] if len(kept) == 1 and cut.inputs[0] is coordinates:
                    sums[value] = tuple(int(axis in kept) for axis in range(rank))
    pending = list(sums)
    while pending:
        for reader in pending.pop().consumers():
            if reader.outputs[0] not in sums and (factors := _factors_of(facts, reader, sums)):
                sums[reader.outputs[0]] = factors
                pending.append(reader.outputs[0])
    return sums


def _factors_of(facts: Facts, node: ir.Node, sums: dict[ir.Value, _Factors]) -> _Factors | None:
    first, *others = operands(node)
    if first not in sums:
        return None
    if masks.passes_on(facts, node):
        return sums[first]
    shape = facts[node.outputs[0]].shape
    if op_of(node) not in ("Add", "Mul") or shape is None or shape != facts[first].shape:
        return None
    (other,) = others
    if node.op_type == "Add":
        is_alike = other in sums and facts[other].shape == shape
        return tuple(map(dims.add, sums[first], sums[other])) if is_alike else None
    match facts[other].contents:
        case [scale]:
            return tuple(dims.multiply(factor, scale) for factor in sums[first])
    return None


def _joins_all(
    facts: Facts, node: ir.Node, sums: dict[ir.Value, _Factors], coordinates: ir.Value
) -> bool:
    count, rank = facts[coordinates].shape or ()
    if (
        op_of(node) != "Concat"
        or len(node.inputs) != rank
        or attribute(node, "axis") not in (1, -1)
    ):
        return False
    axes = range(len(node.inputs))
    return all(
        sums.get(piece) == tuple(int(k == axis) for k in axes) and facts[piece].shape == (count, 1)
        for axis, piece in enumerate(operands(node))
    )


def _reads_flat(
    facts: Facts, node: ir.Node, sums: dict[ir.Value, _Factors], space: dims.Shape
) -> bool:
    """For `Gather(Flatten(x), i * x.shape[1] + j)`."""
    flatten = made_by(node.inputs[0], "Flatten")
    if op_of(node) != "Gather" or flatten is None or attribute(node, "axis", 0) != 0:
        return False
    index = operands(node)[1]
    sizes = (facts[flatten.inputs[0]].shape or ())[: len(space)]
    if attribute(flatten, "axis", 1) != len(space) or not dims.alike(sizes, space):
        return False
    strides = tuple(dims.product(sizes[axis + 1 :]) for axis in range(len(sizes)))
    return sums.get(index) == strides and facts[index].rank == 1


def _read_by_coordinates(editor: Editor, read: ir.Node, coordinates: ir.Value) -> None:
    add = partial(editor.add, read)
    table = operands(graphs.producer_of(operands(read)[0]))[0]
    rows = add("GatherND", table, coordinates)
    result = read.outputs[0]
    views = [x for x in _views_of(result) if editor.facts[x].shape == editor.facts[rows].shape]
    for view in views:
        editor.forward(view, rows)
    editor.replace_node(read, add("Flatten", rows, axis=1))


def _views_of(value: ir.Value) -> Iterator[ir.Value]:
    def views(source: ir.Value) -> list[ir.Value]:
        return [
            n.outputs[0] for n, position in source.uses() if op_of(n) in VIEW_OPS and not position
        ]

    return graphs.reachable(views(value), views)


search = each("Transpose", match=_match)
