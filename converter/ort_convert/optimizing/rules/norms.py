"""Recognise normalisations that exporters spell out, and give them their neighbours."""

from typing import NamedTuple

import numpy as np

from ort_convert.graph.model import Node
from ort_convert.optimizing.matching import (
    AFFINE,
    FLOATS,
    MOST_VALUES,
    affine,
    broadcasts_into,
    fixed,
    input_at,
    ints_given,
    line,
    other_input,
    same_shape,
    scalar,
    values,
)
from ort_convert.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.optimizing.rules.activations import exponent
from ort_convert.optimizing.weights import checked
from ort_convert.rewriting.editor import Editor
from ort_convert.rewriting.emitter import NotExpressibleError

MEANS = ("ReduceMean", "GlobalAveragePool")
RMS_NORMS = ("SimplifiedLayerNormalization", "RMSNormalization")


class Spread(NamedTuple):
    """`value` is `sqrt(mean(d * d) + epsilon)`, or its reciprocal."""

    value: str
    is_inverse: bool
    epsilon: float


def _axes(graph: Editor, mean: Node) -> list[int] | None:
    """Those that a mean spans and keeps, counted from the end."""
    rank = graph.rank(mean.inputs[0])
    if mean.operation.label == "GlobalAveragePool":
        return list(range(2 - rank, 0)) if rank else None
    axes = ints_given(graph, mean, "axes", 1)
    if not axes or not mean.operation.get("keepdims") or (rank is None and max(axes) >= 0):
        return None
    return sorted({axis if axis < 0 else axis - (rank or 0) for axis in axes})


def _squared(graph: Editor, name: str) -> str:
    node = graph.producer(name, "Pow", "Mul")
    if node is None:
        return ""
    is_pow = node.operation.label == "Pow"
    is_square = exponent(graph, node) == 2 if is_pow else node.inputs[0] == node.inputs[1]
    return node.inputs[0] if is_square else ""


def _spread(graph: Editor, variance: str) -> Spread | None:
    add = graph.sole_consumer(variance, "Add")
    step = line(graph, add)
    root = add and graph.sole_consumer(add.outputs[0], "Sqrt", "Pow")
    if not (root and step) or step.shift < 0:
        return None
    power = 0.5 if root.operation.label == "Sqrt" else exponent(graph, root)
    value = root.outputs[0]
    inverse = graph.sole_consumer(value, "Reciprocal", "Div")
    if power == 0.5 and inverse:
        one = inverse.inputs[0]
        is_one = scalar(graph, one) == 1 and broadcasts_into(graph.shape(one), graph.shape(value))
        if inverse.operation.label == "Reciprocal" or is_one:
            return Spread(inverse.outputs[0], True, step.shift)
    return Spread(value, power == -0.5, step.shift) if power in (0.5, -0.5) else None


def _normalized(g: Rewriter, x: str, axes: list[int], epsilon: float, is_centred: bool) -> str:
    shape = g.shape(x) or ()
    if axes != list(range(-len(axes), 0)) or len(axes) > len(shape):
        raise NotExpressibleError("no kernel spans these axes")
    sizes, channels = fixed(shape[axes[0] :]), shape[1] if len(shape) > 2 else None
    is_spatial = len(axes) == len(shape) - 2 and (len(axes) > 1 or sizes is None)
    if is_centred and is_spatial and isinstance(channels, int) and 0 < channels <= MOST_VALUES:
        ones, zeros = g.like(np.ones(channels), x), g.like(np.zeros(channels), x)
        return g.InstanceNormalization(x, ones, zeros, epsilon=epsilon)
    if sizes is None or not 1 < np.prod(sizes, dtype=float) <= MOST_VALUES:
        raise NotExpressibleError("the kernel needs a scale of known size")
    label = "LayerNormalization" if is_centred else RMS_NORMS[g.opset >= 23 and not g.is_for_cpu]
    return g.emit(label, [x, g.like(np.ones(sizes), x)], {"axis": axes[0], "epsilon": epsilon})[0]


@rule(*MEANS, stage=Stage.RECOGNIZE)
def fuse_norm(g: Rewriter, node: Node) -> bool:
    """From the mean of the squares: a layer, instance or RMS norm, still without its gain."""
    graph = g.graph
    axes, deviation = _axes(graph, node), _squared(graph, node.inputs[0])
    spread = _spread(graph, node.outputs[0]) if axes and deviation else None
    if not (axes and spread) or graph.element(deviation) not in FLOATS:
        return False
    centring = graph.producer(deviation, "Sub")
    mean = centring and graph.producer(centring.inputs[1], *MEANS)
    if mean and centring and mean.inputs[0] == centring.inputs[0] and _axes(graph, mean) == axes:
        x, centre = centring.inputs
    else:
        x, centre = deviation, ""
    last = graph.sole_consumer(spread.value, "Mul" if spread.is_inverse else "Div")
    if (
        last
        and (other_input(last, spread.value) if spread.is_inverse else last.inputs[0]) == deviation
    ):
        y = _normalized(g, x, axes, spread.epsilon, bool(centre))
        return g.commit({last.outputs[0]: y})
    if not (centre and spread.is_inverse):
        return False
    output, gain, bias = _keras_ending(graph, x, centre, spread.value)
    y = _normalized(g, x, axes, spread.epsilon, True)
    return g.commit({output: g.plus(g.Mul(y, gain) if gain else y, bias)})


def _keras_ending(graph: Editor, x: str, mean: str, inverse: str) -> tuple[str, str, str]:
    """The output, gain and bias of `x * s + (bias - mean * s)`, where s is `inverse * gain`."""
    scaling = graph.sole_consumer(inverse, "Mul")
    gain, scale = (other_input(scaling, inverse), scaling.outputs[0]) if scaling else ("", inverse)
    readers = [node for node in graph.consumers(scale) if node.operation.label == "Mul"]
    products = {other_input(node, scale): node.outputs[0] for node in readers}
    shift = graph.sole_consumer(products.get(mean, ""), "Sub")
    total = shift and graph.sole_consumer(shift.outputs[0], "Add")
    if shift and total and shift.inputs[1] == products[mean]:
        is_whole = other_input(total, shift.outputs[0]) == products.get(x)
        if is_whole and all(graph.constant(name) for name in (gain, shift.inputs[0]) if name):
            return total.outputs[0], gain, shift.inputs[0]
    raise NotExpressibleError("it is no normalisation")


@rule(*AFFINE, stage=Stage.RECOGNIZE)
def fold_affine_into_norm(g: Rewriter, node: Node) -> bool:
    graph, step = g.graph, affine(g.graph, node)
    labels = ("LayerNormalization", "InstanceNormalization", *RMS_NORMS)
    norm = step and graph.sole_producer(step.x, *labels)
    if not (step and norm) or norm.outputs[0] != step.x:
        return False
    x, label = norm.inputs[0], norm.operation.label
    gain = values(graph, norm.inputs[1])
    bias = values(graph, norm.inputs[2]) if input_at(norm, 2) else np.zeros(())
    if gain is None or bias is None or (label in RMS_NORMS and step.shift.any()):
        return False
    if label == "InstanceNormalization":
        dims = (gain.size, *[1] * (g.rank(x) - 2))
    else:
        dims = gain.shape
        if (g.shape(x) or ())[norm.operation.get("axis") :] != dims:
            return False
    padded = (1,) * (g.rank(x) - len(dims)) + dims
    if not all(broadcasts_into(part.shape, padded) for part in (step.scale, step.shift)):
        return False
    if bias.shape not in ((), gain.shape) or g.element(norm.inputs[1]) != g.element(x):
        return False
    shifted = np.broadcast_to(bias, gain.shape).reshape(padded) * step.scale + step.shift
    new_gain, new_bias = (
        g.like(checked(part.reshape(gain.shape), g.element(x)), x)
        for part in (gain.reshape(padded) * step.scale, shifted)
    )
    has_bias = input_at(norm, 2) or step.shift.any()
    return g.replace(g.again(norm, x, new_gain, new_bias if has_bias else ""))


@rule("LayerNormalization", "SimplifiedLayerNormalization", stage=Stage.FUSE, level=CPU)
def fuse_skip_into_norm(g: Rewriter, node: Node) -> bool:
    """The residual Add before a norm, and the bias of the product before that."""
    graph, (total, *parameters) = g.graph, node.inputs
    add, width = graph.producer(total, "Add"), graph.size(total, -1)
    if add is None or g.rank(total) != 3 or node.operation.get("axis") not in (-1, 2):
        return False
    if any(map(graph.use_count, node.outputs[1:])) or graph.use_count(total) > 1:
        return False
    if not isinstance(width, int) or any(n and graph.shape(n) != (width,) for n in parameters):
        return False
    x, skip = add.inputs
    if not same_shape(graph, x, skip):
        return False
    bias = ""
    for first, second in (add.inputs, add.inputs[::-1]):
        inner = graph.sole_producer(first, "Add")
        for product, addend in (inner.inputs, inner.inputs[::-1]) if inner else ():
            if graph.shape(addend) == (width,) and same_shape(graph, product, second):
                x, skip, bias = product, second, addend
    if node.operation.label == "LayerNormalization":
        label, parameters = "SkipLayerNormalization", [parameters[0], input_at(node, 2)]
    else:
        label = "SkipSimplifiedLayerNormalization"
    attributes = {"epsilon": node.operation.get("epsilon")}
    return g.replace(*g.emit(f"com.microsoft.{label}", [x, skip, *parameters, bias], attributes))
