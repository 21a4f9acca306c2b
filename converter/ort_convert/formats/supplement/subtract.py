"""Make the supplement of a plain file from its source."""

from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from ort_convert.formats.onnx.numbers import Varints
from ort_convert.formats.onnx.source_map import DataSite, SourceMap
from ort_convert.formats.ort.builder import Builder, Flatbuffer, Ref
from ort_convert.formats.supplement.checksums import with_checksums
from ort_convert.formats.supplement.footer import (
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
from ort_convert.formats.supplement.planning import Planner, whole_of
from ort_convert.formats.supplement.recipes import Rebuilt, save_recipe
from ort_convert.graph.streams.payloads import (
    CHUNK_SIZE,
    SIZE_LIMIT,
    FileRange,
    Payload,
    Stream,
    Stretch,
    all_chunks,
    checksum,
    length_of,
)
from ort_convert.graph.streams.source import Source

Column = NDArray[np.int64]
SideWays = tuple[str, int, Sequence[tuple[int, Payload]]]  # Location, size, and ways by offset.


class Body:
    """What lies between the header and the skeleton, and the recipes that point there."""

    def __init__(self, plain: Flatbuffer) -> None:
        self.plain = plain
        self._positions: dict[Payload, int] = {}
        self._numbers: dict[Payload, int] = {}
        self.pieces: list[Payload] = [HEADER]
        self.end = plain.length + len(HEADER)
        self.words: list[int] = []

    def position(self, payload: Payload) -> int:
        """Of a payload in the file. One that the plain file lacks is added."""
        if (ref := self.plain.data.get(whole_of(payload))) is not None:
            offset = payload.offset if isinstance(payload, Stretch) else 0
            return len(self.plain.tables) - ref + 4 + offset
        if payload not in self._positions:
            self._positions[payload] = self.end
            self.pieces.append(payload)
            self.end += length_of(payload)
            if self.end >= SIZE_LIMIT:  # Its positions would not fit the index.
                raise OverflowError(self.end)
        return self._positions[payload]

    def place(self, way: Payload) -> int:
        """The number of a recipe, or the position of anything else."""
        if not isinstance(way, Rebuilt):
            return self.position(way)
        if way not in self._numbers:
            self._numbers[way] = len(self._numbers)
            self.words += save_recipe(way, self.position)
        return self._numbers[way]


def with_supplement(
    source: Source, source_map: SourceMap, plain: Flatbuffer, traces_left_out: int
) -> list[Payload]:
    """The whole file, whose last piece is the supplement. Raises OverflowError from 2 GiB."""
    inner = [site for site in source_map.data if site.length]
    outer = [data for ranges in source_map.external.values() for data in ranges]
    ways = Planner(plain.data, plain.length).ways([*(site.payload for site in inner), *outer])
    side_files = [
        (file.location, file.size, [(data.offset, ways.get(data, data)) for data in ranges])
        for file, ranges in source_map.external.items()
    ]
    sites = sorted((site for site in inner if site.payload in ways), key=lambda site: site.offset)
    sites = [s for s in sites if not isinstance(s.payload, Varints) or s.payload.spells_back()]
    sites = [site._replace(payload=ways[site.payload]) for site in sites]
    return assembled(source, source_map, Body(plain), sites, side_files, traces_left_out)


def assembled(
    source: Source,
    source_map: SourceMap,
    body: Body,
    sites: list[DataSite],
    side_ways: Sequence[SideWays],
    traces_left_out: int,
) -> list[Payload]:
    """The same, once each site and each range of a side file has its way back as its payload."""
    builder, plain = Builder(), body.plain
    weights, checksums = with_checksums(plain)
    side_files = [_save_side_file(builder, file, body) for file in side_ways]
    data_cuts = [
        DATA_CUT.pack(
            offset, length, body.place(way), length_of(way), *spelling, isinstance(way, Rebuilt)
        )
        for offset, length, way, spelling in sites
    ]
    offsets, positions, lengths = _string_cuts(source_map, plain)
    starts = np.concatenate([offsets, np.array([site.offset for site in sites], np.int64)])
    lengths = np.concatenate([lengths, np.array([site.length for site in sites], np.int64)])
    skeleton = Skeleton(source, starts, starts + lengths)

    strings = np.stack([offsets, positions], axis=1).astype("<u4").tobytes()
    root = builder.table(
        "Supplement",
        tables_length=len(plain.tables),
        tables_checksum=checksum([plain.tables]),
        checksums_position=body.position(checksums),
        checksums_length=checksums.length,
        skeleton_position=body.end,
        skeleton_length=skeleton.length,
        strings=builder.array(strings, STRING_CUT.size),
        data=builder.array(b"".join(data_cuts), DATA_CUT.size),
        side_files=builder.vector(side_files),
        recipes=builder.array(np.array(body.words, "<u4").tobytes(), 4),
        traces_left_out=traces_left_out,
    )
    index = builder.finish(root, IDENTIFIER).tables
    return [plain.tables, *weights, Sealed([*body.pieces, skeleton, index], plain.length)]


def _save_side_file(builder: Builder, file: SideWays, body: Body) -> Ref:
    location, size, ways = file
    rows: tuple[list[bytes], list[bytes]] = ([], [])
    for offset, way in ways:
        row = SIDE_RANGE.pack(offset, body.place(way), length_of(way))
        rows[isinstance(way, Rebuilt)].append(row)
    ranges, rebuilt = (builder.array(b"".join(kind), SIDE_RANGE.size) for kind in rows)
    return builder.table(
        "SideFile", location=builder.string(location), size=size, ranges=ranges, rebuilt=rebuilt
    )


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
