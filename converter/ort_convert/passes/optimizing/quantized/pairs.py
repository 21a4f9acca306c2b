"""Tidy QuantizeLinear and DequantizeLinear nodes, so that more operators lie in a whole group."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from ort_convert.graph.elements import FLOAT, INT8, UINT8
from ort_convert.graph.model import Node
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.matching import input_at, ints, line, scalar, to_first, to_last
from ort_convert.passes.optimizing.quantized.quantization import (
    BYTES,
    SCALE_RANGE,
    Quantized,
    dequantized,
    described,
    parameters,
    quantized,
)
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.rules.activations import CLIPS, bounds
from ort_convert.passes.optimizing.weights import HELD, derived, tiles
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause
from ort_convert.target.operators.traits import DEQUANTIZE, QUANTIZE, Trait, has, labels_with

REORDERS = labels_with(Trait.REORDERS)
MOVES = labels_with(Trait.REORDERS | Trait.SELECTS | Trait.REPEATS)
COARSEST = 1.5  # A skipped pair's scale may be so many times that of the next.
MOST_FOLLOWED = 16


@rule(*QUANTIZE, stage=Stage.SIMPLIFY, exact=True)
def quantize_weights(g: Rewriter, node: Node) -> bool:
    """Q(float weights)  →  8-bit weights.

    Training with fake quantisation leaves float weights before a QuantizeLinear.
    """
    graph, weights = g.graph, g.graph.constant(node.inputs[0])
    found = weights and described(graph, node)
    if not (weights and found) or found.element not in BYTES:
        return False
    if graph.use_count(node.inputs[0]) > 1 and weights.expected_length > HELD:
        return False
    if not all(np.isfinite(tile).all() for _, tile in tiles(weights)):
        return False
    layout = [-1 if axis == found.axis else 1 for axis in range(len(weights.dims))]
    scales, zeros = (
        np.broadcast_to(part.reshape(layout), weights.dims) for part in (found.scales, found.zeros)
    )

    def steps() -> Iterator[Array]:
        for at, tile in tiles(weights):
            yield np.clip(np.rint(tile / scales[at]) + zeros[at], *found.limits)

    return g.replace(g.tensor(derived(found.element, weights.dims, [weights], steps)))


@rule(*QUANTIZE, stage=Stage.SIMPLIFY, exact=True)
def merge_quantization_pairs(g: Rewriter, node: Node) -> bool:
    """Q(DQ(x))  →  x, where both have the same scale and zero point."""
    graph = g.graph
    before = described(graph, graph.producer(node.inputs[0], *DEQUANTIZE))
    after = before and described(graph, node)
    return bool(before and after and returns_same(before, after) and g.replace(before.value))


def returns_same(before: Quantized, after: Quantized) -> bool:
    if (before.element, before.axis) != (after.element, after.axis):
        return False
    low, high = before.limits
    drift = abs(before.scales.astype(np.float64) / after.scales - 1) * (high - low)
    return bool((before.zeros == after.zeros).all() and (drift < 0.25).all())


@rule(*QUANTIZE, stage=Stage.RECOGNIZE, exact=True)
def fold_clip_into_range(g: Rewriter, node: Node) -> bool:
    """Q(Clip(x))  →  Q(x), where Q saturates at the bounds anyway; likewise for Relu.

    At `cpu`, bounds within its range clip the integers instead.
    """
    graph, found = g.graph, described(g.graph, node)
    clip = graph.sole_producer(node.inputs[0])
    clipped = bounds(graph, clip)
    if not (found and clipped) or found.axis is not None:
        return False
    x, *real = clipped
    low, high = (int(found.steps(bound)) for bound in real)
    y = g.again(node, x, *node.inputs[1:])
    if (low, high) == found.limits:
        return g.replace(y)
    source = graph.producer(x)
    if not (source and g.is_for_cpu and g.opset >= 12):
        return False
    follows_group = source.operation.label in DEQUANTIZE or dequantized(graph, input_at(source, 0))
    return bool(follows_group) and g.replace(g.clip(y, low, high))


@rule(*QUANTIZE, stage=Stage.RECOGNIZE, level=CPU, exact=True)
def skip_wider_quantization(g: Rewriter, node: Node) -> bool:
    """Q(DQ(Q(x)))  →  the last Q(x), where that moves the result by one step at most.

    The earlier pair must clip no more than the last Q, and round by less than its step.
    """
    graph, last = g.graph, quantized(g.graph, node.inputs[0])
    middle = last and dequantized(graph, node.inputs[0])
    first = middle and described(graph, graph.sole_producer(middle.value, *QUANTIZE))
    if not (last and middle and first) or first.element != last.element:
        return False
    if not returns_same(middle, first) or first.scale > COARSEST * last.scale:
        return False
    ends = (np.array(first.limits) - first.zero) * first.scale
    if tuple(last.steps(ends)) != last.limits:
        return False
    is_alone = not _is_chained(graph, first, last)
    g.require(is_alone, "along a chain of pairs the steps would add up", Cause.ROUNDING)
    return g.replace(g.again(node, first.node.inputs[0], *node.inputs[1:]))


def _is_chained(graph: Editor, first: Quantized, last: Quantized) -> bool:
    """Whether a third pair lies before or behind these two, with no arithmetic between."""
    x, carriers = first.node.inputs[0], (*MOVES, *CLIPS, "Concat", "Pad", "Identity")
    for _ in range(MOST_FOLLOWED):
        if node := graph.producer(x, *carriers):
            x = node.inputs[0]
    names = [last.value]
    for name in islice(names, MOST_FOLLOWED):
        for reader in graph.consumers(name):
            if reader.operation.label in QUANTIZE:
                return True
            names += reader.outputs if reader.operation.label in (*carriers, *DEQUANTIZE) else ()
    return graph.producer(x, *DEQUANTIZE, *carriers) is not None or len(names) > MOST_FOLLOWED


@rule(*QUANTIZE, stage=Stage.RECOGNIZE, exact=True)
def make_activations_unsigned(g: Rewriter, node: Node) -> bool:
    """DQ(Q(x)) in int8  →  DQ(Q(x)) in uint8, at `cpu` unless for ARM alone, and for NNAPI.

    x86 multiplies unsigned by signed bytes, ARM is as fast with either, and NNAPI takes only uint8.
    """
    graph, found = g.graph, described(g.graph, node)
    is_wanted = g.is_for_cpu and not g.target.platform.multiplies_signed_bytes
    is_wanted |= bool(g.target.provider and g.target.provider.needs_unsigned_activations)
    if not found or found.element != INT8 or not is_wanted:
        return False
    if found.axis is not None or graph.constant(node.inputs[0]):
        return False
    results: dict[str, str] = {}
    zero = g.constant(found.zero + 128, UINT8)
    pending = [(found.value, g.again(node, *node.inputs[:2], zero, output_dtype=None))]
    for signed, unsigned in pending:
        if graph.is_output(signed):
            return False
        for reader in graph.consumers(signed):
            if reader.inputs[0] != signed or signed in reader.inputs[1:] or len(reader.outputs) > 1:
                return False
            if reader.operation.label in (*REORDERS, "MaxPool"):
                pending.append((reader.outputs[0], g.again(reader, unsigned, *reader.inputs[1:])))
            elif back := dequantized(graph, reader.outputs[0]):
                zero = g.constant(back.zero + 128, UINT8)
                results[reader.outputs[0]] = g.again(reader, unsigned, reader.inputs[1], zero)
            else:
                return False
    return bool(results) and g.commit(results)


@rule("Mul", "Div", stage=Stage.QUANTIZE, level=CPU)
def fold_scale_into_dequantize(g: Rewriter, node: Node) -> bool:
    """DQ(x, scale) * s  →  DQ(x, scale * s), for one positive number s."""
    step = line(g.graph, node)
    found = step and dequantized(g.graph, step.x)
    if not (step and found) or not SCALE_RANGE[0] < found.scale * step.scale < SCALE_RANGE[1]:
        return False
    if g.graph.constant(found.value) and g.graph.use_count(step.x) > 1:
        return False
    dims = (1,) * g.rank(found.node.inputs[1])
    scale = g.constant(np.full(dims, found.scale * step.scale), FLOAT)
    return g.replace(g.again(found.node, found.value, scale, input_at(found.node, 2)))


@rule("Mul", "Div", stage=Stage.QUANTIZE, exact=True)
def quantize_constant_factor(g: Rewriter, node: Node) -> bool:
    """Q(DQ(x) * s)  →  Q(DQ(x) * DQ(s in 8 bits)), at `standard` only.

    The factor only changes the scale, so the new group rounds no value anew.
    The Mul cannot go, as it does at `cpu`: accelerators give each tensor a single scale.
    """
    graph = g.graph
    step = None if g.is_for_cpu else line(graph, node)
    x = step and dequantized(graph, step.x)
    y = x and quantized(graph, node.outputs[0])
    if not (step and x and y) or not SCALE_RANGE[0] < step.scale / 128 < SCALE_RANGE[1]:
        return False
    if not returns_same(x._replace(scales=x.scales.astype(np.float64) * step.scale), y):
        return False
    lowest = x.limits[0]
    code, zero = (g.constant(number, x.element) for number in (lowest + 128, lowest))
    factor = g.again(x.node, code, g.constant(step.scale / 128, FLOAT), zero)
    return g.replace(g.Mul(step.x, factor))


def moves_data(node: Node) -> bool:
    """Whether each output is one of the first input's values, so that it works on bytes too."""
    operation = node.operation
    if operation.label == "Resize":
        is_cropping = operation.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return operation.get("mode") == "nearest" and not is_cropping
    return operation.label == "Split" or len(node.outputs) == 1


@rule(*MOVES, stage=Stage.QUANTIZE, level=CPU, exact=True)
def move_integers(g: Rewriter, node: Node) -> bool:
    """Reshape(DQ(x))  →  DQ(Reshape(x)), and likewise for Gather, MaxPool, Slice and others.

    A QuantizeLinear that follows may then cancel the DequantizeLinear.
    """
    graph, label = g.graph, node.operation.label
    found = dequantized(graph, node.inputs[0])
    if not found or not moves_data(node) or node.inputs[0] in node.inputs[1:]:
        return False
    after = quantized(graph, node.outputs[0])
    if has(label, Trait.REPEATS) and not after:
        return False
    # A dilated window may hold only padding, and then gives the lowest number of its type.
    if max(ints(node, "dilations"), default=1) > 1:
        lowest = (found.limits[0] - found.zero) * found.scale
        if not after or after.steps(lowest) != after.limits[0]:
            return False
    if label == "MaxPool" and g.opset < 12:  # Only the runtime's own form takes bytes.
        rank = g.rank(found.value)
        last = g.Transpose(found.value, perm=to_last(rank))
        pooled = g.again(node, last, label="com.microsoft.NhwcMaxPool", storage_order=None)
        moved = [g.Transpose(pooled, perm=to_first(rank))]
    else:
        moved = g.emit_like(node, found.value, *node.inputs[1:])
    return g.replace(*(g.again(found.node, x, *found.node.inputs[1:]) for x in moved))


@rule("Pad", stage=Stage.QUANTIZE, level=CPU, exact=True)
def pad_integers(g: Rewriter, node: Node) -> bool:
    """Pad(DQ(x), 0)  →  DQ(Pad(x, the zero point))."""
    graph, filler = g.graph, input_at(node, 2)
    found = dequantized(graph, node.inputs[0])
    if not found or len(node.inputs) < 2 or (filler and scalar(graph, filler) != 0):
        return False
    padded = g.again(node, found.value, node.inputs[1], parameters(g, found)[1], *node.inputs[3:])
    return g.replace(g.again(found.node, padded, *found.node.inputs[1:]))


@rule(*QUANTIZE, stage=Stage.QUANTIZE, level=CPU, exact=True)
def quantize_before_moving(g: Rewriter, node: Node) -> bool:
    """Q(Reshape(x))  →  Reshape(Q(x)), and likewise for other nodes that only reorder."""
    graph = g.graph
    move = graph.sole_producer(node.inputs[0], *REORDERS)
    found = move and quantized(graph, node.inputs[0])
    if not (move and found):
        return False
    early = g.again(node, move.inputs[0], *parameters(g, found))
    return g.replace(g.again(move, early, *move.inputs[1:]))
