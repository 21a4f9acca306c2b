"""A supplement's fixed layouts. Header and footer never change, so any release can strip it."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ort_convert.errors import InvalidModelError, UnsupportedModelError
from ort_convert.graph.streams.payloads import Computed, FileRange, Summed, checksum
from ort_convert.graph.streams.source import Source

VERSION = 2
HEADER, MAGIC = b"ORTSUPP<", b"ORTSUPP>"
IDENTIFIER = b"ORTS"
CHECKED_FIELDS = struct.Struct("<QQII")
FOOTER = struct.Struct(CHECKED_FIELDS.format + "I8s")
STRING_CUT = struct.Struct("<II")
DATA_CUT = struct.Struct("<IIIIBBBB")
SIDE_RANGE = struct.Struct("<QII")
STRIP_REMEDY = (
    "Run `ort-convert strip`, then `to-onnx`, for an equivalent model instead of the source."
)


class Footer(NamedTuple):
    bare_length: int
    supplement_length: int  # From the header to the end of the file.
    index_length: int
    version: int
    checksum: int  # CRC-32 of the supplement, up to this field.

    def fits(self, source: Source) -> bool:
        return self.bare_length + self.supplement_length == source.size


def with_footer(contents: Summed, bare_length: int, index_length: int) -> Computed:
    """The whole supplement, given its bytes from the header to the index."""
    length = contents.length + FOOTER.size

    def chunks() -> Iterator[bytes]:
        yield from contents.chunks()
        fields = (bare_length, length, index_length, VERSION)
        total = checksum([CHECKED_FIELDS.pack(*fields)], contents.checksum)
        yield FOOTER.pack(*fields, total, MAGIC)

    return Computed(length, chunks)


def read_footer(source: Source) -> Footer | None:
    if source.size < FOOTER.size:
        return None
    *numbers, magic = FOOTER.unpack(source.read(source.size - FOOTER.size, FOOTER.size))
    return Footer(*numbers) if magic == MAGIC else None


def read_index(source: Source, footer: Footer) -> bytes:
    """Check the supplement against its footer, and return its index."""
    start = source.size - footer.supplement_length
    index_end = source.size - FOOTER.size
    if not 0 <= start <= index_end - footer.index_length - len(HEADER):
        raise damaged_supplement("its footer gives lengths that do not fit the file")
    checked = FileRange(source, start, index_end - start + CHECKED_FIELDS.size)
    if checksum(checked.chunks()) != footer.checksum:
        raise damaged_supplement("its checksum does not match")
    if not 1 <= footer.version <= VERSION:
        raise UnsupportedModelError(
            f"the supplement has the newer version {footer.version}, and this ort-convert reads "
            f"versions up to {VERSION}. Upgrade ort-convert. Or: {STRIP_REMEDY}"
        )
    if not footer.fits(source):
        raise edited_model("the model was rewritten by another tool")
    return source.read(index_end - footer.index_length, footer.index_length)


def find_header(source: Source, extent: int) -> int | None:
    """Find a supplement that has lost its footer. `extent` is where the model's data ends."""
    found = source.read(extent, min(256, source.size - extent)).find(HEADER)
    return extent + found if found >= 0 else None


def damaged_supplement(fault: str) -> InvalidModelError:
    return InvalidModelError(f"the supplement is damaged: {fault}. {STRIP_REMEDY}")


def edited_model(what: str) -> InvalidModelError:
    return InvalidModelError(f"{what}, so the supplement no longer fits. {STRIP_REMEDY}")
