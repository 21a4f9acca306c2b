"""The conditions of the CoreML provider, for ML Programs and for the older neural networks.

They follow each release of ONNX Runtime, on CoreML 7 and with the provider's default options.
"""

from functools import partial
from math import prod

from ort_convert.graph.elements import BOOL, FLOAT, FLOAT16, INT32, INT64, element_name
from ort_convert.graph.model import Node
from ort_convert.graph.value_types import Dimension
from ort_convert.target.operators.labels import by_label
from ort_convert.target.operators.releases import Releases
from ort_convert.target.providers import common
from ort_convert.target.providers.conditions import (
    Check,
    OfferedNode,
    ProviderConditions,
    RefusedError,
    need,
)
from ort_convert.target.providers.coreml_resize import resize
from ort_convert.target.providers.history import has_reached, operators_at
from ort_convert.target.providers.units import NodeUnit, Port
from ort_convert.target.providers.values import GraphValues

MAX_RANK, MAX_SIZE = 5, 16384
FLOATS = (FLOAT, FLOAT16)
NUMBERS = (*FLOATS, INT32, INT64)
OLDEST_VERSIONS = common.OLDEST_VERSIONS | {"Max": 7, "Relu": 6, "PRelu": 6, "HardSigmoid": 6}
OLDEST_VERSIONS_WITH_ANY_SPLIT = OLDEST_VERSIONS | {"Split": 1}
# These operators do too little work to pay for a partition.
TRIVIAL = frozenset(
    {"Cast", "Ceil", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
PROGRAM_TYPES = {
    "And": (BOOL,),
    "GatherND": (*NUMBERS, BOOL),
    "Pad": FLOATS,
    "Slice": (*FLOATS, INT64),
    "Tile": (*NUMBERS, BOOL),
    "Where": (BOOL,),
}
NETWORK_TYPES = {
    "Cast": (INT64,),
    "Gather": (FLOAT, INT64),
    "Slice": (FLOAT, INT64),
    "Tile": (FLOAT, INT32, INT64, BOOL),
}


def program_conditions(release: Releases) -> ProviderConditions:
    return _conditions(release, "coreml", _check_program)


def network_conditions(release: Releases) -> ProviderConditions:
    return _conditions(release, "coreml-neuralnetwork", _check_network)


def _conditions(release: Releases, name: str, check: Check) -> ProviderConditions:
    def fault(_: GraphValues, nodes: list[Node]) -> str:
        is_trivial = all(node.operation.op_type in TRIVIAL for node in nodes)
        is_dropped = is_trivial and has_reached(release, "1.27")
        return "its partition would do too little work" if is_dropped else ""

    return ProviderConditions(release, operators_at(release, name), check, fault_of_partition=fault)


def _check_program(node: OfferedNode) -> None:
    node.need_type(_program_types(node))
    _check(node, PROGRAM_CHECKS)


def _check_network(node: OfferedNode) -> None:
    node.need_type(NETWORK_TYPES.get(node.op_type, (FLOAT,)))
    _check(node, NETWORK_CHECKS)


def _program_types(node: OfferedNode) -> tuple[int, ...]:
    usual = (*FLOATS, INT64) if node.since("1.23") else FLOATS
    if node.op_type == "Cast":
        return (*NUMBERS, BOOL) if node.since("1.27") else NUMBERS
    if node.op_type == "Gather":
        return usual if node.since("1.24") else (FLOAT, INT64)
    if node.op_type == "Shape":
        return (*usual, INT32)
    return PROGRAM_TYPES.get(node.op_type, usual)


def _check(node: OfferedNode, checks: dict[str, Check]) -> None:
    node.need_version(OLDEST_VERSIONS_WITH_ANY_SPLIT if node.since("1.27") else OLDEST_VERSIONS)
    for slot in node.slots:
        node.need_rank(0, MAX_RANK, slot)
        if not node.since("1.23"):
            _limited(node.shape(slot), "input")
        may_be_empty = node.op_type == "Resize" and slot > 0
        need(0 not in node.shape(slot) or may_be_empty, "no input may be empty")
    if check := checks.get(node.op_type):
        check(node)


def _limited(shape: tuple[Dimension, ...], role: str) -> None:
    sizes = [size for size in shape if isinstance(size, int)]
    need(max(sizes, default=0) <= MAX_SIZE, f"no {role} may have a size above {MAX_SIZE}")


def _network_arg_max(node: OfferedNode) -> None:
    node.need_attribute("select_last_index", 0)
    readers = [node.operation for node in node.values.readers.get(node.unit.output.name, ())]
    is_cast = any(r.op_type == "Cast" and r.get("to") == INT32 for r in readers)
    need(len(readers) == 1 or not is_cast, "a Cast to int32 must be its only reader")


def _batch_normalization(node: OfferedNode) -> None:
    node.need_rank(4, 4)
    common.batch_normalization(node)


def _normalization(node: OfferedNode) -> None:
    node.need_one_output()
    node.need_attribute("stash_type", 1)
    node.need_constant("scale and bias", 1, 2)
    for slot in node.slots:
        node.need_type([node.element()], slot)


def _cast(node: OfferedNode) -> None:
    if not node.since("1.27"):
        need(node.port(0).name in node.values.makers, "its input must come from a node")
    target = node.get("to", 0)
    need(target in _program_types(node), f"it must not cast to {element_name(target)}")


def _network_cast(node: OfferedNode) -> None:
    maker = node.values.makers.get(node.port(0).name)
    if not maker or maker.operation.label != "ArgMax":
        raise RefusedError("it must follow an ArgMax")
    need(node.get("to", 0) == INT32, "it must cast to int32")
    arg_max = NodeUnit(maker, [Port(name) for name in maker.inputs], node.port(0), [maker])
    try:
        _check_network(OfferedNode(arg_max, node.values, node.release))
    except RefusedError:
        need(False, "the provider must take the ArgMax before it")


def _clip(node: OfferedNode) -> None:
    bounds = common.constant_bounds(node)
    need(bounds and bounds[0] != bounds[1], "its bounds must differ")


def _concat(node: OfferedNode) -> None:
    need(len(node.slots) > 1, "it must have several inputs")


def _network_concat(node: OfferedNode) -> None:
    _concat(node)
    node.need_rank(4, 4)
    need(node.get("axis", 1) in (1, -3), "it must join along the channels")


def _conv(node: OfferedNode) -> None:
    node.need_rank(3, 4, slot=1)
    node.need_constant("bias", 2)
    if node.since("1.23"):
        for slot in (0, 1):
            _limited(node.shape(slot), "input")
        shape = node.values.shape(name := node.unit.output.name)
        if shape is None:
            raise RefusedError("its result has an unknown rank", name, "shape")
        _limited(shape, "result")


def _network_conv(node: OfferedNode) -> None:
    node.need_constant("weights", 1)
    _conv(node)


def _fused_conv(node: OfferedNode) -> None:
    _conv(node)
    need(not node.has(3), "it must not add a fourth input")
    activations = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip", "HardSigmoid")
    node.need_attribute("activation", "", *activations)


def _conv_transpose(node: OfferedNode) -> None:
    node.need_constant("weights and bias", 1, 2)
    for slot in (0, 1):
        _limited(node.shape(slot), "input")
    node.need_attribute("auto_pad", "NOTSET", "NOTSET", "VALID")
    need(len(set(node.ints("pads"))) <= 1, "all pads must be equal")
    need(not node.ints("output_shape"), "it must have no output_shape")
    need(not any(node.ints("output_padding")), "output_padding must be 0")


def _depth_to_space(node: OfferedNode) -> None:
    if node.get("mode", "DCR") == "CRD":
        node.fixed()


def _gather(node: OfferedNode) -> None:
    data, indices = len(node.shape(0)), len(node.shape(1))
    if not indices:
        need(node.since("1.27"), "its index must not be a scalar")
        node.need_rank(1, MAX_RANK - 1)
        node.fixed()
    need(data + indices - 1 <= MAX_RANK, f"its result must have rank {MAX_RANK} at most")


def _gather_nd(node: OfferedNode) -> None:
    node.need_attribute("batch_dims", 0)
    node.need_constant("indices", 1)
    node.fixed(0, slice(node.fixed(1)[-1]))


def _gemm(node: OfferedNode) -> None:
    node.need_constant("weights and bias", 1, 2)
    common.plain_gemm(node)
    if node.has(2):
        width = node.fixed(1)[0 if node.get("transB", 0) else 1]
        need(node.fixed(2) in ([], [1], [width], [1, width]), "its bias must be one row")


def _matmul(node: OfferedNode) -> None:
    is_vector = [len(node.shape(slot)) == 1 for slot in (0, 1)]
    need(is_vector[0] == is_vector[1], "it must not multiply a vector with a matrix")


def _network_matmul(node: OfferedNode) -> None:
    node.need_constant("second factor", 1)
    node.need_rank(2, 2, slot=0)
    node.need_rank(2, 2, slot=1)


def _grid_sample(node: OfferedNode) -> None:
    node.need_rank(4, 4)
    node.need_attribute("mode", "linear", "linear", "bilinear")
    is_reflected = node.get("padding_mode", "zeros") == "reflection"
    need(node.get("align_corners", 0) or not is_reflected, "reflection needs align_corners")


def _pad(node: OfferedNode) -> None:
    node.need_rank(1, MAX_RANK)
    node.need_attribute("mode", "constant", "constant", "reflect")
    if node.get("mode", "constant") == "constant":
        common.constant_padding(node)
        node.need_constant("axes", 3)
        return
    for axis, pad in _image_pads(node, common.growing_pads(node)):
        size = node.shape()[axis]
        need(not isinstance(size, int) or pad < size, "it must reflect less than a whole axis")


def _network_pad(node: OfferedNode) -> None:
    node.need_rank(2, MAX_RANK)
    pads = common.constant_padding(node)
    need(node.has(2), "it must be given its value")
    _image_pads(node, pads)


def _image_pads(node: OfferedNode, pads: list[float]) -> list[tuple[int, float]]:
    """Return the axis and the size of each pad that is not 0."""
    rank = len(node.shape())
    axes = [int(axis) % rank for axis in node.numbers(3, "axes") or range(rank)]
    found = [(axis, pad) for axis, pad in zip(axes * 2, pads, strict=True) if pad]
    need(all(axis >= rank - 2 for axis, _ in found), "it must pad the last two axes only")
    return found


def _network_pool(node: OfferedNode) -> None:
    common.pool(node)
    node.need_attribute("ceil_mode", 0)


def _prelu(node: OfferedNode) -> None:
    node.need_rank(3, 4)
    node.need_constant("slope", 1)
    slope = node.fixed(1)
    is_single = prod(slope) == 1
    need(is_single or slope[1:] == [1, 1], "its slope must be one number, or one per channel")
    (channels,) = node.fixed(0, slice(-3, -2))
    need(channels > 1 or not is_single, "a single slope needs several channels")


def _network_reduction(node: OfferedNode) -> None:
    if not node.numbers(1, "axes"):
        node.need_attribute("noop_with_empty_axes", 0)


def _reshape(node: OfferedNode) -> None:
    node.need_rank(1, MAX_RANK)
    need(1 <= len(common.new_shape(node)) <= MAX_RANK, f"its result must have rank 1 to {MAX_RANK}")
    node.fixed()


def _shape(node: OfferedNode) -> None:
    rank = len(node.shape())
    need(range(rank)[node.get("start", 0) : node.get("end", rank)], "its result must not be empty")


def _network_shape(node: OfferedNode) -> None:
    node.need_attribute("start", 0)
    need(node.get("end") is None, "it must have no end")


def _slice(node: OfferedNode) -> None:
    node.need_constant("bounds", 1, 2, 3, 4)
    node.fixed()
    need(0 not in (node.values.shape(node.unit.output.name) or ()), "its result must not be empty")


def _softmax(node: OfferedNode) -> None:
    if node.operation.since_version < 13 or not node.since("1.23"):
        node.fixed()


def _split(node: OfferedNode) -> None:
    parts = len(node.outputs)
    need(parts > 1, "it must have several outputs")
    lengths = node.numbers(1, "lengths") or node.ints("split")
    need(0 not in lengths, "no part may be empty")
    if lengths or node.get("num_outputs", 0) or node.since("1.27"):
        axis = node.get("axis", 0) % len(node.shape())
        (size,) = node.fixed(0, slice(axis, axis + 1))
        need(parts <= size, "no part may be empty")


def _tile(node: OfferedNode) -> None:
    repeats = node.values.numbers(node.port(1).name) or ()
    need(0 not in repeats, "its result must not be empty")


def _network_tile(node: OfferedNode) -> None:
    node.need_constant("repeats", 1)
    _tile(node)


def _unsqueeze(node: OfferedNode) -> None:
    added = len(node.numbers(1, "axes") or node.ints("axes"))
    need(len(node.shape()) + added <= MAX_RANK, f"its result must have rank {MAX_RANK} at most")


_SHARED: dict[str, Check] = by_label(
    {
        "BatchNormalization": _batch_normalization,
        "Clip": _clip,
        "Gather": _gather,
        "Gemm": _gemm,
        "Pow": lambda node: node.need_type([node.element()], slot=1),
        "PRelu": _prelu,
        "Reshape": _reshape,
        "Slice": _slice,
        "Softmax": _softmax,
        "Split": _split,
        "Squeeze": common.constant_axes,
    }
)
PROGRAM_CHECKS: dict[str, Check] = _SHARED | by_label(
    {
        common.POOLS: common.pool,
        "ArgMax": lambda node: node.need_attribute("select_last_index", 0),
        "Cast": _cast,
        "Concat": _concat,
        "Conv": _conv,
        "ConvTranspose": _conv_transpose,
        "DepthToSpace": _depth_to_space,
        "FusedConv": _fused_conv,
        "GatherND": _gather_nd,
        "GridSample": _grid_sample,
        "GroupNormalization InstanceNormalization LayerNormalization": _normalization,
        "MatMul": _matmul,
        "Pad": _pad,
        "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum": common.constant_axes,
        "Resize": partial(resize, is_program=True),
        "Shape": _shape,
        "Tile": _tile,
        "Unsqueeze": _unsqueeze,
        "Where": lambda node: node.need_type(FLOATS, slot=1),
    }
)
NETWORK_CHECKS: dict[str, Check] = _SHARED | by_label(
    {
        common.POOLS: _network_pool,
        "ArgMax": _network_arg_max,
        "Cast": _network_cast,
        "Concat": _network_concat,
        "Conv": _network_conv,
        "DepthToSpace": lambda node: node.need_attribute("mode", "DCR"),
        "Flatten": lambda node: node.need_rank(1, MAX_RANK),
        "LRN": lambda node: node.need_rank(3, 4),
        "MatMul": _network_matmul,
        "Pad": _network_pad,
        "ReduceMean ReduceSum": _network_reduction,
        "Resize": partial(resize, is_program=False),
        "Shape": _network_shape,
        "Tile": _network_tile,
    }
)
