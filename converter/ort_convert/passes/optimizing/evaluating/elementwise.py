"""Operators that work element by element, on inputs that broadcast."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ort_convert.graph.model import Node
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.evaluating.forms import (
    Dims,
    Evaluate,
    expect,
    plain,
    wide,
    widened,
)

_erf = np.vectorize(math.erf, [np.float64])


def _divide(left: Array, right: Array) -> Any:
    expect(right.all())
    if left.dtype.kind == "f":
        return left / right
    return (left - np.fmod(left, right)) // right  # The kernel rounds towards zero.


def _modulo(node: Node, dims: Dims, left: Array, right: Array) -> Any:
    is_truncated = node.operation.get("fmod")
    if left.dtype.kind == "f":
        expect(is_truncated and np.isfinite(right).all())
    else:  # The kernel takes some integers through float64.
        expect((abs(left.astype(float)) < 2**53).all())
    expect(right.all())
    return np.fmod(left, right) if is_truncated else np.mod(left, right)


def _power(node: Node, dims: Dims, base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        return np.power(wide(base), exponent.astype(np.float64))
    expect(exponent.dtype.kind != "f" and (exponent >= 0).all())
    expect((abs(base.astype(float)) ** exponent < 2**31).all())  # The kernel goes through floats.
    return base ** exponent.astype(base.dtype)


def _extreme(wins: Callable[[Array, Array], Any]) -> Callable[..., Any]:
    """Make a Max or Min. Between 0.0 and -0.0, numpy's own choose differently on each CPU."""
    return lambda *parts: reduce(lambda a, b: np.where(wins(a, b) | (a != a), a, b), parts)


_larger, _smaller = _extreme(np.greater), _extreme(np.less)


def _clip(node: Node, dims: Dims, x: Array, *given: Array | None) -> Any:
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    low, high = (*given, None, None)[:2]
    low = node.operation.get("min", limits.min) if low is None else low.item()
    high = node.operation.get("max", limits.max) if high is None else high.item()
    bounds = np.array([low, high]).astype(x.dtype) if not given else np.array([low, high], x.dtype)
    expect(bounds[0] <= bounds[1] and np.isfinite(x).all())  # Releases differ on infinity.
    return _smaller(_larger(x, bounds[0]), bounds[1])


def _shift(node: Node, dims: Dims, x: Array, by: Array) -> Any:
    expect((by < 8 * x.itemsize).all())
    return x << by if node.operation.get("direction") == "LEFT" else x >> by


def _is_infinite(node: Node, dims: Dims, x: Array) -> Any:
    above, below = (bool(node.operation.get(f"detect_{end}")) for end in ("positive", "negative"))
    return (np.isposinf(x) & above) | (np.isneginf(x) & below)


def _sign(x: Array) -> Any:
    expect((x == x).all())
    return np.sign(x)


def _gelu(x: Array, approximate: str | None) -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x / 2 * (1 + _erf(x / math.sqrt(2)))


def _celu(x: Array, alpha: float) -> Any:
    expect(alpha)  # The kernel divides by alpha on both sides of zero.
    return _bent(x, alpha * np.expm1(x / alpha))


def _ramp(x: Array, alpha: float, beta: float) -> Any:
    return np.clip(alpha * x + beta, 0, 1) + 0.0


def _bent(x: Array, below: Array) -> Any:
    return np.where(x >= 0, x, below)


# IEEE arithmetic has one answer for these operators.
CORRECTLY_ROUNDED: dict[str, Evaluate] = {
    "Abs": plain(np.abs),
    "Add": plain(np.add),
    "And": plain(np.logical_and),
    "BitShift": _shift,
    "BitwiseAnd": plain(np.bitwise_and),
    "BitwiseNot": plain(np.bitwise_not),
    "BitwiseOr": plain(np.bitwise_or),
    "BitwiseXor": plain(np.bitwise_xor),
    "Ceil": plain(np.ceil),
    "Clip": _clip,
    "Div": plain(_divide),
    "Equal": plain(np.equal),
    "Floor": plain(np.floor),
    "Greater": plain(np.greater),
    "GreaterOrEqual": plain(np.greater_equal),
    "IsInf": _is_infinite,
    "IsNaN": plain(np.isnan),
    "LeakyRelu": widened(lambda x, alpha: _bent(x, alpha * x), "alpha"),
    "Less": plain(np.less),
    "LessOrEqual": plain(np.less_equal),
    "Max": plain(_larger),
    "Min": plain(_smaller),
    "Mod": _modulo,
    "Mul": plain(np.multiply),
    "Neg": plain(np.negative),
    "Not": plain(np.logical_not),
    "Or": plain(np.logical_or),
    "PRelu": widened(lambda x, slope: _bent(x, slope * x)),
    "Relu": plain(lambda x: _larger(x, x.dtype.type(0))),
    "Round": plain(np.rint),
    "Sign": plain(_sign),
    "Sqrt": plain(np.sqrt),
    "Sub": plain(np.subtract),
    "ThresholdedRelu": widened(lambda x, alpha: np.where(x > alpha, x, 0), "alpha"),
    "Where": plain(np.where),
    "Xor": plain(np.logical_xor),
}
ELEMENTWISE: dict[str, Evaluate] = CORRECTLY_ROUNDED | {
    "Acos": widened(np.arccos),
    "Acosh": widened(np.arccosh),
    "Asin": widened(np.arcsin),
    "Asinh": widened(np.arcsinh),
    "Atan": widened(np.arctan),
    "Atanh": widened(np.arctanh),
    "Celu": widened(_celu, "alpha"),
    "Cos": widened(np.cos),
    "Cosh": widened(np.cosh),
    "Elu": widened(lambda x, alpha: _bent(x, alpha * np.expm1(x)), "alpha"),
    "Erf": widened(_erf),
    "Exp": widened(np.exp),
    "Gelu": widened(_gelu, "approximate"),
    "HardSigmoid": widened(_ramp, "alpha", "beta"),
    "HardSwish": widened(lambda x: x * _ramp(x, 1 / 6, 0.5)),
    "Log": widened(np.log),
    "Mean": widened(lambda *parts: reduce(np.add, parts) / len(parts)),
    "Pow": _power,
    "Reciprocal": widened(np.reciprocal),
    "Selu": widened(
        lambda x, alpha, gamma: gamma * _bent(x, alpha * np.expm1(x)), "alpha", "gamma"
    ),
    "Sigmoid": widened(lambda x: 1 / (1 + np.exp(-x))),
    "Sin": widened(np.sin),
    "Sinh": widened(np.sinh),
    "Softplus": widened(lambda x: np.logaddexp(0, x)),
    "Softsign": widened(lambda x: x / (1 + abs(x))),
    "Sum": widened(lambda *parts: reduce(np.add, parts)),
    "Tan": widened(np.tan),
    "Tanh": widened(np.tanh),
}
