"""Make the supplement of a plain file from its source."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from ort_convert.onnx_format.numbers import Varints
from ort_convert.onnx_format.source_map import DataSite, SourceMap
from ort_convert.ort_format.builder import Builder, Flatbuffer, Ref
from ort_convert.streams.payloads import (
    CHUNK_SIZE,
    FileRange,
    Payload,
    Stream,
    all_chunks,
    checksum,
    length_of,
)
from ort_convert.streams.source import Source
from ort_convert.supplement.footer import (
    CHECKED_FIELDS,
    DATA_CUT,
    FOOTER,
    HEADER,
    IDENTIFIER,
    MAGIC,
    SIDE_RANGE,
    STRING_CUT,
    VERSION,
)

Column = NDArray[np.int64]


def make_supplement(source: Source, source_map: SourceMap, plain: Flatbuffer) -> Stream:
    builder = Builder()
    body: list[Payload] = [HEADER]
    position = plain.length + len(HEADER)

    side_files = []
    for file, ranges in source_map.external.items():
        rows = []
        for data in ranges:
            if data in plain.data:
                rows.append(SIDE_RANGE.pack(data.offset, _position(plain, data), data.length))
            else:  # The runtime does not need it, but the source does.
                rows.append(SIDE_RANGE.pack(data.offset, position, data.length))
                body.append(data)
                position += data.length
        side_files.append(_save_side_file(builder, file.location, file.size, rows))

    offsets, positions, lengths = _string_cuts(source_map, plain)
    sites = sorted(
        (site for site in source_map.data if _is_held(site, plain)), key=lambda s: s.offset
    )
    starts = np.concatenate([offsets, np.array([site.offset for site in sites], np.int64)])
    lengths = np.concatenate([lengths, np.array([site.length for site in sites], np.int64)])
    skeleton = Skeleton(source, starts, starts + lengths)

    strings = np.stack([offsets, positions], axis=1).astype("<u4").tobytes()
    data_cuts = [
        DATA_CUT.pack(offset, length, _position(plain, payload), length_of(payload), *spelling)
        for offset, length, payload, spelling in sites
    ]
    root = builder.table(
        "Supplement",
        tables_length=len(plain.tables),
        tables_checksum=checksum([plain.tables]),
        skeleton_position=position,
        skeleton_length=skeleton.length,
        strings=builder.array(strings, STRING_CUT.size),
        data=builder.array(b"".join(data_cuts), DATA_CUT.size),
        side_files=builder.vector(side_files),
    )
    return Sealed([*body, skeleton, builder.finish(root, IDENTIFIER).tables], plain.length)


def _save_side_file(builder: Builder, location: str, size: int, rows: list[bytes]) -> Ref:
    ranges = builder.array(b"".join(rows), SIDE_RANGE.size)
    return builder.table("SideFile", location=builder.string(location), size=size, ranges=ranges)


def _position(plain: Flatbuffer, payload: Payload) -> int:
    return len(plain.tables) - plain.data[payload] + 4


def _is_held(site: DataSite, plain: Flatbuffer) -> bool:
    if not site.length or site.payload not in plain.data:
        return False
    return not isinstance(site.payload, Varints) or site.payload.spells_back()


def _string_cuts(source_map: SourceMap, plain: Flatbuffer) -> tuple[Column, Column, Column]:
    """The source offsets, positions and lengths of the strings that are worth a cut."""
    refs = np.fromiter(map(plain.strings.get, source_map.strings, repeat(0)), np.int64)
    offsets = np.array(source_map.string_offsets, np.int64)[refs > 0]
    positions = len(plain.tables) - refs[refs > 0]
    lengths = np.frombuffer(plain.tables, "<u4")[positions // 4].astype(np.int64)
    worth = np.flatnonzero(lengths > STRING_CUT.size)
    order = worth[np.argsort(offsets[worth], kind="stable")]
    return offsets[order], positions[order], lengths[order]


class Skeleton(Stream):
    """The source without the bytes from each start to its end."""

    def __init__(self, source: Source, starts: Column, ends: Column) -> None:
        self._source = source
        self._kept_starts: list[int] = [0, *np.sort(ends).tolist()]
        self._kept_ends: list[int] = [*np.sort(starts).tolist(), source.size]
        self.length = source.size - int((ends - starts).sum())

    def chunks(self) -> Iterator[bytes]:
        read, pending = self._source.read, bytearray()
        for start, end in zip(self._kept_starts, self._kept_ends, strict=True):
            if len(pending) + end - start < CHUNK_SIZE:
                pending += read(start, end - start)
            else:
                yield bytes(pending)
                pending.clear()
                yield from FileRange(self._source, start, end - start).chunks()
        yield bytes(pending)


class Sealed(Stream):
    """The pieces of a supplement, which end with its index, and then the footer over them."""

    def __init__(self, pieces: list[Payload], plain_length: int) -> None:
        self._pieces = pieces
        self._plain_length = plain_length
        self.length = sum(map(length_of, pieces)) + FOOTER.size

    def chunks(self) -> Iterator[bytes]:
        running = 0
        for chunk in all_chunks(self._pieces):
            running = checksum([chunk], running)
            yield chunk
        checked = (self._plain_length, self.length, length_of(self._pieces[-1]), VERSION)
        yield FOOTER.pack(*checked, checksum([CHECKED_FIELDS.pack(*checked)], running), MAGIC)
