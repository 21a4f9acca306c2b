"""Weights that are quantised on their own: in blocks, per channel or whole, in 4 or 8 bits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ort_convert.graph.elements import FLOAT, FLOAT16, INT8
from ort_convert.graph.model import Node, Tensor
from ort_convert.operators.releases import releases_from
from ort_convert.optimizing.matching import DEQUANTIZE, FLOATS, input_at, permutation
from ort_convert.optimizing.packing import (
    WIDER,
    Packed,
    needed_bits,
    packed_rows,
    per_block,
    remembered,
    stored_once,
    widened,
)
from ort_convert.optimizing.quantization import BYTES
from ort_convert.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.optimizing.weights import array_of, mapped, transposed
from ort_convert.rewriting.emitter import NotExpressibleError

MATMUL, GATHER = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"
BLOCK_SIZES = (256, 128, 64, 32, 16)
ROW_BLOCK = 32  # The kernel rounds its input per block too, and an outlier coarsens all of one.
INT8_PRODUCTS = 4  # The accuracy level of the official converter.
LARGE_MATRIX = 1 << 14  # Below, a product of weights without blocks stays in float.


class Matrix(NamedTuple):
    """Bytes with scales and zero points of rank 2: for the whole, per row or per block."""

    rows: Tensor
    scales: Tensor
    zeros: Tensor | None
    block: int  # 0 where a row has one scale.


def _turned(g: Rewriter, tensor: Tensor, order: Sequence[int] = (1, 0)) -> Tensor:
    key = ("transposed", tensor.payload, tensor.type, *order)
    return remembered(g.run, key, lambda: transposed(tensor, order))


@rule("DequantizeLinear", stage=Stage.SIMPLIFY)
def widen_four_bit_weights(g: Rewriter, node: Node) -> bool:
    """The format holds no four-bit tensor. At `cpu`, later rules pack them again."""
    graph, (x, scale, *_) = g.graph, node.inputs
    if graph.element(x) not in WIDER:
        return False
    transpose = graph.producer(x, "Transpose")
    weights, zero = (
        graph.constant(transpose.inputs[0] if transpose else x),
        graph.constant(input_at(node, 2)),
    )
    if weights is None or (input_at(node, 2) and zero is None):
        return False
    x = g.tensor(widened(g.run, weights))
    x = g.again(transpose, x) if transpose else x
    return g.replace(g.again(node, x, scale, g.tensor(widened(g.run, zero)) if zero else ""))


@rule("Transpose", stage=Stage.RECOGNIZE)
def transpose_quantized_weights(g: Rewriter, node: Node) -> bool:
    graph, order = g.graph, permutation(g.graph, node)
    source = graph.producer(node.inputs[0], *DEQUANTIZE)
    given = [graph.constant(name) for name in source.inputs if name] if source else []
    if not (source and order and all(given)) or graph.element(source.inputs[0]) not in BYTES:
        return False
    tensors, axis = list(filter(None, given)), source.operation.get("axis")
    is_tied = max(map(graph.use_count, (node.inputs[0], source.inputs[0]))) > 1
    if is_tied or len(tensors[0].dims) != len(order):
        return False
    count = len(tensors) if source.operation.get("block_size") else 1
    inputs = [g.tensor(_turned(g, tensor, order)) for tensor in tensors[:count]]
    if axis is not None and -len(order) <= axis < len(order):
        axis = list(order).index(axis % len(order))
    return g.replace(g.again(source, *inputs, *source.inputs[count:], axis=axis))


def _matrix(g: Rewriter, name: str, is_by_column: bool) -> Matrix:
    """The constant behind a dequantised matrix, with its columns as rows if asked."""
    graph = g.graph
    for _ in range(3):
        node = graph.producer(name, "Transpose", "Cast")
        if node and node.operation.label == "Transpose" and graph.rank(name) == 2:
            name, is_by_column = (
                node.inputs[0],
                is_by_column == (permutation(graph, node) == (0, 1)),
            )
        elif node and (graph.element(node.inputs[0]), graph.element(name)) == (FLOAT16, FLOAT):
            name = node.inputs[0]
    node, owner = graph.producer(name, *DEQUANTIZE), graph
    while node is None and owner.outer and not owner.defines(name):
        owner = owner.outer
        node = owner.producer(name, *DEQUANTIZE)
    if node is None:
        raise NotExpressibleError("the weights are not quantised")
    rows, scales, zeros = (owner.constant(input_at(node, index)) for index in range(3))
    if not (rows and scales) or (input_at(node, 2) and not zeros) or len(rows.dims) != 2:
        raise NotExpressibleError("the weights are no constant matrix")
    if rows.element not in BYTES or scales.element not in FLOATS or not rows.element_count:
        raise NotExpressibleError("the weights have an unusual type")
    block, along = node.operation.get("block_size", 0), 0 if is_by_column else 1
    axis, count = (node.operation.get("axis", 1) or 0) % 2, rows.dims[1 - along]
    if block:
        blocks = -(-rows.dims[along] // block)
        fits = axis == along and scales.dims == (
            (blocks, count) if is_by_column else (count, blocks)
        )
    else:
        fits = scales.element_count == 1 or (axis != along and scales.dims == (count,))
    if not fits or (zeros and zeros.element_count != scales.element_count):
        raise NotExpressibleError("the scales run along the other axis")

    def by_row(tensor: Tensor) -> Tensor:
        if tensor is rows or block:
            return _turned(g, tensor) if is_by_column else tensor
        return tensor._replace(dims=(tensor.element_count, 1))

    return Matrix(by_row(rows), by_row(scales), zeros and by_row(zeros), block)


def _packed(g: Rewriter, matrix: Matrix, element: int, is_table: bool) -> Packed:
    rows, scales, zeros, block = matrix
    count, length = rows.dims
    size = next((size for size in BLOCK_SIZES if block % size == 0), 0) if block else ROW_BLOCK
    if not size or (is_table and length % size):
        raise NotExpressibleError("no kernel has blocks of this size")
    blocks = -(-length // size)
    repeats = block // size or blocks
    key = ("bits", rows.payload, zeros and zeros.payload)
    if key not in g.run.memo:
        g.run.memo[key] = needed_bits(rows, *([zeros] if zeros else []))
    bits = g.run.memo[key]
    if scales.element != element:
        narrow = scales
        scales = remembered(
            g.run,
            ("cast", narrow.payload, narrow.type, element),
            lambda: mapped(narrow, element, np.asarray),
        )
    zeros = zeros or Tensor("", rows.element, (1, 1), bytes(1))
    middle = 0 if rows.element == INT8 else 1 << bits - 1
    packed_zeros = None
    if (array_of(zeros) != middle).any():
        each = per_block(g.run, zeros, count, repeats if zeros.dims[1] > 1 else blocks, blocks)
        packed_zeros = packed_rows(g.run, each, bits, 8 // bits)
    codes = stored_once(g.run, packed_rows(g.run, rows, bits, size), is_table)
    scales = stored_once(g.run, per_block(g.run, scales, count, repeats, blocks), is_table)
    return Packed(codes, scales, packed_zeros, bits, size)


@rule("MatMul", "Gemm", stage=Stage.FOLD, level=CPU)
def fuse_block_matmul(g: Rewriter, node: Node) -> bool:
    graph, operation, x = g.graph, node.operation, node.inputs[0]
    if graph.constant(node.inputs[1]) or graph.producer(x, *DEQUANTIZE):
        return False
    matrix = _matrix(g, node.inputs[1], is_by_column=not operation.get("transB"))
    if operation.get("transA") or (operation.get("alpha", 1), operation.get("beta", 1)) != (1, 1):
        return False
    if not matrix.block and matrix.rows.element_count < LARGE_MATRIX:
        return False
    columns, depth = matrix.rows.dims
    codes, scales, zeros, bits, block = _packed(g, matrix, g.element(x), is_table=False)
    blocks = -(-depth // block)
    inputs = [
        g.tensor(codes._replace(dims=(columns, blocks, block * bits // 8))),
        g.tensor(scales._replace(dims=(columns * blocks,))),
        g.tensor(zeros) if zeros else "",
    ]
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    (y,) = g.emit(MATMUL, [x, *inputs], attributes | {"accuracy_level": INT8_PRODUCTS})
    return g.replace(g.plus(y, input_at(node, 2)))


@rule("Add", stage=Stage.FUSE, level=CPU)
def fuse_bias_into_block_matmul(g: Rewriter, node: Node) -> bool:
    graph = g.graph
    for name, bias in (node.inputs, node.inputs[::-1]):
        product = graph.sole_producer(name, MATMUL)
        if product and not input_at(product, 5) and graph.constant(bias):
            inputs = [input_at(product, index) for index in range(5)]
            fits = graph.shape(bias) == (product.operation.get("N"),)
            return fits and g.replace(g.again(product, *inputs, bias))
    return False


@rule("Gather", stage=Stage.RECOGNIZE, level=CPU)
def fuse_block_gather(g: Rewriter, node: Node) -> bool:
    if node.operation.get("axis") not in (0, -2) or g.element(node.inputs[0]) not in FLOATS:
        return False
    matrix = _matrix(g, node.inputs[0], is_by_column=False)
    if matrix.scales.element_count == 1 and needed_bits(matrix.rows) == 8:
        return False  # Gathering the bytes does as well, in every release.
    return _gather(g, matrix, node.inputs[1])


@rule(GATHER, stage=Stage.RECOGNIZE, level=CPU)
def pack_four_bit_table(g: Rewriter, node: Node) -> bool:
    graph, operation = g.graph, node.operation
    rows, _, scales, zeros = (graph.constant(input_at(node, index)) for index in range(4))
    if not (rows and scales) or rows.element not in WIDER or (input_at(node, 3) and not zeros):
        return False
    axes = (operation.get("gather_axis") % 2, operation.get("quantize_axis") % 2)
    if len(rows.dims) != 2 or axes != (0, 1) or not rows.element_count:
        return False
    wide_zeros = zeros and widened(g.run, zeros)
    matrix = Matrix(widened(g.run, rows), scales, wide_zeros, operation.get("block_size"))
    return _gather(g, matrix, node.inputs[1])


def _gather(g: Rewriter, matrix: Matrix, indices: str) -> bool:
    count, length = matrix.rows.dims
    codes, scales, zeros, bits, block = _packed(g, matrix, g.element(g.node.outputs[0]), True)
    blocks = length // block
    # Zero points and eight bits came later, and the packing of an odd count of them changed.
    first = (
        "1.27" if zeros and bits == 4 and blocks % 2 else "1.23" if zeros or bits == 8 else "1.22"
    )
    if not g.graph.draft.release & releases_from(first):
        return False
    inputs = [
        g.tensor(codes._replace(dims=(count, length * bits // 8))),
        indices,
        g.tensor(scales._replace(dims=(count, blocks))),
        g.tensor(zeros._replace(dims=(count, zeros.element_count // count))) if zeros else "",
    ]
    attributes = {"bits": bits, "block_size": block, "gather_axis": 0, "quantize_axis": 1}
    return g.replace(*g.emit(GATHER, inputs, attributes))
