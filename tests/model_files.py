"""Small models, and files of them, for the tests of the commands and the file handling."""

import numpy as np
import onnx
import onnxruntime
import pytest

import ortweld

WEIGHT = np.linspace(-1, 1, 32 * 32, dtype=np.float32).reshape(32, 32)

# One round of message passing. Its weight `w` is big enough to be external data.
MESSAGES = """
g (float[N, 32] x, int64[2, E] edges) => (float[N, 32] y)
<int64 zero = {0}, int64 one = {1}, int64[1] last = {-1}> {
    h = MatMul(x, w)
    src = Gather(edges, zero)
    dst = Gather(edges, one)
    u = Gather(h, src)
    column = Unsqueeze(dst, last)
    size = Shape(u)
    i = Expand(column, size)
    rows = Shape(x)
    zeros = ConstantOfShape(rows)
    y = ScatterElements<reduction = "add">(zeros, i, u)
}
"""
PLAIN = "g (float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w) }"
BF16 = """
g (bfloat16[N, 32] x, int64[N, 32] i) => (bfloat16[N, 32] y) {
    h = Tanh(x)
    y = ScatterElements<reduction = "add">(x, i, h)
}
"""


def parse(text, ir_version=10, opsets='"" : 20'):
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{opsets}]> {text}")
    if any("w" in node.input for node in model.graph.node):
        model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    return model


def write(path, model=MESSAGES, external=False):
    model = parse(model) if isinstance(model, str) else model
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="weights.bin")
    return path


def write_cached(folder):
    """As the Hugging Face cache holds a model: both of its files are links to blobs."""
    path = write(folder / "snapshots" / "main" / "model.onnx", external=True)
    (folder / "blobs").mkdir()
    for k, file in enumerate(list(path.parent.iterdir())):
        file.rename(folder / "blobs" / f"{k:040x}")
        file.symlink_to(f"../../blobs/{k:040x}")
    return path


def message_feed():
    random = np.random.default_rng(0)
    return {"x": random.normal(size=(9, 32)).astype("f4"), "edges": random.integers(0, 9, (2, 40))}


def stock_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def assert_passes_messages(session):
    feed = message_feed()
    expected = np.zeros_like(feed["x"])
    np.add.at(expected, feed["edges"][1], (feed["x"] @ WEIGHT)[feed["edges"][0]])
    np.testing.assert_allclose(session.run(None, feed)[0], expected, rtol=1e-2, atol=3e-2)
    if isinstance(session, ortweld.InferenceSession):
        # Only its kernels word it so. The definitions would give the right result too.
        with pytest.raises(Exception, match=r"index 9 is out of range \[-9, 8\]"):
            session.run(None, feed | {"edges": np.array([[0], [9]])})


def snapshot(folder):
    """Everything in a folder, to show that it has not changed."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
