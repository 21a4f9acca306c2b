"""Check a supplement, and put the source file back together from it."""

import heapq
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from ort_convert.errors import ConvertError, InvalidModelError, UnsupportedModelError
from ort_convert.formats.onnx.numbers import spell
from ort_convert.formats.onnx.source_map import DataSite
from ort_convert.formats.ort.reader import Reader, Table, required
from ort_convert.formats.supplement.checksums import ROW, check_tensors, stored_tensors
from ort_convert.formats.supplement.footer import (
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
from ort_convert.formats.supplement.recipes import Rebuilt, allowed_work, load_recipe
from ort_convert.graph.streams.payloads import (
    CHUNK_SIZE,
    SIGNED_VARINT,
    SIZE_LIMIT,
    VERBATIM,
    FileRange,
    Payload,
    Spelling,
    Stream,
    checksum,
    read_all,
)
from ort_convert.graph.streams.progress import followed
from ort_convert.graph.streams.source import Source

MAX_SIDE_FILE = 1 << 40


class StoredSideFile(NamedTuple):
    location: str
    size: int
    ranges: list[tuple[int, Stream]]  # The offset in the side file, and the bytes for it.


class _DataCut(NamedTuple):
    offset: int  # In the source.
    length: int
    stored_offset: int  # In the .ort file.
    stored_length: int
    width: int
    varint: int
    tag: int
    is_rebuilt: int  # If so, `stored_offset` is the number of a recipe.


def _edited(what: str) -> InvalidModelError:
    return InvalidModelError(f"{what}, so the supplement no longer fits. {WAY_ON}")


class Supplement:
    """A supplement whose checksums hold: those of the weights too, if it `reads_weights`."""

    def __init__(self, source: Source, footer: Footer, reads_weights: bool = True) -> None:
        self._source = source
        self._work_left = allowed_work(source.size)
        self.version = footer.version
        index = Source.of_bytes(_checked_index(source, footer))
        try:
            Reader(index).root("Supplement", self._load_index)
        except ConvertError as error:
            is_named = error.cause.endswith(WAY_ON)
            raise (error if is_named else damaged_supplement("its index cannot be read")) from None
        self._tables = source.read(0, self.tables_length)
        if reads_weights:
            check_tensors(source, read_all(self._checksums))
        if checksum([self._tables]) != self._tables_checksum:
            raise _edited("the model's tables were edited or damaged after conversion")

    def _load_index(self, table: Table) -> None:
        self.tables_length = self._range(0, table.scalar("tables_length")).length
        self._tables_checksum: int = table.scalar("tables_checksum")
        self._skeleton = self._range(*map(table.scalar, ("skeleton_position", "skeleton_length")))
        self._strings = required(table.array("strings", STRING_CUT.size), "string cuts")
        self._data = required(table.array("data", DATA_CUT.size), "data cuts")
        self._checksums = self._range(
            *map(table.scalar, ("checksums_position", "checksums_length"))
        )
        if self._checksums.length % ROW.size:
            raise damaged_supplement("its checksums are cut off")
        self.traces_left_out: int = table.scalar("traces_left_out")
        self.recipes: list[Rebuilt] = []
        words = iter(table.numbers("recipes", "I") or ())
        for first in words:
            self.recipes.append(load_recipe(chain([first], words), self._range))
        for cut in map(_DataCut._make, DATA_CUT.iter_unpack(self._data)):
            if cut.is_rebuilt:
                self._charge(cut.stored_offset, cut.stored_length)
        self.side_files = table.children("side_files", "SideFile", self._load_side_file) or []

    def _load_side_file(self, table: Table) -> StoredSideFile:
        rows = SIDE_RANGE.iter_unpack(required(table.array("ranges", SIDE_RANGE.size), "ranges"))
        ranges: list[tuple[int, Stream]] = [(at, self._range(*stored)) for at, *stored in rows]
        rows = SIDE_RANGE.iter_unpack(table.array("rebuilt", SIDE_RANGE.size) or b"")
        ranges += [(at, self._charge(*recipe)) for at, *recipe in rows]
        size = table.scalar("size")
        if size > MAX_SIDE_FILE or any(offset + data.length > size for offset, data in ranges):
            raise damaged_supplement("a range lies outside its side file")
        return StoredSideFile(required(table.text("location"), "location"), size, ranges)

    def _range(self, position: int, length: int) -> FileRange:
        if position + length > self._source.size:
            raise damaged_supplement("a range lies outside the file")
        return FileRange(self._source, position, length)

    def _charge(self, number: int, length: int) -> Rebuilt:
        """A recipe, for one use."""
        if number >= len(self.recipes) or self.recipes[number].length != length:
            raise damaged_supplement("a recipe is missing, or has another length than its tensor")
        self._work_left -= self.recipes[number].work
        if self._work_left < 0:
            raise damaged_supplement("its recipes would take too long")
        return self.recipes[number]

    def unchecked_tensors(self) -> list[str]:
        """Version 1 has no checksums. These weights are not part of the source either."""
        if self.version > 1:
            return []
        used = {row[2] for row in DATA_CUT.iter_unpack(self._data)}
        ranges = (data for file in self.side_files for _, data in file.ranges)
        used |= {data.offset for data in ranges if isinstance(data, FileRange)}
        return [
            tensor.name
            for position, tensor in stored_tensors(self._source)
            if position > len(self._tables) and position not in used and tensor.element_count
        ]

    def pieces(self) -> Iterator[Payload]:
        """The source file. Small parts are joined; weights stay ranges of the .ort file."""
        tables, skeleton = self._tables, _Cursor(self._skeleton)
        pending = bytearray()
        written = 0
        # Strings are many, so their cuts stay bare pairs of an offset and a position in the tables.
        data_cuts = map(_DataCut._make, followed([*DATA_CUT.iter_unpack(self._data)], "restoring"))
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
                yield from self._numbers(data)
        yield from (bytes(pending), skeleton.skip(skeleton.remaining))

    def sites(self) -> list[DataSite]:
        """The source's runs of numbers, each with the stored range or the recipe that gives it."""
        return [self._site(_DataCut._make(row)) for row in DATA_CUT.iter_unpack(self._data)]

    def _site(self, cut: _DataCut) -> DataSite:
        at = cut.stored_offset
        data = self.recipes[at] if cut.is_rebuilt else self._range(at, cut.stored_length)
        return DataSite(cut.offset, cut.length, data, Spelling(*cut[4:7]))

    def _numbers(self, cut: _DataCut) -> Iterator[Payload]:
        position, (_, length, data, spelling) = cut.stored_offset, self._site(cut)
        assert isinstance(data, Stream)
        is_known = spelling.width in (1, 2, 4, 8) and spelling.varint <= SIGNED_VARINT
        if not is_known or data.length % spelling.width:
            raise damaged_supplement("it names an unknown encoding")
        # In version 1, no checksum covers the length that stands before each weight.
        is_unchecked = self.version == 1 and position > max(4, len(self._tables))
        if is_unchecked and self._source.read(position - 4, 4) != data.length.to_bytes(4, "little"):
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
    if not 1 <= footer.version <= VERSION:
        raise UnsupportedModelError(
            f"the supplement has the newer version {footer.version}, and this ort-convert reads "
            f"versions up to {VERSION}. Upgrade ort-convert. Or: {WAY_ON}"
        )
    if not footer.fits(source):
        raise _edited("the model was rewritten by another tool")
    return source.read(index_end - footer.index_length, footer.index_length)
