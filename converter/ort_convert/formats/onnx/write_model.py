"""Write a Model as ONNX: a list of pieces, with weights still where they lie.

Fields go out in the order of their numbers, which is how protobuf itself would write them.
"""

from collections.abc import Callable
from functools import lru_cache

from ort_convert.formats.onnx import tags
from ort_convert.formats.onnx.fields import field, message_field, optional_field, repeated_field
from ort_convert.formats.onnx.numbers import pack_floats, unpack_ints
from ort_convert.formats.onnx.tags import ATTRIBUTE, ENTRY, GRAPH, MODEL, NODE, OPSET, TENSOR, TYPE
from ort_convert.graph.elements import STRING
from ort_convert.graph.model import Attribute, Graph, Kind, Model, Node, SparseTensor, Tensor
from ort_convert.graph.streams.payloads import Payload
from ort_convert.graph.value_types import Dimension, MapType, SequenceType, TensorType, ValueType


def write_model(model: Model) -> list[Payload]:
    opsets = (field(OPSET.domain, d) + field(OPSET.version, v) for d, v in model.opsets.items())
    return [
        field(MODEL.ir_version, model.ir_version),
        optional_field(MODEL.producer_name, model.producer_name),
        optional_field(MODEL.producer_version, model.producer_version),
        optional_field(MODEL.domain, model.domain),
        optional_field(MODEL.model_version, model.model_version),
        optional_field(MODEL.doc_string, model.doc_string),
        *message_field(MODEL.graph, write_graph(model.graph, model.graph_doc_string)),
        repeated_field(MODEL.opset_import, opsets),
        repeated_field(MODEL.metadata_props, (write_entry(*entry) for entry in model.metadata)),
    ]


def write_entry(key: str, value: str) -> bytes:
    return field(ENTRY.key, key) + field(ENTRY.value, value)


def write_graph(graph: Graph, doc_string: str = "") -> list[Payload]:
    pieces: list[Payload] = []
    attributes = lru_cache(None)(write_attribute)  # Nodes share attributes, which may be large.
    for node in graph.nodes:
        pieces += message_field(GRAPH.node, write_node(node, attributes))
    pieces.append(field(GRAPH.name, graph.name))
    for tensor in graph.initializers:
        pieces += message_field(GRAPH.initializer, write_tensor(tensor))
    pieces.append(optional_field(GRAPH.doc_string, doc_string))
    ends = {*graph.inputs, *graph.outputs}
    inner = [name for name in graph.types if name not in ends]
    listed = {GRAPH.input: graph.inputs, GRAPH.output: graph.outputs, GRAPH.value_info: inner}
    for tag, names in listed.items():
        pieces.append(repeated_field(tag, (_write_value(n, graph.types.get(n)) for n in names)))
    for sparse in graph.sparse_initializers:
        pieces += message_field(GRAPH.sparse_initializer, write_sparse_tensor(sparse))
    return pieces


def _write_value(name: str, value_type: ValueType | None) -> bytes:
    typed = field(tags.VALUE.type, write_type(value_type)) if value_type else b""
    return field(tags.VALUE.name, name) + typed


def write_attribute(attribute: Attribute) -> list[Payload]:
    kind, value = attribute.kind, attribute.value
    pieces: list[Payload] = [field(ATTRIBUTE.name, attribute.name)]
    if kind == Kind.FLOAT:
        pieces.append(bytes([ATTRIBUTE.f]) + pack_floats([value]))
    elif kind == Kind.INT:
        pieces.append(field(ATTRIBUTE.i, value))
    elif kind == Kind.STRING:
        pieces.append(field(ATTRIBUTE.s, value))
    elif kind == Kind.TENSOR:
        pieces += message_field(ATTRIBUTE.t, write_tensor(value))
    elif kind == Kind.GRAPH:
        pieces += message_field(ATTRIBUTE.g, write_graph(value))
    elif kind == Kind.FLOATS:
        tag = bytes([ATTRIBUTE.floats])
        pieces.append(b"".join([tag + value[at : at + 4] for at in range(0, len(value), 4)]))
    elif kind == Kind.INTS:
        pieces.append(repeated_field(ATTRIBUTE.ints, unpack_ints(value)))
    elif kind == Kind.STRINGS:
        pieces.append(repeated_field(ATTRIBUTE.strings, value))
    elif kind == Kind.TENSORS:
        for tensor in value:
            pieces += message_field(ATTRIBUTE.tensors, write_tensor(tensor))
    pieces.append(optional_field(ATTRIBUTE.doc_string, attribute.doc_string))
    pieces.append(field(ATTRIBUTE.type, kind))
    if kind == Kind.SPARSE_TENSOR:
        pieces += message_field(ATTRIBUTE.sparse_tensor, write_sparse_tensor(value))
    return message_field(NODE.attribute, pieces)


def write_node(
    node: Node, attributes: Callable[[Attribute], list[Payload]] = write_attribute
) -> list[Payload]:
    operation = node.operation
    values = repeated_field(NODE.input, node.inputs) + repeated_field(NODE.output, node.outputs)
    return [
        values + optional_field(NODE.name, node.name) + field(NODE.op_type, operation.op_type),
        *(piece for attribute in operation.attributes for piece in attributes(attribute)),
        optional_field(NODE.doc_string, node.doc_string),
        optional_field(NODE.domain, operation.domain),
    ]


def write_tensor(tensor: Tensor) -> list[Payload]:
    return [
        repeated_field(TENSOR.dims, tensor.dims),
        field(TENSOR.data_type, tensor.element),
        repeated_field(TENSOR.string_data, tensor.strings),
        optional_field(TENSOR.name, tensor.name),
        *([] if tensor.element == STRING else message_field(TENSOR.raw_data, [tensor.payload])),
        optional_field(TENSOR.doc_string, tensor.doc_string),
    ]


def write_sparse_tensor(sparse: SparseTensor) -> list[Payload]:
    return [
        *message_field(tags.SPARSE.values, write_tensor(sparse.values)),
        *message_field(tags.SPARSE.indices, write_tensor(sparse.indices)),
        repeated_field(tags.SPARSE.dims, sparse.dims),
    ]


@lru_cache(4096)
def write_type(value_type: ValueType) -> bytes:
    if isinstance(value_type, SequenceType):
        item = field(tags.SEQUENCE_TYPE.elem_type, write_type(value_type.item))
        value = field(TYPE.sequence_type, item)
    elif isinstance(value_type, MapType):
        key = field(tags.MAP_TYPE.key_type, value_type.key)
        item = field(tags.MAP_TYPE.value_type, write_type(value_type.value))
        value = field(TYPE.map_type, key + item)
    else:
        assert isinstance(value_type, TensorType), "unstorable types are refused before this"
        tensor = field(tags.TENSOR_TYPE.elem_type, value_type.element)
        if value_type.shape is not None:
            meanings = value_type.dim_denotations or [""] * len(value_type.shape)
            dims = repeated_field(tags.SHAPE.dim, map(_write_dimension, value_type.shape, meanings))
            tensor += field(tags.TENSOR_TYPE.shape, dims)
        value = field(TYPE.tensor_type, tensor)
    return value + optional_field(TYPE.denotation, value_type.denotation)


def _write_dimension(dim: Dimension, denotation: str) -> bytes:
    meaning = optional_field(tags.DIMENSION.denotation, denotation)
    if isinstance(dim, int):
        return field(tags.DIMENSION.dim_value, dim) + meaning
    return optional_field(tags.DIMENSION.dim_param, dim or "") + meaning
