"""Compare the data of two tensors, a chunk at a time."""

import math
from collections.abc import Iterator

import numpy as np

from ort_convert.errors import InvalidModelError
from ort_convert.formats.onnx.arrays import elements_of, largest_error
from ort_convert.formats.onnx.raw_message import RawMessage
from ort_convert.formats.onnx.read_tensors import TYPED_FIELDS
from ort_convert.graph.elements import ELEMENTS, STRING
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams.payloads import (
    Unavailable,
    chunks_of,
    even_chunks,
    same_bytes,
)
from ort_convert.results import Difference
from ort_convert.target.checks.tensors import check_payload

DATA_FIELDS = {"raw_data", "string_data", *TYPED_FIELDS}
COMPARED_AT_ONCE = 3 << 17  # Bytes. A whole number of elements of every type, six-bit ones too.


def tensor_differences(left: RawMessage, right: RawMessage, path: str) -> Iterator[Difference]:
    first, second = (side.tensors.tensor(side.spans) for side in (left, right))
    is_alike = first.type == second.type and _is_whole(first) and _is_whole(second)
    if is_alike:
        count, error = _differing_elements(first, second)
        if count:
            largest = "" if first.element == STRING else f", by at most {error:.6g}"
            description = f"{count:,} of {first.element_count:,} elements differ{largest}"
            is_number = first.element != STRING and math.isfinite(error)
            yield Difference(path, description, count, error if is_number else None)
            return
    ours, theirs = left.by_number(), right.by_number()
    for name in sorted(DATA_FIELDS):
        field = left.descriptor.fields_by_name[name]
        a, b = ours[field.number], theirs[field.number]
        if name == "string_data":
            is_same = left.scalars(a, field) == right.scalars(b, field)
        elif name == "raw_data":
            is_same = bool(a) == bool(b) and same_bytes(left.chunks(a[-1:]), right.chunks(b[-1:]))
        else:
            is_same = same_bytes(left.chunks(a), right.chunks(b))
        if not is_same:
            yield Difference(
                path, "the same elements, stored differently" if is_alike else "the data differs"
            )
            return


def _is_whole(tensor: Tensor) -> bool:
    if isinstance(tensor.payload, Unavailable):
        raise tensor.payload.error
    try:
        check_payload(tensor)
    except InvalidModelError:
        return False
    return True


def _differing_elements(left: Tensor, right: Tensor) -> tuple[int, float]:
    if left.element == STRING:
        return sum(a != b for a, b in zip(left.strings, right.strings, strict=True)), 0.0
    count, largest, remaining = 0, 0.0, left.element_count
    sides = (even_chunks(chunks_of(side.payload), COMPARED_AT_ONCE) for side in (left, right))
    for ours, theirs in zip(*sides, strict=True):
        size = min(remaining, len(ours) * 8 // ELEMENTS[left.element].bits)
        remaining -= size
        if ours != theirs:
            a, b = (elements_of(chunk, left.element, size) for chunk in (ours, theirs))
            unequal = (a.view(np.uint8) != b.view(np.uint8)).reshape(size, -1).any(axis=1)
            count += int(unequal.sum())
            largest = max(largest, largest_error(a[unequal], b[unequal]))
    return count, largest
