"""Which values have last bits that no model can count on.

A sum of many products with arbitrary last bits is *noisy*: it depends on the order in which a
kernel adds. Everything else comes out the same on every CPU, however random its constants look,
so a model may compare it with a threshold that it meets exactly.
"""

from collections import deque
from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import DOUBLE, FLOAT, FLOAT16, INT8, UINT8
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.payloads import head_of
from ort_convert.graph.streams.tiles import tiles_of
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.target.operators.traits import DEQUANTIZE, Trait, has

Value = tuple[Editor, str]  # A name, with the graph that defines it.
REALS = (FLOAT, FLOAT16, DOUBLE)
SAMPLE = 1 << 14  # A tensor is judged by so many of its first bytes.
LEAST_DISTINCT = 8
LEAST_TERMS = 8
LONGEST_RAMP = 1024
ROUND_BITS = 9  # Numbers on a grid of so few bits add and multiply exactly.
MOST_JOINS = 16  # So many nested Concat and If nodes are looked through.
ROW_SUMS = ("ReduceMean", "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


def home(graph: Editor, name: str) -> Value:
    while graph.outer and not graph.defines(name):
        graph = graph.outer
    return graph, name


def branch_results(graph: Editor, node: Node, name: str) -> list[Value]:
    slot = list(node.outputs).index(name)
    return [home(branch, branch.graph.outputs[slot]) for branch in graph.subgraphs(node)]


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


class Descendants:
    """The values that stem from certain nodes. Each is looked up when it is first asked for."""

    def __init__(
        self,
        begins: Callable[[Editor, Node], bool],
        carried: Callable[[Editor, Node], Sequence[str]],
    ) -> None:
        """`carried` gives the inputs from which a node's outputs inherit."""
        self._begins, self._carried = begins, carried
        self._known: dict[Value, bool] = {}

    def __contains__(self, value: object) -> bool:
        assert isinstance(value, tuple)
        return self._search(home(*value), MOST_JOINS)

    def _search(self, start: Value, joins: int) -> bool:
        pending, seen = deque([start]), {start}
        while pending:
            value = graph, name = pending.popleft()
            node = graph.producer(name)
            if node is None or self._known.get(value) is False:
                continue
            if value in self._known or self._is_source(graph, node, name, joins):
                self._known[start] = self._known[value] = True
                return True
            for earlier in (home(graph, x) for x in self._carried(graph, node)):
                if earlier not in seen and graph.element(earlier[1]) in REALS:
                    seen.add(earlier)
                    pending.append(earlier)
        self._known |= dict.fromkeys(seen, False)
        return False

    def _is_source(self, graph: Editor, node: Node, name: str, joins: int) -> bool:
        if node.operation.label == "Concat":
            parts = [home(graph, x) for x in node.inputs]
        elif node.operation.label == "If":
            parts = branch_results(graph, node, name)
        else:
            return self._begins(graph, node)
        return joins > 0 and all(self._search(part, joins - 1) for part in parts)


def irregular_values(counts_shifts: bool = False) -> Descendants:
    """Values that a trained layer or table has filled with arbitrary last bits.

    An input that is only shifted by trained numbers may still be all zeros, so it counts as
    irregular only with `counts_shifts`.
    """

    def begins(graph: Editor, node: Node) -> bool:
        label = node.operation.label
        if has(label, Trait.WEIGHS):
            return _trained_weights(graph, node) is not None
        if label in DEQUANTIZE:
            source, scales = graph.producer(node.inputs[0]), graph.constant(node.inputs[1])
            is_fed = not source or source.inputs[0] in graph.graph.inputs
            return scales is not None and not is_round(scales) and not is_fed
        is_filling = label == "Gather" or (counts_shifts and label in ("Add", "Sub"))
        return is_filling and any(is_trained(graph.constant(name)) for name in node.inputs)

    def carried(_: Editor, node: Node) -> Sequence[str]:
        is_activation = has(node.operation.label, Trait.ELEMENTWISE)
        return _noise_inputs(node) or node.inputs[:is_activation]

    return Descendants(begins, carried)


def noisy_values(irregular: Descendants, spreads: bool = True) -> Descendants:
    """Long sums of irregular values, and if noise `spreads`, what is computed from those."""

    def begins(graph: Editor, node: Node) -> bool:
        label = node.operation.label
        if label in ROW_SUMS:
            length = graph.size(node.inputs[0], -1)
            is_sum = isinstance(length, int) and length >= LEAST_TERMS
            is_sum &= label != "ReduceMean" or graph.size(node.outputs[0], -1) == 1
            return is_sum and (graph, node.inputs[0]) in irregular
        is_layer = has(label, Trait.WEIGHS) and not node.operation.get("activation")
        weights = _trained_weights(graph, node) if is_layer else None
        return bool(weights and (graph, node.inputs[0]) in irregular and _sums_many(node, weights))

    def carried(graph: Editor, node: Node) -> Sequence[str]:
        if node.operation.label == "Mul" and not all(may_scale(graph, x) for x in node.inputs):
            return ()
        return _noise_inputs(node) if spreads else ()

    def may_scale(graph: Editor, name: str) -> bool:
        """A mask does not pass noise on, since it makes exact zeros."""
        tensor = graph.constant(name)
        return bool(_sample(tensor).all()) if tensor else (graph, name) in irregular

    return Descendants(begins, carried)


def _noise_inputs(node: Node) -> Sequence[str]:
    label = node.operation.label
    if not (has(label, Trait.SPREADS_NOISE) or has(label, Trait.WEIGHS)):
        return ()
    if node.operation.get("activation"):
        return ()
    return node.inputs[:1] if has(label, Trait.SMOOTH_IN_DATA) else node.inputs


def _trained_weights(graph: Editor, layer: Node) -> Tensor | None:
    source = graph.producer(layer.inputs[1], *DEQUANTIZE) if layer.inputs[1:] else None
    given = list(filter(None, map(graph.constant, source.inputs if source else layer.inputs[1:])))
    if given and given[0].element in (INT8, UINT8):  # The arbitrary bits are in the scales.
        return None if all(map(is_round, given)) else given[0]
    return given[0] if given and is_trained(given[0]) else None


def _sums_many(layer: Node, weights: Tensor) -> bool:
    """Whether no output merely picks a few inputs, as the matrices of a tree model do."""
    op_type, dims = layer.operation.op_type, weights.dims
    if op_type == "Einsum" or not dims:
        return False
    is_by_column = op_type.endswith(("MatMul", "Gemm", "ToFloat", "Attention"))
    if op_type == "ConvTranspose" or (is_by_column and not layer.operation.get("transB")):
        axis = len(dims) - 1 if is_by_column else 1
    else:
        axis = int(op_type.endswith(("GRU", "LSTM", "RNN")))
    dims = (prod(dims[:axis]), dims[axis], prod(dims[axis + 1 :]))
    terms = np.zeros(dims[1], np.int64)
    for region, tile in tiles_of(weights.payload, dtype_of(weights.element), dims):
        terms[region[1]] += np.count_nonzero(tile, (0, 2))
    return bool((terms >= LEAST_TERMS).all())
