"""Which nodes the matrix schedule may hold, and which of their operands it computes itself.

A kernel holds one product with weights and the arithmetic after it. On the CPU it may instead hold
two batched products and a softmax, with the views and the arithmetic that arrange their factors.
"""

import onnx_ir as ir
from onnx_ir import DataType

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.graphs import op_of, operands
from ortweld.rewriter.analysis.opcodes import is_elementwise
from ortweld.rewriter.analysis.support import runs_natively
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.fusion.gain import is_smaller
from ortweld.rewriter.fusion.steps import Region, Step
from ortweld.rewriter.lowering.products import VIEWS, is_product, is_tensor_step, narrow_weights

PRODUCT_OPS = ("MatMul", "Gemm", "Conv")
# Below this, what a tile costs to set up outweighs stock's float32 kernel and the Casts.
_LEAST_CHANNELS = 8
_FEW_ROWS = range(2, 9)
_LEAST_STREAMED = 1 << 13
_LEAST_HEAD_WIDTH = 32


def takes_tiles(editor: Editor, node: ir.Node, keeps_halves: bool) -> bool:
    """These are for the CPU alone. A model that `keeps_halves` as weights computes in float32."""
    dtype = editor.facts[node.outputs[0]].dtype
    is_narrow = dtype == DataType.BFLOAT16 or (keeps_halves and dtype == DataType.FLOAT)
    return is_narrow and not editor.target.has_bf16_kernels


def is_streamed(editor: Editor, node: ir.Node) -> bool:
    """Whether a few float32 rows multiply each of a batch of large matrices, as a decoder's shared
    heads do. Stock packs each matrix first, which takes longer than the product."""
    facts = editor.facts
    if op_of(node) != "MatMul" or editor.target.is_device:
        return False
    left, right = (facts[value] for value in operands(node))
    if left.dtype != DataType.FLOAT or right.foldable or min(left.rank or 0, right.rank or 0) < 3:
        return False
    height, matrix = (left.shape or ())[-2:-1], (right.shape or ())[-2:]
    if known_size(dims.product(height), editor.options.dims) not in _FEW_ROWS:
        return False
    size = known_size(dims.product(matrix), editor.options.dims)
    if size is not None:
        return size >= _LEAST_STREAMED
    # Beside a head's width, a size that is not known is the length of a cache.
    return any(isinstance(side, int) and side >= _LEAST_HEAD_WIDTH for side in matrix)


class MatrixSteps:
    """It must be shown a graph's nodes in their order."""

    def __init__(self, editor: Editor, keeps_halves: bool) -> None:
        self._editor = editor
        self._facts = editor.facts
        self._keeps_halves = keeps_halves
        self._products: dict[ir.Value, tuple[ir.Node, ...]] = {}
        """Those that lead to each step's result inside its kernel."""
        self._places: dict[ir.Node, int] = {}
        self._batched: set[ir.Node] = set()

    def step(self, editor: Editor, node: ir.Node) -> Step | None:
        sources = self._sources(node) if len(node.outputs) == 1 else None
        if sources is None:
            return None
        products = max(map(self._before, sources), key=len, default=())
        if node.op_type in PRODUCT_OPS:
            self._places[node] = len(self._places)
            products = (*products, node)
        self._products[node.outputs[0]] = products
        return Step(node, sources, [value for value in operands(node) if value not in sources])

    def gains(self, editor: Editor, region: Region) -> bool:
        """Without a product, it must swap parts of rows and work on them, as a rotation does."""
        ops = {node.op_type for node in region.steps}
        if not ops.isdisjoint(PRODUCT_OPS):
            return True
        joins = (node for node in region.steps if node.op_type == "Concat")
        readers = (n for join in joins if self._takes_tiles(join) for n in join.successors())
        return "Slice" in ops and any(n in region.steps and self._is_arithmetic(n) for n in readers)

    def _sources(self, node: ir.Node) -> list[ir.Value] | None:
        """None if the node is no step."""
        op, result = op_of(node), self._facts[node.outputs[0]]
        if op == "Conv":
            return [] if self._is_convolution(node) else None
        is_batched = op == "MatMul" and (self._takes_tiles(node) or is_streamed(self._editor, node))
        if is_batched and is_tensor_step(self._facts, node):
            return self._batched_sources(node)
        if op in PRODUCT_OPS:
            return [] if self._reads_weights(node) else None
        if result.foldable or result.on_host:
            return None
        if self._is_arithmetic(node):
            return self._arithmetic_sources(node)
        if self._editor.target.has_bf16_kernels or not is_tensor_step(self._facts, node):
            return None
        given = operands(node) if op == "Concat" else operands(node)[:1]
        if op == "Softmax":
            return given if self._are_scores(given[0], node) else None
        if op in ("Reshape", "Transpose") and self._batched.issuperset(self._before(given[0])):
            return given
        return [value for value in given if not self._before(value)]

    def _before(self, value: ir.Value) -> tuple[ir.Node, ...]:
        return self._products.get(value, ())

    def _takes_tiles(self, node: ir.Node) -> bool:
        return takes_tiles(self._editor, node, self._keeps_halves)

    def _is_convolution(self, node: ir.Node) -> bool:
        if not takes_tiles(self._editor, node, keeps_halves=False):
            return False
        is_plain = is_tensor_step(self._facts, node)
        require(is_plain, "it has groups, automatic padding or an unknown kernel")
        channels = (self._facts[node.inputs[1]].shape or (0,))[0]
        require(not isinstance(channels, int) or channels >= _LEAST_CHANNELS, "it has few channels")
        return True

    def _reads_weights(self, node: ir.Node) -> bool:
        if not (self._lacks_kernel(node) or self._has_narrow_weights(node)):
            return False
        require(is_product(self._facts, node), "it is not provably a product of matrices")
        return True

    def _lacks_kernel(self, node: ir.Node) -> bool:
        editor, dtype = self._editor, self._facts[node.outputs[0]].dtype
        if dtype != DataType.BFLOAT16:
            return False
        is_native = runs_natively(node, dtype, editor.target, editor.opset)
        return dtype in editor.imitated or not is_native

    def _has_narrow_weights(self, node: ir.Node) -> bool:
        """Whether it is a float32 product whose weights would otherwise be widened whole."""
        weights = narrow_weights(self._facts, node)
        if weights is None or self._editor.target.has_bf16_kernels:
            return False
        fact = self._facts[weights]
        return fact.foldable and (self._keeps_halves or fact.dtype == DataType.BFLOAT16)

    def _batched_sources(self, node: ir.Node) -> list[ir.Value]:
        self._batched.add(node)
        first, second = operands(node)
        sources = [value for value in (first, second) if not self._before(value)]
        if first is not second and self._are_scores(first, node):
            sources.append(first)
        return sources

    def _are_scores(self, value: ir.Value, reader: ir.Node) -> bool:
        """Whether one batched product leads to it, in a type that the reader keeps."""
        products = self._before(value)
        if len(products) != 1 or products[0] not in self._batched or self._is_view(value):
            return False
        own_type = self._facts[products[0].outputs[0]].dtype
        return self._facts[reader.outputs[0]].dtype in (DataType.FLOAT, own_type)

    def _is_view(self, value: ir.Value) -> bool:
        maker = value.producer()
        return maker is not None and maker.op_type in VIEWS

    def _is_arithmetic(self, node: ir.Node) -> bool:
        # ONNX Runtime keeps float32 between float16 nodes, which a region's edge would lose.
        types = {self._facts[value].dtype for value in (*node.inputs, *node.outputs)}
        is_half = DataType.FLOAT16 in types and node.op_type != "Cast"
        return is_elementwise(self._facts, node) and not is_half

    def _arithmetic_sources(self, node: ir.Node) -> list[ir.Value]:
        """It follows the latest product among its operands, if there is any."""
        given = operands(node)
        followed = [self._before(x) for x in given if self._before(x) and not self._is_view(x)]
        if followed:
            latest = max(followed, key=lambda products: self._places[products[-1]])
            return [x for x in given if self._before(x) == latest and not self._is_view(x)]
        # Work on a value that is broadcast would be repeated for each element of the result.
        shape = self._facts[node.outputs[0]].shape
        plain = (value for value in given if not self._before(value))
        return [x for x in plain if self._is_view(x) or not is_smaller(self._facts[x].shape, shape)]
