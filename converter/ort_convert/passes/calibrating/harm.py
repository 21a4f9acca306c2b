"""Measure what the outputs lose when one value or one weight alone is rounded."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Graph, Model, Node, Operation, Tensor
from ort_convert.graph.streams.tiles import Array
from ort_convert.graph.value_types import TensorType
from ort_convert.graph.walk import renamed
from ort_convert.passes.optimizing.weights import array_of
from ort_convert.running.accuracy import Accuracy
from ort_convert.running.inner_values import InnerValues
from ort_convert.running.measures import KEEPING_VALUES
from ort_convert.running.session import Values

NOISE, NOISY = "ort_convert/noise/", "ort_convert/noisy/"
DECIDING = {"ArgMax", "ArgMin", "Softmax", "LogSoftmax", "TopK"}
MOST_HARM = 10.0  # A squared relative error. It stands in for a result that is not finite.


class Probe:
    """The float model, with an input that adds noise to each value, and one for each weight."""

    def __init__(
        self,
        model: InnerValues,
        outputs: Sequence[str],
        values: Sequence[str],
        weights: Mapping[str, Tensor],
        samples: Sequence[Values],
    ) -> None:
        scores = list(dict.fromkeys(map(partial(_scores_behind, model.graph), outputs)))
        self._model = model.with_graph(_with_inlets(model.model, scores, values, weights))
        self._quiet: Values = {NOISE + name: np.zeros((), np.float32) for name in values}
        self._quiet |= {name: array_of(tensor) for name, tensor in weights.items()}
        self._samples = samples
        self._expected = [self._model.run(feeds | self._quiet, ()) for feeds in samples]

    def of_noise(self, name: str, noises: Iterator[Array]) -> float:
        return self._harm({NOISE + name: noise} for noise in noises)

    def of_weights(self, weights: Values) -> float:
        return self._harm(weights for _ in self._samples)

    def _harm(self, changes: Iterator[Values]) -> float:
        accuracy = Accuracy(self._model.graph)
        for feeds, expected, change in zip(self._samples, self._expected, changes, strict=True):
            accuracy.add("", expected, self._model.run(feeds | self._quiet | change, ()))
        return min(accuracy.error**2, MOST_HARM)


def _scores_behind(graph: Graph, output: str) -> str:
    """A label or a saturated probability hides small errors, so its scores are measured."""
    producers = {name: node for node in graph.nodes for name in node.outputs}
    name = scores = output
    while (node := producers.get(name)) and node.operation.label in DECIDING | KEEPING_VALUES:
        name = node.inputs[0]
        scores = name if node.operation.label in DECIDING else scores
    return scores


def _with_inlets(
    model: Model, outputs: list[str], values: Sequence[str], weights: Mapping[str, Tensor]
) -> Graph:
    noisy, source = {name: NOISY + name for name in values}, model.graph
    graph = renamed(source, lambda name: noisy.get(name, name))
    for node, original in zip(graph.nodes, source.nodes, strict=True):
        node.outputs = original.outputs
    graph.nodes += [Node(Operation("Add"), [x, NOISE + x], [noisy[x]]) for x in values]
    inlets = [*(NOISE + name for name in values), *weights]
    graph.inputs = [*source.inputs, *inlets]
    graph.outputs = [noisy.get(name, name) for name in outputs]
    graph.initializers = [tensor for tensor in graph.initializers if tensor.name not in weights]
    graph.types |= source.types | {NOISE + name: TensorType(FLOAT, None) for name in values}
    graph.types |= {name: tensor.type for name, tensor in weights.items()}
    return graph
