"""Recognise activations that exporters spell out, in whatever order of their operations."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.layers import MOST_CANCELLED
from ort_convert.passes.optimizing.matching import (
    FLOATS,
    Line,
    broadcasts_into,
    composed,
    exponent,
    input_at,
    is_close,
    is_in_group,
    line,
    other_input,
    scalar,
)
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.weights import checked
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause

MOST_STEPS = 6  # A pattern is followed through at most so many nodes.
TANH_GELU = (math.sqrt(2 / math.pi), math.sqrt(2 / math.pi) * 0.044715)
CLIPS = ("Relu", "Clip", "Min", "Max")


class Gating(NamedTuple):
    """`output = x * (gate * scale + shift)`, where the gate's input is a polynomial in x."""

    output: str
    x: str
    scale: float
    shift: float
    coefficients: list[float]


def _downstream(graph: Editor, name: str, only_scales: bool = False) -> Line:
    """Follow a value through single numbers. The result's `x` is where that ends."""
    found = Line(name, 1, 0)
    for _ in range(MOST_STEPS):
        node = graph.sole_consumer(found.x)
        step = line(graph, node)
        if not (node and step) or (only_scales and step.shift) or is_in_group(graph, node):
            break
        found = composed(found, step)._replace(x=node.outputs[0])
    return found


def _multiples(graph: Editor, name: str) -> Iterator[tuple[str, float]]:
    """The value itself, then each earlier value that it is a multiple of, with the factor."""
    factor = 1.0
    for _ in range(MOST_STEPS):
        yield name, factor
        step = line(graph, graph.producer(name))
        if step is None or step.shift:
            return
        name, factor = step.x, factor * step.scale


def _polynomial(graph: Editor, name: str, x: str, depth: int = MOST_STEPS) -> Array | None:
    if name == x:
        return np.array([0.0, 1.0])
    node = graph.producer(name, "Add", "Sub", "Mul", "Div", "Neg", "Pow")
    if node is None or not depth:
        return None
    label, step = node.operation.label, line(graph, node)
    from numpy.polynomial.polynomial import polyadd, polymul, polypow, polysub  # A slow import.

    first = _polynomial(graph, step.x if step else node.inputs[0], x, depth - 1)
    if first is None or len(first) > 4:
        return None
    if step:
        return np.asarray(polyadd(first * step.scale, [step.shift]))
    if label == "Pow":
        power = exponent(graph, node)
        return np.asarray(polypow(first, int(power))) if power in (2, 3) and power else None
    second = _polynomial(graph, input_at(node, 1), x, depth - 1)
    combine = {"Add": polyadd, "Sub": polysub, "Mul": polymul}.get(label)
    return np.asarray(combine(first, second)) if combine and second is not None else None


def _gating(graph: Editor, gate: Node, argument: str) -> Gating | None:
    if graph.element(argument) not in FLOATS:
        return None
    inner = _downstream(graph, gate.outputs[0])
    product = graph.sole_consumer(inner.x, "Mul")
    if product is None or product.operation.since_version < 7:
        return None
    outer = _downstream(graph, product.outputs[0], only_scales=True)
    for x, factor in _multiples(graph, other_input(product, inner.x)):
        if (found := _polynomial(graph, argument, x)) is not None:
            factor *= outer.scale
            return Gating(outer.x, x, inner.scale * factor, inner.shift * factor, found.tolist())
    return None


def _times(g: Rewriter, x: str, factor: float) -> str:
    return x if is_close(factor, 1) else g.Mul(x, g.checked_like(factor, x))


def _attribute(value: float) -> float:
    return float(checked(value, FLOAT))


@rule("Erf", stage=Stage.RECOGNIZE)
def fuse_gelu(g: Rewriter, node: Node) -> bool:
    """x * (1 + Erf(x / √2)) / 2  →  Gelu(x)."""
    match = g.match(lambda graph: _gelu(graph, node))
    if match is None:
        return False
    found, stretch, scale = match
    x = _times(g, found.x, stretch)
    y = g.either(lambda: g.Gelu(x), lambda: g.ms.Gelu(x))
    return g.commit({found.output: _times(g, y, 2 * scale / stretch)})


def _gelu(graph: Editor, erf: Node) -> tuple[Gating, float, float] | None:
    """The Gelu around this Erf, with the factors on its input and its output."""
    found = _gating(graph, erf, erf.inputs[0])
    if not found or len(found.coefficients) != 2 or found.coefficients[0]:
        return None
    # A rounded √2, as float16 has, stays as it is: it becomes a scale on either side.
    stretch = abs(found.coefficients[1]) * math.sqrt(2)
    scale = found.scale if found.coefficients[1] > 0 else -found.scale  # As in erfc(-x).
    return (found, stretch, scale) if is_close(scale, found.shift) and 0.5 < stretch < 2 else None


@rule("Tanh", stage=Stage.RECOGNIZE)
def fuse_tanh_gelu(g: Rewriter, node: Node) -> bool:
    """x * (1 + Tanh(√(2/π) * (x + 0.044715 * x³))) / 2  →  Gelu(x) in its tanh form."""
    found = g.match(lambda graph: _tanh_gelu(graph, node))
    if found is None:
        return False
    x = found.x
    if g.graph.rank(x):  # FastGelu refuses a scalar.
        y = g.either(lambda: g.Gelu(x, approximate="tanh"), lambda: g.ms.FastGelu(x))
    else:
        y = g.Gelu(x, approximate="tanh")
    return g.commit({found.output: _times(g, y, 2 * found.scale)})


def _tanh_gelu(graph: Editor, tanh: Node) -> Gating | None:
    found = _gating(graph, tanh, tanh.inputs[0])
    if not found or len(found.coefficients) != 4 or any(found.coefficients[::2]):
        return None
    wanted = zip((*found.coefficients[1::2], found.scale), (*TANH_GELU, found.shift), strict=True)
    return found if all(is_close(*pair) for pair in wanted) else None


@rule("Sigmoid", stage=Stage.RECOGNIZE, level=CPU, gpu=True)
def fuse_silu(g: Rewriter, node: Node) -> bool:
    """x * Sigmoid(a * x)  →  QuickGelu(x, alpha=a)."""
    found = g.match(lambda graph: _silu(graph, node))
    if found is None:
        return False
    y = g.ms.QuickGelu(found.x, alpha=_attribute(found.coefficients[1]))
    return g.commit({found.output: _times(g, y, found.scale)})


def _silu(graph: Editor, sigmoid: Node) -> Gating | None:
    found = _gating(graph, sigmoid, sigmoid.inputs[0])
    if not found or len(found.coefficients) != 2 or found.coefficients[0] or found.shift:
        return None
    return found


def bounds(graph: Editor, node: Node | None) -> tuple[str, float, float] | None:
    """The input of a node that clips, and its constant bounds."""
    if node is None or node.operation.label not in CLIPS:
        return None
    label, x = node.operation.label, node.inputs[0]
    low: float | None = 0 if label == "Relu" else -math.inf
    high: float | None = math.inf
    if label == "Clip":
        get = node.operation.get
        low = scalar(graph, node.inputs[1]) if input_at(node, 1) else get("min", low)
        high = scalar(graph, node.inputs[2]) if input_at(node, 2) else get("max", high)
    elif label != "Relu":
        if len(node.inputs) != 2:
            return None
        x, name = node.inputs[::-1] if graph.constant(x) else node.inputs
        bound = scalar(graph, name) if broadcasts_into(graph.shape(name), graph.shape(x)) else None
        low, high = (low, bound) if label == "Min" else (bound, high)
    if low is None or high is None or not low < high or graph.element(x) not in FLOATS:
        return None
    is_open = not (input_at(node, 1) and input_at(node, 2))
    if label == "Clip" and node.operation.since_version >= 11 and is_open:
        # An absent bound is the largest number of the kernel's type, which float16 leaves open.
        if graph.element(x) != FLOAT:
            return None
        largest = float(np.finfo(np.float32).max)
        low = low if input_at(node, 1) else max(low, -largest)
        high = high if input_at(node, 2) else min(high, largest)
    return x, low, high


@rule(*CLIPS, stage=Stage.SIMPLIFY, exact=True)
def merge_clips(g: Rewriter, node: Node) -> bool:
    """Clip(Clip(x))  →  Clip(x), and likewise for Relu, Min and Max, with constant bounds."""
    outer = bounds(g.graph, node)
    inner = outer and bounds(g.graph, g.graph.sole_producer(outer[0]))
    if not (outer and inner):
        return False
    (_, low, high), (x, inner_low, inner_high) = outer, inner
    low, high = max(low, inner_low), min(high, inner_high)
    if (low, high) == (0, math.inf):
        return g.replace(g.Relu(x))
    return low < high and g.replace(g.clip(x, low, high))


@rule("Clip", stage=Stage.RECOGNIZE)
def fuse_hard_sigmoid(g: Rewriter, node: Node) -> bool:
    """Clip(a * x + b, 0, c) / c  →  HardSigmoid(x).

    The Clip may also be the gate of hard-swish: `x * clip(x + 3, 0, 6) / 6`.
    """
    graph, found = g.graph, bounds(g.graph, node)
    if found is None or found[1] != 0 or not 2**-8 <= found[2] <= 2**8:
        return False
    argument, _, top = found

    def gate(x: str, scale: float, shift: float) -> str:
        is_far = abs(shift) > MOST_CANCELLED * top
        g.require(not is_far, "the rounding of the shift would move the ramp", Cause.ROUNDING)
        return g.HardSigmoid(x, alpha=_attribute(scale / top), beta=_attribute(shift / top))

    gating = _gating(graph, node, argument)
    if gating and len(gating.coefficients) == 2 and not gating.shift and argument != gating.x:
        shift, scale = gating.coefficients
        y = g.Mul(gating.x, gate(gating.x, scale, shift))
        return g.commit({gating.output: _times(g, y, gating.scale * top)})
    before = Line(argument, 1, 0)
    for _ in range(2):
        if step := line(graph, graph.sole_producer(before.x)):
            before = composed(step, before)
    after = _downstream(graph, node.outputs[0], only_scales=True)
    is_shorter = after.x != node.outputs[0] or top == 1
    if before.x == argument or not is_shorter:
        return False
    return g.commit({after.x: _times(g, gate(*before), after.scale * top)})


def hard_swish_of(graph: Editor, product: Node) -> str:
    """The x of `x * HardSigmoid(x)` with the constants of hard-swish, or ""."""
    for x, name in (product.inputs, product.inputs[::-1]):
        gate = graph.sole_producer(name, "HardSigmoid")
        if gate and gate.inputs[0] == x:
            alpha, beta = gate.operation.get("alpha"), gate.operation.get("beta")
            return x if is_close(alpha, 1 / 6) and is_close(beta, 0.5) else ""
    return ""


@rule("Add", stage=Stage.RECOGNIZE)
def fold_residual_into_gate(g: Rewriter, node: Node) -> bool:
    """x + x * gate  →  x * (gate + 1), for a Sigmoid or HardSigmoid that broadcasts."""
    for x, name in (node.inputs, node.inputs[::-1]):
        product = g.graph.sole_producer(name, "Mul")
        gate = other_input(product, x) if product and x in product.inputs else ""
        if g.graph.producer(gate, "Sigmoid", "HardSigmoid") and g.shape(gate) != g.shape(x):
            return g.replace(g.Mul(x, g.Add(gate, g.like(1, x))))
    return False


@rule("com.microsoft.FastGelu", "Gelu", stage=Stage.FUSE, level=CPU, gpu=True)
def fuse_bias_into_gelu(g: Rewriter, node: Node) -> bool:
    """Gelu(x + bias)  →  FastGelu(x, bias), for the tanh form of Gelu.

    The other form has BiasGelu, which is slower than the Add and the Gelu that it replaces.
    """
    graph = g.graph
    add = graph.sole_producer(node.inputs[0], "Add")
    if add is None or input_at(node, 1) or node.operation.get("approximate", "tanh") != "tanh":
        return False
    for x, bias in (add.inputs, add.inputs[::-1]):
        width = graph.size(x, -1)
        if isinstance(width, int) and width and graph.shape(bias) == (width,):
            return g.replace(g.ms.FastGelu(x, bias))
    return False
