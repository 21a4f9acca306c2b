"""The parts of an output that its largest values dwarf, as a mask of -1e9 does the logits.

A limit that follows the largest value would pass anything there, so each is also judged alone.
"""

import numpy as np

from ort_convert.onnx_format.arrays import Array
from ort_convert.verifying.running import magnitude

Band = list[Array]  # For each array of an output, which of its elements belong.
OCTAVES = 4  # How far apart two sizes are, in powers of two, if one dwarfs the other.
LEAST_SCALE = 1.0  # Smaller values are mostly what is left when larger ones cancel.
LEAST_SLICE = 8  # Fewer elements may all be small by chance.


def dwarfed_bands(arrays: list[Array]) -> list[Band]:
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


def within(band: Band, arrays: list[Array]) -> list[Array]:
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
