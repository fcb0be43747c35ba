"""Spells a network of experts anew, for just those that each token picks.

Each value becomes one of the shape [*tokens, picks, features], with the size 1 where it does not
vary. The experts either lie along an axis of one tensor, or are separate nodes that are followed
side by side.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Literal, TypeAlias

import onnx_ir as ir

from ortweld.rewriter.analysis import contractions, dims, indexing, rowwise
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.graphs import VIEW_OPS, attribute, op_of, operands
from ortweld.rewriter.analysis.grouped_products import MATRIX_TYPES
from ortweld.rewriter.analysis.onnx_inference import attribute_key
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.products import as_product
from ortweld.rewriter.editing import weights
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.transposes import inverse, transposed

Role: TypeAlias = int | Literal["expert", "feature"] | None
"""What an axis counts. The axes of tokens have numbers, and one of size 1 may have no role."""
Roles: TypeAlias = tuple[Role, ...]
Build: TypeAlias = Callable[[], ir.Value]
Values: TypeAlias = tuple[ir.Value, ...]
"""One value for all experts, or one for each."""

_MOST_VALUES = 128
# Sorting rows costs more than multiplying them by smaller matrices.
_LEAST_WEIGHTS = 2048
# ONNX Runtime stacks separate matrices at load, unless the result would be larger.
_MOST_STACKED_BYTES = 1 << 30


def arranged(
    editor: Editor, anchor: ir.Node, value: ir.Value, roles: Roles, wanted: Roles
) -> ir.Value:
    """With the wanted axes. Those that it loses or gains have the size 1."""
    lost = [k for k, role in enumerate(roles) if role not in wanted]
    kept = [role for role in roles if role in wanted]
    value = editor.add_on_axes(anchor, "Squeeze", value, lost)
    if (order := [kept.index(role) for role in wanted if role in kept]) != sorted(order):
        value = transposed(editor, anchor, value, order)
    gained = [k for k, role in enumerate(wanted) if role not in kept]
    return editor.add_on_axes(anchor, "Unsqueeze", value, gained)


class Picking:
    """`plan` changes nothing. It declines, or gives what builds the value."""

    def __init__(
        self,
        editor: Editor,
        anchor: ir.Node,
        sizes: dict[Role, dims.Dim],
        layout: Roles,
        ids: Build,
        picked_tokens: Callable[[ir.Value], ir.Value],
    ) -> None:
        """`picked_tokens` gives the rows of a value in `layout` that the picks are made for."""
        self._editor, self._facts = editor, editor.facts
        self._anchor = anchor
        self._add = partial(editor.add, anchor)
        self._sizes = sizes
        self._layout = layout
        self._ids = cache(ids)
        self._picked_tokens = picked_tokens
        self._plans: dict[tuple[Values, Roles], Build] = {}
        self._visits = 0
        self.skipped: dict[ir.Node, None] = {}
        """The nodes that compute for all experts."""
        self.matrices: list[tuple[int, int]] = []
        """The depth and the width of each grouped product."""
        self.has_experts = False
        """Whether it has come upon anything that looks like them."""

    def plan(self, values: Values, roles: Roles) -> Build:
        if self._are_equal(values):
            values = values[:1]
        if (values, roles) not in self._plans:
            self._visits += 1
            require(self._visits <= _MOST_VALUES, "its experts have too many nodes")
            self._plans[values, roles] = cache(self._plan(values, roles))
        return self._plans[values, roles]

    def _are_equal(self, values: Values) -> bool:
        facts = (self._facts[value] for value in values)
        numbers = {None if x.scalar is None else (x.shape, x.scalar.tobytes()) for x in facts}
        return len(set(values)) == 1 or (len(numbers) == 1 and None not in numbers)

    def _shape(self, values: Sequence[ir.Value]) -> dims.Shape:
        shape, *others = {self._facts[value].shape for value in values}
        if shape is None or others:
            raise Declined("its experts' shapes are unknown, or differ")
        return shape

    def _plan(self, values: Values, roles: Roles) -> Build:
        shape = self._shape(values)
        roles = roles[len(roles) - len(shape) :]
        long = {role: size for role, size in zip(roles, shape, strict=True) if size != 1}
        are_whole = all(self._sizes.get(role, size) == size for role, size in long.items())
        require(are_whole and None not in long, "its experts' sizes are not provably alike")
        has_tokens = any(isinstance(role, int) for role in long)
        if len(values) == 1 and "expert" not in long:
            return partial(self._shared, values[0], roles, has_tokens)
        if all(self._facts[value].foldable or value.producer() is None for value in values):
            require(not has_tokens, "its experts have inputs of their own")
            table = self._table(values, roles, ("expert", "feature"))
            return lambda: self._looked_up(table())
        nodes = [node for value in values if (node := value.producer())]
        kinds = {(op_of(node), len(node.inputs), attribute_key(node)) for node in nodes}
        require(len(kinds) == 1 and len(nodes) == len(values), "its experts differ")
        self.skipped.update(dict.fromkeys(nodes))
        return self._plan_nodes(nodes, values, roles)

    def _plan_nodes(self, nodes: Sequence[ir.Node], values: Values, roles: Roles) -> Build:
        node, op = nodes[0], op_of(nodes[0])
        sources = tuple(operands(each)[0] for each in nodes) if node.inputs else ()
        if op in VIEW_OPS:
            return self.plan(sources, self._roles_before_view(sources, values, roles))
        if order := indexing.permutation(self._facts, node):
            return self.plan(sources, tuple(roles[axis] for axis in inverse(order)))
        if op == "Concat" and len(nodes) == 1 and roles[attribute(node, "axis")] == "expert":
            require(len(node.inputs) == self._sizes["expert"], "it joins groups of experts")
            self.has_experts = True
            return self.plan(
                tuple(operands(node)), tuple(None if x == "expert" else x for x in roles)
            )
        if op in ("Expand", "Tile") and len(nodes) == 1:
            return self._plan_repeats(values[0], roles)
        if op in ("Slice", "Split") and roles[-1] == "feature":
            return self._plan_cut(nodes, values, self.plan(sources, roles))
        if op in ("MatMul", "Gemm") and roles[-1] == "feature" and as_product(self._facts, node):
            return self._plan_layers(nodes, roles)
        if op in ("MatMul", "Einsum") and len(nodes) == 1 and len(node.inputs) == 2:
            return self._plan_bank(node, roles)
        require(is_elementwise(self._facts, node), f"its experts hold {node.op_type}")
        return self._plan_arithmetic(nodes, roles)

    def _shared(self, value: ir.Value, roles: Roles, has_tokens: bool) -> ir.Value:
        if not roles:
            return value
        value = arranged(self._editor, self._anchor, value, roles, self._layout)
        return self._picked_tokens(value) if has_tokens else value

    def _looked_up(self, table: ir.Value) -> ir.Value:
        """A kernel takes in a gather only if its index is a vector."""
        match self._facts[self._ids()].shape, self._facts[table].shape:
            case (_, int(picks)), (_, int(width)) if width > 0:
                rows = self._add("Gather", table, self._add("Reshape", self._ids(), [-1]))
                return self._add("Reshape", rows, [-1, picks, width])
        return self._add("Gather", table, self._ids())

    def _table(self, values: Values, roles: Roles, wanted: Roles) -> Build:
        """The experts' weights as one tensor."""
        if len(values) > 1:
            facts = [self._facts[value] for value in values]
            require(all(fact.foldable for fact in facts), "its experts' weights are not constant")
            count = dims.product((len(values), *self._shape(values)))
            fits = isinstance(count, int) and count * facts[0].dtype.itemsize <= _MOST_STACKED_BYTES
            require(fits, "its experts' weights are too large to be stacked at load")

        def build() -> ir.Value:
            pieces = [arranged(self._editor, self._anchor, x, roles, wanted) for x in values]
            return self._add("Concat", *pieces, axis=0) if pieces[1:] else pieces[0]

        return build

    def _roles_before_view(self, sources: Values, values: Values, roles: Roles) -> Roles:
        before, after = self._shape(sources), self._shape(values)
        long = [(role, size) for role, size in zip(roles, after, strict=True) if size != 1]
        keeps_axes = [size for _, size in long] == [size for size in before if size != 1]
        require(keeps_axes, "its experts reshape their tokens")
        remaining = (role for role, _ in long)
        return tuple(None if size == 1 else next(remaining) for size in before)

    def _plan_repeats(self, value: ir.Value, roles: Roles) -> Build:
        spread = indexing.as_broadcast(self._facts, value)
        shape, own = self._shape([value]), spread.source_shape(self._facts) or ()
        once = tuple(1 if x == "expert" else size for x, size in zip(roles, shape, strict=True))
        if not isinstance(spread.source, ir.Value) or (1,) * (len(once) - len(own)) + own != once:
            raise Declined("its experts repeat more than their input")
        return self.plan((spread.source,), roles)

    def _plan_cut(self, nodes: Sequence[ir.Node], values: Values, source: Build) -> Build:
        last = len(self._shape(values)) - 1
        cuts = [rowwise.cuts(self._facts, *pair) for pair in zip(nodes, values, strict=True)]
        is_alike = all(cut == cuts[0] for cut in cuts)
        require(is_alike and list(cuts[0]) == [last], "its experts cut more than their features")
        kept = cuts[0][last]
        return lambda: self._add("Slice", source(), [kept.start], [kept.stop], [-1], [kept.step])

    def _plan_arithmetic(self, nodes: Sequence[ir.Node], roles: Roles) -> Build:
        node = nodes[0]
        columns = [
            tuple(filter(None, each)) for each in zip(*(n.inputs for n in nodes), strict=True)
        ]
        require(all(len(each) in (0, len(nodes)) for each in columns), "its experts differ")
        bounds = filter(None, columns[1:]) if node.op_type == "Clip" else ()
        are_scalars = all(self._are_equal(each) and not self._shape(each) for each in bounds)
        require(are_scalars, "its experts have bounds of their own")
        builds = [self.plan(each, roles) if each else None for each in columns]

        def build() -> ir.Value:
            inputs = [each() if each else None for each in builds]
            made = self._editor.insert(self._anchor, node.op_type, inputs, dict(node.attributes))
            self._facts.infer(made)
            return made.outputs[0]

        return build

    def _plan_layers(self, nodes: Sequence[ir.Node], roles: Roles) -> Build:
        """Products with one matrix each, which the experts may share."""
        layers = [layer for node in nodes if (layer := as_product(self._facts, node))]
        biases = tuple(layer.bias for layer in layers if layer.bias)
        require(len(layers) == len(nodes) and len(biases) in (0, len(nodes)), "its experts differ")
        is_wide = self._facts[layers[0].result].dtype == ir.DataType.FLOAT
        may_round = is_wide or self._editor.options.fast_math
        require(not biases or may_round, "its 16-bit products would be rounded before their bias")
        rows = self.plan(tuple(layer.rows for layer in layers), roles)
        matrices, is_transposed = tuple(layer.matrix for layer in layers), layers[0].is_transposed

        def shared() -> ir.Value:
            return weights.multiply(self._editor, self._anchor, rows(), matrices[0], is_transposed)

        order = (1, 0) if is_transposed else (0, 1)
        product = shared if len(set(matrices)) == 1 else self._grouped(rows, matrices, order)
        if not biases:
            return product
        bias = self.plan(biases, roles)
        return lambda: self._add("Add", product(), bias())

    def _plan_bank(self, node: ir.Node, roles: Roles) -> Build:
        """A product with all experts' matrices at once."""
        terms, output, shapes = contractions.read(self._facts, node)
        role_of = dict(zip(output, roles, strict=True))
        labels = {role: label for label, role in role_of.items()}
        side = int(labels.get("feature") in terms[1])
        summed = [label for label in terms[side] if label not in output]
        require(len(summed) == 1 and "feature" in labels, "its experts are no plain products")
        axes: dict[str, Role] = {labels["expert"]: "expert", summed[0]: 0, labels["feature"]: 1}
        own, sizes = terms[1 - side], dict(zip(terms[side], shapes[side], strict=True))
        is_bank = {label for label, size in sizes.items() if size != 1} == axes.keys()
        depth = dict(zip(own, shapes[1 - side], strict=True)).get(summed[0])
        has_rows = labels["feature"] not in own and set(own) <= {*output, *summed}
        fits = depth == sizes[summed[0]] and sizes.get(labels["expert"]) == self._sizes["expert"]
        require(is_bank and has_rows and fits, "its experts are no plain products")
        given = operands(node)
        rows = self.plan((given[1 - side],), tuple(role_of.get(label, "feature") for label in own))
        return self._grouped(rows, (given[side],), tuple(map(axes.get, terms[side])))

    def _grouped(self, rows: Build, matrices: Values, roles: Roles) -> Build:
        """Among the matrices' roles, 0 is the axis that is summed and 1 the other."""
        self.has_experts = True
        sizes = dict(zip(roles, self._shape(matrices), strict=True))
        depth, width = sizes[0], sizes[1]
        if not (isinstance(depth, int) and isinstance(width, int)):
            raise Declined("its experts' sizes are not fixed")
        require(depth * width >= _LEAST_WEIGHTS, "its experts are too small to gain")
        require(self._facts[matrices[0]].dtype in MATRIX_TYPES, "no kernel has its experts' type")
        self.matrices.append((depth, width))
        # The matrices stay as they lie, and the kernel reads them either way round.
        is_transposed = roles.index(1) < roles.index(0)
        table = self._table(
            matrices, roles, ("expert", 1, 0) if is_transposed else ("expert", 0, 1)
        )

        def build() -> ir.Value:
            editor, anchor, last = self._editor, self._anchor, len(self._layout)
            chosen = self._add("Gather", table(), self._ids())
            if is_transposed:
                chosen = transposed(editor, anchor, chosen, [*range(last - 1), last, last - 1])
            product = self._add("MatMul", self._add("Unsqueeze", rows(), [last - 1]), chosen)
            return self._add("Squeeze", product, [last - 1])

        return build
