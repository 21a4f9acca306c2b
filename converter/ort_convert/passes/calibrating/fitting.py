"""Fit a layer's weights to its rounded input, so that it undoes some of the errors before it."""

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.calibrating.grids import Grid
from ort_convert.passes.calibrating.layers import Layer
from ort_convert.passes.optimizing.weights import array_of

ROWS_PER_COLUMN, LEAST_ROWS, MOST_ROWS = 16, 4096, 16384
MOST_COLUMNS = 2400  # Solving for more takes long, and the samples have too few rows for it.
LEAST_STEP = 2.0**-20  # In steps of the result. With finer ones, a bias may not fit 32 bits.
RIDGE = 0.3  # The damping where a layer has as many rows of inputs as columns.


class Moments(NamedTuple):
    """Sums over rows of the rounded input, and of what the result loses by that rounding."""

    rows: int
    inputs: Array
    losses: Array
    squares: Array  # The inputs by the inputs.
    products: Array  # The inputs by the losses.

    @classmethod
    def of(cls, rows: Array, losses: Array, has_squares: bool = True) -> "Moments":
        turned = rows.swapaxes(1, 2)[:, : None if has_squares else 0]
        inputs = rows.sum(1, np.float64, keepdims=True).astype(np.float32)
        lost = losses.sum(1, np.float64, keepdims=True).astype(np.float32)
        return cls(rows.shape[1], inputs, lost, turned @ rows, turned @ losses)

    def plus(self, other: "Moments") -> "Moments":
        return Moments._make(map(operator.add, self, other))

    def centred(self) -> "Moments":
        mean = self.inputs.swapaxes(1, 2) / max(self.rows, 1)
        squares, products = self.squares - mean @ self.inputs, self.products - mean @ self.losses
        return self._replace(squares=squares, products=products)

    def offset(self, dropped: Array) -> Array:
        """The mean that each output loses, if its weights have lost so much too."""
        lost = self.losses.swapaxes(1, 2) + dropped @ self.inputs.swapaxes(1, 2)
        return np.asarray(lost / self.rows, np.float32).reshape(-1)

    def correction(self) -> Array:
        """The change of weights that best makes up for the losses, damped where rows are few."""
        columns = self.squares.shape[1]
        damping = 0.01 + RIDGE * columns / max(self.rows, 1)
        diagonal = np.einsum("gkk->gk", self.squares)
        ridge = damping * (diagonal + diagonal.mean(1, keepdims=True)) / 2 + 1e-30
        damped = self.squares + ridge[:, None] * np.eye(columns, dtype=np.float32)
        return np.linalg.solve(damped, self.products)


def sampled_rows(
    layer: Layer, inputs: Iterable[tuple[Array, Array]], halves: list[int]
) -> list[tuple[Array, Array]]:
    """For each half of the samples: rows of the rounded input, and what the result loses by it."""
    total = min(max(ROWS_PER_COLUMN * layer.columns, LEAST_ROWS), MOST_ROWS)
    most, weights = -(-total // len(halves)), layer.matrices().swapaxes(1, 2)
    parts: list[tuple[list[Array], list[Array]]] = [([], []), ([], [])]
    for number, (half, (exact, rounded)) in enumerate(zip(halves, inputs, strict=True)):
        if exact.shape == rounded.shape:  # Rounding may have changed a size that follows the data.
            parts[half][0].append(layer.rows(rounded, most, number))
            parts[half][1].append(layer.rows(exact - rounded, most, number) @ weights)
    joined = [(np.concatenate(a, 1), np.concatenate(b, 1)) for a, b in parts if a]
    is_sound = all(part.size and np.isfinite(part).all() for half in joined for part in half)
    return joined if is_sound and len(joined) == 2 else []


def validated_correction(halves: list[Moments], whole: Moments) -> Array:
    """As much of the correction as one half of the samples confirms when the other finds it."""
    gain = curvature = 0.0
    for own, other in (halves, halves[::-1]):
        change = own.correction()
        gain += (change * other.products).sum()
        curvature += (change * (other.squares @ change)).sum()
    # All samples find the correction better than one half does, hence the root.
    share = np.sqrt(np.clip(gain / max(curvature, 1e-30), 0, 1))
    return np.asarray(share * whole.correction().swapaxes(1, 2), np.float32)


class IntegerWeights(NamedTuple):
    codes: Array  # By group, output and column.
    steps: Array  # For each output, what a code times a step of the input adds to it.
    bias: Array

    def restored(self, layer: Layer, grid: Grid) -> Array:
        return np.asarray(self.codes * self.steps / layer.by_column(grid.steps), np.float32)


def to_integers(
    layer: Layer,
    grids: tuple[Grid, Grid],
    limits_pairs: bool,
    has_one_scale: bool,
    rows: Sequence[tuple[Array, Array]] = (),
) -> IntegerWeights:
    units, is_solved = layer.by_column(grids[0].steps), layer.columns <= MOST_COLUMNS
    weights = exact = layer.matrices() * units
    halves = [Moments.of(inputs / units, losses, is_solved) for inputs, losses in rows]
    whole = halves[0].plus(halves[1]) if halves else None
    if whole and is_solved:
        weights = exact + validated_correction([h.centred() for h in halves], whole.centred())
    largest = abs(weights).max(2, keepdims=True)
    if limits_pairs and not layer.is_depthwise:
        largest = np.maximum(largest, _largest_pairs(layer, weights))
    outputs = grids[1].steps.reshape(largest.shape)
    bias = array_of(layer.bias).reshape(largest.shape) if layer.bias else np.zeros_like(largest)
    steps = np.maximum(largest / 127, np.maximum(outputs * LEAST_STEP, abs(bias) / 2**28))
    if has_one_scale:
        steps = outputs * (steps / outputs).max()
    codes = np.rint(weights / steps)
    if whole:
        bias = bias + whole.offset(exact - codes * steps).reshape(bias.shape)
    return IntegerWeights(codes.astype(np.int8), steps, bias.astype(np.float32).reshape(-1))


def _largest_pairs(layer: Layer, weights: Array) -> Array:
    """x86 without VNNI adds the products of each two neighbouring channels in 16 bits."""
    if layer.depth % 2:
        return np.asarray(2 * abs(weights).max(2, keepdims=True))
    pairs = weights.reshape(*weights.shape[:2], layer.depth // 2, 2, -1).sum(3)
    return np.asarray(abs(pairs).max((2, 3))[..., None])
