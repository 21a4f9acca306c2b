"""Read a flatbuffer, and check every read against the size of the file and some limits.

Tables can be shared, so a small file can describe a vast model. Each table is loaded once, but is
charged to the limits every time that it is reached. Data (of tensors and attributes) is held once
however often it is mentioned, so it is charged once: an inlined function shares it without bound.
"""

import struct
from collections.abc import Callable
from typing import Any, TypeVar

from ort_convert.errors import ConvertError, InvalidModelError, item_place
from ort_convert.formats.ort.slots import slot
from ort_convert.graph.model import TEXT_ERRORS
from ort_convert.graph.streams.payloads import FileRange
from ort_convert.graph.streams.progress import with_progress
from ort_convert.graph.streams.source import Source

T = TypeVar("T")
Load = Callable[["Table"], T]

MAX_DEPTH = 100
MAX_VISITS = 1_500_000
BASE_EXPANSION, EXPANSION_PER_BYTE = 32 << 20, 64
STRING_COST = 64  # What one mention of a string is charged, beyond its length.
PAGE_BITS = 12
PAGE_SIZE = 1 << PAGE_BITS

SCALARS = {code: struct.Struct("<" + code) for code in "?bBHiIqQf"}
WORD, SIGNED_WORD, HALF_WORD = SCALARS["I"], SCALARS["i"], SCALARS["H"]


def damaged(fault: str) -> InvalidModelError:
    return InvalidModelError(f"{fault}. The file is damaged: download or convert it again.")


class Reader:
    """Reads the flatbuffer that `source` starts with."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.end = source.size
        self.visits = 0
        self.deepest = 0
        self.extent = 0  # The end of the last string or vector.
        self.data_size = 0  # Data counts at each mention here, as ONNX would have to store it.
        self._depth = 0
        self._expansion = 0
        self._data_held = 0
        self._max_expansion = BASE_EXPANSION + EXPANSION_PER_BYTE * self.end
        self._pages: dict[int, bytes] = {}
        self._vtables: dict[int, tuple[int, ...]] = {}
        self._strings: dict[int, str] = {}
        self._ranges: dict[int, FileRange] = {}
        self._arrays: dict[tuple[int, int], bytes] = {}
        self._loaded: dict[tuple[int, object], tuple[Any, int, int, int, int]] = {}
        self.interned: dict[object, Any] = {}  # Loaders keep objects here, to share equal ones.

    def root(self, kind: str, load: Load[T]) -> T:
        return self.visit(self.follow(0), kind, load)

    def number(self, scalar: struct.Struct, position: int) -> Any:
        if position % scalar.size:
            raise damaged(f"a number at byte {position:,} is not aligned")
        if not 0 <= position <= self.end - scalar.size:
            raise self._outside(position)
        page = self._pages.get(position >> PAGE_BITS) or self._page(position >> PAGE_BITS)
        return scalar.unpack_from(page, position & (PAGE_SIZE - 1))[0]

    def follow(self, position: int) -> int:
        offset: int = self.number(WORD, position)
        if not offset:
            raise damaged(f"the offset at byte {position:,} points to itself")
        return position + offset

    def span(self, position: int, width: int) -> tuple[int, int]:
        """The start and the byte length of a vector's elements."""
        length = self.number(WORD, position) * width
        end = position + 4 + length
        if end > self.extent:
            if end > self.end:
                raise self._outside(end)
            self.extent = end
        return position + 4, length

    def read(self, position: int, length: int) -> bytes:
        """The caller must have checked the bounds."""
        at = position & (PAGE_SIZE - 1)
        if at + length > PAGE_SIZE or not length:
            return self.source.read(position, length)
        page = self._pages.get(position >> PAGE_BITS) or self._page(position >> PAGE_BITS)
        return page[at : at + length]

    def string(self, position: int, is_data: bool = False) -> str:
        text = self._strings.get(position)
        if text is None:
            start, length = self.span(position, 1)
            self._hold(length)
            data = self.read(start, min(length + 1, self.end - start))
            if data[length:] != b"\0":
                raise damaged(f"the string at byte {position:,} has no terminator")
            text = self._strings[position] = data[:length].decode("utf-8", TEXT_ERRORS)
        if is_data:
            self._hold(STRING_COST)
            self.data_size += len(text)
        else:
            self._charge(0, len(text) + STRING_COST)
        return text

    def array(self, position: int, width: int, is_data: bool) -> bytes:
        data = self._arrays.get((position, width))
        if data is None:
            start, length = self.span(position, width)
            self._hold(length)
            data = self.read(start, length)
            if is_data:
                self._arrays[position, width] = data
        if is_data:
            self.data_size += len(data)
        else:
            self._charge(0, len(data))
        return data

    def byte_range(self, position: int) -> FileRange:
        start, length = self.span(position, 1)
        if position not in self._ranges:
            self._hold(length)  # Ranges that overlap are each copied when the file is rewritten.
            self._ranges[position] = FileRange(self.source, start, length)
        self.data_size += length
        return self._ranges[position]

    def targets(self, position: int) -> list[int]:
        """Where the offsets in a vector lead."""
        start, length = self.span(position, 4)
        self._hold(length)
        offsets = struct.unpack(f"<{length // 4}I", self.read(start, length))
        return [start + 4 * index + offset for index, offset in enumerate(offsets)]

    def visit(self, position: int, kind: str, load: Load[T]) -> T:
        value: T
        if (position, load) in self._loaded:
            value, visits, expansion, height, data_size = self._loaded[position, load]
            self.data_size += data_size
            self._reach(self._depth + height)
            self._charge(visits, expansion)
            return value
        visits, expansion, deepest = self.visits, self._expansion, self.deepest
        data_size = self.data_size
        self._depth += 1
        self.deepest = 0
        self._reach(self._depth)
        self._charge(1, 0)
        value = load(Table(self, position, kind, self._vtable(position)))
        self._depth -= 1
        cost = (self.visits - visits, self._expansion - expansion, self.deepest - self._depth)
        self._loaded[position, load] = (value, *cost, self.data_size - data_size)
        self.deepest = max(deepest, self.deepest)
        return value

    def _vtable(self, table: int) -> tuple[int, ...]:
        position = table - self.number(SIGNED_WORD, table)
        if position not in self._vtables:
            size = self.number(HALF_WORD, position)
            if size < 4 or size % 2 or position + size > self.end:
                raise damaged(f"the table at byte {table:,} has no valid field list")
            count = min(size // 2 - 2, 32)  # No table that we know has more fields.
            data = self.read(position + 4, 2 * count)
            self._vtables[position] = struct.unpack(f"<{count}H", data) + (0,) * (32 - count)
        return self._vtables[position]

    def _reach(self, depth: int) -> None:
        if depth > self.deepest:
            if depth > MAX_DEPTH:
                raise damaged(f"tables are nested more than {MAX_DEPTH} deep")
            self.deepest = depth

    def _charge(self, visits: int, expansion: int) -> None:
        self.visits += visits
        self._expansion += expansion
        if self.visits > MAX_VISITS:
            raise damaged(f"the offsets lead to more than {MAX_VISITS:,} tables")
        if self._expansion > self._max_expansion:
            raise damaged(f"shared offsets expand to more than {self._max_expansion:,} bytes")

    def _hold(self, length: int) -> None:
        self._data_held += length
        if self._data_held > self._max_expansion:
            raise damaged(f"shared offsets expand to more than {self._max_expansion:,} bytes")

    def _page(self, number: int) -> bytes:
        start = number << PAGE_BITS
        self._pages[number] = self.source.read(start, min(PAGE_SIZE, self.end - start))
        return self._pages[number]

    def _outside(self, position: int) -> InvalidModelError:
        return InvalidModelError(
            f"an offset leads to byte {position:,}, outside the file's {self.end:,}. The file is "
            "truncated or damaged: download or convert it again."
        )


class Table:
    """One table, with its fields by name. Accessors give None for a field that is absent."""

    __slots__ = ("kind", "position", "reader", "vtable")

    def __init__(self, reader: Reader, position: int, kind: str, vtable: tuple[int, ...]) -> None:
        self.reader = reader
        self.position = position
        self.kind = kind
        self.vtable = vtable

    def scalar(self, field: str) -> Any:
        number, code, default = slot(self.kind, field)
        offset = self.vtable[number]
        return self.reader.number(SCALARS[code], self.position + offset) if offset else default

    def text(self, field: str, is_data: bool = False) -> str | None:
        target = self._target(field)
        return None if target is None else self.reader.string(target, is_data)

    def texts(self, field: str, is_data: bool = False) -> list[str] | None:
        target = self._target(field)
        if target is None:
            return None
        return [self.reader.string(at, is_data) for at in self.reader.targets(target)]

    def array(self, field: str, width: int, is_data: bool = False) -> bytes | None:
        target = self._target(field)
        return None if target is None else self.reader.array(target, width, is_data)

    def numbers(self, field: str, code: str, per_element: int = 1) -> tuple[int, ...] | None:
        width = SCALARS[code].size
        data = self.array(field, width * per_element)
        return None if data is None else struct.unpack(f"<{len(data) // width}{code}", data)

    def byte_range(self, field: str) -> FileRange | None:
        target = self._target(field)
        return None if target is None else self.reader.byte_range(target)

    def child(self, field: str, kind: str, load: Load[T]) -> T | None:
        target = self._target(field)
        return None if target is None else self.reader.visit(target, kind, load)

    def children(self, field: str, kind: str, load: Load[T], place: str = "") -> list[T] | None:
        """With `place`, an error says which of the children it comes from."""
        target = self._target(field)
        if target is None:
            return None
        values: list[T] = []
        for position in with_progress(self.reader.targets(target), "reading"):
            try:
                values.append(self.reader.visit(position, kind, load))
            except ConvertError as error:
                if not place:
                    raise
                name = self._name_at(position, kind)
                raise error.within(item_place(place, len(values), name)) from None
        return values

    def _name_at(self, position: int, kind: str) -> str:
        if kind not in ("Node", "Tensor", "Attribute", "ValueInfo"):
            return ""
        try:
            fresh = Reader(self.reader.source)
            return fresh.visit(position, kind, lambda table: table.text("name") or "")
        except ConvertError:
            return ""

    def _target(self, field: str) -> int | None:
        offset = self.vtable[slot(self.kind, field).number]
        return self.reader.follow(self.position + offset) if offset else None


def required(value: T | None, what: str) -> T:
    if value is None:
        raise damaged(f"missing {what}")
    return value
