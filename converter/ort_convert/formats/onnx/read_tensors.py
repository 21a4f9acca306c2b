"""Read a TensorProto's description and note where its numbers lie, without reading them."""

from collections.abc import Callable

import numpy as np
import onnx

from ort_convert.errors import ConvertError, InvalidModelError, quote
from ort_convert.formats.onnx.field_numbers import (
    SPARSE,
    TENSOR,
)
from ort_convert.formats.onnx.fields import (
    FIXED32,
    FIXED64,
    VARINT,
    Span,
    delimited,
    fields,
    tag_of,
)
from ort_convert.formats.onnx.numbers import Varints
from ort_convert.formats.onnx.protos import as_text, byte_count, external_entries, parse
from ort_convert.formats.onnx.source_map import DataSite, SourceMap
from ort_convert.graph.elements import BOOL, ELEMENTS, STRING
from ort_convert.graph.model import MAX_RANK, TEXT_ERRORS, SparseTensor, Tensor
from ort_convert.graph.streams.payloads import (
    SIGNED_VARINT,
    UNSIGNED_VARINT,
    VERBATIM,
    FileRange,
    Payload,
    Spelling,
    Unavailable,
    read_all,
)
from ort_convert.graph.streams.source import SideFile, Source

NAME, STRING_DATA, RAW_DATA = map(delimited, (TENSOR.name, TENSOR.string_data, TENSOR.raw_data))
SPARSE_VALUES, SPARSE_INDICES = delimited(SPARSE.values), delimited(SPARSE.indices)
# Per typed field: its number, and the wire type of an element that is not packed.
TYPED_FIELDS = {
    "float_data": (TENSOR.float_data, FIXED32),
    "int32_data": (TENSOR.int32_data, VARINT),
    "int64_data": (TENSOR.int64_data, VARINT),
    "double_data": (TENSOR.double_data, FIXED64),
    "uint64_data": (TENSOR.uint64_data, VARINT),
}
NUMBER_TAGS = {RAW_DATA} | {
    tag for n, wire_type in TYPED_FIELDS.values() for tag in (delimited(n), tag_of(n, wire_type))
}

FindSideFile = Callable[[str], SideFile]


class TensorReader:
    def __init__(self, source: Source, find_side_file: FindSideFile) -> None:
        self.source = source
        self.map = SourceMap()
        self._find_side_file = find_side_file
        self._external_ranges: dict[tuple[SideFile, int, int], FileRange] = {}

    def text(self, start: int, end: int) -> str:
        text = self.source.read(start, end - start).decode("utf-8", TEXT_ERRORS)
        self.map.string_offsets.append(start)
        self.map.strings.append(text)
        return text

    def tensor(self, spans: list[Span], inline: bool = False) -> Tensor:
        """With `inline` the numbers are read now, and count as part of the graph."""
        name, strings, description = "", [], []
        numbers: dict[int, list[Span]] = {}
        for tag, field, start, end in fields(self.source, spans):
            if tag in NUMBER_TAGS:
                numbers.setdefault(tag >> 3, []).append(Span(start, end))
            elif tag == NAME:
                name = self.text(start, end)
            elif tag == STRING_DATA:
                strings.append(self.text(start, end))
            else:
                description.append(self.source.read(field, end - field))
        proto = parse(onnx.TensorProto, b"".join(description), spans[0].start)
        element, dims, doc_string = proto.data_type, _dims(proto), as_text(proto.doc_string)
        if element == STRING or element not in ELEMENTS:
            return Tensor(name, element, dims, b"", tuple(strings), doc_string)
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            payload = self._external(proto, Tensor(name, element, dims))
        else:
            payload = self._numbers(element, dims, numbers, inline)
        return Tensor(name, element, dims, payload, (), doc_string)

    def sparse_tensor(self, spans: list[Span], inline: bool = False) -> SparseTensor:
        parts: dict[int, list[Span]] = {SPARSE_VALUES: [], SPARSE_INDICES: []}
        description = []
        for tag, field, start, end in fields(self.source, spans):
            if tag in parts:
                parts[tag].append(Span(start, end))
            else:
                description.append(self.source.read(field, end - field))
        proto = parse(onnx.SparseTensorProto, b"".join(description), spans[0].start)
        values, indices = (self.tensor(part or [Span(0, 0)], inline) for part in parts.values())
        return SparseTensor(values, indices, _dims(proto))

    def _numbers(
        self, element: int, dims: tuple[int, ...], numbers: dict[int, list[Span]], inline: bool
    ) -> Payload:
        _, bits, field_name, signed = ELEMENTS[element]
        number, wire_type = TYPED_FIELDS[field_name]
        is_raw = TENSOR.raw_data in numbers
        spans = numbers[TENSOR.raw_data][-1:] if is_raw else numbers.get(number, [])
        if len(spans) == 1:
            encoded = FileRange(self.source, spans[0].start, spans[0].length)
        else:
            # Protobuf joins the values of a field that is unpacked or split. Few writers do that.
            joined = b"".join(self.source.read(start, end - start) for start, end in spans)
            encoded, inline = FileRange(Source.of_bytes(joined), 0, len(joined)), True
        payload: Payload = encoded
        spelling = VERBATIM
        if not is_raw and wire_type == VARINT:
            spelling = Spelling(max(1, bits // 8), SIGNED_VARINT if signed else UNSIGNED_VARINT)
            count = Tensor("", element, dims).expected_length // spelling.width
            payload = Varints(encoded, count, spelling, element == BOOL)
            if bits == 6:
                return _pack_six_bits(read_all(payload))
        if inline:
            return read_all(payload)
        self.map.data.append(DataSite(encoded.offset, encoded.length, payload, spelling))
        return payload

    def _external(self, proto: onnx.TensorProto, tensor: Tensor) -> Payload:
        entries = external_entries(proto)
        try:
            if "basepath" in entries:
                raise InvalidModelError(
                    'the external data has the key "basepath", which the runtime rejects. Load the '
                    "model with onnx, and save it again."
                )
            file = self._find_side_file(entries.get("location", ""))
            offset = _checked_count(entries, "offset")
            length = _checked_count(entries, "length") or max(0, tensor.expected_length)
            if offset + length > file.size:
                raise InvalidModelError(
                    f"the external data {quote(file.location)} has {file.size:,} bytes, too few "
                    f"for the range that starts at {offset:,}. Download or export it again."
                )
        except ConvertError as error:
            self.map.external_errors.append(error.within(f"tensor {quote(tensor.name)}"))
            return Unavailable(error)
        key = (file, offset, length)
        if key not in self._external_ranges:
            self._external_ranges[key] = FileRange(*key)
            self.map.external.setdefault(file, []).append(self._external_ranges[key])
        return self._external_ranges[key]


def _dims(proto: onnx.TensorProto | onnx.SparseTensorProto) -> tuple[int, ...]:
    dims = tuple(proto.dims[:])
    if len(dims) > MAX_RANK:
        raise InvalidModelError(f"a tensor has more than {MAX_RANK} dims. Export the model again.")
    return dims


def _checked_count(entries: dict[str, str], key: str) -> int:
    if (count := byte_count(entries, key)) < 0:
        raise InvalidModelError(
            f"the external data's {key} is {quote(entries[key])}, not a number. Export the model "
            "again."
        )
    return count


def _pack_six_bits(elements: bytes) -> bytes:
    """int32_data holds one six-bit float per number, where raw_data packs four in three bytes."""
    bits = np.unpackbits(np.frombuffer(elements, np.uint8)[:, None], axis=1, bitorder="little")
    return np.packbits(bits[:, :6], bitorder="little").tobytes()
