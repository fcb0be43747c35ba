"""A minute of what `make soak` does at length."""

import onnx
import pytest
from random_graphs.checks import check_seed
from random_graphs.generator import Recipe, generate
from random_graphs.soak import soak

import ortweld
from ortweld.customops.schemas import INPUTS
from ortweld.rewriter.lowering import elementwise

BATCHES, BATCH = 10, 50
LATER_BATCHES = [pytest.param(k, marks=pytest.mark.slow) for k in range(1, BATCHES)]


@pytest.mark.parametrize("batch", [0, *LATER_BATCHES])
def test_rewritten_graphs_give_stock_results(provider, batch):
    """In a process of their own, since stock itself crashes on a few of them."""
    totals = soak(range(batch * BATCH, (batch + 1) * BATCH), provider, workers=1)
    assert not totals["failed"]
    assert totals["rewritten"] > BATCH / 2


@pytest.mark.slow
def test_every_rule_and_op_is_reached():
    old_ops = {"Fused", "Rows", "Aggregate", "SegmentSoftmax", "Dense", "Tiled", "Conditional"}
    missing = {*ortweld.RULES, *INPUTS} - old_ops
    for seed in range(BATCHES * BATCH):
        case = generate(Recipe.of(seed), "cpu")
        result = ortweld.rewrite(case.model, **case.options)
        missing -= {
            *result.report.counts(),
            *(function.name for function in result.model.functions),
        }
        if not missing:
            break
    assert not missing


def test_a_seed_always_gives_the_same_model():
    first, second = (generate(Recipe.of(7), "cpu").model for _ in range(2))
    assert onnx.printer.to_text(first) == onnx.printer.to_text(second)


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    real = elementwise._choice
    monkeypatch.setattr(
        elementwise, "_choice", lambda lowering, x: real(lowering, x[:1] + x[:0:-1])
    )
    with pytest.raises(AssertionError, match=r"kernels, (result|running).*\n.*steps=\(\d,( \d)?\)"):
        for seed in range(BATCH):
            if len(Recipe.of(seed).steps) > 3:
                check_seed(seed, "cpu")
