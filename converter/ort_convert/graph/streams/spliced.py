"""A file as it would be with some edits, without a copy of it."""

from bisect import bisect_right
from itertools import accumulate
from operator import itemgetter

from ort_convert.graph.streams.payloads import FileRange, Payload, length_of
from ort_convert.graph.streams.source import WINDOW_SIZE, Source


class Spliced(Source):
    """Bytes, and ranges of the original, one after the other."""

    def __init__(self, original: Source, pieces: list[Payload]) -> None:
        super().__init__(original.file, original.path)
        self._original = original
        self._pieces = pieces
        self._starts = list(accumulate(map(length_of, pieces), initial=0))
        self.size = self._starts[-1]

    def moved(self, offsets: list[int]) -> list[int]:
        """Where bytes of the original lie now. They must be among those that were kept."""
        pairs = zip(self._pieces, self._starts, strict=False)
        kept = [(p.offset, at - p.offset) for p, at in pairs if isinstance(p, FileRange)]
        return [at + kept[bisect_right(kept, at, key=itemgetter(0)) - 1][1] for at in offsets]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        index = bisect_right(self._starts, offset) - 1
        while buffer:
            if index == len(self._pieces):
                raise self.changed()
            piece, at = self._pieces[index], offset - self._starts[index]
            size = min(len(buffer), length_of(piece) - at)
            if isinstance(piece, FileRange) and size < WINDOW_SIZE:
                buffer[:size] = self._original.read(piece.offset + at, size)
            elif isinstance(piece, FileRange):
                self._original.read_into(piece.offset + at, buffer[:size])
            else:
                assert isinstance(piece, bytes)
                buffer[:size] = piece[at : at + size]
            buffer, offset, index = buffer[size:], offset + size, index + 1

    def _read_file(self, offset: int, length: int) -> bytes:
        buffer = bytearray(length)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)
