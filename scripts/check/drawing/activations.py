"""Scales, shifts and activations, whole and spelled out."""

import math

from scripts.check.drawing.builder import Builder, Value, pattern


def operand(b: Builder, x: Value, axis: int) -> str:
    """A constant that broadcasts into x: mostly one number, or one for each place on the axis."""
    rank, kind = len(x.shape), b.pick("number", "axis", "axis", b.mostly("axis", "odd"))
    if kind == "number":
        return b.number(b.pick(0.5, 2, -1.5, 0.125, 3, b.mostly(0.7, 1)), x)
    varies = [at == axis % rank if kind == "axis" else b.chance(0.5) for at in range(rank)]
    dims = [n if on and isinstance(n, int) else 1 for n, on in zip(x.shape, varies, strict=True)]
    while dims and dims[0] == 1 and b.chance(0.7):
        dims.pop(0)
    return b.weights(*dims)


def scaled(b: Builder, x: Value, axis: int) -> Value:
    """After none, one or several scales and shifts."""
    name = x.name
    for _ in range(b.pick(0, 1, 1, 2, 3)):
        op_type = b.pick("Mul", "Mul", "Add", "Add", "Sub", "Div", "Neg", "from")
        if op_type == "from":
            name = b.op("Sub", operand(b, x, axis), name)
        else:
            name = b.op(op_type, name, *([] if op_type == "Neg" else [operand(b, x, axis)]))
    return Value(name, x.shape)


def times(b: Builder, name: str, factor: float, x: Value) -> str:
    if b.chance(0.5):
        return b.op("Div", name, b.number(1 / factor, x))
    return b.op("Mul", name, b.number(factor, x))


def _gated(b: Builder, x: Value, gate: str, factor: float) -> str:
    """`x * gate * factor`, in any order."""
    other = b.op("Abs", x.name) if b.chance(0.05) else x.name
    place = b.pick("x", "gate", "product")
    if place == "product":
        return times(b, b.op("Mul", other, gate), factor, x)
    if place == "x":
        return b.op("Mul", times(b, other, factor, x), gate)
    return b.op("Mul", other, times(b, gate, factor, x))


def gelu(b: Builder, x: Value) -> str:
    erf = b.op("Erf", times(b, x.name, b.mostly(math.sqrt(0.5), 0.7, 1, -math.sqrt(0.5)), x))
    return _gated(b, x, b.op("Add", erf, b.number(b.mostly(1, 1.01, -1), x)), b.mostly(0.5, 0.4))


def tanh_gelu(b: Builder, x: Value) -> str:
    if b.chance(0.5):
        cube = b.op("Pow", x.name, b.number(b.mostly(3, 2), x))
    else:
        cube = b.op("Mul", b.op("Mul", x.name, x.name), x.name)
    inner = b.op("Add", x.name, times(b, cube, b.mostly(0.044715, 0.05), x))
    tanh = b.op("Tanh", times(b, inner, b.mostly(math.sqrt(2 / math.pi), 0.79), x))
    return _gated(b, x, b.op("Add", tanh, b.number(b.mostly(1, 0.9), x)), b.mostly(0.5, 2))


def silu(b: Builder, x: Value) -> str:
    argument = b.pick(x.name, "") or times(b, x.name, b.pick(1.702, -1), x)
    if b.chance(0.1):
        argument = b.op("Add", argument, b.number(0.5, x))
    return b.op("Mul", x.name, b.op("Sigmoid", argument))


def hard_swish(b: Builder, x: Value) -> str:
    if b.chance(0.3):
        gate = b.op("HardSigmoid", x.name, alpha=b.mostly(1 / 6, 0.2), beta=b.mostly(0.5, 0.4))
        return b.op("Mul", x.name, gate)
    shifted = b.op("Add", x.name, b.number(b.mostly(3, 2), x))
    gate = b.clip(shifted, b.mostly(0, -1, 1), b.mostly(6, 4))
    return _gated(b, x, gate, b.mostly(1 / 6, 0.2)) if b.chance(0.7) else times(b, gate, 1 / 6, x)


def clips(b: Builder, x: Value) -> str:
    name = x.name
    for _ in range(b.pick(1, 2, 3)):
        op_type = b.pick("Relu", "Clip", "Min", "Max")
        if op_type == "Clip":
            name = b.clip(name, b.pick(0, -1, 0.5), b.pick(6, 1, 0.25))
        else:
            name = b.op(
                op_type, name, *([] if op_type == "Relu" else [b.number(b.pick(0, 1, -1), x)])
            )
    return name


def whole(b: Builder, x: Value) -> str:
    newer = [name for name, since in (("HardSwish", 14), ("Gelu", 20)) if b.opset >= since]
    op_type = b.pick("Relu", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", *newer)
    has_alpha = op_type in ("LeakyRelu", "HardSigmoid")
    return b.op(op_type, x.name, alpha=b.pick(None, 0.3) if has_alpha else None)


def activated(b: Builder, x: Value) -> Value:
    kind = b.pick(None, None, whole, whole, clips, hard_swish, gelu, silu)
    return Value(kind(b, x), x.shape) if kind else x


@pattern(4)
def activation(b: Builder) -> Value:
    x = scaled(b, b.value(), -1) if b.chance(0.5) else b.value()
    return Value(b.pick(gelu, tanh_gelu, silu, hard_swish, clips)(b, x), x.shape)


@pattern()
def outward_broadcast(b: Builder) -> Value:
    """A constant, neutral perhaps, that gives its neighbour another axis."""
    x, size = b.value(1, 2, 3), b.pick(1, 1, 2)
    op_type, neutral = b.pick(("Add", 0), ("Sub", 0), ("Mul", 1), ("Div", 1), ("Max", 0))
    values: object = b.pick(neutral, neutral, 2)
    for _ in x.shape:
        values = [values]
    return Value(b.op(op_type, x.name, b.constant([values] * size)), (size, *x.shape))
