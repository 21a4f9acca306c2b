"""Read an ONNX file without its weights, or parse one whole into memory."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx
from google.protobuf.message import Message

from ort_convert.errors import InvalidModelError, UnsupportedModelError, quote
from ort_convert.formats.onnx.protos import as_text, byte_count, external_entries, parse
from ort_convert.formats.onnx.read_model import ModelReader
from ort_convert.formats.onnx.source_map import SourceMap
from ort_convert.formats.storage.external import SideFiles
from ort_convert.formats.supplement.restore import StoredSideFile
from ort_convert.graph.model import OnnxModel
from ort_convert.graph.streams.payloads import SIZE_LIMIT, Stream, read_all
from ort_convert.graph.streams.source import Source


class OnnxFile(NamedTuple):
    model: OnnxModel
    source_map: SourceMap


def read_onnx(source: Source) -> OnnxFile:
    if source.size > SIZE_LIMIT:
        raise UnsupportedModelError(
            f"the file has {source.size:,} bytes, and both formats end at 2 GiB. Quantise or "
            "split the model."
        )
    reader = ModelReader(source, SideFiles(source.path))
    return OnnxFile(reader.model(), reader.map)


def parse_inlining(data: bytes, side_files: list[StoredSideFile]) -> onnx.ModelProto:
    """Parse a model and put its external data into its tensors, as `onnx.load` does."""
    model = parse(onnx.ModelProto, data, 0)
    ranges: dict[tuple[str, int], list[Stream]] = {}
    for side_file in side_files:
        for offset, stored in side_file.ranges:
            ranges.setdefault((side_file.location, offset), []).append(stored)
    inlined = []
    for tensor in _external_tensors(model) if side_files else ():
        entries = external_entries(tensor)
        offset, length = (byte_count(entries, key) for key in ("offset", "length"))
        found = [
            stored
            for stored in ranges.get((entries.get("location", ""), offset), [])
            if length in (0, stored.length)
        ]
        if not found:
            raise InvalidModelError(
                f"the supplement lacks the data of {quote(as_text(tensor.name))}. Run `strip`, "
                "then `to-onnx`."
            )
        inlined.append((tensor, found[0]))
    if (size := len(data) + sum(stored.length for _, stored in inlined)) > SIZE_LIMIT:
        raise UnsupportedModelError(
            f"with its external data inlined the model has {size:,} bytes, and protobuf ends at "
            "2 GiB. Use `to_onnx`, which keeps the side files."
        )
    for tensor, stored in inlined:
        tensor.raw_data = read_all(stored)
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return model


def _external_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _external_tensors(child)
