"""The conditions of the CoreML provider, for ML Programs and for the older neural networks.

They are those of ONNX Runtime 1.21, on CoreML 7 and with the provider's default options.
"""

from functools import partial
from math import prod

from ort_convert.graph.elements import BOOL, FLOAT, FLOAT16, INT32, INT64
from ort_convert.providers import common
from ort_convert.providers.coreml_resize import resize
from ort_convert.providers.site import Check, Site, by_operator, need

MAX_RANK, MAX_SIZE = 5, 16384
FLOATS = (FLOAT, FLOAT16)
NUMBERS = (*FLOATS, INT32, INT64)
OLDEST_VERSIONS = common.OLDEST_VERSIONS | {"Relu": 6, "PRelu": 6, "Max": 7}
# The provider's source takes these, though its lists omit or misspell them.
UNLISTED_IN_PROGRAMS = ("ArgMax", "BatchNormalization", "ReduceMin", "ReduceProd")
UNLISTED_IN_NETWORKS = ("ReduceMean", "ReduceSum")
PROGRAM_TYPES = {
    "And": (BOOL,),
    "Where": (BOOL,),
    "Cast": NUMBERS,
    "Shape": (*FLOATS, INT32),
    "Slice": (*FLOATS, INT64),
}
NETWORK_TYPES = {"Cast": (INT64,), "Gather": (FLOAT, INT64), "Slice": (FLOAT, INT64)}


def check_program(site: Site) -> None:
    site.need_type(PROGRAM_TYPES.get(site.op_type, FLOATS))
    _check(site, PROGRAM_CHECKS)


def check_network(site: Site) -> None:
    site.need_type(NETWORK_TYPES.get(site.op_type, (FLOAT,)))
    _check(site, NETWORK_CHECKS)


def _check(site: Site, checks: dict[str, Check]) -> None:
    site.need_version(OLDEST_VERSIONS)
    for slot in site.slots:
        site.need_rank(0, MAX_RANK, slot)
        sizes = [size for size in site.shape(slot) if isinstance(size, int)]
        need(max(sizes, default=0) <= MAX_SIZE, f"no input may have a size above {MAX_SIZE}")
        need(0 not in sizes or site.op_type == "Resize", "no input may be empty")
    if check := checks.get(site.op_type):
        check(site)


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
    need(site.port(0).name in site.values.makers, "its input must come from a node")
    need(site.get("to", 0) in NUMBERS, "it must cast to float, float16, int32 or int64")


def _network_cast(site: Site) -> None:
    maker = site.values.makers.get(site.port(0).name)
    need(maker and maker.operation.label == "ArgMax", "it must follow an ArgMax")
    need(site.get("to", 0) == INT32, "it must cast to int32")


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


def _network_conv(site: Site) -> None:
    site.need_constant("weights", 1)
    _conv(site)


def _fused_conv(site: Site) -> None:
    _conv(site)
    need(not site.has(3), "it must not add a fourth input")


def _conv_transpose(site: Site) -> None:
    site.need_constant("weights and bias", 1, 2)
    site.need_attribute("auto_pad", "NOTSET", "NOTSET", "VALID")
    need(len(set(site.ints("pads"))) <= 1, "all pads must be equal")
    need(not site.ints("output_shape"), "it must have no output_shape")
    need(not any(site.ints("output_padding")), "output_padding must be 0")


def _depth_to_space(site: Site) -> None:
    if site.get("mode", "DCR") == "CRD":
        site.fixed()


def _gather(site: Site) -> None:
    data, indices = len(site.shape(0)), len(site.shape(1))
    need(indices, "its index must not be a scalar")
    need(data + indices - 1 <= MAX_RANK, f"its result must have rank {MAX_RANK} at most")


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
    site.need_rank(2, MAX_RANK)
    pads, rank = common.constant_padding(site), len(site.shape())
    need(site.has(2), "it must be given its value")
    axes = site.numbers(3, "axes") or range(rank)
    padded = {axis % rank for axis, pad in zip([*axes, *axes], pads, strict=True) if pad}
    need(padded <= {rank - 2, rank - 1}, "it must pad the last two axes only")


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
    site.fixed()


def _split(site: Site) -> None:
    need(len(site.unit.node.outputs) > 1, "it must have several outputs")
    need(0 not in site.numbers(1, "lengths"), "no part may be empty")
    if site.has(1) or site.get("num_outputs", 0):
        axis = site.get("axis", 0) % len(site.shape())
        site.fixed(0, slice(axis, axis + 1))


def _unsqueeze(site: Site) -> None:
    added = len(site.numbers(1, "axes") or site.ints("axes"))
    need(len(site.shape()) + added <= MAX_RANK, f"its result must have rank {MAX_RANK} at most")


POOLS = "AveragePool MaxPool GlobalAveragePool GlobalMaxPool"
_SHARED = by_operator(
    {
        "ArgMax": lambda site: site.need_attribute("select_last_index", 0),
        "BatchNormalization": _batch_normalization,
        "Clip": _clip,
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
        "Cast": _cast,
        "Concat": _concat,
        "Conv": _conv,
        "ConvTranspose": _conv_transpose,
        "DepthToSpace": _depth_to_space,
        "FusedConv": _fused_conv,
        "GatherND": lambda site: site.need_attribute("batch_dims", 0),
        "GridSample": _grid_sample,
        "GroupNormalization InstanceNormalization LayerNormalization": _normalization,
        "MatMul": _matmul,
        "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum": common.constant_axes,
        "Resize": partial(resize, is_program=True),
        "Shape": _shape,
        "Unsqueeze": _unsqueeze,
        "Where": lambda site: site.need_type(FLOATS, slot=1),
    }
)
NETWORK_CHECKS = _SHARED | by_operator(
    {
        POOLS: _network_pool,
        "Cast": _network_cast,
        "Concat": _network_concat,
        "Conv": _network_conv,
        "DepthToSpace": lambda site: site.need_attribute("mode", "DCR"),
        "Flatten": lambda site: site.need_rank(1, MAX_RANK),
        "Gather": _gather,
        "LRN": lambda site: site.need_rank(3, 4),
        "MatMul": _network_matmul,
        "Pad": _pad,
        "ReduceMean ReduceSum": _network_reduction,
        "Resize": partial(resize, is_program=False),
        "Shape": _network_shape,
    }
)
