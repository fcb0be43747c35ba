"""Spells rows with short inner axes as one vector for each entry of those.

In a tensor product x[E,64,3] * y[E,1,5] times a sparse matrix, the vector axis is the 64. So x is
three values of [E,64], y five of [E,1], and each entry of the matrix that is not 0 gives one
multiplication. Reshapes, transposes, slices and joins then cost nothing.

A scatter takes the vectors side by side. Its result, which has fewer rows, is interleaved again.
"""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from ortweld.rewriter.analysis import dims, graphs, indexing, rowwise, sparse
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.products import Product, as_product
from ortweld.rewriter.analysis.row_scatters import RowScatter
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.fusion.steps import Region, Step
from ortweld.rewriter.lowering.elementwise import spell
from ortweld.rewriter.lowering.rows import RowLowering
from ortweld.rewriter.lowering.vectors import MAX_INTERLEAVED, Names, Vectors, sources_of
from ortweld.rewriter.narrow_types import WIDE_FLOATS

_VIEWS = (*graphs.VIEW_OPS, *rowwise.CUTS, "Transpose")
_MOVES = (*_VIEWS, "Expand", "Concat", "Pad")
# The totals of a wider scatter would not fit in a GPU's registers.
_MAX_SCATTERED = 1024


def has_components(facts: Facts, region: Region) -> bool:
    """Whether the region gains by this lowering."""
    products = (as_product(facts, node) for node in region.steps)
    if any(product and sparse.is_spelled_out(facts, product) for product in products):
        return True
    steps = region.steps.values()
    if any(step.term_list for step in steps):
        return True
    is_on_edges = any(step.gather or step.scatter for step in steps)
    rows = (_row(facts, step.node.outputs[0]) for step in steps if step.node.op_type == "Mul")
    return is_on_edges and any(row and _is_interleaved(row) for row in rows)


def _row(facts: Facts, value: ir.Value) -> rowwise.Row | None:
    is_wide = facts[value].dtype in WIDE_FLOATS
    return rowwise.row_of(facts[value]) if is_wide else None


def _vector_axis(row: rowwise.Row, lists: Container[int] = ()) -> int | None:
    """Counted as in the tensor, whose first axis is not in the row.

    An axis with the length of one of the `lists` of terms is the last choice.
    """
    others = [size for size in row if size >= sparse.LEAST_LANES and size not in lists]
    longest = max(others or row, default=0)
    return 1 + row.index(longest) if longest >= sparse.LEAST_LANES else None


def _is_interleaved(row: rowwise.Row) -> bool:
    """Whether the axes after the vector axis would keep its elements from lining up in vectors."""
    axis = _vector_axis(row)
    period = math.prod(row[axis:]) if axis else 1
    return period.bit_count() > 1 and period <= MAX_INTERLEAVED


class ComponentLowering(RowLowering):
    def __init__(self, editor: Editor, region: Region) -> None:
        super().__init__(editor, region)
        self._vectors = Vectors(self.program)
        self._names: dict[ir.Value, Names] = {}
        """In the value's shape, with a 1 for its number of rows."""
        self._split: set[ir.Value] = set()
        """The values that exist as components alone. The others can be lowered whole as well."""
        self._lists = {len(x.term_list.entries) for x in region.steps.values() if x.term_list}
        between = {each for step in region.scatters() for each in step.between}
        for step in region.steps.values():
            rank = self.facts[step.node.outputs[0]].rank
            is_arithmetic = is_elementwise(self.facts, step.node)
            have_names = (self._has_names(x, rank if is_arithmetic else None) for x in step.sources)
            if step not in between and all(have_names):
                self._take(step)

    def _table_order(self, gathered: ir.Value) -> Names | None:
        """An order of a table's columns in which each vector lies together, if its own is none."""
        row = _row(self.facts, gathered)
        if row is None:
            return None
        columns = np.arange(math.prod(row))
        views = {gathered: columns.reshape(1, *row)}
        for node, step in self._region.steps.items():
            if (
                node.op_type in _VIEWS
                and step.sources
                and not step.term_list
                and step.sources[0] in views
            ):
                for value in node.outputs:
                    views[value] = self._move(node, value, [views[step.sources[0]]])
        lines = [
            np.moveaxis(names, _vector_axis(names.shape[1:]) or 0, -1).ravel()
            for names in views.values()
            if _is_interleaved(names.shape[1:])
        ]
        if not lines:
            return None
        listed = np.concatenate([*lines, columns])
        return listed[np.sort(np.unique(listed, return_index=True)[1])]

    def _gather_in_order(self, value: ir.Value, order: Names) -> Names:
        """The kernel rearranges the table instead, in a run in which that has fewer rows."""
        size = len(order)
        columns = self._vectors.names(self.program.as_rows(self.lower(value), [size]), size)
        rows = self._vectors.joined(columns[order], False)
        return self._vectors.names(rows, size)[np.argsort(order)]

    def _has_names(self, value: ir.Value, rank: int | None) -> bool:
        fact = self.facts[value]
        is_wide = fact.dtype in WIDE_FLOATS
        shape = fact.nominal_shape or ()
        return (
            is_wide
            and rowwise.as_row(shape[1:] if rank in (None, fact.rank) else shape) is not None
        )

    def _take(self, step: Step) -> None:
        node, result = step.node, step.node.outputs[0]
        row = _row(self.facts, result)
        is_split = not self._split.isdisjoint(step.sources)
        if row is None or step.gather or step.inner:
            return
        if step.scatter:
            if is_split and self._starts_alike(step, step.scatter):
                self._keep(result, self._scatter_components(step.scatter))
        elif terms := step.term_list:
            self._keep(result, self._names_of(step.sources[0]).take(terms.entries, terms.axis))
        elif node.op_type in graphs.VIEW_OPS and math.prod(row) != math.prod(
            _row(self.facts, step.sources[0]) or ()
        ):
            return
        elif node.op_type in _MOVES:
            for value in node.outputs:
                self._names[value] = self._move(node, value, [*map(self._names_of, step.sources)])
            self._split.update(node.outputs if is_split else ())
        elif product := as_product(self.facts, node):
            if sparse.is_spelled_out(self.facts, product):
                self._keep(result, self._terms(product))
        elif node.op_type == "ReduceSum":
            source = _row(self.facts, step.sources[0]) or ()
            axis = _vector_axis(source, self._lists)
            if axis and (is_split or _is_interleaved(source)):
                self._keep(result, self._sums(node, axis))
        elif is_elementwise(self.facts, node) and (axis := _vector_axis(row, self._lists)):
            is_one_vector = math.prod(row) == max(row)
            if is_split or is_one_vector or _is_interleaved(row):
                self._keep(result, self._arithmetic(step, (1, *row), axis))

    def _keep(self, value: ir.Value, names: Names) -> None:
        self._names[value] = names.reshape(1, *rowwise.fixed_row(self.facts[value]))
        self._split.add(value)

    def _needs(self, value: ir.Value) -> Iterable[ir.Value]:
        return () if value in self._split else super()._needs(value)

    def _lower_alone(self, value: ir.Value) -> int:
        if value not in self._split:
            return super()._lower_alone(value)
        names = self._names[value]
        return self.program.as_rows(self._vectors.joined(names.ravel()), names.shape[1:])

    def _names_of(self, value: ir.Value, rank: int | None = None) -> Names:
        """An operand of a lower rank than its reader's has no axis for the rows."""
        fact = self.facts[value]
        has_rows = rank in (None, fact.rank)
        if has_rows and value in self._names:
            return self._names[value]
        row = (
            rowwise.fixed_row(fact) if has_rows else rowwise.as_row(fact.nominal_shape or ()) or ()
        )
        step = self._region.maker(value)
        is_gathered = has_rows and step and step.gather and not (step.inner or step.scatter)
        if is_gathered and (order := self._table_order(value)) is not None:
            self._names[value] = self._gather_in_order(value, order).reshape(1, *row)
            return self._names[value]
        size = math.prod(row)
        number = self.program.as_rows(self.lower(value), [size])
        return self._vectors.names(number, size).reshape(1, *row)

    def _move(self, node: ir.Node, result: ir.Value, sources: Sequence[Names]) -> Names:
        names, shape = sources[0], (1, *rowwise.fixed_row(self.facts[result]))
        match node.op_type:
            case "Concat":
                return np.concatenate(sources, attribute(node, "axis"))
            case "Transpose":
                return names.transpose(attribute(node, "perm"))
            case "Expand":
                return np.broadcast_to(names, shape)
            case "Pad":
                pads = rowwise.zero_pads(self.facts, node)
                widths = [pads.get(axis, (0, 0)) for axis in range(names.ndim)]
                return np.pad(names, widths, constant_values=self._zero_like(names))
            case op_type if op_type in rowwise.CUTS:
                for axis, kept in rowwise.cuts(self.facts, node, result).items():
                    names = names.take(kept, axis)
        return names.reshape(shape)

    def _zero_like(self, names: Names) -> int:
        """The name of a 0 for each row that these have."""
        program, like = self.program, self._vectors.joined(names.ravel()[:1])
        zero = program.broadcast_with(program.scalar(program.type_of(like), 0), like)
        return int(self._vectors.names(zero, 1)[0])

    def _arithmetic(self, step: Step, shape: rowwise.Row, axis: int) -> Names:
        given = [x for x in dict.fromkeys(step.sources) if self.facts[x].scalar is None]
        operands = np.stack([np.broadcast_to(self._names_of(x, len(shape)), shape) for x in given])
        operands = np.moveaxis(operands, 1 + axis, -1)
        result = np.empty(operands.shape[1:], np.int64)
        for line in np.ndindex(result.shape[:-1]):
            names = operands[(slice(None), *line)]
            for places in _places_by_source(names):
                result[line][places] = self._apply(step, given, names[:, places])
        return np.moveaxis(result, -1, axis)

    def _apply(self, step: Step, given: Sequence[ir.Value], names: Names) -> Names:
        """The node's own spelling is used, with vectors in place of its operands."""
        numbers, widths = zip(*map(self._vectors.operand, names), strict=True)
        whole = self._numbers
        scalars = ((x, self.facts[x]) for x in step.sources if x not in given)
        self._numbers = {x: self.program.scalar(fact.dtype, fact.scalar) for x, fact in scalars}
        self._numbers.update(zip(given, numbers, strict=True))
        number = spell(self, step.node, step.node.outputs[0])
        self._numbers = whole
        return self._vectors.names(number, max(widths))

    def _total(self, terms: Iterable[int]) -> int:
        return reduce(partial(self.program.apply, "add"), terms)

    def _sums(self, node: ir.Node, axis: int) -> Names:
        """Vectors are added up first, so that each result takes at most one sum across a vector."""
        names, reduced = (
            self._names_of(graphs.operands(node)[0]),
            rowwise.reduced_axes(self.facts, node),
        )
        short = sorted(set(reduced) - {axis})
        kept = [k for k in range(names.ndim) if k != axis and k not in short]
        length = names.shape[axis]
        lines = names.transpose([*kept, *short, axis]).reshape(
            -1, math.prod(names.shape[k] for k in short), length
        )
        totals = [self._total(map(self._vectors.joined, terms)) for terms in lines]
        if axis in reduced:
            totals, length = [self.program.reduce(total, "sum", 1) for total in totals], 1
        result = np.stack([self._vectors.names(total, length) for total in totals])
        result = result.reshape(*(names.shape[k] for k in kept), length)
        return result.transpose(np.argsort([*kept, axis]))

    def _terms(self, product: Product) -> Names:
        program, matrix = self.program, sparse.matrix_of(self.facts, product)
        assert matrix is not None
        names, dtype = self._names_of(product.rows), self.facts[product.rows].dtype
        axis = int(np.argmax(names.shape[:-1]))
        factors = np.moveaxis(names, axis, -1)
        result = np.empty((*factors.shape[:-2], product.width, names.shape[axis]), np.int64)
        for line in np.ndindex(factors.shape[:-2]):
            for column, entries in enumerate(matrix.T):
                terms = [
                    program.apply(
                        "mul",
                        self._vectors.joined(factors[line][k]),
                        program.scalar(dtype, entries[k]),
                    )
                    for k in np.flatnonzero(entries)
                ]
                if terms:
                    result[line][column] = self._vectors.names(
                        self._total(terms), names.shape[axis]
                    )
                else:
                    result[line][column] = self._zero_like(names)
        return np.moveaxis(result, -1, axis)

    def _starts_alike(self, step: Step, scatter: RowScatter) -> bool:
        """Whether all columns of its result start from one value, and so can trade places."""
        start = indexing.as_broadcast(self.facts, scatter.data)
        sizes = start.source_shape(self.facts)
        is_fill = start.shape is not None and sizes is not None and dims.product(sizes) == 1
        return is_fill and not (scatter.reset or step.mean)

    def _scatter_components(self, scatter: RowScatter) -> Names:
        program = self.program
        distinct, places = np.unique(self._names_of(scatter.updates), return_inverse=True)
        rows = (self.facts[scatter.data].shape or ())[0]
        program.claimed(self._start(scatter.data), (rows,))
        fill = program.at_rank(
            self._input(indexing.as_broadcast(self.facts, scatter.data).source), 0
        )
        results = []
        for names in _chunks(distinct):
            start = program.stretched(fill, (rows, len(names)))
            numbers = [start, self._vectors.joined(names, False), self._destinations(scatter)]
            total = program.scatter(numbers, self._mode(scatter, None), 0)
            results.append(self._vectors.names(total, len(names)))
        return np.concatenate(results)[places]


def _places_by_source(operands: Names) -> Iterator[Names]:
    """Cuts a line so that its first operand that comes of several instructions needs no copy."""
    sources = sources_of(operands)
    guide = next((each for each in sources if (each != each[0]).any()), sources[0])
    return (np.flatnonzero(guide == source) for source in np.unique(guide))


def _chunks(names: Names) -> Iterator[Names]:
    """Sorted names, in about equal shares that split no instruction."""
    count = math.ceil(len(names) / _MAX_SCATTERED)
    sources = sources_of(names)
    firsts = np.searchsorted(sources, sources[np.arange(1, count) * len(names) // count])
    return (chunk for chunk in np.split(names, firsts) if len(chunk))
