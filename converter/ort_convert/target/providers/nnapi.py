"""The conditions of the NNAPI provider in ONNX Runtime 1.21 to 1.24, on Android 11 or later."""

from math import prod

from ort_convert.graph.elements import FLOAT, INT8, INT32, UINT8, element_name
from ort_convert.graph.model import Node
from ort_convert.graph.walk import names_read
from ort_convert.target.operators.labels import by_label
from ort_convert.target.operators.releases import Releases
from ort_convert.target.providers import common
from ort_convert.target.providers.conditions import Check, OfferedNode, ProviderConditions, need
from ort_convert.target.providers.history import operators_at
from ort_convert.target.providers.units import NodeUnit, Port, parameters, quantized_units
from ort_convert.target.providers.values import GraphValues

MAX_RANK = 4
OLDEST_VERSIONS = common.OLDEST_VERSIONS | by_label(
    {"Abs Cast Exp Floor Log Max Min Neg Sqrt": 6, "Gemm": 7}
)
# The lowest and the highest rank of the first input.
RANKS = by_label(
    {
        "BatchNormalization": (0, MAX_RANK),
        "Concat Flatten Gather LeakyRelu Pad ReduceMean Reshape Sigmoid Slice": (1, MAX_RANK),
        "Squeeze Transpose Unsqueeze": (1, MAX_RANK),
        "DepthToSpace LRN Resize": (4, 4),
    }
)
WEIGHTED = ("Conv", "Gemm", "MatMul", "QLinearConv", "QLinearMatMul")
GROUPS = ("Add", "AveragePool", "Concat", "Mul", "Reshape", "Resize", "Softmax", "Transpose")
# These operators take bare uint8 too, if its scale is known from a node of the same partition.
PASSING_BYTES = ("Concat", "MaxPool", "Resize", "Transpose")


def conditions(release: Releases) -> ProviderConditions:
    grouping = quantized_units, needed_nearby, left_to_the_cpu, fault_of_partition
    return ProviderConditions(release, operators_at(release, "nnapi"), check, *grouping)


def check(node: OfferedNode) -> None:
    node.need_version(OLDEST_VERSIONS)
    if len(node.unit.nodes) > 1:
        need(node.op_type in (*GROUPS, *WEIGHTED), "it has no quantised form")
    if node.port(0).scale or node.unit.output.scale:
        _quantization(node)
    else:
        node.need_type((FLOAT, UINT8) if node.op_type in PASSING_BYTES else (FLOAT,))
    if node.op_type in RANKS:
        node.need_rank(*RANKS[node.op_type])
    if condition := CHECKS.get(node.op_type):
        condition(node)
    for slot in node.slots:  # Open sizes are blamed only if nothing else is wrong.
        node.fixed(slot)


def needed_nearby(values: GraphValues, unit: NodeUnit) -> list[str]:
    """The values that must be made in the unit's own partition."""
    node = unit.node
    if len(unit.nodes) > 1 or node.operation.op_type not in PASSING_BYTES:
        return []
    names = node.inputs if node.operation.op_type == "Concat" else node.inputs[:1]
    return [name for name in names if values.element(name) == UINT8]


def left_to_the_cpu(values: GraphValues) -> set[Node]:
    """By default the provider leaves a detector's last steps alone."""
    waiting = [n for n in values.graph.nodes if n.operation.op_type == "NonMaxSuppression"]
    found: set[Node] = set()
    while waiting:
        readers = {r for name in waiting.pop().outputs for r in values.readers.get(name, ())}
        waiting += readers - found
        found |= readers
    return found


def fault_of_partition(values: GraphValues, nodes: list[Node]) -> str:
    if len(nodes) == 1 and nodes[0].operation.op_type in ("Reshape", "Flatten", "Identity"):
        return "it would be alone in its partition"
    read = {name for node in nodes for name in names_read(node) if name}
    if read - {name for node in nodes for name in node.outputs} <= values.constants:
        return "its partition would read constants only"
    return ""


def _quantization(node: OfferedNode) -> None:
    is_weighted = node.op_type in WEIGHTED
    for slot, port in enumerate(node.unit.inputs[: 2 if is_weighted else None]):
        if is_weighted and slot == 1 and node.element(1) == INT8:
            _signed_weights(node, port)
        elif port.scale:
            _unsigned(node, port)
    if node.unit.output.scale:
        _unsigned(node, node.unit.output)
    if is_weighted:
        node.need_constant("bias", 2)


def _unsigned(node: OfferedNode, port: Port) -> None:
    element = node.values.element(port.name)
    need(element == UINT8, f"it must be quantised to uint8, not {element_name(element)}")
    need(parameters(node.values, port), "it must have one constant scale and zero point")


def _signed_weights(node: OfferedNode, port: Port) -> None:
    values = node.values
    zero_points = values.numbers(port.zero_point) if port.zero_point else [0]
    is_constant = port.scale in values.constants and zero_points is not None
    need(is_constant, "its scales and zero points must be constant")
    need(not any(zero_points or ()), "int8 weights must have the zero point 0")
    scales = (values.shape(port.scale) or (1,))[0]
    if scales != 1:
        need("MatMul" not in node.op_type, "its weights must have one scale")
        need(scales == node.shape(1)[0], "its weights must have one scale per output channel")


def _probabilities(node: OfferedNode) -> None:
    if node.unit.output.scale:
        found = parameters(node.values, node.unit.output)
        need(found == (1 / 256, 0), "its result must have the scale 1/256 and the zero point 0")


def _binary(node: OfferedNode) -> None:
    if node.op_type == "Pow":
        node.need_type([FLOAT], slot=1)
    node.need_rank(0, MAX_RANK, slot=0)
    node.need_rank(0, MAX_RANK, slot=1)


def _clip(node: OfferedNode) -> None:
    bounds = common.constant_bounds(node)
    need(bounds in ((0, 6), (-1, 1)), "its bounds must be 0 and 6, or -1 and 1")


def _conv(node: OfferedNode) -> None:
    node.need_constant("weights", 1)
    node.need_rank(4, 4, slot=1)
    is_grouped = node.get("group", 1) != 1 and node.shape(1)[1] != 1
    need(not is_grouped or set(node.ints("dilations")) <= {1}, "groups must not be dilated")


def _filled(node: OfferedNode) -> None:
    need(0 not in node.shape(), "its input must not be empty")


def _gather(node: OfferedNode) -> None:
    _filled(node)
    if node.element(1) != INT32:
        node.need_constant("int64 indices", 1)


def _gemm(node: OfferedNode) -> None:
    common.plain_gemm(node)
    is_transposed = node.get("transB", 0)
    if not is_transposed:
        node.need_constant("weights", 1)
    if node.has(2):
        bias, width = node.fixed(2), node.fixed(1)[0 if is_transposed else 1]
        need(bias[-1:] == [width] and prod(bias) == width, "its bias must be one row")


def _matmul(node: OfferedNode) -> None:
    ranks = [len(node.shape(slot)) for slot in (0, 1)]
    if ranks == [2, 2]:
        node.need_constant("second factor", 1)
        return
    need(ranks[0] == ranks[1] > 2, "its factors must have the same rank, 2 or more")
    need(node.element() == FLOAT, "quantised factors must have rank 2")
    need(node.fixed(0)[:-2] == node.fixed(1)[:-2], "it must not broadcast")


def _pad(node: OfferedNode) -> None:
    _filled(node)
    common.constant_padding(node)
    need(node.has(2) or not node.has(3), "with axes, it must be given its value")


def _pool(node: OfferedNode) -> None:
    common.pool(node)
    node.need_attribute("count_include_pad", 0)
    node.need_attribute("ceil_mode", 0)
    if node.port(0).scale:
        before, after = (parameters(node.values, p) for p in (node.port(0), node.unit.output))
        need(before == after, "it must keep its scale and zero point")


def _with_axes(node: OfferedNode) -> None:
    common.constant_axes(node)
    node.need_attribute("noop_with_empty_axes", 0)


def _resize(node: OfferedNode) -> None:
    mapping = common.plain_resize(node)
    is_known = mapping in ("half_pixel", "align_corners", "asymmetric")
    need(is_known, f"coordinate_transformation_mode must not be {mapping}")
    need(not node.ints("axes"), "it must have no axes")
    scales = node.numbers(2, "scales")
    given, same = (scales, [1] * 4) if scales else (node.numbers(3, "sizes"), node.fixed())
    is_kept = [new == old for new, old in zip(given, same, strict=True)]
    need(is_kept[0] and (is_kept[1] or is_kept[3]), "it must keep the batch and the channels")
    image = slice(2, 4) if is_kept[1] else slice(1, 3)
    if min(scales, default=1) < 1:
        common.even_shrinking(node.fixed(0, image), scales[image])


def _slice(node: OfferedNode) -> None:
    _filled(node)
    node.need_constant("bounds", 1, 2, 3, 4)
    need(node.has(3) or not node.has(4), "with steps, it must be given its axes")


def _softmax(node: OfferedNode) -> None:
    if node.operation.since_version >= 13:
        node.need_rank(0, MAX_RANK)
    _probabilities(node)


def _split(node: OfferedNode) -> None:
    lengths = node.numbers(1, "lengths")
    size = node.fixed()[node.get("axis", 0)]
    is_even = len(set(lengths)) <= 1 and size % len(node.outputs) == 0
    need(is_even, "its parts must be equal")


CHECKS: dict[str, Check] = by_label(
    {
        "Add Sub Mul Div Pow PRelu QLinearAdd QLinearMul": _binary,
        f"{common.POOLS} QLinearAveragePool": _pool,
        "BatchNormalization": common.batch_normalization,
        "Cast": lambda s: need(s.get("to", 0) in (FLOAT, INT32), "it must cast to float or int32"),
        "Clip": _clip,
        "Conv QLinearConv": _conv,
        "DepthToSpace": lambda node: node.need_attribute("mode", "DCR"),
        "Gather": _gather,
        "Gemm": _gemm,
        "MatMul QLinearMatMul": _matmul,
        "Max Min": lambda node: need(len(node.slots) == 2, "it must have two inputs"),
        "Pad": _pad,
        "QLinearSigmoid": _probabilities,
        "ReduceMean Squeeze Unsqueeze": _with_axes,
        "Reshape": common.new_shape,
        "Resize": _resize,
        "Slice": _slice,
        "Softmax": _softmax,
        "Split": _split,
    }
)
