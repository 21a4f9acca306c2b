"""The tag of each field of onnx's messages, by its name, as in `NODE.op_type`.

A tag is a field's number and wire type. For a list of numbers, it is the tag of one element.
"""

from types import SimpleNamespace
from typing import Any

import onnx
from google.protobuf.descriptor import FieldDescriptor

from ort_convert.formats.onnx.fields import DELIMITED, FIXED32, FIXED64, VARINT

WIRE_TYPES = {
    FieldDescriptor.TYPE_FLOAT: FIXED32,
    FieldDescriptor.TYPE_DOUBLE: FIXED64,
    FieldDescriptor.TYPE_STRING: DELIMITED,
    FieldDescriptor.TYPE_BYTES: DELIMITED,
    FieldDescriptor.TYPE_MESSAGE: DELIMITED,
}


def tag_of(field: Any) -> int:
    return int(field.number << 3 | WIRE_TYPES.get(field.type, VARINT))


def _tags(message: Any) -> SimpleNamespace:
    return SimpleNamespace(**{field.name: tag_of(field) for field in message.DESCRIPTOR.fields})


ATTRIBUTE = _tags(onnx.AttributeProto)
DIMENSION = _tags(onnx.TensorShapeProto.Dimension)
ENTRY = _tags(onnx.StringStringEntryProto)
FUNCTION = _tags(onnx.FunctionProto)
GRAPH = _tags(onnx.GraphProto)
MAP_TYPE = _tags(onnx.TypeProto.Map)
MODEL = _tags(onnx.ModelProto)
NODE = _tags(onnx.NodeProto)
OPSET = _tags(onnx.OperatorSetIdProto)
SEQUENCE_TYPE = _tags(onnx.TypeProto.Sequence)
SHAPE = _tags(onnx.TensorShapeProto)
SPARSE = _tags(onnx.SparseTensorProto)
TENSOR = _tags(onnx.TensorProto)
TENSOR_TYPE = _tags(onnx.TypeProto.Tensor)
TRAINING = _tags(onnx.TrainingInfoProto)
TYPE = _tags(onnx.TypeProto)
VALUE = _tags(onnx.ValueInfoProto)
