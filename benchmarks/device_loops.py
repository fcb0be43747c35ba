"""A fixed-point solver and a greedy decoder, which run until a condition on the GPU says stop.

Stock cannot capture them, so its ordinary run is the measure for both of ortweld's.
"""

from __future__ import annotations

import numpy as np
import onnx
import onnxruntime as ort
from common import (
    Feed,
    Table,
    arguments,
    normal,
    on_ort,
    open_session,
    parse,
    race,
    rewritten,
    verdicts,
)
from gated import megabytes_in_use
from never_slower import MOST

WIDTH, WORDS, LONGEST = 256, 4096, 64


def solver() -> tuple[onnx.ModelProto, Feed]:
    """A deep equilibrium layer: x = tanh(x W + b), until x no longer moves."""
    model = parse(
        f"""(float[B,{WIDTH}] b, int64 most, float tolerance) => (float[B,{WIDTH}] y)
        <bool yes = {{1}}> {{
        sizes = Shape(b)  start = ConstantOfShape(sizes)
        y = Loop(most, yes, start) <body = step (int64 i, bool go, float[B,{WIDTH}] x)
            => (bool again, float[B,{WIDTH}] next) {{
            product = MatMul(x, w)  sum = Add(product, b)  next = Tanh(sum)
            change = Sub(next, x)  size = Abs(change)  error = ReduceMax<keepdims = 0>(size)
            again = Greater(error, tolerance) }}> }}""",
        w=normal(WIDTH, WIDTH) * 0.95 / WIDTH**0.5,
    )
    b = normal(16, WIDTH, seed=1) / 10
    return model, {"b": b, "most": np.array(500), "tolerance": np.array(1e-3, np.float32)}


def decoder() -> tuple[onnx.ModelProto, Feed]:
    """A gated recurrent cell, with attention over a memory, that feeds its best token back."""
    model = parse(
        f"""(float[1,{WIDTH}] h0, float[S,{WIDTH}] memory, int64[1] stop) => (int64[{LONGEST}] y)
        <bool yes = {{1}}, int64 most = {{{LONGEST}}}, int64[1] begin = {{1}},
         int64[2] cell = {{1, 1}}> {{
        h, last, y = Loop(most, yes, h0, begin, blank) <body = step
            (int64 i, bool go, float[1,{WIDTH}] old, int64[1] token, int64[{LONGEST}] text)
            => (bool again, float[1,{WIDTH}] new, int64[1] best, int64[{LONGEST}] longer) {{
            word = Gather(embedding, token)
            scores = Gemm<transB = 1>(old, memory)  weights = Softmax(scores)
            context = MatMul(weights, memory)  joined = Concat<axis = 1>(word, context, old)
            gates = MatMul(joined, w)  a, c = Split<axis = 1, num_outputs = 2>(gates)
            gate = Sigmoid(a)  proposal = Tanh(c)  change = Sub(proposal, old)
            gated = Mul(gate, change)  new = Add(old, gated)
            logits = MatMul(new, head)  best = ArgMax<axis = 1, keepdims = 0>(logits)
            at = Reshape(i, cell)  longer = ScatterND(text, at, best)
            is_last = Equal(best, stop)  again = Not(is_last) }}> }}""",
        embedding=normal(WORDS, WIDTH),
        w=normal(3 * WIDTH, 2 * WIDTH, seed=1) / 28,
        head=normal(WIDTH, WORDS, seed=2),
        blank=np.zeros(LONGEST, np.int64),
    )
    feed = {"h0": normal(1, WIDTH) / 16, "memory": normal(40, WIDTH) / 4, "stop": np.array([-1])}
    feed["stop"] = on_ort(model, feed, "cpu").result()[47:48]
    return model, feed


def scan() -> tuple[onnx.ModelProto, Feed]:
    """Stock does not wait in a Scan, so this shows the cost of an inner session."""
    row = f"float[16,{WIDTH}]"
    model = parse(
        f"""(float[T,16,{WIDTH}] a, {row} h0) => (float[T,16,{WIDTH}] y) {{
        h, y = Scan(h0, a) <num_scan_inputs = 1, body = step ({row} x, {row} b)
            => ({row} next, {row} item) {{
            product = MatMul(x, w)  sum = Add(product, b)  gate = Tanh(sum)  gated = Mul(gate, b)
            next = Softmax(gated)  item = MatMul(next, w) }}> }}""",
        w=normal(WIDTH, WIDTH) / WIDTH**0.5,
    )
    return model, {"a": normal(64, 16, WIDTH), "h0": normal(16, WIDTH, seed=1)}


CASES = {"solver": solver, "decoder": decoder, "scan": scan}


def compare_memory(**options: int) -> None:
    """The solver never meets a negative tolerance, so it runs as long as it may."""
    model, feed = solver()
    session = open_session(rewritten(model, "cuda"), "cuda", **options)
    binding = session.io_binding()
    arrays = {**feed, "tolerance": np.array(-1, np.float32), "y": feed["b"]}
    values = {name: ort.OrtValue.ortvalue_from_numpy(x, "cuda") for name, x in arrays.items()}
    for name in feed:
        binding.bind_ortvalue_input(name, values[name])
    binding.bind_ortvalue_output("y", values["y"])
    found = []
    for count in (10, 10, 10, 10, 10_000):
        values["most"].update_inplace(np.array(count))
        session.run_with_iobinding(binding)
        found.append(megabytes_in_use())
    figures = f"{found[-2]:.0f} at 10 iterations, {found[-1]:.0f} at 10,000"
    print(
        f"solver {options} [MB]: {figures}", *verdicts({"flat": found[-1] <= found[-2]}), sep=" | "
    )


if __name__ == "__main__":
    settings = arguments(__doc__, *CASES, "memory", devices=["cuda"])
    table = Table(settings.save)
    for name in (name for name in settings.cases if name in CASES):
        model, feed = CASES[name]()
        welded = rewritten(model, "cuda")
        # ONNX Runtime refuses to capture a model that copies to the host.
        contenders = {
            "stock": on_ort(model, feed, "cuda", use_tf32=0),
            "ortweld": on_ort(welded, feed, "cuda", use_tf32=0),
            "as a CUDA graph": on_ort(welded, feed, "cuda", use_tf32=0, enable_cuda_graph=1),
        }
        times = race(contenders, tolerance=1e-3)
        targets = {
            ">= 2x stock as a graph": 2 * times["as a CUDA graph"] <= times["stock"],
            f"<= {MOST}x its time in an ordinary run": times["ortweld"] <= MOST * times["stock"],
        }
        table.add(name, times, targets)
    if "memory" in settings.cases:
        compare_memory()
        compare_memory(enable_cuda_graph=1)
