"""Read a TensorProto's description and note where its numbers lie, without reading them."""

from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np
import onnx

from ort_convert.errors import ConvertError, InvalidModelError, quote
from ort_convert.formats.onnx import numbers
from ort_convert.formats.onnx.fields import DELIMITED, VARINT, Span, fields
from ort_convert.formats.onnx.numbers import NumberEncoding, Varints
from ort_convert.formats.onnx.protos import as_text, byte_count, external_entries, parse
from ort_convert.formats.onnx.source_map import NumberRun, SourceMap
from ort_convert.formats.onnx.tags import SPARSE, TENSOR
from ort_convert.graph.elements import BOOL, ELEMENTS, STRING
from ort_convert.graph.model import MAX_RANK, TEXT_ERRORS, SparseTensor, Tensor
from ort_convert.graph.streams.payloads import FileRange, Payload, Unavailable, read_all
from ort_convert.graph.streams.source import SideFile, Source

TYPED_FIELDS = {element.field for element in ELEMENTS.values()}
# Per field that holds numbers: its tag if each number stands alone, and if they are packed.
NUMBER_TAGS = {
    name: (tag, tag & ~7 | DELIMITED) for name, tag in vars(TENSOR).items() if name in TYPED_FIELDS
}
TENSOR_PARTS = {TENSOR.name, TENSOR.raw_data}.union(*NUMBER_TAGS.values())

FindSideFile = Callable[[str], SideFile]
Parts = dict[int, list[Span]]  # The values of some fields of a message, by tag.


class TensorReader:
    """Reads tensors and texts, and notes in `map` where their bytes lie."""

    def __init__(self, source: Source, find_side_file: FindSideFile | None) -> None:
        self.source = source
        self.map = SourceMap()
        self._find_side_file = find_side_file
        self._external_ranges: dict[tuple[SideFile, int, int], FileRange] = {}

    def text(self, start: int, end: int) -> str:
        text = self.source.read(start, end - start).decode("utf-8", TEXT_ERRORS)
        self.map.string_offsets.append(start)
        self.map.strings.append(text)
        return text

    def split(
        self, spans: list[Span], wanted: Collection[int], last: Collection[int] = ()
    ) -> tuple[Parts, bytes]:
        """Return the spans of the wanted fields, and the others' bytes for protobuf to parse.

        The walk ends at a tag in `last`: a list with a tag per element is long and leads nowhere.
        """
        parts: Parts = defaultdict(list)
        rest = []
        for tag, field, start, end in fields(self.source, spans):
            if tag in wanted:
                parts[tag].append(Span(start, end))
            elif tag in last:
                rest.append(self.source.read(field, spans[-1].end - field))
                break
            else:
                rest.append(self.source.read(field, end - field))
        return parts, b"".join(rest)

    def last_text(self, spans: list[Span]) -> str:
        """Of a field that occurs several times, protobuf takes the last."""
        return self.text(*spans[-1]) if spans else ""

    def tensor(self, spans: list[Span], inline: bool = False) -> Tensor:
        """With `inline` the numbers are read now, and count as part of the graph."""
        parts, rest = self.split(spans, TENSOR_PARTS)
        proto = parse(onnx.TensorProto, rest, spans[0].start)
        name = self.last_text(parts[TENSOR.name])
        element, dims, doc_string = proto.data_type, _dims(proto), as_text(proto.doc_string)
        if element == STRING or element not in ELEMENTS:
            strings = tuple([self.text(*span) for span in parts[TENSOR.string_data]])
            return Tensor(name, element, dims, b"", strings, doc_string)
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            payload = self._external(proto, Tensor(name, element, dims))
        else:
            payload = self._numbers(element, dims, parts, inline)
        return Tensor(name, element, dims, payload, (), doc_string)

    def sparse_tensor(self, spans: list[Span], inline: bool = False) -> SparseTensor:
        halves = (SPARSE.values, SPARSE.indices)
        parts, rest = self.split(spans, halves)
        proto = parse(onnx.SparseTensorProto, rest, spans[0].start)
        values, indices = (self.tensor(parts[tag] or [Span(0, 0)], inline) for tag in halves)
        return SparseTensor(values, indices, _dims(proto))

    def _numbers(self, element: int, dims: tuple[int, ...], parts: Parts, inline: bool) -> Payload:
        _, bits, field_name, signed = ELEMENTS[element]
        single, packed = NUMBER_TAGS[field_name]
        raw = parts[TENSOR.raw_data][-1:]
        spans = raw or sorted(parts[single] + parts[packed])
        if len(spans) == 1:
            encoded = FileRange(self.source, spans[0].start, spans[0].length)
        else:
            # Protobuf joins the values of a field that is unpacked or split. Few writers do that.
            joined = b"".join(self.source.read(start, end - start) for start, end in spans)
            encoded, inline = FileRange(Source.of_bytes(joined), 0, len(joined)), True
        payload: Payload = encoded
        encoding = numbers.VERBATIM
        if not raw and single & 7 == VARINT:
            encoding = NumberEncoding(
                max(1, bits // 8), numbers.SIGNED_VARINT if signed else numbers.UNSIGNED_VARINT
            )
            count = Tensor("", element, dims).expected_length // encoding.width
            payload = Varints(encoded, count, encoding, element == BOOL)
            if bits == 6:
                return _pack_six_bits(read_all(payload))
        if inline:
            return read_all(payload)
        self.map.data.append(NumberRun(encoded.offset, encoded.length, payload, encoding))
        return payload

    def _external(self, proto: onnx.TensorProto, tensor: Tensor) -> Payload:
        assert self._find_side_file, "onnx's own functions and defaults have no external data"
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
