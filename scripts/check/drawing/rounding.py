"""Where rounding shows: jumps after exact arithmetic, large means, float16, and shared bytes."""

import numpy as np
from onnx import TensorProto

from scripts.check.drawing.activations import times
from scripts.check.drawing.builder import BOOL, FLOAT, INT32, Builder, Value, pattern
from scripts.check.drawing.norms import normalized

INT8 = TensorProto.INT8


def _fresh(b: Builder, *shape: int, mean: float = 0, spread: float = 1.5) -> Value:
    """An input of its own, which no other pattern has rounded."""
    name = b.input(shape)
    b.moments[name] = mean, spread
    return Value(name, shape)


def _moved(b: Builder, x: Value) -> Value:
    for _ in range(b.pick(0, 0, 1, 2, 3)):
        way = b.pick("Transpose", "Reshape", "Identity", "Expand")
        if way == "Transpose":
            x = Value(b.op(way, x.name), x.shape[::-1])
        elif way == "Identity":
            x = Value(b.op(way, x.name), x.shape)
        else:
            x = Value(b.op(way, x.name, b.ints(*map(int, x.shape))), x.shape)
    return x


def _return_whole(b: Builder, name: str) -> None:
    """As integers, which must be equal."""
    if b.graph is b.main:
        b.output(b.op("Cast", name, to=INT32, element=INT32), INT32)


def _counted(b: Builder) -> Value:
    """Whole numbers, by way of a quotient or a ramp that is exact in the source."""
    x = _fresh(b, 1, 1, 6, 6, mean=1.5, spread=b.pick(0.2, 2))
    whole, way = b.op("Floor", x.name), b.pick("conv", "product", "ramp", "pool")
    if way == "conv":
        width = b.pick(3, 5)
        total = b.op(
            "Conv", whole, b.constant(np.ones((1, 1, width, width))), pads=[width // 2] * 4
        )
        return Value(b.op("Div", total, b.number(width * width, x)), x.shape)
    if way == "product":
        total = b.op("MatMul", whole, b.constant(np.full((6, 6), b.pick(1, 7))))
        return Value(b.op("Div", total, b.number(b.pick(3, 6, 7, 42), x)), x.shape)
    if way == "pool":
        divided = b.op("Div", b.op("Mul", whole, b.number(49, x)), b.number(7, x))
        return Value(b.op("Conv", divided, b.constant(np.full((1, 1, 1, 1), 3))), x.shape)
    ramp = b.clip(b.op("Add", whole, b.number(1, x)), 0, b.pick(3, 5, 55))
    return Value(b.op("Mul", ramp, b.number(b.pick(7, 56), x)), x.shape)


@pattern(2)
def jump_after_arithmetic(b: Builder) -> Value:
    x = _moved(b, _counted(b))
    way = b.pick("Floor", "Ceil", "Cast", "Less", "Sign")
    if way == "Less":
        _return_whole(b, b.op(way, x.name, b.number(1, x), element=BOOL))
    elif way == "Sign":
        _return_whole(b, b.op(way, b.op("Sub", x.name, b.number(1, x))))
    else:
        _return_whole(b, x.name if way == "Cast" else b.op(way, x.name))
    return x


@pattern()
def equals_its_maximum(b: Builder) -> Value:
    """In float16, which of the two is rounded follows from where the casts go."""
    x = _fresh(b, 2, 4, 6)
    x = _moved(b, Value(b.op("Sigmoid", x.name), x.shape))
    other = b.op("Identity", x.name) if b.chance(0.5) else x.name
    given = [b.ints(2)] if b.opset >= 18 else []
    largest = b.op("ReduceMax", other, *given, axes=None if given else [2])
    left, right = (b.op("Cast", name, to=FLOAT, element=FLOAT) for name in (x.name, largest))
    _return_whole(b, b.op("Less", left, right, element=BOOL))
    return x


@pattern(2)
def large_mean(b: Builder) -> Value:
    mean, spread = b.pick((1, 1e-3), (100, 0.01), (0.5, 1e-4)) if b.element == FLOAT else (500, 2)
    x = _fresh(b, 3, 8, mean=mean, spread=spread)
    if b.chance(0.3):
        return normalized(b, x, [-1])
    centred = b.op("Sub", x.name, b.constant(np.full(b.pick((), (8,)), mean)))
    name = times(b, centred, 1 / spread, x) if b.chance(0.7) else centred
    return Value(b.op("Gemm", name, b.weights(8, 4), b.weights(4)), (3, 4))


@pattern()
def position_table(b: Builder) -> Value:
    """Constants whose product float16 cannot hold to within a turn of the sine."""
    x = _fresh(b, 16, 4)
    angles = b.op("Mul", b.constant(np.arange(16)[:, None] * 31), b.weights(4))
    return Value(b.op("Add", x.name, b.op("Sin", angles)), x.shape)


@pattern()
def shared_bytes(b: Builder) -> Value:
    """Weights quantised alone, in forms that the runtime multiplies in float."""
    x = _fresh(b, 2, 128, spread=b.pick(1.5, 100))
    if b.opset < 13 or b.element != FLOAT or b.graph is not b.main:
        return x
    lowest = b.pick(-127, -7, 0)
    codes = b.constant(b.random.integers(lowest, -lowest or 127, (128, 128)), INT8)
    scales = b.constant(b.random.uniform(0.001, 0.003, 128))
    is_turned = b.chance(0.5)
    (weights,) = b.node("DequantizeLinear", [codes, scales], 1, axis=int(not is_turned))
    if is_turned:
        return Value(b.op("MatMul", x.name, b.op("Transpose", weights)), x.shape)
    first = b.op("MatMul", x.name, weights)
    return Value(b.op("Add", first, b.op("MatMul", b.op("Sin", x.name), weights)), x.shape)
