"""Activations, alone and as the tail of a fused layer."""

import math
from collections.abc import Sequence

from ort_convert.errors import quote
from ort_convert.passes.lifting.emitter import Lifter
from ort_convert.passes.rewriting.emitter import NotExpressibleError

# The attributes that each fusable activation takes, in the order that FusedConv lists them.
PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def gelu(g: Lifter, x: str) -> str:
    if g.opset >= 20:
        return g.Gelu(x)
    return _gated(g, x, g.Erf(g.times(x, math.sqrt(0.5))))


def fast_gelu(g: Lifter, x: str, bias: str) -> str:
    x = g.plus(x, bias)
    if g.opset >= 20:
        return g.Gelu(x, approximate="tanh")
    cubic = g.Add(x, g.times(g.Mul(g.Mul(x, x), x), 0.044715))
    return _gated(g, x, g.Tanh(g.times(cubic, math.sqrt(2 / math.pi))))


def _gated(g: Lifter, x: str, gate: str) -> str:
    return g.Mul(g.times(x, 0.5), g.Add(gate, g.like(1, x)))


def quick_gelu(g: Lifter, x: str) -> str:
    return g.Mul(x, g.Sigmoid(g.times(x, g.attribute("alpha"))))


def thresholded(g: Lifter, x: str, alpha: float) -> str:
    if g.opset >= 10:
        return g.ThresholdedRelu(x, alpha=alpha)
    passes = g.Greater(x, g.like(alpha, x))
    if g.opset >= 9:
        return g.Where(passes, x, g.like(0, x))
    # Clipped first, since minus infinity times zero is not zero.
    return g.Mul(g.clip(x, alpha, math.inf), g.cast(passes, g.element(x)))


def activate(g: Lifter, x: str, parameters: Sequence[float | None]) -> str:
    """Apply the activation that the node names. Its parameters are in that operator's order."""
    name = g.attribute("activation")
    first, second, *_ = *parameters, None, None
    if not name:
        return x
    if name in PARAMETERS:
        return g.emit(name, [x], dict(zip(PARAMETERS[name], parameters, strict=False)))[0]
    if name == "HardSwish":
        return g.Mul(x, g.HardSigmoid(x, alpha=1 / 6, beta=0.5))
    if name == "ThresholdedRelu":
        return thresholded(g, x, 1.0 if first is None else first)
    if first is not None and second is not None:
        if name == "Clip":
            return g.clip(x, first, second)
        if name in ("ScaledTanh", "ParametricSoftplus"):
            inner = g.Tanh if name == "ScaledTanh" else g.Softplus
            return g.times(inner(g.times(x, second)), first)
    raise NotExpressibleError(f"there is no rule for its activation {quote(name)}")


def softmax_of_opset(g: Lifter, x: str) -> str:
    """Before opset 13, Softmax spans every axis from `axis` on; from then, that axis alone."""
    axis, is_single_axis = g.attribute("axis"), g.attribute("opset") >= 13
    if is_single_axis == (g.opset >= 13) or axis == -1:
        return g.Softmax(x, axis=axis)
    if not is_single_axis:
        return g.Reshape(g.Softmax(g.Flatten(x, axis=axis), axis=1), g.Shape(x))
    powers = g.Exp(g.Sub(x, g.with_axes("ReduceMax", x, [axis])))
    return g.Div(powers, g.with_axes("ReduceSum", powers, [axis]))
