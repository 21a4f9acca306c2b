"""Read onnx's small messages, which protobuf may parse: types, text and external data keys."""

from functools import lru_cache
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, TensorShapeProto, TypeProto

from ort_convert.formats.onnx.fields import malformed
from ort_convert.graph.model import TEXT_ERRORS, Graph, OnnxGraph
from ort_convert.graph.value_types import (
    Dimension,
    MapType,
    SequenceType,
    TensorType,
    UnstorableType,
    ValueType,
    type_name,
)

M = TypeVar("M", bound=Message)


def parse(message_class: type[M], data: bytes, offset: int) -> M:
    try:
        return message_class.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise malformed(offset, f"a damaged {message_class.__name__}") from None


def as_text(value: str | bytes) -> str:
    """Protobuf hands out bytes for a string field that is not UTF-8."""
    return value if isinstance(value, str) else value.decode("utf-8", TEXT_ERRORS)


def external_entries(tensor: TensorProto) -> dict[str, str]:
    return {as_text(entry.key): as_text(entry.value) for entry in tensor.external_data}


def byte_count(entries: dict[str, str], key: str) -> int:
    """An offset or length of external data: 0 if it is absent, -1 if it is no number."""
    text = entries.get(key, "0")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else -1


def read_type(proto: TypeProto) -> ValueType | None:
    """None where the message does not say what its elements are."""
    return _read_serialized_type(proto.SerializeToString())


@lru_cache(4096)
def _read_serialized_type(serialized: bytes) -> ValueType | None:
    proto = TypeProto.FromString(serialized)
    kind, denotation = proto.WhichOneof("value"), as_text(proto.denotation)
    if kind == "tensor_type":
        tensor = proto.tensor_type
        if not tensor.elem_type:
            return None
        dims = tensor.shape.dim
        shape = tuple(map(_read_dimension, dims)) if tensor.HasField("shape") else None
        meanings = tuple(as_text(dim.denotation) for dim in dims)
        return TensorType(tensor.elem_type, shape, denotation, meanings if any(meanings) else ())
    if kind == "sequence_type":
        item = read_type(proto.sequence_type.elem_type)
        return item and SequenceType(item, denotation)
    if kind == "map_type":
        value = read_type(proto.map_type.value_type)
        return value and MapType(proto.map_type.key_type, value, denotation)
    if kind == "optional_type":
        inner = read_type(proto.optional_type.elem_type)
        return UnstorableType(f"optional({type_name(inner) if inner else '?'})")
    if kind == "sparse_tensor_type":
        return UnstorableType("sparse_" + type_name(TensorType(proto.sparse_tensor_type.elem_type)))
    return UnstorableType("opaque") if kind else None


def _read_dimension(dim: TensorShapeProto.Dimension) -> Dimension:
    # Exporters write -1 for "unknown", but the memory planner would take two -1 to be equal.
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return as_text(dim.dim_param) or None


def declared_types(graph: Graph) -> dict[str, ValueType]:
    """Every type that an ONNX graph states, value_info included."""
    annotations = graph.annotations if isinstance(graph, OnnxGraph) else ()
    annotated = {as_text(value.name): read_type(value.type) for value in annotations}
    return {name: found for name, found in annotated.items() if found} | graph.types
