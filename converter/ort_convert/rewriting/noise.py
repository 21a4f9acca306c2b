"""Which values carry rounding noise already, so that no model can count on their last bits.

Trained weights bring that noise: a sum of them depends on the order in which a kernel adds.
A mask, a count or a pixel is exact, and so is what round numbers make of it.
"""

import numpy as np
from numpy.typing import NDArray

from ort_convert.graph.elements import DOUBLE, FLOAT, FLOAT16, INT8, UINT8
from ort_convert.graph.model import Node, Tensor
from ort_convert.onnx_format.dtypes import dtype_of
from ort_convert.operators.traits import Trait, has
from ort_convert.rewriting.editor import Editor
from ort_convert.streams.payloads import head_of

Value = tuple[Editor, str]  # A name, with the graph that defines it.
REALS = (FLOAT, FLOAT16, DOUBLE)
SAMPLE = 1 << 14  # Bytes.
LEAST_DISTINCT = 8
LONGEST_RAMP = 1024
ROUND_BITS = 9  # Numbers on a grid of so few bits add and multiply exactly.


def home(graph: Editor, name: str) -> Value:
    while graph.outer and not graph.defines(name):
        graph = graph.outer
    return graph, name


def is_round(tensor: Tensor) -> bool:
    sizes = _sample(tensor)
    with np.errstate(all="ignore"):
        steps = np.ldexp(sizes, ROUND_BITS - np.frexp(sizes.max(initial=0))[1])
    return bool((steps == np.rint(steps)).all())


def is_trained(tensor: Tensor | None) -> bool:
    """Whether the numbers look random: they are many, in no order, and no multiples of one step."""
    if tensor is None or tensor.element not in REALS or tensor.element_count < LEAST_DISTINCT:
        return False
    sizes = _sample(tensor)
    ordered, slopes = np.sort(sizes), np.diff(sizes)
    distinct = ordered[np.diff(ordered, prepend=-1) > 0]  # np.unique takes long to import.
    if len(distinct) < LEAST_DISTINCT or (slopes >= 0).all() or (slopes <= 0).all():
        return False
    steps = (distinct - distinct[0]) / np.diff(distinct).min()
    is_ramp = steps[-1] <= LONGEST_RAMP and (abs(steps - np.rint(steps)) < 0.1).all()
    return not (is_ramp or (distinct == np.rint(distinct)).all())


def _sample(tensor: Tensor) -> NDArray[np.float64]:
    if tensor.element not in REALS:
        return np.zeros(0)
    with np.errstate(all="ignore"):
        sizes = np.abs(np.frombuffer(head_of(tensor.payload, SAMPLE), dtype_of(tensor.element)))
        return np.asarray(sizes[np.isfinite(sizes)], np.float64)


def noisy_values(root: Editor) -> set[Value]:
    noisy: set[Value] = set()
    _spread(root, noisy)
    return noisy


def layer_results(root: Editor) -> set[Value]:
    """Only where the noise arises: the outputs of layers with trained weights."""
    return {
        (graph, node.outputs[0])
        for graph in root.walk()
        for node in graph.nodes()
        if has(node.operation.label, Trait.WEIGHS) and _has_trained_weights(graph, node)
    }


def _spread(graph: Editor, noisy: set[Value]) -> None:
    for node in graph.nodes():
        label, branches = node.operation.label, graph.subgraphs(node)
        for inner in branches:
            _spread(inner, noisy)
        if label == "If":
            for name, *results in zip(
                node.outputs, *(b.graph.outputs for b in branches), strict=True
            ):
                if noisy.issuperset(map(home, branches, results)):
                    noisy.add((graph, name))
        elif _is_noisy(graph, node, noisy):
            noisy.update((graph, name) for name in node.outputs)


def _is_noisy(graph: Editor, node: Node, noisy: set[Value]) -> bool:
    label = node.operation.label
    if label == "Concat":
        return all(home(graph, name) in noisy for name in node.inputs)
    if label.endswith("DequantizeLinear"):
        return _are_trained_bytes(graph, node)
    is_activated = bool(node.operation.get("activation"))
    if is_activated or not (has(label, Trait.SPREADS_NOISE) or has(label, Trait.WEIGHS)):
        return False
    data = node.inputs[:1] if has(label, Trait.SMOOTH_IN_DATA) else node.inputs
    return any(home(graph, name) in noisy and graph.element(name) in REALS for name in data) or (
        _has_trained_weights(graph, node)
        if has(label, Trait.WEIGHS)
        else any(is_trained(graph.constant(name)) for name in data)
    )


def _has_trained_weights(graph: Editor, layer: Node) -> bool:
    constants = list(filter(None, map(graph.constant, layer.inputs)))
    if any(tensor.element in (INT8, UINT8) for tensor in constants):
        return not all(map(is_round, constants))  # The noise is in the scales.
    return any(map(is_trained, constants))


def _are_trained_bytes(graph: Editor, dequantize: Node) -> bool:
    weights, scales = map(graph.constant, dequantize.inputs[:2])
    if weights is None or scales is None:
        return False
    return weights.element_count >= LEAST_DISTINCT and not is_round(scales)
