"""Loops that become one kernel, beside stock: recurrent cells, linear attention and sampling."""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx
from common import Feed, Table, arguments, normal, parse, race, stock_and_welded
from never_slower import never_slower

STEPS = 200


def looped(inputs: str, state: str, body: str, **weights: np.ndarray) -> onnx.ModelProto:
    """The body gives `next` from `h` and `i`."""
    return parse(
        f"""({inputs}, {state} h0) => ({state} y)
        <int64 n = {{{STEPS}}}, bool yes = {{1}}, int64[1] one = {{1}}> {{
        y = Loop(n, yes, h0) <body = step (int64 i, bool go, {state} h)
            => (bool again, {state} next) {{ again = Identity(go)  {body} }}> }}""",
        **weights,
    )


def linear(width: int) -> tuple[onnx.ModelProto, Feed]:
    body = "xi = Gather(x, i)  kept = Mul(h, xi)  next = Add(kept, xi)"
    model = looped("float[T,C] x", "float[C]", body)
    return model, {"x": normal(STEPS, width) / 2, "h0": normal(width)}


def gru(batch: int, width: int) -> tuple[onnx.ModelProto, Feed]:
    body = """xi = Gather<axis = 1>(x, i)  a = MatMul(xi, w)  b = MatMul(h, u)
        ar, az, an = Split<axis = 1, num_outputs = 3>(a)
        br, bz, bn = Split<axis = 1, num_outputs = 3>(b)
        sr = Add(ar, br)  r = Sigmoid(sr)  sz = Add(az, bz)  z = Sigmoid(sz)
        kept = Mul(r, bn)  sn = Add(an, kept)  new = Tanh(sn)
        gap = Sub(h, new)  part = Mul(z, gap)  next = Add(new, part)"""
    w, u = (normal(width, 3 * width, seed=k) / width**0.5 for k in (1, 2))
    model = looped(f"float[B,T,{width}] x", f"float[B,{width}]", body, w=w, u=u)
    return model, {"x": normal(batch, STEPS, width), "h0": normal(batch, width)}


def delta_rule(heads: int, width: int) -> tuple[onnx.ModelProto, Feed]:
    body = """key = Gather(k, i)  value = Gather(v, i)  old = MatMul(key, h)  gap = Sub(value, old)
        column = Transpose<perm = [0, 2, 1]>(key)  change = MatMul(column, gap)
        next = Add(h, change)"""
    items = f"float[T,{heads},1,{width}]"
    model = looped(f"{items} k, {items} v", f"float[{heads},{width},{width}]", body)
    k, v = (normal(STEPS, heads, 1, width, seed=k) / width**0.5 for k in (1, 2))
    return model, {"k": k, "v": v, "h0": normal(heads, width, width)}


def farthest_points(batch: int, points: int) -> tuple[onnx.ModelProto, Feed]:
    body = """far = ArgMax<axis = 1>(h)  column = Unsqueeze(far, one)  index = Expand(column, point)
        centre = GatherElements<axis = 1>(x, index)  gap = Sub(x, centre)  square = Mul(gap, gap)
        distance = ReduceSum<keepdims = 0>(square, last)  next = Min(h, distance)"""
    shapes = {"point": np.array([1, 1, 3]), "last": np.array([2])}
    model = looped(f"float[{batch},{points},3] x", f"float[{batch},{points}]", body, **shapes)
    return model, {"x": normal(batch, points, 3), "h0": np.full((batch, points), 1e10, np.float32)}


CASES = {
    "linear_16": partial(linear, 16),
    "linear_100000": partial(linear, 100_000),
    "gru_1x16": partial(gru, 1, 16),
    "gru_1x96": partial(gru, 1, 96),
    "gru_32x64": partial(gru, 32, 64),
    "gru_512x96": partial(gru, 512, 96),
    "gru_4096x96": partial(gru, 4096, 96),
    "delta_rule_4x16": partial(delta_rule, 4, 16),
    "delta_rule_16x128": partial(delta_rule, 16, 128),
    "farthest_1x4096": partial(farthest_points, 1, 4096),
    "farthest_16x1024": partial(farthest_points, 16, 1024),
    "farthest_1x30000": partial(farthest_points, 1, 30_000),
}

if __name__ == "__main__":
    settings = arguments(__doc__, *CASES)
    table = Table(settings.save)
    for name in settings.cases:
        times = race(stock_and_welded(*CASES[name](), settings.device), tolerance=5e-3)
        table.add(name, times, never_slower(times))
