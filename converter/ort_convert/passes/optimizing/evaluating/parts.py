"""Evaluate an operator a part at a time, for constants that are too large to hold."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from math import prod

import numpy as np

from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.payloads import CHUNK_SIZE, chunks_of, sized_views
from ort_convert.graph.streams.tiles import Array, extent, tiling
from ort_convert.passes.optimizing.evaluating.elementwise import ELEMENTWISE
from ort_convert.passes.optimizing.evaluating.forms import Dims, expect, wide
from ort_convert.passes.optimizing.evaluating.movement import slices
from ort_convert.passes.optimizing.evaluating.sums import REDUCTIONS, reduced_axes
from ort_convert.passes.optimizing.weights import array_of, elements_of, tiles

MOST_IN_MEMORY = 1 << 24  # One operator's inputs and result may take so many bytes at once.
PART = CHUNK_SIZE // 16  # A part has so many elements.
Inputs = Sequence[Tensor | None]


def works_in_parts(label: str) -> bool:
    return label in ELEMENTWISE or label in REDUCTIONS or label in ("Concat", "Gather", "Slice")


def parts_of(node: Node, dims: Dims, inputs: Inputs) -> Iterator[Array]:
    """The elements of the result, in order."""
    label, first = node.operation.label, inputs[0]
    assert first
    expect(all(dims))
    if label in ELEMENTWISE:
        return _mapped(node, dims, inputs)
    if label == "Concat":
        return _joined(list(filter(None, inputs)), node.operation.get("axis", 1))
    others = list(map(_held, inputs[1:]))
    if label == "Slice":
        return _sliced(first, dims, slices(node, len(dims), *others))
    expect(8 * prod(dims) <= MOST_IN_MEMORY)
    return iter([(_gathered if label == "Gather" else _reduced)(node, first, *others)])


def _held(tensor: Tensor | None) -> Array | None:
    expect(tensor is None or tensor.expected_length <= MOST_IN_MEMORY)
    return tensor and array_of(tensor)


def _mapped(node: Node, dims: Dims, inputs: Inputs) -> Iterator[Array]:
    def beside(tensor: Tensor | None) -> Iterator[Array | None]:
        if tensor and tensor.element_count == prod(dims):
            size = PART * dtype_of(tensor.element).itemsize
            return (tile for _, tile in tiles(tensor._replace(dims=dims), size))
        array = _held(tensor)
        if array is None or array.size == 1:
            return repeat(array if array is None else array.reshape(()))
        return (np.broadcast_to(array, dims)[region] for region in tiling(dims, PART))

    for region, *given in zip(tiling(dims, PART), *map(beside, inputs), strict=False):
        part = ELEMENTWISE[node.operation.label](node, extent(region), *given)
        yield np.broadcast_to(part, extent(region))


def _reduced(node: Node, tensor: Tensor, given: Array | None = None) -> Array:
    combine, before, after = REDUCTIONS[node.operation.label]
    rank = len(tensor.dims)
    axes = tuple(range(rank)[axis] for axis in reduced_axes(node, rank, given))
    start = {np.maximum: -np.inf, np.minimum: np.inf}.get(combine, combine.identity)  # type: ignore[call-overload]
    total = np.full([1 if a in axes else n for a, n in enumerate(tensor.dims)], float(start))
    for region, tile in tiles(tensor, 4 * PART):
        place = tuple(slice(None) if a in axes else run for a, run in enumerate(region))
        part = combine.reduce(before(wide(tile)), axes, keepdims=True)
        total[place] = combine(total[place], part)
    return after(total, tensor.element_count // total.size)


def _sliced(tensor: Tensor, dims: Dims, index: Sequence[slice]) -> Iterator[Array]:
    runs = [range(size)[part] for size, part in zip(tensor.dims, index, strict=True)]
    expect(all(run.step > 0 for run in runs) and tuple(map(len, runs)) == dims)

    def within(run: range, lies: slice) -> slice:
        ahead = run.start - lies.start
        return slice(max(ahead, ahead % run.step), max(0, run.stop - lies.start), run.step)

    for region, tile in tiles(tensor):
        yield tile[tuple(map(within, runs, region))]


def _gathered(node: Node, tensor: Tensor, indices: Array | None) -> Array:
    assert indices is not None
    axis = range(len(tensor.dims))[node.operation.get("axis")]
    size, wanted = tensor.dims[axis], indices.reshape(-1).astype(np.int64)
    expect(((-size <= wanted) & (wanted < size)).all())
    dims = (prod(tensor.dims[:axis]), size, prod(tensor.dims[axis + 1 :]))
    result = np.empty((dims[0], len(wanted), dims[2]), dtype_of(tensor.element))
    wanted = wanted % size
    for (outer, run, inner), tile in tiles(tensor._replace(dims=dims)):
        places = np.flatnonzero((run.start <= wanted) & (wanted < run.stop))
        result[outer, places, inner] = tile[:, wanted[places] - run.start]
    return result


def _joined(tensors: list[Tensor], axis: int) -> Iterator[Array]:
    rows, dtype = prod(tensors[0].dims[:axis]), dtype_of(tensors[0].element)
    if rows == 1:
        yield from elements_of(*tensors)
        return
    lengths = [tensor.expected_length // rows for tensor in tensors]
    expect(sum(lengths) <= MOST_IN_MEMORY and len(tensors) <= MOST_IN_MEMORY // CHUNK_SIZE)
    step = max(1, CHUNK_SIZE // sum(lengths))
    counts = [min(step, rows - start) for start in range(0, rows, step)]
    readers = [
        sized_views(chunks_of(tensor.payload), [count * length for count in counts])
        for tensor, length in zip(tensors, lengths, strict=True)
    ]
    for count, *chunks in zip(counts, *readers, strict=True):
        yield np.hstack([np.frombuffer(chunk, dtype).reshape(count, -1) for chunk in chunks])
