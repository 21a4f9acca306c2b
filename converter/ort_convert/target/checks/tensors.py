"""Check tensors against their shapes and the format, and read those of Constant nodes."""

from math import prod
from typing import Any

import numpy as np

from ort_convert.errors import InvalidModelError, LimitError, UnsupportedModelError
from ort_convert.formats.onnx.numbers import Varints, pack_floats, pack_ints
from ort_convert.graph.elements import ELEMENTS, FLOAT, INT64, LAST_STORABLE, STRING, element_name
from ort_convert.graph.model import Kind, Operation, SparseTensor, Tensor
from ort_convert.graph.streams.payloads import (
    SIZE_LIMIT,
    Unavailable,
    chunks_of,
    even_chunks,
    length_of,
)

REMEDY = "Export the model again."
FOUR_BIT_REMEDY = "If they are weights for DequantizeLinear, convert without --optimize none"


def check_payload(tensor: Tensor) -> None:
    """Raise unless the tensor's data is there and fits its shape."""
    payload = tensor.payload
    if isinstance(payload, Unavailable):
        raise payload.error
    if tensor.element not in ELEMENTS:
        raise InvalidModelError(f"unknown element type {tensor.element}. {REMEDY}")
    if tensor.dims and min(tensor.dims) < 0:
        raise InvalidModelError(f"the shape {list(tensor.dims)} is negative. {REMEDY}")
    if tensor.element == STRING:
        found, needed, unit = len(tensor.strings), tensor.element_count, "strings"
    elif isinstance(payload, Varints):
        needed = payload.length // payload.encoding.width
        found, unit = payload.count_elements(), "numbers"
    else:
        found, needed, unit = length_of(payload), tensor.expected_length, "bytes"
    if found != needed:
        raise InvalidModelError(
            f"the data has {found:,} {unit}, but {element_name(tensor.element)}"
            f"{list(tensor.dims)} needs {needed:,}. {REMEDY}"
        )


def check_tensor(tensor: Tensor | SparseTensor) -> None:
    """Raise unless the tensor is sound and the format can hold it."""
    values = tensor.values if isinstance(tensor, SparseTensor) else tensor
    check_payload(values)
    if values.element > LAST_STORABLE:
        is_four_bit = ELEMENTS[values.element].bits == 4
        remedy = FOUR_BIT_REMEDY if is_four_bit else "Store them in a wider type"
        raise UnsupportedModelError(
            f"the ORT format cannot hold tensors of type {element_name(values.element)}. "
            f"{remedy}, or ship the .onnx file."
        )
    if isinstance(tensor, SparseTensor):
        check_sparse_indices(tensor)
        if (size := values._replace(dims=tensor.dims).expected_length) > SIZE_LIMIT:
            raise LimitError(
                f"dense, the sparse tensor has {size:,} bytes, and the runtime refuses one beyond "
                "2 GiB. Split it."
            )


def check_sparse_indices(sparse: SparseTensor) -> None:
    """Raise unless each value has an index inside the shape. The check takes constant memory."""
    values, indices, dims = sparse
    check_payload(indices)
    if values.element == STRING:
        raise UnsupportedModelError("the runtime has no sparse strings. Store the tensor dense.")
    count = values.element_count
    is_integral = ELEMENTS[indices.element].signed
    if not is_integral or min(dims, default=0) < 0 or not 0 <= prod(dims) < 2**63:
        raise InvalidModelError(f"the sparse tensor's shape or index type is wrong. {REMEDY}")
    if indices.dims not in ((count,), (count, len(dims))):
        raise InvalidModelError(f"the sparse tensor's indices do not fit its values. {REMEDY}")
    bounds = np.array(dims if len(indices.dims) == 2 and dims else [prod(dims)])
    width = ELEMENTS[indices.element].bits // 8
    for chunk in even_chunks(chunks_of(indices.payload), width * len(bounds) << 14):
        rows = np.frombuffer(chunk, f"<i{width}").reshape(-1, len(bounds))
        if (rows < 0).any() or (rows >= bounds).any():
            raise InvalidModelError(f"a sparse index lies outside {list(dims)}. {REMEDY}")


def constant_tensor(operation: Operation) -> Tensor | SparseTensor:
    """The tensor that a Constant node gives. The runtime has no kernel for those."""
    forms = operation.attributes  # The runtime goes by the attribute's kind, not by its name.
    value: Any = forms[0].value if len(forms) == 1 else None
    if isinstance(value, Tensor | SparseTensor):
        return value
    match None if value is None else forms[0].kind:
        case Kind.FLOAT:
            return Tensor("", FLOAT, (), pack_floats([value]))
        case Kind.FLOATS:
            return Tensor("", FLOAT, (len(value) // 4,), value)
        case Kind.INT:
            return Tensor("", INT64, (), pack_ints([value]))
        case Kind.INTS:
            return Tensor("", INT64, (len(value) // 8,), value)
        case Kind.STRING:
            return Tensor("", STRING, (), strings=(value,))
        case Kind.STRINGS:
            return Tensor("", STRING, (len(value),), strings=tuple(value))
    raise InvalidModelError(f"Constant needs exactly one value attribute. {REMEDY}")
