"""Give a layer with constant weights a scale and a shift, on its output or on its input."""

import numpy as np

from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.payloads import CHUNK_SIZE
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.matching import FLOATS, input_at, ints, values
from ort_convert.passes.optimizing.rule import Rewriter
from ort_convert.passes.optimizing.weights import HELD, checked, scaled, tiles
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.noise import is_trained
from ort_convert.passes.rewriting.reasons import Cause, NoMatchError, NotExpressibleError

CONVOLUTIONS = ("Conv", "ConvTranspose")
LAYERS = (*CONVOLUTIONS, "MatMul", "Gemm")
# A shift that is much larger than the values that it leaves is a difference of large numbers.
MOST_CANCELLED = 16
MOST_CANCELLED_OF_NOISE = 4096  # A sum with trained weights is rounded at its own size anyway.
MOST_CHANNELS = 1 << 20  # A new bias is held in memory, so its length is limited.


def with_output_affine(g: Rewriter, layer: Node, scale: Array, shift: Array) -> str:
    """The layer's output times a scale plus a shift, each per channel."""
    weights, label = _weights(g, layer, scale), layer.operation.label
    if cancels(shift) and (cancels(shift, MOST_CANCELLED_OF_NOISE) or not is_trained(weights)):
        raise NotExpressibleError("the shift would cancel most of the product", Cause.ROUNDING)
    dims, groups = weights.dims, layer.operation.get("group", 1)
    if label in CONVOLUTIONS:
        axis, rank, count = 1, len(dims), dims[0] if label == "Conv" else dims[1] * groups
    else:
        axis, rank = -1, max(1, scale.ndim, shift.ndim)
        count = dims[0 if layer.operation.get("transB") else 1]
    scale, shift = (_per_channel(part, axis, rank, count) for part in (scale, shift))
    if label == "ConvTranspose":
        factors = _by_group(scale, groups, dims)
    elif label == "Conv" or layer.operation.get("transB"):
        factors = scale.reshape(-1, *[1] * (len(dims) - 1))
    else:
        factors = scale
    bias = _bias(g, layer, count) * scale + shift
    return _rebuilt(g, layer, layer.inputs[0], weights, factors, bias, count)


def with_input_affine(g: Rewriter, layer: Node, x: str, scale: Array, shift: Array) -> str:
    """The layer on `x * scale + shift`. A shift must not reach the zeros of any padding."""
    weights, label = _weights(g, layer, scale), layer.operation.label
    dims, groups = weights.dims, layer.operation.get("group", 1)
    is_by_row = label == "Conv" or bool(layer.operation.get("transB"))  # Each output has a row.
    fits = not layer.operation.get("transA") and (takes_shift(layer) or not shift.any())
    g.require(fits, "the layer cannot take the shift")
    axis, rank = (1, len(dims)) if label in CONVOLUTIONS else (-1, max(1, scale.ndim, shift.ndim))
    depth, count = (dims[1] * groups, dims[0]) if is_by_row else (dims[0], dims[1] * groups)
    scale, shift = (_per_channel(part, axis, rank, depth) for part in (scale, shift))

    def spread(part: Array) -> Array:
        if is_by_row:
            return _by_group(part, groups, dims)
        return part.reshape(-1, *[1] * (len(dims) - 1))

    bias = _bias(g, layer, count)
    if shift.any():
        shifts, added = np.broadcast_to(spread(shift), dims), np.zeros(_bias_length(g, count))
        kept = 0 if is_by_row else 1
        summed = tuple(axis for axis in range(len(dims)) if axis != kept)
        for region, tile in tiles(weights, CHUNK_SIZE // 4):
            added[region[kept]] += (tile * shifts[region]).sum(summed)
        bias = bias + added * layer.operation.get("alpha", 1)
    return _rebuilt(g, layer, x, weights, spread(scale), bias, count)


def cancels(shift: Array, most: float = MOST_CANCELLED) -> bool:
    return bool((abs(shift) > most).any())


def _bias_length(g: Rewriter, count: int) -> int:
    g.require(count <= MOST_CHANNELS, "the layer has too many channels for a bias")
    return count


def takes_shift(layer: Node) -> bool:
    operation = layer.operation
    if operation.label != "Conv":
        return operation.label == "Gemm"
    return operation.get("auto_pad") in ("NOTSET", "VALID") and not any(ints(layer, "pads"))


def _weights(g: Rewriter, layer: Node, scale: Array) -> Tensor:
    graph, name = g.graph, layer.inputs[1]
    weights, groups = graph.constant(name), layer.operation.get("group", 1)
    if weights is None or weights.element not in FLOATS or not weights.element_count:
        raise NoMatchError("the weights are not constant")
    rank = len(weights.dims)
    if (rank < 3 if layer.operation.label in CONVOLUTIONS else rank != 2) or groups < 1:
        raise NoMatchError("the weights have an unusual shape")
    g.require(weights.dims[0] % groups == 0, "the groups do not fit the weights")
    is_shared = _has_other_readers(graph, name) or weights.payload in g.tags.tied
    if is_shared and weights.expected_length > HELD and (scale != 1).any():
        reason = "other nodes share the weights, which would be stored twice"
        raise NotExpressibleError(reason, Cause.FILE_SIZE)
    return weights


def _has_other_readers(graph: Editor, name: str) -> bool:
    """Whether a second node reads the constant, here or in any graph out to its own."""
    while graph.use_count(name) == 1:
        outer, owner = graph.outer, graph.owner
        if graph.defines(name) or outer is None or owner is None:
            return False
        if name in owner.inputs or sum(b.use_count(name) for b in outer.subgraphs(owner)) > 1:
            return True
        graph = outer
    return True


def _per_channel(array: Array, axis: int, rank: int, count: int) -> Array:
    """The array as a vector with one number for each channel, or one for all."""
    dims = (1,) * (rank - array.ndim) + array.shape
    if len(dims) != rank or array.size != dims[axis] or array.size not in (1, count):
        raise NoMatchError("the constant varies along another axis than the channels")
    return array.reshape(-1)


def _by_group(factors: Array, groups: int, dims: tuple[int, ...]) -> Array:
    """Shape factors by channel for weights whose second axis counts channels within a group."""
    groups = groups if factors.size > 1 else 1
    rows = factors.reshape(groups, -1)
    rows = rows if groups == 1 else rows.repeat(dims[0] // groups, 0)
    return rows.reshape(*rows.shape, *[1] * (len(dims) - 2))


def _bias(g: Rewriter, layer: Node, count: int) -> Array:
    if not input_at(layer, 2):
        return np.zeros(1)
    bias = values(g.graph, layer.inputs[2])
    if bias is None:
        g.match(lambda graph: graph.constant(layer.inputs[2]))
        raise NotExpressibleError("the bias is not constant")
    scaled_bias: Array = _per_channel(bias, -1, 2, count) * layer.operation.get("beta", 1)
    return scaled_bias


def _rebuilt(
    g: Rewriter, layer: Node, x: str, weights: Tensor, factors: Array, bias: Array, count: int
) -> str:
    label = layer.operation.label
    if label == "MatMul" and bias.any():
        raise NoMatchError("MatMul has no bias")
    new_bias = ""
    if bias.any() or input_at(layer, 2):
        rounded = checked(bias, weights.element)
        new_bias = g.like(np.broadcast_to(rounded, _bias_length(g, count)), x)
    name = layer.inputs[1] if (factors == 1).all() else g.tensor(scaled(weights, factors))
    return g.again(layer, x, name, new_bias, beta=1.0 if label == "Gemm" else None)
