"""The geometry of the window that a convolution or a pool slides over its input."""

from collections.abc import Sequence
from typing import NamedTuple

from ort_convert.graph.value_types import Dimension
from ort_convert.target.operators.typed_node import TypedNode

WEIGHTS_AT = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "QLinearConv": 3}


class WindowAxis(NamedTuple):
    size: Dimension  # The size of the input.
    width: int
    extent: int  # The width with its dilation.
    stride: int
    before: int  # With SAME, the pads are the standard's, or the most that an open size can need.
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

    @property
    def after_without_ceil_mode(self) -> int:
        """The pad at the end that gives the windows of ceil_mode. None starts behind the input."""
        return min(self.after + self.stride, self.extent) - 1


def pads_to_same(node: TypedNode) -> bool:
    return node.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def is_dilated_same(node: TypedNode) -> bool:
    return pads_to_same(node) and max(node.ints("dilations"), default=1) > 1


def window_axes(
    node: TypedNode, sizes: Sequence[Dimension], widths: Sequence[int]
) -> list[WindowAxis]:
    """Return no axes if the node's attributes do not fit a window of these widths."""
    rank, mode, axes = len(widths), node.get("auto_pad"), []
    strides, gaps = (node.ints(name) or (1,) * rank for name in ("strides", "dilations"))
    pads = (mode != "VALID" and node.ints("pads")) or (0, 0) * rank
    lengths = {len(sizes), len(strides), len(gaps), len(pads) / 2}
    if lengths != {rank} or min((*widths, *strides, *gaps, 1)) < 1:
        return []
    for n, (size, width, stride, gap) in enumerate(zip(sizes, widths, strides, gaps, strict=True)):
        axis = WindowAxis(size, width, (width - 1) * gap + 1, stride, pads[n], pads[rank + n])
        if pads_to_same(node):
            total = max(0, -axis.spare) if isinstance(size, int) else axis.extent - 1
            before = (total + (mode == "SAME_LOWER")) // 2
            axis = axis._replace(before=before, after=total - before)
        axes.append(axis)
    return axes
