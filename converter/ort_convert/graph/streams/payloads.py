"""Payloads: a length and a way to get the bytes, so weights pass through without being held."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from ort_convert.errors import ConvertError
from ort_convert.graph.streams.progress import ONE_WEIGHT, with_progress
from ort_convert.graph.streams.source import SideFile, Source

CHUNK_SIZE = 1 << 20
COPY_SIZE = 1 << 18  # So many bytes are still in the cache when they are summed and written.
SIZE_LIMIT = 2**31 - 1  # Protobuf and FlatBuffers both stop short of 2 GiB.


class Stream:
    """Bytes that are produced on demand. Streams are equal only to themselves."""

    length: int

    def chunks(self) -> Iterator[bytes]:
        raise NotImplementedError


class FileRange(Stream):
    """Bytes that still lie in a file."""

    def __init__(self, file: Source | SideFile, offset: int, length: int) -> None:
        self.file = file
        self.offset = offset
        self.length = length

    def chunks(self, size: int = CHUNK_SIZE) -> Iterator[bytes]:
        return self.parts(_even_sizes(self.length, size))

    def parts(self, sizes: Sequence[int]) -> Iterator[bytes]:
        offset = self.offset
        with self.file.opened() as source:
            for size in with_progress(sizes, ONE_WEIGHT):
                yield source.read(offset, size)
                offset += size


class Computed(Stream):
    """Bytes that a function makes anew for each reading, so that they are never held whole."""

    def __init__(self, length: int, produce: Callable[[], Iterable[bytes]]) -> None:
        self.length = length
        self._produce = produce

    def chunks(self) -> Iterator[bytes]:
        made = 0
        for chunk in self._produce():
            made += len(chunk)
            yield chunk
        assert made == self.length  # The file's offsets were planned with this length.


class Stretch(Stream):
    """A part of another payload."""

    def __init__(self, whole: "Payload", offset: int, length: int) -> None:
        self.whole = whole
        self.offset = offset
        self.length = length

    def chunks(self) -> Iterator[bytes]:
        start, end = self.offset, self.offset + self.length
        for chunk in chunks_of(self.whole):
            if end <= 0:
                return
            if start < len(chunk):
                yield chunk[max(0, start) : end]
            start, end = start - len(chunk), end - len(chunk)


class Unavailable(Stream):
    """Data that cannot be read. A model that has such a tensor can still be inspected."""

    def __init__(self, error: ConvertError) -> None:
        self.error = error
        self.length = 0

    def chunks(self) -> Iterator[bytes]:
        raise self.error


class Summed(Stream):
    """Payloads in a row. Reading them takes their checksum, so that none is read twice."""

    def __init__(self, *pieces: "Payload") -> None:
        self._pieces = pieces
        self.length = total_length(pieces)
        self.checksum = 0

    def chunks(self) -> Iterator[bytes]:
        self.checksum = 0
        for chunk in all_chunks(self._pieces):
            self.checksum = zlib.crc32(chunk, self.checksum)
            yield chunk


Payload = bytes | Stream


def length_of(payload: Payload) -> int:
    return len(payload) if isinstance(payload, bytes) else payload.length


def total_length(pieces: Iterable[Payload]) -> int:
    return sum(map(length_of, pieces))


def chunks_of(payload: Payload) -> Iterable[bytes]:
    return (payload,) if isinstance(payload, bytes) else payload.chunks()


def all_chunks(pieces: Iterable[Payload]) -> Iterator[bytes]:
    for piece in pieces:
        yield from piece.chunks(COPY_SIZE) if isinstance(piece, FileRange) else chunks_of(piece)


def joined(pieces: Iterable[Payload]) -> bytes:
    return b"".join(all_chunks(pieces))


def read_all(payload: Payload) -> bytes:
    return payload if isinstance(payload, bytes) else b"".join(payload.chunks())


def even_chunks(chunks: Iterable[bytes], size: int = CHUNK_SIZE) -> Iterator[bytes]:
    """The same bytes in chunks of `size`, but for the last."""
    pending = bytearray()
    for chunk in chunks:
        if not pending and len(chunk) == size:
            yield chunk
            continue
        pending += chunk
        while len(pending) >= size:
            yield bytes(pending[:size])
            del pending[:size]
    if pending:
        yield bytes(pending)


def sized_views(chunks: Iterable[bytes], sizes: Iterable[int]) -> Iterator[bytes | memoryview]:
    """The same bytes, cut to these sizes. A part that lies within one chunk is not copied."""
    pending, source = memoryview(b""), iter(chunks)
    for size in sizes:
        parts = []
        while size:
            pending = pending or memoryview(next(source))
            parts.append(pending[:size])
            pending, size = pending[size:], size - len(parts[-1])
        yield parts[0] if len(parts) == 1 else b"".join(parts)


def even_views(payload: Payload, size: int) -> Iterator[bytes | memoryview]:
    """The payload in parts of `size`, but for the last."""
    return sized_views(chunks_of(payload), _even_sizes(length_of(payload), size))


def _even_sizes(length: int, size: int) -> list[int]:
    whole, rest = divmod(length, size)
    return [size] * whole + [rest] * bool(rest)


def head_of(payload: Payload, size: int) -> bytes:
    """The first bytes. A range of a file reads no more than those."""
    sizes = [min(size, length_of(payload))]
    if isinstance(payload, FileRange):
        return next(payload.parts(sizes))
    return bytes(next(sized_views(chunks_of(payload), sizes)))


def same_bytes(left: Iterable[bytes], right: Iterable[bytes]) -> bool:
    others = even_chunks(right)
    return all(chunk == next(others, b"") for chunk in even_chunks(left)) and not any(others)


def checksum(chunks: Iterable[bytes], start: int = 0) -> int:
    for chunk in chunks:
        start = zlib.crc32(chunk, start)
    return start
