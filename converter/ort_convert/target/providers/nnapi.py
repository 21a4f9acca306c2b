"""The conditions of the NNAPI provider in ONNX Runtime 1.21 to 1.24, on Android 11 or later."""

from math import prod

from ort_convert.graph.elements import FLOAT, INT8, INT32, UINT8, element_name
from ort_convert.graph.model import Node
from ort_convert.graph.walk import names_read
from ort_convert.target.operators.releases import Releases
from ort_convert.target.providers import common
from ort_convert.target.providers.history import operators_at
from ort_convert.target.providers.site import Conditions, Site, by_operator, need
from ort_convert.target.providers.units import Port, Unit, parameters, quantized_units
from ort_convert.target.providers.values import Values

MAX_RANK = 4
OLDEST_VERSIONS = {
    **common.OLDEST_VERSIONS,
    **dict.fromkeys(["Abs", "Exp", "Floor", "Log", "Neg", "Sqrt", "Elu", "Cast", "Max", "Min"], 6),
    "Gemm": 7,
}
# The provider's source takes this, though its list omits it.
UNLISTED = ("com.microsoft.QLinearMul",)
WEIGHTED = ("Conv", "Gemm", "MatMul", "QLinearConv", "QLinearMatMul")
GROUPS = ("Add", "AveragePool", "Concat", "Mul", "Reshape", "Resize", "Softmax", "Transpose")
# These take bare uint8 too, if its scale is known from a node of the same partition.
PASSING_BYTES = ("Concat", "MaxPool", "Resize", "Transpose")


def conditions(release: Releases) -> Conditions:
    grouping = quantized_units, needed_nearby, left_to_the_cpu, fault_of_partition
    return Conditions(release, operators_at(release, "nnapi", UNLISTED), check, *grouping)


def check(site: Site) -> None:
    site.need_version(OLDEST_VERSIONS)
    if len(site.unit.nodes) > 1:
        need(site.op_type in (*GROUPS, *WEIGHTED), "it has no quantised form")
    if site.port(0).scale or site.unit.output.scale:
        _quantization(site)
    else:
        site.need_type((FLOAT, UINT8) if site.op_type in PASSING_BYTES else (FLOAT,))
    if condition := CHECKS.get(site.op_type):
        condition(site)
    for slot in site.slots:  # Last, so that a size is blamed only if nothing else is wrong.
        site.fixed(slot)


def needed_nearby(values: Values, unit: Unit) -> list[str]:
    """The values that must be made in the unit's own partition."""
    node = unit.node
    if len(unit.nodes) > 1 or node.operation.op_type not in PASSING_BYTES:
        return []
    names = node.inputs if node.operation.op_type == "Concat" else node.inputs[:1]
    return [name for name in names if values.element(name) == UINT8]


def left_to_the_cpu(values: Values) -> set[Node]:
    """By default the provider leaves a detector's last steps alone."""
    waiting = [n for n in values.graph.nodes if n.operation.op_type == "NonMaxSuppression"]
    found: set[Node] = set()
    while waiting:
        readers = {r for name in waiting.pop().outputs for r in values.readers.get(name, ())}
        waiting += readers - found
        found |= readers
    return found


def fault_of_partition(values: Values, nodes: list[Node]) -> str:
    if len(nodes) == 1 and nodes[0].operation.op_type in ("Reshape", "Flatten", "Identity"):
        return "it would be alone in its partition"
    read = {name for node in nodes for name in names_read(node) if name}
    if read - {name for node in nodes for name in node.outputs} <= values.constants:
        return "its partition would read constants only"
    return ""


def _quantization(site: Site) -> None:
    is_weighted = site.op_type in WEIGHTED
    for slot, port in enumerate(site.unit.inputs[: 2 if is_weighted else None]):
        if is_weighted and slot == 1 and site.element(1) == INT8:
            _signed_weights(site, port)
        elif port.scale:
            _unsigned(site, port)
    if site.unit.output.scale:
        _unsigned(site, site.unit.output)
    if is_weighted:
        site.need_constant("bias", 2)


def _unsigned(site: Site, port: Port) -> None:
    element = site.values.element(port.name)
    need(element == UINT8, f"it must be quantised to uint8, not {element_name(element)}")
    need(parameters(site.values, port), "it must have one constant scale and zero point")


def _signed_weights(site: Site, port: Port) -> None:
    values = site.values
    zero_points = values.numbers(port.zero_point) if port.zero_point else [0]
    is_constant = port.scale in values.constants and zero_points is not None
    need(is_constant, "its scales and zero points must be constant")
    need(not any(zero_points or ()), "int8 weights must have the zero point 0")
    scales = (values.shape(port.scale) or (1,))[0]
    if scales != 1:
        need("MatMul" not in site.op_type, "its weights must have one scale")
        need(scales == site.shape(1)[0], "its weights must have one scale per output channel")


def _probabilities(site: Site) -> None:
    if site.unit.output.scale:
        found = parameters(site.values, site.unit.output)
        need(found == (1 / 256, 0), "its result must have the scale 1/256 and the zero point 0")


def _binary(site: Site) -> None:
    if site.op_type == "Pow":
        site.need_type([FLOAT], slot=1)
    site.need_rank(0, MAX_RANK, slot=0)
    site.need_rank(0, MAX_RANK, slot=1)


def _small_rank(site: Site) -> None:
    site.need_rank(1, MAX_RANK)


def _batch_normalization(site: Site) -> None:
    site.need_rank(0, MAX_RANK)
    common.batch_normalization(site)


def _clip(site: Site) -> None:
    bounds = common.constant_bounds(site)
    need(bounds in ((0, 6), (-1, 1)), "its bounds must be 0 and 6, or -1 and 1")


def _conv(site: Site) -> None:
    site.need_constant("weights", 1)
    site.need_rank(4, 4, slot=1)
    is_grouped = site.get("group", 1) != 1 and site.shape(1)[1] != 1
    need(not is_grouped or set(site.ints("dilations")) <= {1}, "groups must not be dilated")


def _depth_to_space(site: Site) -> None:
    site.need_rank(4, 4)
    site.need_attribute("mode", "DCR")


def _filled(site: Site) -> None:
    _small_rank(site)
    need(0 not in site.shape(), "its input must not be empty")


def _gather(site: Site) -> None:
    _filled(site)
    if site.element(1) != INT32:
        site.need_constant("int64 indices", 1)


def _gemm(site: Site) -> None:
    common.plain_gemm(site)
    is_transposed = site.get("transB", 0)
    if not is_transposed:
        site.need_constant("weights", 1)
    if site.has(2):
        bias, width = site.fixed(2), site.fixed(1)[0 if is_transposed else 1]
        need(bias[-1:] == [width] and prod(bias) == width, "its bias must be one row")


def _matmul(site: Site) -> None:
    ranks = [len(site.shape(slot)) for slot in (0, 1)]
    if ranks == [2, 2]:
        site.need_constant("second factor", 1)
        return
    need(ranks[0] == ranks[1] > 2, "its factors must have the same rank, 2 or more")
    need(site.element() == FLOAT, "quantised factors must have rank 2")
    need(site.fixed(0)[:-2] == site.fixed(1)[:-2], "it must not broadcast")


def _pad(site: Site) -> None:
    _filled(site)
    common.constant_padding(site)
    need(site.has(2) or not site.has(3), "with axes, it must be given its value")


def _pool(site: Site) -> None:
    common.pool(site)
    site.need_attribute("count_include_pad", 0)
    site.need_attribute("ceil_mode", 0)
    if site.port(0).scale:
        before, after = (parameters(site.values, p) for p in (site.port(0), site.unit.output))
        need(before == after, "it must keep its scale and zero point")


def _with_axes(site: Site) -> None:
    _small_rank(site)
    common.constant_axes(site)
    site.need_attribute("noop_with_empty_axes", 0)


def _reshape(site: Site) -> None:
    _small_rank(site)
    common.new_shape(site)


def _resize(site: Site) -> None:
    site.need_rank(4, 4)
    mapping = common.plain_resize(site)
    is_known = mapping in ("half_pixel", "align_corners", "asymmetric")
    need(is_known, f"coordinate_transformation_mode must not be {mapping}")
    need(not site.ints("axes"), "it must have no axes")
    scales = site.numbers(2, "scales")
    given, same = (scales, [1] * 4) if scales else (site.numbers(3, "sizes"), site.fixed())
    is_kept = [new == old for new, old in zip(given, same, strict=True)]
    need(is_kept[0] and (is_kept[1] or is_kept[3]), "it must keep the batch and the channels")
    image = slice(2, 4) if is_kept[1] else slice(1, 3)
    if min(scales, default=1) < 1:
        common.even_shrinking(site.fixed(0, image), scales[image])


def _slice(site: Site) -> None:
    _filled(site)
    site.need_constant("bounds", 1, 2, 3, 4)
    need(site.has(3) or not site.has(4), "with steps, it must be given its axes")


def _softmax(site: Site) -> None:
    if site.operation.since_version >= 13:
        site.need_rank(0, MAX_RANK)
    _probabilities(site)


def _split(site: Site) -> None:
    lengths = site.numbers(1, "lengths")
    size = site.fixed()[site.get("axis", 0)]
    is_even = len(set(lengths)) <= 1 and size % len(site.unit.node.outputs) == 0
    need(is_even, "its parts must be equal")


CHECKS = by_operator(
    {
        "Add Sub Mul Div Pow PRelu QLinearAdd QLinearMul": _binary,
        "AveragePool MaxPool GlobalAveragePool GlobalMaxPool QLinearAveragePool": _pool,
        "BatchNormalization": _batch_normalization,
        "Cast": lambda s: need(s.get("to", 0) in (FLOAT, INT32), "it must cast to float or int32"),
        "Clip": _clip,
        "Concat Flatten LeakyRelu Sigmoid Transpose": _small_rank,
        "Conv QLinearConv": _conv,
        "DepthToSpace": _depth_to_space,
        "Gather": _gather,
        "Gemm": _gemm,
        "LRN": lambda site: site.need_rank(4, 4),
        "MatMul QLinearMatMul": _matmul,
        "Max Min": lambda site: need(len(site.slots) == 2, "it must have two inputs"),
        "Pad": _pad,
        "QLinearSigmoid": _probabilities,
        "ReduceMean Squeeze Unsqueeze": _with_axes,
        "Reshape": _reshape,
        "Resize": _resize,
        "Slice": _slice,
        "Softmax": _softmax,
        "Split": _split,
    }
)
