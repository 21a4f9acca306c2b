"""Keep integer products from saturating on x86 without VNNI.

That CPU multiplies unsigned by signed bytes, and adds each two neighbouring products in 16 bits. So
two neighbouring weights must add up to 128 at most, or be unsigned, which is slower.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from ort_convert.graph.elements import INT8, INT32, UINT8
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.origins import Action, Origin, Step
from ort_convert.graph.streams.payloads import CHUNK_SIZE
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.matching import input_at
from ort_convert.passes.optimizing.quantized.quantization import MS, dequantized, described
from ort_convert.passes.optimizing.rule import Rewriter, Stage, rule
from ort_convert.passes.optimizing.weights import derived, tiles, with_other_sign
from ort_convert.target.operators.traits import DEQUANTIZE

# Per integer kernel: the positions of its weights, each with that of their zero point.
KERNELS = {
    "QLinearConv": {3: 5},
    "QLinearMatMul": {3: 5},
    "MatMulInteger": {1: 3},
    MS + "QLinearConv": {3: 5},
    MS + "QGemm": {3: 5},
    MS + "DynamicQuantizeMatMul": {1: 3},
    MS + "MatMulIntegerToFloat": {1: 5},
    MS + "QAttention": {1: 7},
    MS + "DynamicQuantizeLSTM": {1: 9, 2: 11},
}
LARGEST_PAIR = 128
LEAST_SPILLING = 1 << 15  # With fewer weights, copying inputs costs more than uint8 weights do.
MOST_SPILLED = 1 << 12  # At most so many weights move their excess to a copied input.
SPILL_SHARE = 8  # The weights may grow by one part in so many.
LANES = 4  # The fast kernels want a multiple of so many inputs.


class PairExcess(NamedTuple):
    """The amounts by which pairs of weights are too large. Each leaves the pair's second weight."""

    places: Array  # Each weight's index before, on and behind the axis that is summed.
    amounts: Array


def _summed_axis(node: Node, rank: int) -> int:
    is_by_row = node.operation.op_type.endswith("Conv") or node.operation.get("transB")
    return 1 if is_by_row else max(0, rank - 2)


def _around(dims: tuple[int, ...], axis: int) -> tuple[int, int, int]:
    return prod(dims[:axis]), dims[axis], prod(dims[axis + 1 :])


def _excesses(weights: Tensor, axis: int) -> Iterator[PairExcess]:
    """The excess in each part of the weights that has any. The axis must have an even size."""
    outer, depth, inner = _around(weights.dims, axis)
    pairs = weights._replace(dims=(outer * depth // 2, 2, inner))
    for (rows, _, _), tile in tiles(pairs, max(CHUNK_SIZE // 4, 2 * inner)):
        sums = tile[:, 0].astype(np.int16) + tile[:, 1]
        if max(sums.max(), -sums.min()) > LARGEST_PAIR:
            pair, behind = np.nonzero(abs(sums) > LARGEST_PAIR)
            before, at = np.divmod(2 * (pair + rows.start) + 1, depth)
            found = sums[pair, behind]
            amounts = found - LARGEST_PAIR * np.sign(found)
            yield PairExcess(np.stack([before, at, behind], 1), amounts)


def may_saturate(g: Rewriter, layer: Node, x: str, weights: str) -> bool:
    """Whether x86 could saturate the layer. x is bytes, or floats that the kernel makes uint8."""
    if not g.target.platform.may_saturate or g.element(x) == INT8 or g.element(weights) != INT8:
        return False
    if (g.shape(weights) or ())[:2] == (layer.operation.get("group", 0), 1):
        return False  # The depthwise kernels add in 32 bits.
    tensor = g.constant_of(weights)
    if tensor is None or not tensor.dims or not tensor.element_count:
        return tensor is None
    axis = _summed_axis(layer, len(tensor.dims))
    if tensor.dims[axis] % 2 == 0:
        key = ("saturates", tensor.payload, tensor.dims, axis)
        return g.cache.result(key, lambda: any(_excesses(tensor, axis)))
    # With an odd size, pairs straddle the positions of a filter.
    return any(2 * max(int(t.max()), -int(t.min())) > LARGEST_PAIR for _, t in tiles(tensor))


@rule(*KERNELS, stage=Stage.ADAPT, exact=True)
def keep_product_from_saturating(g: Rewriter, node: Node) -> bool:
    """An integer product that x86 could saturate  →  the same with a few inputs twice, or on uint8.

    Where few pairs of weights are too large, their excess goes to copies of those inputs, and the
    fast kernel stays. Otherwise the weights become unsigned.
    """
    if g.is_in_own_branch:  # The digits of an input have seven bits.
        return False
    inputs, positions = list(node.inputs), KERNELS[node.operation.label]
    if not any(may_saturate(g, node, inputs[0], inputs[at]) for at in positions):
        return False
    g.is_required = not (g.target.provider or g.target.build)  # No unnamed provider may object.
    if g.target.build or not _spill(g, node, inputs):
        for at, zero_at in positions.items():
            inputs += [""] * (zero_at + 1 - len(inputs))
            inputs[at], inputs[zero_at] = _unsigned(g, inputs[at]), _unsigned(g, inputs[zero_at])
    if len(node.outputs) == 1:
        return g.replace(g.again(node, *inputs))
    return g.replace(*g.emit_like(node, *inputs))


@rule("Conv", "MatMul", "Gemm", stage=Stage.RECOGNIZE, exact=True)
def make_saturating_weights_unsigned(g: Rewriter, node: Node) -> bool:
    """int8 weights of a QDQ group that x86 could saturate  →  uint8, at `standard` only.

    Accelerators take scales per channel only with signed weights, so such a group stays as it is,
    and gets no saved fusion.
    """
    graph = g.graph
    x = None if g.is_for_cpu else dequantized(graph, node.inputs[0])
    w = x and described(graph, graph.producer(node.inputs[1], *DEQUANTIZE))
    if not (x and w) or w.axis is not None or not graph.constant(w.value):
        return False
    if not may_saturate(g, node, x.value, w.value):
        return False
    scale = w.node.inputs[1]
    zero = g.constant(np.full(g.rank(scale) * (1,), w.zero + 128), UINT8)
    return g.commit({node.inputs[1]: g.again(w.node, _unsigned(g, w.value), scale, zero)})


def _unsigned(g: Rewriter, name: str) -> str:
    """Signed bytes as unsigned ones that are 128 more. An absent zero point is 0."""
    if not name:
        return g.constant(128, UINT8)
    if (tensor := g.constant_of(name)) is None:
        return g.cast(g.Add(g.cast(name, INT32), g.constant(128, INT32)), UINT8)
    return g.tensor(g.cache.derive(with_other_sign, tensor, UINT8))


def _spill(g: Rewriter, node: Node, inputs: list[str]) -> bool:
    """Change the inputs so that the excess weighs copies of a few values, if that pays."""
    get, x = node.operation.get, inputs[0]
    (at, zero_at), *others = KERNELS[node.operation.label].items()
    weights, zeros = g.constant_of(inputs[at]), g.constant_of(input_at(node, zero_at))
    is_plain = get("group", 1) == 1 and not (others or get("transA") or get("num_heads"))
    if not (is_plain and weights and g.graph.rank(x)) or weights.element_count < LEAST_SPILLING:
        return False
    if input_at(node, zero_at) and (not zeros or any(t.any() for _, t in tiles(zeros))):
        return False
    is_conv, axis = node.operation.op_type.endswith("Conv"), _summed_axis(node, len(weights.dims))
    if not (found := g.cache.derive(_spilled, weights, axis)):
        return False
    extended, copied = found
    inputs[at] = g.tensor(extended)
    channels = 1 if is_conv and not get("channels_last") else g.rank(x) - 1
    inputs[0] = g.Concat(x, g.Gather(x, g.ints(*copied), axis=channels), axis=channels)
    return True


def _spilled(weights: Tensor, axis: int) -> tuple[Tensor, list[int]] | None:
    """The weights with their excess in new places at the end, and the inputs that those weigh."""
    dims = _, depth, inner = _around(weights.dims, axis)
    parts: list[PairExcess] = []
    for part in _excesses(weights, axis) if depth % 2 == 0 else ():
        parts.append(part)
        if sum(len(each.amounts) for each in parts) > MOST_SPILLED:
            return None
    if not parts:
        return None
    places, amounts = map(np.concatenate, zip(*parts, strict=True))
    copied, targets = sorted(set(places[:, 1].tolist())), places.copy()
    targets[:, 1] = depth + np.searchsorted(copied, places[:, 1])
    copied += copied[:1] * (-len(copied) % LANES)
    if SPILL_SHARE * len(copied) > depth or len(copied) * inner > 4 * CHUNK_SIZE:
        return None
    pairs = np.ravel_multi_index((targets // [1, 2, 1]).T, (dims[0], 2 * depth, inner))
    if abs(np.bincount(np.searchsorted(np.sort(pairs), pairs), amounts)).max() > LARGEST_PAIR:
        return None  # Two excesses meet in one new pair.
    places, amounts = np.concatenate([places, targets]), np.concatenate([-amounts, amounts])

    def produce() -> Iterator[Array]:
        for region, tile in tiles(weights._replace(dims=dims), max(CHUNK_SIZE, inner)):
            part = np.pad(tile, ((0, 0), (0, len(copied) * (region[1].stop == depth)), (0, 0)))
            within = places - [run.start for run in region]
            is_here = ((within >= 0) & (within < part.shape)).all(1)
            part[tuple(within[is_here].T)] += amounts[is_here].astype(np.int8)
            yield part

    grown = (*weights.dims[:axis], depth + len(copied), *weights.dims[axis + 1 :])
    back = Step(Action.SLICE, (grown[axis] * inner, 0, depth * inner))
    return derived(INT8, grown, [weights], produce, Origin(weights.payload, (back,), 1)), copied
