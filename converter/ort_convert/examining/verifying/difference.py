"""Compare two ONNX files field by field, as protobuf reads them, with weights streamed."""

import math
import struct
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

import onnx

from ort_convert.errors import attribute_place, item_place, join_places, quote
from ort_convert.examining.verifying.tensor_difference import DATA_FIELDS, tensor_differences
from ort_convert.formats.onnx.fields import (
    MAX_DEPTH,
    Span,
    malformed,
)
from ort_convert.formats.onnx.raw_message import UNKNOWN, RawMessage, is_repeated
from ort_convert.formats.onnx.read_tensors import TensorReader
from ort_convert.formats.storage.external import SideFiles
from ort_convert.graph.streams.payloads import (
    checksum,
    same_bytes,
)
from ort_convert.graph.streams.source import Source
from ort_convert.results import Difference


def compare(left: Source, right: Source, has_external_data: bool) -> list[Difference]:
    """Both files must have passed `read_onnx`, which refuses what is malformed."""
    return list(_Comparison(has_external_data).messages(_root(left), _root(right), "", "", 0))


def _root(source: Source) -> RawMessage:
    tensors = TensorReader(source, SideFiles(source.path))
    return RawMessage(tensors, [Span(0, source.size)], onnx.ModelProto.DESCRIPTOR)


class _Comparison:
    def __init__(self, has_external_data: bool) -> None:
        self._has_external_data = has_external_data  # Then equal bytes may still hide a change.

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
            yield from tensor_differences(left, right, here)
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
                lists = (
                    [m.child([s], field) for s in spans]
                    for m, spans in ((left, first), (right, second))
                )
                yield from self._lists(next(lists), next(lists), place, name, depth)
            elif first and second:
                inner = (
                    "graph."
                    if field.message_type.name == "GraphProto" and name == "g"
                    else name + "."
                )
                children = (left.child(first, field), right.child(second, field))
                yield from self.messages(*children, place, inner, depth + 1)
            elif first or second:
                yield _only_in(bool(first), join_places(place, name))

    def _lists(
        self, left: list[RawMessage], right: list[RawMessage], place: str, field: str, depth: int
    ) -> Iterator[Difference]:
        for first, second in _pairs(left, right):
            index, item = (
                (first, left[first]) if first is not None else (second or 0, right[second or 0])
            )
            is_pair = first is not None and second is not None
            inner = (
                list(self.messages(item, right[second or 0], "", "", depth + 1)) if is_pair else []
            )
            if is_pair and not inner:
                continue
            name = item.name()
            step = attribute_place(name) if field == "attribute" else item_place(field, index, name)
            here = join_places(place, step)
            if not is_pair:
                yield _only_in(first is not None, here)
            for found in inner:
                path = join_places(here, "" if found.path == "model" else found.path)
                yield Difference(
                    path, found.description, found.differing_elements, found.largest_error
                )


def _pairs(
    left: list[RawMessage], right: list[RawMessage]
) -> Iterator[tuple[int | None, int | None]]:
    """Pair by position. In lists of different length, line the equal items up first."""
    if len(left) == len(right):
        yield from ((index, index) for index in range(len(left)))
        return
    left_keys, right_keys = [
        [item.name() or checksum(item.chunks(item.spans)) for item in side]
        for side in (left, right)
    ]
    for _, a, a_end, b, b_end in SequenceMatcher(None, left_keys, right_keys).get_opcodes():
        yield from zip_longest(range(a, a_end), range(b, b_end))


def _only_in(is_first: bool, path: str) -> Difference:
    return Difference(path, f"only in the {'first' if is_first else 'second'} model")


def _scalars(left: list[Any], right: list[Any], field: Any, path: str) -> Iterator[Difference]:
    if not is_repeated(field):
        left, right = left[-1:], right[-1:]
    if left == right:
        return
    if not is_repeated(field):
        ours, theirs = [_show(side[0]) if side else "absent" for side in (left, right)]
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
