"""Make the supplement of a bare file from its source."""

from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from ort_convert.formats.onnx.numbers import Varints
from ort_convert.formats.onnx.source_map import NumberRun, SourceMap
from ort_convert.formats.ort.builder import Builder, Flatbuffer, Ref
from ort_convert.formats.supplement import footer
from ort_convert.formats.supplement.checksums import with_checksums
from ort_convert.formats.supplement.planning import RecipePlanner, whole_of
from ort_convert.formats.supplement.recipes import Rebuilt, save_recipe
from ort_convert.graph.streams.payloads import (
    CHUNK_SIZE,
    SIZE_LIMIT,
    Computed,
    FileRange,
    Payload,
    Stretch,
    Summed,
    checksum,
    length_of,
)
from ort_convert.graph.streams.source import Source

Column = NDArray[np.int64]
SideFilePlan = tuple[str, int, Sequence[tuple[int, Payload]]]  # Location, size and ranges.


class SpareData:
    """The bytes that restoring needs and the bare file lacks, and the words of the recipes."""

    def __init__(self, bare: Flatbuffer) -> None:
        self.bare = bare
        self._positions: dict[Payload, int] = {}
        self._numbers: dict[Payload, int] = {}
        self.pieces: list[Payload] = [footer.HEADER]
        self.end = bare.length + len(footer.HEADER)
        self.words: list[int] = []

    def position(self, payload: Payload) -> int:
        """Where a payload lies in the file. One that the bare file lacks is added here."""
        if (ref := self.bare.data.get(whole_of(payload))) is not None:
            offset = payload.offset if isinstance(payload, Stretch) else 0
            return self.bare.position(ref) + offset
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
    source: Source, source_map: SourceMap, bare: Flatbuffer, traces_left_out: int
) -> list[Payload]:
    """The whole file, whose last piece is the supplement. Raises OverflowError from 2 GiB."""
    inner = [run for run in source_map.data if run.length]
    outer = [data for ranges in source_map.external.values() for data in ranges]
    ways = RecipePlanner(bare.data, bare.length).ways_back(
        [*(run.payload for run in inner), *outer]
    )
    side_files = [
        (file.location, file.size, [(data.offset, ways.get(data, data)) for data in ranges])
        for file, ranges in source_map.external.items()
    ]
    runs = sorted((run for run in inner if run.payload in ways), key=lambda run: run.offset)
    runs = [r for r in runs if not isinstance(r.payload, Varints) or r.payload.encodes_back()]
    runs = [run._replace(payload=ways[run.payload]) for run in runs]
    return assembled(source, source_map, SpareData(bare), runs, side_files, traces_left_out)


def assembled(
    source: Source,
    source_map: SourceMap,
    spare: SpareData,
    runs: list[NumberRun],
    side_plans: Sequence[SideFilePlan],
    traces_left_out: int,
) -> list[Payload]:
    """The whole file. Each run, and each range of a side file, has its way back as its payload."""
    builder, bare = Builder(), spare.bare
    weights, checksums = with_checksums(bare)
    side_files = [_save_side_file(builder, file, spare) for file in side_plans]
    data_cuts = [
        footer.DATA_CUT.pack(
            offset, length, spare.place(way), length_of(way), *encoding, isinstance(way, Rebuilt)
        )
        for offset, length, way, encoding in runs
    ]
    offsets, positions, lengths = _string_cuts(source_map, bare)
    starts = np.concatenate([offsets, np.array([run.offset for run in runs], np.int64)])
    lengths = np.concatenate([lengths, np.array([run.length for run in runs], np.int64)])
    skeleton = _skeleton(source, starts, starts + lengths)

    strings = np.stack([offsets, positions], axis=1).astype("<u4").tobytes()
    root = builder.table(
        "Supplement",
        tables_length=len(bare.tables),
        tables_checksum=checksum([bare.tables]),
        checksums_position=spare.position(checksums),
        checksums_length=checksums.length,
        skeleton_position=spare.end,
        skeleton_length=skeleton.length,
        strings=builder.array(strings, footer.STRING_CUT.size),
        data=builder.array(b"".join(data_cuts), footer.DATA_CUT.size),
        side_files=builder.vector(side_files),
        recipes=builder.array(np.array(spare.words, "<u4").tobytes(), 4),
        traces_left_out=traces_left_out,
    )
    index = builder.finish(root, footer.IDENTIFIER).tables
    supplement = footer.with_footer(Summed(*spare.pieces, skeleton, index), bare.length, len(index))
    return [bare.tables, *weights, supplement]


def _save_side_file(builder: Builder, file: SideFilePlan, spare: SpareData) -> Ref:
    location, size, ways = file
    rows: tuple[list[bytes], list[bytes]] = ([], [])
    for offset, way in ways:
        row = footer.SIDE_RANGE.pack(offset, spare.place(way), length_of(way))
        rows[isinstance(way, Rebuilt)].append(row)
    ranges, rebuilt = (builder.array(b"".join(kind), footer.SIDE_RANGE.size) for kind in rows)
    return builder.table(
        "SideFile", location=builder.string(location), size=size, ranges=ranges, rebuilt=rebuilt
    )


def _string_cuts(source_map: SourceMap, bare: Flatbuffer) -> tuple[Column, Column, Column]:
    """The source offsets, positions and lengths of the strings that are worth a cut."""
    refs = np.fromiter(map(bare.strings.get, source_map.strings, repeat(0)), np.int64)
    offsets = np.array(source_map.string_offsets, np.int64)[refs > 0]
    positions = len(bare.tables) - refs[refs > 0]
    lengths = np.frombuffer(bare.tables, "<u4")[positions // 4].astype(np.int64)
    worth = np.flatnonzero(lengths > footer.STRING_CUT.size)
    order = worth[np.argsort(offsets[worth], kind="stable")]
    return offsets[order], positions[order], lengths[order]


def _skeleton(source: Source, starts: Column, ends: Column) -> Computed:
    """The source without the bytes from each start to its end."""
    kept_starts, kept_ends = [0, *np.sort(ends).tolist()], [*np.sort(starts).tolist(), source.size]

    def chunks() -> Iterator[bytes]:
        pending = bytearray()
        for start, end in zip(kept_starts, kept_ends, strict=True):
            if len(pending) + end - start < CHUNK_SIZE:
                pending += source.read(start, end - start)
            else:
                yield bytes(pending)
                pending.clear()
                yield from FileRange(source, start, end - start).chunks()
        yield bytes(pending)

    return Computed(source.size - int((ends - starts).sum()), chunks)
