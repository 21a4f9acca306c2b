"""A file as it would be with some edits, without a copy of it."""

from bisect import bisect_right
from itertools import accumulate
from operator import itemgetter

from ort_convert.graph.streams.payloads import FileRange, length_of
from ort_convert.graph.streams.source import Source

Piece = bytes | FileRange


class Spliced(Source):
    """Reads as its pieces would if joined. Each is new bytes, or a range of the original."""

    def __init__(self, original: Source, pieces: list[Piece]) -> None:
        super().__init__(original.file, original.path)
        self._original = original
        self._pieces = pieces
        self._starts = list(accumulate(map(length_of, pieces), initial=0))
        self.size = self._starts[-1]

    def moved(self, offsets: list[int]) -> list[int]:
        """The new offsets of bytes of the original, which must not have been edited out."""
        pairs = zip(self._pieces, self._starts, strict=False)
        kept = [(p.offset, at - p.offset) for p, at in pairs if isinstance(p, FileRange)]
        return [at + kept[bisect_right(kept, at, key=itemgetter(0)) - 1][1] for at in offsets]

    def _read_file(self, offset: int, length: int) -> bytes:
        parts, index = [], bisect_right(self._starts, offset) - 1
        while length:
            piece, at = self._pieces[index], offset - self._starts[index]
            size = min(length, length_of(piece) - at)
            if isinstance(piece, FileRange):
                parts.append(self._original.read(piece.offset + at, size))
            else:
                parts.append(piece[at : at + size])
            offset, length, index = offset + size, length - size, index + 1
        return b"".join(parts)
