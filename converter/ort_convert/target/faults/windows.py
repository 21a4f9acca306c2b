"""The faults of the kernels that slide a window or sample a grid."""

from itertools import cycle
from operator import ge

from ort_convert.formats.onnx.numbers import unpack_floats
from ort_convert.graph.elements import FLOAT, FLOAT16, INT8, INT32, UINT8
from ort_convert.graph.streams.payloads import read_all
from ort_convert.target.faults.fault import (
    FOR_SOME_INPUTS,
    KernelFault,
    always_refused,
    refused_before,
    wrong_before,
)
from ort_convert.target.operators.releases import releases_between, releases_from
from ort_convert.target.operators.typed_node import TypedNode, fixed_sizes
from ort_convert.target.operators.windows import (
    WEIGHTS_AT,
    WindowAxis,
    is_dilated_same,
    pads_to_same,
    window_axes,
)

CONVS = "Conv ConvInteger QLinearConv ms.FusedConv ms.QLinearConv"
POOLS = "AveragePool LpPool MaxPool"
ALL_POOLS = f"{POOLS} ms.NhwcMaxPool ms.QLinearAveragePool"
GLOBAL_POOLS = "GlobalAveragePool GlobalLpPool GlobalMaxPool"
EXPLICIT_PADS = "Convert the ONNX source with fixed sizes (--shape), or give the node explicit pads"
BY_PARTS = "Split it into steps of fewer axes, each with the other axes merged into the channels"


def rounds_up(node: TypedNode) -> bool:
    return bool(node.get("ceil_mode")) and not pads_to_same(node)


def has_open_pads(node: TypedNode) -> bool:
    """Whether the pads of SAME depend on a size that is not known."""
    axes = axes_of(node) if pads_to_same(node) else []
    return any(axis.room is None and min(axis.stride, axis.extent) > 1 for axis in axes)


def axes_of(node: TypedNode) -> list[WindowAxis]:
    """Return no axes if the window is not known, or the attributes do not fit it."""
    weights = node.shape(WEIGHTS_AT.get(node.operation.op_type, 1)) or ()
    widths = node.ints("kernel_shape") or fixed_sizes(weights[2:]) or ()
    first = 2 - node.get("channels_last", 0)
    return window_axes(node, [node.size(0, first + n) for n in range(len(widths))], widths)


def _has_wide_pads(node: TypedNode) -> bool:
    return any(map(ge, node.ints("pads"), cycle(node.ints("kernel_shape"))))


def _miscounts_padding(node: TypedNode) -> bool:
    """The kernel ends its windows by the wrong entry of `pads`, on all axes but the last."""
    if node.operation.since_version < 19 or not node.get("count_include_pad"):
        return False
    axes = axes_of(node)
    pads = [axis.before for axis in axes] + [axis.after for axis in axes]
    for n, axis in enumerate(axes[:-1]):
        taken, meant = pads[2 * n + 1], axis.after
        if node.get("ceil_mode") or max(node.ints("dilations"), default=1) > 1:
            overhang = max(taken, meant)
        else:
            overhang = meant - (axis.room or 0) % axis.stride
        if has_open_pads(node) or min(overhang, taken) != min(overhang, meant):
            return True
    return False


def _starts_in_padding(node: TypedNode) -> bool:
    """Older kernels keep a last window that starts behind the input."""
    return rounds_up(node) and any(
        (a.stride - 1 if a.room is None else -a.room % a.stride) + a.after >= a.extent
        for a in axes_of(node)
    )


def _counts_overhang(node: TypedNode) -> bool:
    """Older kernels count the cells of a last window that lie behind the padding."""
    is_counting = rounds_up(node) and node.get("count_include_pad")
    return is_counting and any((1 if a.room is None else a.room) % a.stride for a in axes_of(node))


def _pads_negatively(node: TypedNode) -> object:
    """SAME asks for less than no padding, which only the vectorised kernels refuse."""
    is_plain = node.element(0) in (FLOAT, FLOAT16) and not is_dilated_same(node)
    is_newer = node.operation.label == "AveragePool" and node.operation.since_version >= 19
    if (
        not (pads_to_same(node) and is_plain)
        or is_newer
        or node.get("storage_order")
        or node.outputs[1:]
    ):
        return False
    short = [axis for axis in axes_of(node) if axis.spare > 0]
    return any(axis.room is not None for axis in short) or (short and FOR_SOME_INPUTS)


def _resized_rank(node: TypedNode) -> int | None:
    """The count of scales or sizes tells the rank too, unless they are for some axes only."""
    counts = () if node.ints("axes") else (node.size(len(node.inputs) - 1, 0),)
    return next((n for n in (node.rank(0), *counts) if n and isinstance(n, int)), None)


def _scales(node: TypedNode) -> dict[int, float]:
    """Map each axis to its factor, if that is known and is not 1."""
    pairs = enumerate(zip(node.shape(0) or (), node.result or (), strict=False))
    scales = {n: b / a for n, (a, b) in pairs if a and isinstance(a, int) and isinstance(b, int)}
    given = node.constant(2 if node.operation.since_version > 10 else 1)
    rank = _resized_rank(node)
    if rank and given and given.element == FLOAT and given.element_count <= rank:
        axes = [axis % rank for axis in node.ints("axes") or range(given.element_count)]
        scales |= zip(axes, unpack_floats(read_all(given.payload)), strict=False)
    return {axis: scale for axis, scale in scales.items() if scale != 1}


def _scales_other_axes(node: TypedNode) -> bool:
    mode, rank = node.get("mode"), _resized_rank(node)
    if mode not in ("linear", "cubic") or rank in (None, 2) or (mode, rank) == ("linear", 3):
        return False
    scales = _scales(node)
    if rank == 4 and scales.keys() <= {1, 2} and 1 in scales:  # The channels come last.
        return mode == "cubic" and not node.get("antialias") and min(scales.values()) < 1
    return rank not in ((4, 5) if mode == "linear" else (4,)) or min(scales, default=2) < 2


def _is_plain_cubic(node: TypedNode) -> bool:
    return node.get("mode") == "cubic" and not node.get("antialias")


def _is_cubic_on_integers(node: TypedNode) -> bool:
    """The kernel copies what is not scaled, and has other code for channels that come last."""
    is_suspect = _is_plain_cubic(node) and node.element(0) in (INT8, INT32, UINT8)
    return (
        is_suspect and bool(_scales(node)) and (_resized_rank(node) != 4 or 1 not in _scales(node))
    )


WINDOW_FAULTS = (
    always_refused(CONVS, "with SAME padding and dilations", is_dilated_same, EXPLICIT_PADS),
    wrong_before(
        "1.20",
        CONVS,
        "with SAME padding and strides far wider than the window",
        lambda node: pads_to_same(node) and any(axis.spare > 1 for axis in axes_of(node)),
    ),
    KernelFault(
        "ConvTranspose",
        "with an output_padding as large as the stride",
        releases_from("1.28"),
        lambda node: any(map(ge, node.ints("output_padding"), node.ints("strides") or cycle([1]))),
        "Take it off the pads at the end, and append the rest with a Pad before the bias",
    ),
    always_refused(
        f"{POOLS} {GLOBAL_POOLS} ms.QLinearAveragePool",
        "over more than three axes",
        lambda node: len(node.ints("kernel_shape")) > 3 or (node.rank(0) or 0) > 5,
        BY_PARTS,
    ),
    always_refused(
        ALL_POOLS,
        "with pads as large as the window",
        _has_wide_pads,
        "Pad with a node of its own, and allow for those cells in a mean or an index",
    ),
    always_refused(
        "MaxUnpool",
        "over more than three axes, or with pads as large as the window",
        lambda node: len(node.ints("kernel_shape")) > 3 or _has_wide_pads(node),
        "Scatter the flattened values into zeros",
    ),
    KernelFault(
        "AveragePool MaxPool",
        "with SAME padding and strides wider than the window",
        releases_from("1.30"),
        _pads_negatively,
        EXPLICIT_PADS,
    ),
    wrong_before(
        "1.21",
        ALL_POOLS,
        "with ceil_mode and a last window that starts in the padding",
        _starts_in_padding,
    ),
    wrong_before("1.21", "AveragePool", "with count_include_pad and ceil_mode", _counts_overhang),
    KernelFault(
        "AveragePool",
        "with count_include_pad and ceil_mode",
        releases_between("1.21", "1.28"),
        lambda node: node.operation.since_version < 19 and _counts_overhang(node),
        is_silent=True,
    ),
    KernelFault(
        "AveragePool",
        "with count_include_pad and uneven pads",
        releases_between("1.21", "1.24"),
        _miscounts_padding,
        is_silent=True,
    ),
    wrong_before(
        "1.21",
        POOLS,
        "with a window that may be wider than its padded input",
        lambda node: (
            is_dilated_same(node) or any(-a.stride < (a.room or 0) < 0 for a in axes_of(node))
        ),
    ),
    always_refused(
        "Resize Upsample",
        "in this mode along these axes",
        _scales_other_axes,
        "Resize two axes at a time, as the last two of four",
    ),
    always_refused(
        "Resize", "in cubic mode on integers", _is_cubic_on_integers, "Cast to float around it"
    ),
    refused_before(
        "1.22",
        "Resize",
        "in cubic mode with the channels last",
        lambda node: _is_plain_cubic(node) and _resized_rank(node) == 4 and 1 in _scales(node),
    ),
    wrong_before(
        "1.27", "Resize", "with negative axes", lambda node: min(node.ints("axes"), default=0) < 0
    ),
    wrong_before(
        "1.18",
        "Resize",
        "with antialias, in two dimensions or on a region",
        lambda node: node.get("antialias") and (node.rank(0) in (None, 2) or node.size(1, 0)),
    ),
    always_refused(
        "GridSample",
        "except in four dimensions, or in five if it is not cubic",
        lambda node: (
            {node.rank(0), node.rank(1)} - {None, 4, 4 if node.get("mode") == "cubic" else 5}
        ),
        "Use linear mode in five dimensions, and give three a fourth of size 1",
    ),
    wrong_before(
        "1.17",
        "GridSample",
        "in bicubic mode with border padding",
        lambda node: (node.get("mode"), node.get("padding_mode")) == ("bicubic", "border"),
    ),
    always_refused(
        "DeformConv",
        "except on images of two axes",
        lambda node: node.rank(0) not in (None, 4),
        "Give a signal a height of 1",
    ),
    wrong_before(
        "1.28",
        "Col2Im",
        "on a batch of other than two axes",
        lambda node: node.size(1, 0) != 2 and node.size(0, 0) != 1,
    ),
)
