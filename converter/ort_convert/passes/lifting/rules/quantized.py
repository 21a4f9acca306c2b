"""Quantised operators: a float operator between dequantise and quantise."""

from collections.abc import Callable, Sequence

import numpy as np

from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.formats.onnx.numbers import unpack_ints
from ort_convert.graph.elements import FLOAT, INT8, INT16, UINT8, UINT16, element_name
from ort_convert.passes.lifting.emitter import Lifter
from ort_convert.passes.lifting.rules.activations import softmax_of_opset
from ort_convert.passes.lifting.rules.layers import CONV, WINDOW, with_channels_first
from ort_convert.target.operators.typed_node import TypedNode
from ort_convert.target.operators.windows import pads_to_same, window_axes

Rule = Callable[..., str]


def _is_standard(g: Lifter, element: int, scale: str, axis: int | None) -> bool:
    """Whether the opset's own QuantizeLinear and DequantizeLinear take these types and scales."""
    if g.opset >= 21:
        return True
    is_plain = element in (INT8, UINT8) and g.element(scale) == FLOAT
    return is_plain and g.opset >= (10 if axis is None else 13)


def _channel_axis(g: Lifter, scale: str) -> int | None:
    """Return None where one scale serves the whole tensor."""
    axis: int = g.attribute("axis", 1)
    return None if g.shape(scale) in ((), (1,)) else axis


def _along(g: Lifter, value: str, x: str, axis: int | None) -> str:
    """Make a value per channel broadcast along the axis, as float32."""
    value = g.cast(value, FLOAT)
    if axis is None:
        return g.reshape(value)
    return g.reshape(value, -1, *[1] * (-axis - 1 if axis < 0 else g.rank(x) - axis - 1))


def to_float(g: Lifter, x: str, scale: str, zero: str, axis: int | None = None) -> str:
    if _is_standard(g, g.element(x), scale, axis):
        return g.DequantizeLinear(x, scale, zero, axis=axis)
    centred = g.cast(x, FLOAT)
    if zero:
        centred = g.Sub(centred, _along(g, zero, x, axis))
    return g.cast(g.Mul(centred, _along(g, scale, x, axis)), g.element(scale))


def to_integer(g: Lifter, x: str, scale: str, zero: str, axis: int | None = None) -> str:
    element = g.output_element()
    is_known = element in (INT8, UINT8, INT16, UINT16)
    g.require(is_known, f"there is no rule for a result of type {element_name(element)}")
    if _is_standard(g, element, scale, axis):
        if not zero and element != UINT8:
            zero = g.constant(0, element)
            zero = zero if axis is None else g.Expand(zero, g.Shape(scale))
        return g.QuantizeLinear(x, scale, zero, axis=axis)
    steps = g.Round(g.Div(g.cast(x, FLOAT), _along(g, scale, x, axis)))
    if zero:
        steps = g.Add(steps, _along(g, zero, x, axis))
    limits = np.iinfo(dtype_of(element))
    return g.cast(g.clip(steps, limits.min, limits.max), element)


def dequantize_linear(g: Lifter, x: str, scale: str, zero: str) -> str:
    return to_float(g, x, scale, zero, _channel_axis(g, scale))


def quantize_linear(g: Lifter, x: str, scale: str, zero: str) -> str:
    return to_integer(g, x, scale, zero, _channel_axis(g, scale))


def _floats(g: Lifter, inputs: Sequence[str]) -> list[str]:
    """Dequantise operands that are each followed by their scale and their zero point."""
    g.require(len(inputs) % 3 == 0, "its inputs do not come in threes")
    triples = (inputs[start : start + 3] for start in range(0, len(inputs), 3))
    return [to_float(g, x, scale, zero) for x, scale, zero in triples]


def in_float(compute: Rule) -> Rule:
    """Make the rule for a node whose last two inputs are the result's scale and zero point.

    Ties round as in QuantizeLinear. The runtime's x86 and ARM kernels each go another way.
    """

    def rule(g: Lifter, *inputs: str) -> str:
        *operands, y_scale, y_zero = inputs
        return to_integer(g, compute(g, *_floats(g, operands)), y_scale, y_zero)

    return rule


def softmax(g: Lifter, x: str, scale: str, zero: str, y_scale: str, y_zero: str) -> str:
    """The kernel multiplies by a whole number of steps, where others divide by the scale."""
    y = softmax_of_opset(g, to_float(g, x, scale, zero))
    return to_integer(g, y, g.Reciprocal(g.Floor(g.Reciprocal(y_scale))), y_zero)


def pool(compute: Callable[[Lifter, str], str]) -> Rule:
    """The integers are transposed, as in the QDQ groups that the runtime's optimiser expects."""

    return lambda g, x, *others: _in_layout(g, x, lambda x: in_float(compute)(g, x, *others))


def average_pool(g: Lifter, x: str) -> str:
    attributes: dict[str, object] = {**g.attributes(*WINDOW, "ceil_mode", "count_include_pad")}
    node = TypedNode(g.node.operation, ())
    widths = node.ints("kernel_shape")
    axes = window_axes(node, (g.shape(x) or [None] * (2 + len(widths)))[2:], widths)
    g.require(axes, "its window is malformed")
    if pads_to_same(node):
        is_padded = all(axis.spare <= 0 for axis in axes)
        g.require(is_padded, 'its attribute "auto_pad" can call for negative padding')
    elif node.get("ceil_mode") == 1 and node.get("count_include_pad"):
        # Unlike AveragePool, the kernel counts what a last window has beyond the padding.
        pads = [a.before for a in axes] + [a.after_without_ceil_mode for a in axes]
        attributes |= {"auto_pad": None, "ceil_mode": None, "pads": pads}
    return g.AveragePool(x, **attributes)


def reduce_mean(g: Lifter, x: str) -> str:
    axes = unpack_ints(g.attribute("axes"))
    return g.with_axes("ReduceMean", x, axes, keepdims=g.attribute("keepdims"))


def concat(g: Lifter, y_scale: str, y_zero: str, *inputs: str) -> str:
    return to_integer(g, g.Concat(*_floats(g, inputs), axis=g.attribute("axis")), y_scale, y_zero)


def where(g: Lifter, condition: str, *inputs: str) -> str:
    return in_float(lambda g, a, b: g.Where(condition, a, b))(g, *inputs)


def conv(g: Lifter, x: str, *others: str) -> str:
    return _in_layout(g, x, lambda x: g.QLinearConv(x, *others, **g.attributes(*CONV)), others[2])


def _in_layout(g: Lifter, x: str, layer: Callable[[str], str], *alike: str) -> str:
    return with_channels_first(g, x, layer, *alike) if g.attribute("channels_last") else layer(x)
