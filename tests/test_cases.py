"""Small models with known answers. Each .json says which kind of fault its model stands for."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import assert_same, custom_ops, run_kernels, session

import ortweld

pytestmark = pytest.mark.kernel
CASES = Path(__file__).with_name("cases")
MUST_BE_DECLINED = {"if_random_branch", "if_untaken_larger", "if_untaken_would_fail"}
# For CUDA, stock runs these types itself and there is too little to fuse.
NATIVE_ON_CUDA = {"bf16_matmul_add"}


def tensors(described):
    return {
        name: np.array(
            [float(x) if isinstance(x, str) else x for x in t["data"]], t["dtype"]
        ).reshape(t["shape"])
        for name, t in described.items()
    }


@pytest.mark.parametrize("name", sorted(path.stem for path in CASES.glob("*.json")))
def test_case(name, provider):
    case = json.loads((CASES / f"{name}.json").read_text())
    model = onnx.parser.parse_model((CASES / f"{name}.onnxtxt").read_text())
    # This case pins the order of a sum, which CUDA keeps only on request.
    result = ortweld.rewrite(model, provider, deterministic=name == "scatter_add_order")
    if name in MUST_BE_DECLINED:
        assert any(decision.op_type == "If" for decision in result.report.declined)
    elif provider == "cpu" or name not in NATIVE_ON_CUDA:
        assert custom_ops(result.model)

    feed, runner = tensors(case["inputs"]), session(result.model, provider)
    if case.get("error"):
        with pytest.raises(Exception, match=r"out of range|indices have the shape|one element"):
            runner.run(None, feed)
        return
    expected = tensors(case["expected"])
    run_kernels(result.model, feed, provider)
    for _ in range(10):
        for actual, wanted in zip(runner.run(list(expected), feed), expected.values(), strict=True):
            assert_same(actual, wanted)
