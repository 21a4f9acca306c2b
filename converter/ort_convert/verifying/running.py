"""How far two runs' outputs lie apart, and the difference that needs no explaining."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ort_convert.graph.model import Graph
from ort_convert.onnx_format.arrays import Array, largest_error
from ort_convert.operators.traits import Trait, labels_with

Run = Callable[[dict[str, Any], float | None], dict[str, Any]]  # Inputs and seconds to outputs.

TOLERANCE, HALF_TOLERANCE = 1e-4, 2e-3  # Relative to an output's largest value.
NEAR_ZERO = 5e-7  # Kernels such as Sigmoid's are exact to the last bits of 1, not of their result.
REARRANGING = {*labels_with(Trait.RESHAPES), "Identity", "Transpose"}


class Gap(NamedTuple):
    """Both are infinite between other shapes, or where only one side is NaN."""

    largest: float
    typical: float  # The root of the mean square.


def flatten(value: Any) -> list[Array]:
    """The arrays in an output, which may be a sequence or a map."""
    if isinstance(value, dict):
        return [np.array(list(value)), np.array(list(value.values()))]
    if isinstance(value, list):
        return [array for item in value for array in flatten(item)]
    return [np.asarray(value.values() if hasattr(value, "dense_shape") else value)]


def forms(arrays: list[Array]) -> list[tuple[Any, ...]]:
    return [(array.dtype, array.shape) for array in arrays]


def gap(left: list[Array], right: list[Array]) -> Gap:
    if forms(left) != forms(right):
        return Gap(math.inf, math.inf)
    gaps = [Gap(0.0, 0.0), *map(_gap, left, right)]
    return Gap(max(each.largest for each in gaps), max(each.typical for each in gaps))


def _gap(left: Array, right: Array) -> Gap:
    if left.dtype.kind in "OUS":
        largest = 0.0 if np.array_equal(left, right) else math.inf
    else:
        largest = largest_error(left, right)
    if largest in (0, math.inf):
        return Gap(largest, largest)
    with np.errstate(all="ignore"):
        shares = np.nan_to_num(np.abs(left.astype(float) - right.astype(float)) / largest)
    return Gap(largest, largest * float(np.sqrt(np.mean(shares**2))))


def magnitude(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)].astype(float)).max(initial=0))


def least_allowance(
    arrays: list[Array], half_tolerance: float = HALF_TOLERANCE, least_scale: float = 0
) -> float:
    allowances = [
        NEAR_ZERO
        + max(magnitude(array), least_scale)
        * (half_tolerance if array.itemsize <= 2 else TOLERANCE)
        for array in arrays
        if array.dtype.kind == "f"
    ]
    return max(allowances, default=0.0)


def output_steps(graph: Graph, weights: Mapping[str, Array]) -> dict[str, float]:
    """For each quantised output, the distance between two neighbouring values."""
    producers = {name: node for node in graph.nodes for name in node.outputs}
    steps = {}
    for name in graph.outputs:
        node = producers.get(name)
        while node and node.operation.label in REARRANGING:
            node = producers.get(node.inputs[0])
        if node and node.operation.op_type == "QuantizeLinear":
            steps[name] = 1.0
        elif node and node.operation.op_type == "DequantizeLinear":
            values, scale = node.inputs[:2]
            if values in producers and scale in weights:  # Stored or given values are exact.
                steps[name] = magnitude(weights[scale])
    return steps
