"""Operators that pick, place or count elements, and so give the kernel's very bits."""

from typing import Any

import numpy as np

from ort_convert.graph.model import Node
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.evaluating.forms import Dims, Evaluate, expect, plain
from ort_convert.passes.optimizing.matching import ints
from ort_convert.passes.optimizing.weights import array_of


def slices(node: Node, rank: int, *given: Array | None) -> tuple[slice, ...]:
    """What a Slice takes of each axis."""
    attributes = [ints(node, name) for name in ("starts", "ends", "axes")]
    inputs = [() if part is None else part.tolist() for part in given]
    starts, ends, axes, steps = (*(inputs or attributes), (), ())[:4]
    index = [slice(None)] * rank
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        index[axes[at] if axes else at] = slice(start, end, steps[at] if steps else 1)
    return tuple(index)


def _filled(node: Node, dims: Dims, shape: Array) -> Any:
    value = node.operation.get("value")
    return np.broadcast_to(array_of(value).reshape(()) if value else 0, dims)


def _range(node: Node, dims: Dims, start: Array, limit: Array, step: Array) -> Any:
    first, stride = start.item(), step.item()
    # The kernel adds step by step, and rounds each time.
    expect(first == int(first) and stride == int(stride))
    expect(abs(first) + abs(stride) * dims[0] <= 2**24)
    # onnx counts in the type of the bounds, the kernel in float64.
    expect(max(0, np.ceil((limit.item() - first) / stride)) == dims[0])
    return int(first) + int(stride) * np.arange(dims[0], dtype=np.int64)


def _triangle(node: Node, dims: Dims, x: Array, diagonal: Array | None = None) -> Any:
    keep = np.triu if node.operation.get("upper") else np.tril
    reach = max(x.shape)
    return keep(x, 0 if diagonal is None else max(-reach, min(diagonal.item(), reach)))


def _along(node: Node, indices: Array) -> tuple[Array, ...]:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[node.operation.get("axis")] = indices
    return tuple(places)


def _by_coordinates(indices: Array, batches: int = 0) -> tuple[Array, ...]:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batches]
    return (*batch, *np.moveaxis(indices, -1, 0))


def _gather_nd(node: Node, dims: Dims, x: Array, indices: Array) -> Any:
    batches = node.operation.get("batch_dims", 0)
    expect(x.shape[:batches] == indices.shape[:batches])
    return x[_by_coordinates(indices, batches)]


def _scattered(node: Node, x: Array, places: tuple[Array, ...], updates: Array) -> Any:
    """Scatter, unless two updates meet in one place: there the kernel's threads decide."""
    numbers = np.arange(x.size, dtype=np.int32).reshape(x.shape)[places]
    expect(numbers.shape == updates.shape and len(np.unique(numbers)) == numbers.size)
    expect(node.operation.get("reduction", "none") == "none")
    result = x.copy()
    result[places] = updates
    return result


def _pad(node: Node, dims: Dims, x: Array, *given: Array | None) -> Any:
    pads, value, axes = (*given, None, None, None)[:3]
    listed = ints(node, "pads") if pads is None else pads.tolist()
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else axes] = np.reshape(listed, (2, -1)).T
    mode = node.operation.get("mode")
    expect(x.size)
    if mode != "constant":
        expect(((widths >= 0) & (widths < np.array(x.shape)[:, None])).all() and mode != "wrap")
        return np.pad(x, widths, mode)
    fill = node.operation.get("value", 0) if value is None else value.item()
    cuts = np.maximum(-widths, 0)
    kept = x[tuple(slice(a, size - b) for (a, b), size in zip(cuts, x.shape, strict=True))]
    return np.pad(kept, np.maximum(widths, 0), constant_values=np.array(fill).astype(x.dtype))


def _one_hot(node: Node, dims: Dims, indices: Array, depth: Array, values: Array) -> Any:
    expect(indices.dtype.kind == "i" and (indices >= 0).all())
    is_hot = indices[..., None] == np.arange(int(depth.item()))
    return np.moveaxis(np.where(is_hot, values[1], values[0]), -1, node.operation.get("axis"))


def _place_of(function: Any) -> Evaluate:
    def evaluate(node: Node, dims: Dims, x: Array) -> Any:
        axis = node.operation.get("axis")
        expect((x == x).all())
        if node.operation.get("select_last_index"):
            return (x.shape[axis] - 1 - function(np.flip(x, axis), axis)).reshape(dims)
        return function(x, axis).reshape(dims)

    return evaluate


def _depth_to_space(node: Node, dims: Dims, x: Array) -> Any:
    block, (batch, _, height, width) = node.operation.get("blocksize"), x.shape
    if node.operation.get("mode") == "CRD":
        cells = x.reshape(batch, dims[1], block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    else:
        cells = x.reshape(batch, block, block, dims[1], height, width).transpose(0, 3, 4, 1, 5, 2)
    return cells.reshape(dims)


def _space_to_depth(node: Node, dims: Dims, x: Array) -> Any:
    block = node.operation.get("blocksize")
    expect(node.operation.get("mode", "DCR") == "DCR")
    cells = x.reshape(*x.shape[:2], dims[2], block, dims[3], block)
    return cells.transpose(0, 3, 5, 1, 2, 4).reshape(dims)


def _non_zero(x: Array) -> Any:
    expect(x.ndim)
    return np.array(np.nonzero(x))


MOVEMENT: dict[str, Evaluate] = {
    "ArgMax": _place_of(np.argmax),
    "ArgMin": _place_of(np.argmin),
    "Concat": lambda node, dims, *parts: np.concatenate(parts, node.operation.get("axis", 1)),
    "ConstantOfShape": _filled,
    "DepthToSpace": _depth_to_space,
    "Expand": lambda node, dims, x, shape: np.broadcast_to(x, dims),
    "EyeLike": lambda node, dims, x: np.eye(dims[0], dims[1], node.operation.get("k"), bool),
    "Gather": lambda node, dims, x, indices: np.take(x, indices, node.operation.get("axis")),
    "GatherElements": lambda node, dims, x, indices: x[_along(node, indices)],
    "GatherND": _gather_nd,
    "NonZero": plain(_non_zero),
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "ScatterElements": lambda node, dims, x, at, new: _scattered(node, x, _along(node, at), new),
    "ScatterND": lambda node, dims, x, at, new: _scattered(node, x, _by_coordinates(at), new),
    "Slice": lambda node, dims, x, *given: x[slices(node, x.ndim, *given)],
    "SpaceToDepth": _space_to_depth,
    "Tile": lambda node, dims, x, repeats: np.tile(x, repeats),
    "Trilu": _triangle,
}
