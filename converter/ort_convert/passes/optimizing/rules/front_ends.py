"""Run the first layers of an audio model in parts: their results dwarf the signal."""

from math import prod

from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import input_at
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.windows import FUSED_CONV

PARTS, LEAST_CHANNELS, MOST_TAPS, MOST_STEPS = 4, 256, 32, 6
BY_CHANNEL = ("Add", "Gelu", "InstanceNormalization", "Mul", "Relu", "com.microsoft.Gelu")


@rule("Conv", stage=Stage.LAY_OUT, level=CPU)
def run_front_end_in_parts(g: Rewriter, node: Node) -> bool:
    """Conv(f(Conv(signal)))  →  a sum over four parts of the channels, if f keeps them apart."""
    graph, x, steps = g.graph, node.inputs[0], list[Node]()
    while len(steps) < MOST_STEPS and (step := graph.sole_producer(x, *BY_CHANNEL)):
        steps.insert(0, step)
        x = step.inputs[0]
    first = graph.sole_producer(x, "Conv")
    weights = first and graph.constant(first.inputs[1])
    if not (first and weights and graph.constant(node.inputs[1])) or len(weights.dims) != 3:
        return False
    channels, groups = weights.dims[0], {n.operation.get("group") for n in (first, node)}
    if channels < LEAST_CHANNELS or channels % PARTS or prod(weights.dims[1:]) > MOST_TAPS:
        return False
    for step in steps:
        dims = (channels,) if step.operation.label == "InstanceNormalization" else (channels, 1)
        if not all(graph.constant(x) and g.shape(x) == dims for x in step.inputs[1:]):
            return False
    if groups != {1} or graph.size(node.inputs[1], 1) != channels:
        return False
    sizes, parts = [channels // PARTS] * PARTS, [first.inputs[0]] * PARTS
    for step in (first, *steps):
        operands = [g.split(name, 0, sizes) for name in step.inputs[1:] if name]
        parts = [g.emit_like(step, *inputs)[0] for inputs in zip(parts, *operands, strict=True)]
    filters = g.split(node.inputs[1], 1, sizes)
    (y,) = g.emit_like(node, parts[0], filters[0], input_at(node, 2))
    for part, own in zip(parts[1:], filters[1:], strict=True):
        (y,) = g.emit_like(node, part, own, "", y, label=FUSED_CONV)
    return g.replace(y)
