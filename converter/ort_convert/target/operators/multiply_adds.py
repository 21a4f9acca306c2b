"""The multiply-adds of convolutions, matrix products, recurrent layers and attention."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import NamedTuple

from ort_convert.graph.model import Graph, Node
from ort_convert.graph.value_types import Shape, ValueType
from ort_convert.target.operators.labels import by_label
from ort_convert.target.operators.typed_node import TypedNode

MOST = 2**63 - 1  # The cap for one node, as hostile shapes give more digits than Python prints.


class MultiplyAdds(NamedTuple):
    by_node: dict[Node, int]
    is_exact: bool


class _Layer(TypedNode):
    is_exact = True

    def count(self, shape: Shape, start: int = 0, end: int | None = None) -> int:
        """Multiply a range of sizes. An open size counts as 1, and makes the count inexact."""
        sizes = (None,) if shape is None else shape[start:end]
        fixed = [size for size in sizes if isinstance(size, int) and size >= 0]
        self.is_exact &= len(fixed) == len(sizes)
        return prod(fixed)

    def number(self, attribute: str) -> int:
        value = self.get(attribute)
        return value if isinstance(value, int) and value >= 0 else 0


def _convolution(layer: _Layer, weight: int = 1) -> int:
    return layer.count(layer.result) * layer.count(layer.shape(weight), 1)


def _transposed_convolution(layer: _Layer) -> int:
    return layer.count(layer.shape(0)) * layer.count(layer.shape(1), 1)


def _product(layer: _Layer, second: int = 1) -> int:
    """The inner size is read from the second factor, a weight more often than the first."""
    other = layer.shape(second)
    if layer.number("transB") or layer.rank(second) == 1:
        inner = layer.count(other, -1)
    elif layer.number("transBatchB"):
        inner = layer.count(other, 0, 1)
    else:
        inner = layer.count(other, -2, -1)
    return layer.count(layer.result) * inner


def _packed_product(layer: _Layer) -> int:
    return layer.count(layer.shape(0), 0, -1) * layer.number("K") * layer.number("N")


def _recurrence(layer: _Layer) -> int:
    steps = layer.count(layer.shape(0), 0, 2)
    return steps * (layer.count(layer.shape(1)) + layer.count(layer.shape(2)))


def _projecting_attention(layer: _Layer, past: int) -> int:
    """Count the product with the weights, then queries by keys, then scores by values."""
    x, weights = layer.shape(0), layer.shape(1)
    tokens, keys = layer.count(x, 0, 2), layer.count(x, 1, 2)
    if layer.has(past):
        keys += layer.count(layer.shape(past), 3, 4)
    projected, values = layer.count(weights, 1), layer.count(layer.result, 2)
    return tokens * (layer.count(weights) + keys * ((projected - values) // 2 + values))


def _attention(layer: _Layer, past: int, has_heads_first: bool = False) -> int:
    """Each element of the queries, and of the result, meets every key."""
    if not layer.has(1):  # The keys are packed with the queries, and are as wide.
        keys, queries = layer.count(layer.shape(0), 1, 2), layer.count(layer.result)
    else:
        axis = 2 if layer.rank(1) == 4 and has_heads_first else 1
        keys, queries = layer.count(layer.shape(1), axis, axis + 1), layer.count(layer.shape(0))
    if layer.has(past):
        keys += layer.count(layer.shape(past), 2, 3)
    return keys * (queries + layer.count(layer.result))


RULES: dict[str, Callable[[_Layer], int]] = by_label(
    {
        "Conv ConvInteger DeformConv ms.FusedConv ms.NhwcConv ms.NhwcFusedConv": _convolution,
        "ms.nchwc.Conv": _convolution,
        "QLinearConv ms.QLinearConv": partial(_convolution, weight=3),
        "ConvTranspose ms.ConvTransposeWithDynamicPads": _transposed_convolution,
        "MatMul Gemm MatMulInteger ms.FusedMatMul ms.TransposeMatMul ms.FusedGemm": _product,
        "ms.MatMulInteger16 ms.MatMulIntegerToFloat ms.DynamicQuantizeMatMul": _product,
        "QLinearMatMul ms.QGemm": partial(_product, second=3),
        "ms.MatMulNBits ms.MatMulBnb4": _packed_product,
        "RNN GRU LSTM ms.DynamicQuantizeLSTM": _recurrence,
        "ms.Attention": partial(_projecting_attention, past=4),
        "ms.QAttention": partial(_projecting_attention, past=8),
        "Attention": partial(_attention, past=4, has_heads_first=True),
        "ms.MultiHeadAttention": partial(_attention, past=6, has_heads_first=True),
        "ms.GroupQueryAttention": partial(_attention, past=3),
    }
)


def count_work(graph: Graph, outer: Mapping[str, ValueType] | None = None) -> MultiplyAdds:
    """Count the work of a typed graph. Each subgraph counts once, however often it runs."""
    types = {**(outer or {}), **graph.types, **graph.inner_types}
    by_node, is_exact = {}, True
    for node in graph.nodes:
        if rule := RULES.get(node.operation.label):
            layer = _Layer.of(node.operation, node.inputs, types.get, outputs=node.outputs)
            by_node[node] = max(0, min(rule(layer), MOST))
            is_exact &= layer.is_exact
        for attribute in node.operation.subgraphs:
            inner = count_work(attribute.value, types).by_node
            by_node |= inner
            is_exact &= not inner
    return MultiplyAdds(by_node, is_exact)
