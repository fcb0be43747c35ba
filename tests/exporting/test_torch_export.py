"""ortweld.torch.export, on functions that are small enough to trace in seconds."""

import re
from pathlib import Path

import numpy as np
import pytest
from harness import custom_ops, reference, standard_ops, stock, weld

from ortweld import ModelError, OptionError

torch = pytest.importorskip("torch")
from ortweld.torch import export  # noqa: E402

F = torch.nn.functional
pytestmark = pytest.mark.slow
AXES = {"pos": {0: "N"}, "pairs": {1: "E"}}
ROWS = {"x": {0: "N"}}


def atoms(n, e, dtype=torch.float32):
    torch.manual_seed(n)
    i = torch.randint(n, (e,))
    j = (i + torch.randint(1, n, (e,))) % n
    return {"pos": torch.randn(n, 3, dtype=dtype), "pairs": torch.stack([i, j])}


def rows(n=12, dtype=torch.float32):
    return {"x": torch.randn(n, 4, dtype=dtype, generator=torch.Generator().manual_seed(n))}


def gradient_of(function):
    def gradient(x):
        y = function(x.requires_grad_())
        return y, torch.autograd.grad(y.square().sum(), x)[0]

    return gradient


def assert_agrees(model, function, inputs, tolerance, run=stock):
    found = run(model, {name: x.numpy(force=True) for name, x in inputs.items()})
    for a, b in zip(found, function(*inputs.values()), strict=True):
        b = b.numpy(force=True)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(), strict=True)


class Field(torch.nn.Module):
    """Energy, forces, virial and a product with the Hessian."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.radial, self.norm = torch.nn.Linear(1, 24), torch.nn.LayerNorm(16)

    def forward(self, pos, pairs):
        pos.requires_grad_()
        strain = pos.new_zeros(3, 3, requires_grad=True)
        vectors = pos[pairs[1]] - pos[pairs[0]]
        vectors = vectors + vectors @ strain
        h = F.silu(self.radial(vectors.norm(dim=1, keepdim=True)))
        messages = h[:, :16] * h[:, -1, None]
        sums = h.new_zeros(len(pos), 16).index_add(0, pairs[0], messages)
        energy = (self.norm(sums) * sums).sum()
        slope, virial = torch.autograd.grad(energy, [pos, strain], create_graph=True)
        return energy, -slope, virial, torch.autograd.grad(slope, pos, pos.detach())[0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_first_and_second_derivatives_at_any_size(dtype, tolerance):
    field = Field().to(dtype)
    names = ["energy", "forces", "virial", "product"]
    model = export(field, atoms(16, 48, dtype), AXES, output_names=names)

    def dims(value):
        return [each.dim_param or each.dim_value for each in value.type.tensor_type.shape.dim]

    assert {value.name: dims(value) for value in [*model.graph.input, *model.graph.output]} == {
        "pos": ["N", 3],
        "pairs": [2, "E"],
        "energy": [],
        "forces": ["N", 3],
        "virial": [3, 3],
        "product": ["N", 3],
    }
    assert "Pad" in standard_ops(model) and not model.functions
    assert b".py" not in model.SerializeToString()
    for sizes in [(2, 1), (37, 200)]:
        assert_agrees(model, field, atoms(*sizes, dtype), tolerance)
    assert custom_ops(weld(model, "cpu"))


def test_the_manuals_example(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "forces.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search("```python\n(.*?)```", page, re.DOTALL)[1], names)
    inputs = dict(zip(names["inputs"], atoms(30, 70, torch.float64).values(), strict=True))
    assert_agrees(names["model"], names["lennard_jones"], inputs, 1e-12)


def test_an_epsilon_is_kept():
    function = gradient_of(lambda x: (x.square().sum(1) + 1e-8).sqrt())
    model = export(function, rows(), ROWS)
    assert_agrees(model, function, {"x": rows()["x"] * 1e-5}, 1e-6)


def test_the_gradient_of_a_product():
    function = gradient_of(lambda x: x.prod(-1))
    assert_agrees(export(function, rows(), ROWS), function, rows(50), 1e-5)


@pytest.mark.parametrize("axes", [0, 1, -1, (0, 1), (0, 2)])
def test_a_squeeze_keeps_an_axis_that_is_longer_than_1(axes):
    function = gradient_of(lambda x: x[:, None].sin().squeeze(axes))
    assert_agrees(export(function, rows(), ROWS), function, rows(50), 1e-5)


def test_float64_keeps_every_number():
    def numbers(x):
        return (
            x * 0.1 + 0.3,
            0.7 / (2.1 + x**2) ** 1.3,
            torch.add(x, x.exp(), alpha=0.1),
            torch.rsub(x, 0.3),
            x.clamp(-0.1, 0.3) + x.clamp_min(0.1) + x.clamp_max(0.1),
            torch.where(x > 0.1, x, 0.3) + x.masked_fill(x < 0, 0.7),
            x + torch.full_like(x, 0.1) + x.new_full([4], 0.3) + torch.full([4], 0.7),
            x * torch.linspace(0.1, 0.7, 4) + torch.ones(4) / 3 + torch.arange(0.1, 0.45, 0.1),
            x + torch.empty_like(x).fill_(0.1),
            x / x.shape[0] + x / x.numel(),
            F.softplus(x, 0.7) + F.leaky_relu(x, 0.1) + F.elu(x, 0.3),
            F.gelu(x) + F.gelu(x, approximate="tanh"),
            F.layer_norm(x, [4], eps=0.1) + F.normalize(x),
            x @ torch.ones(4, 4) * 0.1 + x * torch.sigmoid(x * 0.1),
        )

    def function(x):
        outputs = numbers(x.requires_grad_())
        return *outputs, torch.autograd.grad(sum(outputs).square().sum(), x)[0]

    torch.set_default_dtype(torch.float64)
    try:
        export(function, rows(dtype=torch.float64), ROWS, tolerance=1e-13)
    finally:
        torch.set_default_dtype(torch.float32)


def test_slices_masks_and_writes_in_place():
    def pieces(x):
        y = x.new_zeros(x.shape[0], 6)
        y[:, 1:5] = x
        y[:, 0] += x[:, 3]
        sums = [y[1:].sin().sum(), y[:, ::2].cos().sum(), y[-1].exp().sum(), x[x[:, 0] > 0].sum()]
        return torch.stack(sums)

    function = gradient_of(pieces)
    assert_agrees(export(function, rows(), ROWS), function, rows(50), 1e-5)


def test_a_sum_along_another_axis_with_inputs_that_require_gradients():
    def function(x, index):
        y = x.new_zeros(4, 3).index_add(1, index, x.T.square(), alpha=0.5)
        return y, torch.autograd.grad(y.square().sum(), x)[0]

    def inputs(n):
        return {"x": rows(n)["x"].requires_grad_(), "index": torch.arange(n, dtype=torch.int32) % 3}

    model = export(function, inputs(12), ROWS | {"index": {0: "N"}})
    assert standard_ops(model)["ScatterElements"] == 1
    assert_agrees(model, function, inputs(31), 1e-5)


@pytest.mark.parametrize(
    ("function", "condition"),
    [
        (lambda x: x * int(x.shape[0]), r"Eq\(N, 12\)"),
        (lambda x: x + 1 if x.shape[0] < 100 else x, "N < 100"),
    ],
)
def test_a_fixed_size_is_named_with_its_line(function, condition):
    with pytest.raises(ModelError, match=rf"{condition}.*test_torch_export.py:\d+"):
        export(function, rows(), ROWS)


def test_a_least_size_is_warned_of():
    with pytest.warns(UserWarning, match="only where N > 10"):
        export(lambda x: x + 1 if x.shape[0] > 10 else x, rows(), ROWS)


def test_a_branch_on_values_is_refused():
    with pytest.raises(ModelError, match=r"cannot trace.*data-dependent"):
        export(lambda x: x + 1 if x.sum() > 0 else x, rows(), ROWS)


def test_a_missing_translation_is_named_and_a_wrong_one_is_found():
    from onnxscript import opset18 as op

    @torch.library.custom_op("tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_fake(torch.empty_like)
    key = torch.ops.tests.double.default
    with pytest.raises(ModelError, match=r"cannot translate.*tests\.double"):
        export(double, rows(), ROWS)
    with pytest.raises(ModelError, match="output 'output_0' differs from PyTorch's"):
        export(double, rows(), ROWS, translations={key: lambda x: op.Mul(x, 2.001)})
    model = export(double, rows(), ROWS, translations={key: lambda x: op.Add(x, x)})
    assert standard_ops(model) == {"Add": 1}


def test_inputs_that_cannot_be_repeated_need_check_inputs():
    def closeness(x):
        gaps = (x[:, None] - x).square().sum(2) + torch.eye(len(x))
        return (1 / gaps,)

    with pytest.raises(OptionError, match="check_inputs"):
        export(closeness, rows(), ROWS)
    model = export(closeness, rows(), ROWS, check_inputs=rows(5))
    assert_agrees(model, closeness, rows(20), 1e-5, reference)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dynamic_axes": {"y": {0: "N"}}}, "no input 'y'"),
        ({"dynamic_axes": {"x": {2: "N"}}}, "has an axis 2"),
        ({"dynamic_axes": {"x": {0: "N", 1: "N"}}}, "N is both 12 and, in 'x', 4"),
        ({"inputs": rows(1)}, "2 or more"),
        ({"check_inputs": {}}, "names of the inputs"),
        ({"output_names": ["x"]}, "output_names"),
        ({"output_names": ["a", "b"]}, "output_names"),
        ({"function": lambda x: {"y": x}}, "must return a tensor"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(OptionError, match=message):
        export(**{"function": torch.sin, "inputs": rows(), "dynamic_axes": ROWS} | arguments)
