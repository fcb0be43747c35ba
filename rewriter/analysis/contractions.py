"""Reads an Einsum, and plans it as steps that each join two tensors."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ortweld.rewriter.analysis import dims
from ortweld.rewriter.analysis.declined import require
from ortweld.rewriter.analysis.facts import Facts
from ortweld.rewriter.analysis.graphs import attribute, operands
from ortweld.rewriter.analysis.rowwise import LONG_RUN, run_length

_MAX_OPERANDS = 8
_MATMUL = "...ij,...jk->...ik"
# Above this many multiplications, ONNX Runtime's call to the BLAS for each batch entry pays off.
_SMALL, _SHALLOW = 256, 8
LARGE_PRODUCTS = "its products are large enough for ONNX Runtime's batched ones"
# That call takes as long as starting this many loops.
_FEW_RUNS = 4
# A size that is not fixed counts as this when orders are compared.
_LARGE = 1 << 16

Labels = tuple[str, ...]


@dataclass(frozen=True)
class Step:
    left: int
    right: int
    """They number the operands, and then the steps' results."""
    summed: Labels
    kept: Labels
    is_matrix: bool
    """The right one is a matrix that all of the left one shares."""
    shared: Labels = ()
    """The labels that both have."""
    labels: Labels = ()
    """The axes of a Mul of the two."""
    run: int = 1
    """How many elements a Mul of the two takes at once."""
    pays_alone: bool = True
    """Its plain nodes are faster than stock's Einsum even if no kernel takes them."""

    is_large: bool = False
    """It gains only where a kernel saves the gathers and scatters around it too."""

    def is_by_rows(self, label: str) -> bool:
        return self.kept[:1] == (label,) and label in self.shared


@dataclass(frozen=True)
class Contraction:
    terms: list[Labels]
    """For each operand. A label is empty where the operand has the size 1."""
    reduced: list[Labels]
    """Likewise, once the labels that it alone has, and the result lacks, are summed."""
    output: Labels
    sizes: dict[str, int | None]
    steps: list[Step]


def _spelled_out(term: str, rank: int) -> Labels:
    """An ellipsis becomes numbers, which count from the right as broadcasting does."""
    before, ellipsis, after = term.partition("...")
    count = rank - len(before + after)
    require(count >= 0 if ellipsis else count == 0, "its equation does not fit its operands")
    require(all(x.isascii() and x.isalpha() for x in before + after), "its equation is malformed")
    return (*before, *map(str, reversed(range(count))), *after)


def read(facts: Facts, node: ir.Node) -> tuple[list[Labels], Labels, list[dims.Shape]]:
    """The operands' labels, the result's, and the operands' shapes."""
    equation = _MATMUL if node.op_type == "MatMul" else str(attribute(node, "equation"))
    left, arrow, right = equation.replace(" ", "").partition("->")
    shapes = [shape for value in operands(node) if (shape := facts[value].shape) is not None]
    require(len(shapes) == len(node.inputs) == left.count(",") + 1, "its shapes are unknown")
    require(len(shapes) <= _MAX_OPERANDS, f"it has more than {_MAX_OPERANDS} operands")
    terms = [_spelled_out(term, len(x)) for term, x in zip(left.split(","), shapes, strict=True)]
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(x for x, n in counts.items() if n == 1 and x.isalpha()))
    spread = sum(label.isdigit() for label in counts) if "..." in right else 0
    output = _spelled_out(right, len(right.replace("...", "")) + spread)
    require(counts.keys() >= set(output), "its equation is malformed")
    require(all(len(set(x)) == len(x) for x in (*terms, output)), "it takes a diagonal")
    return terms, output, shapes


def plan(facts: Facts, node: ir.Node, may_cancel: bool) -> Contraction:
    """Declines an Einsum that ONNX Runtime does as well.

    Stock joins the operands from left to right. If they `may_cancel`, the sums that it starts
    with come first here too, since they may be exact."""
    labels, output, shapes = read(facts, node)
    found: dict[str, set[dims.Dim]] = {label: set() for term in labels for label in term}
    terms = []
    for term, shape in zip(labels, shapes, strict=True):
        terms.append(tuple("" if n == 1 else x for x, n in zip(term, shape, strict=True)))
        for label, size in zip(term, shape, strict=True):
            found[label] |= {size} - {1}
    sizes: dict[str, int | None] = {}
    for label, each in found.items():
        fixed = [size for size in each if isinstance(size, int)]
        require(0 not in fixed and len(fixed) <= 1, "it is empty, or its sizes disagree")
        is_fixed = len(each) == len(fixed)
        require(is_fixed or label in output, "it sums over a size that is not fixed")
        sizes[label] = math.prod(fixed) if is_fixed else None
    counts = Counter(label for term in terms for label in term)
    reduced = [tuple(x for x in term if x and (counts[x] > 1 or x in output)) for term in terms]
    require(len(terms) > 1, "it has one operand, which ONNX Runtime moves or sums directly")
    return Contraction(terms, reduced, output, sizes, _order(reduced, output, sizes, may_cancel))


def _order(
    terms: Sequence[Labels], output: Labels, sizes: dict[str, int | None], follows_stock: bool
) -> list[Step]:
    """Greedily, the pair with the least work first."""

    def count(labels: set[str]) -> int:
        return math.prod(sizes[label] or _LARGE for label in labels)

    live, steps = dict(enumerate(terms)), list[Step]()
    while len(live) > 1:
        pair = (max(live) if steps else 0, len(steps) + 1)
        follows_stock = follows_stock and _sums(live, pair, output)
        if not follows_stock:
            pairs = itertools.combinations(live, 2)
            pair = min(pairs, key=lambda pair: count({*live[pair[0]], *live[pair[1]]}))
        left, right = sorted(pair, key=lambda k: -count(set(live[k])))
        a, b = live.pop(left), live.pop(right)
        later = {*output, *itertools.chain(*live.values())}
        both = tuple(dict.fromkeys((*a, *b)))
        summed = tuple(label for label in both if label not in later)
        is_matrix = bool(summed) and set(a) & set(b) == set(summed) < set(a)
        is_matrix &= None not in map(sizes.get, b)
        kept = tuple(label for label in both if label in later)
        step = Step(left, right, summed, kept, is_matrix)
        if not is_matrix:
            kept = (*(x for x in output if x in kept), *(x for x in kept if x not in output))
            step = _by_elements(replace(step, kept=kept), a, b, sizes, is_only=len(terms) == 2)
        live[len(terms) + len(steps)] = kept
        steps.append(step)
    return steps


def _by_elements(
    step: Step, a: Labels, b: Labels, sizes: dict[str, int | None], is_only: bool
) -> Step:
    """Stock calls the BLAS once for each entry of the batch. A Mul starts a loop for each run."""
    # What a shared operand lacks is a batch to it.
    own = {x for x in set(a) ^ set(b) if sizes[x] or not set(b) <= set(a)}
    work = math.prod(sizes[label] or _LARGE for label in (*own, *step.summed))
    is_large = bool(step.summed and own) and work > _SMALL
    # The BLAS gains by using each element often, which takes three long sides.
    sides = (step.summed, set(b) - set(a))
    shortest = min(math.prod(sizes[label] or _LARGE for label in side) for side in sides)
    require(not is_large or shortest <= _SHALLOW, LARGE_PRODUCTS)
    has_vector = set(b) <= set(a)
    labels = (*step.kept, *step.summed)
    if is_large and has_vector and step.kept == tuple(x for x in a if x in step.kept):
        labels = a  # so that the larger operand is not transposed
    run = run_length(*([sizes[x] or _LARGE if x in term else 1 for x in labels] for term in (a, b)))
    pays_alone = not own or work <= _FEW_RUNS * run or (run >= LONG_RUN and not step.summed)
    if is_only and own != set(a) ^ set(b):
        # Stock has that batch in one call, and no other step makes up for a loss.
        is_in_order = a == tuple(label for label in labels if label in a)
        pays_alone &= run >= LONG_RUN and is_in_order
    shared = tuple(label for label in a if label in b)
    return replace(
        step,
        shared=shared,
        labels=labels,
        run=run,
        pays_alone=pays_alone and not is_large,
        is_large=is_large,
    )


def _sums(live: dict[int, Labels], pair: tuple[int, int], output: Labels) -> bool:
    """Whether joining the pair sums over a label."""
    others = (labels for k, labels in live.items() if k not in pair)
    later = {*output, *itertools.chain(*others)}
    return not later.issuperset(live[pair[0]] + live[pair[1]])
