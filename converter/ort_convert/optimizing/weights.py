"""Read constants as arrays, and derive new ones that are computed while the file is written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product, tee
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_convert.graph.elements import FLOAT16, STRING, UINT64
from ort_convert.graph.model import Tensor
from ort_convert.onnx_format.dtypes import dtype_of
from ort_convert.rewriting.emitter import NotExpressibleError
from ort_convert.streams.payloads import (
    CHUNK_SIZE,
    Computed,
    Payload,
    chunks_of,
    read_all,
    sized_chunks,
)

Array = NDArray[Any]
Region = tuple[slice, ...]  # A run on each axis.
HELD = 1 << 12  # Bytes up to which a derived constant is computed at once, and kept.
PASS_SIZE = 1 << 25  # The bytes of a transposed matrix that one reading of it fills.
MOST_STEPS = 32  # Of derivation from the source's weights. Each reading repeats them all.


class Derived(Computed):
    __slots__ = ("steps", "turned_from")
    steps: int
    turned_from: Tensor | None  # The matrix that this is the transpose of.


def is_plain(element: int) -> bool:
    """Whether numpy has the type."""
    return 0 < element <= UINT64 and element != STRING


def array_of(tensor: Tensor) -> Array:
    return np.frombuffer(read_all(tensor.payload), dtype_of(tensor.element)).reshape(tensor.dims)


def tiling(dims: Sequence[int], most: int) -> Iterator[Region]:
    """Regions of at most so many elements that follow each other in storage."""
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


def tiles(tensor: Tensor, size: int = CHUNK_SIZE) -> Iterator[tuple[Region, Array]]:
    """The tensor in parts of its own rank and of at most `size` bytes, each with its place."""
    dtype = dtype_of(tensor.element)
    regions, measured = tee(tiling(tensor.dims, size // dtype.itemsize))
    lengths = (prod(extent(region)) * dtype.itemsize for region in measured)
    for region, chunk in zip(
        regions, sized_chunks(chunks_of(tensor.payload), lengths), strict=True
    ):
        yield region, np.frombuffer(chunk, dtype).reshape(extent(region))


def derived(
    element: int,
    dims: Sequence[int],
    sources: Iterable[Tensor],
    produce: Callable[[], Iterable[Array]],
) -> Tensor:
    """A tensor whose elements, in order, are those of the arrays that `produce` gives."""
    tensor, dtype = Tensor("", element, tuple(dims)), dtype_of(element)

    def chunks() -> Iterator[bytes]:
        with np.errstate(all="ignore"):
            for array in produce():
                flat = np.ascontiguousarray(array, dtype).reshape(-1)
                step = CHUNK_SIZE // dtype.itemsize
                yield from (flat[at : at + step].tobytes() for at in range(0, len(flat), step))

    if tensor.expected_length <= HELD:
        return tensor._replace(payload=b"".join(chunks()))
    payload = Derived(tensor.expected_length, chunks)
    payload.turned_from = None
    payload.steps = 1 + sum(_steps(source.payload) for source in sources)
    if payload.steps > MOST_STEPS:
        raise NotExpressibleError("the weights would take too long to derive")
    return tensor._replace(payload=payload)


def _steps(payload: Payload) -> int:
    return payload.steps if isinstance(payload, Derived) else 0


def mapped(tensor: Tensor, element: int, change: Callable[[Array], Array]) -> Tensor:
    """Each element changed on its own."""
    return derived(element, tensor.dims, [tensor], lambda: (change(t) for _, t in tiles(tensor)))


def transposed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    dims = [tensor.dims[axis] for axis in order]
    is_swap = list(order) == [1, 0]
    origin = tensor.payload.turned_from if isinstance(tensor.payload, Derived) else None
    if is_swap and origin and origin.dims == tuple(dims):
        return origin
    dtype = dtype_of(tensor.element)
    kept = next((axis for axis, source in enumerate(order) if axis != source), len(order))

    def passes() -> Iterator[Array]:
        if prod(dims[kept:]) * dtype.itemsize <= CHUNK_SIZE:  # Nothing moves out of its tile.
            yield from (tile.transpose(order) for _, tile in tiles(tensor))
            return
        for wanted in tiling(dims, PASS_SIZE // dtype.itemsize):
            part = np.empty(extent(wanted), dtype)
            for region, tile in tiles(tensor):
                _copy_overlap(tile.transpose(order), [region[axis] for axis in order], part, wanted)
            yield part

    result = derived(tensor.element, dims, [tensor], passes)
    if is_swap and isinstance(result.payload, Derived):
        result.payload.turned_from = tensor
    return result


def _copy_overlap(source: Array, lies: Sequence[slice], part: Array, wanted: Region) -> None:
    spans = [
        (max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(lies, wanted, strict=True)
    ]

    def within(region: Sequence[slice]) -> Region:
        pairs = zip(spans, region, strict=True)
        return tuple(slice(start - run.start, stop - run.start) for (start, stop), run in pairs)

    if all(start < stop for start, stop in spans):
        part[within(wanted)] = source[within(lies)]


def checked(exact: Array, element: int) -> Array:
    """Rounded to the element type, unless that overflows or makes a subnormal number."""
    dtype = dtype_of(element)
    rounded, sizes = np.asarray(exact).astype(dtype), np.abs(exact)
    if not np.isfinite(rounded).all() or ((sizes < np.finfo(dtype).tiny) & (sizes > 0)).any():
        raise NotExpressibleError("a folded constant would leave the range of its type")
    check_float16(exact, element)
    return rounded


def check_float16(exact: Array, element: int) -> None:
    """Between float16 nodes a kernel may carry float32, so nothing is rounded to float16 anew."""
    if element == FLOAT16 and (np.asarray(exact).astype(np.float16) != exact).any():
        raise NotExpressibleError("a folded constant would be rounded to float16")


def scaled(tensor: Tensor, factors: Array) -> Tensor:
    """Times factors that broadcast to it, unless that takes a weight out of its type's range."""
    if (factors == 1).all():
        return tensor
    factors = np.broadcast_to(np.asarray(factors, np.float64), tensor.dims)
    limits = np.finfo(dtype_of(tensor.element))

    def products() -> Iterator[tuple[Array, Array]]:
        for region, tile in tiles(tensor, CHUNK_SIZE // 4):
            yield tile, tile.astype(np.float64) * factors[region]

    largest, underflows, had_subnormals = 0.0, False, False
    for tile, exact in products():
        sizes = np.abs(exact)
        top = float(sizes.max(initial=0))
        if not top <= limits.max:
            raise NotExpressibleError("a folded weight would overflow")
        check_float16(exact, tensor.element)
        largest = max(largest, top)
        if sizes.min(initial=np.inf) < limits.tiny:
            underflows |= bool(((sizes < limits.tiny) & (sizes > 0)).any())
        had_subnormals = had_subnormals or bool(((np.abs(tile) < limits.tiny) & (tile != 0)).any())
    # Where the source has subnormal weights too, new ones must be below the rounding of the rest.
    if underflows and not (had_subnormals and largest * float(limits.eps) ** 0.5 > limits.tiny):
        raise NotExpressibleError("a folded weight would be subnormal")
    return derived(tensor.element, tensor.dims, [tensor], lambda: (p for _, p in products()))
