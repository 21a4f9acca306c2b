"""Find the weights whose rounding would do far more harm than its size suggests."""

from functools import cached_property

import numpy as np

from ort_convert.graph.model import Node, Tensor
from ort_convert.passes.compressing.uses import MOVING, NORMS, Role, WeightUse
from ort_convert.passes.optimizing.matching import scalar
from ort_convert.passes.optimizing.weights import elements_of
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.jumps import jumping_values, upstream
from ort_convert.passes.rewriting.noise import REALS, Value, home, is_trained
from ort_convert.target.operators.traits import Trait, has

JUMPS = "the result reaches an operator that jumps, such as Floor, ArgMax or a comparison"
WAVES = ("Sin", "Cos", "Tan")
# What lies before these has no tiny results that count, and no large angles.
BOUNDING = (*NORMS, "InstanceNormalization", "Softmax", "Sigmoid", "Softplus", "Exp", "Tanh")
SUMS = ("ReduceMean", "ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "GlobalAveragePool")
LONG_SUM = 8  # A shorter sum, as of a real and an imaginary part, may be tiny by chance.
MOST_SEEN = 64
MOST_ZEROS = 0.75  # The share of a layer's weights that may be zero, if none is negative.


class Guards:
    def __init__(self, root: Editor) -> None:
        self._nodes = [(graph, node) for graph in root.walk() for node in graph.nodes()]
        self._before_jumps = upstream(jumping_values(root))

    def limit(self, uses: list[WeightUse]) -> tuple[str, str] | None:
        """The smallest type that the weight may take, or "" for its own, and the reason."""
        if any(use.role in (Role.EXACT, Role.SCALES) for use in uses):
            return "", "it is an output, or its reader may need it exact"
        results = {home(use.graph, name) for use in uses for name in use.node.outputs}
        is_layer = all(use.role not in (Role.OTHER, Role.TABLE) for use in uses)
        if results & self._before_steep:
            return "", "a logarithm, a root or a division magnifies its smallest results"
        if results & self._angles:
            return "", "it makes angles, whose error a sine does not scale down"
        if is_layer and _is_filterbank(uses[0].tensor):
            return "", "it is a filterbank, whose quiet bands would be lost"
        if not is_layer and any(map(_is_offset, uses)):
            return "", "it is an offset, which may be far larger than the signal"
        if results & self._before_jumps:
            is_smooth = is_trained(uses[0].tensor) and all(u.role is not Role.OTHER for u in uses)
            return "float16" if is_smooth else "", JUMPS
        return None

    @cached_property
    def _before_steep(self) -> set[Value]:
        return self._back_to_layers(
            [(graph, x) for graph, node in self._nodes for x in _steep_inputs(graph, node)]
        )

    @cached_property
    def _angles(self) -> set[Value]:
        waves = [(g, node.inputs[0]) for g, node in self._nodes if node.operation.label in WAVES]
        return self._back_to_layers([wave for wave in waves if not _is_ripple(*wave)])

    def _back_to_layers(self, values: list[Value]) -> set[Value]:
        """What these values are computed from, up to the results of the nearest trained layers."""
        ends, layers = set(), set()
        for graph, node in self._nodes if values else ():
            label, outputs = node.operation.label, {(graph, name) for name in node.outputs}
            if label in BOUNDING or (label in SUMS and _is_long_sum(graph, node)):
                ends |= outputs
            elif has(label, Trait.WEIGHS) and any(map(graph.constant, node.inputs[:2])):
                weights = filter(None, map(graph.constant, node.inputs[:2]))
                layers |= set() if any(map(_is_filterbank, weights)) else outputs
        found = upstream(values, ends | layers)
        read = [home(g, x) for g, n in self._nodes if (g, n.outputs[0]) in found for x in n.inputs]
        return found | layers.intersection([*read, *(home(*value) for value in values)])


def _is_offset(use: WeightUse) -> bool:
    """Whether the numbers are added to a signal of unknown size, such as an input."""
    graph, pending = use.graph, [(use.node, use.node.inputs[use.position])]
    for node, name in pending:
        label = node.operation.label
        if label in ("Add", "Sub", "Sum"):
            others = (x for x in node.inputs if x != name)
            if any(is_signal(graph, x) for x in others):
                return True
        elif (label == "Cast" or label in MOVING) and len(pending) < MOST_SEEN:
            pending += [(r, x) for x in node.outputs for r in graph.consumers(x)]
    return False


def is_signal(graph: Editor, name: str) -> bool:
    """Whether the value comes from a float input of the model, through no layer or norm."""
    pending = [home(graph, name)]
    for owner, x in pending:
        node = owner.producer(x)
        if node is None and not owner.constant(x) and owner.element(x) in REALS:
            return True
        label = node.operation.label if node else ""
        if (
            node
            and not (has(label, Trait.WEIGHS) or label in BOUNDING)
            and len(pending) < MOST_SEEN
        ):
            pending += [home(owner, n) for n in node.inputs if owner.element(n) in REALS]
    return False


def _steep_inputs(graph: Editor, node: Node) -> list[str]:
    """The inputs in which a small number has a large effect."""
    label, inputs = node.operation.label, list(node.inputs)
    if label == "Pow":
        return [] if scalar(graph, inputs[1]) in (1, 2, 3, 4) else inputs[:1]
    return {"Log": inputs, "Sqrt": inputs, "Reciprocal": inputs, "Div": inputs[1:]}.get(label, [])


def _is_long_sum(graph: Editor, node: Node) -> bool:
    """Open sizes count as long."""
    before, after = (
        np.prod([n if isinstance(n, int) else LONG_SUM for n in graph.shape(x) or ()], dtype=float)
        for x in (node.inputs[0], node.outputs[0])
    )
    return graph.shape(node.inputs[0]) is None or bool(before >= LONG_SUM * after)


def _is_ripple(graph: Editor, angle: str) -> bool:
    """Whether the sine is only added to its own argument, as in a vocoder's x + sin²(a x) / a."""
    product = graph.producer(angle, "Mul")
    readers = (reader for x in (product.inputs if product else ()) for reader in graph.consumers(x))
    return any(reader.operation.label == "Add" for reader in readers)


def _is_filterbank(weights: Tensor) -> bool:
    zeros = 0
    for part in elements_of(weights):
        if part.min() < 0:
            return False
        zeros += int((part == 0).sum())
    return zeros > MOST_ZEROS * weights.element_count
