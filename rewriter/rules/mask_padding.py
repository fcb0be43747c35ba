"""On CUDA, a compact is padded to its mask's length where that changes no result.

    %2 = compact i64 %1 %0 0   ->   %2 = compact i64 %1 %0 0 optional pad

The host then never learns the count, so it does not wait, and the model can be captured. A padded
index is out of range, and only some nodes can skip it. Once the other rules have run, `guard` tells
its readers to, or takes the padding back if one cannot.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import onnx_ir as ir

from ortweld import _native
from ortweld.customops.schemas import DOMAIN, INPUTS
from ortweld.rewriter.analysis import capture, dims, graphs, masks
from ortweld.rewriter.analysis.costs import known_size
from ortweld.rewriter.analysis.declined import Declined, require
from ortweld.rewriter.analysis.graphs import attribute, op_of, operands
from ortweld.rewriter.analysis.padded_rows import MOVING_OPS, PaddedRows
from ortweld.rewriter.analysis.products import as_product, fits_kernel
from ortweld.rewriter.editing.editor import Editor
from ortweld.rewriter.editing.spreading import as_column
from ortweld.rewriter.rules.rule import Finding

_MOVING_INSTRUCTIONS = ("reshape", "slice", "broadcast", "transpose", "concat", "cast")
_INDEX_NAMES = (("index",), ("indices",))


def _compactions(editor: Editor) -> Iterator[list[ir.Node]]:
    """The nodes whose results are compacts, by mask."""
    found: dict[ir.Value | None, list[ir.Node]] = defaultdict(list)
    for node in editor.nodes("Compute", domain=DOMAIN):
        if masks.compacts_of(node):
            found[node.inputs[1]].append(node)
    return iter(found.values())


def search(editor: Editor) -> Iterator[Finding]:
    for found in _compactions(editor) if editor.target.is_device else ():
        if any(node in editor.welded_earlier for node in found):
            continue
        try:
            readers = _padded_readers(editor, found)
        except Declined as refusal:
            yield Finding(found[0], f"the host waits for its count: {refusal.reason}")
        else:
            reason = "it is padded, so the host does not wait for its count"
            yield Finding(found[0], reason, partial(_pad, editor, found, readers))


def _padded_readers(editor: Editor, compacts: Sequence[ir.Node]) -> list[ir.Node]:
    facts, first = editor.facts, compacts[0]
    compact = masks.compacts_of(first)[0]
    count = (facts[first.outputs[0]].shape or ())[
        0 if "number" in compact.flags else compact.axes[0]
    ]
    assert isinstance(count, dims.Polynomial) and count.unknown
    readers = PaddedRows(facts, compacts, count).nodes
    # A row kernel skips padding. Stock's products would not, so they have to be small.
    products = filter(None, (as_product(facts, node) for node in readers))
    large = [product for product in products if not fits_kernel(facts, product)]
    rows = known_size(dims.product(facts[first.inputs[1]].shape or ()), editor.options.dims)
    machine = editor.target.machine
    each = sum(
        max(2 * p.depth * p.width / machine.operations, 4 * (p.depth + p.width) / machine.bytes)
        for p in large
    )
    is_cheap = not large or (rows is not None and rows * each <= machine.branch)
    require(is_cheap, "a large product would also multiply the rows that it drops")
    return readers


def _pad(editor: Editor, compacts: Sequence[ir.Node], readers: Sequence[ir.Node]) -> None:
    facts = editor.facts
    # Several nodes could not agree on when to do without.
    settings = "pad" if len(compacts) > 1 else "optional pad"
    for node in compacts:
        _edit_program(node, r"( = compact .*)", rf"\1 {settings}")
    # Stock's ScatterND would clamp the padding, where its ScatterElements skips it.
    for node in readers:
        if op_of(node) != "ScatterND" or attribute(node, "reduction", "none") != "none":
            continue
        data, indices, updates = operands(node)
        shape, given = facts[data].shape or (), facts[updates].shape or ()
        if (facts[indices].shape or ())[1:] == (1,) and shape and given[1:] == shape[1:]:
            index = as_column(editor, node, indices, len(shape))
            if len(shape) > 1:
                index = editor.add(node, "Expand", index, editor.add(node, "Shape", updates))
            editor.replace_node(node, editor.add(node, "ScatterElements", data, index, updates))


def _edit_program(node: ir.Node, pattern: str, replacement: str) -> None:
    text = re.sub(pattern, replacement, attribute(node, "program"))
    node.attributes.add(ir.AttrString("program", text))


def guard(editor: Editor) -> Iterator[Finding]:
    def unpad(nodes: Sequence[ir.Node]) -> None:
        for node in nodes:
            _edit_program(node, r" (optional|pad)\b", "")

    for found in _compactions(editor):
        if not any("pad" in each.flags for node in found for each in masks.compacts_of(node)):
            continue
        try:
            readers = _index_readers(editor, found)
        except Declined as refusal:
            reason = f"the host waits for its count after all: {refusal.reason}"
            yield Finding(found[0], reason, partial(unpad, found))
            continue
        for node in readers:
            if node.domain == DOMAIN and "padded" not in node.attributes:
                rewrite = partial(node.attributes.add, ir.AttrInt64("padded", 1))
                yield Finding(
                    node, "it skips the padding of a mask's indices", rewrite, rule="masks"
                )


def _index_readers(editor: Editor, compacts: Sequence[ir.Node]) -> list[ir.Node]:
    """Declines unless they only move the compacts' integers, or take them as an index."""
    results = (value for node in compacts for value in node.outputs)
    readers: dict[ir.Node, None] = {}

    def moved(value: ir.Value) -> Iterator[ir.Value]:
        for reader, position in value.uses():
            name = f"{reader.op_type} node {graphs.describe(reader)!r}"
            results = _moved_by(editor, reader, position)
            if results is None:
                raise Declined(f"{name} would not skip padding")
            readers[reader] = None
            yield from results

    indices = [value for value in results if editor.facts[value].dtype in masks.INDEX_TYPES]
    list(graphs.reachable(indices, moved))
    return list(readers)


def _moved_by(editor: Editor, node: ir.Node, position: int) -> Sequence[ir.Value] | None:
    """The results that hold the padded index as well. None if the node would compute with it."""
    facts, op = editor.facts, op_of(node)
    if node.domain == DOMAIN and "program" in node.attributes:
        return _moved_by_program(node, position)
    if node.domain == DOMAIN:
        # A nested model's nodes were looked at before they were nested.
        is_nested = node in editor.welded_earlier and node.op_type.startswith("Device")
        return [] if is_nested or INPUTS[node.op_type][position:][:1] in _INDEX_NAMES else None
    if op == "Shape":
        return []
    if not capture.is_on_device(node, facts, editor.target):
        return None
    are_indices = all(facts[value].dtype in masks.INDEX_TYPES for value in node.outputs)
    if position == 1 and op in ("Gather", "ScatterElements"):
        return None if op == "Gather" and are_indices else []
    return node.outputs if op in MOVING_OPS and are_indices else None


def _moved_by_program(node: ir.Node, position: int) -> list[ir.Value] | None:
    program = _native.Program.parse(attribute(node, "program"))
    steps = program.instructions
    padded = {[k for k, step in enumerate(steps) if step.name == "input"][position - 1]}
    for number, step in enumerate(steps):
        read = [k for k, operand in enumerate(step.operands) if operand in padded]
        is_index = (step.name, read) in (("gather", [1]), ("scatter", [2])) and not step.axes
        if not read or is_index:
            continue
        if step.name not in _MOVING_INSTRUCTIONS or step.dtype not in masks.INDEX_TYPES:
            return None
        padded.add(number)
    results = [value for value, k in zip(node.outputs, program.outputs, strict=True) if k in padded]
    # A kernel that skips a position stores nothing there.
    skips = any(step.name in ("gather", "scatter") for step in steps)
    return None if results and skips else results
