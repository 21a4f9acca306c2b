"""A checksum for each tensor of the plain file, so that a changed one is noticed and named."""

import struct
from collections.abc import Iterator
from contextlib import suppress

from ort_convert.errors import ChangedTensorError, ConvertError, quote
from ort_convert.formats.ort.builder import Flatbuffer
from ort_convert.formats.ort.models import load_session
from ort_convert.formats.ort.reader import Reader
from ort_convert.formats.supplement.footer import damaged_supplement
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams.payloads import (
    Computed,
    FileRange,
    Payload,
    Stream,
    checksum,
    length_of,
)
from ort_convert.graph.streams.source import Source
from ort_convert.graph.walk import all_graphs, own_tensors

ROW = struct.Struct("<III")  # Position, length and CRC-32.
CACHED = 1 << 18  # Bytes that are still in the cache when they are summed and written.


class Summed(Stream):
    """Takes its checksum in passing, so that no weight is read or computed twice."""

    def __init__(self, inner: Stream) -> None:
        self._inner = inner
        self.length = inner.length
        self.checksum = 0

    def chunks(self) -> Iterator[bytes]:
        inner, self.checksum = self._inner, 0
        for chunk in inner.chunks(CACHED) if isinstance(inner, FileRange) else inner.chunks():
            self.checksum = checksum([chunk], self.checksum)
            yield chunk


def with_checksums(plain: Flatbuffer) -> tuple[list[Payload], Stream]:
    """The file's weights, and the rows, which must be read after them."""
    summed = {piece: Summed(piece) for piece in plain.weights if isinstance(piece, Stream)}
    tensors = sorted(plain.tensors.items(), key=lambda item: -item[1])

    def rows() -> Iterator[bytes]:
        yield b"".join(
            ROW.pack(
                len(plain.tables) - ref + 4,
                length_of(data),
                checksum([data]) if isinstance(data, bytes) else summed[data].checksum,
            )
            for data, ref in tensors
        )

    weights: list[Payload] = [
        piece if isinstance(piece, bytes) else summed[piece] for piece in plain.weights
    ]
    return weights, Computed(ROW.size * len(tensors), rows)


def check_tensors(source: Source, rows: bytes) -> None:
    reached, changed = 4, []
    for position, length, expected in ROW.iter_unpack(rows):
        if position < reached or position + length > source.size:
            raise damaged_supplement("its checksums overlap, or lie outside the file")
        reached = position + length
        is_as_long = source.read(position - 4, 4) == length.to_bytes(4, "little")
        if (
            not is_as_long
            or checksum(FileRange(source, position, length).chunks(CACHED)) != expected
        ):
            changed.append(position)
    if changed:
        raise _changed(source, changed)


def stored_tensors(source: Source) -> Iterator[tuple[int, Tensor]]:
    """Each with the position of its numbers."""
    for graph in all_graphs(Reader(source).root("InferenceSession", load_session).graph):
        for tensor in own_tensors(graph):
            if isinstance(tensor.payload, FileRange):
                yield tensor.payload.offset, tensor


def _changed(source: Source, positions: list[int]) -> ChangedTensorError:
    named: dict[int, list[str]] = {}
    with suppress(ConvertError):
        for at, tensor in stored_tensors(source):
            named.setdefault(at, []).extend([f"tensor {quote(tensor.name)}"] * bool(tensor.name))
    places = [p for at in positions for p in named.get(at) or [f"the tensor at byte {at:,}"]]
    error = ChangedTensorError(
        "its numbers have changed since conversion. If the file is damaged, convert the source "
        "again. If you edited it on purpose, run `ort-convert strip`: the file then stands on its "
        "own, and `to-onnx` gives an equivalent model.",
        places[0],
    )
    error.places = tuple(places)
    return error
