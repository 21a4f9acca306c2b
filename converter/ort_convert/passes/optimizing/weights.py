"""Read constants as arrays, and derive new ones that are computed while the file is written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np

from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import FLOAT, FLOAT16, STRING, UINT64
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams.origins import (
    MOST_FACTORS,
    Action,
    Derived,
    Held,
    Origin,
    Step,
    origins_of,
)
from ort_convert.graph.streams.payloads import CHUNK_SIZE, read_all
from ort_convert.graph.streams.tiles import Array, Region, as_chunks, permuted, tiles_of
from ort_convert.passes.rewriting.reasons import Cause, NotExpressibleError

HELD = 1 << 12  # A derived constant of up to so many bytes is computed at once, and kept.
MODEST = 2.0**100  # A factor up to this is itself a normal float32.
MOST_STEPS = 32  # A weight is derived in at most so many steps, since each reading repeats them.


def is_plain(element: int) -> bool:
    """Whether numpy has the type."""
    return 0 < element <= UINT64 and element != STRING


def array_of(tensor: Tensor) -> Array:
    return np.frombuffer(read_all(tensor.payload), dtype_of(tensor.element)).reshape(tensor.dims)


def tiles(tensor: Tensor, size: int = CHUNK_SIZE) -> Iterator[tuple[Region, Array]]:
    return tiles_of(tensor.payload, dtype_of(tensor.element), tensor.dims, size)


def elements_of(*tensors: Tensor) -> Iterator[Array]:
    return (tile for tensor in tensors for _, tile in tiles(tensor))


def derived(
    element: int,
    dims: Sequence[int],
    sources: Iterable[Tensor],
    produce: Callable[[], Iterable[Array]],
    *origins: Origin,
) -> Tensor:
    """A tensor whose elements, in order, are those of the arrays that `produce` gives.

    With origins, the supplement need not keep a copy of the sources.
    """
    tensor = Tensor("", element, tuple(dims))

    def chunks() -> Iterator[bytes]:
        with np.errstate(all="ignore"):
            yield from as_chunks(produce(), dtype_of(element))

    payload: Held | Derived
    if tensor.expected_length <= HELD:
        payload = Held(b"".join(chunks()))
        if largest := max(sources, key=lambda source: source.element_count, default=None):
            own = largest.payload
            payload.sources = own.sources if isinstance(own, Held) else [own]
    else:
        payload = Derived(tensor.expected_length, chunks)
        payload.sources = [source.payload for source in sources]
        payload.depth = 1 + sum(x.depth for x in payload.sources if isinstance(x, Derived))
        if payload.depth > MOST_STEPS:
            raise NotExpressibleError("the weights would take too long to derive")
    payload.origins = origins
    return tensor._replace(payload=payload)


def cast(tensor: Tensor, element: int) -> Tensor:
    before, after = dtype_of(tensor.element), dtype_of(element)
    is_exact = (tensor.element, element) == (FLOAT16, FLOAT) and not _has_half_nan(tensor)
    way = (Step(Action.CAST, (element, tensor.element)),)
    back = Origin(tensor.payload, way, 0 if is_exact else before.itemsize)
    is_alike = before.kind == after.kind == "f" or {before.kind, after.kind} <= {"i", "u"}
    origins = [back] * is_alike
    return derived(element, tensor.dims, [tensor], partial(elements_of, tensor), *origins)


def _has_half_nan(tensor: Tensor) -> bool:
    """Whether float16 weights hold a NaN. Testing bits is many times faster than casting back."""
    return any((tile.view("<u2") & 0x7FFF).max() > 0x7C00 for _, tile in tiles(tensor))


def with_other_sign(tensor: Tensor, element: int) -> Tensor:
    """Signed bytes as unsigned ones that are 128 more, or the reverse."""

    def parts() -> Iterator[Array]:
        return (tile.view(np.uint8) ^ np.uint8(128) for _, tile in tiles(tensor))

    back = Origin(tensor.payload, (Step(Action.OFFSET, (128,)),))
    return derived(element, tensor.dims, [tensor], parts, back)


def transposed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    dims, dtype = tuple(tensor.dims[axis] for axis in order), dtype_of(tensor.element)

    def permutation(dims: Sequence[int], order: Iterable[int]) -> tuple[Step, ...]:
        return (Step(Action.PERMUTE, (dtype.itemsize, *dims, *order)),)

    for origin in origins_of(tensor.payload):
        if origin.steps == permutation(tensor.dims, order):
            return Tensor("", tensor.element, dims, origin.parent)
    back = Origin(tensor.payload, permutation(dims, np.argsort(order).tolist()))
    parts = partial(permuted, tensor.payload, dtype, tensor.dims, order)
    return derived(tensor.element, dims, [tensor], parts, back)


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors joined along their first axis."""
    if len(tensors) == 1:
        return tensors[0]
    first, parts = tensors[0], partial(elements_of, *tensors)
    dims = (sum(tensor.dims[0] for tensor in tensors), *first.dims[1:])
    return derived(first.element, dims, tensors, parts, *unjoining(tensors, 1))


def unjoining(parts: Sequence[Tensor], rows: int) -> list[Origin]:
    """The ways back to tensors that lie side by side in each of so many rows."""
    lengths = [part.expected_length // rows for part in parts]
    row, starts = sum(lengths), accumulate(lengths, initial=0)
    return [
        Origin(part.payload, (Step(Action.SLICE, (row, start, length)),))
        for part, start, length in zip(parts, starts, lengths, strict=False)
        if length
    ]


def unscaling(tensor: Tensor, factors: Array) -> tuple[Origin, ...]:
    """The way back to a tensor from its product with factors that broadcast to it."""
    dims = tensor.dims
    sizes = (1,) * (len(dims) - factors.ndim) + factors.shape
    varying = [axis for axis, size in enumerate(sizes) if size != 1]
    first, last = (varying[0], varying[-1] + 1) if varying else (0, 0)
    if prod(dims[first:last]) > min(MOST_FACTORS, tensor.element_count // 2):
        return ()
    row = np.broadcast_to(factors.reshape(sizes[first:last]), dims[first:last])
    step = Step(Action.SCALE, (tensor.element, prod(dims[last:])), row.astype("<f8").tobytes())
    return (Origin(tensor.payload, (step,), dtype_of(tensor.element).itemsize),)


def checked(exact: Array | float, element: int) -> Array:
    """Round to the element type. Raises if that overflows or makes a subnormal number."""
    dtype = dtype_of(element)
    rounded, sizes = np.asarray(exact).astype(dtype), np.abs(np.asarray(exact))
    if not np.isfinite(rounded).all() or ((sizes < np.finfo(dtype).tiny) & (sizes > 0)).any():
        raise NotExpressibleError("a folded constant would leave the range of its type")
    check_float16(exact, element)
    return rounded


def check_float16(exact: Array | float, element: int) -> None:
    """Raise if float16 would round a number: between float16 nodes a kernel may keep float32."""
    if element == FLOAT16 and (np.asarray(exact).astype(np.float16) != exact).any():
        raise NotExpressibleError("a folded constant would be rounded to float16", Cause.ROUNDING)


def scaled(tensor: Tensor, factors: Array) -> Tensor:
    """The tensor times factors that broadcast to it. Raises if a weight leaves its type's range."""
    if (factors == 1).all():
        return tensor
    back, sizes = unscaling(tensor, factors), np.abs(np.asarray(factors, np.float64))
    is_safe = tensor.element == FLOAT and _stays_normal(tensor, sizes.min(), sizes.max())
    # By powers of two, the product is exact, also in float32, and so is the way back.
    is_exact = is_safe and bool((np.frexp(sizes)[0] == 0.5).all())
    is_exact = is_exact and sizes.min() >= 1 / MODEST and sizes.max() <= MODEST
    factors = np.broadcast_to(np.asarray(factors, np.float32 if is_exact else float), tensor.dims)

    def products() -> Iterator[tuple[Array, Array]]:
        for region, tile in tiles(tensor, CHUNK_SIZE // 4):
            yield tile, tile.astype(factors.dtype, copy=False) * factors[region]

    if not is_safe:
        _check_products(products(), tensor.element)
    if is_exact:
        back = tuple(origin._replace(inexact_width=0) for origin in back)
    elif is_safe and back and (half := _widened_from(tensor)):  # Float16 hides the last bit.
        back = (Origin(half.parent, (*back[0].steps, *half.steps)),)
    return derived(tensor.element, tensor.dims, [tensor], lambda: (p for _, p in products()), *back)


def _widened_from(tensor: Tensor) -> Origin | None:
    """The tensor's exact way back to float16 weights, if it has one."""
    narrowing = (Step(Action.CAST, (FLOAT, FLOAT16)),)
    ways = (origin for origin in origins_of(tensor.payload) if origin.steps == narrowing)
    return next((origin for origin in ways if not origin.inexact_width), None)


def _stays_normal(tensor: Tensor, least: float, most: float) -> bool:
    """Whether float32 weights surely stay normal numbers under factors from `least` to `most`."""
    top, tiny = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)
    for _, tile in tiles(tensor, CHUNK_SIZE // 4):
        bits = tile.view("<u4") << 1  # The shift drops the sign.
        largest = bits.max()
        bits -= 1  # Zeros wrap round, and are not the smallest.
        ends = (np.array([largest, min(int(bits.min()), 0xFEFFFFFD) + 1], "<u4") >> 1).view("<f4")
        if not (float(ends[0]) * most <= top and float(ends[1]) * least >= tiny):
            return False
    return True


def _check_products(products: Iterable[tuple[Array, Array]], element: int) -> None:
    limits = np.finfo(dtype_of(element))
    largest, underflows, had_subnormals = 0.0, False, False
    for tile, exact in products:
        sizes = np.abs(exact)
        top = float(sizes.max(initial=0))
        if not top <= limits.max:
            raise NotExpressibleError("a folded weight would overflow")
        check_float16(exact, element)
        largest = max(largest, top)
        if sizes.min(initial=np.inf) < limits.tiny:
            underflows |= bool(((sizes < limits.tiny) & (sizes > 0)).any())
        had_subnormals = had_subnormals or bool(((np.abs(tile) < limits.tiny) & (tile != 0)).any())
    # Where the source has subnormal weights too, new ones must be below the rounding of the rest.
    if underflows and not (had_subnormals and largest * float(limits.eps) ** 0.5 > limits.tiny):
        raise NotExpressibleError("a folded weight would be subnormal")
