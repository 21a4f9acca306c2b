"""Measures of how far one run's values lie from another's. A value may be a sequence or a map."""

import math
from typing import Any, NamedTuple

import numpy as np

from ort_convert.formats.onnx.arrays import Array, largest_error
from ort_convert.target.operators.traits import Trait, labels_with

TOLERANCE, HALF_TOLERANCE = 1e-4, 2e-3  # Rounding moves a value by this share of its largest.
NEAR_ZERO = 5e-7  # Kernels such as Sigmoid's are exact to the last bits of 1, not of their result.
OCTAVES = 4  # One size dwarfs another if they are so many powers of two apart.
LEAST_SCALE = 1.0  # Smaller values are mostly what is left when larger ones cancel.
LEAST_SLICE = 8  # Fewer elements may all be small by chance.
LEAST_MASK = 9e3  # The smallest usual mask is -10000 plus a bias. No trained weight comes near.
SURE_MASK = 1e6  # An element of this size is a mask, whatever lies beside it.
REARRANGING = {*labels_with(Trait.RESHAPES), "Identity", "Transpose"}
KEEPING_VALUES = {*REARRANGING, "Cast", "DequantizeLinear", "QuantizeLinear"}


def flatten(value: Any) -> list[Array]:
    """The arrays in a value."""
    if isinstance(value, dict):
        return [np.array(list(value)), np.array(list(value.values()))]
    if isinstance(value, list):
        return [array for item in value for array in flatten(item)]
    return [np.asarray(value.values() if hasattr(value, "dense_shape") else value)]


def same_shapes(left: Any, right: Any) -> bool:
    """Whether two values have the same element types and shapes."""
    ours, theirs = ([(a.dtype, a.shape) for a in flatten(side)] for side in (left, right))
    return ours == theirs


def same_ranks(left: Any, right: Any) -> bool:
    """Whether two values differ at most in their sizes, which may follow from the data."""
    ours, theirs = ({(a.dtype, a.ndim) for a in flatten(side)} for side in (left, right))
    return ours == theirs


def largest_difference(left: Any, right: Any) -> float:
    """The difference is infinite between other shapes or texts, or where only one side is NaN."""
    if not same_shapes(left, right):
        return math.inf
    pairs = zip(flatten(left), flatten(right), strict=True)
    unequal = ((a, b) for a, b in pairs if not np.array_equal(a, b))
    errors = (math.inf if a.dtype.kind in "OUS" else largest_error(a, b) for a, b in unequal)
    return max(errors, default=0.0)


def finite(number: float) -> float | None:
    """A measure as results give it, since JSON has no infinity."""
    return number if math.isfinite(number) else None


def magnitude(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)].astype(float)).max(initial=0))


def rounding_limit(
    value: Any, tolerance: float = TOLERANCE, least_scale: float = 0, near_zero: float = NEAR_ZERO
) -> float:
    """The largest difference that rounding explains. Integers have none, and float16 has more."""
    limits = (
        near_zero
        + max(magnitude(array), least_scale)
        * (max(tolerance, HALF_TOLERANCE) if array.itemsize <= 2 else tolerance)
        for array in flatten(value)
        if array.dtype.kind == "f"
    )
    return max(limits, default=0.0)


class Deviation(NamedTuple):
    error: float  # The largest difference.
    limit: float

    @property
    def ratio(self) -> float:
        if not self.error:
            return 0
        return self.error / self.limit if 0 < self.limit < math.inf else math.inf


def deviation(
    expected: Any, actual: Any, step: float = 0, is_half: bool = False, is_strict: bool = False
) -> Deviation:
    """The whole value's deviation, or that of a band of small elements if it fails by more.

    A quantised value may also be off by `step`. With `is_strict`, a tiny value has a tiny limit.
    """
    left, right = flatten(expected), flatten(actual)
    tolerance = HALF_TOLERANCE if is_half else TOLERANCE
    near_zero = 0 if is_strict else NEAR_ZERO
    limit = rounding_limit(left, tolerance, 0, near_zero) + step
    whole = worst = Deviation(largest_difference(left, right), limit)
    for band in [] if step or whole.error in (0, math.inf) else _dwarfed_bands(left):
        ours, theirs = ([a[at] for a, at in zip(side, band, strict=True)] for side in (left, right))
        limit = rounding_limit(ours, tolerance, LEAST_SCALE, near_zero)
        found = Deviation(largest_difference(ours, theirs), limit)
        worst = found if found.ratio > worst.ratio else worst
    return worst if worst.ratio > 1 else whole


def _dwarfed_bands(arrays: list[Array]) -> list[list[Array]]:
    """Select the elements that a value's largest ones dwarf, as a mask of -1e9 does the logits.

    A limit that follows the largest would pass anything there, so each band is also judged alone.
    """
    peak = max((magnitude(array) for array in arrays if array.dtype.kind == "f"), default=0)
    if peak < LEAST_SCALE * 2**OCTAVES:
        return []
    top = int(_octaves(np.array([peak]))[0])
    depths = [
        (top - _group_top(a)) // OCTAVES if a.dtype.kind == "f" else np.zeros(a.shape, int)
        for a in arrays
    ]
    found = sorted({int(depth) for each in depths for depth in np.unique(each)} - {0})
    return [[each == depth for each in depths] for depth in found]


def _octaves(array: Array) -> Array:
    sizes = np.where(np.isfinite(array), np.abs(array), 0)
    return np.asarray(np.frexp(np.maximum(sizes, LEAST_SCALE))[1], np.int16)


def _group_top(array: Array) -> Array:
    """For each element, the octave of the largest element in its group.

    Two groups have a gap between their sizes, or lie in different slices, as boxes and scores do.
    """
    octaves = _octaves(array)
    present = np.flatnonzero(np.bincount(octaves.reshape(-1)))
    tops = present[np.diff(present, append=np.inf) >= OCTAVES].astype(np.int16)
    top = np.asarray(tops[np.searchsorted(tops, octaves)])
    for axis, size in enumerate(array.shape):
        if array.size >= size * LEAST_SLICE > 0:
            others = tuple(other for other in range(array.ndim) if other != axis)
            top = np.minimum(top, octaves.max(others, keepdims=True))
    return top


def masks_in(values: Array) -> Array:
    """Which elements are masks, whose size would hide the errors of the rest."""
    is_between = (values > -LEAST_MASK) & (abs(values) > LEAST_MASK / 10)
    is_plain = abs(values) < (SURE_MASK if is_between.any() else LEAST_MASK)
    is_all_large = not is_plain.any() and np.isfinite(values).all()
    return np.zeros_like(is_plain) if is_all_large else np.asarray(~is_plain)


class DotProducts(NamedTuple):
    """The products of an expected value and an actual one, from which the measures follow."""

    expected: float  # The expected value with itself.
    actual: float
    both: float
    difference: float

    @property
    def relative_error(self) -> float:
        """The RMS difference over the expected RMS."""
        if not self.difference:
            return 0
        is_finite = 0 < self.expected < math.inf
        return math.sqrt(self.difference / self.expected) if is_finite else math.inf

    @property
    def cosine(self) -> float:
        length = math.sqrt(self.expected) * math.sqrt(self.actual)
        if not self.difference or not 0 < length < math.inf:
            return float(not self.difference)
        return max(-1.0, min(1.0, self.both / length))


UNLIKE = DotProducts(0, 0, 0, math.inf)


def dot_products(expected: Any, actual: Any) -> DotProducts:
    """A mask that both sides have is left out."""
    if not same_shapes(expected, actual):
        return UNLIKE
    total = np.zeros(4)
    with np.errstate(all="ignore"):
        for one, other in zip(flatten(expected), flatten(actual), strict=True):
            if one.dtype.kind not in "fiub":
                total[3] += 0 if np.array_equal(one, other) else math.inf
                continue
            a, b = one.astype(np.float64).ravel(), other.astype(np.float64).ravel()
            kept = ~(masks_in(a) & np.isclose(b, a, 1e-3, 0, equal_nan=True))
            a, b = a[kept], b[kept]
            total += a @ a, b @ b, a @ b, (a - b) @ (a - b)
    return DotProducts(*total.tolist()) if np.isfinite(total).all() else UNLIKE
