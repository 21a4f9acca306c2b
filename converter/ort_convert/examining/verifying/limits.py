"""How large a difference rounding explains."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ort_convert.examining.verifying.running import (
    HALF_TOLERANCE,
    NEAR_ZERO,
    REARRANGING,
    TOLERANCE,
    flatten,
    gap,
    least_allowance,
    magnitude,
)
from ort_convert.formats.onnx.arrays import Array
from ort_convert.graph.model import Graph, Node

# The relative error to which rounding may add up, and the share of choices that it may change.
FLOAT_DRIFT, HALF_DRIFT, QUANTISED_DRIFT = 1e-3, 0.02, 0.25
QUANTISING = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention")

Band = list[Array]  # For each array of an output, which of its elements belong.
OCTAVES = 4  # How far apart two sizes are, in powers of two, if one dwarfs the other.
LEAST_SCALE = 1.0  # Smaller values are mostly what is left when larger ones cancel.
LEAST_SLICE = 8  # Fewer elements may all be small by chance.


class Excess(NamedTuple):
    error: float  # The largest difference.
    limit: float

    @property
    def ratio(self) -> float:
        if not self.error:
            return 0
        return self.error / self.limit if 0 < self.limit < math.inf else math.inf


def excess(
    expected: Any, actual: Any, step: float = 0, is_half: bool = False, near_zero: float = NEAR_ZERO
) -> Excess:
    """Of the whole value, unless a band of it is beyond its limit by more."""
    left, right = flatten(expected), flatten(actual)
    tolerance = HALF_TOLERANCE if is_half else TOLERANCE
    limit = partial(least_allowance, tolerance=tolerance, near_zero=near_zero)
    whole = Excess(gap(left, right), limit(left) + step)
    if step or whole.error in (0, math.inf):  # All quantised values are known to one step.
        return whole
    pairs = ((_within(band, left), _within(band, right)) for band in _dwarfed_bands(left))
    bands = (Excess(gap(a, b), limit(a, least_scale=LEAST_SCALE)) for a, b in pairs)
    worst = max([whole, *bands], key=lambda found: found.ratio)
    return worst if worst.ratio > 1 else whole


def quantises(node: Node) -> bool:
    return node.operation.op_type.startswith(QUANTISING)


def steps_of(graph: Graph, weights: Mapping[str, Array]) -> dict[str, float]:
    """For each quantised value, the distance between two neighbouring ones."""
    producers = {name: node for node in graph.nodes for name in node.outputs}
    steps = {}
    for name in producers:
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


def _dwarfed_bands(arrays: list[Array]) -> list[Band]:
    """The elements that a value's largest ones dwarf, as a mask of -1e9 does the logits.

    A limit that follows the largest would pass anything there, so each band is also judged alone.
    """
    peak = max((magnitude(array) for array in arrays if array.dtype.kind == "f"), default=0)
    if peak < LEAST_SCALE * 2**OCTAVES:
        return []
    top = int(_octaves(np.array([peak]))[0])
    depths = [
        (top - _reach(array)) // OCTAVES if array.dtype.kind == "f" else np.zeros(array.shape, int)
        for array in arrays
    ]
    found = sorted({int(depth) for each in depths for depth in np.unique(each)} - {0})
    return [[each == depth for each in depths] for depth in found]


def _within(band: Band, arrays: list[Array]) -> list[Array]:
    return [array[chosen] for array, chosen in zip(arrays, band, strict=True)]


def _octaves(array: Array) -> Array:
    sizes = np.where(np.isfinite(array), np.abs(array), 0)
    return np.asarray(np.frexp(np.maximum(sizes, LEAST_SCALE))[1], np.int16)


def _reach(array: Array) -> Array:
    """For each element, the octave of the largest value that is of a kind with it.

    Two kinds have a gap between their sizes, or lie in different slices, as boxes and scores do.
    """
    octaves = _octaves(array)
    present = np.flatnonzero(np.bincount(octaves.reshape(-1)))
    tops = present[np.diff(present, append=np.inf) >= OCTAVES].astype(np.int16)
    reach = np.asarray(tops[np.searchsorted(tops, octaves)])
    for axis, size in enumerate(array.shape):
        if array.size >= size * LEAST_SLICE > 0:
            others = tuple(other for other in range(array.ndim) if other != axis)
            reach = np.minimum(reach, octaves.max(others, keepdims=True))
    return reach
