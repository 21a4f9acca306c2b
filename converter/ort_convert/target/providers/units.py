"""What a provider takes or leaves as a whole: a node, or a node with its quantisation."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from ort_convert.graph.elements import INT8, INT16, INT32, UINT8, UINT16
from ort_convert.graph.model import Node
from ort_convert.target.providers.values import GraphValues


class Port(NamedTuple):
    """An input or an output. Only a quantised one has a scale."""

    name: str = ""
    scale: str = ""
    zero_point: str = ""


@dataclass(eq=False)
class NodeUnit:
    node: Node
    inputs: Sequence[Port]
    output: Port
    nodes: list[Node]  # The node itself, and those that quantise around it.


RANGES = {UINT8: (0, 255), INT8: (-128, 127), UINT16: (0, 65535), INT16: (-32768, 32767)}
MOVING = frozenset(
    {"Gather", "GatherElements", "Reshape", "Expand", "Flatten", "Transpose", "MaxPool"}
    | {"Resize", "Squeeze", "Unsqueeze", "Tile"}
)
WEIGHTED = frozenset(
    {"Conv", "ConvTranspose", "MatMul", "Gemm", "InstanceNormalization", "LayerNormalization"}
)
_UNARY = """AveragePool GlobalAveragePool GlobalMaxPool LeakyRelu ReduceMean ReduceMin ReduceMax
ReduceProd ReduceSum Relu Gelu Elu HardSigmoid HardSwish Sigmoid Slice LogSoftmax Softmax Sqrt Atan
Asin Sin Cos Sign Tanh Exp Log LRN Ceil Floor Round Abs Neg DepthToSpace SpaceToDepth Clip
LpNormalization Split Pad"""
_ELEMENTWISE = "Add Div Mul Pow Sub PRelu GridSample Concat Max Min"
# The operators that form groups, and how many of their inputs are dequantised. None means all.
GROUPING: dict[str, int | None] = {
    **dict.fromkeys([*MOVING, *_UNARY.split()], 1),
    **dict.fromkeys([*WEIGHTED, *_ELEMENTWISE.split()]),
    "Where": 2,
    "BatchNormalization": 3,
}
# Operators with their quantisation built in, and how many inputs have a scale and a zero point.
QUANTIZED_INPUTS = {
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"], 2),
    **dict.fromkeys(["QLinearSigmoid", "QLinearAveragePool", "DequantizeLinear"], 1),
}


def single_units(values: GraphValues) -> list[NodeUnit]:
    return [_single(node) for node in values.graph.nodes]


def quantized_units(values: GraphValues) -> list[NodeUnit]:
    groups: dict[Node, NodeUnit] = {}
    for node in values.graph.nodes:
        if node.operation.label in GROUPING and (group := _group(values, node)):
            groups |= dict.fromkeys(group.nodes, group)
    return list(dict.fromkeys(groups.get(node) or _single(node) for node in values.graph.nodes))


def clip_bounds(values: GraphValues, node: Node) -> tuple[float, float] | None:
    """Return None unless both bounds are constant."""
    bounds = [node.operation.get("min", -inf), node.operation.get("max", inf)]
    for side, name in enumerate(node.inputs[1:3]):
        if name:
            if not (numbers := values.numbers(name)):
                return None
            bounds[side] = numbers[0]
    return bounds[0], bounds[1]


def parameters(values: GraphValues, port: Port) -> tuple[float, float] | None:
    """The scale and the zero point, if each is one constant number."""
    scale = values.numbers(port.scale) or []
    zero = (values.numbers(port.zero_point) or []) if port.zero_point else [0]
    return (scale[0], zero[0]) if len(scale) == len(zero) == 1 else None


def _single(node: Node) -> NodeUnit:
    names, result = node.inputs, node.outputs[0] if node.outputs else ""
    if node.operation.op_type == "QuantizeLinear":
        return NodeUnit(node, [Port(*names[:1])], Port(result, *names[1:3]), [node])
    end = 3 * QUANTIZED_INPUTS.get(node.operation.op_type, 0)
    if not end:
        return NodeUnit(node, [Port(name) for name in names], Port(result), [node])
    inputs = [Port(*names[start : start + 3]) for start in range(0, end, 3)]
    inputs += map(Port, names[end + 2 :])
    return NodeUnit(node, inputs, Port(result, *names[end : end + 2]), [node])


def _sole_reader(values: GraphValues, name: str) -> Node | None:
    readers = values.readers.get(name, [])
    return readers[0] if len(readers) == 1 and name not in values.outputs else None


def _group(values: GraphValues, node: Node) -> NodeUnit | None:
    given = [name for name in node.inputs if name]
    makers = {name: values.makers[name] for name in given if name in values.makers}
    before = {n: m for n, m in makers.items() if m.operation.op_type == "DequantizeLinear"}
    wanted = GROUPING[node.operation.label] or len(given)
    if len(before) != wanted or not all(_sole_reader(values, name) for name in before):
        return None
    readers = [_sole_reader(values, name) for name in node.outputs if name]
    clip = readers[0] if len(readers) == 1 else None
    if clip and clip.operation.label in ("Relu", "Clip") and node.operation.label not in MOVING:
        readers = [_sole_reader(values, clip.outputs[0])]
    else:
        clip = None
    after = [r for r in readers if r and r.operation.op_type == "QuantizeLinear"]
    if not after or len(after) != len(readers):
        return None
    inputs = [_single(before[n]).inputs[0] if n in before else Port(n) for n in node.inputs]
    output = _single(after[0]).output
    if not _types_fit(values, node, [port for port in inputs if port.scale], output):
        return None
    if clip and not _clips_nothing(values, clip, output):
        return None
    return NodeUnit(node, inputs, output, [node, *before.values(), *filter(None, [clip]), *after])


def _types_fit(values: GraphValues, node: Node, inputs: list[Port], output: Port) -> bool:
    label, result = node.operation.label, values.element(output.name)
    elements = [values.element(port.name) for port in inputs]
    if not elements or elements[0] != result:
        return False
    if label in MOVING:
        found = parameters(values, output)
        return found is not None and found == parameters(values, inputs[0])
    if label in WEIGHTED or label == "BatchNormalization":
        is_bias_wide = label == "BatchNormalization" or elements[2:] in ([], [INT32])
        return is_bias_wide and (result != INT8 or elements[1:2] == [INT8])
    return set(elements) == {result}


def _clips_nothing(values: GraphValues, clip: Node, output: Port) -> bool:
    """Whether the quantisation that follows saturates at least as early."""
    bounds = (0, inf) if clip.operation.label == "Relu" else clip_bounds(values, clip)
    found, limits = parameters(values, output), RANGES.get(values.element(output.name))
    if not (bounds and found and limits):
        return False
    scale, zero = found
    lowest, highest = (limits[0] - zero + 0.5) * scale, (limits[1] - zero - 0.5) * scale
    return bounds[0] <= lowest and bounds[1] >= highest
