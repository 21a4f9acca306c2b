"""The number of each field of onnx's messages, by its name: `NODE.op_type` is 4."""

from types import SimpleNamespace
from typing import Any

import onnx


def _numbers(message: Any) -> SimpleNamespace:
    return SimpleNamespace(**{field.name: field.number for field in message.DESCRIPTOR.fields})


ATTRIBUTE = _numbers(onnx.AttributeProto)
DIMENSION = _numbers(onnx.TensorShapeProto.Dimension)
ENTRY = _numbers(onnx.StringStringEntryProto)
FUNCTION = _numbers(onnx.FunctionProto)
GRAPH = _numbers(onnx.GraphProto)
MAP_TYPE = _numbers(onnx.TypeProto.Map)
MODEL = _numbers(onnx.ModelProto)
NODE = _numbers(onnx.NodeProto)
OPSET = _numbers(onnx.OperatorSetIdProto)
SEQUENCE_TYPE = _numbers(onnx.TypeProto.Sequence)
SHAPE = _numbers(onnx.TensorShapeProto)
SPARSE = _numbers(onnx.SparseTensorProto)
TENSOR = _numbers(onnx.TensorProto)
TENSOR_TYPE = _numbers(onnx.TypeProto.Tensor)
TRAINING = _numbers(onnx.TrainingInfoProto)
TYPE = _numbers(onnx.TypeProto)
VALUE = _numbers(onnx.ValueInfoProto)
