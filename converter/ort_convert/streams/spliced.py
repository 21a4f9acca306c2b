"""A file as it would be with some edits, without a copy of it."""

from bisect import bisect_right
from itertools import accumulate

from ort_convert.streams.payloads import FileRange, Payload, length_of
from ort_convert.streams.source import Source


class Spliced(Source):
    """Bytes, and ranges of the original, one after the other."""

    def __init__(self, original: Source, pieces: list[Payload]) -> None:
        super().__init__(original.file, original.path)
        self._original = original
        self._pieces = pieces
        self._starts = list(accumulate(map(length_of, pieces), initial=0))
        self.size = self._starts[-1]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        index = bisect_right(self._starts, offset) - 1
        while buffer:
            if index == len(self._pieces):
                raise self.changed()
            piece, at = self._pieces[index], offset - self._starts[index]
            size = min(len(buffer), length_of(piece) - at)
            if isinstance(piece, FileRange):
                self._original.read_into(piece.offset + at, buffer[:size])
            else:
                assert isinstance(piece, bytes)
                buffer[:size] = piece[at : at + size]
            buffer, offset, index = buffer[size:], offset + size, index + 1

    def _read_file(self, offset: int, length: int) -> bytes:
        buffer = bytearray(length)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)
