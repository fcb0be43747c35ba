"""Spells products, and the softmax and views around them, for the matrix schedule.

The inputs claim no shapes, so the program takes any, and a side that is not taken cannot fail.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir import DataType

from ortweld import _native
from ortweld.customops.schemas import DOMAIN, TYPE_NAMES
from ortweld.rewriter import strips
from ortweld.rewriter.analysis import dims, graphs
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, made_by, op_of, operands, optional_input
from ortweld.rewriter.analysis.indexing import is_matrix_transpose
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.shape_rules import slice_bounds
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.lowering.elementwise import Lowering

VIEWS = ("Reshape", "Unsqueeze", "Expand", "Transpose", "Slice")
_PRODUCT_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)
_MAX_WINDOW_RANK = 3


def is_product(facts: Facts, node: ir.Node) -> bool:
    """Whether it is a MatMul or Gemm that both devices can run: rows times a matrix."""
    if op_of(node) not in ("MatMul", "Gemm") or attribute(node, "transA"):
        return False
    weights = facts[node.inputs[1]]
    return weights.rank == 2 and weights.dtype == facts[node.outputs[0]].dtype in _PRODUCT_TYPES


def narrow_weights(facts: Facts, product: ir.Node) -> ir.Value | None:
    """The 16-bit tensor that a float32 product's matrix is a Cast of."""
    cast = made_by(product.inputs[1], "Cast")
    if cast is None or facts[cast.outputs[0]].dtype != DataType.FLOAT:
        return None
    return cast.inputs[0] if facts[cast.inputs[0]].dtype in _PRODUCT_TYPES[1:] else None


def _as_strips(facts: Facts, matrix: ir.Value) -> tuple[ir.Value, bool] | None:
    """The weights behind a matrix that the rule `layout` has stored, and if it is [N,K]."""
    reshape = made_by(matrix, "Reshape")
    swap = reshape and made_by(reshape.inputs[0], "Transpose")
    if not swap or facts[matrix].dtype != DataType.BFLOAT16:
        return None
    stored = operands(swap)[0]
    match facts[matrix].shape, list(attribute(swap, "perm", ())):
        case (int(depth), int(width)), strips.TO_MATRIX:
            is_transposed = False
        case (int(width), int(depth)), strips.TO_TRANSPOSED:
            is_transposed = True
        case _:
            return None
    is_laid_out = facts[stored].shape == strips.shape_for(depth, width)
    return (stored, is_transposed) if is_laid_out and facts[stored].constant is not None else None


def is_conditional(node: ir.Node) -> bool:
    """Whether it is a Compute that chooses between products, by the first input that it has."""
    if (node.domain, node.op_type) != (DOMAIN, "Compute"):
        return False
    program = _native.Program.parse(attribute(node, "program"))
    return {"if", "dot"} <= {each.name for each in program.instructions}


def is_tensor_step(facts: Facts, node: ir.Node) -> bool:
    """Whether it is a view, a batched product or the like that CpuCompute can hold."""
    return _numbers(facts, node) is not None


def _numbers(facts: Facts, node: ir.Node) -> Sequence[int] | None:
    """What follows the operands of the node's instruction. None if there is none for it."""
    if not node.inputs or (first := facts[node.inputs[0]]).dtype not in TYPE_NAMES:
        return None
    given, last = [facts[value] for value in operands(node)], (-1, (first.rank or 0) - 1)
    match op_of(node):
        case "Reshape" | "Expand" if len(given) == 2 and given[1].is_short and given[1].rank == 1:
            return [int(attribute(node, "allowzero") == 1)]
        case "Unsqueeze":
            axes = attribute(node, "axes") or facts[optional_input(node, 1)].integers or ()
            return axes if len(axes) == 1 else None
        case "Transpose":
            return list(attribute(node, "perm", range(first.rank or 0)[::-1])) or None
        case "Slice":
            match slice_bounds([facts[value] for value in node.inputs]):
                case [(axis, int(start), int(end), 1)] if axis in last:
                    return [start, end]
        case "Concat" if attribute(node, "axis") in last and len(given) > 1:
            # ONNX Runtime lets an empty piece have any other sizes, and a program does not.
            leading = {each.shape[:-1] if each.shape else None for each in given}
            return [] if len(leading) == 1 and None not in leading else None
        case "Softmax" if attribute(node, "axis", -1 if facts.opset >= 13 else 1) in last:
            return [] if first.dtype != DataType.DOUBLE else None
        case "MatMul" if (first.rank or 0) >= 2 and (given[1].rank or 0) >= 3:
            return []
        case "Conv":
            return _window(facts, node)
    return None


def _window(facts: Facts, node: ir.Node) -> list[int] | None:
    kernel = facts[node.inputs[1]].shape or ()
    sizes = kernel[2:]
    rank = len(sizes)
    steps = [*attribute(node, "strides", [1] * rank), *attribute(node, "dilations", [1] * rank)]
    pads = list(attribute(node, "pads", [0] * 2 * rank))
    is_plain = (
        0 < rank <= _MAX_WINDOW_RANK
        and attribute(node, "group", 1) == 1
        and attribute(node, "auto_pad", "NOTSET") == "NOTSET"
        and tuple(attribute(node, "kernel_shape", sizes)) == sizes
        and len(steps) == len(pads) == 2 * rank
        and all(facts[bias].shape == kernel[:1] for bias in operands(node)[2:])
    )
    return steps + pads if is_plain else None


@dataclass(frozen=True)
class _Sizes:
    """Stands for an input that is read as a shape."""

    value: ir.Value


class ProductLowering(Lowering):
    def __init__(self, editor: Editor, nodes: Collection[ir.Node]) -> None:
        super().__init__(editor, set(nodes))
        self.spared: set[ir.Value] = set()
        """Casts and transposes of weights, which the program does itself."""

    def tensor(self, value: ir.Value) -> int:
        """A constant of one element stays an input, or a row kernel would take it as a matrix."""
        fact = self.facts[value]
        if fact.constant is None:
            return self.stored(value)
        return self.program.input_for(value, fact.dtype)

    def sizes(self, value: ir.Value) -> int:
        if _Sizes(value) not in self.program.inputs:
            self.program.inputs[_Sizes(value)] = self.program.sizes(None)
        return self.program.inputs[_Sizes(value)]

    def numbers(self, node: ir.Node) -> Sequence[int]:
        return _numbers(self.facts, node) or ()

    def _needs(self, value: ir.Value) -> Iterable[ir.Value]:
        needed, node = list(super()._needs(value)), self._maker(value)
        if node is None or node.op_type not in (*VIEWS, "MatMul", "Gemm"):
            return needed
        return [each for each in needed if each not in node.inputs[1:2]]

    def _lower_alone(self, value: ir.Value) -> int:
        node = self._maker(value)
        if node is None or node.op_type not in _SPELLINGS:
            return super()._lower_alone(value)
        result, dtype = _SPELLINGS[node.op_type](self, node), self.facts[value].dtype
        is_moved = node.op_type in (*VIEWS, "Concat")
        return result if is_moved else self.program.cast(result, self.kept_type(dtype))

    def weights(self, node: ir.Node) -> int:
        """A product's right factor, as the model stores it."""
        facts, weights = self.facts, operands(node)[1]
        is_transposed, dtype = bool(attribute(node, "transB")), facts[weights].dtype
        if self._maker(weights) is None and (narrow := narrow_weights(facts, node)) is not None:
            self.spared.add(weights)
            weights = narrow
        if (swap := made_by(weights, "Transpose")) and is_matrix_transpose(facts, swap):
            self.spared.add(weights)
            weights, is_transposed = operands(swap)[0], not is_transposed
        if self._maker(weights) is None and (found := _as_strips(facts, weights)):
            self.spared.add(weights)
            stored, is_turned = found
            matrix = self._from_strips(stored)
            is_transposed ^= is_turned
        else:
            matrix = self.tensor(weights)
        matrix = self.program.cast(matrix, dtype)
        return self.program.transpose(matrix, [1, 0]) if is_transposed else matrix

    def _from_strips(self, stored: ir.Value) -> int:
        count, pairs, *_ = self.facts[stored].shape or ()
        ordered = self.program.transpose(self.tensor(stored), strips.TO_MATRIX)
        shape = dims.multiply(pairs, 2), dims.multiply(count, strips.COLUMNS)
        return self.program.reshaped(ordered, shape)


def _product(lowering: ProductLowering, node: ir.Node) -> int:
    program, (left, right, *biases) = lowering.program, operands(node)

    def scaled(operand: int, name: str) -> int:
        scale = attribute(node, name, 1)
        if scale == 1:
            return operand
        return program.apply("mul", operand, program.scalar(DataType.FLOAT, scale))

    rows = lowering.tensor(left)
    matrix = lowering.weights(node) if is_product(lowering.facts, node) else lowering.tensor(right)
    result = scaled(program.dot(rows, matrix), "alpha")
    if not biases or attribute(node, "beta", 1) == 0:
        return result
    return program.apply("add", result, scaled(lowering.widened(biases[0]), "beta"))


def _conv(lowering: ProductLowering, node: ir.Node) -> int:
    program, window = lowering.program, lowering.numbers(node)
    image, kernel, *biases = map(lowering.tensor, operands(node))
    result = program.emit("conv", [image, kernel], window)
    if not biases:
        return result
    column = biases[0]
    for _ in range(len(window) // 4):
        column = program.emit("unsqueeze", [column], [-1])
    return program.apply("add", result, program.cast(column, DataType.FLOAT))


def _softmax(lowering: ProductLowering, node: ir.Node) -> int:
    return lowering.program.emit("softmax", [lowering.widened(operands(node)[0])], [])


def _concat(lowering: ProductLowering, node: ir.Node) -> int:
    return lowering.program.emit("concat", [*map(lowering.tensor, operands(node))], [])


def _view(lowering: ProductLowering, node: ir.Node) -> int:
    program, numbers = lowering.program, lowering.numbers(node)
    source = lowering.tensor(operands(node)[0])
    match node.op_type:
        case "Reshape":
            return program.emit("reshape", [source, lowering.sizes(operands(node)[1])], numbers)
        case "Expand":
            return program.broadcast_with(source, lowering.sizes(operands(node)[1]))
        case "Transpose":
            return program.transpose(source, numbers)
    return program.emit("crop" if node.op_type == "Slice" else "unsqueeze", [source], numbers)


_SPELLINGS: dict[str, Callable[[ProductLowering, ir.Node], int]] = {
    **dict.fromkeys(VIEWS, _view),
    "MatMul": _product,
    "Gemm": _product,
    "Conv": _conv,
    "Softmax": _softmax,
    "Concat": _concat,
}


def _is_weight(facts: Facts, node: ir.Node) -> bool:
    """Whether it is a constant, or a Transpose that products can do themselves."""
    result = node.outputs[0]
    if op_of(node) == "Constant":
        return facts[result].dtype in TYPE_NAMES
    only_weights = all(
        position == 1 and is_product(facts, user) for user, position in result.uses()
    )
    return is_matrix_transpose(facts, node) and only_weights


def lower_products(
    editor: Editor,
    op_type: str,
    nodes: Sequence[ir.Node],
    results: Sequence[Sequence[ir.Value]],
    condition: ir.Value | None = None,
) -> tuple[list[ir.Value | None], dict[str, str]]:
    """A node's inputs and attributes. With a condition, there are results for each of two sides."""
    facts, lowering = editor.facts, ProductLowering(editor, nodes)
    program = lowering.program
    for node in nodes:
        require(
            is_product(facts, node)
            or is_elementwise(facts, node)
            or _is_weight(facts, node)
            or (op_type == "CpuCompute" and is_tensor_step(facts, node)),
            f"a branch holds {node.op_type}: neither elementwise nor rows times a matrix",
        )
    try:
        flag = None if condition is None else program.input_for(condition, DataType.BOOL)
        outputs, *others = ([*map(lowering.stored, side)] for side in results)
        if flag is not None:
            outputs = [
                program.condition(flag, *pair) for pair in zip(outputs, *others, strict=True)
            ]
        # The definition has all of the nodes, also those that no result needs.
        for value in graphs.outer_reads(nodes):
            is_given = value in lowering.spared or _Sizes(value) in program.inputs
            if facts[value].constant is None and not is_given:
                program.input_for(value, facts[value].dtype)
        attributes = {"program": str(program.finish(outputs))}
        keys = [key.value if isinstance(key, _Sizes) else key for key in program.inputs]
        inputs: list[ir.Value | None] = [key for key in keys if isinstance(key, ir.Value)]
        require(len(set(inputs)) == len(inputs), "it reads a shape as data too")
        if op_type == "Compute":
            inputs.insert(0, None)
        types = [None if value is None else facts[value].dtype for value in inputs]
        _native.validate_node(op_type, {**attributes}, types, [*map(program.dtype, outputs)])
    except _native.ProgramError as error:
        raise Declined(f"one kernel cannot hold it: {error}") from error
    return inputs, attributes
