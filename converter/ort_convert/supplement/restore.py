"""Check a supplement, and put the source file back together from it."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from ort_convert.errors import ConvertError, InvalidModelError, UnsupportedModelError
from ort_convert.onnx_format.numbers import spell
from ort_convert.ort_format.reader import Reader, Table, required
from ort_convert.streams.payloads import (
    CHUNK_SIZE,
    SIGNED_VARINT,
    SIZE_LIMIT,
    VERBATIM,
    FileRange,
    Payload,
    Spelling,
    checksum,
    read_all,
)
from ort_convert.streams.source import Source
from ort_convert.supplement.footer import (
    CHECKED_FIELDS,
    DATA_CUT,
    FOOTER,
    HEADER,
    SIDE_RANGE,
    STRING_CUT,
    VERSION,
    WAY_ON,
    Footer,
    damaged_supplement,
)

MAX_SIDE_FILE = 1 << 40


class StoredSideFile(NamedTuple):
    location: str
    size: int
    ranges: list[tuple[int, FileRange]]  # The offset in the side file, and the bytes for it.


class _DataCut(NamedTuple):
    offset: int  # In the source.
    length: int
    stored_offset: int  # In the .ort file.
    stored_length: int
    width: int
    varint: int
    tag: int


def _edited(what: str) -> InvalidModelError:
    return InvalidModelError(f"{what}, so the supplement no longer fits. {WAY_ON}")


class Supplement:
    """A supplement whose checksums hold."""

    def __init__(self, source: Source, footer: Footer) -> None:
        self._source = source
        index = Source.of_bytes(_checked_index(source, footer))
        try:
            Reader(index).root("Supplement", self._load_index)
        except ConvertError:
            raise damaged_supplement("its index cannot be read") from None
        self._tables = source.read(0, self._tables_range.length)
        if checksum([self._tables]) != self._tables_checksum:
            raise _edited("the model's tables were edited or damaged after conversion")

    def _load_index(self, table: Table) -> None:
        self._tables_range = self._range(0, table.scalar("tables_length"))
        self._tables_checksum: int = table.scalar("tables_checksum")
        self._skeleton = self._range(*map(table.scalar, ("skeleton_position", "skeleton_length")))
        self._strings = required(table.array("strings", STRING_CUT.size), "string cuts")
        self._data = required(table.array("data", DATA_CUT.size), "data cuts")
        self.side_files = table.children("side_files", "SideFile", self._load_side_file) or []

    def _load_side_file(self, table: Table) -> StoredSideFile:
        rows = SIDE_RANGE.iter_unpack(required(table.array("ranges", SIDE_RANGE.size), "ranges"))
        ranges = [(offset, self._range(position, length)) for offset, position, length in rows]
        size = table.scalar("size")
        if size > MAX_SIDE_FILE or any(offset + data.length > size for offset, data in ranges):
            raise damaged_supplement("a range lies outside its side file")
        return StoredSideFile(required(table.text("location"), "location"), size, ranges)

    def _range(self, position: int, length: int) -> FileRange:
        if position + length > self._source.size:
            raise damaged_supplement("a range lies outside the file")
        return FileRange(self._source, position, length)

    def pieces(self) -> Iterator[Payload]:
        """The source file. Small parts are joined; weights stay ranges of the .ort file."""
        tables, skeleton = self._tables, _Cursor(self._skeleton)
        pending = bytearray()
        written = 0
        # Strings are many, so their cuts stay bare pairs of an offset and a position in the tables.
        data_cuts = map(_DataCut._make, DATA_CUT.iter_unpack(self._data))
        for cut in heapq.merge(STRING_CUT.iter_unpack(self._strings), data_cuts):
            data = cut if isinstance(cut, _DataCut) else None
            offset, position = (data.offset, data.stored_offset) if data else cut
            gap = offset - written
            if gap < CHUNK_SIZE:
                pending += skeleton.read(gap)
            else:
                yield from (bytes(pending), skeleton.skip(gap))
                pending.clear()
            if data is None:
                start = position + 4
                length = int.from_bytes(tables[position:start], "little")
                if start + length > len(tables):
                    raise damaged_supplement("a string lies outside the tables")
                pending += tables[start : start + length]
            else:
                length = data.length
            written = offset + length
            if written > SIZE_LIMIT:
                raise damaged_supplement("it describes a file of 2 GiB or more")
            if data or len(pending) > CHUNK_SIZE:
                yield bytes(pending)
                pending.clear()
            if data:
                stored = self._range(position, data.stored_length)
                yield from self._numbers(
                    length, stored, Spelling(data.width, data.varint, data.tag)
                )
        yield from (bytes(pending), skeleton.skip(skeleton.remaining))

    def _numbers(self, length: int, data: FileRange, spelling: Spelling) -> Iterator[Payload]:
        is_known = spelling.width in (1, 2, 4, 8) and spelling.varint <= SIGNED_VARINT
        if not is_known or data.length % spelling.width or data.offset < 4:
            raise damaged_supplement("it names an unknown encoding")
        # No checksum covers the weights, or the length that stands before each.
        is_weight = data.offset > len(self._tables)
        if (
            is_weight
            and int.from_bytes(self._source.read(data.offset - 4, 4), "little") != data.length
        ):
            raise _edited("a tensor's length was edited or damaged after conversion")
        if spelling == VERBATIM:
            length -= data.length
            yield data
        else:
            for chunk in spell(data, spelling):
                length -= len(chunk)
                yield chunk
        if length:
            raise _edited("an edit changed the length of numbers that the source stores as varints")


class _Cursor:
    """Reads the skeleton from front to back, with a buffer that other reads do not disturb."""

    def __init__(self, skeleton: FileRange) -> None:
        self._skeleton = skeleton
        self._buffer = b""
        self._at = 0
        self.remaining = skeleton.length

    def read(self, length: int) -> bytes:
        if not 0 <= length <= len(self._buffer) - self._at:
            ahead = self.skip(length)
            self.remaining += length
            ahead.length = min(self.remaining, CHUNK_SIZE)
            self._buffer = read_all(ahead)
        self._at += length
        self.remaining -= length
        return self._buffer[self._at - length : self._at]

    def skip(self, length: int) -> FileRange:
        if not 0 <= length <= self.remaining:
            raise damaged_supplement("its cuts overlap, or lie outside the source")
        skeleton = self._skeleton
        skipped = FileRange(
            skeleton.file, skeleton.offset + skeleton.length - self.remaining, length
        )
        self.remaining -= length
        self._buffer, self._at = b"", 0
        return skipped


def _checked_index(source: Source, footer: Footer) -> bytes:
    start = source.size - footer.supplement_length
    index_end = source.size - FOOTER.size
    if not 0 <= start <= index_end - footer.index_length - len(HEADER):
        raise damaged_supplement("its footer gives lengths that do not fit the file")
    checked = FileRange(source, start, index_end - start + CHECKED_FIELDS.size)
    if checksum(checked.chunks()) != footer.checksum:
        raise damaged_supplement("its checksum does not match")
    if footer.version != VERSION:
        raise UnsupportedModelError(
            f"the supplement has the newer version {footer.version}, and this ort-convert reads "
            f"version {VERSION}. Upgrade ort-convert. Or: {WAY_ON}"
        )
    if not footer.fits(source):
        raise _edited("the model was rewritten by another tool")
    return source.read(index_end - footer.index_length, footer.index_length)
