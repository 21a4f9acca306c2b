"""Round float weights to fewer bits, a part at a time, and measure what that loses.

Only IEEE arithmetic and sums of integers decide a bit, so every machine gives the same.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ort_convert.graph.elements import FLOAT, FLOAT16, INT8, UINT8
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams.payloads import CHUNK_SIZE
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.quantized.packing import paired
from ort_convert.passes.optimizing.weights import array_of, cast, derived, tiles

SHARES = np.array([1, 0.94, 0.88, 0.82, 0.76], "f")  # Codes may span so much of a block's range.
LONGEST_ROW = 1 << 20  # A row is rounded as a whole.
LEAST_STEP = np.finfo(np.float32).tiny
FINE = 1 << 12  # Parts of a step, in which rounding errors are added up exactly.


class Loss(NamedTuple):
    """The errors are relative to the weights, and NaN if a weight is, or becomes, infinite."""

    rms: float
    absolute: float  # Unlike in `rms`, a few huge weights do not hide the loss of the rest.
    largest: float = 0  # The size of the largest weight.
    by_input: float = 0  # The error if each input is as large as its weights are small.


class Rounded(NamedTuple):
    codes: Tensor
    loss: Loss
    scales: Tensor | None = None
    zeros: Tensor | None = None  # One byte for each block.

    @property
    def size(self) -> int:
        return sum(t.expected_length for t in (self.codes, self.scales, self.zeros) if t)


def loss_of(pairs: Iterable[tuple[Array, Array]]) -> Loss:
    """The loss of a matrix, from its rows and their rounded forms."""
    squares: Array = np.zeros((2, 1))
    sums, largest = np.zeros(2), 0.0
    for exact, restored in pairs:
        sizes = np.abs(np.stack([exact - restored, exact])).reshape(2, len(exact), -1)
        largest = max(largest, float(sizes[1].max()))
        squares = squares + np.square(sizes, dtype=np.float64).sum(1)
        sums += sizes.sum((1, 2), np.float64)
    errors, weights = squares[0], np.maximum(squares[1], 1e-300)
    rms, by_input = np.sqrt([errors.sum() / weights.sum(), (errors / weights).mean()])
    return Loss(float(rms), float(sums[0] / max(sums[1], 1e-300)), largest, float(by_input))


def to_halves(tensor: Tensor, by_rows: Tensor | None) -> Rounded:
    """A tensor that is no layer's matrix has each of its numbers counted as an input."""
    if by_rows:
        loss = loss_of(
            (rows, rows.astype(np.float16).astype(np.float32)) for rows in _rows(by_rows)
        )
    else:
        parts = (tile.reshape(1, -1) for _, tile in tiles(tensor, CHUNK_SIZE // 8))
        losses = [loss_of([(part, part.astype(np.float16).astype(np.float32))]) for part in parts]
        loss = Loss(*np.max(losses, 0).tolist())
    return Rounded(cast(tensor, FLOAT16), loss)


def _rows(matrix: Tensor) -> Iterator[Array]:
    return (tile for _, tile in tiles(matrix, max(CHUNK_SIZE // 4, 4 * matrix.dims[1])))


def to_bytes(matrix: Tensor, limits_pairs: bool = False, balances: bool = False) -> Rounded:
    """Round to int8, with a scale for each row.

    Args:
        limits_pairs: Two neighbours add up to 128 at most, since x86 without VNNI adds their
            products with bytes in 16 bits.
        balances: A row's errors add up to nothing, so that the mean of an input adds no error.
    """
    quantize = partial(_bytes, limits_pairs=limits_pairs, balances=balances)
    steps: list[Array] = []

    def restored(rows: Array) -> tuple[Array, Array]:
        codes, step = quantize(rows)
        steps.append(step)
        return rows, codes * step

    loss = loss_of(map(restored, _rows(matrix)))
    codes = derived(INT8, matrix.dims, [matrix], lambda: (quantize(r)[0] for r in _rows(matrix)))
    return Rounded(codes, loss, Tensor("", FLOAT, matrix.dims[:1], b"".join(map(bytes, steps))))


def in_steps(tensor: Tensor, layout: tuple[int, int, int], steps: Tensor) -> Tensor:
    """The codes that `to_bytes` gives the tensor by rows, in the tensor's own order."""

    def produce() -> Iterator[Array]:
        row = array_of(steps)[:, None]
        parts = tiles(tensor._replace(dims=layout), CHUNK_SIZE // 4)
        return (np.rint(tile / row[place[1]]) for place, tile in parts)

    return derived(INT8, tensor.dims, [tensor], produce)


def _bytes(rows: Array, limits_pairs: bool, balances: bool) -> tuple[Array, Array]:
    largest = np.abs(rows).max(1, keepdims=True)
    if limits_pairs:
        pairs = np.abs(rows[:, :-1:2] + rows[:, 1::2])
        largest = np.maximum(largest, pairs.max(1, keepdims=True, initial=0))
    step = np.maximum(largest / np.float32(127), LEAST_STEP)
    exact = rows / step
    codes = np.rint(exact)
    return _balanced(codes, exact) if balances else codes, step


def _balanced(codes: Array, exact: Array) -> Array:
    """Round the other way those weights that were nearest to it, until the errors cancel."""
    errors = np.rint(np.nan_to_num(exact - codes) * FINE).astype(np.int16)
    total = errors.sum(1, np.int64, keepdims=True)
    way, count = np.sign(total).astype(np.int16), (abs(total) + FINE // 2) // FINE
    nearest = np.argsort(-errors * way, 1, kind="stable")[:, : count.max()]
    moves = way * (np.arange(nearest.shape[1]) < count)
    np.put_along_axis(codes, nearest, np.take_along_axis(codes, nearest, 1) + moves, 1)
    return np.clip(codes, -127, 127)


def to_nibbles(matrix: Tensor, block: int) -> Rounded:
    """Round to four bits, with a scale and a zero point for each block. Zeros fill the last one."""
    dims = matrix.dims[0], -(-matrix.dims[1] // block)
    in_blocks = partial(_in_blocks, block=block)
    choices: list[Array] = []  # A byte for each block, which spares the search at each reading.

    def restored(rows: Array) -> tuple[Array, Array]:
        choices.append(_best_shares(exact := in_blocks(rows)))
        step, zero = _grid(exact, SHARES[choices[-1]])
        return exact, _steps_from_zero(exact, step, zero) * step

    def part(element: int, dims: tuple[int, ...], pick: Callable[..., Array]) -> Tensor:
        def produce() -> Iterator[Array]:
            for blocks, choice in zip(map(in_blocks, _rows(matrix)), choices, strict=True):
                yield pick(blocks, *_grid(blocks, SHARES[choice]))

        return derived(element, dims, [matrix], produce)

    def codes(blocks: Array, step: Array, zero: Array) -> Array:
        return paired(_steps_from_zero(blocks, step, zero) + zero)

    loss = loss_of(map(restored, _rows(matrix)))
    scales, zeros = (part(FLOAT, dims, lambda _, s, z: s), part(UINT8, dims, lambda _, s, z: z))
    return Rounded(part(UINT8, (*dims, block // 2), codes), loss, scales, zeros)


def nibble_grid(rows: Array, block: int) -> tuple[Array, Array]:
    """The step and the zero point of each block."""
    blocks = _in_blocks(rows, block)
    return _grid(blocks, SHARES[_best_shares(blocks)])


def _in_blocks(rows: Array, block: int) -> Array:
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % block))).reshape(len(rows), -1, block)


def _grid(blocks: Array, shares: Array) -> tuple[Array, Array]:
    """The step and the zero point, for codes that span such a share of each block's range."""
    low, high = (bound(blocks, 2, keepdims=True, initial=0) for bound in (np.min, np.max))
    whole = np.maximum((high - low) / np.float32(15), 2 * LEAST_STEP)
    return whole * shares, np.rint(-low / whole)


def _steps_from_zero(blocks: Array, step: Array, zero: Array) -> Array:
    steps: Array = np.clip(np.rint(blocks / step), -zero, 15 - zero)
    return steps


def _best_shares(blocks: Array) -> Array:
    """Clipping a block's extremes makes the steps of the rest finer. The least error wins."""
    step, zero = _grid(blocks, SHARES[:1])
    exact, sums = blocks / step, []
    for share in SHARES:
        errors = _steps_from_zero(exact, share, zero) * share - exact
        whole = (errors * np.float32(FINE // 8)).astype(np.int32)
        sums.append((whole * whole).sum(2, np.int32, keepdims=True))
    best: Array = np.argmin(sums, 0).astype(np.uint8)
    return best
