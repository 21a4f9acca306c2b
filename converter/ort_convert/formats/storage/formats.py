"""Tell the two formats apart by content, and name the usual files that are neither."""

import re
from pathlib import Path
from typing import Literal

from ort_convert.errors import ConvertError, InvalidModelError, quote
from ort_convert.formats.ort.models import IDENTIFIER
from ort_convert.graph.streams.source import Source

Format = Literal["onnx", "ort"]
MODEL_SUFFIXES = (".onnx", ".ort")
IDENTIFIER_OFFSET = 4
IR_VERSION_TAG, PRODUCER_TAG = b"\x08", b"\x12"  # A ModelProto starts with these two fields.

NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1a]")

LFS_POINTER = b"version https://git-lfs"
OTHER_KINDS = {
    (LFS_POINTER,): "a Git LFS pointer, not the model. Fetch it with `git lfs pull`.",
    (b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--"): (
        "an HTML or XML page, not a model. Download the file itself, not the page about it."
    ),
    (b"pk\x03\x04",): "a zip archive, such as a PyTorch checkpoint. Unpack it, or export to ONNX.",
    (b"\x1f\x8b\x08",): "a gzip archive. Unpack it first.",
    (b"ir_version", b'{"', b"{\n", b"{\r"): "text, not a binary model. Save it with `onnx.save`.",
}


def sniff(head: bytes) -> Format | None:
    """The format that a file's first eight bytes show. With None, it may still be ONNX."""
    starts_as_onnx = head.startswith(IR_VERSION_TAG)
    # An ONNX producer called "ORTModule" would put the same letters in the same place.
    names_producer = starts_as_onnx and head.startswith(PRODUCER_TAG, 2)
    if head.startswith(IDENTIFIER, IDENTIFIER_OFFSET) and not names_producer:
        return "ort"
    return "onnx" if starts_as_onnx else None


def is_model(path: Path) -> bool:
    """Whether the file is meant as a model, by its name or its start."""
    if path.suffix.lower() in MODEL_SUFFIXES:
        return True
    with open(path, "rb") as file:
        return sniff(file.read(IDENTIFIER_OFFSET + len(IDENTIFIER))) is not None


def check_same_kind(path: Path, suffix: str) -> None:
    """Refuse to put a file of the kind that `suffix` names in place of a model of another kind.

    Binary data of no known kind counts too: it may be a side file, or another framework's model.
    """
    with open(path, "rb") as file:
        head = file.read(4096)
    named = path.suffix.lower()
    found = f".{kind}" if (kind := sniff(head)) else named
    if head and found != suffix and (found in MODEL_SUFFIXES or NOT_TEXT.search(head)):
        held = f"an {found[1:].upper()} model" if found in MODEL_SUFFIXES else "binary data"
        raise ConvertError(
            f"the output {quote(str(path))} would replace {held} with a file of another kind. "
            "Name another output, or delete that file first."
        )


def identify(source: Source) -> Format:
    if not source.size:
        raise InvalidModelError("the file is empty. Download or export it again.")
    head = source.read(0, min(source.size, 256))
    if sniff(head) == "ort":
        return "ort"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if re.match(rb"(#.*\s+)*<\s*(ir_version|opset_import|producer_name|domain)\s*:", text):
        raise InvalidModelError(
            "the file is in ONNX's text syntax, not a binary model. Read it with "
            "`onnx.parser.parse_model`, and save it with `onnx.save`."
        )
    for starts, description in OTHER_KINDS.items():
        if text.startswith(starts):
            raise InvalidModelError(f"the file is {description}")
    return "onnx"


def require_ort(source: Source) -> None:
    if identify(source) == "ort":
        return
    if sniff(source.read(0, 1)) == "onnx":
        raise InvalidModelError("the file is ONNX already, not ORT. To convert it, use `to-ort`.")
    raise InvalidModelError("not an ORT file: it lacks the identifier ORTM. Check the path.")
