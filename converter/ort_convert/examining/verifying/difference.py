"""Compare two ONNX files field by field, as protobuf reads them, with weights streamed."""

import math
import struct
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx

from ort_convert.errors import InvalidModelError, attribute_place, item_place, join_places, quote
from ort_convert.findings import Difference
from ort_convert.formats.onnx.arrays import elements_of, largest_error
from ort_convert.formats.onnx.fields import MAX_DEPTH, Span, malformed
from ort_convert.formats.onnx.raw_message import UNKNOWN, RawMessage, is_repeated
from ort_convert.formats.onnx.read_tensors import TYPED_FIELDS, TensorReader
from ort_convert.formats.storage.external import SideFiles
from ort_convert.graph.elements import ELEMENTS, STRING
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams import payloads
from ort_convert.graph.streams.payloads import checksum, chunks_of, even_chunks, same_bytes
from ort_convert.graph.streams.source import Source
from ort_convert.target.checks.tensors import check_payload

DATA_FIELDS = {"raw_data", "string_data", *TYPED_FIELDS}
CHUNK_BYTES = 3 << 17  # A chunk holds whole elements of every type, six-bit ones too.


def compare(left: Source, right: Source, has_external_data: bool) -> list[Difference]:
    """Both files must have passed `read_onnx`, which refuses what is malformed."""
    return list(_FieldComparer(has_external_data).messages(_root(left), _root(right), "", "", 0))


def _root(source: Source) -> RawMessage:
    tensors = TensorReader(source, SideFiles(source.path))
    return RawMessage(tensors, [Span(0, source.size)], onnx.ModelProto.DESCRIPTOR)


class _FieldComparer:
    def __init__(self, has_external_data: bool) -> None:
        self._has_external_data = has_external_data  # Side files can differ under equal bytes.

    def messages(
        self, left: RawMessage, right: RawMessage, place: str, prefix: str, depth: int
    ) -> Iterator[Difference]:
        """`place` is the last named part on the way here, and `prefix` the fields after it."""
        if depth > MAX_DEPTH:
            raise malformed(left.spans[0].start, "messages nested too deeply")
        is_same = same_bytes(left.chunks(left.spans), right.chunks(right.spans))
        if is_same and not self._has_external_data:
            return
        ours, theirs = left.by_number(), right.by_number()
        here = join_places(place, prefix.rstrip(".")) or "model"
        is_tensor = left.descriptor.name == "TensorProto"
        if is_tensor:
            yield from _tensor_differences(left, right, here)
        for number in sorted(ours.keys() | theirs.keys()):
            first, second = ours[number], theirs[number]
            if number == UNKNOWN:
                if not same_bytes(left.chunks(first), right.chunks(second)):
                    yield Difference(here, "the fields that onnx does not know differ")
                continue
            field = left.descriptor.fields_by_number[number]
            name = prefix + field.name
            if is_tensor and field.name in DATA_FIELDS:
                continue
            if field.message_type is None:
                values = (left.scalars(first, field), right.scalars(second, field))
                # An attribute's value needs no name beyond the attribute's.
                is_value = left.descriptor.name == "AttributeProto" and 2 <= number <= 9
                yield from _scalars(*values, field, here if is_value else join_places(place, name))
            elif is_repeated(field):
                items = [left.child([span], field) for span in first]
                others = [right.child([span], field) for span in second]
                yield from self._lists(items, others, place, name, depth)
            elif first and second:
                inner = "graph." if name == "g" else f"{name}."
                children = (left.child(first, field), right.child(second, field))
                yield from self.messages(*children, place, inner, depth + 1)
            elif first or second:
                yield _only_in(bool(first), join_places(place, name))

    def _lists(
        self, left: list[RawMessage], right: list[RawMessage], place: str, field: str, depth: int
    ) -> Iterator[Difference]:
        for first, second in _aligned(left, right):
            index, item = (first, left[first]) if first >= 0 else (second, right[second])
            if first >= 0 and second >= 0:
                differences = list(self.messages(item, right[second], "", "", depth + 1))
            else:
                differences = [_only_in(first >= 0, "")]
            name = item.name() if differences else ""
            step = attribute_place(name) if field == "attribute" else item_place(field, index, name)
            for found in differences:
                inner = "" if found.path == "model" else found.path
                yield replace(found, path=join_places(place, step, inner))


def _aligned(left: list[RawMessage], right: list[RawMessage]) -> Iterator[tuple[int, int]]:
    """Pairs of positions, with -1 for none. Lists of different lengths line up by equal items."""
    if len(left) == len(right):
        yield from ((index, index) for index in range(len(left)))
        return
    left_keys, right_keys = [
        [item.name() or checksum(item.chunks(item.spans)) for item in side]
        for side in (left, right)
    ]
    for _, a, a_end, b, b_end in SequenceMatcher(None, left_keys, right_keys).get_opcodes():
        yield from zip_longest(range(a, a_end), range(b, b_end), fillvalue=-1)


def _only_in(is_first: bool, path: str) -> Difference:
    return Difference(path, f"only in the {'first' if is_first else 'second'} model")


def _scalars(left: list[Any], right: list[Any], field: Any, path: str) -> Iterator[Difference]:
    """Protobuf keeps only the last value of a field that is not repeated."""
    if left == right or (not is_repeated(field) and left[-1:] == right[-1:]):
        return
    if not is_repeated(field):
        ours, theirs = [_show(side[-1]) if side else "absent" for side in (left, right)]
        yield Difference(path, f"{ours} against {theirs}")
    elif max(len(left), len(right)) <= 8:
        ours, theirs = [", ".join(map(_show, side)) for side in (left, right)]
        yield Difference(path, f"[{ours}] against [{theirs}]")
    elif len(left) != len(right):
        yield Difference(path, f"{len(left):,} items against {len(right):,}")
    else:
        unequal = [index for index, item in enumerate(left) if item != right[index]]
        first = f"{_show(left[unequal[0]])} against {_show(right[unequal[0]])} at {unequal[0]}"
        yield Difference(path, f"{len(unequal):,} of {len(left):,} items differ, first {first}")


def _show(value: str | int | bytes) -> str:
    if not isinstance(value, bytes):
        return quote(value) if isinstance(value, str) else str(value)
    (number,) = struct.unpack("<f" if len(value) == 4 else "<d", value)
    return f"nan(0x{value[::-1].hex()})" if math.isnan(number) else f"{number:.9g}"


def _tensor_differences(left: RawMessage, right: RawMessage, path: str) -> Iterator[Difference]:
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
            cause = "the same elements, stored differently" if is_alike else "the data differs"
            yield Difference(path, cause)
            return


def _is_whole(tensor: Tensor) -> bool:
    if isinstance(tensor.payload, payloads.Unavailable):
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
    sides = (even_chunks(chunks_of(side.payload), CHUNK_BYTES) for side in (left, right))
    for ours, theirs in zip(*sides, strict=True):
        size = min(remaining, len(ours) * 8 // ELEMENTS[left.element].bits)
        remaining -= size
        if ours != theirs:
            a, b = (elements_of(chunk, left.element, size) for chunk in (ours, theirs))
            unequal = (a.view(np.uint8) != b.view(np.uint8)).reshape(size, -1).any(axis=1)
            count += int(unequal.sum())
            largest = max(largest, largest_error(a[unequal], b[unequal]))
    return count, largest
