"""Convert between protobuf's encodings of numbers and fixed-width elements, chunk by chunk."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ort_convert.formats.onnx.fields import malformed
from ort_convert.graph.streams import payloads
from ort_convert.graph.streams.payloads import FileRange, Payload, Stream

CHUNK_SIZE = 1 << 17  # Converting a chunk takes up to 200 times its size in memory.
LONGEST_VARINT = 10
CONTINUING = bytes(range(128, 256))  # All but the last byte of a varint.


class NumberEncoding(NamedTuple):
    """How a protobuf field encodes numbers that the ORT format holds at a fixed width."""

    width: int = 1
    varint: int = 0  # One of the three constants below.
    tag: int = 0  # The byte before each element, in a field that is not packed.


FIXED, UNSIGNED_VARINT, SIGNED_VARINT = range(3)
VERBATIM = NumberEncoding()


def pack_ints(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def unpack_ints(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // 8}q", data)


def pack_floats(values: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(values)}f", *values)


def unpack_floats(data: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(data) // 4}f", data)


class Varints(Stream):
    """A packed field of varints, read as fixed-width elements."""

    def __init__(
        self, encoded: FileRange, count: int, encoding: NumberEncoding, is_bool: bool
    ) -> None:
        self.encoded = encoded
        self.length = count * encoding.width
        self.encoding = encoding
        self.is_bool = is_bool

    def count_elements(self) -> int:
        """Read the field to see how many numbers it really holds."""
        return sum(len(chunk.translate(None, CONTINUING)) for chunk in self.encoded.chunks())

    def chunks(self) -> Iterator[bytes]:
        width = self.encoding.width
        if self.length == width and 0 < self.encoded.length <= 2 and not self.is_bool:
            # A model has hundreds of zero points, and numpy is slow for one number.
            *leading, last = payloads.read_all(self.encoded)
            if last < 128 and all(byte >= 128 for byte in leading):
                value = leading[0] & 127 | last << 7 if leading else last
                yield value.to_bytes(8, "little")[:width]
                return
        pending = b""
        for chunk in self.encoded.chunks(CHUNK_SIZE):
            data = np.frombuffer(pending + chunk, np.uint8)
            ends = np.flatnonzero(data < 128) + 1
            lengths = np.diff(ends, prepend=0)
            pending = data[ends[-1] if len(ends) else 0 :].tobytes()
            longest = int(lengths.max(initial=0))
            if longest > LONGEST_VARINT or len(pending) >= LONGEST_VARINT:
                break
            starts = ends - lengths
            values = np.zeros(len(ends), np.uint64)
            for index in range(longest):
                group = data[np.minimum(starts + index, ends - 1)] & 127
                values |= (group * (lengths > index)).astype(np.uint64) << np.uint64(7 * index)
            # The runtime narrows as C does: high bits fall away, and any nonzero int32 is true.
            narrowed = values.astype(np.uint32) != 0 if self.is_bool else values
            yield narrowed.astype(f"<u{self.encoding.width}").tobytes()
        else:
            if not pending:
                return
        raise malformed(self.encoded.offset, "a number that does not end, in the list")

    def encodes_back(self) -> bool:
        """Whether the elements alone give the field's bytes again: no stray bits, no padding."""
        return payloads.same_bytes(encode_numbers(self, self.encoding), self.encoded.chunks())


def encode_numbers(elements: Payload, encoding: NumberEncoding) -> Iterator[bytes]:
    """The bytes that protobuf writes for these fixed-width elements."""
    for chunk in payloads.even_chunks(payloads.chunks_of(elements), CHUNK_SIZE):
        if encoding.varint == FIXED:
            rows = np.frombuffer(chunk, np.uint8).reshape(-1, encoding.width)
            yield (np.insert(rows, 0, encoding.tag, axis=1) if encoding.tag else rows).tobytes()
        else:
            yield _encode_varints(chunk, encoding)


def _encode_varints(chunk: bytes, encoding: NumberEncoding) -> bytes:
    sign = "i" if encoding.varint == SIGNED_VARINT else "u"
    values = np.frombuffer(chunk, f"<{sign}{encoding.width}").astype(np.uint64)
    longest = max(1, (int(values.max()).bit_length() + 6) // 7)
    rows = np.full((len(values), 1 + longest), encoding.tag, np.uint8)
    used = np.ones(rows.shape, bool)
    used[:, 0] = encoding.tag != 0
    for column in range(1, 1 + longest):
        low, values = values.astype(np.uint8) & 127, values >> np.uint64(7)
        more = values != 0
        rows[:, column] = low | (more.astype(np.uint8) << 7)
        if column < longest:
            used[:, column + 1] = more
    return rows[used].tobytes()
