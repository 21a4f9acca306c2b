"""Read the scales and zero points of QuantizeLinear and DequantizeLinear nodes."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import FLOAT, INT8, INT16, INT32, UINT8, UINT16
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.matching import input_at
from ort_convert.passes.optimizing.rule import Rewriter
from ort_convert.passes.optimizing.weights import array_of
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.target.operators.traits import DEQUANTIZE, QUANTIZE

MS = "com.microsoft."
BYTES = (INT8, UINT8)
INTEGERS = (*BYTES, INT16, UINT16, INT32)
SCALE_RANGE = (2.0**-60, 2.0**60)  # Products of two scales stay normal numbers.


class Quantized(NamedTuple):
    """Integers that stand for `(value - zero) * scale`, with constant float32 scales."""

    node: Node
    value: str
    element: int
    scales: Array
    zeros: Array
    axis: int | None  # None where one scale serves the whole tensor.

    @property
    def scale(self) -> float:
        return float(self.scales.item())

    @property
    def zero(self) -> int:
        return int(self.zeros.item())

    @property
    def limits(self) -> tuple[int, int]:
        found = np.iinfo(dtype_of(self.element))
        return int(found.min), int(found.max)

    def steps(self, real: Array | float) -> Array:
        """Round real numbers as QuantizeLinear does, with a single scale."""
        rounded = np.rint(np.asarray(real, np.float32) / np.float32(self.scale)) + self.zero
        return np.asarray(np.clip(rounded, *self.limits))


def described(graph: Editor, node: Node | None) -> Quantized | None:
    if node is None or node.operation.get("block_size") or node.operation.get("precision"):
        return None
    is_quantize = node.operation.label in QUANTIZE
    real, value = node.inputs[0], node.outputs[0]
    if not is_quantize:
        real, value = value, real
    scale, zero = graph.constant(node.inputs[1]), graph.constant(input_at(node, 2))
    element = graph.element(value)
    if scale is None or (input_at(node, 2) and zero is None) or element not in INTEGERS:
        return None
    if {scale.element, graph.element(real)} != {FLOAT} or len(scale.dims) > 1:
        return None
    is_small = all(isinstance(tensor.payload, bytes) for tensor in (scale, zero) if tensor)
    numbers = (_remembered_numbers if is_small else _numbers)(scale, zero, element)
    if numbers is None:
        return None
    scales, zeros = numbers
    if len(scales) == 1:
        return Quantized(node, value, element, scales, zeros, None)
    axis, rank = node.operation.get("axis"), graph.rank(node.inputs[0])
    if axis is None or not rank or graph.size(node.inputs[0], axis) != len(scales):
        return None
    return Quantized(node, value, element, scales, zeros, axis % rank)


def _numbers(scale: Tensor, zero: Tensor | None, element: int) -> tuple[Array, Array] | None:
    scales = array_of(scale).reshape(-1)
    zeros = array_of(zero).reshape(-1) if zero else np.zeros(len(scales), dtype_of(element))
    lowest = SCALE_RANGE[0] if len(scales) == 1 else 0  # A dead channel's scale is next to 0.
    is_normal = ((scales > lowest) & (scales < SCALE_RANGE[1])).all()
    return (scales, zeros) if is_normal and 0 < len(scales) == len(zeros) else None


_remembered_numbers = lru_cache(1024)(_numbers)  # A dozen rules ask about each node.


def dequantized(graph: Editor, name: str, axis: int | None = None) -> Quantized | None:
    """The bytes that a value is made of: with one scale, or one per position on that axis."""
    found = described(graph, graph.producer(name, *DEQUANTIZE))
    return found if found and found.element in BYTES and found.axis in (None, axis) else None


def quantized(graph: Editor, name: str) -> Quantized | None:
    """The bytes with one scale that a value becomes, if nothing else reads it."""
    found = described(graph, graph.sole_consumer(name, *QUANTIZE))
    is_plain = found and found.element in BYTES and found.axis is None
    return found if found and is_plain and found.node.inputs[0] == name else None


def parameters(g: Rewriter, found: Quantized) -> tuple[str, str]:
    """The scale and the zero point. The runtime refuses a vector of one where it wants a scalar."""
    dims = () if found.axis is None else found.scales.shape
    scale, zero = found.node.inputs[1], input_at(found.node, 2)
    if g.shape(scale) != dims:
        scale = g.constant(found.scales.reshape(dims))
    if not zero or g.shape(zero) != dims:
        zero = g.constant(found.zeros.reshape(dims), found.element)
    return scale, zero


def operands(g: Rewriter, found: Quantized) -> tuple[str, str, str]:
    return found.value, *parameters(g, found)
