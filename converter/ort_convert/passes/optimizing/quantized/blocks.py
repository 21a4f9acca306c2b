"""Weights that are quantised on their own: in blocks, per channel or whole, in 4 or 8 bits."""

from collections.abc import Sequence

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import FLOATS, input_at, permutation
from ort_convert.passes.optimizing.quantized import matrices
from ort_convert.passes.optimizing.quantized.digits import gather_rows, product_by_digits
from ort_convert.passes.optimizing.quantized.matrices import Matrix
from ort_convert.passes.optimizing.quantized.packing import WIDER, Packed, widened
from ort_convert.passes.optimizing.quantized.quantization import BYTES
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.rewriting.reasons import NotExpressibleError
from ort_convert.target.operators.releases import NEWEST_RELEASE, NO_RELEASES
from ort_convert.target.operators.traits import DEQUANTIZE

MATMUL, GATHER = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"
FLOAT_PRODUCTS, INT8_PRODUCTS = 1, 4  # Values of the attribute `accuracy_level`.
WIDE_MATRIX = 8  # With so many outputs for each input, a matrix counts as a vocabulary.
LARGE_MATRIX = 1 << 14  # A smaller matrix without blocks is multiplied in float.


@rule(*DEQUANTIZE, stage=Stage.SIMPLIFY, exact=True, required=True)
def widen_four_bit_weights(g: Rewriter, node: Node) -> bool:
    """DQ(4-bit weights)  →  DQ(the same numbers in 8 bits).

    The format holds no four-bit tensor. At `cpu`, later rules pack them again.
    """
    x, scale, *zero = node.inputs
    if g.graph.element(x) not in WIDER:
        return False
    return g.replace(g.again(node, _wide(g, x), scale, *(name and _wide(g, name) for name in zero)))


def _wide(g: Rewriter, name: str) -> str:
    transpose = g.graph.producer(name, "Transpose")
    stored = g.graph.constant(transpose.inputs[0] if transpose else name)
    weights = g.require(stored, "the four-bit numbers are not constant")
    wide = g.tensor(g.cache.derive(widened, weights))
    return g.again(transpose, wide) if transpose else wide


@rule("Transpose", stage=Stage.RECOGNIZE, exact=True)
def transpose_quantized_weights(g: Rewriter, node: Node) -> bool:
    """Transpose(DQ(w))  →  DQ(w stored transposed), for constant w."""
    graph, order = g.graph, permutation(g.graph, node)
    source = graph.producer(node.inputs[0], *DEQUANTIZE)
    given = [graph.constant(name) for name in source.inputs if name] if source else []
    if not (source and order and all(given)) or graph.element(source.inputs[0]) not in BYTES:
        return False
    tensors, axis = list(filter(None, given)), source.operation.get("axis")
    is_tied = max(map(graph.use_count, (node.inputs[0], source.inputs[0]))) > 1
    if is_tied or len(tensors[0].dims) != len(order):
        return False
    if axis is None and tensors[1].element_count > 1:  # The kernel picks one.
        return False
    count = len(tensors) if source.operation.get("block_size") else 1
    inputs = [g.tensor(matrices.turned(g, tensor, order)) for tensor in tensors[:count]]
    if axis is not None and -len(order) <= axis < len(order):
        axis = list(order).index(axis % len(order))
    return g.replace(g.again(source, *inputs, *source.inputs[count:], axis=axis))


@rule("MatMul", "Gemm", stage=Stage.FOLD, level=CPU, gpu=True)
def fuse_block_matmul(g: Rewriter, node: Node) -> bool:
    """MatMul(x, DQ(w))  →  MatMulNBits(x, w), for float x and constant w; likewise for Gemm.

    MatMulNBits either rounds x to bytes or is slow, so 8-bit weights may use `digits.py` instead.
    """
    graph, operation, x = g.graph, node.operation, node.inputs[0]
    if graph.constant(node.inputs[1]) or graph.producer(x, *DEQUANTIZE):
        return False
    if g.is_in_own_branch:
        return False
    matrix = matrices.quantized_matrix(g, node.inputs[1], is_by_column=not operation.get("transB"))
    if operation.get("transA") or (operation.get("alpha", 1), operation.get("beta", 1)) != (1, 1):
        raise NotExpressibleError("MatMulNBits has no transA, alpha or beta")
    if not matrix.block and matrix.rows.element_count < LARGE_MATRIX:
        raise NotExpressibleError("so small a matrix is left in float")
    columns, depth = matrix.rows.dims
    # What all rows of a vocabulary have in common magnifies the rounding of the input. With weights
    # of one sign, as a mel filter has, it can make a tiny sum negative.
    is_vocabulary = not matrix.block and columns >= WIDE_MATRIX * depth
    if node in g.tags.may_round_input and not is_vocabulary and matrices.has_both_signs(matrix):
        y = _product(g, x, matrix, INT8_PRODUCTS)
    elif matrix.block or matrices.bits_of(g, matrix) == 4:
        y = _product(g, x, matrix, FLOAT_PRODUCTS)
    else:
        y = g.cast(product_by_digits(g, g.cast(x, FLOAT), matrix), g.element(x))
    return g.replace(g.plus(y, input_at(node, 2)))


def _product(g: Rewriter, x: str, matrix: Matrix, accuracy: int) -> str:
    def write(states_zeros: bool) -> str:
        packed = matrices.packed_matrix(g, matrix, g.element(x), False, states_zeros)
        return block_product(g, x, packed, matrix.rows.dims, accuracy)

    # On ARM, stating the zero points avoids a coarser kernel.
    return g.either(lambda: write(states_zeros=False), lambda: write(states_zeros=True))


def block_product(g: Rewriter, x: str, packed: Packed, dims: Sequence[int], accuracy: int) -> str:
    """MatMulNBits on a packed matrix whose `dims` are those of a row for each output."""
    (codes, scales, zeros, bits, block), (columns, depth) = packed, dims
    blocks = -(-depth // block)
    inputs = [
        g.tensor(codes._replace(dims=(columns, blocks, block * bits // 8))),
        g.tensor(scales._replace(dims=(columns * blocks,))),
        g.tensor(zeros) if zeros else "",
    ]
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    return g.emit(MATMUL, [x, *inputs], attributes | {"accuracy_level": accuracy})[0]


@rule("Add", stage=Stage.FUSE, level=CPU, gpu=True)
def fuse_bias_into_block_matmul(g: Rewriter, node: Node) -> bool:
    """MatMulNBits(x, w) + bias  →  MatMulNBits(x, w, bias)."""
    graph = g.graph
    for name, bias in (node.inputs, node.inputs[::-1]):
        product = graph.sole_producer(name, MATMUL)
        if product and not input_at(product, 5) and graph.constant(bias):
            inputs = [input_at(product, index) for index in range(5)]
            fits = graph.shape(bias) == (product.operation.get("N"),)
            return fits and g.replace(g.again(product, *inputs, bias))
    return False


@rule("Gather", stage=Stage.RECOGNIZE, level=CPU, exact=True, gpu=True)
def fuse_block_gather(g: Rewriter, node: Node) -> bool:
    """Gather(DQ(table), i)  →  GatherBlockQuantized(table, i), or else DQ(Gather(table, i))."""
    if node.operation.get("axis") not in (0, -2) or g.element(node.inputs[0]) not in FLOATS:
        return False
    matrix = matrices.quantized_matrix(g, node.inputs[0], is_by_column=False)
    is_tied = g.graph.use_count(node.inputs[0]) > 1 and any(
        reader.operation.label != "Gather" for reader in g.graph.consumers(node.inputs[0])
    )
    if not matrix.block and matrices.bits_of(g, matrix) == 8:
        if is_tied and g.element(node.inputs[0]) == matrix.scales.element == FLOAT:
            return g.replace(gather_rows(g, matrix, node.inputs[1]))
        if matrix.scales.element_count == 1:
            return False  # Gathering the bytes does as well, in every release.
    return _gather(g, matrix, node.inputs[1])


@rule(GATHER, stage=Stage.RECOGNIZE, level=CPU, exact=True, required=True, gpu=True)
def pack_four_bit_table(g: Rewriter, node: Node) -> bool:
    """GatherBlockQuantized(a 4-bit table)  →  the same lookup in a table stored as bytes."""
    graph, operation = g.graph, node.operation
    rows, _, scales, zeros = (graph.constant(input_at(node, index)) for index in range(4))
    if not (rows and scales) or rows.element not in WIDER or (input_at(node, 3) and not zeros):
        return False
    axes = (operation.get("gather_axis") % 2, operation.get("quantize_axis") % 2)
    if len(rows.dims) != 2 or axes != (0, 1) or not rows.element_count:
        return False
    wide_zeros = zeros and g.cache.derive(widened, zeros)
    matrix = Matrix(g.cache.derive(widened, rows), scales, wide_zeros, operation.get("block_size"))
    try:
        return _gather(g, matrix, node.inputs[1])
    except NotExpressibleError:
        if g.target.is_named:
            raise
    # The model has no plain file, so needing a newer release is better than a refusal.
    g.releases, g.later_releases = NEWEST_RELEASE, NO_RELEASES
    return _gather_packed(g, matrix, node.inputs[1])


def _gather(g: Rewriter, matrix: Matrix, indices: str) -> bool:
    try:
        return _gather_packed(g, matrix, indices)
    except NotExpressibleError as error:
        # Without that kernel, dequantise only the rows that are asked for.
        if not matrix.block or not g.rank(indices):
            return g.give_up(error)
        tensors = filter(None, (matrix.rows, matrix.scales, matrix.zeros))
        parts = [g.Gather(g.tensor(tensor), indices) for tensor in tensors]
        element = g.element(g.node.outputs[0])
        if matrix.scales.element != element:
            parts[1] = g.cast(parts[1], FLOAT)
        (rows,) = g.emit("DequantizeLinear", parts, {"axis": -1, "block_size": matrix.block})
        return g.replace(g.cast(rows, element))


def _gather_packed(g: Rewriter, matrix: Matrix, indices: str) -> bool:
    packed = matrices.packed_matrix(g, matrix, g.element(g.node.outputs[0]), True)
    return g.replace(block_gather(g, packed, matrix.rows.dims[0], indices))


def block_gather(g: Rewriter, packed: Packed, count: int, indices: str) -> str:
    """GatherBlockQuantized on a packed table of so many rows."""
    codes, scales, zeros, bits, block = packed
    inputs = [
        g.tensor(codes._replace(dims=(count, codes.element_count // count))),
        indices,
        g.tensor(scales._replace(dims=(count, scales.element_count // count))),
        g.tensor(zeros._replace(dims=(count, zeros.element_count // count))) if zeros else "",
    ]
    attributes = {"bits": bits, "block_size": block, "gather_axis": 0, "quantize_axis": 1}
    return g.emit(GATHER, inputs, attributes)[0]
