"""Rewrite convolutions over so few pixels that a matrix product does them faster."""

from math import prod

import numpy as np

from ort_convert.graph.elements import INT64
from ort_convert.graph.model import Node
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.matching import input_at, to_last
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.weights import transposed
from ort_convert.passes.optimizing.windows import CONVS, Window, activated, finished, window_of

LANES = 16  # The kernel rounds its count of pixels up to a multiple of this.
FEW_PIXELS, LEAST_WASTE = 64, 1.25
LEAST_WEIGHTS = 1 << 12  # Fewer weights do not pay for the nodes around the product.
LEAST_TRANSPOSED = 1 << 15
MOST_PACKED = 1 << 20  # Packing a weight leaves a hole of its size in the native heap.
MOST_SKIPPED = 8  # The input may have so many pixels for each one that is read.
INDEX_SHARE = 8  # The indices may add one part in so many to the weights.
SMALL_PLANE, WIDE_FILTER, MANY_PLANES = 8, 5, 64


@rule(*CONVS, stage=Stage.LAY_OUT, level=CPU)
def multiply_for_few_pixels(g: Rewriter, node: Node) -> bool:
    """Conv(x, w) over a few pixels  →  a matrix product with a row for each pixel.

    The runtime packs the weights of a product once, and fills its vectors with channels.
    """
    window = window_of(g, node)
    (filters, channels, *_), pixels = window.weights.dims, prod(window.after)
    is_wasteful = pixels <= FEW_PIXELS and -(-pixels // LANES) * LANES >= LEAST_WASTE * pixels
    if window.groups > 1 or not is_wasteful or window.weights.element_count < LEAST_WEIGHTS:
        return False
    x, name, bias = (input_at(node, index) for index in range(3))
    is_pointwise = prod(window.taps) == 1 and window.before == window.after
    is_pointwise = is_pointwise and not any(window.pads)
    if is_pointwise and pixels == 1 and not input_at(node, 3):
        matrix = g.tensor(window.weights._replace(dims=(filters, channels)))
        y = g.Gemm(g.reshape(x, 0, channels), matrix, bias or g.constant(0), transB=1)
        return g.replace(g.reshape(activated(g, node, y), 0, filters, *window.after))
    # Transposing a result that is larger than the input costs x86 what the product saves.
    is_widening = filters > channels * prod(window.taps) and not g.target.platform.has_plain_kernels
    is_shared = g.is_shared(name, window.weights)
    is_large = filters >= 2 * LANES and window.weights.element_count >= LEAST_TRANSPOSED
    is_huge = window.weights.element_count > MOST_PACKED and not g.target.platform.has_plain_kernels
    if is_widening or is_shared or is_huge or not is_large:
        return False
    reads = pixels * prod(window.taps)
    # All pixels are transposed, read or not, and each read stores an index of two weights' size.
    if prod(window.padded) > MOST_SKIPPED * reads:
        return False
    if 2 * reads * INDEX_SHARE > window.weights.element_count:
        return False
    order = to_last(len(window.weights.dims))
    weights = window.weights if is_pointwise else transposed(window.weights, order)
    matrix = g.tensor(weights._replace(dims=(filters, channels * prod(window.taps))))
    y = g.plus(g.ms.FusedMatMul(_rows(g, x, window, is_pointwise), matrix, transB=1), bias)
    y = g.reshape(g.Transpose(y, perm=[0, 2, 1]), 0, filters, *window.after)
    return g.replace(finished(g, node, y))


def _rows(g: Rewriter, x: str, window: Window, is_pointwise: bool) -> str:
    """For each output pixel, the channels of each pixel under its window."""
    rank, channels, pads = len(window.before), window.weights.dims[1], window.pads
    sizes = window.padded
    if any(pads):
        x = g.pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]])
    rows = g.Transpose(g.reshape(x, 0, channels, prod(sizes)), perm=[0, 2, 1])
    if is_pointwise:
        return rows
    corners = np.indices(window.after).reshape(rank, -1, 1) * np.reshape(window.strides, (-1, 1, 1))
    taps = np.indices(window.taps).reshape(rank, 1, -1)
    places = np.ravel_multi_index(tuple(corners + taps), sizes)
    seen = g.Gather(rows, g.constant(places, INT64), axis=1)
    return g.reshape(seen, 0, 0, channels * prod(window.taps))


@rule(*CONVS, stage=Stage.LAY_OUT, level=CPU)
def multiply_for_small_planes(g: Rewriter, node: Node) -> bool:
    """A wide depthwise Conv over planes of at most 8 by 8  →  a banded matrix for each plane.

    The kernel spends its time on starting rows that are so short. Here one product shifts all rows
    sideways, and another lays the filters out as bands.
    """
    window = window_of(g, node)
    if not window.is_depthwise or window.strides != [1, 1] or window.groups < MANY_PLANES:
        return False
    sizes = (*window.before, *window.after)
    if not all(WIDE_FILTER <= size <= SMALL_PLANE for size in (*sizes, *window.taps)):
        return False
    planes, (height, width), (_, across) = window.groups, window.before, window.taps
    down, sideways = (_shifts(window, axis) for axis in (0, 1))
    shifted = g.MatMul(node.inputs[0], g.constant(sideways.transpose(2, 0, 1).reshape(width, -1)))
    shifted = g.reshape(shifted, 0, planes, height * across, window.after[1])
    layout = np.einsum("ioh,jk->ijohk", down, np.eye(across)).reshape(prod(window.taps), -1)
    filters = g.tensor(window.weights._replace(dims=(planes, prod(window.taps))))
    band = planes, window.after[0], height * across

    def with_shared_bands() -> str:
        return g.MatMul(g.reshape(g.MatMul(filters, g.constant(layout)), *band), shifted)

    def with_bands_for_each_image() -> str:
        batch = g.Concat(g.slice(g.Shape(node.inputs[0]), 0, 0, 1), g.ints(1, 1), axis=0)
        bands = g.MatMul(g.Expand(filters, batch), g.constant(layout))
        return g.MatMul(g.reshape(bands, 0, *band), shifted)

    y = g.either(with_shared_bands, with_bands_for_each_image)
    bias = input_at(node, 2) and g.reshape(node.inputs[2], planes, 1, 1)
    return g.replace(finished(g, node, g.plus(y, bias)))


def _shifts(window: Window, axis: int) -> Array:
    """For each tap, the matrix that takes an input position to the output that it serves."""
    before, after, pad = window.before[axis], window.after[axis], window.pads[axis]
    return np.array([np.eye(after, before, tap - pad) for tap in range(window.taps[axis])])
