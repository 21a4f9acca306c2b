"""Read constants as arrays, and derive new ones that are computed while the file is written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_convert.graph.elements import STRING, UINT64
from ort_convert.graph.model import Tensor
from ort_convert.onnx_format.dtypes import dtype_of
from ort_convert.rewriting.emitter import NotExpressibleError
from ort_convert.streams.payloads import (
    CHUNK_SIZE,
    Computed,
    Payload,
    chunks_of,
    even_chunks,
    read_all,
)

Array = NDArray[Any]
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


def row_blocks(tensor: Tensor, size: int = CHUNK_SIZE) -> Iterator[tuple[int, Array]]:
    """The tensor in runs of whole rows of its first axis, each with the index of its first."""
    dtype, inner = dtype_of(tensor.element), tensor.dims[1:]
    row = max(1, prod(inner) * dtype.itemsize)
    start = 0
    for chunk in even_chunks(chunks_of(tensor.payload), max(1, size // row) * row):
        block = np.frombuffer(chunk, dtype).reshape(-1, *inner)
        yield start, block
        start += len(block)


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
    flat = tensor._replace(dims=(tensor.element_count,))
    return derived(element, tensor.dims, [tensor], lambda: (change(b) for _, b in row_blocks(flat)))


def transposed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    dims = [tensor.dims[axis] for axis in order]
    is_swap = list(order) == [1, 0]
    origin = tensor.payload.turned_from if isinstance(tensor.payload, Derived) else None
    if is_swap and origin and origin.dims == tuple(dims):
        return origin
    rows = max(1, PASS_SIZE * dims[0] // max(1, tensor.expected_length)) if dims else 1

    def passes() -> Iterator[Array]:
        if tensor.expected_length <= CHUNK_SIZE or not order:
            yield array_of(tensor).transpose(order)
        elif order[0] == 0:
            yield from (block.transpose(order) for _, block in row_blocks(tensor))
        else:
            before = (slice(None),) * list(order).index(0)
            for first in range(0, dims[0], rows):
                part = np.empty((min(rows, dims[0] - first), *dims[1:]), dtype_of(tensor.element))
                for start, block in row_blocks(tensor):
                    turned = block.transpose(order)[first : first + rows]
                    part[(*before, slice(start, start + len(block)))] = turned
                yield part

    result = derived(tensor.element, dims, [tensor], passes)
    if is_swap and isinstance(result.payload, Derived):
        result.payload.turned_from = tensor
    return result


def checked(exact: Array, element: int) -> Array:
    """Rounded to the element type, unless that overflows or makes a subnormal number."""
    dtype = dtype_of(element)
    rounded, sizes = np.asarray(exact).astype(dtype), np.abs(exact)
    if not np.isfinite(rounded).all() or ((sizes < np.finfo(dtype).tiny) & (sizes > 0)).any():
        raise NotExpressibleError("a folded constant would leave the range of its type")
    return rounded


def scaled(tensor: Tensor, factors: Array) -> Tensor:
    """Times factors that broadcast to it, unless that takes a weight out of its type's range."""
    if (factors == 1).all():
        return tensor
    factors = np.broadcast_to(factors, tensor.dims or (1,))
    limits = np.finfo(dtype_of(tensor.element))

    def products() -> Iterator[tuple[Array, Array]]:
        for start, block in row_blocks(tensor, CHUNK_SIZE // 4):
            yield block, block * factors[start : start + len(block)].astype(np.float64, copy=False)

    largest, underflows, had_subnormals = 0.0, False, False
    for block, product in products():
        sizes = np.abs(product)
        top = float(sizes.max(initial=0))
        if not top <= limits.max:
            raise NotExpressibleError("a folded weight would overflow")
        largest = max(largest, top)
        if sizes.min(initial=np.inf) < limits.tiny:
            underflows |= bool(((sizes < limits.tiny) & (sizes > 0)).any())
        had_subnormals = had_subnormals or bool(
            ((np.abs(block) < limits.tiny) & (block != 0)).any()
        )
    # Where the source has subnormal weights too, new ones must be below the rounding of the rest.
    if underflows and not (had_subnormals and largest * float(limits.eps) ** 0.5 > limits.tiny):
        raise NotExpressibleError("a folded weight would be subnormal")
    return derived(tensor.element, tensor.dims, [tensor], lambda: (p for _, p in products()))
