"""Normalisations as exporters spell them, and the residuals before them."""

from scripts.check.drawing.activations import operand, scaled
from scripts.check.drawing.builder import Builder, Value, pattern


def _residual(b: Builder, x: Value) -> Value:
    name = b.op("Tanh", x.name)
    if b.chance(0.5):
        name = b.op("Add", name, operand(b, x, -1))
    skip = b.with_axes("ReduceMean", x.name, [0]) if b.chance(0.1) else x.name
    return Value(b.op("Add", name, skip), x.shape)


@pattern(4)
def spelled_norm(b: Builder) -> Value:
    x = b.value(2, 3, 3, 3, 4, fixed=b.mostly([-1], [1]))
    x = _residual(b, x) if b.chance(0.4) else x
    spatial = list(range(2, len(x.shape))) or [0]
    return normalized(b, x, b.pick([-1], [-1], [-1], [-2, -1], [1], spatial))


def normalized(b: Builder, x: Value, axes: list[int]) -> Value:
    rank = len(x.shape)

    def mean(name: str) -> str:
        spanned = b.mostly(axes, axes, [0])
        if spanned == list(range(2, rank)) and b.chance(0.5):
            return b.op("GlobalAveragePool", name)
        is_counted = b.opset < 11 or b.chance(0.5)
        return b.with_axes("ReduceMean", name, [a % rank if is_counted else a for a in spanned])

    centre = mean(x.name) if b.chance(0.7) else ""
    deviation = b.op("Sub", *b.mostly((x.name, centre), (centre, x.name))) if centre else x.name
    if b.chance(0.5):
        square = b.op("Pow", deviation, b.number(b.mostly(2, 4), x))
    else:
        square = b.op("Mul", deviation, deviation)
    variance = b.op("Add", mean(square), b.number(b.pick(1e-3, 0.1, 1e-2), x))
    ending = b.pick("divide", "divide", "reciprocal", "one over", "power", "keras")
    if ending == "power":
        factor = b.op("Pow", variance, b.number(b.mostly(-0.5, 0.5, -1), x))
    else:
        factor = b.op("Sqrt", variance)
    if ending == "one over":
        factor = b.op("Div", b.number(b.mostly(1, 2), x), factor)
    elif ending in ("reciprocal", "keras"):
        factor = b.op("Reciprocal", factor)
    if ending == "keras" and centre:
        factor = b.op("Mul", factor, operand(b, x, -1)) if b.chance(0.7) else factor
        shift = b.op("Sub", operand(b, x, -1), b.op("Mul", centre, factor))
        return Value(b.op("Add", b.op("Mul", x.name, factor), shift), x.shape)
    name = b.op("Div" if ending == "divide" else "Mul", b.mostly(deviation, x.name), factor)
    return scaled(b, Value(name, x.shape), b.pick(-1, -1, 1))


@pattern()
def whole_norm(b: Builder) -> Value:
    if b.opset < 17 or b.chance(0.2):
        x = b.value(3, 4, fixed=[1])
        given = [b.weights(x.shape[1]) for _ in "ab"]
        name = b.op("InstanceNormalization", x.name, *given, epsilon=0.01)
        return scaled(b, Value(name, x.shape), 1)
    x, axis = _residual(b, b.value(2, 3, 3, fixed=[-2, -1])), b.mostly(-1, -2)
    op_type = b.pick("LayerNormalization", "RMSNormalization") if b.opset >= 23 else ""
    count = 1 if op_type == "RMSNormalization" else b.pick(1, 2)
    given = [b.weights(*x.shape[axis:]) for _ in range(count)]
    name = b.op(op_type or "LayerNormalization", x.name, *given, axis=axis, epsilon=0.01)
    return scaled(b, Value(name, x.shape), -1)
