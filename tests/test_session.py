"""The drop-in InferenceSession."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from model_files import (
    BF16,
    MESSAGES,
    PLAIN,
    WEIGHT,
    assert_passes_messages,
    parse,
    write,
    write_cached,
)

import ortweld
from ortweld.customops.library import PROVIDERS
from ortweld.rewriter.files import saving

SOURCES = {
    "path": lambda folder: write(folder / "m.onnx"),
    "string": lambda folder: str(write(folder / "modèle 1.onnx")),
    "bytes": lambda folder: parse(MESSAGES).SerializeToString(),
    "external": lambda folder: write(folder / "m.onnx", external=True),
    "cache": write_cached,
    "text": lambda folder: write(folder / "m.textproto"),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_rewrites_for_the_first_provider(tmp_path, provider, kind):
    session = ortweld.InferenceSession(SOURCES[kind](tmp_path), providers=[PROVIDERS[provider]])
    assert session.report.changed
    assert session.report.target == provider
    assert session._model_bytes is None
    assert_passes_messages(session)


@pytest.mark.parametrize("external", [False, True])
def test_rewritten_file_is_not_parsed_in_python(tmp_path, monkeypatch, external):
    ortweld.rewrite_file(write(tmp_path / "in.onnx", external=external), tmp_path / "out.onnx")
    monkeypatch.setattr("ortweld.session.load", None)
    session = ortweld.InferenceSession(tmp_path / "out.onnx")
    assert session.report is None
    assert_passes_messages(session)


def test_ort_format_is_passed_on(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(write(tmp_path / "m.onnx"), options, [PROVIDERS["cpu"]])
    for source in (tmp_path / "m.ort", (tmp_path / "m.ort").read_bytes()):
        session = ortweld.InferenceSession(source)
        assert session.report is None
        assert session.get_outputs()[0].name == "y"


def test_options_can_be_used_again_for_another_folder(tmp_path):
    options = onnxruntime.SessionOptions()
    first = write(tmp_path / "a" / "m.onnx", external=True)
    other = parse(PLAIN)
    other.graph.initializer[0].raw_data = (-WEIGHT).tobytes()
    second = write(tmp_path / "b" / "m.onnx", other, external=True)
    assert_passes_messages(ortweld.InferenceSession(first, options))
    (y,) = ortweld.InferenceSession(second, options).run(None, {"x": np.eye(32, dtype="f4")})
    np.testing.assert_array_equal(y, -WEIGHT)


def test_bytes_with_external_data_need_a_folder(tmp_path):
    data = write(tmp_path / "m.onnx", external=True).read_bytes()
    with pytest.raises(ortweld.ModelError, match="pass the model's path"):
        ortweld.InferenceSession(data)
    options = onnxruntime.SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    assert_passes_messages(ortweld.InferenceSession(data, options))


def test_model_past_the_inline_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "INLINE_LIMIT", WEIGHT.nbytes)
    assert_passes_messages(ortweld.InferenceSession(write(tmp_path / "m.onnx")))


def test_set_providers_rewrites_again(tmp_path, provider):
    session = ortweld.InferenceSession(write(tmp_path / "m.onnx"), skip=["message-passing"])
    session.set_providers([PROVIDERS[provider]])
    assert session.report.target == provider
    assert "message-passing" not in session.report.counts()
    assert_passes_messages(session)


@pytest.mark.parametrize("imitate", [None, "bf16"])
def test_bf16_weights_on_disk(tmp_path, imitate):
    weight = WEIGHT.astype(ml_dtypes.bfloat16)
    model = parse(PLAIN.replace("float", "bfloat16"))
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight, "w"))
    session = ortweld.InferenceSession(write(tmp_path / "m.onnx", model, True), imitate=imitate)
    (y,) = session.run(None, {"x": np.eye(32, dtype=weight.dtype)})
    np.testing.assert_array_equal(y, weight, strict=True)


def test_bad_arguments(tmp_path):
    (tmp_path / "m.onnx").touch()
    with pytest.raises(ortweld.ModelError, match="is empty"):
        ortweld.InferenceSession(tmp_path / "m.onnx")
    with pytest.raises(TypeError, match="path or bytes"):
        ortweld.InferenceSession(parse(BF16))
