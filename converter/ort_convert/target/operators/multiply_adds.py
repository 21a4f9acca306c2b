"""The multiply-adds of convolutions, matrix products, recurrent layers and attention."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import NamedTuple

from ort_convert.graph.model import Graph, Node
from ort_convert.graph.value_types import ValueType, shape_of

MOST = 2**63 - 1  # Of one node. Hostile shapes multiply to more digits than Python prints.


class MultiplyAdds(NamedTuple):
    by_node: dict[Node, int]
    is_exact: bool


class _Layer:
    """The sizes around a node. One that is open counts as 1, and makes the count inexact."""

    def __init__(self, node: Node, types: Mapping[str, ValueType]) -> None:
        self.node = node
        self.types = types
        self.is_exact = True

    def input(self, slot: int) -> str:
        return self.node.inputs[slot] if slot < len(self.node.inputs) else ""

    def rank(self, name: str) -> int:
        return len(shape_of(self.types.get(name)) or ())

    def size(self, name: str, start: int = 0, end: int | None = None) -> int:
        """The product of a range of axes."""
        shape = shape_of(self.types.get(name))
        sizes = (None,) if shape is None else shape[start:end]
        fixed = [size for size in sizes if isinstance(size, int) and size >= 0]
        self.is_exact &= len(fixed) == len(sizes)
        return prod(fixed)

    def number(self, attribute: str, default: int = 0) -> int:
        value = self.node.operation.get(attribute)
        return value if isinstance(value, int) and value >= 0 else default

    @property
    def output(self) -> str:
        return self.node.outputs[0] if self.node.outputs else ""


def _convolution(layer: _Layer, weight: int = 1) -> int:
    return layer.size(layer.output) * layer.size(layer.input(weight), 1)


def _transposed_convolution(layer: _Layer) -> int:
    return layer.size(layer.input(0)) * layer.size(layer.input(1), 1)


def _product(layer: _Layer, second: int = 1) -> int:
    """The inner size is read from the second factor, a weight more often than the first."""
    other = layer.input(second)
    if layer.number("transB") or layer.rank(other) == 1:
        inner = layer.size(other, -1)
    elif layer.number("transBatchB"):
        inner = layer.size(other, 0, 1)
    else:
        inner = layer.size(other, -2, -1)
    return layer.size(layer.output) * inner


def _packed_product(layer: _Layer) -> int:
    return layer.size(layer.input(0), 0, -1) * layer.number("K") * layer.number("N")


def _recurrence(layer: _Layer) -> int:
    steps = layer.size(layer.input(0), 0, 2)
    return steps * (layer.size(layer.input(1)) + layer.size(layer.input(2)))


def _projecting_attention(layer: _Layer, past: int) -> int:
    """The product with the weights, then queries by keys, then scores by values."""
    x, weights = layer.input(0), layer.input(1)
    tokens, keys = layer.size(x, 0, 2), layer.size(x, 1, 2)
    if layer.input(past):
        keys += layer.size(layer.input(past), 3, 4)
    projected, values = layer.size(weights, 1), layer.size(layer.output, 2)
    return tokens * (layer.size(weights) + keys * ((projected - values) // 2 + values))


def _attention(layer: _Layer, past: int, has_heads_first: bool = False) -> int:
    """Each element of the queries, and of the result, meets every key."""
    query, key = layer.input(0), layer.input(1)
    if not key:  # Packed with the queries, and as wide.
        keys, queries = layer.size(query, 1, 2), layer.size(layer.output)
    else:
        axis = 2 if layer.rank(key) == 4 and has_heads_first else 1
        keys, queries = layer.size(key, axis, axis + 1), layer.size(query)
    if layer.input(past):
        keys += layer.size(layer.input(past), 2, 3)
    return keys * (queries + layer.size(layer.output))


def _each(rule: Callable[[_Layer], int], names: str) -> dict[str, Callable[[_Layer], int]]:
    return {name.replace("ms.", "com.microsoft."): rule for name in names.split()}


RULES = {
    **_each(_convolution, "Conv ConvInteger DeformConv ms.FusedConv ms.NhwcConv ms.NhwcFusedConv"),
    **_each(_convolution, "com.microsoft.nchwc.Conv"),
    **_each(partial(_convolution, weight=3), "QLinearConv ms.QLinearConv"),
    **_each(_transposed_convolution, "ConvTranspose ms.ConvTransposeWithDynamicPads"),
    **_each(_product, "MatMul Gemm MatMulInteger ms.FusedMatMul ms.TransposeMatMul ms.FusedGemm"),
    **_each(_product, "ms.MatMulInteger16 ms.MatMulIntegerToFloat ms.DynamicQuantizeMatMul"),
    **_each(partial(_product, second=3), "QLinearMatMul ms.QGemm"),
    **_each(_packed_product, "ms.MatMulNBits ms.MatMulBnb4"),
    **_each(_recurrence, "RNN GRU LSTM ms.DynamicQuantizeLSTM"),
    **_each(partial(_projecting_attention, past=4), "ms.Attention"),
    **_each(partial(_projecting_attention, past=8), "ms.QAttention"),
    **_each(partial(_attention, past=4, has_heads_first=True), "Attention"),
    **_each(partial(_attention, past=6, has_heads_first=True), "ms.MultiHeadAttention"),
    **_each(partial(_attention, past=3), "ms.GroupQueryAttention"),
}


def count_work(graph: Graph, outer: Mapping[str, ValueType] | None = None) -> MultiplyAdds:
    """For a typed graph. Each subgraph counts once, however often it runs."""
    types = {**(outer or {}), **graph.types, **graph.inner_types}
    by_node, is_exact = {}, True
    for node in graph.nodes:
        if rule := RULES.get(node.operation.label):
            layer = _Layer(node, types)
            by_node[node] = max(0, min(rule(layer), MOST))
            is_exact &= layer.is_exact
        for attribute in node.operation.subgraphs:
            inner = count_work(attribute.value, types).by_node
            by_node |= inner
            is_exact &= not inner
    return MultiplyAdds(by_node, is_exact)
