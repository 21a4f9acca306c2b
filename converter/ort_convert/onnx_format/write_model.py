"""Write a Model as ONNX: a list of pieces, with weights still where they lie.

Fields go out in the order of their numbers, which is how protobuf itself would write them.
"""

import struct
from collections.abc import Callable
from functools import lru_cache

from ort_convert.graph.elements import STRING
from ort_convert.graph.model import Attribute, Graph, Kind, Model, Node, SparseTensor, Tensor
from ort_convert.graph.value_types import Dimension, MapType, SequenceType, TensorType, ValueType
from ort_convert.onnx_format.fields import (
    bytes_field,
    message_field,
    number_field,
    optional_text_field,
    text_field,
)
from ort_convert.onnx_format.numbers import unpack_ints
from ort_convert.streams.payloads import Payload

FLOAT_TAG, FLOATS_TAG = b"\x15", b"\x3d"


def write_model(model: Model) -> list[Payload]:
    head = [
        number_field(1, model.ir_version),
        optional_text_field(2, model.producer_name),
        optional_text_field(3, model.producer_version),
        optional_text_field(4, model.domain),
        number_field(5, model.model_version) if model.model_version else b"",
        optional_text_field(6, model.doc_string),
    ]
    opsets = [text_field(1, d) + number_field(2, v) for d, v in model.opsets.items()]
    metadata = [text_field(1, key) + text_field(2, value) for key, value in model.metadata]
    return [
        *head,
        *message_field(7, write_graph(model.graph, model.graph_doc_string)),
        *(bytes_field(8, opset) for opset in opsets),
        *(bytes_field(14, entry) for entry in metadata),
    ]


def write_graph(graph: Graph, doc_string: str = "") -> list[Payload]:
    pieces: list[Payload] = []
    attributes = lru_cache(None)(write_attribute)
    for node in graph.nodes:
        pieces += message_field(1, write_node(node, attributes))
    pieces.append(text_field(2, graph.name))
    for tensor in graph.initializers:
        pieces += message_field(5, write_tensor(tensor))
    pieces.append(optional_text_field(10, doc_string))
    ends = {*graph.inputs, *graph.outputs}
    inner = [name for name in graph.types if name not in ends]
    for number, names in ((11, graph.inputs), (12, graph.outputs), (13, inner)):
        for name in names:
            typed = bytes_field(2, write_type(graph.types[name])) if name in graph.types else b""
            pieces.append(bytes_field(number, text_field(1, name) + typed))
    for sparse in graph.sparse_initializers:
        pieces += message_field(15, write_sparse_tensor(sparse))
    return pieces


def write_attribute(attribute: Attribute) -> list[Payload]:
    kind, value = attribute.kind, attribute.value
    pieces: list[Payload] = [text_field(1, attribute.name)]
    if kind == Kind.FLOAT:
        pieces.append(FLOAT_TAG + struct.pack("<f", value))
    elif kind == Kind.INT:
        pieces.append(number_field(3, value))
    elif kind == Kind.STRING:
        pieces.append(text_field(4, value))
    elif kind == Kind.TENSOR:
        pieces += message_field(5, write_tensor(value))
    elif kind == Kind.GRAPH:
        pieces += message_field(6, write_graph(value))
    elif kind == Kind.FLOATS:
        pieces.append(b"".join([FLOATS_TAG + value[at : at + 4] for at in range(0, len(value), 4)]))
    elif kind == Kind.INTS:
        pieces.append(b"".join([number_field(8, number) for number in unpack_ints(value)]))
    elif kind == Kind.STRINGS:
        pieces.append(b"".join([text_field(9, text) for text in value]))
    elif kind == Kind.TENSORS:
        for tensor in value:
            pieces += message_field(10, write_tensor(tensor))
    pieces.append(optional_text_field(13, attribute.doc_string) + number_field(20, kind))
    if kind == Kind.SPARSE_TENSOR:
        pieces += message_field(22, write_sparse_tensor(value))
    return message_field(5, pieces)


def write_node(
    node: Node, attributes: Callable[[Attribute], list[Payload]] = write_attribute
) -> list[Payload]:
    operation = node.operation
    head = [text_field(1, name) for name in node.inputs]
    head += [text_field(2, name) for name in node.outputs]
    head += [optional_text_field(3, node.name), text_field(4, operation.op_type)]
    pieces: list[Payload] = [b"".join(head)]
    for attribute in operation.attributes:
        pieces += attributes(attribute)
    pieces.append(
        optional_text_field(6, node.doc_string) + optional_text_field(7, operation.domain)
    )
    return pieces


def write_tensor(tensor: Tensor) -> list[Payload]:
    head = [number_field(1, dim) for dim in tensor.dims] + [number_field(2, tensor.element)]
    head += [text_field(6, text) for text in tensor.strings]
    head.append(optional_text_field(8, tensor.name))
    data = [] if tensor.element == STRING else message_field(9, [tensor.payload])
    return [b"".join(head), *data, optional_text_field(12, tensor.doc_string)]


def write_sparse_tensor(sparse: SparseTensor) -> list[Payload]:
    return [
        *message_field(1, write_tensor(sparse.values)),
        *message_field(2, write_tensor(sparse.indices)),
        *(number_field(3, dim) for dim in sparse.dims),
    ]


@lru_cache(4096)
def write_type(value_type: ValueType) -> bytes:
    if isinstance(value_type, SequenceType):
        value = bytes_field(4, bytes_field(1, write_type(value_type.item)))
    elif isinstance(value_type, MapType):
        entry = number_field(1, value_type.key) + bytes_field(2, write_type(value_type.value))
        value = bytes_field(5, entry)
    else:
        assert isinstance(value_type, TensorType), "unstorable types are refused before this"
        tensor = number_field(1, value_type.element)
        if value_type.shape is not None:
            meanings = value_type.dim_denotations or [""] * len(value_type.shape)
            tensor += bytes_field(2, b"".join(map(_write_dimension, value_type.shape, meanings)))
        value = bytes_field(1, tensor)
    return value + optional_text_field(6, value_type.denotation)


def _write_dimension(dim: Dimension, denotation: str) -> bytes:
    size = number_field(1, dim) if isinstance(dim, int) else optional_text_field(2, dim or "")
    return bytes_field(1, size + optional_text_field(3, denotation))
