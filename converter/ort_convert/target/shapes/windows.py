"""Shape rules for images and signals: convolutions, pools, resizing and Fourier transforms."""

from collections.abc import Iterator, Sequence

import numpy as np

from ort_convert.formats.onnx.numbers import unpack_floats
from ort_convert.graph.value_types import Dimension, Shape, shape_of
from ort_convert.target.operators.typed_node import fixed_sizes
from ort_convert.target.operators.windows import (
    WindowAxis,
    is_dilated_same,
    pads_to_same,
    window_axes,
)
from ort_convert.target.shapes.dims import EXACT_IN_FLOAT, Dims, axis_in, fixed, replaced
from ort_convert.target.shapes.sizes import SizeAlgebra
from ort_convert.target.shapes.symbolic_node import ShapeRule, SymbolicNode


def _axes(node: SymbolicNode, space: Sequence[Dimension], kernel: Dims) -> list[WindowAxis]:
    axes = window_axes(node, space, fixed(kernel))
    if len(axes) != len(space):
        raise LookupError  # Some kernels let a malformed window pass.
    return axes


def _positions(node: SymbolicNode, window: WindowAxis) -> Dimension:
    """Count the places of the window along one axis, which gives the output's size."""
    sizes, size, stride = node.sizes, window.size, window.stride
    if pads_to_same(node):
        return sizes.floor_divide(sizes.add(size, stride - 1), stride)
    room = sizes.add(size, window.before + window.after - window.extent)
    if not node.flag("ceil_mode"):
        if stride == 1 or sizes.lowest(room) >= 0:
            return sizes.add(sizes.floor_divide(room, stride), 1)
    elif isinstance(room, int) and isinstance(size, int):
        # Releases differ on a last window that starts in the padding.
        steps = -(-room // stride)
        return steps + 1 if room >= 0 and steps * stride < size + window.before else None
    # Releases also differ on how to round where the window is larger than the input.
    if isinstance(room, int):
        return None
    return sizes.opaque(node.operation.label, room, window[2:], node.get("ceil_mode"))


def _split_image(shape: Dims, is_last: bool) -> tuple[Dimension, Dimension, Dims]:
    return (shape[0], shape[-1], shape[1:-1]) if is_last else (shape[0], shape[1], shape[2:])


def _image(batch: Dimension, channels: Dimension, space: list[Dimension], is_last: bool) -> Dims:
    return (batch, *space, channels) if is_last else (batch, channels, *space)


def _filters(node: SymbolicNode, index: int) -> Dims:
    if node.has_rank(index):
        return node.shape(index)
    kernel = node.ints("kernel_shape")
    return node.shape(index, rank=len(kernel) + 2 if kernel else len(node.shape(0)))


def conv(node: SymbolicNode, weights: int = 1, channels_last: bool = False) -> Shape:
    is_last = channels_last or bool(node.get("channels_last"))
    filters = _filters(node, weights)
    # Only NhwcConv has the channels of its weights last too.
    taps = filters[1:-1] if node.operation.op_type == "NhwcConv" else filters[2:]
    kernel = node.ints("kernel_shape") or taps
    batch, _, space = _split_image(node.shape(0, len(filters)), is_last)
    if fixed_sizes(kernel) is None:
        return _image(batch, filters[0], [None] * len(space), is_last)
    result = []
    for window in _axes(node, space, kernel):
        # The kernel refuses to make an empty image.
        smallest = 1 if pads_to_same(node) else window.extent - window.before - window.after
        node.sizes.learn(window.size, smallest)
        result.append(_positions(node, window))
    return _image(batch, filters[0], result, is_last)


def _conv_transpose(node: SymbolicNode) -> Shape:
    sizes, filters = node.sizes, _filters(node, 1)
    batch, _, space = _split_image(node.shape(0, len(filters)), is_last=False)
    kernel = node.ints("kernel_shape") or filters[2:]
    result: Dims = node.ints("output_shape")[-len(space) :]
    if not result and fixed_sizes(kernel) is None:
        result = (None,) * len(space)
    result = result or tuple(_spread(node, _axes(node, space, kernel)))
    return batch, sizes.multiply(filters[1], node.get("group", 1)), *result


def _spread(node: SymbolicNode, windows: list[WindowAxis]) -> Iterator[Dimension]:
    """Give the output's sizes where each cell of the input is spread over a window."""
    extras = node.ints("output_padding") or (0,) * len(windows)
    for window, extra in zip(windows, extras, strict=True):
        growth = window.extent + extra - window.stride
        added = min(growth, 0) if pads_to_same(node) else growth - window.before - window.after
        yield node.sizes.add(node.sizes.multiply(window.size, window.stride), added)


def pool(node: SymbolicNode, channels_last: bool = False) -> list[Shape]:
    is_last = channels_last or bool(node.get("channels_last"))
    kernel = node.ints("kernel_shape")
    # NhwcMaxPool does not check its input against the rank of its window.
    shape = node.shape(0, None if channels_last else len(kernel) + 2)
    batch, channels, space = _split_image(shape, is_last)
    result = [_positions(node, window) for window in _axes(node, space, kernel)]
    if is_dilated_same(node):
        result = [None] * len(result)  # The kernel pads as if there were no dilation.
    return [_image(batch, channels, result, is_last)] * 2


def global_pool(node: SymbolicNode) -> Shape:
    is_last = bool(node.get("channels_last"))
    batch, channels, space = _split_image(node.shape(0), is_last)
    return _image(batch, channels, [1] * len(space), is_last)


def _max_unpool(node: SymbolicNode) -> Shape:
    if node.has(2):
        return node.values(2)
    batch, channels, *space = node.shape(0)
    return batch, channels, *_spread(node, _axes(node, space, node.ints("kernel_shape")))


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


def _bins(node: SymbolicNode, length: Dimension) -> Dimension:
    sizes = node.sizes
    return sizes.add(sizes.floor_divide(length, 2), 1) if node.flag("onesided") else length


def _dft(node: SymbolicNode) -> Shape:
    shape = node.shape(0)
    if len(shape) < 3:
        raise LookupError  # Some releases take two axes for a real signal, and add a third.
    axis = node.number(2) if node.has(2) else node.get("axis", -2)
    if not isinstance(axis, int) or (node.get("inverse") and node.get("onesided")):
        return (None,) * len(shape)
    axis = axis_in(axis, len(shape))
    length = node.number(1) if node.has(1) else shape[axis]
    return replaced((*shape[:-1], 2), axis, _bins(node, length) if axis < len(shape) - 1 else None)


def _stft(node: SymbolicNode) -> Shape:
    batch, length = node.shape(0)[:2] if node.has_rank(0) else (None, None)
    window = (*node.ends(2).first, None)[0] if node.has(2) else node.number(3)
    step, frames = node.number(1), None
    if isinstance(length, int) and length < EXACT_IN_FLOAT and isinstance(step, int) and step > 0:
        room = node.sizes.subtract(length, window)
        frames = node.sizes.add(node.sizes.floor_divide(room, step), 1)
    return batch, frames, _bins(node, window), 2


RULES: dict[str, ShapeRule] = {
    "AveragePool LpPool MaxPool": pool,
    "Col2Im": _columns_to_image,
    "Conv ConvInteger": conv,
    "ConvTranspose": _conv_transpose,
    "DFT": _dft,
    "GlobalAveragePool GlobalLpPool GlobalMaxPool": global_pool,
    "MaxUnpool": _max_unpool,
    "QLinearConv": lambda node: conv(node, weights=3),
    "Resize Upsample": _resize,
    "STFT": _stft,
}
