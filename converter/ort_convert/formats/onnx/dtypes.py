"""The numpy type of each element type."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from ort_convert.graph.elements import ELEMENTS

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
