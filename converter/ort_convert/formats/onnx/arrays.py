"""Raw tensor data as numpy arrays, and how far two arrays lie apart."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from ort_convert.graph.elements import ELEMENTS

Array = np.ndarray[Any, Any]

# The other types have the same name in ONNX and in numpy or ml_dtypes.
NUMPY_NAMES = {
    "float": "float32",
    "string": "object",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2",
    "float8e5m2fnuz": "float8_e5m2fnuz",
    "float8e8m0": "float8_e8m0fnu",
    "float6e2m3": "float6_e2m3fn",
    "float6e3m2": "float6_e3m2fn",
    "float4e2m1": "float4_e2m1fn",
}


@cache
def dtype_of(element: int) -> np.dtype[Any]:
    name = NUMPY_NAMES.get(ELEMENTS[element].name, ELEMENTS[element].name)
    return np.dtype(getattr(ml_dtypes, name, name))


def elements_of(data: Any, element: int, count: int) -> Array:
    """A flat array over raw data: a view, unless several elements share a byte."""
    bits = ELEMENTS[element].bits
    if bits >= 8:
        return np.frombuffer(data, dtype_of(element), count)
    stream = np.unpackbits(np.frombuffer(data, np.uint8), count=count * bits, bitorder="little")
    codes = np.packbits(stream.reshape(count, bits), axis=1, bitorder="little")
    return codes.reshape(count).view(dtype_of(element))


def largest_error(left: Array, right: Array) -> float:
    """The largest absolute difference. It is infinite where only one side is NaN."""
    if left.dtype.kind in "iu" and left.dtype.itemsize == 8:  # Too wide for float64 to subtract.
        distances = np.maximum(left, right) - np.minimum(left, right)
        return float(distances.view(np.uint64).max(initial=0))
    wide = np.complex128 if left.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        left, right = left.astype(wide), right.astype(wide)
        is_equal = (left == right) | (np.isnan(left) & np.isnan(right))
        errors = np.where(is_equal, 0, np.abs(left - right))
    return float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))
