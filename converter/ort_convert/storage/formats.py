"""Tell the two formats apart by content, and name the usual files that are neither."""

from typing import Literal

from ort_convert.errors import InvalidModelError
from ort_convert.streams.source import Source

Format = Literal["onnx", "ort"]

IMPOSTORS = {
    (
        b"version https://git-lfs",
    ): "a Git LFS pointer, not the model. Fetch it with `git lfs pull`.",
    (b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--"): (
        "an HTML or XML page, not a model. Download the file itself, not the page about it."
    ),
    (b"pk\x03\x04",): "a zip archive, such as a PyTorch checkpoint. Unpack it, or export to ONNX.",
    (b"\x1f\x8b\x08",): "a gzip archive. Unpack it first.",
    (b"ir_version", b'{"', b"{\n", b"{\r"): "text, not a binary model. Save it with `onnx.save`.",
}


def identify(source: Source) -> Format:
    if not source.size:
        raise InvalidModelError("the file is empty. Download or export it again.")
    head = source.read(0, min(source.size, 256))
    # An ONNX producer called "ORTModule" would put the same letters in the same place.
    if head[4:8] == b"ORTM" and head[0:3:2] != b"\x08\x12":
        return "ort"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for starts, description in IMPOSTORS.items():
        if text.startswith(starts):
            raise InvalidModelError(f"the file is {description}")
    return "onnx"


def require_ort(source: Source) -> None:
    if identify(source) == "ort":
        return
    if source.read(0, 1) == b"\x08":  # The tag of ir_version, a ModelProto's first field.
        raise InvalidModelError("the file is ONNX already, not ORT. To convert it, use `to-ort`.")
    raise InvalidModelError("not an ORT file: it lacks the identifier ORTM. Check the path.")
