"""Quantised operators: a float operator between dequantise and quantise."""

from collections.abc import Callable, Sequence

import numpy as np

from ort_convert.formats.onnx.dtypes import dtype_of
from ort_convert.formats.onnx.numbers import unpack_ints
from ort_convert.graph.elements import FLOAT, INT8, INT16, UINT8, UINT16, element_name
from ort_convert.passes.lifting.emitter import Lifter
from ort_convert.passes.lifting.rules.activations import softmax_of_opset
from ort_convert.passes.lifting.rules.layers import CONV, WINDOW, with_channels_first
from ort_convert.passes.rewriting.emitter import NotExpressibleError

Rule = Callable[..., str]


def _is_standard(g: Lifter, element: int, scale: str, axis: int | None) -> bool:
    """Whether the opset's own QuantizeLinear and DequantizeLinear take these types and scales."""
    if g.opset >= 21:
        return True
    is_plain = element in (INT8, UINT8) and g.element(scale) == FLOAT
    return is_plain and g.opset >= (10 if axis is None else 13)


def _channel_axis(g: Lifter, scale: str) -> int | None:
    """None where one scale serves the whole tensor."""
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
    if element not in (INT8, UINT8, INT16, UINT16):
        raise NotExpressibleError(f"there is no rule for a result of type {element_name(element)}")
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


def unary(compute: Callable[[Lifter, str], str]) -> Rule:
    def rule(g: Lifter, x: str, scale: str, zero: str, y_scale: str, y_zero: str) -> str:
        return to_integer(g, compute(g, to_float(g, x, scale, zero)), y_scale, y_zero)

    return rule


def binary(op_type: str) -> Rule:
    """Ties round as in QuantizeLinear. The runtime's x86 and ARM kernels each go another way."""

    def rule(
        g: Lifter,
        a: str,
        a_scale: str,
        a_zero: str,
        b: str,
        b_scale: str,
        b_zero: str,
        y_scale: str,
        y_zero: str,
    ) -> str:
        operands = [to_float(g, a, a_scale, a_zero), to_float(g, b, b_scale, b_zero)]
        return to_integer(g, g.emit(op_type, operands, {})[0], y_scale, y_zero)

    return rule


def softmax(g: Lifter, x: str, scale: str, zero: str, y_scale: str, y_zero: str) -> str:
    """The kernel multiplies by a whole number of steps, where others divide by the scale."""
    y = softmax_of_opset(g, to_float(g, x, scale, zero))
    return to_integer(g, y, g.Reciprocal(g.Floor(g.Reciprocal(y_scale))), y_zero)


def pool(compute: Callable[[Lifter, str], str]) -> Rule:
    """The integers are transposed, as in the QDQ groups that the runtime's optimiser expects."""

    def rule(g: Lifter, x: str, scale: str, zero: str, y_scale: str, y_zero: str) -> str:
        return _in_layout(g, x, lambda x: unary(compute)(g, x, scale, zero, y_scale, y_zero))

    return rule


def average_pool(g: Lifter, x: str) -> str:
    attributes: dict[str, object] = {**g.attributes(*WINDOW, "ceil_mode", "count_include_pad")}
    window = unpack_ints(g.attribute("kernel_shape"))
    strides = unpack_ints(g.attribute("strides", b"")) or (1,) * len(window)
    if len(strides) != len(window) or min((*window, *strides), default=0) < 1:
        raise NotExpressibleError("its window is malformed")
    if g.attribute("auto_pad").startswith("SAME"):
        sizes = (g.shape(x) or [None] * (2 + len(window)))[2:]
        for size, width, stride in zip(sizes, window, strides, strict=False):
            if width < ((size - 1) % stride + 1 if isinstance(size, int) else stride):
                raise NotExpressibleError('its attribute "auto_pad" can call for negative padding')
    elif g.attribute("ceil_mode") == 1 and g.attribute("count_include_pad"):
        pads = _pads_with_overhang(g, window, strides)
        attributes |= {"auto_pad": None, "ceil_mode": None, "pads": pads}
    return g.AveragePool(x, **attributes)


def _pads_with_overhang(g: Lifter, window: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Unlike AveragePool, the kernel counts what a last window has beyond the padding.

    These pads give the same windows without ceil_mode: none may start behind the input.
    """
    rank, pads = len(window), unpack_ints(g.attribute("pads", b""))
    if not pads or g.attribute("auto_pad") == "VALID":
        pads = (0,) * 2 * rank
    if len(pads) != 2 * rank:
        raise NotExpressibleError("its window is malformed")
    ends = zip(pads[rank:], strides, window, strict=True)
    return [*pads[:rank], *(min(pad + stride, size) - 1 for pad, stride, size in ends)]


def reduce_mean(g: Lifter, x: str) -> str:
    axes = unpack_ints(g.attribute("axes"))
    return g.with_axes("ReduceMean", x, axes, keepdims=g.attribute("keepdims"))


def concat(g: Lifter, y_scale: str, y_zero: str, *inputs: str) -> str:
    if len(inputs) % 3:
        raise NotExpressibleError("its inputs do not come in threes")
    parts = [
        to_float(g, x, scale, zero)
        for x, scale, zero in zip(*(inputs[at::3] for at in range(3)), strict=True)
    ]
    return to_integer(g, g.Concat(*parts, axis=g.attribute("axis")), y_scale, y_zero)


def where(
    g: Lifter,
    condition: str,
    a: str,
    a_scale: str,
    a_zero: str,
    b: str,
    b_scale: str,
    b_zero: str,
    y_scale: str,
    y_zero: str,
) -> str:
    chosen = g.Where(condition, to_float(g, a, a_scale, a_zero), to_float(g, b, b_scale, b_zero))
    return to_integer(g, chosen, y_scale, y_zero)


def conv(g: Lifter, x: str, *others: str) -> str:
    return _in_layout(g, x, lambda x: g.QLinearConv(x, *others, **g.attributes(*CONV)), others[2])


def _in_layout(g: Lifter, x: str, layer: Callable[[str], str], *alike: str) -> str:
    return with_channels_first(g, x, layer, *alike) if g.attribute("channels_last") else layer(x)
