"""The output types of one node. Standard operators get shapes too, from onnx's inference."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import onnx

from ort_convert.errors import InvalidModelError, one_line
from ort_convert.formats.onnx.protos import read_type
from ort_convert.formats.onnx.write_model import write_node, write_tensor, write_type
from ort_convert.graph.elements import FLOAT, INT32, UINT8, UINT16, UINT32
from ort_convert.graph.model import Attribute, Kind, Node, Operation, Tensor
from ort_convert.graph.streams.payloads import joined, length_of
from ort_convert.graph.value_types import (
    TensorType,
    ValueType,
    parse_type,
    shape_of,
    type_name,
    with_shape,
)
from ort_convert.target.operators.catalogue import Schema
from ort_convert.target.operators.misfits import crashing_input, runtime_misfits
from ort_convert.target.operators.signatures import parameter_at

Types = Sequence[ValueType | None]  # None for an omitted value.
MISFIT = "does not fit its inputs"
SMALL_CONSTANT = 1024  # Inference reads axes and sizes, never weights.

# The operators whose output shapes follow from the values of constant inputs. Leaving one out
# costs precision only; listing all would stop equal nodes from sharing their inference.
READS_CONSTANTS = {
    *("AffineGrid", "BlackmanWindow", "CenterCropPad", "Col2Im", "ConstantOfShape", "DFT"),
    *("Expand", "HammingWindow", "HannWindow", "MelWeightMatrix", "OneHot", "Pad", "Range"),
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Reshape", "Resize", "STFT"),
    *("Slice", "Split", "SplitToSequence", "Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"),
}


def _element(types: Types, index: int, default: int = FLOAT) -> int:
    found = types[index] if index < len(types) else None
    return found.element if isinstance(found, TensorType) else default


def _like_first_input(_: Operation, types: Types) -> int:
    return _element(types, 0)


# For the runtime's own operators: the element type of the outputs that no input binds.
UNBOUND_ELEMENTS: dict[str, Callable[[Operation, Types], int]] = {
    "BeamSearch": lambda *_: FLOAT,
    "DecoderMaskedMultiHeadAttention": _like_first_input,
    "GatherPacked": lambda operation, _: operation.get("output_dtype") or FLOAT,
    "GridSample": _like_first_input,
    "GroupQueryAttention": _like_first_input,
    "LayerNormalization": lambda operation, _: operation.get("stash_type"),
    "LinearAttention": _like_first_input,
    "MatMulInteger16": lambda _, t: UINT32 if _element(t, 0) == _element(t, 1) == UINT16 else INT32,
    "MultiHeadAttention": _like_first_input,
    "MurmurHash3": lambda operation, _: UINT32 if operation.get("positive") else INT32,
    "QGemm": lambda _, types: _element(types, 8),
    "QuantizeLinear": lambda *_: UINT8,
    "SimplifiedLayerNormalization": lambda operation, _: operation.get("stash_type"),
    "WhisperBeamSearch": lambda *_: FLOAT,
}


def infer_outputs(
    schema: Schema,
    operation: Operation,
    inputs: Types,
    constants: Sequence[Tensor | None],
    outputs: Sequence[str],
) -> list[ValueType | None]:
    """One type per output; None where it is omitted or cannot be known."""
    inferred: dict[str, onnx.TypeProto] = {}
    if operation.domain:
        for fault in runtime_misfits(operation, list(map(shape_of, inputs))):
            raise InvalidModelError(f"{operation.label} {fault}. Export the model again.")
    if is_stft_of_rank_two(operation, inputs[0] if inputs else None):
        inputs = [TensorType(_element(inputs, 0), (*(shape_of(inputs[0]) or ()), 1)), *inputs[1:]]
    if schema.standard and not operation.subgraphs:
        inferred = _infer_standard(schema.standard, operation, inputs, constants, outputs)
    types: list[ValueType | None] = []
    bound: dict[int, ValueType | None] = {}  # By parameter: a Loop can have thousands of values.
    for index, name in enumerate(outputs):
        proto = inferred.get(f"y{index}")
        found = None if proto is None else read_type(proto)
        parameter = min(index, len(schema.outputs) - 1)
        if name and not found and parameter not in bound:
            bound[parameter] = _bound_type(schema, operation, inputs, parameter)
        types.append((found or bound[parameter]) if name else None)
    return types


def is_stft_of_rank_two(operation: Operation, signal: ValueType | None) -> bool:
    """PyTorch exports a real signal without its last axis. The runtime takes it, onnx not."""
    return operation.label == "STFT" and len(shape_of(signal) or ()) == 2


def _bound_type(
    schema: Schema, operation: Operation, inputs: Types, index: int
) -> ValueType | None:
    output = parameter_at(schema.outputs, index)
    allowed = schema.allowed_types(output)
    if len(allowed) == 1:
        return parse_type(*allowed)
    for position, found in enumerate(inputs):
        is_tied = parameter_at(schema.inputs, position).type == output.type
        if found and is_tied and output.is_homogeneous:
            return with_shape(found, None)
    if not schema.standard and schema.name in UNBOUND_ELEMENTS:
        found = TensorType(UNBOUND_ELEMENTS[schema.name](operation, inputs))
        return found if type_name(found) in allowed else None
    return None


@lru_cache(4096)
def type_proto(value_type: ValueType) -> onnx.TypeProto:
    return onnx.TypeProto.FromString(write_type(value_type))


def stand_in_node(operation: Operation, inputs: Types, outputs: Sequence[str]) -> Node:
    """The node with plain names, which onnx can take whatever the model's are."""
    return Node(
        operation,
        [f"x{index}" if found else "" for index, found in enumerate(inputs)],
        [f"y{index}" if name else "" for index, name in enumerate(outputs)],
    )


def _infer_standard(
    schema: onnx.defs.OpSchema,
    operation: Operation,
    inputs: Types,
    constants: Sequence[Tensor | None],
    outputs: Sequence[str],
) -> dict[str, onnx.TypeProto]:
    if fault := crashing_input(operation, inputs):
        raise InvalidModelError(
            f"{operation.label} {MISFIT}: {fault}. Fix the node, or export the model again."
        )
    if any(attribute.kind == Kind.TENSOR for attribute in operation.attributes):
        operation = operation.with_attributes(list(map(_without_weights, operation.attributes)))
    node = stand_in_node(operation, inputs, outputs)
    types = {name: type_proto(t) for name, t in zip(node.inputs, inputs, strict=True) if t}
    data = {name: _tensor_proto(t) for name, t in zip(node.inputs, constants, strict=False) if t}
    try:
        proto = onnx.NodeProto.FromString(joined(write_node(node)))
        return onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    except Exception as error:  # onnx's C++ raises half a dozen types for a node that is wrong.
        raise InvalidModelError(
            f"{operation.label} {MISFIT}: {one_line(error)}. Fix the node, or "
            "export the model again."
        ) from None


@lru_cache(1024)
def _tensor_proto(tensor: Tensor) -> onnx.TensorProto:
    return onnx.TensorProto.FromString(joined(write_tensor(tensor)))


def _without_weights(attribute: Attribute) -> Attribute:
    if attribute.kind != Kind.TENSOR or length_of(attribute.value.payload) <= SMALL_CONSTANT:
        return attribute
    return Attribute(attribute.name, attribute.kind, attribute.value._replace(payload=b""))
