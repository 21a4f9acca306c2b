"""Shape rules for operators on images and signals: convolutions, pools and resizing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ort_convert.formats.onnx.numbers import unpack_floats
from ort_convert.graph.value_types import Dimension, Shape, shape_of
from ort_convert.target.shapes.sizes import SizeAlgebra
from ort_convert.target.shapes.symbolic_node import (
    EXACT_IN_FLOAT,
    Dims,
    Rule,
    SymbolicNode,
    fixed,
    for_each,
    replaced,
)

AFTER_CHANNELS = slice(2, None)


class AxisWindow(NamedTuple):
    """Along one axis."""

    extent: int  # With dilation.
    stride: int
    before: int
    after: int


def _windows(node: SymbolicNode, kernel: Dims) -> Iterator[AxisWindow]:
    rank = len(kernel)
    is_padded = node.get("auto_pad", "NOTSET") in ("NOTSET", "")
    pads = (is_padded and node.ints("pads")) or (0,) * (2 * rank)
    strides, dilations = (node.ints(name) or (1,) * rank for name in ("strides", "dilations"))
    for axis, size in enumerate(fixed(kernel)):
        if min(size, strides[axis], dilations[axis]) < 1:
            raise LookupError  # Some kernels let it pass.
        yield AxisWindow(
            (size - 1) * dilations[axis] + 1, strides[axis], pads[axis], pads[rank + axis]
        )


def _pads_to_same(node: SymbolicNode) -> bool:
    return node.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _positions(node: SymbolicNode, size: Dimension, window: AxisWindow) -> Dimension:
    sizes, stride = node.sizes, window.stride
    if _pads_to_same(node):
        return sizes.floor_divide(sizes.add(size, stride - 1), stride)
    room = sizes.add(size, window.before + window.after - window.extent)
    if not node.flag("ceil_mode"):
        if stride == 1 or sizes.lowest(room) >= 0:
            return sizes.add(sizes.floor_divide(room, stride), 1)
    elif isinstance(room, int) and isinstance(size, int):
        # Releases differ on a last window that starts in the padding.
        steps = -(-room // stride)
        return steps + 1 if room >= 0 and steps * stride < size + window.before else None
    # They also differ on how to round where the window is larger than the input.
    if isinstance(room, int):
        return None
    return sizes.opaque(node.operation.label, room, window, node.get("ceil_mode"))


def _split_image(
    node: SymbolicNode, rank: int | None, is_last: bool
) -> tuple[Dimension, Dimension, Dims]:
    shape = node.shape(0, rank)
    return (shape[0], shape[-1], shape[1:-1]) if is_last else (shape[0], shape[1], shape[2:])


def _image(batch: Dimension, channels: Dimension, space: list[Dimension], is_last: bool) -> Dims:
    return (batch, *space, channels) if is_last else (batch, channels, *space)


def _filters(node: SymbolicNode, index: int) -> Dims:
    if node.has_rank(index):
        return node.shape(index)
    kernel = node.ints("kernel_shape")
    return node.shape(index, rank=len(kernel) + 2 if kernel else len(node.shape(0)))


def conv(
    node: SymbolicNode,
    weights: int = 1,
    channels_last: bool = False,
    kernel_axes: slice = AFTER_CHANNELS,
) -> Shape:
    is_last = channels_last or bool(node.get("channels_last"))
    kernel: Dims = node.ints("kernel_shape")
    filters = _filters(node, weights)
    kernel = kernel or filters[kernel_axes]
    batch, _, space = _split_image(node, len(filters), is_last)
    if not all(isinstance(size, int) for size in kernel):
        return _image(batch, filters[0], [None] * len(space), is_last)
    result = []
    for size, window in zip(space, _windows(node, kernel), strict=True):
        # The kernel refuses to make an empty image.
        smallest = 1 if _pads_to_same(node) else window.extent - window.before - window.after
        node.sizes.learn(size, smallest)
        result.append(_positions(node, size, window))
    return _image(batch, filters[0], result, is_last)


def _conv_transpose(node: SymbolicNode) -> Shape:
    sizes, filters = node.sizes, _filters(node, 1)
    batch, _, space = _split_image(node, len(filters), is_last=False)
    result: list[Dimension] = [*node.ints("output_shape")[-len(space) :]]
    extras = node.ints("output_padding") or (0,) * len(space)
    kernel = node.ints("kernel_shape") or filters[2:]
    if not result and not all(isinstance(size, int) for size in kernel):
        result = [None] * len(space)
    windows = _windows(node, kernel)
    for size, window, extra in () if result else zip(space, windows, extras, strict=True):
        growth = window.extent + extra - window.stride
        added = min(growth, 0) if _pads_to_same(node) else growth - window.before - window.after
        result.append(sizes.add(sizes.multiply(size, window.stride), added))
    return batch, sizes.multiply(filters[1], node.get("group", 1)), *result


def pool(node: SymbolicNode, channels_last: bool = False) -> list[Shape]:
    is_last = channels_last or bool(node.get("channels_last"))
    kernel = node.ints("kernel_shape")
    # NhwcMaxPool does not hold its input to the rank of its window.
    batch, channels, space = _split_image(node, None if channels_last else len(kernel) + 2, is_last)
    pairs = zip(space, _windows(node, kernel), strict=True)
    result = [_positions(node, size, window) for size, window in pairs]
    if _pads_to_same(node) and {*node.ints("dilations")} - {1}:
        result = [None] * len(result)  # The kernel pads as if there were no dilation.
    return [_image(batch, channels, result, is_last)] * 2


def global_pool(node: SymbolicNode) -> Shape:
    is_last = bool(node.get("channels_last"))
    batch, channels, space = _split_image(node, None, is_last)
    return _image(batch, channels, [1] * len(space), is_last)


def _max_unpool(node: SymbolicNode) -> Shape:
    if node.has(2):
        return node.values(2)
    batch, channels, *space = node.shape(0)
    result = []
    for size, window in zip(space, _windows(node, node.ints("kernel_shape")), strict=True):
        added = window.extent - window.stride - window.before - window.after
        result.append(node.sizes.add(node.sizes.multiply(size, window.stride), added))
    return batch, channels, *result


def _columns_to_image(node: SymbolicNode) -> Shape:
    batch, rows, _ = node.shape(0)
    space, block = node.values(1), node.values(2)
    if len(space) != len(block):
        raise LookupError
    return batch, node.sizes.floor_divide(rows, node.sizes.product(block)), *space


def _resize(node: SymbolicNode) -> Shape:
    has_all_scales = not (node.has_rank(0) or node.has(3) or node.ints("axes"))
    shape = node.shape(0, rank=len(_scales(node)) if has_all_scales else None)
    try:
        return _resized(node, shape)
    except LookupError:
        return (None,) * len(shape)


def _resized(node: SymbolicNode, shape: Dims) -> Dims:
    if node.has(3) and shape_of(node.inputs[3]) != (0,):
        wanted = node.values(3)
        if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            wanted = (None,) * len(wanted)
        for axis, size in zip(node.ints("axes") or range(len(shape)), wanted, strict=True):
            shape = replaced(shape, axis, size)
        return shape
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise LookupError  # The standard scales the region, the kernel the whole.
    for axis, scale in zip(node.ints("axes") or range(len(shape)), _scales(node), strict=True):
        shape = replaced(shape, axis, _scaled(node.sizes, shape[axis], scale))
    return shape


def _scales(node: SymbolicNode) -> Sequence[float]:
    return unpack_floats(node.get("scales", b"")) or node.floats(2 if node.has(2) else 1)


def _scaled(sizes: SizeAlgebra, size: Dimension, scale: float) -> Dimension:
    """The kernel multiplies in float32. An open size is taken to stay exact in that."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale)) if scale < EXACT_IN_FLOAT else None
    if scale.is_integer():
        return sizes.multiply(size, int(scale))
    return sizes.opaque("scale", size, scale)


RULES: dict[str, Rule] = {
    **for_each("AveragePool LpPool MaxPool", pool),
    **for_each("Conv ConvInteger", conv),
    **for_each("GlobalAveragePool GlobalLpPool GlobalMaxPool", global_pool),
    **for_each("Resize Upsample", _resize),
    "Col2Im": _columns_to_image,
    "ConvTranspose": _conv_transpose,
    "MaxUnpool": _max_unpool,
    "QLinearConv": lambda node: conv(node, weights=3),
}
