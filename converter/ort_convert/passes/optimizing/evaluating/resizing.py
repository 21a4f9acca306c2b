"""Resize and Upsample, one axis after another.

Places are computed in float32 and in the kernel's order, since their rounding picks pixels.
"""

from typing import Any

import numpy as np

from ort_convert.formats.onnx.numbers import unpack_floats
from ort_convert.graph.model import Node
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.evaluating.forms import Dims, expect, wide
from ort_convert.passes.optimizing.matching import ints

HALF = np.float32(0.5)
MOST_TAPS = 1 << 22  # All outputs along one axis may together read so many inputs.


def resize(node: Node, dims: Dims, x: Array, *given: Array | None) -> Any:
    if dims == x.shape:  # The kernel copies, whatever the scales.
        return x
    expect(x.size and all(dims))
    scales, is_nearest = _scales(node, dims, x, given), node.operation.get("mode") == "nearest"
    if not is_nearest:
        x = wide(x)
        expect(np.isfinite(x).all())
    # Shrinking first keeps each intermediate array no larger than either end.
    for axis in sorted(range(x.ndim), key=lambda axis: dims[axis] / x.shape[axis]):
        before, after, scale = x.shape[axis], dims[axis], scales[axis]
        if scale == 1:
            continue
        expect(before != after or not node.operation.get("antialias"))  # The kernel may skip it.
        places = _places(node, before, after, scale)
        if is_nearest:
            x = np.take(x, _nearest(node, places, scale).astype(np.intp), axis, mode="clip")
        else:
            x = np.moveaxis(_blended(node, np.moveaxis(x, axis, -1), places, scale), -1, axis)
    return x


def _scales(node: Node, dims: Dims, x: Array, given: tuple[Array | None, ...]) -> Array:
    operation = node.operation
    expect(operation.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    if operation.since_version < 11:
        return np.array(given[0] if given else unpack_floats(operation.get("scales")), np.float32)
    scales = given[1]
    if scales is None or not scales.size:
        return np.array(dims, np.float32) / np.array(x.shape, np.float32)
    full = np.ones(x.ndim, np.float32)
    full[list(ints(node, "axes")) or slice(None)] = scales
    return full


def _places(node: Node, before: int, after: int, scale: np.float32) -> Any:
    """Where each output lies in the input."""
    mode = node.operation.get("coordinate_transformation_mode", "asymmetric")
    at = np.arange(after, dtype=np.float32)
    if mode == "asymmetric":
        return at / scale
    if after == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return at
    if mode == "align_corners":
        return at * np.float32(before - 1) / np.float32(after - 1)
    expect(mode in ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn"))
    return (at + HALF) / scale - HALF * (mode != "tf_half_pixel_for_nn")


def _nearest(node: Node, places: Array, scale: np.float32) -> Any:
    mode = node.operation.get("nearest_mode", "ceil" if scale < 1 else "floor")
    if mode in ("floor", "ceil"):
        return np.floor(places) if mode == "floor" else np.ceil(places)
    beyond = places - np.floor(places)
    # Releases differ on how near to a half counts as one.
    expect(not ((beyond != HALF) & (abs(beyond - HALF) < 1e-4)).any())
    return np.floor(places) + (beyond >= HALF if mode == "round_prefer_ceil" else beyond > HALF)


def _blended(node: Node, x: Array, places: Array, scale: np.float32) -> Array:
    """Interpolate x at these places along its last axis."""
    get, size = node.operation.get, x.shape[-1]
    is_cubic = get("mode") == "cubic"
    stretch = min(float(scale), 1.0) if get("antialias") else 1.0
    reach = int(np.ceil((1 + is_cubic) / stretch))
    expect(reach * len(places) <= MOST_TAPS)
    taps = np.floor(places).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
    apart = abs(taps - places.astype(np.float64)) * stretch
    weights = _cubic(apart, get("cubic_coeff_a")) if is_cubic else np.maximum(1 - apart, 0)
    if get("exclude_outside"):
        weights *= (taps >= 0) & (taps < size)
    weights /= weights.sum(0)
    total = np.zeros((*x.shape[:-1], len(places)))
    for tap, weight in zip(taps, weights, strict=True):
        total += np.take(x, tap, -1, mode="clip") * weight
    return total


def _cubic(apart: Array, a: float) -> Any:
    """The weights of Keys' cubic convolution at these distances."""
    near = (a + 2) * apart**3 - (a + 3) * apart**2 + 1
    far = a * (apart - 1) * (apart - 2) ** 2
    return np.where(apart < 1, near, far * (apart < 2))
