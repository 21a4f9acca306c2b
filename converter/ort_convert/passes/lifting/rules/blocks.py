"""Weights packed into bytes, with a scale for each block along their last axis.

The graph unpacks them, so they pass through as they are, and the file does not grow.
"""

from math import prod

from ort_convert.graph.elements import INT32, INT64, UINT8, element_name
from ort_convert.passes.lifting.emitter import Lifter
from ort_convert.passes.rewriting.emitter import NotExpressibleError
from ort_convert.target.operators.typed_node import fixed_sizes


def matmul(g: Lifter, a: str, packed: str, scales: str, zeros: str, groups: str, bias: str) -> str:
    g.require(not groups, 'there is no rule for its input "g_idx"')
    g.ignore("accuracy_level")  # The attribute permits a coarser product, but demands none.
    depth, columns, (bits, block) = g.attribute("K"), g.attribute("N"), _layout(g)
    length = columns * -(-depth // block) * block * bits // 8
    fits = min(depth, columns) > 0 and prod(_weight_shape(g, packed)) == length
    g.require(fits, "its weights are empty, or do not fit K and N")
    packed, scales, zeros = (x and g.reshape(x, columns, -1) for x in (packed, scales, zeros))
    weights = _dequantized(g, packed, scales, zeros, depth)
    return g.plus(g.MatMul(a, g.Transpose(weights, perm=[1, 0])), bias)


def gather(g: Lifter, packed: str, indices: str, scales: str, zeros: str) -> str:
    element = g.element(packed)
    g.require(element == UINT8, f"there is no rule for data of type {element_name(element)}")
    shape, (bits, _) = _weight_shape(g, packed), _layout(g)
    rank = len(shape)
    if rank < 2 or g.attribute("gather_axis") not in (0, -rank):
        raise NotExpressibleError('there is no rule for its attribute "gather_axis"')
    if g.attribute("quantize_axis") not in (-1, rank - 1):
        raise NotExpressibleError('there is no rule for its attribute "quantize_axis"')
    g.require(0 < prod(shape) < 2**60, "its weights are empty, or too many")
    # Where Gather fails for an index outside the table, the kernel gives zeros.
    indices = g.cast(indices, INT64)
    is_outside = g.Or(
        g.Less(indices, g.like(-shape[0], indices)),
        g.Greater(indices, g.like(shape[0] - 1, indices)),
    )
    indices = g.choose(is_outside, 0, indices)
    rows, row_scales, row_zeros = (x and g.Gather(x, indices) for x in (packed, scales, zeros))
    y = _dequantized(g, rows, row_scales, row_zeros, shape[-1] * 8 // bits)
    return g.choose(g.with_axes("Unsqueeze", is_outside, range(1 - rank, 0)), 0, y)


def _layout(g: Lifter) -> tuple[int, int]:
    """The bits of a weight, and the weights of a block."""
    bits, block = g.attribute("bits"), g.attribute("block_size")
    g.require(g.opset >= 11, "its weights can be unpacked from opset 11 on")
    if bits not in (2, 4, 8) or block < 16 or block & (block - 1):
        raise NotExpressibleError(f"there is no rule for {bits} bits in blocks of {block}")
    return bits, block


def _weight_shape(g: Lifter, packed: str) -> list[int]:
    sizes = fixed_sizes(g.shape(packed)) or []
    g.require(sizes, "the file does not give the shape of its weights")
    return sizes


def _dequantized(g: Lifter, packed: str, scales: str, zeros: str, count: int) -> str:
    """The first `count` weights of each row. The rest pad its last block."""
    (bits, block), element = _layout(g), g.element(scales)
    positions = g.count_up(g.ints(count))
    blocks = g.Div(positions, g.like(block, positions))
    if not zeros:
        zero = g.constant(1 << (bits - 1), element)
    elif g.element(zeros) == UINT8:
        each = _unpacked(g, zeros, g.count_up(g.ints(-(-count // block))), bits)
        zero = g.Gather(g.cast(each, element), blocks, axis=-1)
    else:
        zero = g.Gather(g.cast(zeros, element), blocks, axis=-1)
    centred = g.Sub(g.cast(_unpacked(g, packed, positions, bits), element), zero)
    return g.Mul(centred, g.Gather(scales, blocks, axis=-1))


def _unpacked(g: Lifter, packed: str, positions: str, bits: int) -> str:
    """The numbers at these positions of the last axis. A byte's low bits come first."""
    if bits == 8:
        return g.Gather(packed, positions, axis=-1)
    per_byte = g.like(8 // bits, positions)
    holders = g.cast(g.Gather(packed, g.Div(positions, per_byte), axis=-1), INT32)
    units = g.constant([1 << shift for shift in range(0, 8, bits)], INT32)
    shifted = g.Div(holders, g.Gather(units, g.Mod(positions, per_byte)))
    return g.Mod(shifted, g.constant(1 << bits, INT32))
