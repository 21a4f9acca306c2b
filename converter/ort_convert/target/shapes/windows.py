"""Shape rules for operators on images and signals: convolutions, pools and resizing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ort_convert.formats.onnx.numbers import unpack_floats
from ort_convert.graph.value_types import Dimension, Shape, shape_of
from ort_convert.target.shapes.site import (
    EXACT_IN_FLOAT,
    Dims,
    Rule,
    Site,
    fixed,
    for_each,
    replaced,
)
from ort_convert.target.shapes.sizes import Sizes

AFTER_CHANNELS = slice(2, None)


class Window(NamedTuple):
    """Along one axis."""

    extent: int  # With dilation.
    stride: int
    before: int
    after: int


def _windows(site: Site, kernel: Dims) -> Iterator[Window]:
    rank = len(kernel)
    is_padded = site.get("auto_pad", "NOTSET") in ("NOTSET", "")
    pads = (is_padded and site.ints("pads")) or (0,) * (2 * rank)
    strides, dilations = (site.ints(name) or (1,) * rank for name in ("strides", "dilations"))
    for axis, size in enumerate(fixed(kernel)):
        if min(size, strides[axis], dilations[axis]) < 1:
            raise LookupError  # Some kernels let it pass.
        yield Window((size - 1) * dilations[axis] + 1, strides[axis], pads[axis], pads[rank + axis])


def _pads_to_same(site: Site) -> bool:
    return site.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _positions(site: Site, size: Dimension, window: Window) -> Dimension:
    sizes, stride = site.sizes, window.stride
    if _pads_to_same(site):
        return sizes.floor_divide(sizes.add(size, stride - 1), stride)
    room = sizes.add(size, window.before + window.after - window.extent)
    if not site.flag("ceil_mode"):
        if stride == 1 or sizes.lowest(room) >= 0:
            return sizes.add(sizes.floor_divide(room, stride), 1)
    elif isinstance(room, int) and isinstance(size, int):
        # Releases differ on a last window that starts in the padding.
        steps = -(-room // stride)
        return steps + 1 if room >= 0 and steps * stride < size + window.before else None
    # They also differ on how to round where the window is larger than the input.
    if isinstance(room, int):
        return None
    return sizes.opaque(site.operation.label, room, window, site.get("ceil_mode"))


def _split_image(site: Site, rank: int | None, is_last: bool) -> tuple[Dimension, Dimension, Dims]:
    shape = site.shape(0, rank)
    return (shape[0], shape[-1], shape[1:-1]) if is_last else (shape[0], shape[1], shape[2:])


def _image(batch: Dimension, channels: Dimension, space: list[Dimension], is_last: bool) -> Dims:
    return (batch, *space, channels) if is_last else (batch, channels, *space)


def _filters(site: Site, index: int) -> Dims:
    if site.has_rank(index):
        return site.shape(index)
    kernel = site.ints("kernel_shape")
    return site.shape(index, rank=len(kernel) + 2 if kernel else len(site.shape(0)))


def conv(
    site: Site, weights: int = 1, channels_last: bool = False, kernel_axes: slice = AFTER_CHANNELS
) -> Shape:
    is_last = channels_last or bool(site.get("channels_last"))
    kernel: Dims = site.ints("kernel_shape")
    filters = _filters(site, weights)
    kernel = kernel or filters[kernel_axes]
    batch, _, space = _split_image(site, len(filters), is_last)
    if not all(isinstance(size, int) for size in kernel):
        return _image(batch, filters[0], [None] * len(space), is_last)
    result = []
    for size, window in zip(space, _windows(site, kernel), strict=True):
        # The kernel refuses to make an empty image.
        smallest = 1 if _pads_to_same(site) else window.extent - window.before - window.after
        site.sizes.learn(size, smallest)
        result.append(_positions(site, size, window))
    return _image(batch, filters[0], result, is_last)


def _conv_transpose(site: Site) -> Shape:
    sizes, filters = site.sizes, _filters(site, 1)
    batch, _, space = _split_image(site, len(filters), is_last=False)
    result: list[Dimension] = [*site.ints("output_shape")[-len(space) :]]
    extras = site.ints("output_padding") or (0,) * len(space)
    kernel = site.ints("kernel_shape") or filters[2:]
    if not result and not all(isinstance(size, int) for size in kernel):
        result = [None] * len(space)
    windows = _windows(site, kernel)
    for size, window, extra in () if result else zip(space, windows, extras, strict=True):
        growth = window.extent + extra - window.stride
        added = min(growth, 0) if _pads_to_same(site) else growth - window.before - window.after
        result.append(sizes.add(sizes.multiply(size, window.stride), added))
    return batch, sizes.multiply(filters[1], site.get("group", 1)), *result


def pool(site: Site, channels_last: bool = False) -> list[Shape]:
    is_last = channels_last or bool(site.get("channels_last"))
    kernel = site.ints("kernel_shape")
    # NhwcMaxPool does not hold its input to the rank of its window.
    batch, channels, space = _split_image(site, None if channels_last else len(kernel) + 2, is_last)
    pairs = zip(space, _windows(site, kernel), strict=True)
    result = [_positions(site, size, window) for size, window in pairs]
    if _pads_to_same(site) and {*site.ints("dilations")} - {1}:
        result = [None] * len(result)  # The kernel pads as if there were no dilation.
    return [_image(batch, channels, result, is_last)] * 2


def global_pool(site: Site) -> Shape:
    is_last = bool(site.get("channels_last"))
    batch, channels, space = _split_image(site, None, is_last)
    return _image(batch, channels, [1] * len(space), is_last)


def _max_unpool(site: Site) -> Shape:
    if site.has(2):
        return site.values(2)
    batch, channels, *space = site.shape(0)
    result = []
    for size, window in zip(space, _windows(site, site.ints("kernel_shape")), strict=True):
        added = window.extent - window.stride - window.before - window.after
        result.append(site.sizes.add(site.sizes.multiply(size, window.stride), added))
    return batch, channels, *result


def _columns_to_image(site: Site) -> Shape:
    batch, rows, _ = site.shape(0)
    space, block = site.values(1), site.values(2)
    if len(space) != len(block):
        raise LookupError
    return batch, site.sizes.floor_divide(rows, site.sizes.product(block)), *space


def _resize(site: Site) -> Shape:
    has_all_scales = not (site.has_rank(0) or site.has(3) or site.ints("axes"))
    shape = site.shape(0, rank=len(_scales(site)) if has_all_scales else None)
    try:
        return _resized(site, shape)
    except LookupError:
        return (None,) * len(shape)


def _resized(site: Site, shape: Dims) -> Dims:
    if site.has(3) and shape_of(site.inputs[3]) != (0,):
        wanted = site.values(3)
        if site.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            wanted = (None,) * len(wanted)
        for axis, size in zip(site.ints("axes") or range(len(shape)), wanted, strict=True):
            shape = replaced(shape, axis, size)
        return shape
    if site.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise LookupError  # The standard scales the region, the kernel the whole.
    for axis, scale in zip(site.ints("axes") or range(len(shape)), _scales(site), strict=True):
        shape = replaced(shape, axis, _scaled(site.sizes, shape[axis], scale))
    return shape


def _scales(site: Site) -> Sequence[float]:
    return unpack_floats(site.get("scales", b"")) or site.floats(2 if site.has(2) else 1)


def _scaled(sizes: Sizes, size: Dimension, scale: float) -> Dimension:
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
    "QLinearConv": lambda site: conv(site, weights=3),
}
