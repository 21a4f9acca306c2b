"""The inputs that a user gives, in the form that the runtime reads."""

import zlib
from collections.abc import Mapping
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.lib.npyio import NpzFile

from ort_convert.errors import ConvertError
from ort_convert.streams.source import StrPath

NOT_ARRAYS = (
    "not an .npz file of plain arrays. Save them with numpy.savez, under the inputs' names."
)


def read_given(inputs: Mapping[str, Any] | StrPath) -> dict[str, Any]:
    values = inputs if isinstance(inputs, Mapping) else _read_npz(inputs)
    return {name: _native(value) for name, value in values.items()}


def _read_npz(path: StrPath) -> dict[str, Any]:
    try:
        with open(path, "rb") as file, NpzFile(file) as archive:
            arrays = dict(archive)
    except (BadZipFile, zlib.error, ValueError, EOFError):
        raise ConvertError(NOT_ARRAYS, str(path)) from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ConvertError(NOT_ARRAYS, str(path))
    return arrays


def _native(value: Any) -> Any:
    """The runtime takes an array's bytes as they lie, whatever order its type states."""
    if isinstance(value, list):
        return list(map(_native, value))
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value
