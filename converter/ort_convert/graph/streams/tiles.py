"""Read a payload as an array, a part at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, product, tee
from math import prod
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ort_convert.graph.streams.payloads import (
    CHUNK_SIZE,
    FileRange,
    Payload,
    chunks_of,
    length_of,
    sized_views,
)
from ort_convert.graph.streams.progress import ONE_WEIGHT, with_progress

Array = NDArray[Any]
Region = tuple[slice, ...]  # A part of an array: one slice for each axis.
PART_SIZE = 1 << 25  # The bytes of a transposed matrix that are in memory at once.
MOST_READINGS = 4  # A matrix of more parts goes through a file, which keeps the time linear.
BAND_SIZE = 1 << 23  # Bytes read at once for that file. Larger bands make fewer blocks in it.


def tiling(dims: Sequence[int], most: int) -> Iterator[Region]:
    """Cut an array into regions of at most `most` elements, in the order of its storage."""
    if not dims or not all(dims):
        yield from [()] * (not dims)
        return
    axis = next(axis for axis in range(len(dims)) if prod(dims[axis + 1 :]) <= most)
    step, whole = most // prod(dims[axis + 1 :]), [slice(0, size) for size in dims[axis + 1 :]]
    for head in product(*map(range, dims[:axis])):
        for start in range(0, dims[axis], step):
            run = slice(start, min(start + step, dims[axis]))
            yield (*(slice(at, at + 1) for at in head), run, *whole)


def extent(region: Region) -> tuple[int, ...]:
    return tuple(run.stop - run.start for run in region)


def tiles_of(
    payload: Payload, dtype: np.dtype[Any], dims: Sequence[int], size: int = CHUNK_SIZE
) -> Iterator[tuple[Region, Array]]:
    """The array in tiles of at most `size` bytes, each with its region and with every axis."""
    regions, measured = tee(tiling(dims, size // dtype.itemsize))
    lengths = (prod(extent(region)) * dtype.itemsize for region in measured)
    is_whole = length_of(payload) == prod(dims) * dtype.itemsize
    parts = sized_views(chunks_of(payload), lengths)
    if isinstance(payload, FileRange) and is_whole:  # Reading tile by tile saves a copy.
        parts = payload.parts(list(lengths))
    for region, chunk in zip(regions, parts, strict=True):
        yield region, np.frombuffer(chunk, dtype).reshape(extent(region))


def as_chunks(arrays: Iterable[Array], dtype: np.dtype[Any]) -> Iterator[bytes]:
    for array in arrays:
        flat = np.ascontiguousarray(array, dtype).reshape(-1)
        step = CHUNK_SIZE // dtype.itemsize
        yield from (flat[at : at + step].tobytes() for at in range(0, len(flat), step))


def transposed_parts(width: int, dims: Sequence[int], order: Sequence[int]) -> list[Region]:
    """The parts in which a transposed array is filled. Empty if each tile transposes alone."""
    kept = next((axis for axis, source in enumerate(order) if axis != source), len(order))
    if prod(dims[kept:]) * width <= CHUNK_SIZE:  # Nothing moves out of its tile.
        return []
    return list(tiling([dims[axis] for axis in order], PART_SIZE // width))


def permuted(
    payload: Payload, dtype: np.dtype[Any], dims: Sequence[int], order: Sequence[int]
) -> Iterator[Array]:
    """The elements of the transposed array, in order."""
    parts = transposed_parts(dtype.itemsize, dims, order)
    if not parts:
        yield from (tile.transpose(order) for _, tile in tiles_of(payload, dtype, dims))
    elif len(parts) > MOST_READINGS:
        import tempfile

        try:
            with tempfile.TemporaryFile() as file:
                yield from _permuted_through(file, payload, dtype, dims, order, parts)
        except OSError as error:
            error.filename = error.filename or tempfile.gettempdir()
            raise
    else:
        for wanted in parts:
            part = np.empty(extent(wanted), dtype)
            for region, tile in tiles_of(payload, dtype, dims):
                for in_tile, in_part in _overlap(region, order, wanted):
                    part[in_part] = tile.transpose(order)[in_tile]
            yield part


def _permuted_through(
    file: IO[bytes],
    payload: Payload,
    dtype: np.dtype[Any],
    dims: Sequence[int],
    order: Sequence[int],
    parts: list[Region],
) -> Iterator[Array]:
    """Read the array once, and sort its blocks by part in the file. Then join each part."""
    ends = list(accumulate((prod(extent(part)) * dtype.itemsize for part in parts), initial=0))
    bands = list(tiling(dims, BAND_SIZE // dtype.itemsize))
    for region, band in tiles_of(payload, dtype, dims, BAND_SIZE):
        for index, wanted in enumerate(parts):
            for in_band, _ in _overlap(region, order, wanted):
                file.seek(ends[index])
                ends[index] += file.write(band.transpose(order)[in_band].copy().data)
    file.seek(0)
    for wanted in with_progress(parts, ONE_WEIGHT):
        part = np.empty(extent(wanted), dtype)
        for region in bands:
            for _, in_part in _overlap(region, order, wanted):
                block = np.frombuffer(file.read(part[in_part].nbytes), dtype)
                part[in_part] = block.reshape(extent(in_part))
        yield part


def _overlap(tile: Region, order: Sequence[int], wanted: Region) -> Iterator[tuple[Region, Region]]:
    """What the transposed tile shares with a part, if anything, as a region of each."""
    lies = [tile[axis] for axis in order]
    spans = [
        (max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(lies, wanted, strict=True)
    ]

    def within(region: Sequence[slice]) -> Region:
        pairs = zip(spans, region, strict=True)
        return tuple(slice(start - run.start, stop - run.start) for (start, stop), run in pairs)

    if all(start < stop for start, stop in spans):
        yield within(lies), within(wanted)
