"""Find and write the fields of a protobuf message. Every length is checked before it is used."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ort_convert.errors import InvalidModelError
from ort_convert.graph.model import TEXT_ERRORS
from ort_convert.graph.streams.payloads import Payload, total_length
from ort_convert.graph.streams.source import Source

VARINT, FIXED64, DELIMITED, GROUP_START, GROUP_END, FIXED32 = range(6)
MAX_DEPTH = 100  # Messages nest no deeper in protobuf's own parsers either.
LONGEST_HEADER = 15  # A tag of five bytes, then a varint of ten.

Field = tuple[int, int, int, int]  # The tag, and where the field starts, its value starts, it ends.


class Span(NamedTuple):
    """A stretch of the file."""

    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


def malformed(offset: int, fault: str) -> InvalidModelError:
    return InvalidModelError(
        f"not a readable ONNX model: {fault} at byte {offset:,}. Download or export it again."
    )


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the value and the position behind it. Raises IndexError where it does not end."""
    value = data[at]
    if value < 128:
        return value, at + 1
    value &= 127
    for shift in (7, 14, 21, 28, 35, 42, 49, 56, 63):
        at += 1
        value |= (data[at] & 127) << shift
        if data[at] < 128:
            return value, at + 1
    raise IndexError("a varint has at most ten bytes")


def fields(source: Source, spans: Iterable[Span]) -> Iterator[Field]:
    """The fields of one message. It has several spans when protobuf would merge them."""
    for start, end in spans:
        while start < end:
            tag, value, stop = _field(source, start, end)
            if tag & 7 == GROUP_START:
                stop = _skip_group(source, stop, end)
            elif tag & 7 == GROUP_END:
                raise malformed(start, "a group ends that never began")
            yield tag, start, value, stop
            start = stop


def _field(source: Source, start: int, end: int) -> tuple[int, int, int]:
    header = source.read(start, LONGEST_HEADER if end - start > LONGEST_HEADER else end - start)
    try:
        tag, at = header[0], 1
        if tag > 127:
            tag, at = read_varint(header, 0)
        wire_type = tag & 7
        if wire_type == DELIMITED:
            length, at = read_varint(header, at)
        elif wire_type == VARINT:
            _, stop = read_varint(header, at)
            length = stop - at
        elif wire_type <= FIXED32:
            length = {FIXED64: 8, FIXED32: 4}.get(wire_type, 0)
        else:
            tag = length = 0
    except IndexError:
        if start + len(header) < source.size:
            raise malformed(start, "a number that does not end") from None
        raise _truncated(source, source.size + 1) from None
    if not 8 <= tag < 2**32:
        raise malformed(start, "no protobuf field")
    value = start + at
    if value + length > end:
        if end == source.size:
            raise _truncated(source, value + length)
        raise malformed(start, "a field that overruns its message")
    return tag, value, value + length


def _truncated(source: Source, needed: int) -> InvalidModelError:
    return InvalidModelError(
        f"the file is truncated, or is no ONNX model: it has {source.size:,} bytes, and its "
        f"contents call for at least {needed:,}. Download or export it again."
    )


def _skip_group(source: Source, start: int, end: int) -> int:
    """ONNX has no groups, but an unknown field may be one."""
    depth = 1
    while depth:
        if start == end or depth > MAX_DEPTH:
            raise malformed(start, "a group that does not end")
        tag, _, start = _field(source, start, end)
        depth += (tag & 7 == GROUP_START) - (tag & 7 == GROUP_END)
    return start


def varint(value: int) -> bytes:
    if 0 <= value < 128:
        return value.to_bytes(1, "little")
    value &= 2**64 - 1
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def field(tag: int, value: int | str | bytes) -> bytes:
    """Encode an integer, a text, or a message that is encoded already."""
    if isinstance(value, str):
        value = value.encode("utf-8", TEXT_ERRORS)
    return varint(tag) + (varint(len(value)) + value if isinstance(value, bytes) else varint(value))


def optional_field(tag: int, value: int | str) -> bytes:
    return field(tag, value) if value else b""


def repeated_field(tag: int, values: Iterable[int | str | bytes]) -> bytes:
    return b"".join([field(tag, value) for value in values])


def message_field(tag: int, pieces: Sequence[Payload]) -> list[Payload]:
    """Encode a message whose pieces may be weights, which stay where they lie."""
    return [varint(tag) + varint(total_length(pieces)), *pieces]
