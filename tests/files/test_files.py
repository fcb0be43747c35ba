"""Files as users have them: external weights, caches, odd formats, bad files, failed writes."""

import errno
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from model_files import (
    MESSAGES,
    PLAIN,
    WEIGHT,
    assert_passes_messages,
    message_feed,
    parse,
    snapshot,
    stock_session,
    write,
    write_cached,
)
from onnx import helper, numpy_helper

import ortweld
from ortweld.rewriter.files import saving

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4096\n"
WHOLE = parse(MESSAGES).SerializeToString()


def relocate(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[-1].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def assert_refused(source, cause):
    output = source.parent / "out.onnx"
    with pytest.raises(ortweld.ModelError, match=cause) as caught:
        ortweld.rewrite_file(source, output)
    assert str(caught.value).isprintable()
    assert not output.exists()


@pytest.mark.parametrize("external", [False, True])
def test_output_stands_alone_and_is_reproducible(tmp_path, external):
    source = write(tmp_path / "mes modèles" / "网 络.onnx", external=external)
    folders = [tmp_path / "one", tmp_path / "two"]
    for folder in folders:
        folder.mkdir()
        assert ortweld.rewrite_file(source, folder / "é 1.onnx").changed
    for file in source.parent.iterdir():
        file.unlink()
    first, second = ({f.name: f.read_bytes() for f in folder.iterdir()} for folder in folders)
    assert first == second
    assert len(first) == 1 + external
    onnx.checker.check_model(folders[0] / "é 1.onnx", full_check=True)
    assert_passes_messages(stock_session(folders[0] / "é 1.onnx"))


def test_cache_links_are_read_and_blobs_never_written(tmp_path):
    source = write_cached(tmp_path)
    blobs = snapshot(tmp_path / "blobs")
    ortweld.rewrite_file(source, source)
    assert snapshot(tmp_path / "blobs") == blobs
    assert_passes_messages(stock_session(source))


def test_weights_are_streamed_and_tied_ones_stay_tied(tmp_path):
    size = 64 << 20
    model = parse(MESSAGES)
    for name in ("table", "tied"):
        tensor = model.graph.initializer.add(name=name, dims=[size], data_location=1, data_type=2)
        tensor.external_data.add(key="location", value="big.bin")
        model.graph.output.append(helper.make_tensor_value_info(name, 2, [size]))
    (tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "big.bin").open("wb") as stream:
        stream.truncate(size)
    tracemalloc.start()
    try:
        ortweld.rewrite_file(tmp_path / "in.onnx", tmp_path / "out.onnx")
        assert tracemalloc.get_traced_memory()[1] < size / 3
    finally:
        tracemalloc.stop()
    assert [file.stat().st_size for file in tmp_path.glob("out.onnx.*.data")] == [size]


def test_inline_model_past_the_limit_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "INLINE_LIMIT", WEIGHT.nbytes)
    ortweld.rewrite_file(write(tmp_path / "in.onnx"), tmp_path / "out.onnx")
    assert [file.read_bytes() for file in tmp_path.glob("*.data")] == [WEIGHT.tobytes()]
    assert_passes_messages(stock_session(tmp_path / "out.onnx"))


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".textproto", ".json", ".onnxtxt"])
def test_text_formats_are_read(tmp_path, suffix):
    assert ortweld.rewrite_file(write(tmp_path / f"in{suffix}"), tmp_path / "out.onnx").changed
    assert_passes_messages(stock_session(tmp_path / "out.onnx"))


@pytest.mark.parametrize("suffix", [".textproto", ".json"])
def test_text_formats_are_written(tmp_path, suffix):
    for name in ("out.onnx", f"out{suffix}"):
        ortweld.rewrite_file(write(tmp_path / "in.onnx"), tmp_path / name)
    assert onnx.load(tmp_path / f"out{suffix}") == onnx.load(tmp_path / "out.onnx")


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".textproto", ".json", ".onnxtxt"])
def test_letter_case_and_a_byte_order_mark_change_nothing(tmp_path, suffix):
    plain, marked = write(tmp_path / f"in{suffix}"), tmp_path / f"IN2{suffix.upper()}"
    marked.write_text(plain.read_text(), encoding="utf-8-sig")
    for source, name in ((plain, "a.json"), (marked, "b.JSON")):
        assert ortweld.rewrite_file(source, tmp_path / name).changed
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.JSON").read_bytes()


def with_latin1(place):
    """Protobuf cannot be given such text, so it is put into the serialized model."""
    text = MESSAGES.replace(place, "cafQ") if place in ("column", "edges") else MESSAGES
    model = parse(text)
    node = model.graph.node[-1]
    if place == "node name":
        node.name = "cafQ"
    elif place == "doc string":
        node.doc_string = "cafQ"
    elif place == "op type":
        node.op_type = "cafQ"
    elif place == "metadata":
        model.metadata_props.add(key="author", value="cafQ")
    elif place == "dimension":
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "cafQ"
    elif place == "function":
        model.functions.add(name="unused", domain="local", doc_string="cafQ")
    return model.SerializeToString().replace(b"cafQ", b"caf\xe9")


@pytest.mark.parametrize(
    "place",
    ["column", "edges", "node name", "doc string", "op type", "metadata", "dimension", "function"],
)
def test_text_that_is_not_utf8_is_refused(tmp_path, place):
    data = with_latin1(place)
    source = tmp_path / "in.onnx"
    source.write_bytes(data)
    assert_refused(source, "not UTF-8")
    for function in (ortweld.rewrite, ortweld.restore):
        with pytest.raises(ortweld.ModelError, match="not UTF-8"):
            function(onnx.load_from_string(data))
    with pytest.raises(ortweld.ModelError, match="not UTF-8"):
        ortweld.verify(data, data)


def test_a_text_file_that_is_not_utf8_is_refused(tmp_path):
    source = tmp_path / "in.onnxtxt"
    source.write_bytes(MESSAGES.replace("edges", "arêtes").encode("latin-1"))
    assert_refused(source, "not UTF-8")


def test_a_session_passes_on_that_text_is_not_utf8():
    with pytest.warns(UserWarning, match="runs the model as it is: .* not UTF-8"):
        session = ortweld.InferenceSession(with_latin1("doc string"))
    assert session.report is None and session.run(None, message_feed())[0].any()
    for place in ("op type", "edges"):
        with pytest.raises(ortweld.ModelError, match="not UTF-8"):
            ortweld.InferenceSession(with_latin1(place))


def test_utf8_text_is_kept(tmp_path):
    model = parse(MESSAGES)
    model.doc_string = model.graph.node[-1].name = "réseau 图"
    result = ortweld.rewrite(model).model
    assert result.doc_string == result.graph.node[-1].name == "réseau 图"


def test_old_ir_version(tmp_path):
    text = """g (float[32, 32] x, float[32, 32] w) => (float[32, 32] y) {
        c = Greater(x, w)  n = Neg(x)  e = Exp(n)  y = Where(c, x, e) }"""
    source = write(tmp_path / "in.onnx", parse(text, 3, '"" : 9'))
    assert ortweld.rewrite_file(source, tmp_path / "out.onnx").changed
    assert ortweld.verify(source, tmp_path / "out.onnx").passed


def test_nodes_in_any_order(tmp_path):
    model = parse(MESSAGES)
    model.graph.node.reverse()
    assert ortweld.rewrite_file(write(tmp_path / "in.onnx", model), tmp_path / "out.onnx").changed
    assert_passes_messages(stock_session(tmp_path / "out.onnx"))


def test_unknown_domain_passes_through(tmp_path):
    text = MESSAGES.replace("y = Scatter", "s = Scatter").replace(
        "i, u)", "i, u)  y = com.example.Polish<grit = 3>(s)"
    )
    model = parse(text, opsets='"" : 20, "com.example" : 7')
    assert ortweld.rewrite_file(write(tmp_path / "in.onnx", model), tmp_path / "out.onnx").changed
    result = onnx.load(tmp_path / "out.onnx")
    last = result.graph.node[-1]
    assert (last.domain, last.attribute) == ("com.example", model.graph.node[-1].attribute)
    assert model.opset_import[1] in result.opset_import


def sparse():
    parts = (numpy_helper.from_array(np.array([1], kind), "thin") for kind in ("f4", "i8"))
    return helper.make_sparse_tensor(*parts, [4])


@pytest.mark.parametrize(
    ("what", "add"),
    [
        ("sparse initializers", lambda m: m.graph.sparse_initializer.append(sparse())),
        ("training", lambda m: m.training_info.add().update_binding.add(key="w", value="y")),
        (
            "sparse constants",
            lambda m: m.graph.node.append(
                helper.make_node("Constant", [], ["c"], sparse_value=sparse())
            ),
        ),
        (
            "take a graph",
            lambda m: (
                m.functions.add(name="f", domain="local")
                .node.add(op_type="If")
                .attribute.add(
                    name="then_branch", ref_attr_name="g", type=onnx.AttributeProto.GRAPH
                )
            ),
        ),
        ("map", lambda m: m.graph.input.add(name="m").type.map_type.SetInParent()),
    ],
)
def test_what_the_ir_cannot_hold_is_kept(tmp_path, what, add):
    model = parse(MESSAGES)
    add(model)
    report = ortweld.rewrite_file(write(tmp_path / "in.onnx", model), tmp_path / "out.onnx")
    assert what in report.warnings[0]
    assert onnx.load(tmp_path / "out.onnx") == model


def test_model_with_nothing_to_gain_keeps_its_bytes(tmp_path):
    source = write(tmp_path / "in.onnx", PLAIN)
    assert not ortweld.rewrite_file(source, tmp_path / "out.onnx").changed
    assert (tmp_path / "out.onnx").read_bytes() == source.read_bytes()


def nested(depth):
    model = parse(PLAIN)
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    graph.name = "innermost"
    return model.SerializeToString()


def with_short_tensor():
    model = parse(MESSAGES)
    model.graph.initializer[-1].raw_data = b"1234"
    return model.SerializeToString()


BAD_FILES = {
    "empty": b"",
    "truncated": WHOLE[: len(WHOLE) // 2],
    "imports no opset": WHOLE[:-6],
    "Git LFS": LFS,
    "web page": b"\n<!DOCTYPE html><html></html>",
    "PyTorch checkpoint, not": b"PK\x03\x04" + bytes(26) + b"archive/data.pkl",
    r"\.ort format": b"\x14\0\0\0ORTM" + bytes(20),
    "not an ONNX model": b"hello, world",
    "nested too deeply": nested(60),
    "limit is 30": nested(31),
    "reads 'ghost'": parse(PLAIN.replace("x, w", "x, ghost")).SerializeToString(),
    "defines the output 'y'": parse(PLAIN.replace("y =", "z =")).SerializeToString(),
    "defined twice": parse(PLAIN.replace("y =", "y = Neg(x) y =")).SerializeToString(),
    "cycle": parse(PLAIN.replace("y = MatMul(x", "z = Neg(y) y = MatMul(z")).SerializeToString(),
    "does not fit": with_short_tensor(),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_file_is_named(tmp_path_factory, cause):
    source = tmp_path_factory.mktemp("case") / "in.onnx"
    source.write_bytes(BAD_FILES[cause])
    assert_refused(source, cause)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("config.json", '{"hidden_size": 4}', "not a model in json form"),
        ("in.textproto", "graph {", "not a model in textproto form"),
        ("in.onnxtxt", "g () => (", "not a model in onnxtxt form"),
        ("in.onnxtxt", "g (" + "seq(" * 100_000, "nested too deeply"),
    ],
    ids=["json", "textproto", "onnxtxt", "deep"],
)
def test_bad_text_is_named(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    assert_refused(tmp_path / name, cause)


def test_things_that_are_not_files(tmp_path):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "folder", "is a directory")
    assert_refused(tmp_path / "pipe", "not a regular file")
    assert_refused(tmp_path / "absent.onnx", "does not exist")


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "is missing"), (bytes(100), "too short"), (LFS, "Git LFS")]
)
def test_bad_weights_are_named(tmp_path, content, cause):
    source = write(tmp_path / "in.onnx", external=True)
    (tmp_path / "weights.bin").unlink()
    if content:
        (tmp_path / "weights.bin").write_bytes(content)
    assert_refused(source, f"'weights.bin'.*{cause}")


@pytest.mark.parametrize("entry", [{"offset": "-1"}, {"offset": "x"}, {"length": "8"}])
def test_bad_extent_is_named(tmp_path, entry):
    source = write(tmp_path / "in.onnx", external=True)
    relocate(source, **entry)
    assert_refused(source, "offset or length")


@pytest.mark.parametrize("location", ["../other.bin", "{root}/other.bin", "link", "up/other.bin"])
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    source = write(tmp_path / "model" / "in.onnx", external=True)
    (source.parent / "weights.bin").rename(tmp_path / "other.bin")
    (source.parent / "link").symlink_to("../other.bin")
    (source.parent / "up").symlink_to("..")
    relocate(source, location=location.format(root=tmp_path))
    assert_refused(source, "outside the model's folder")


@pytest.mark.parametrize(
    "name", ["weights.bin", ".", "new/", "absent/out.onnx", "out.onnxtxt", "out.ort", "OUT.ORT"]
)
def test_bad_destination_is_refused(tmp_path, name):
    source = write(tmp_path / "in.onnx", external=True)
    before = snapshot(tmp_path)
    with pytest.raises(ortweld.OptionError):
        ortweld.rewrite_file(source, f"{tmp_path}/{name}")
    assert snapshot(tmp_path) == before


@pytest.fixture
def replacing(tmp_path):
    """A source, and a destination that holds a working model with other weights."""
    destination = tmp_path / "out" / "model.onnx"
    destination.parent.mkdir()
    ortweld.rewrite_file(write(tmp_path / "old" / "in.onnx", external=True), destination)
    other = parse(MESSAGES)
    other.graph.initializer[-1].raw_data = (-WEIGHT).tobytes()
    return write(tmp_path / "new" / "in.onnx", other, external=True), destination


@pytest.mark.parametrize("step", [0, 1])
def test_interrupt_at_either_rename_leaves_the_old_model(replacing, monkeypatch, step):
    done, real = [], Path.replace

    def rename(self, target):
        if len(done) == step:
            raise KeyboardInterrupt
        done.append(target)
        return real(self, target)

    monkeypatch.setattr(Path, "replace", rename)
    with pytest.raises(KeyboardInterrupt):
        ortweld.rewrite_file(*replacing)
    assert_passes_messages(stock_session(replacing[1]))
    assert not list(replacing[1].parent.glob(".*"))


def test_full_disk_changes_nothing(replacing, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = snapshot(replacing[1].parent)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ortweld.SetupError, match="No space left"):
        ortweld.rewrite_file(*replacing)
    assert snapshot(replacing[1].parent) == before


def test_replacing_keeps_the_mode_and_names_unused_weights(replacing):
    source, destination = replacing
    (old_weights,) = destination.parent.glob("*.data")
    destination.chmod(0o640)
    (warning,) = ortweld.rewrite_file(source, destination).warnings
    assert old_weights.name in warning
    assert destination.stat().st_mode & 0o777 == 0o640


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["SIGTERM", "SIGHUP"])
def test_a_signal_leaves_nothing_behind(tmp_path, stop):
    script = f"""import os, signal, ortweld.cli
signal.signal(signal.{stop}, signal.SIG_DFL)
os.fsync = lambda descriptor: signal.raise_signal(signal.{stop})
ortweld.cli.main()"""
    source = write(tmp_path / "in.onnx")
    command = [sys.executable, "-c", script, "rewrite", source, "-o", tmp_path / "out.onnx"]
    assert subprocess.run(command, capture_output=True).returncode == 130
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.slow
def test_bytes_do_not_depend_on_the_process(tmp_path):
    source = write(tmp_path / "in.onnx")
    ortweld.rewrite_file(source, tmp_path / "here.onnx")
    command = [sys.executable, "-m", "ortweld", "rewrite", source, "-o", tmp_path / "there.onnx"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert (tmp_path / "here.onnx").read_bytes() == (tmp_path / "there.onnx").read_bytes()
