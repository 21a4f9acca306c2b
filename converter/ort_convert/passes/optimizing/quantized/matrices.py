"""Find the constant behind a dequantised matrix, and pack it for the block kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ort_convert.graph.elements import FLOAT, FLOAT16, INT8
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.matching import FLOATS, input_at, permutation
from ort_convert.passes.optimizing.quantized.packing import (
    Packed,
    needed_bits,
    packed_rows,
    per_block,
    stored_once,
)
from ort_convert.passes.optimizing.quantized.quantization import BYTES
from ort_convert.passes.optimizing.rule import Rewriter
from ort_convert.passes.optimizing.weights import array_of, cast, tiles, transposed
from ort_convert.passes.rewriting.noise import home
from ort_convert.passes.rewriting.reasons import NoMatchError, NotExpressibleError
from ort_convert.target.operators.traits import DEQUANTIZE

BLOCK_SIZES = (256, 128, 64, 32, 16)
ROW_BLOCK = 32  # The kernel rounds its input by blocks too, and an outlier coarsens its block.


class Matrix(NamedTuple):
    """Bytes with scales and zero points of rank 2: for the whole, per row or per block."""

    rows: Tensor
    scales: Tensor
    zeros: Tensor | None
    block: int  # The block size, or 0 where a row has one scale.


def turned(g: Rewriter, tensor: Tensor, order: Sequence[int] = (1, 0)) -> Tensor:
    return g.cache.derive(transposed, tensor, tuple(order))


def quantized_matrix(g: Rewriter, name: str, is_by_column: bool) -> Matrix:
    """The constant behind a dequantised matrix, with its columns as rows if asked."""
    graph = g.graph
    for _ in range(3):
        node = graph.producer(name, "Transpose", "Cast")
        if node and node.operation.label == "Transpose" and graph.rank(name) == 2:
            name = node.inputs[0]
            is_by_column ^= permutation(graph, node) != (0, 1)
        elif node and (graph.element(node.inputs[0]), graph.element(name)) == (FLOAT16, FLOAT):
            name = node.inputs[0]
    owner = home(graph, name)[0]
    node = owner.producer(name, *DEQUANTIZE)
    if node is None:
        raise NoMatchError("the weights are not quantised")
    rows, scales, zeros = (owner.constant(input_at(node, index)) for index in range(3))
    if not (rows and scales) or (input_at(node, 2) and not zeros) or len(rows.dims) != 2:
        g.match(lambda view: all(view.constant(x) for x in node.inputs if x))
        raise NoMatchError("the weights are no constant matrix")
    if rows.element not in BYTES or scales.element not in FLOATS or not rows.element_count:
        raise NotExpressibleError("the weights have an unusual type")
    block, along = node.operation.get("block_size", 0), 0 if is_by_column else 1
    axis, count = (node.operation.get("axis", 1) or 0) % 2, rows.dims[1 - along]
    if block:
        blocks = -(-rows.dims[along] // block)
        dims = (blocks, count) if is_by_column else (count, blocks)
        fits = axis == along and scales.dims == dims
    else:
        fits = scales.element_count == 1 or (axis != along and scales.dims == (count,))
    if not fits or (zeros and zeros.element_count != scales.element_count):
        raise NotExpressibleError("the scales run along the other axis")

    def by_row(tensor: Tensor) -> Tensor:
        if tensor is rows or block:
            return turned(g, tensor) if is_by_column else tensor
        return tensor._replace(dims=(tensor.element_count, 1))

    return Matrix(by_row(rows), by_row(scales), zeros and by_row(zeros), block)


def bits_of(g: Rewriter, matrix: Matrix) -> int:
    rows, zeros = matrix.rows, matrix.zeros
    key = ("bits", rows.payload, rows.element, zeros and zeros.payload)
    return g.cache.result(key, lambda: needed_bits(rows, *([zeros] if zeros else [])))


def has_both_signs(matrix: Matrix) -> bool:
    """Whether the first weights include positive and negative ones."""
    (rows, columns), codes = next(tiles(matrix.rows))

    def beside(tensor: Tensor) -> Array:
        numbers = np.broadcast_to(array_of(tensor), (matrix.rows.dims[0], tensor.dims[1]))
        return numbers[rows, np.arange(columns.stop) // (matrix.block or columns.stop)]

    steps = codes.astype(np.int16) - (beside(matrix.zeros) if matrix.zeros else 0)
    return bool(steps.min() < 0 < steps.max())


def packed_matrix(
    g: Rewriter, matrix: Matrix, element: int, is_table: bool, states_zeros: bool = False
) -> Packed:
    rows, scales, zeros, block = matrix
    count, length = rows.dims
    size = next((size for size in BLOCK_SIZES if block % size == 0), 0) if block else ROW_BLOCK
    if not size or (is_table and length % size):
        raise NotExpressibleError("no kernel has blocks of this size")
    blocks = -(-length // size)
    repeats = block // size or blocks
    bits, derive = bits_of(g, matrix), g.cache.derive
    if scales.element != element:
        g.require(element == FLOAT, "float16 may not hold the scales")
        scales = derive(cast, scales, element)
    zeros = zeros or Tensor("", rows.element, (1, 1), bytes(1))
    middle = 0 if rows.element == INT8 else 1 << bits - 1
    packed_zeros = None
    if states_zeros or (array_of(zeros) != middle).any():
        each = derive(per_block, zeros, count, repeats if zeros.dims[1] > 1 else blocks, blocks)
        packed_zeros = derive(packed_rows, each, bits, -blocks % (8 // bits))
    codes = stored_once(g.tags, derive(packed_rows, rows, bits, -length % size), is_table)
    scales = stored_once(g.tags, derive(per_block, scales, count, repeats, blocks), is_table)
    return Packed(codes, scales, packed_zeros, bits, size)
