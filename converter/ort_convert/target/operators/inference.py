"""Infer the output types of one node. For a standard operator, onnx also infers the shapes."""

from collections.abc import Callable
from functools import lru_cache

import onnx

from ort_convert.errors import InvalidModelError, one_line
from ort_convert.formats.onnx.protos import read_type
from ort_convert.formats.onnx.write_model import write_node, write_tensor, write_type
from ort_convert.graph.elements import FLOAT, INT32, UINT8, UINT16, UINT32
from ort_convert.graph.model import Attribute, Kind, Node, Tensor
from ort_convert.graph.streams.payloads import joined, length_of
from ort_convert.graph.value_types import TensorType, ValueType, parse_type, type_name, with_shape
from ort_convert.target.operators.catalogue import Parameter, Schema
from ort_convert.target.operators.contents import SMALL_CONSTANT
from ort_convert.target.operators.labels import by_label, labels_in
from ort_convert.target.operators.misfits import RUNTIME_CHECKS, crashing_input
from ort_convert.target.operators.signatures import parameter_at
from ort_convert.target.operators.traits import REDUCTIONS
from ort_convert.target.operators.typed_node import TypedNode

MISFIT = "does not fit its inputs"

# The operators whose output shapes follow from the values of constant inputs. Leaving one out
# costs precision only; listing all would stop equal nodes from sharing their inference.
READS_CONSTANTS = set(
    labels_in(
        "AffineGrid BlackmanWindow CenterCropPad Col2Im ConstantOfShape DFT Expand HammingWindow "
        "HannWindow MelWeightMatrix OneHot Pad Range Reshape Resize STFT Slice Split "
        f"SplitToSequence Squeeze Tile TopK Unsqueeze Upsample {REDUCTIONS}"
    )
)


# The element type of an output of the runtime's own operators, where no input's type decides it.
UNBOUND_ELEMENTS: dict[str, Callable[[TypedNode], int]] = by_label(
    {
        "BeamSearch WhisperBeamSearch": lambda _: FLOAT,
        "DecoderMaskedMultiHeadAttention GridSample GroupQueryAttention": TypedNode.element,
        "GatherPacked": lambda node: node.get("output_dtype") or FLOAT,
        "LayerNormalization SimplifiedLayerNormalization": lambda node: node.get("stash_type"),
        "LinearAttention MultiHeadAttention": TypedNode.element,
        "MatMulInteger16": lambda n: UINT32 if n.element(0) == n.element(1) == UINT16 else INT32,
        "MurmurHash3": lambda node: UINT32 if node.get("positive") else INT32,
        "QGemm": lambda node: node.element(8) or FLOAT,
        "QuantizeLinear": lambda _: UINT8,
    }
)


def infer_outputs(schema: Schema, node: TypedNode) -> list[ValueType | None]:
    """Return one type for each output, or None where it is omitted or cannot be known."""
    operation, label = node.operation, node.operation.label
    if label in RUNTIME_CHECKS and (fault := RUNTIME_CHECKS[label](node)):
        raise InvalidModelError(f"{label} {fault}. Export the model again.")
    if is_stft_of_rank_two(node):
        signal = TensorType(node.element(0), (*(node.shape(0) or ()), 1))
        node = TypedNode(operation, [signal, *node.inputs[1:]], node.outputs, node.constants)
    inferred = (
        _ask_onnx(schema.standard, node) if schema.standard and not operation.subgraphs else {}
    )
    types: list[ValueType | None] = []
    bound: dict[int, ValueType | None] = {}  # Cached by parameter, as a Loop can have thousands.
    for index, name in enumerate(node.outputs):
        proto = inferred.get(f"y{index}")
        found = None if proto is None else read_type(proto)
        parameter = min(index, len(schema.outputs) - 1)
        if name and not found and parameter not in bound:
            bound[parameter] = _bound_type(schema, node, schema.outputs[parameter])
        types.append((found or bound[parameter]) if name else None)
    return types


def misfit_error(label: str, fault: object) -> InvalidModelError:
    return InvalidModelError(f"{label} {MISFIT}: {fault}. Fix the node, or export the model again.")


def is_stft_of_rank_two(node: TypedNode) -> bool:
    """PyTorch exports a real signal without its last axis, which only the runtime takes."""
    return node.operation.label == "STFT" and node.rank(0) == 2


def _bound_type(schema: Schema, node: TypedNode, output: Parameter) -> ValueType | None:
    """Find an output's type from the schema's type constraints alone."""
    allowed = schema.allowed_types(output)
    if len(allowed) == 1:
        return parse_type(*allowed)
    for position, found in enumerate(node.inputs):
        is_tied = parameter_at(schema.inputs, position).type == output.type
        if found and is_tied and output.is_homogeneous:
            return with_shape(found, None)
    if not schema.standard and schema.name in UNBOUND_ELEMENTS:
        found = TensorType(UNBOUND_ELEMENTS[schema.name](node))
        return found if type_name(found) in allowed else None
    return None


@lru_cache(4096)
def _type_proto(value_type: ValueType) -> onnx.TypeProto:
    return onnx.TypeProto.FromString(write_type(value_type))


def stand_in_node(node: TypedNode) -> Node:
    """Name the inputs x0, x1 and the outputs y0, y1, since onnx cannot take every model's names."""
    inputs = [f"x{index}" if found else "" for index, found in enumerate(node.inputs)]
    outputs = [f"y{index}" if name else "" for index, name in enumerate(node.outputs)]
    return Node(node.operation, inputs, outputs)


def _ask_onnx(schema: onnx.defs.OpSchema, typed: TypedNode) -> dict[str, onnx.TypeProto]:
    operation, node = typed.operation, stand_in_node(typed)
    if fault := crashing_input(typed):
        raise misfit_error(operation.label, fault)
    if any(attribute.kind == Kind.TENSOR for attribute in operation.attributes):
        node.operation = operation.with_attributes([*map(_without_weights, operation.attributes)])
    types = {x: _type_proto(t) for x, t in zip(node.inputs, typed.inputs, strict=True) if t}
    data = {x: _tensor_proto(t) for x, t in zip(node.inputs, typed.constants, strict=False) if t}
    try:
        proto = onnx.NodeProto.FromString(joined(write_node(node)))
        return onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    except Exception as error:  # onnx's C++ raises half a dozen types for a node that is wrong.
        raise misfit_error(operation.label, one_line(error)) from None


@lru_cache(1024)
def _tensor_proto(tensor: Tensor) -> onnx.TensorProto:
    return onnx.TensorProto.FromString(joined(write_tensor(tensor)))


def _without_weights(attribute: Attribute) -> Attribute:
    if attribute.kind != Kind.TENSOR or length_of(attribute.value.payload) <= SMALL_CONSTANT:
        return attribute
    return Attribute(attribute.name, attribute.kind, attribute.value._replace(payload=b""))
