"""Carry out the steps of a recipe. Each checks its numbers, since they come from a file."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ort_convert.formats.supplement.footer import damaged_supplement
from ort_convert.formats.supplement.residuals import corrected
from ort_convert.graph import elements
from ort_convert.graph.streams import payloads
from ort_convert.graph.streams.origins import MOST_FACTORS, Action, Step
from ort_convert.graph.streams.payloads import Computed, Payload
from ort_convert.graph.streams.tiles import Array, as_chunks, permuted, tiles_of

WIDTHS = (1, 2, 4, 8)
MOST_AXES = 32
CACHED = payloads.CHUNK_SIZE // 8  # A tile of so many bytes still fits a core's cache as float64.
BYTE = np.dtype("u1")
FLOATS = {elements.FLOAT16: "<f2", elements.FLOAT: "<f4", elements.DOUBLE: "<f8"}
INTEGERS = {
    **{elements.INT8: "i1", elements.INT16: "<i2", elements.INT32: "<i4", elements.INT64: "<i8"},
    **{elements.UINT8: "u1", elements.UINT16: "<u2", elements.UINT32: "<u4"},
    elements.UINT64: "<u8",
}


def applied(step: Step, payload: Payload) -> Payload:
    """The step's result, computed when it is read."""
    try:
        result = ACTIONS[step.action](payload, step.data, *step.numbers)
    except (KeyError, TypeError):
        raise damaged_supplement("a recipe has a step that is not known") from None
    _expect(0 < result.length <= payloads.SIZE_LIMIT)
    return result


def _expect(holds: object) -> None:
    if not holds:
        raise damaged_supplement("a recipe's step does not fit its tensor")


def _count(payload: Payload, unit: int) -> int:
    _expect(unit and payloads.length_of(payload) % unit == 0)
    return payloads.length_of(payload) // unit


def _computed(count: int, dtype: np.dtype[Any], arrays: Callable[[], Iterator[Array]]) -> Computed:
    return Computed(count * dtype.itemsize, lambda: as_chunks(arrays(), dtype))


def _flat(payload: Payload, dtype: np.dtype[Any]) -> Iterator[Array]:
    return (np.frombuffer(chunk, dtype) for chunk in payloads.even_views(payload, CACHED))


def _rounded(exact: Array, dtype: np.dtype[Any]) -> Array:
    """Cast the array. A NaN becomes 0, since its bits would depend on the machine."""
    with np.errstate(all="ignore"):
        is_nan = np.isnan(exact)
        return (np.where(is_nan, 0, exact) if is_nan.any() else exact).astype(dtype, copy=False)


def _permute(payload: Payload, _: Payload, width: int, *numbers: int) -> Computed:
    dims, order = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
    _expect(width in WIDTHS and len(dims) <= MOST_AXES and sorted(order) == [*range(len(dims))])
    _expect(prod(dims) == _count(payload, width))
    dtype = np.dtype(f"<u{width}")
    return _computed(prod(dims), dtype, partial(permuted, payload, dtype, dims, order))


def _slice(payload: Payload, _: Payload, row: int, start: int, length: int) -> Computed:
    rows = _count(payload, row)
    _expect(start + length <= row)

    def arrays() -> Iterator[Array]:
        for (_, run), tile in tiles_of(payload, BYTE, (rows, row)):
            yield tile[:, max(0, start - run.start) : max(0, start + length - run.start)]

    return _computed(rows * length, BYTE, arrays)


def _cast(payload: Payload, _: Payload, given: int, wanted: int) -> Computed:
    kinds = FLOATS if given in FLOATS else INTEGERS
    before, after = np.dtype(kinds[given]), np.dtype(kinds[wanted])
    count = _count(payload, before.itemsize)
    return _computed(count, after, lambda: (_rounded(x, after) for x in _flat(payload, before)))


def _scale(payload: Payload, factors: Payload, element: int, run: int) -> Computed:
    dtype, count = np.dtype(FLOATS[element]), _count(factors, 8)
    _expect(count <= MOST_FACTORS)
    dims = (_count(payload, count * run * dtype.itemsize), count, run)

    def arrays() -> Iterator[Array]:
        column = np.frombuffer(payloads.read_all(factors), "<f8")[:, None]
        for region, tile in tiles_of(payload, dtype, dims, CACHED):
            with np.errstate(all="ignore"):
                exact = tile.astype(np.float64)
                exact /= column[region[1]]
                result = exact.astype(dtype)
            yield _rounded(result, dtype)

    return _computed(prod(dims), dtype, arrays)


def _pack(payload: Payload, _: Payload) -> Computed:
    def arrays() -> Iterator[Array]:
        for codes in _flat(payload, BYTE):
            pairs = (np.append(codes, np.uint8(0)) if len(codes) % 2 else codes).view("<u2")
            yield pairs & 15 | pairs >> 4 & 240

    return _computed((payloads.length_of(payload) + 1) // 2, BYTE, arrays)


def _unpack(payload: Payload, _: Payload) -> Computed:
    def arrays() -> Iterator[Array]:
        for pairs in _flat(payload, BYTE):
            wide = pairs.astype("<u2")
            yield (wide | wide << 4) & 0x0F0F

    return _computed(payloads.length_of(payload), np.dtype("<u2"), arrays)


def _offset(payload: Payload, _: Payload, addend: int) -> Computed:
    _expect(addend < 256)
    count = payloads.length_of(payload)
    return _computed(count, BYTE, lambda: (x + np.uint8(addend) for x in _flat(payload, BYTE)))


def _correct(payload: Payload, residual: Payload, width: int) -> Computed:
    _expect(width in WIDTHS and _count(payload, width))
    return Computed(payloads.length_of(payload), partial(corrected, payload, residual, width))


ACTIONS: dict[Action, Callable[..., Computed]] = {
    Action.PERMUTE: _permute,
    Action.SLICE: _slice,
    Action.CAST: _cast,
    Action.SCALE: _scale,
    Action.PACK: _pack,
    Action.UNPACK: _unpack,
    Action.OFFSET: _offset,
    Action.CORRECT: _correct,
}
