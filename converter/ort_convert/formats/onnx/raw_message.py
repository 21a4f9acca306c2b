"""Any ONNX message, field by field, where it lies in its file."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from google.protobuf.descriptor import FieldDescriptor

from ort_convert.formats.onnx.fields import DELIMITED, FIXED32, VARINT, Span, fields, read_varint
from ort_convert.formats.onnx.read_tensors import TensorReader
from ort_convert.formats.onnx.tags import tag_of
from ort_convert.graph.model import TEXT_ERRORS
from ort_convert.graph.streams.payloads import FileRange

UNKNOWN = 0  # No field has this number, so it collects those that the schema lacks.


class RawMessage(NamedTuple):
    """A message in a file. Protobuf merges several spans into one."""

    tensors: TensorReader
    spans: list[Span]
    descriptor: Any

    def chunks(self, spans: Sequence[Span]) -> Iterator[bytes]:
        for start, end in spans:
            yield from FileRange(self.tensors.source, start, end - start).chunks()

    def by_number(self) -> dict[int, list[Span]]:
        found = defaultdict(list)
        for tag, whole, start, end in fields(self.tensors.source, self.spans):
            field = self.descriptor.fields_by_number.get(tag >> 3)
            is_packed = field and is_repeated(field) and tag & 7 == DELIMITED
            if is_packed or (field and tag == tag_of(field)):
                found[tag >> 3].append(Span(start, end))
            else:
                found[UNKNOWN].append(Span(whole, end))
        return found

    def child(self, spans: list[Span], field: Any) -> "RawMessage":
        return RawMessage(self.tensors, spans, field.message_type)

    def name(self) -> str:
        named = self.descriptor.fields_by_name
        field = named.get("name") or named.get("key")
        spans = self.by_number()[field.number] if field else []
        return self.scalars(spans[-1:], field)[0] if spans else ""

    def scalars(self, spans: list[Span], field: Any) -> list[Any]:
        """Strings as text, integers as such, and floats as their bytes, to compare by bits."""
        parts = [self.tensors.source.read(start, end - start) for start, end in spans]
        wire_type = tag_of(field) & 7
        if wire_type == DELIMITED:
            return [part.decode("utf-8", TEXT_ERRORS) for part in parts]
        data = b"".join(parts)
        if wire_type != VARINT:
            width = 4 if wire_type == FIXED32 else 8
            return [data[at : at + width] for at in range(0, len(data), width)]
        bits = 64 if field.type == FieldDescriptor.TYPE_INT64 else 32
        numbers, at = [], 0
        while at < len(data):
            number, at = read_varint(data, at)
            numbers.append((number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1))
        return numbers


def is_repeated(field: Any) -> bool:
    return isinstance(field.default_value, list)  # This holds in every version of protobuf.
