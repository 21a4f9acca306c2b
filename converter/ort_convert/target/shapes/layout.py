"""Shape rules for operators that make, move, cut and join tensors."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import ceil

import numpy as np

from ort_convert.graph.elements import DOUBLE, FLOAT
from ort_convert.graph.value_types import Dimension, Shape, shape_of
from ort_convert.target.shapes.dims import EXACT_IN_FLOAT, Dims, axis_in, fixed, inserted, replaced
from ort_convert.target.shapes.sizes import LARGEST_SIZE, SizeAlgebra
from ort_convert.target.shapes.symbolic_node import ShapeRule, SymbolicNode


def _reshape(node: SymbolicNode) -> Shape:
    sizes, shape, target = node.sizes, shape_of(node.inputs[0]), node.listed("shape", 1)
    result = [_reshaped(node, shape, axis, wanted) for axis, wanted in enumerate(target)]
    if -1 in target and not node.flag("allowzero"):
        for size in result:
            sizes.learn(size, 1)  # The kernel refuses to divide by 0.
    # A single size that is in doubt follows from the others, unless one of those may be 0.
    doubtful = [axis for axis, size in enumerate(result) if size is None] or [
        axis for axis, size in enumerate(result) if size != target[axis] != 0
    ]
    if shape is not None and len(doubtful) == 1:
        (axis,) = doubtful
        others = replaced(tuple(result), axis)
        factors, divisors = _cancelled(shape, others)
        # With allowzero, a kernel that takes 0 beside -1 leaves the zeros out on both sides.
        sides = (others, (*factors, *divisors)) if target[axis] == -1 else (others,)
        if any(map(sizes.is_filled, sides)):
            left = sizes.floor_divide(sizes.product(factors), sizes.product(divisors))
            result[axis] = result[axis] if left is None else left
        if result[axis] is None and target[axis] == -1:  # Equal nodes give equal sizes.
            result[axis] = sizes.opaque("rest", node.flag("allowzero"), *shape, "to", *target)
    return tuple(result)


def _reshaped(node: SymbolicNode, shape: Shape, axis: int, wanted: Dimension) -> Dimension:
    """In a target, 0 copies the input's size and -1 takes what is left."""
    sizes = node.sizes
    if sizes.lowest(wanted) > 0:
        return wanted
    if shape is not None and axis < len(shape) and wanted == shape[axis]:
        return wanted
    if sizes.lowest(wanted) < 0:
        return None
    if node.flag("allowzero") or (shape is not None and axis >= len(shape)):
        return wanted
    if shape is None or wanted == 0:
        return None if shape is None else shape[axis]
    if sizes.is_zero_with(shape[axis], wanted):
        return wanted
    return sizes.opaque("reshape", wanted, shape[axis])


def _cancelled(shape: Dims, others: Dims) -> tuple[list[Dimension], list[Dimension]]:
    factors, divisors = list(shape), []
    for size in others:
        if size is not None and size in factors:
            factors.remove(size)
        else:
            divisors.append(size)
    return factors, divisors


def _flatten(node: SymbolicNode) -> Shape:
    if not node.has_rank(0):
        return None, None
    shape, axis = node.shape(0), node.get("axis")
    return node.sizes.product(shape[:axis]), node.sizes.product(shape[axis:])


def _squeeze(node: SymbolicNode) -> Shape:
    shape = node.shape(0)
    axes = {axis_in(axis, len(shape)) for axis in fixed(node.listed("axes", 1))}
    if not axes:
        return tuple(size for size in fixed(shape) if size != 1)
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def unsqueeze(node: SymbolicNode) -> Shape:
    shape, axes = node.shape(0), fixed(node.listed("axes", 1))
    for axis in sorted([axis_in(axis, len(shape) + len(axes)) for axis in axes]):
        shape = (*shape[:axis], 1, *shape[axis:])
    return shape


def _transpose(node: SymbolicNode) -> Shape:
    order = node.ints("perm")
    if not order:
        return node.shape(0)[::-1]
    if sorted(order) != list(range(len(order))):
        raise LookupError  # onnx's inference will say what is wrong.
    shape = node.shape(0, rank=len(order))
    return tuple(shape[axis] for axis in order)


def concat(node: SymbolicNode, indices: Sequence[int] = ()) -> Shape:
    """The kernel takes its sizes from the first input that has elements, or else from the first.

    It checks neither the sizes nor the rank of an empty input.
    """
    sizes, indices = node.sizes, indices or range(len(node.inputs))
    shapes = [shape_of(node.inputs[index]) for index in indices]
    leading = [shape for shape in shapes if shape is not None and sizes.is_filled(shape)][:1]
    leading = leading or [
        node.shape(index)
        for index, shape in zip(indices, shapes, strict=True)
        if index == indices[0] or 0 not in (shape or ())
    ]
    shared = [size if {*rest} <= {size} else None for size, *rest in zip(*leading, strict=True)]
    axis = axis_in(node.get("axis"), len(shared))
    starts = (node.ends(index).first for index in indices)
    shared[axis] = sizes.sum(first[axis] if axis < len(first) else None for first in starts)
    return tuple(shared)


def _split(node: SymbolicNode) -> list[Shape]:
    sizes, shape, axis, count = node.sizes, node.shape(0), node.get("axis"), len(node.outputs)
    try:
        parts = node.listed("split", 1)
    except LookupError:
        parts = (None,) * count
    if not parts:
        is_even = {None: True, count: False}[node.get("num_outputs", None)]
        size = shape[axis] if is_even or sizes.lowest(shape[axis]) <= EXACT_IN_FLOAT else None
        part = sizes.floor_divide(sizes.add(size, 0 if is_even else count - 1), count)
        last = part if is_even else sizes.subtract(size, sizes.multiply(part, count - 1))
        parts = (*[part] * (count - 1), last)
    return [replaced(shape, axis, part) for part in parts]


def slice_ranges(node: SymbolicNode) -> Iterator[tuple[int, Dimension, Dimension, Dimension]]:
    """Give the axis, the start, the end and the step for each axis that is cut."""
    starts, ends = node.listed("starts", 1), node.listed("ends", 2)
    axes = fixed(node.listed("axes", 3)) or range(len(starts))
    steps = node.listed("steps", 4) or (1,) * len(starts)
    return zip(axes, starts, ends, steps, strict=True)


def _slice(node: SymbolicNode) -> Shape:
    shape = node.shape(0)
    try:
        ranges = list(slice_ranges(node))
    except LookupError:
        return (None,) * len(shape)
    for axis, start, end, step in ranges:
        shape = replaced(shape, axis, _slice_length(node.sizes, shape[axis], start, end, step))
    return shape


def _slice_length(
    sizes: SizeAlgebra, size: Dimension, start: Dimension, end: Dimension, step: Dimension
) -> Dimension:
    length = None
    if isinstance(step, int) and step > 0:
        length = _span(sizes, size, start, end)
    elif isinstance(step, int) and isinstance(end, int):
        if start == -1 and end <= -LARGEST_SIZE:
            length = size
        elif isinstance(size, int) and isinstance(start, int):
            # The kernel starts at 0 at the earliest, and takes the largest end for "to the front".
            stop = None if end in (LARGEST_SIZE, 2**63 - 1) else end
            length = len(range(size)[max(start, -size) : stop : -1])
    if length is None or not isinstance(step, int):
        return sizes.opaque("slice", size, start, end, step)
    return sizes.floor_divide(sizes.add(length, abs(step) - 1), abs(step))


def _span(sizes: SizeAlgebra, size: Dimension, start: Dimension, end: Dimension) -> Dimension:
    sizes.learn(size, 0)
    if isinstance(size, str) and sizes.lowest(end) >= LARGEST_SIZE:
        stop: Dimension = size
    elif sizes.lowest(end) >= 0:
        stop = sizes.minimum(size, end)
    elif sizes.is_at_most(end, -1):
        stop = sizes.add(size, end)
    else:
        return None
    if sizes.lowest(start) >= 0:
        return sizes.maximum(sizes.subtract(stop, start), 0)
    if not sizes.is_at_most(start, -1):
        return None
    is_whole = isinstance(size, str) and sizes.is_at_most(start, -LARGEST_SIZE)
    taken = size if is_whole else sizes.minimum(size, sizes.multiply(start, -1))
    return sizes.maximum(sizes.subtract(taken, sizes.subtract(size, stop)), 0)


def _pad(node: SymbolicNode) -> Shape:
    shape = node.shape(0)
    try:
        pads = node.listed("pads", 1)
        axes = fixed(node.values(3)) if node.has(3) else range(len(shape))
    except LookupError:
        return (None,) * len(shape)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape = replaced(shape, axis, node.sizes.sum((shape[axis], before, after)))
    return shape


def _tile(node: SymbolicNode) -> Shape:
    try:
        repeats = node.values(1)
    except LookupError:
        return (None,) * len(node.shape(0))
    pairs = zip(node.shape(0, rank=len(repeats)), repeats, strict=True)
    return tuple(node.sizes.multiply(size, count) for size, count in pairs)


def count_range(node: SymbolicNode) -> Shape:
    try:
        return (_float_count(node) if node.element(0) in (FLOAT, DOUBLE) else _integer_count(node),)
    except LookupError:
        return (None,)


def _float_count(node: SymbolicNode) -> Dimension:
    """Before 1.29 the kernel subtracts in float32, and since then in float64."""
    (first,), (last,) = node.floats(0), node.floats(1)
    (stride,) = node.floats(2) if node.has(2) else (1.0,)
    with np.errstate(over="ignore"):
        narrow = float(np.float32(last - first)) if node.element(0) == FLOAT else last - first
    counts = {max(0, ceil(span / stride)) for span in (last - first, narrow)}
    return max(counts) if len(counts) == 1 else None


def _integer_count(node: SymbolicNode) -> Dimension:
    sizes, start, limit = node.sizes, node.number(0), node.number(1)
    (step,) = fixed([node.number(2)]) if node.has(2) else (1,)
    span = sizes.subtract(limit, start) if step > 0 else sizes.subtract(start, limit)
    if isinstance(span, int) and abs(span) > LARGEST_SIZE:
        return None  # Old kernels overflow, or round.
    return sizes.floor_divide(sizes.add(sizes.maximum(span, 0), abs(step) - 1), abs(step))


def shape_slice(node: SymbolicNode) -> Dims:
    return node.shape(0)[node.get("start") : node.get("end", None)]


def _depth_to_space(node: SymbolicNode) -> Shape:
    sizes, block = node.sizes, node.get("blocksize")
    batch, channels, *space = node.shape(0, rank=4)
    grown = [sizes.multiply(size, block) for size in space]
    return batch, sizes.floor_divide(channels, block * block), *grown


def _space_to_depth(node: SymbolicNode) -> Shape:
    sizes, block = node.sizes, node.get("blocksize")
    batch, channels, *space = node.shape(0, rank=4)
    shrunk = [sizes.floor_divide(size, block) for size in space]
    return batch, sizes.multiply(channels, block * block), *shrunk


def _gather_elements(node: SymbolicNode) -> Shape:
    return node.shape(1, rank=None if node.has_rank(1) else len(node.shape(0)))


def _gather_nd(node: SymbolicNode) -> Shape:
    indices = node.shape(1)
    (depth,) = fixed(indices[-1:])
    return (*indices[:-1], *node.shape(0)[node.get("batch_dims") + depth :])


def _one_hot(node: SymbolicNode) -> Shape:
    shape, depth = node.shape(0), node.number(1)
    if node.element(1) == FLOAT:
        with suppress(LookupError):
            depth = int(node.floats(1)[0])
    return inserted(shape, node.get("axis"), depth)


RULES: dict[str, ShapeRule] = {
    "Concat": concat,
    "ConstantOfShape": lambda node: node.values(0),
    "DepthToSpace": _depth_to_space,
    "Expand": lambda node: node.broadcast(node.shape(0), node.values(1)),
    "Flatten": _flatten,
    "Gather": lambda node: replaced(node.shape(0), node.get("axis"), *node.shape(1)),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "NonZero": lambda node: (len(shape_of(node.inputs[0]) or ()) or None, None),
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": count_range,
    "Reshape": _reshape,
    "Shape": lambda node: (len(shape_slice(node)) if node.has_rank(0) else None,),
    "Size": lambda _: (),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": unsqueeze,
}
