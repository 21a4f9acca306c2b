"""The numpy type of each element type."""

from functools import cache
from typing import Any

import numpy as np
import onnx

from ort_convert.graph.elements import ELEMENTS

# For these, an older onnx answers with a wider type or not at all.
ML_DTYPES = {
    "bfloat16": "bfloat16",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2",
    "float8e5m2fnuz": "float8_e5m2fnuz",
    "float8e8m0": "float8_e8m0fnu",
    "float6e2m3": "float6_e2m3fn",
    "float6e3m2": "float6_e3m2fn",
    "float4e2m1": "float4_e2m1fn",
    "uint4": "uint4",
    "int4": "int4",
    "uint2": "uint2",
    "int2": "int2",
}


@cache
def dtype_of(element: int) -> np.dtype[Any]:
    if name := ML_DTYPES.get(ELEMENTS[element].name):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element))
