"""Quantised operators: integer products, or a float operator between dequantise and quantise."""

from collections.abc import Callable

import numpy as np
import onnx

from ort_convert.elements import FLOAT, INT8, INT16, UINT8, UINT16
from ort_convert.lifting.emitter import Emitter, NotExpressibleError
from ort_convert.lifting.rules.layers import CONV, WINDOW, with_channels_first
from ort_convert.wire.numbers import unpack_ints

Rule = Callable[..., str]


def _is_standard(g: Emitter, element: int, scale: str) -> bool:
    """Whether the opset's own QuantizeLinear and DequantizeLinear take these types and scales."""
    if g.opset >= 21:
        return True
    is_plain = element in (INT8, UINT8) and g.element(scale) == FLOAT
    return is_plain and g.opset >= (10 if g.shape(scale) in ((), (1,)) else 13)


def _along_axis(g: Emitter, value: str, x: str) -> str:
    """Make a value per channel broadcast along the node's axis."""
    if g.shape(value) in ((), (1,)):
        return g.reshape(value)
    axis = g.attribute("axis", 1)
    return g.reshape(value, -1, *[1] * (-axis - 1 if axis < 0 else g.rank(x) - axis - 1))


def dequantize_linear(g: Emitter, x: str, scale: str, zero: str, per_axis: bool = True) -> str:
    if _is_standard(g, g.element(x), scale):
        axis = g.attribute("axis") if per_axis and g.opset >= 13 else None
        return g.DequantizeLinear(x, scale, zero, axis=axis)
    centred = g.cast(x, FLOAT)
    if zero:
        centred = g.Sub(centred, _along_axis(g, g.cast(zero, FLOAT), x))
    return g.cast(g.Mul(centred, _along_axis(g, g.cast(scale, FLOAT), x)), g.element(scale))


def quantize_linear(g: Emitter, x: str, scale: str, zero: str, per_axis: bool = True) -> str:
    element = g.output_element()
    if not zero and element != UINT8:
        zero = g.constant(0, element)
    if _is_standard(g, element, scale):
        axis = g.attribute("axis") if per_axis and g.opset >= 13 else None
        return g.QuantizeLinear(x, scale, zero, axis=axis)
    if element not in (INT8, UINT8, INT16, UINT16):
        raise NotExpressibleError(f"opset {g.opset} has no four-bit types")
    steps = g.Round(g.Div(g.cast(x, FLOAT), _along_axis(g, g.cast(scale, FLOAT), x)))
    if zero:
        steps = g.Add(steps, _along_axis(g, g.cast(zero, FLOAT), x))
    limits = np.iinfo(onnx.helper.tensor_dtype_to_np_dtype(element))
    return g.cast(g.clip(steps, limits.min, limits.max), element)


def _to_float(g: Emitter, x: str, scale: str, zero: str) -> str:
    return dequantize_linear(g, x, scale, zero, per_axis=False)


def _to_integer(g: Emitter, x: str, scale: str, zero: str) -> str:
    return quantize_linear(g, x, scale, zero, per_axis=False)


def unary(compute: Callable[[Emitter, str], str]) -> Rule:
    def rule(g: Emitter, x: str, scale: str, zero: str, y_scale: str, y_zero: str) -> str:
        return _to_integer(g, compute(g, _to_float(g, x, scale, zero)), y_scale, y_zero)

    return rule


def binary(op_type: str) -> Rule:
    """Ties round as in QuantizeLinear. The runtime's x86 and ARM kernels each go another way."""

    def rule(g: Emitter, *inputs: str) -> str:
        operands = [_to_float(g, *inputs[0:3]), _to_float(g, *inputs[3:6])]
        return _to_integer(g, g.emit(op_type, operands, {})[0], *inputs[6:])

    return rule


def pool(op_type: str) -> Rule:
    def compute(g: Emitter, x: str) -> str:
        attributes = g.attributes(*WINDOW, "ceil_mode", "count_include_pad")
        return _in_layout(g, x, lambda x: g.emit(op_type, [x], attributes)[0])

    return unary(compute)


def reduce_mean(g: Emitter, x: str) -> str:
    axes = unpack_ints(g.attribute("axes"))
    return g.with_axes("ReduceMean", x, axes, keepdims=g.attribute("keepdims"))


def concat(g: Emitter, y_scale: str, y_zero: str, *inputs: str) -> str:
    if len(inputs) % 3:
        raise NotExpressibleError("its inputs do not come in threes")
    parts = [_to_float(g, *inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return _to_integer(g, g.Concat(*parts, axis=g.attribute("axis")), y_scale, y_zero)


def where(g: Emitter, condition: str, *inputs: str) -> str:
    chosen = g.Where(condition, _to_float(g, *inputs[0:3]), _to_float(g, *inputs[3:6]))
    return _to_integer(g, chosen, *inputs[6:])


def conv(g: Emitter, x: str, *others: str) -> str:
    return _in_layout(g, x, lambda x: g.QLinearConv(x, *others, **g.attributes(*CONV)), others[2])


def _in_layout(g: Emitter, x: str, layer: Callable[[str], str], *alike: str) -> str:
    return with_channels_first(g, x, layer, *alike) if g.attribute("channels_last") else layer(x)


def matmul_integer_to_float(
    g: Emitter, a: str, b: str, a_scale: str, b_scale: str, a_zero: str, b_zero: str, bias: str
) -> str:
    product = g.cast(g.MatMulInteger(a, b, a_zero, b_zero), g.element(a_scale))
    return g.plus(g.Mul(product, g.Mul(a_scale, b_scale)), bias)


def dynamic_quantize_matmul(
    g: Emitter, a: str, b: str, b_scale: str, b_zero: str, bias: str
) -> str:
    a, a_scale, a_zero = g.emit("DynamicQuantizeLinear", [a], {}, count=3)
    return matmul_integer_to_float(g, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def gemm(
    g: Emitter,
    a: str,
    a_scale: str,
    a_zero: str,
    b: str,
    b_scale: str,
    b_zero: str,
    c: str,
    y_scale: str,
    y_zero: str,
) -> str:
    a, b = (
        g.Transpose(x, perm=[1, 0]) if g.attribute(flag) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    product = g.plus(g.MatMulInteger(a, b, a_zero, b_zero), c)
    y = g.Mul(g.cast(product, FLOAT), g.times(g.Mul(a_scale, b_scale), g.attribute("alpha")))
    return _to_integer(g, y, y_scale, y_zero) if y_scale else y
