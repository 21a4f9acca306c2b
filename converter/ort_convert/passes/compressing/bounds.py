"""Find the inputs of products that may be rounded to bytes.

Rounding gives each row one step, so a single huge channel takes the precision of all the others.
A norm rules that out, and so does one more layer behind it whose outputs are of like size.
"""

from functools import cache

import numpy as np

from ort_convert.graph.model import Node, Tensor
from ort_convert.passes.compressing.uses import MOVING, NORMS, PRODUCTS
from ort_convert.passes.optimizing.matching import values
from ort_convert.passes.optimizing.weights import tiles
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.emitter import OWN_BRANCH
from ort_convert.passes.rewriting.noise import home
from ort_convert.target.operators.labels import labels_in

MOST_SPREAD = 24  # A channel's size, over the median channel's.
MOST_STEPS = 24
# These keep the sizes of the channels of their first input.
KEEPING = labels_in(
    "Cast Elu Erf Gelu HardSwish LeakyRelu Neg ReduceMean Relu Sigmoid Tanh ms.BiasGelu "
    "ms.FastGelu ms.Gelu ms.QuickGelu"
)
GATES = ("Sigmoid", "HardSigmoid", "Tanh")
ATTENTIONS = labels_in("Attention ms.GroupQueryAttention ms.MultiHeadAttention")


class BoundedValues:
    def __init__(self) -> None:
        self._is_bounded = cache(self._search)

    def has(self, graph: Editor, name: str) -> bool:
        return self._is_bounded(*home(graph, name), 1, MOST_STEPS)

    def _search(self, graph: Editor, name: str, layers: int, steps: int) -> bool:
        if graph.constant(name):
            return _is_even(graph, name)
        node = graph.producer(name)
        if node is None or not steps:
            return False
        label = node.operation.label
        if label == "If" and (whole := graph.subgraphs(node)[-1]).graph.name == OWN_BRANCH:
            result = whole.graph.outputs[node.outputs.index(name)]
            return self._is_bounded(whole, result, layers, steps)
        if label == "Scan" and (body := graph.subgraphs(node)[0]).graph.name == OWN_BRANCH:
            return self._is_bounded(body, body.graph.outputs[0], layers, steps)
        if label in NORMS:
            gains = (x for x in node.inputs[1:] if graph.rank(x) == 1)
            return name == node.outputs[0] and all(_is_even(graph, x) for x in gains)
        if label in PRODUCTS and (weights := graph.constant(node.inputs[1])):
            if not (layers and _has_even_outputs(weights, bool(node.operation.get("transB")))):
                return False
            layers -= 1
        carried = _carried(graph, node)
        return bool(carried) and all(
            self._is_bounded(*home(graph, x), layers, steps - 1) for x in carried if x
        )


def _carried(graph: Editor, node: Node) -> list[str]:
    """The inputs whose sizes decide those of the result. None, if anything else does."""
    label, inputs = node.operation.label, list(node.inputs)
    if label in PRODUCTS and graph.constant(inputs[1]):
        return [inputs[0], *inputs[2:]]
    if label in PRODUCTS:  # Attention takes means of its values.
        weights = graph.producer(inputs[0], "Softmax", "Where")
        return inputs[1:] if weights else []
    if label in ATTENTIONS:
        return inputs[2:3]
    if label == "Mul" and not any(graph.constant(x) or graph.producer(x, *GATES) for x in inputs):
        return []  # The gated layer of a decoder is where its largest outliers arise.
    if label in ("Add", "Sub", "Mul", "Concat", "Where"):
        return inputs[label == "Where" :]
    return inputs[:1] if label in MOVING or label in KEEPING else []


def _is_even(graph: Editor, name: str) -> bool:
    """Whether a gain or a bias has no channel that is huge beside the others, and beside 1."""
    found = values(graph, name)
    if found is None or found.size <= 1:
        return found is not None
    return bool(abs(found).max() <= MOST_SPREAD * max(float(np.median(abs(found))), 0.5))


def _has_even_outputs(weights: Tensor, is_by_row: bool) -> bool:
    if len(weights.dims) != 2 or not weights.element_count:
        return False
    largest = np.zeros(weights.dims[not is_by_row])
    for region, tile in tiles(weights):
        outputs = region[not is_by_row]
        largest[outputs] = np.maximum(largest[outputs], abs(tile).max(int(is_by_row)))
    return bool(largest.max() <= MOST_SPREAD * np.median(largest))
