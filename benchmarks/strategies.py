"""The four strategies for a per-element condition, beside the automatic choice.

The case `once` runs each kernel a single time, in the order printed, for a profiler:

    uniform=smsp__sass_average_branch_targets_threads_uniform.pct
    lanes=smsp__thread_inst_executed_per_inst_executed.ratio
    ncu -k regex:fused --metrics $uniform,$lanes python benchmarks/strategies.py cuda once
"""

from __future__ import annotations

import numpy as np
from common import Table, arguments, normal, on_ort, open_session, parse, race, rewritten

STRATEGIES = ("branch", "predicate", "vote", "compact")
SIDES = {
    "light": "a = Mul(x, x) b = Neg(x)",
    "medium": "r = Sqrt(x) a = Add(r, x) n = Neg(x) e = Exp(x) b = Mul(e, n)",
    "firm": "p = Tanh(x) a = Gelu(p) q = Sigmoid(x) b = Log(q)",
    "heavy": """p = Softplus(x) q = Pow(p, p) r = Sin(q) s = Gelu(r) a = Erf(s)
        t = Cos(x) u = Sigmoid(t) v = Pow(u, x) w = Tanh(v) b = Softplus(w)""",
}


def data(count: int) -> dict[str, np.ndarray]:
    x = np.clip(normal(count), -3, 3)
    return {"random": x, "sorted": np.sort(x), "1% true": x - np.float32(2.326)}


def model_of(sides: str):
    return parse(
        f"""(float[N] x) => (float[N] y) <float zero = {{0}}> {{
            c = Greater(x, zero) {SIDES[sides]} y = Where(c, a, b) }}"""
    )


if __name__ == "__main__":
    settings = arguments(__doc__, *SIDES)
    device, table = settings.device, Table(settings.save)
    inputs = data(2**25 if device == "cuda" and settings.cases != ["once"] else 2**20)
    for sides in ("light", "heavy") if settings.cases == ["once"] else settings.cases:
        models = {name: rewritten(model_of(sides), device, strategy=name) for name in STRATEGIES}
        if settings.cases != ["once"]:
            models["auto"] = rewritten(model_of(sides), device)
        for order, x in inputs.items():
            if settings.cases == ["once"]:
                for name, model in models.items():
                    print(
                        sides, order, name, open_session(model, device).run(None, {"x": x})[0].shape
                    )
                continue
            times = race(
                {name: on_ort(model, {"x": x}, device) for name, model in models.items()},
                tolerance=0,
            )
            excess = times["auto"] / min(times.values()) - 1
            table.add(
                f"{sides}, {order}",
                times,
                {f"auto (+{excess:.0%}) within 15% of the best": excess <= 0.15},
            )
