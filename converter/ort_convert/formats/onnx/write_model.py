"""Write a Model as ONNX: a list of pieces, with weights still where they lie.

Fields go out in the order of their numbers, which is how protobuf itself would write them.
"""

import struct
from collections.abc import Callable
from functools import lru_cache

from ort_convert.formats.onnx.field_numbers import (
    ATTRIBUTE,
    DIMENSION,
    ENTRY,
    GRAPH,
    MAP_TYPE,
    MODEL,
    NODE,
    OPSET,
    SEQUENCE_TYPE,
    SHAPE,
    SPARSE,
    TENSOR,
    TENSOR_TYPE,
    TYPE,
    VALUE,
)
from ort_convert.formats.onnx.fields import (
    FIXED32,
    bytes_field,
    message_field,
    number_field,
    optional_text_field,
    tag_of,
    text_field,
    varint,
)
from ort_convert.formats.onnx.numbers import unpack_ints
from ort_convert.graph.elements import STRING
from ort_convert.graph.model import Attribute, Graph, Kind, Model, Node, SparseTensor, Tensor
from ort_convert.graph.streams.payloads import Payload
from ort_convert.graph.value_types import Dimension, MapType, SequenceType, TensorType, ValueType

FLOAT_TAG = varint(tag_of(ATTRIBUTE.f, FIXED32))
FLOATS_TAG = varint(tag_of(ATTRIBUTE.floats, FIXED32))


def write_model(model: Model) -> list[Payload]:
    head = [
        number_field(MODEL.ir_version, model.ir_version),
        optional_text_field(MODEL.producer_name, model.producer_name),
        optional_text_field(MODEL.producer_version, model.producer_version),
        optional_text_field(MODEL.domain, model.domain),
        number_field(MODEL.model_version, model.model_version) if model.model_version else b"",
        optional_text_field(MODEL.doc_string, model.doc_string),
    ]
    opsets = [
        text_field(OPSET.domain, d) + number_field(OPSET.version, v)
        for d, v in model.opsets.items()
    ]
    metadata = [
        text_field(ENTRY.key, key) + text_field(ENTRY.value, value) for key, value in model.metadata
    ]
    return [
        *head,
        *message_field(MODEL.graph, write_graph(model.graph, model.graph_doc_string)),
        *(bytes_field(MODEL.opset_import, opset) for opset in opsets),
        *(bytes_field(MODEL.metadata_props, entry) for entry in metadata),
    ]


def write_graph(graph: Graph, doc_string: str = "") -> list[Payload]:
    pieces: list[Payload] = []
    attributes = lru_cache(None)(write_attribute)
    for node in graph.nodes:
        pieces += message_field(GRAPH.node, write_node(node, attributes))
    pieces.append(text_field(GRAPH.name, graph.name))
    for tensor in graph.initializers:
        pieces += message_field(GRAPH.initializer, write_tensor(tensor))
    pieces.append(optional_text_field(GRAPH.doc_string, doc_string))
    ends = {*graph.inputs, *graph.outputs}
    inner = [name for name in graph.types if name not in ends]
    listed = {GRAPH.input: graph.inputs, GRAPH.output: graph.outputs, GRAPH.value_info: inner}
    for number, names in listed.items():
        for name in names:
            typed = (
                bytes_field(VALUE.type, write_type(graph.types[name]))
                if name in graph.types
                else b""
            )
            pieces.append(bytes_field(number, text_field(VALUE.name, name) + typed))
    for sparse in graph.sparse_initializers:
        pieces += message_field(GRAPH.sparse_initializer, write_sparse_tensor(sparse))
    return pieces


def write_attribute(attribute: Attribute) -> list[Payload]:
    kind, value = attribute.kind, attribute.value
    pieces: list[Payload] = [text_field(ATTRIBUTE.name, attribute.name)]
    if kind == Kind.FLOAT:
        pieces.append(FLOAT_TAG + struct.pack("<f", value))
    elif kind == Kind.INT:
        pieces.append(number_field(ATTRIBUTE.i, value))
    elif kind == Kind.STRING:
        pieces.append(text_field(ATTRIBUTE.s, value))
    elif kind == Kind.TENSOR:
        pieces += message_field(ATTRIBUTE.t, write_tensor(value))
    elif kind == Kind.GRAPH:
        pieces += message_field(ATTRIBUTE.g, write_graph(value))
    elif kind == Kind.FLOATS:
        pieces.append(b"".join([FLOATS_TAG + value[at : at + 4] for at in range(0, len(value), 4)]))
    elif kind == Kind.INTS:
        pieces.append(
            b"".join([number_field(ATTRIBUTE.ints, number) for number in unpack_ints(value)])
        )
    elif kind == Kind.STRINGS:
        pieces.append(b"".join([text_field(ATTRIBUTE.strings, text) for text in value]))
    elif kind == Kind.TENSORS:
        for tensor in value:
            pieces += message_field(ATTRIBUTE.tensors, write_tensor(tensor))
    pieces.append(
        optional_text_field(ATTRIBUTE.doc_string, attribute.doc_string)
        + number_field(ATTRIBUTE.type, kind)
    )
    if kind == Kind.SPARSE_TENSOR:
        pieces += message_field(ATTRIBUTE.sparse_tensor, write_sparse_tensor(value))
    return message_field(NODE.attribute, pieces)


def write_node(
    node: Node, attributes: Callable[[Attribute], list[Payload]] = write_attribute
) -> list[Payload]:
    operation = node.operation
    head = [text_field(NODE.input, name) for name in node.inputs]
    head += [text_field(NODE.output, name) for name in node.outputs]
    head += [optional_text_field(NODE.name, node.name), text_field(NODE.op_type, operation.op_type)]
    pieces: list[Payload] = [b"".join(head)]
    for attribute in operation.attributes:
        pieces += attributes(attribute)
    pieces.append(
        optional_text_field(NODE.doc_string, node.doc_string)
        + optional_text_field(NODE.domain, operation.domain)
    )
    return pieces


def write_tensor(tensor: Tensor) -> list[Payload]:
    head = [number_field(TENSOR.dims, dim) for dim in tensor.dims] + [
        number_field(TENSOR.data_type, tensor.element)
    ]
    head += [text_field(TENSOR.string_data, text) for text in tensor.strings]
    head.append(optional_text_field(TENSOR.name, tensor.name))
    data = [] if tensor.element == STRING else message_field(TENSOR.raw_data, [tensor.payload])
    return [b"".join(head), *data, optional_text_field(TENSOR.doc_string, tensor.doc_string)]


def write_sparse_tensor(sparse: SparseTensor) -> list[Payload]:
    return [
        *message_field(SPARSE.values, write_tensor(sparse.values)),
        *message_field(SPARSE.indices, write_tensor(sparse.indices)),
        *(number_field(SPARSE.dims, dim) for dim in sparse.dims),
    ]


@lru_cache(4096)
def write_type(value_type: ValueType) -> bytes:
    if isinstance(value_type, SequenceType):
        value = bytes_field(
            TYPE.sequence_type, bytes_field(SEQUENCE_TYPE.elem_type, write_type(value_type.item))
        )
    elif isinstance(value_type, MapType):
        entry = number_field(MAP_TYPE.key_type, value_type.key) + bytes_field(
            MAP_TYPE.value_type, write_type(value_type.value)
        )
        value = bytes_field(TYPE.map_type, entry)
    else:
        assert isinstance(value_type, TensorType), "unstorable types are refused before this"
        tensor = number_field(TENSOR_TYPE.elem_type, value_type.element)
        if value_type.shape is not None:
            meanings = value_type.dim_denotations or [""] * len(value_type.shape)
            tensor += bytes_field(
                TENSOR_TYPE.shape, b"".join(map(_write_dimension, value_type.shape, meanings))
            )
        value = bytes_field(TYPE.tensor_type, tensor)
    return value + optional_text_field(TYPE.denotation, value_type.denotation)


def _write_dimension(dim: Dimension, denotation: str) -> bytes:
    size = (
        number_field(DIMENSION.dim_value, dim)
        if isinstance(dim, int)
        else optional_text_field(DIMENSION.dim_param, dim or "")
    )
    return bytes_field(SHAPE.dim, size + optional_text_field(DIMENSION.denotation, denotation))
