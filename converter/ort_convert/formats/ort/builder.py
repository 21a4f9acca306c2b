"""A flatbuffer builder that writes many tables of a kind at once, and never touches weights.

Like flatc's builder it works from the end of the buffer to its start, so a `Ref` is an object's
distance from the end. Weights are planned behind that end and get negative references.
"""

import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from io import BytesIO
from itertools import islice, repeat
from operator import sub
from typing import Any, NamedTuple, TypeVar

from ort_convert.formats.ort.slots import OFFSET, slot
from ort_convert.graph.model import TEXT_ERRORS
from ort_convert.graph.streams.payloads import Payload, Stream, length_of

Ref = int
K = TypeVar("K", bound=Hashable)
LARGE_PAYLOAD = 128  # From this size on, the runtime can use a payload in place.
LARGE_ALIGNMENT, SMALL_ALIGNMENT = 64, 8
ROWS_PER_CHUNK = 512  # So many tables are joined while they are still in the cache.
TERMINATORS = (b"\0\0\0\0", b"\0\0\0", b"\0\0", b"\0")  # By a string's length modulo 4.

pack_word = struct.Struct("<I").pack
pack_two_words = struct.Struct("<II").pack
pack_three_words = struct.Struct("<III").pack


def alignment_for(length: int) -> int:
    return LARGE_ALIGNMENT if length >= LARGE_PAYLOAD else SMALL_ALIGNMENT


class TableLayout(NamedTuple):
    """How tables of one kind are packed when they have the same fields."""

    vtable: bytes
    packer: struct.Struct
    alignment: int
    fields: list[tuple[str, int | None]]  # In packing order. Only an offset field has a position.


@cache
def _layout(table: str, names: tuple[str, ...]) -> TableLayout:
    slots = {name: slot(table, name) for name in names}
    codes = {name: "I" if found.code == OFFSET else found.code for name, found in slots.items()}
    positions = [0] * (max((found.number for found in slots.values()), default=-1) + 1)
    pattern, alignment = "<i", 4
    fields: list[tuple[str, int | None]] = []
    for name in sorted(names, key=lambda name: (4, 8, 1).index(struct.calcsize(codes[name]))):
        width = struct.calcsize(codes[name])
        alignment = max(alignment, width)
        pattern += "x" * (-struct.calcsize(pattern) % width)
        positions[slots[name].number] = position = struct.calcsize(pattern)
        pattern += codes[name]
        fields.append((name, position if slots[name].code == OFFSET else None))
    packer = struct.Struct(pattern + "x" * (-struct.calcsize(pattern) % alignment))
    count = 2 + len(positions)
    vtable = struct.pack(f"<{count}H", 2 * count, packer.size, *positions)
    return TableLayout(vtable + bytes(-len(vtable) % 4), packer, alignment, fields)


class Flatbuffer(NamedTuple):
    """A finished buffer."""

    tables: bytes
    weights: list[Payload]  # What follows the tables: payloads, their lengths and padding.
    length: int
    strings: dict[str, Ref]
    data: dict[Payload, Ref]
    tensors: dict[Payload, Ref]  # The part of `data` that is the numbers of tensors.

    @property
    def pieces(self) -> list[Payload]:
        return [self.tables, *self.weights]

    def position(self, array: Ref) -> int:
        """Where the first element of an array lies in the file."""
        return len(self.tables) - array + 4


class Builder:
    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._size = 0  # Always a multiple of 4.
        self._weights: list[Payload] = []
        self._weights_size = 0
        self._strings: dict[str, Ref] = {}
        self._data: dict[Payload, Ref] = {}
        self._tensors: dict[Payload, Ref] = {}
        self._vtables: dict[bytes, Ref] = {}
        self._arrays: dict[tuple[Payload, int, int], Ref] = {}
        self._shared: dict[object, dict[Any, Ref]] = {}
        self._empty = self._append(bytes(4))
        self.string("")

    def shared(self, save: Callable[["Builder", K], Ref], items: Sequence[K]) -> list[Ref]:
        """Save each distinct item once, however often and wherever it occurs."""
        saved = self._shared.setdefault(save, {})
        return [saved.get(item) or saved.setdefault(item, save(self, item)) for item in items]

    def string(self, text: str) -> Ref:
        return self._strings.get(text) or self.strings((text,))[0]

    def optional_string(self, text: str) -> Ref | None:
        return self.string(text) if text else None

    def strings(self, texts: Iterable[str]) -> list[Ref]:
        known, append, size = self._strings, self._chunks.append, self._size
        refs = []
        for text in texts:
            ref = known.get(text)
            if ref is None:
                data = text.encode("utf-8", TEXT_ERRORS)
                length = len(data)
                append(pack_word(length) + data + TERMINATORS[length & 3])
                ref = known[text] = size = size + 8 + (length & ~3)
            refs.append(ref)
        self._size = size
        return refs

    def optional_strings(self, texts: Sequence[str]) -> list[Ref] | None:
        return self.strings(texts) if any(texts) else None

    def vector(self, refs: Sequence[Ref]) -> Ref:
        count = len(refs)
        if not count:
            return self._empty
        offsets = map(sub, range(self._size + 4 * count, self._size, -4), refs)
        return self._append(struct.pack(f"<{count + 1}I", count, *offsets))

    def string_vectors(self, lists: Iterable[Sequence[str]]) -> list[Ref]:
        """One vector per list. Most have one or two strings that are saved already."""
        known, append = self._strings, self._chunks.append
        refs = []
        for texts in lists:
            if not texts:
                refs.append(self._empty)
            elif len(texts) == 1 and (ref := known.get(texts[0])):
                self._size = size = self._size + 8
                append(pack_two_words(1, size - 4 - ref))
                refs.append(size)
            elif len(texts) == 2 and (ref := known.get(texts[0])) and (last := known.get(texts[1])):
                self._size = size = self._size + 12
                append(pack_three_words(2, size - 4 - ref, size - 8 - last))
                refs.append(size)
            else:
                refs.append(self.vector(self.strings(texts)))
        return refs

    def struct_vectors(self, lists: Iterable[Sequence[int]], words: int) -> list[Ref]:
        """One vector per flat list of 32-bit numbers, `words` of them to a struct."""
        flat: list[int] = []
        starts = []
        for numbers in lists:
            starts.append(4 * len(flat))
            flat.append(len(numbers) // words)
            flat += numbers
        block = self._append(struct.pack(f"<{len(flat)}i", *flat))
        return list(map(sub, repeat(block), starts))

    def array(self, data: Payload, width: int, alignment: int = SMALL_ALIGNMENT) -> Ref:
        """A vector of elements that are encoded already. A stream goes behind the tables."""
        key = (data, width, alignment)
        if key not in self._arrays:
            count = pack_word(length_of(data) // width)
            if isinstance(data, Stream):
                padding = -(self._weights_size + 4) % alignment
                ref = -(self._weights_size + padding)
                self._weights += [bytes(padding) + count, data]
                self._weights_size += padding + 4 + data.length
            else:
                ref = self._append(count + data + bytes(-(self._size + len(data)) % alignment))
            self._arrays[key] = self._data[data] = ref
        return self._arrays[key]

    def payload(self, payload: Payload) -> Ref:
        ref = self._tensors[payload] = self.array(payload, 1, alignment_for(length_of(payload)))
        return ref

    def table(self, table: str, /, **fields: float | None) -> Ref:
        """Save one table. A field that is None stays absent. Zeros are written, to keep -0.0."""
        layout = _layout(table, tuple([name for name in fields if fields[name] is not None]))
        vtable = self._start_tables(layout)
        ref = self._size + layout.packer.size
        given: dict[str, Any] = fields
        values = [given[n] if at is None else ref - at - given[n] for n, at in layout.fields]
        return self._append(layout.packer.pack(vtable - ref, *values))

    def tables(self, table: str, count: int, /, **columns: Iterable[int] | None) -> Sequence[Ref]:
        """Save `count` tables that have the same fields, from one column per field."""
        given = {name: column for name, column in columns.items() if column is not None}
        if not count:
            return ()
        layout = _layout(table, tuple(given))
        vtable = self._start_tables(layout)
        width = layout.packer.size
        first, end = self._size + width, self._size + width * (count + 1)
        values = [
            given[name] if at is None else map(sub, range(first - at, end - at, width), given[name])
            for name, at in layout.fields
        ]
        to_vtable = range(vtable - first, vtable - end, -width)
        rows = map(layout.packer.pack, to_vtable, *values)
        for _ in range(0, count, ROWS_PER_CHUNK):
            self._append(b"".join([*islice(rows, ROWS_PER_CHUNK)][::-1]))
        return range(first, end, width)

    def finish(self, root: Ref, identifier: bytes) -> Flatbuffer:
        # References count from the end, so the length must keep the largest alignment.
        self._append(bytes(-(self._size + 8) % LARGE_ALIGNMENT))
        self._append(pack_word(self._size + 8 - root) + identifier)
        joined = BytesIO()  # bytes.join would take 80 bytes of scratch for each small chunk.
        joined.writelines(reversed(self._chunks))
        tables = joined.getvalue()
        length = len(tables) + self._weights_size
        return Flatbuffer(tables, self._weights, length, self._strings, self._data, self._tensors)

    def _start_tables(self, layout: TableLayout) -> Ref:
        vtable = self._vtables.get(layout.vtable)
        if vtable is None:
            vtable = self._vtables[layout.vtable] = self._append(layout.vtable)
        if self._size % layout.alignment:
            self._append(bytes(4))
        return vtable

    def _append(self, data: bytes) -> Ref:
        self._chunks.append(data)
        self._size += len(data)
        return self._size
