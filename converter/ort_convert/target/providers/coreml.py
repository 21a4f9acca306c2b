"""The conditions of the CoreML provider, for ML Programs and for the older neural networks.

They follow the release of ONNX Runtime, on CoreML 7 and with the provider's default options.
"""

from functools import partial
from math import prod

from ort_convert.graph.elements import BOOL, FLOAT, FLOAT16, INT32, INT64, element_name
from ort_convert.graph.model import Node
from ort_convert.graph.value_types import Dimension
from ort_convert.target.operators.releases import Releases
from ort_convert.target.providers import common
from ort_convert.target.providers.coreml_resize import resize
from ort_convert.target.providers.history import has_reached, operators_at
from ort_convert.target.providers.site import (
    Check,
    Conditions,
    Reason,
    RefusedError,
    Site,
    by_operator,
    need,
)
from ort_convert.target.providers.units import Port, Unit
from ort_convert.target.providers.values import Values

MAX_RANK, MAX_SIZE = 5, 16384
FLOATS = (FLOAT, FLOAT16)
NUMBERS = (*FLOATS, INT32, INT64)
OLDEST_VERSIONS = (
    common.OLDEST_VERSIONS | {"Max": 7} | dict.fromkeys(["Relu", "PRelu", "Elu", "HardSigmoid"], 6)
)
OLDEST_VERSIONS_WITH_ANY_SPLIT = OLDEST_VERSIONS | {"Split": 1}
# The provider's source takes these, though its lists omit or misspell them.
UNLISTED_IN_PROGRAMS = ("ArgMax", "BatchNormalization", "ReduceMin", "ReduceProd")
UNLISTED_IN_NETWORKS = ("ReduceMean", "ReduceSum")
# Too little work to pay for a partition.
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


def program_conditions(release: Releases) -> Conditions:
    operators = operators_at(release, "coreml", UNLISTED_IN_PROGRAMS)
    return _with_partitions(Conditions(release, operators, check_program))


def network_conditions(release: Releases) -> Conditions:
    operators = operators_at(release, "coreml-neuralnetwork", UNLISTED_IN_NETWORKS)
    return _with_partitions(Conditions(release, operators, check_network))


def _with_partitions(found: Conditions) -> Conditions:
    is_picky = has_reached(found.release, "1.27")
    return found._replace(fault_of_partition=fault_of_partition) if is_picky else found


def check_program(site: Site) -> None:
    site.need_type(_program_types(site))
    _check(site, PROGRAM_CHECKS)


def check_network(site: Site) -> None:
    site.need_type(NETWORK_TYPES.get(site.op_type, (FLOAT,)))
    _check(site, NETWORK_CHECKS)


def fault_of_partition(values: Values, nodes: list[Node]) -> str:
    is_trivial = all(node.operation.op_type in TRIVIAL for node in nodes)
    return "its partition would do too little work" if is_trivial else ""


def _program_types(site: Site) -> tuple[int, ...]:
    usual = (*FLOATS, INT64) if site.since("1.23") else FLOATS
    if site.op_type == "Cast":
        return (*NUMBERS, BOOL) if site.since("1.27") else NUMBERS
    if site.op_type == "Gather":
        return usual if site.since("1.24") else (FLOAT, INT64)
    if site.op_type == "Shape":
        return (*usual, INT32)
    return PROGRAM_TYPES.get(site.op_type, usual)


def _check(site: Site, checks: dict[str, Check]) -> None:
    site.need_version(OLDEST_VERSIONS_WITH_ANY_SPLIT if site.since("1.27") else OLDEST_VERSIONS)
    for slot in site.slots:
        site.need_rank(0, MAX_RANK, slot)
        if not site.since("1.23"):
            _limited(site.shape(slot), "input")
        may_be_empty = site.op_type == "Resize" and slot > 0
        need(0 not in site.shape(slot) or may_be_empty, "no input may be empty")
    if check := checks.get(site.op_type):
        check(site)


def _limited(shape: tuple[Dimension, ...], role: str) -> None:
    sizes = [size for size in shape if isinstance(size, int)]
    need(max(sizes, default=0) <= MAX_SIZE, f"no {role} may have a size above {MAX_SIZE}")


def _network_arg_max(site: Site) -> None:
    site.need_attribute("select_last_index", 0)
    readers = [node.operation for node in site.values.readers.get(site.unit.output.name, ())]
    is_cast = any(r.op_type == "Cast" and r.get("to") == INT32 for r in readers)
    need(len(readers) == 1 or not is_cast, "a Cast to int32 must be its only reader")


def _batch_normalization(site: Site) -> None:
    site.need_rank(4, 4)
    common.batch_normalization(site)


def _normalization(site: Site) -> None:
    site.need_one_output()
    site.need_attribute("stash_type", 1)
    site.need_constant("scale and bias", 1, 2)
    for slot in site.slots:
        site.need_type([site.element()], slot)


def _cast(site: Site) -> None:
    if not site.since("1.27"):
        need(site.port(0).name in site.values.makers, "its input must come from a node")
    target = site.get("to", 0)
    need(target in _program_types(site), f"it must not cast to {element_name(target)}")


def _network_cast(site: Site) -> None:
    maker = site.values.makers.get(site.port(0).name)
    if not maker or maker.operation.label != "ArgMax":
        raise RefusedError(Reason("condition", "it must follow an ArgMax"))
    need(site.get("to", 0) == INT32, "it must cast to int32")
    arg_max = Unit(maker, [Port(name) for name in maker.inputs], site.port(0))
    try:
        check_network(Site(arg_max, site.values, site.release))
    except RefusedError:
        need(False, "the provider must take the ArgMax before it")


def _clip(site: Site) -> None:
    bounds = common.constant_bounds(site)
    need(bounds and bounds[0] != bounds[1], "its bounds must differ")


def _concat(site: Site) -> None:
    need(len(site.slots) > 1, "it must have several inputs")


def _network_concat(site: Site) -> None:
    _concat(site)
    site.need_rank(4, 4)
    need(site.get("axis", 1) in (1, -3), "it must join along the channels")


def _conv(site: Site) -> None:
    site.need_rank(3, 4, slot=1)
    site.need_constant("bias", 2)
    if site.since("1.23"):
        for slot in (0, 1):
            _limited(site.shape(slot), "input")
        shape = site.values.shape(name := site.unit.output.name)
        if shape is None:
            raise RefusedError(Reason("shape", "its result has an unknown rank", name))
        _limited(shape, "result")


def _network_conv(site: Site) -> None:
    site.need_constant("weights", 1)
    _conv(site)


def _fused_conv(site: Site) -> None:
    _conv(site)
    need(not site.has(3), "it must not add a fourth input")
    activations = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip", "HardSigmoid")
    site.need_attribute("activation", "", *activations)


def _conv_transpose(site: Site) -> None:
    site.need_constant("weights and bias", 1, 2)
    for slot in (0, 1):
        _limited(site.shape(slot), "input")
    site.need_attribute("auto_pad", "NOTSET", "NOTSET", "VALID")
    need(len(set(site.ints("pads"))) <= 1, "all pads must be equal")
    need(not site.ints("output_shape"), "it must have no output_shape")
    need(not any(site.ints("output_padding")), "output_padding must be 0")


def _depth_to_space(site: Site) -> None:
    if site.get("mode", "DCR") == "CRD":
        site.fixed()


def _gather(site: Site) -> None:
    data, indices = len(site.shape(0)), len(site.shape(1))
    if not indices:
        need(site.since("1.27"), "its index must not be a scalar")
        site.need_rank(1, MAX_RANK - 1)
        site.fixed()
    need(data + indices - 1 <= MAX_RANK, f"its result must have rank {MAX_RANK} at most")


def _gather_nd(site: Site) -> None:
    site.need_attribute("batch_dims", 0)
    site.need_constant("indices", 1)
    site.fixed(0, slice(site.fixed(1)[-1]))


def _gemm(site: Site) -> None:
    site.need_constant("weights and bias", 1, 2)
    common.plain_gemm(site)
    if site.has(2):
        width = site.fixed(1)[0 if site.get("transB", 0) else 1]
        need(site.fixed(2) in ([], [1], [width], [1, width]), "its bias must be one row")


def _matmul(site: Site) -> None:
    is_vector = [len(site.shape(slot)) == 1 for slot in (0, 1)]
    need(is_vector[0] == is_vector[1], "it must not multiply a vector with a matrix")


def _network_matmul(site: Site) -> None:
    site.need_constant("second factor", 1)
    site.need_rank(2, 2, slot=0)
    site.need_rank(2, 2, slot=1)


def _grid_sample(site: Site) -> None:
    site.need_rank(4, 4)
    site.need_attribute("mode", "linear", "linear", "bilinear")
    is_reflected = site.get("padding_mode", "zeros") == "reflection"
    need(site.get("align_corners", 0) or not is_reflected, "reflection needs align_corners")


def _pad(site: Site) -> None:
    site.need_rank(1, MAX_RANK)
    site.need_attribute("mode", "constant", "constant", "reflect")
    if site.get("mode", "constant") == "constant":
        common.constant_padding(site)
        site.need_constant("axes", 3)
        return
    pads = site.numbers(1, "pads")
    need(min(pads, default=0) >= 0, "pads must not be negative")
    for axis, pad in _image_pads(site, pads):
        size = site.shape()[axis]
        need(not isinstance(size, int) or pad < size, "it must reflect less than a whole axis")


def _network_pad(site: Site) -> None:
    site.need_rank(2, MAX_RANK)
    pads = common.constant_padding(site)
    need(site.has(2), "it must be given its value")
    _image_pads(site, pads)


def _image_pads(site: Site, pads: list[float]) -> list[tuple[int, float]]:
    """Each pad that is not 0, after its axis."""
    rank = len(site.shape())
    axes = [int(axis) % rank for axis in site.numbers(3, "axes") or range(rank)]
    found = [(axis, pad) for axis, pad in zip(axes * 2, pads, strict=True) if pad]
    need(all(axis >= rank - 2 for axis, _ in found), "it must pad the last two axes only")
    return found


def _network_pool(site: Site) -> None:
    common.pool(site)
    site.need_attribute("ceil_mode", 0)


def _prelu(site: Site) -> None:
    site.need_rank(3, 4)
    site.need_constant("slope", 1)
    slope = site.fixed(1)
    is_single = prod(slope) == 1
    need(is_single or slope[1:] == [1, 1], "its slope must be one number, or one per channel")
    (channels,) = site.fixed(0, slice(-3, -2))
    need(channels > 1 or not is_single, "a single slope needs several channels")


def _network_reduction(site: Site) -> None:
    if not site.numbers(1, "axes"):
        site.need_attribute("noop_with_empty_axes", 0)


def _reshape(site: Site) -> None:
    site.need_rank(1, MAX_RANK)
    need(1 <= len(common.new_shape(site)) <= MAX_RANK, f"its result must have rank 1 to {MAX_RANK}")
    site.fixed()


def _shape(site: Site) -> None:
    rank = len(site.shape())
    need(range(rank)[site.get("start", 0) : site.get("end", rank)], "its result must not be empty")


def _network_shape(site: Site) -> None:
    site.need_attribute("start", 0)
    need(site.operation.get("end") is None, "it must have no end")


def _slice(site: Site) -> None:
    site.need_constant("bounds", 1, 2, 3, 4)
    site.fixed()
    need(0 not in (site.values.shape(site.unit.output.name) or ()), "its result must not be empty")


def _softmax(site: Site) -> None:
    if site.operation.since_version < 13 or not site.since("1.23"):
        site.fixed()


def _split(site: Site) -> None:
    parts = len(site.unit.node.outputs)
    need(parts > 1, "it must have several outputs")
    lengths = site.numbers(1, "lengths") or site.ints("split")
    need(0 not in lengths, "no part may be empty")
    if lengths or site.get("num_outputs", 0) or site.since("1.27"):
        axis = site.get("axis", 0) % len(site.shape())
        (size,) = site.fixed(0, slice(axis, axis + 1))
        need(parts <= size, "no part may be empty")


def _tile(site: Site) -> None:
    repeats = site.values.numbers(site.port(1).name) or ()
    need(0 not in repeats, "its result must not be empty")


def _network_tile(site: Site) -> None:
    site.need_constant("repeats", 1)
    _tile(site)


def _unsqueeze(site: Site) -> None:
    added = len(site.numbers(1, "axes") or site.ints("axes"))
    need(len(site.shape()) + added <= MAX_RANK, f"its result must have rank {MAX_RANK} at most")


POOLS = "AveragePool MaxPool GlobalAveragePool GlobalMaxPool"
_SHARED = by_operator(
    {
        "BatchNormalization": _batch_normalization,
        "Clip": _clip,
        "Gather": _gather,
        "Gemm": _gemm,
        "Pow": lambda site: site.need_type([site.element()], slot=1),
        "PRelu": _prelu,
        "Reshape": _reshape,
        "Slice": _slice,
        "Softmax": _softmax,
        "Split": _split,
        "Squeeze": common.constant_axes,
    }
)
PROGRAM_CHECKS = _SHARED | by_operator(
    {
        POOLS: common.pool,
        "ArgMax": lambda site: site.need_attribute("select_last_index", 0),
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
        "Where": lambda site: site.need_type(FLOATS, slot=1),
    }
)
NETWORK_CHECKS = _SHARED | by_operator(
    {
        POOLS: _network_pool,
        "ArgMax": _network_arg_max,
        "Cast": _network_cast,
        "Concat": _network_concat,
        "Conv": _network_conv,
        "DepthToSpace": lambda site: site.need_attribute("mode", "DCR"),
        "Flatten": lambda site: site.need_rank(1, MAX_RANK),
        "LRN": lambda site: site.need_rank(3, 4),
        "MatMul": _network_matmul,
        "Pad": _network_pad,
        "ReduceMean ReduceSum": _network_reduction,
        "Resize": partial(resize, is_program=False),
        "Shape": _network_shape,
        "Tile": _network_tile,
    }
)
