"""A checksum for each tensor of the bare file, so that a changed one is noticed and named."""

import struct
from collections.abc import Iterator
from contextlib import suppress

from ort_convert.errors import ChangedTensorError, ConvertError, quote
from ort_convert.formats.ort.builder import Flatbuffer
from ort_convert.formats.ort.models import load_session
from ort_convert.formats.ort.reader import Reader
from ort_convert.formats.supplement.footer import damaged_supplement
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams import payloads
from ort_convert.graph.streams.payloads import Computed, FileRange, Payload, Stream, Summed
from ort_convert.graph.streams.source import Source
from ort_convert.graph.walk import all_graphs, own_tensors

ROW = struct.Struct("<III")  # Position, length and CRC-32.


def with_checksums(bare: Flatbuffer) -> tuple[list[Payload], Computed]:
    """The file's weights, and their checksum rows. The rows must be read after the weights."""
    summed: dict[Payload, Summed] = {w: Summed(w) for w in bare.weights if isinstance(w, Stream)}

    def rows() -> Iterator[bytes]:
        for data, ref in sorted(bare.tensors.items(), key=lambda item: -item[1]):
            found = payloads.checksum([data]) if isinstance(data, bytes) else summed[data].checksum
            yield ROW.pack(bare.position(ref), payloads.length_of(data), found)

    weights = [summed.get(piece, piece) for piece in bare.weights]
    return weights, Computed(ROW.size * len(bare.tensors), lambda: [b"".join(rows())])


def check_tensors(source: Source, rows: bytes) -> None:
    reached, changed = 4, []
    for position, length, expected in ROW.iter_unpack(rows):
        if position < reached or position + length > source.size:
            raise damaged_supplement("its checksums overlap, or lie outside the file")
        reached = position + length
        data = FileRange(source, position, length)
        is_as_long = source.read(position - 4, 4) == length.to_bytes(4, "little")
        if not is_as_long or payloads.checksum(data.chunks(payloads.COPY_SIZE)) != expected:
            changed.append(position)
    if changed:
        raise _changed(source, changed)


def stored_tensors(source: Source) -> Iterator[tuple[int, Tensor]]:
    """The tensors of an ORT file, each with the position of its numbers."""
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
