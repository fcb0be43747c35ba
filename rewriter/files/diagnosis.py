"""Saying what a file is, when it is not an ONNX model."""

import re

HEAD_SIZE = 512
LFS_POINTER = "a Git LFS pointer, not the file itself: run `git lfs pull`"
_CHECKPOINT = "a PyTorch checkpoint, not an ONNX model: export it with torch.onnx.export"
_SIGNATURES = {
    rb"version https://git-lfs": LFS_POINTER,
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)": (
        "a web page, not an ONNX model: download the raw file"
    ),
    rb"PK\x03\x04.*(data\.pkl|\.pt2|archive_format)": _CHECKPOINT,
    rb"\x80\x02\x8a\x0a\x6c\xfc\x9c": _CHECKPOINT,
    rb".{4}ORTM": "in ONNX Runtime's .ort format, which cannot be edited: use the .onnx file",
}


def is_ort_format(head: bytes) -> bool:
    return head[4:8] == b"ORTM"


def recognize(head: bytes) -> str | None:
    """What else a file that starts like this is."""
    if not head:
        return "empty"
    return next((what for sign, what in _SIGNATURES.items() if re.match(sign, head, re.S)), None)


def diagnose(data: bytes, complaint: str = "") -> str:
    """Why protobuf found no model in these bytes. It follows "the file is"."""
    if what := recognize(data[:HEAD_SIZE]):
        return what
    # Writers put the IR version first.
    if not data.startswith(b"\x08"):
        return "not an ONNX model"
    if "depth" in complaint.lower():
        return "nested too deeply: protobuf reads about 30 levels of subgraphs"
    return "damaged or truncated"
