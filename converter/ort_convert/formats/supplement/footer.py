"""A supplement's header and footer. They never change, so any release can strip any supplement."""

import struct
from typing import NamedTuple

from ort_convert.errors import InvalidModelError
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


def read_footer(source: Source) -> Footer | None:
    if source.size < FOOTER.size:
        return None
    *numbers, magic = FOOTER.unpack(source.read(source.size - FOOTER.size, FOOTER.size))
    return Footer(*numbers) if magic == MAGIC else None


def find_header(source: Source, extent: int) -> int | None:
    """Find a supplement that has lost its footer. `extent` is where the model's data ends."""
    found = source.read(extent, min(256, source.size - extent)).find(HEADER)
    return extent + found if found >= 0 else None


def damaged_supplement(fault: str) -> InvalidModelError:
    return InvalidModelError(f"the supplement is damaged: {fault}. {STRIP_REMEDY}")
