"""The faults of the kernels that slide a window or sample a grid."""

from itertools import cycle
from operator import ge
from typing import NamedTuple

from ort_convert.formats.onnx.numbers import unpack_floats
from ort_convert.graph.elements import FLOAT, FLOAT16, INT8, INT32, UINT8
from ort_convert.graph.streams.payloads import read_all
from ort_convert.graph.value_types import Dimension, shape_of
from ort_convert.target.operators.faults import FOR_SOME_INPUTS, MS, Fault, Use
from ort_convert.target.operators.releases import (
    ALL_RELEASES,
    releases_before,
    releases_between,
    releases_from,
)
from ort_convert.target.operators.shape_faults import WEIGHTS_AT

CONVS = f"Conv ConvInteger QLinearConv {MS}FusedConv {MS}QLinearConv"
POOLS = "AveragePool LpPool MaxPool"
ALL_POOLS = f"{POOLS} {MS}NhwcMaxPool {MS}QLinearAveragePool"
GLOBAL_POOLS = "GlobalAveragePool GlobalLpPool GlobalMaxPool"
EXPLICIT_PADS = "Convert the ONNX source with fixed sizes (--shape), or give the node explicit pads"
BY_PARTS = "Split it into steps of fewer axes, each with the other axes merged into the channels"


class Axis(NamedTuple):
    size: Dimension
    width: int
    extent: int  # The width with its dilation.
    stride: int
    before: int  # With SAME, the pads are the standard's, and the most that an open size can need.
    after: int

    @property
    def room(self) -> int | None:
        """How far the window can move."""
        size = self.size
        return size + self.before + self.after - self.extent if isinstance(size, int) else None

    @property
    def spare(self) -> int:
        """How many cells SAME may leave behind the last window."""
        rest = (self.size - 1) % self.stride if isinstance(self.size, int) else self.stride - 1
        return rest + 1 - self.extent


def is_same(use: Use) -> bool:
    return use.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def is_dilated_same(use: Use) -> bool:
    return is_same(use) and max(use.ints("dilations"), default=1) > 1


def rounds_up(use: Use) -> bool:
    return bool(use.get("ceil_mode")) and not is_same(use)


def has_open_pads(use: Use) -> bool:
    return is_same(use) and any(
        a.room is None and min(a.stride, a.extent) > 1 for a in axes_of(use)
    )


def axes_of(use: Use) -> list[Axis]:
    """Empty if the window is not known, or the attributes do not fit it."""
    weights = use.shape(WEIGHTS_AT.get(use.operation.op_type, 1)) or ()
    window = use.ints("kernel_shape") or [n if isinstance(n, int) else 0 for n in weights[2:]]
    rank, mode, axes = len(window), use.get("auto_pad"), []
    strides, gaps = (use.ints(name) or (1,) * rank for name in ("strides", "dilations"))
    pads = (mode != "VALID" and use.ints("pads")) or (0, 0) * rank
    if {len(strides), len(gaps), len(pads) / 2} != {rank} or min((*window, *strides, 1)) < 1:
        return []
    for n, (width, stride, gap) in enumerate(zip(window, strides, gaps, strict=True)):
        size = use.size(0, n + 2 - use.get("channels_last", 0))
        axis = Axis(size, width, (width - 1) * gap + 1, stride, pads[n], pads[rank + n])
        if is_same(use):
            total = max(0, -axis.spare) if isinstance(size, int) else axis.extent - 1
            before = (total + (mode == "SAME_LOWER")) // 2
            axis = axis._replace(before=before, after=total - before)
        axes.append(axis)
    return axes


def _has_wide_pads(use: Use) -> bool:
    return any(map(ge, use.ints("pads"), cycle(use.ints("kernel_shape"))))


def _miscounts_padding(use: Use) -> bool:
    """The kernel ends its windows by the wrong entry of `pads`, on all axes but the last."""
    if use.operation.since_version < 19 or not use.get("count_include_pad"):
        return False
    axes = axes_of(use)
    pads = [axis.before for axis in axes] + [axis.after for axis in axes]
    for n, axis in enumerate(axes[:-1]):
        taken, meant = pads[2 * n + 1], axis.after
        if use.get("ceil_mode") or max(use.ints("dilations"), default=1) > 1:
            overhang = max(taken, meant)
        else:
            overhang = meant - (axis.room or 0) % axis.stride
        if has_open_pads(use) or min(overhang, taken) != min(overhang, meant):
            return True
    return False


def _starts_in_padding(use: Use) -> bool:
    """Older kernels keep a last window that starts behind the input."""
    return rounds_up(use) and any(
        (a.stride - 1 if a.room is None else -a.room % a.stride) + a.after >= a.extent
        for a in axes_of(use)
    )


def _counts_overhang(use: Use) -> bool:
    """Older kernels count the cells of a last window that lie behind the padding."""
    is_counting = rounds_up(use) and use.get("count_include_pad")
    return is_counting and any((1 if a.room is None else a.room) % a.stride for a in axes_of(use))


def _pads_negatively(use: Use) -> object:
    """SAME asks for less than no padding, which only the vectorised kernels refuse."""
    is_plain = use.element(0) in (FLOAT, FLOAT16) and not is_dilated_same(use)
    is_newer = use.operation.label == "AveragePool" and use.operation.since_version >= 19
    if not (is_same(use) and is_plain) or is_newer or use.get("storage_order") or use.outputs[1:]:
        return False
    short = [axis for axis in axes_of(use) if axis.spare > 0]
    return any(axis.room is not None for axis in short) or (short and FOR_SOME_INPUTS)


def _resized_rank(use: Use) -> int | None:
    """The scales or sizes tell it too, unless they are for some axes only."""
    counts = () if use.ints("axes") else (use.size(len(use.inputs) - 1, 0),)
    return next((n for n in (use.rank(0), *counts) if n and isinstance(n, int)), None)


def _scales(use: Use) -> dict[int, float]:
    """By axis, the factors other than 1 that are known."""
    before, after = use.shape(0) or (), use.outputs and shape_of(use.type_of(use.outputs[0]))
    pairs = enumerate(zip(before, after or (), strict=False))
    scales = {n: b / a for n, (a, b) in pairs if a and isinstance(a, int) and isinstance(b, int)}
    given = use.constant(2 if use.operation.since_version > 10 else 1)
    if (
        (rank := _resized_rank(use))
        and given
        and given.element == FLOAT
        and given.element_count <= rank
    ):
        axes = [axis % rank for axis in use.ints("axes") or range(given.element_count)]
        scales |= zip(axes, unpack_floats(read_all(given.payload)), strict=False)
    return {axis: scale for axis, scale in scales.items() if scale != 1}


def _scales_other_axes(use: Use) -> bool:
    mode, rank = use.get("mode"), _resized_rank(use)
    if mode not in ("linear", "cubic") or rank in (None, 2) or (mode, rank) == ("linear", 3):
        return False
    scales = _scales(use)
    if rank == 4 and scales.keys() <= {1, 2} and 1 in scales:  # The channels come last.
        return mode == "cubic" and not use.get("antialias") and min(scales.values()) < 1
    return rank not in ((4, 5) if mode == "linear" else (4,)) or min(scales, default=2) < 2


def _is_plain_cubic(use: Use) -> bool:
    return use.get("mode") == "cubic" and not use.get("antialias")


def _is_cubic_on_integers(use: Use) -> bool:
    """The kernel copies what is not scaled, and has other code for channels that come last."""
    is_suspect = _is_plain_cubic(use) and use.element(0) in (INT8, INT32, UINT8)
    return is_suspect and bool(_scales(use)) and (_resized_rank(use) != 4 or 1 not in _scales(use))


WINDOW_FAULTS = (
    Fault(CONVS, "with SAME padding and dilations", ALL_RELEASES, is_dilated_same, EXPLICIT_PADS),
    Fault(
        CONVS,
        "with SAME padding and strides far wider than the window",
        releases_before("1.20"),
        lambda use: is_same(use) and any(axis.spare > 1 for axis in axes_of(use)),
        is_silent=True,
    ),
    Fault(
        "ConvTranspose",
        "with an output_padding as large as the stride",
        releases_from("1.28"),
        lambda use: any(map(ge, use.ints("output_padding"), use.ints("strides") or cycle([1]))),
        "Take it off the pads at the end, and append the rest with a Pad before the bias",
    ),
    Fault(
        f"{POOLS} {GLOBAL_POOLS} {MS}QLinearAveragePool",
        "over more than three axes",
        ALL_RELEASES,
        lambda use: len(use.ints("kernel_shape")) > 3 or (use.rank(0) or 0) > 5,
        BY_PARTS,
    ),
    Fault(
        ALL_POOLS,
        "with pads as large as the window",
        ALL_RELEASES,
        _has_wide_pads,
        "Pad with a node of its own, and allow for those cells in a mean or an index",
    ),
    Fault(
        "MaxUnpool",
        "over more than three axes, or with pads as large as the window",
        ALL_RELEASES,
        lambda use: len(use.ints("kernel_shape")) > 3 or _has_wide_pads(use),
        "Scatter the flattened values into zeros",
    ),
    Fault(
        "AveragePool MaxPool",
        "with SAME padding and strides wider than the window",
        releases_from("1.30"),
        _pads_negatively,
        EXPLICIT_PADS,
    ),
    Fault(
        ALL_POOLS,
        "with ceil_mode and a last window that starts in the padding",
        releases_before("1.21"),
        _starts_in_padding,
        is_silent=True,
    ),
    Fault(
        "AveragePool",
        "with count_include_pad and ceil_mode",
        releases_before("1.21"),
        _counts_overhang,
        is_silent=True,
    ),
    Fault(
        "AveragePool",
        "with count_include_pad and ceil_mode",
        releases_between("1.21", "1.28"),
        lambda use: use.operation.since_version < 19 and _counts_overhang(use),
        is_silent=True,
    ),
    Fault(
        "AveragePool",
        "with count_include_pad and uneven pads",
        releases_between("1.21", "1.24"),
        _miscounts_padding,
        is_silent=True,
    ),
    Fault(
        POOLS,
        "with a window that may be wider than its padded input",
        releases_before("1.21"),
        lambda use: is_dilated_same(use) or any((a.room or 0) < 0 for a in axes_of(use)),
        is_silent=True,
    ),
    Fault(
        "Resize Upsample",
        "in this mode along these axes",
        ALL_RELEASES,
        _scales_other_axes,
        "Resize two axes at a time, as the last two of four",
    ),
    Fault(
        "Resize",
        "in cubic mode on integers",
        ALL_RELEASES,
        _is_cubic_on_integers,
        "Cast to float around it",
    ),
    Fault(
        "Resize",
        "in cubic mode with the channels last",
        releases_before("1.22"),
        lambda use: _is_plain_cubic(use) and _resized_rank(use) == 4 and 1 in _scales(use),
    ),
    Fault(
        "Resize",
        "with negative axes",
        releases_before("1.27"),
        lambda use: min(use.ints("axes"), default=0) < 0,
        is_silent=True,
    ),
    Fault(
        "Resize",
        "with antialias, in two dimensions or on a region",
        releases_before("1.18"),
        lambda use: use.get("antialias") and (use.rank(0) in (None, 2) or use.size(1, 0)),
        is_silent=True,
    ),
    Fault(
        "GridSample",
        "except in four dimensions, or in five if it is not cubic",
        ALL_RELEASES,
        lambda use: {use.rank(0), use.rank(1)} - {None, 4, 4 if use.get("mode") == "cubic" else 5},
        "Use linear mode in five dimensions, and give three a fourth of size 1",
    ),
    Fault(
        "GridSample",
        "in bicubic mode with border padding",
        releases_before("1.17"),
        lambda use: (use.get("mode"), use.get("padding_mode")) == ("bicubic", "border"),
        is_silent=True,
    ),
    Fault(
        "DeformConv",
        "except on images of two axes",
        ALL_RELEASES,
        lambda use: use.rank(0) not in (None, 4),
        "Give a signal a height of 1",
    ),
    Fault(
        "Col2Im",
        "on a batch of other than two axes",
        releases_before("1.28"),
        lambda use: use.size(1, 0) != 2 and use.size(0, 0) != 1,
        is_silent=True,
    ),
)
