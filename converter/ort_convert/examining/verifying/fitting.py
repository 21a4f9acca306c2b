"""Give a user's array the type and the batch axis of its input, where its meaning is clear."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_convert.errors import ConvertError, quote
from ort_convert.formats.onnx.arrays import Array
from ort_convert.formats.onnx.dtypes import dtype_of
from ort_convert.graph.elements import BFLOAT16, STRING
from ort_convert.graph.value_types import (
    Dimension,
    SequenceType,
    TensorType,
    ValueType,
    describe_type,
)


def fitted(name: str, value: Any, kind: ValueType | None) -> tuple[Any, list[str]]:
    """The value as the runtime takes it, and a sentence for each change."""
    if isinstance(kind, SequenceType) and isinstance(value, list):
        # The runtime does not hold the items of a sequence to their declared shape.
        item = kind.item._replace(shape=None) if isinstance(kind.item, TensorType) else kind.item
        items = [fitted(name, each, item) for each in value]
        return [each for each, _ in items], [change for _, changes in items for change in changes]
    is_array = isinstance(value, np.ndarray | np.generic | list | tuple | int | float | str)
    if not (is_array and isinstance(kind, TensorType) and kind.element in range(1, BFLOAT16)):
        return value, []
    try:
        given = np.asarray(value)
        array = _with_batch(_as_element(given, kind.element), kind.shape)
    except ValueError as error:
        raise ConvertError(f"input {quote(name)} is {describe_type(kind)}, but {error}.") from None
    changes = []
    if given.dtype.name != array.dtype.name:
        changes.append(f"Input {quote(name)} was converted from {given.dtype} to {array.dtype}.")
    if given.ndim != array.ndim:
        changes.append(f"Input {quote(name)} was given its batch axis.")
    return array, changes


def _as_element(array: Array, element: int) -> Array:
    """Floats may be rounded. Other conversions must keep each value."""
    wanted = dtype_of(element)
    if (array.dtype.kind in "OUS") != (element == STRING):
        raise ValueError(f"the array holds {'numbers' if element == STRING else 'no numbers'}")
    if element == STRING or array.dtype == wanted:
        return array
    if array.dtype.kind not in "fiub":
        raise ValueError(f"the array has the type {array.dtype}")
    if array.dtype == np.uint8 and wanted.kind == "f" and array.max(initial=0) > 1:
        raise ValueError("the array is uint8, as raw pixels are. Scale them as your app does")
    with np.errstate(all="ignore"):
        converted = array.astype(wanted)  # This also settles the byte order.
    if array.dtype.kind == wanted.kind == "f":
        is_lost = np.isfinite(array) != np.isfinite(converted)
    else:
        is_lost = (converted != array) | (converted.astype(array.dtype) != array)
    if is_lost.any():
        raise ValueError(f"the array of {array.dtype} holds {array[is_lost].flat[0]}")
    return converted


def _with_batch(array: Array, dims: Sequence[Dimension] | None) -> Array:
    if not dims:  # The runtime takes any shape for a scalar.
        return array
    shape = list(array.shape)
    if len(shape) == len(dims) - 1:
        named = (axis for axis, dim in enumerate(dims) if "batch" in str(dim).lower())
        shape.insert(next(named, 0), 1)
    pairs = zip(dims, shape, strict=False)
    if len(shape) != len(dims) or any(isinstance(dim, int) and dim != size for dim, size in pairs):
        raise ValueError(f"the array has the shape {list(array.shape)}")
    return array.reshape(shape)
