"""How far two runs' outputs lie apart, and the difference that needs no explaining."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_convert.formats.onnx.arrays import Array, largest_error
from ort_convert.target.operators.traits import Trait, labels_with

Run = Callable[[dict[str, Any], float | None], dict[str, Any]]  # Inputs and seconds to outputs.

TOLERANCE, HALF_TOLERANCE = 1e-4, 2e-3  # Relative to an output's largest value.
NEAR_ZERO = 5e-7  # Kernels such as Sigmoid's are exact to the last bits of 1, not of their result.
REARRANGING = {*labels_with(Trait.RESHAPES), "Identity", "Transpose"}


def flatten(value: Any) -> list[Array]:
    """The arrays in an output, which may be a sequence or a map."""
    if isinstance(value, dict):
        return [np.array(list(value)), np.array(list(value.values()))]
    if isinstance(value, list):
        return [array for item in value for array in flatten(item)]
    return [np.asarray(value.values() if hasattr(value, "dense_shape") else value)]


def forms(arrays: list[Array]) -> list[tuple[Any, ...]]:
    return [(array.dtype, array.shape) for array in arrays]


def kinds(arrays: list[Array]) -> set[tuple[Any, int]]:
    """Their forms but for the sizes, which may follow from a value."""
    return {(array.dtype, array.ndim) for array in arrays}


def gap(left: list[Array], right: list[Array]) -> float:
    """The largest difference. It is infinite between other shapes, or if only one side is NaN."""
    return max(map(_gap, left, right), default=0.0) if forms(left) == forms(right) else math.inf


def _gap(left: Array, right: Array) -> float:
    if np.array_equal(left, right):
        return 0.0
    return math.inf if left.dtype.kind in "OUS" else largest_error(left, right)


def magnitude(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)].astype(float)).max(initial=0))


def least_allowance(
    arrays: list[Array],
    half_tolerance: float = HALF_TOLERANCE,
    tolerance: float = TOLERANCE,
    least_scale: float = 0,
    near_zero: float = NEAR_ZERO,
) -> float:
    allowances = [
        near_zero
        + max(magnitude(array), least_scale)
        * (half_tolerance if array.itemsize <= 2 else tolerance)
        for array in arrays
        if array.dtype.kind == "f"
    ]
    return max(allowances, default=0.0)
