"""Raw tensor data as numpy arrays, and how far two arrays lie apart."""

from typing import Any

import numpy as np

from ort_convert.formats.onnx.dtypes import dtype_of
from ort_convert.graph.elements import ELEMENTS

Array = np.ndarray[Any, Any]


def elements_of(data: Any, element: int, count: int) -> Array:
    """A flat array over raw data: a view, unless several elements share a byte."""
    bits = ELEMENTS[element].bits
    if bits >= 8:
        return np.frombuffer(data, dtype_of(element), count)
    stream = np.unpackbits(np.frombuffer(data, np.uint8), count=count * bits, bitorder="little")
    codes = np.packbits(stream.reshape(count, bits), axis=1, bitorder="little")
    return codes.reshape(count).view(dtype_of(element))


def largest_error(left: Array, right: Array) -> float:
    """Infinite where only one side is NaN."""
    if left.dtype.kind in "iu" and left.dtype.itemsize == 8:  # Too wide for float64 to subtract.
        return float(
            (np.maximum(left, right) - np.minimum(left, right)).view(np.uint64).max(initial=0)
        )
    wide = np.complex128 if left.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        left, right = left.astype(wide), right.astype(wide)
        is_equal = (left == right) | (np.isnan(left) & np.isnan(right))
        errors = np.where(is_equal, 0, np.abs(left - right))
    return float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))
