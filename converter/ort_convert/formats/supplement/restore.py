"""Check a supplement, and put the source file back together from it."""

import heapq
from collections.abc import Iterator
from copy import copy
from itertools import chain
from typing import NamedTuple

from ort_convert.errors import ConvertError
from ort_convert.formats.onnx.numbers import SIGNED_VARINT, VERBATIM, NumberEncoding, encode_numbers
from ort_convert.formats.onnx.source_map import NumberRun
from ort_convert.formats.ort.reader import Reader, Table, required
from ort_convert.formats.supplement.checksums import ROW, check_tensors, stored_tensors
from ort_convert.formats.supplement.footer import (
    DATA_CUT,
    SIDE_RANGE,
    STRING_CUT,
    STRIP_REMEDY,
    Footer,
    damaged_supplement,
    edited_model,
    read_footer,
    read_index,
)
from ort_convert.formats.supplement.recipes import Rebuilt, allowed_work, load_recipe
from ort_convert.graph.streams import payloads
from ort_convert.graph.streams.payloads import FileRange, Payload, Stream
from ort_convert.graph.streams.progress import with_progress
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


class Supplement:
    """A supplement that has passed its checksums. `reads_weights` includes the weights' ones."""

    def __init__(self, source: Source, footer: Footer, reads_weights: bool = True) -> None:
        self._source = source
        self._work_left = allowed_work(source.size)
        self.version = footer.version
        self.position = footer.bare_length
        index = Source.of_bytes(read_index(source, footer))
        try:
            Reader(index).root("Supplement", self._load_index)
        except ConvertError as error:
            is_named = error.cause.endswith(STRIP_REMEDY)
            raise (error if is_named else damaged_supplement("its index cannot be read")) from None
        self._tables = source.read(0, self.tables_length)
        if reads_weights:
            check_tensors(source, payloads.read_all(self._checksums))
        if payloads.checksum([self._tables]) != self._tables_checksum:
            raise edited_model("the model's tables were edited or damaged after conversion")

    def _load_index(self, table: Table) -> None:
        def part(name: str) -> FileRange:
            return self._range(table.scalar(f"{name}_position"), table.scalar(f"{name}_length"))

        self.tables_length = self._range(0, table.scalar("tables_length")).length
        self._tables_checksum: int = table.scalar("tables_checksum")
        self._skeleton, self._checksums = part("skeleton"), part("checksums")
        self._strings = required(table.array("strings", STRING_CUT.size), "string cuts")
        rows = DATA_CUT.iter_unpack(required(table.array("data", DATA_CUT.size), "data cuts"))
        self._cuts = list(map(_DataCut._make, rows))
        if self._checksums.length % ROW.size:
            raise damaged_supplement("its checksums are cut off")
        self.traces_left_out: int = table.scalar("traces_left_out")
        self.recipes: list[Rebuilt] = []
        words = iter(table.numbers("recipes", "I") or ())
        for first in words:
            self.recipes.append(load_recipe(chain([first], words), self._range))
        for cut in self._cuts:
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
        """Return a recipe, and charge one use of it to the limit on work."""
        if number >= len(self.recipes) or self.recipes[number].length != length:
            raise damaged_supplement("a recipe is missing, or has another length than its tensor")
        self._work_left -= self.recipes[number].work
        if self._work_left < 0:
            raise damaged_supplement("its recipes would take too long")
        return self.recipes[number]

    def unchecked_tensors(self) -> list[str]:
        """In version 1, which has no checksums: the weights that restoring does not read either."""
        if self.version > 1:
            return []
        used = {cut.stored_offset for cut in self._cuts}
        ranges = (data for file in self.side_files for _, data in file.ranges)
        used |= {data.offset for data in ranges if isinstance(data, FileRange)}
        return [
            tensor.name
            for position, tensor in stored_tensors(self._source)
            if position > len(self._tables) and position not in used and tensor.element_count
        ]

    def pieces(self) -> Iterator[Payload]:
        """The source file. Small parts are joined; weights stay ranges of the .ort file."""
        tables, skeleton = self._tables, self._skeleton
        at, end = skeleton.offset, skeleton.offset + skeleton.length
        source = copy(self._source)  # The copy has a window of its own, which stays at `at`.
        pending = bytearray()
        written = 0
        # Strings are many, so each of their cuts is only an offset and a position in the tables.
        string_cuts = STRING_CUT.iter_unpack(self._strings)
        for cut in heapq.merge(string_cuts, with_progress(self._cuts, "restoring")):
            data = cut if isinstance(cut, _DataCut) else None
            offset, position = (data.offset, data.stored_offset) if data else cut
            gap = offset - written
            if not 0 <= gap <= end - at:
                raise damaged_supplement("its cuts overlap, or lie outside the source")
            if gap < payloads.CHUNK_SIZE:
                pending += source.read(at, gap)
            else:
                yield from (bytes(pending), FileRange(source, at, gap))
                pending.clear()
            at += gap
            if data is None:
                start = position + 4
                length = int.from_bytes(tables[position:start], "little")
                if start + length > len(tables):
                    raise damaged_supplement("a string lies outside the tables")
                pending += tables[start : start + length]
            else:
                length = data.length
            written = offset + length
            if written > payloads.SIZE_LIMIT:
                raise damaged_supplement("it describes a file of 2 GiB or more")
            if data or len(pending) > payloads.CHUNK_SIZE:
                yield bytes(pending)
                pending.clear()
            if data:
                yield from self._numbers(data)
        yield from (bytes(pending), FileRange(source, at, end - at))

    def number_runs(self) -> list[NumberRun]:
        """The source's runs of numbers, each with the stored range or the recipe that gives it."""
        return list(map(self._run, self._cuts))

    def _run(self, cut: _DataCut) -> NumberRun:
        at = cut.stored_offset
        data = self.recipes[at] if cut.is_rebuilt else self._range(at, cut.stored_length)
        encoding = NumberEncoding(cut.width, cut.varint, cut.tag)
        return NumberRun(cut.offset, cut.length, data, encoding)

    def _numbers(self, cut: _DataCut) -> Iterator[Payload]:
        position, (_, length, data, encoding) = cut.stored_offset, self._run(cut)
        assert isinstance(data, Stream)
        is_known = encoding.width in (1, 2, 4, 8) and encoding.varint <= SIGNED_VARINT
        if not is_known or data.length % encoding.width:
            raise damaged_supplement("it names an unknown encoding")
        # In version 1, no checksum covers the length that stands before each weight.
        is_unchecked = self.version == 1 and position > max(4, len(self._tables))
        if is_unchecked and self._source.read(position - 4, 4) != data.length.to_bytes(4, "little"):
            raise edited_model("a tensor's length was edited or damaged after conversion")
        if encoding == VERBATIM:
            length -= data.length
            yield data
        else:
            for chunk in encode_numbers(data, encoding):
                length -= len(chunk)
                yield chunk
        if length:
            raise edited_model("an edit changed the length of the source's varints")


def open_supplement(source: Source, reads_weights: bool = True) -> Supplement | None:
    """The file's supplement, checked. None if the file does not end in a footer."""
    footer = read_footer(source)
    return footer and Supplement(source, footer, reads_weights)
