"""Read a normalisation that an exporter has spelled out, starting from its mean of squares."""

from typing import NamedTuple

from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import (
    FLOATS,
    broadcasts_into,
    exponent,
    ints_given,
    line,
    other_input,
    scalar,
)
from ort_convert.passes.rewriting.editor import Editor

MEANS = ("ReduceMean", "GlobalAveragePool")


class Norm(NamedTuple):
    """`output = (x - mean) / sqrt(variance + epsilon) * gain + bias`. Absent parts are empty."""

    output: str
    x: str
    mean: str
    axes: list[int]  # The axes count from the end.
    epsilon: float
    gain: str
    bias: str


class Spread(NamedTuple):
    """`value` is `sqrt(variance + epsilon)`, or its reciprocal."""

    value: str
    is_inverse: bool
    epsilon: float


def spelled_norm(graph: Editor, mean_of_squares: Node) -> Norm | None:
    axes, squared = _axes(graph, mean_of_squares), _squared(graph, mean_of_squares.inputs[0])
    if not (axes and squared) or graph.element(squared) not in FLOATS:
        return None
    x, mean, variance = squared, "", mean_of_squares.outputs[0]
    centring, less = graph.producer(squared, "Sub"), graph.sole_consumer(variance, "Sub")
    if less and _is_mean(graph, _squared(graph, less.inputs[1]), x, axes):  # E[x²] - E[x]²
        mean, variance = _squared(graph, less.inputs[1]), less.outputs[0]
    elif centring and _is_mean(graph, centring.inputs[1], centring.inputs[0], axes):
        x, mean = centring.inputs
    spread = _spread(graph, variance)
    ending = spread and _ending(graph, x, mean, spread)
    if not (spread and ending):
        return None
    return Norm(ending[0], x, mean, axes, spread.epsilon, *ending[1:])


def _axes(graph: Editor, mean: Node) -> list[int] | None:
    """The axes that a mean spans and keeps, counted from the end."""
    rank = graph.rank(mean.inputs[0])
    if not rank:
        return None
    if mean.operation.label == "GlobalAveragePool":
        return list(range(2 - rank, 0))
    axes = ints_given(graph, mean, "axes", 1)
    if not axes or not mean.operation.get("keepdims") or not -rank <= min(axes) <= max(axes) < rank:
        return None
    return sorted({axis % rank - rank for axis in axes})


def _is_mean(graph: Editor, name: str, x: str, axes: list[int]) -> bool:
    mean = graph.producer(name, *MEANS)
    return mean is not None and mean.inputs[0] == x and _axes(graph, mean) == axes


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


def _ending(graph: Editor, x: str, mean: str, spread: Spread) -> tuple[str, str, str] | None:
    """The output, the gain and the bias. Keras scales x and its mean separately."""

    def is_deviation(name: str) -> bool:
        centring = graph.producer(name, "Sub")
        return bool(centring and list(centring.inputs) == [x, mean]) if mean else name == x

    if not spread.is_inverse:
        last = graph.sole_consumer(spread.value, "Div")
        return (last.outputs[0], "", "") if last and is_deviation(last.inputs[0]) else None
    scales = {spread.value: ""}
    if scaling := graph.sole_consumer(spread.value, "Mul"):
        scales[scaling.outputs[0]] = other_input(scaling, spread.value)
    for scale, gain in scales.items():
        for product in graph.consumers(scale):
            if product.operation.label != "Mul" or gain == spread.value:
                continue
            factor, result = other_input(product, scale), product.outputs[0]
            if is_deviation(factor):
                return result, gain, ""
            total = graph.sole_consumer(result, "Add") if factor == x else None
            bias = _bias(graph, other_input(total, result), mean, scale) if total else None
            if total and bias is not None:
                return total.outputs[0], gain, bias
    return None


def _bias(graph: Editor, name: str, mean: str, scale: str) -> str | None:
    """The bias in a value of the form `bias - mean * scale`: empty if it has none."""

    def negated(value: str) -> str:
        node = graph.producer(value, "Neg")
        return node.inputs[0] if node else ""

    def factor(value: str) -> str:
        node = graph.producer(value, "Mul")
        return other_input(node, scale) if node and scale in node.inputs else ""

    def is_offset(value: str) -> bool:
        return mean in (negated(factor(value)), factor(negated(value)))

    if is_offset(name):
        return ""
    if node := graph.producer(name, "Sub"):
        return node.inputs[0] if factor(node.inputs[1]) == mean else None
    if node := graph.producer(name, "Add"):
        return next((other_input(node, term) for term in node.inputs if is_offset(term)), None)
    return None
