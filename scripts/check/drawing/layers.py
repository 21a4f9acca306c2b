"""Convolutions, pools and matrix products, with the neighbours that fold into them."""

from typing import Any

from onnx import TensorProto

from ort_convert.target.operators.releases import releases_from
from scripts.check.drawing.activations import activated, scaled, times
from scripts.check.drawing.builder import FLOAT, INT32, RELEASE, Builder, Shape, Value, pattern

INT8, UINT8 = TensorProto.INT8, TensorProto.UINT8
# Where a Pad crops a whole axis, older releases give the source whatever lay in the memory.
CROP = -1 if RELEASE & releases_from("1.24") else 0


def _padded(b: Builder, x: Value) -> str:
    spatial = len(x.shape) - 2
    pads = [n for _ in "ab" for n in (0, 0, *(b.mostly(1, 0, 2, CROP) for _ in range(spatial)))]
    mode, value = b.mostly("constant", "edge"), b.mostly(0.0, 1.0)
    if b.opset < 11:
        return b.op("Pad", x.name, pads=pads, mode=mode, value=value)
    given = [b.constant(value)] if value or b.chance(0.5) else []
    return b.op("Pad", x.name, b.ints(*pads), *given, mode=mode)


def _window(b: Builder, spatial: int) -> dict[str, Any]:
    kernel = [b.pick(1, 2, 3, 3) for _ in range(spatial)]
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": [b.pick(1, 1, 2)] * spatial}
    if b.chance(0.15):
        window["auto_pad"] = b.pick("SAME_UPPER", "SAME_LOWER", "VALID")
    elif b.chance(0.6):
        window["pads"] = [b.mostly(size // 2, 0) for size in kernel * 2]
    return window


def _image(b: Builder, x: Value, channels: int | str) -> Shape:
    return (x.shape[0], channels, *(b.name() for _ in x.shape[2:]))


def _batch_norm(b: Builder, x: Value) -> Value:
    channels = int(x.shape[1])
    variance = b.constant(b.random.uniform(0.2, 2, channels))
    given = [b.weights(channels) for _ in range(3)]
    name = b.op("BatchNormalization", x.name, *given, variance, epsilon=b.pick(None, 0.1))
    return Value(name, x.shape)


@pattern(5)
def convolution(b: Builder) -> Value:
    x = b.value(3, 4, 4, fixed=[1])
    if b.chance(0.4):
        x = _batch_norm(b, x) if b.chance(0.2) else scaled(b, x, 1)
    channels, window = int(x.shape[1]), _window(b, len(x.shape) - 2)
    groups = b.pick(1, 1, channels, 2 - channels % 2)
    filters, op_type = groups * b.pick(1, 2, 3), b.pick("Conv", "Conv", "Conv", "ConvTranspose")
    dims = (filters, channels // groups) if op_type == "Conv" else (channels, filters // groups)
    weights = b.weights(*dims, *window["kernel_shape"])
    source = _padded(b, x) if b.chance(0.3) else x.name

    def layer() -> str:
        bias = [b.weights(filters)] if b.chance(0.6) else []
        return b.op(op_type, source, weights, *bias, group=groups, **window)

    y = Value(layer(), _image(b, x, filters))
    y = _batch_norm(b, y) if b.chance(0.4) else y
    y = scaled(b, y, 1) if b.chance(0.5) else y
    if b.chance(0.3):
        other = b.op("GlobalMaxPool", layer()) if b.chance(0.2) else layer()
        y = Value(b.op("Add", y.name, other), y.shape)
    return activated(b, y)


@pattern()
def pool(b: Builder) -> Value:
    x = activated(b, b.value(3, 4))
    op_type, window = b.pick("MaxPool", "AveragePool"), _window(b, len(x.shape) - 2)
    if op_type == "AveragePool":
        window["count_include_pad"] = b.pick(0, 1)
    if b.opset >= 10:
        window["ceil_mode"] = b.mostly(0, 1)
    return Value(b.op(op_type, _padded(b, x), **window), _image(b, x, x.shape[1]))


def swapped(b: Builder, x: Value) -> Value:
    *batch, rows, columns = range(len(x.shape))
    order = [*batch, columns, rows]
    return Value(b.op("Transpose", x.name, perm=order), tuple(x.shape[axis] for axis in order))


def _ending(b: Builder, y: Value) -> Value:
    if b.chance(0.6):
        y = Value(b.op("Add", y.name, b.weights(y.shape[-1])), y.shape)
    return activated(b, scaled(b, y, -1) if b.chance(0.5) else y)


@pattern(3)
def product(b: Builder) -> Value:
    x = swapped(b, b.value(2, 3, fixed=[-2])) if b.chance(0.3) else b.value(1, 2, 2, 3, fixed=[-1])
    x = scaled(b, x, -1) if b.chance(0.4) else x
    depth, width = x.shape[-1], b.pick(1, 2, 4)
    if len(x.shape) == 2 and b.chance(0.5):
        turns = b.pick(0, 1)
        weights = b.weights(*((width, depth) if turns else (depth, width)))
        bias = b.pick((width,), (1, width), (), (1,))
        given = [b.weights(*bias)] if b.opset < 11 or b.chance(0.7) else []
        alpha, beta = b.pick(1.0, 0.5), b.pick(1.0, 2.0, 0.0)
        name = b.op("Gemm", x.name, weights, *given, transB=turns, alpha=alpha, beta=beta)
    else:
        weights = b.op("Transpose", b.weights(width, depth)) if b.chance(0.2) else ""
        name = b.op("MatMul", x.name, weights or b.weights(depth, width))
    return _ending(b, Value(name, (*x.shape[:-1], width)))


@pattern()
def attention(b: Builder) -> Value:
    x = b.value(2, 3, 4, fixed=[-1])

    def projected() -> Value:
        name = b.op("MatMul", x.name, b.weights(x.shape[-1], 2)) if b.chance(0.7) else ""
        name = name or b.op("Tanh", b.op("MatMul", x.name, b.weights(x.shape[-1], 2)))
        name = b.op("Add", name, b.weights(2)) if b.chance(0.5) else name
        return Value(times(b, name, 0.6, x) if b.chance(0.3) else name, (*x.shape[:-1], 2))

    query = projected()
    scores = b.op("MatMul", query.name, swapped(b, query if b.chance(0.2) else projected()).name)
    return Value(times(b, scores, b.pick(0.125, -0.3), x), (*x.shape[:-1], x.shape[-2]))


@pattern(2)
def dynamic_quantization(b: Builder) -> Value:
    if b.opset < 11 or b.element != FLOAT:
        return product(b)
    x, width = b.value(1, 2, 3, fixed=[-1]), b.pick(1, 3, 4)
    quantized, scale, zero = b.node("DynamicQuantizeLinear", [x.name], 3)

    def layer() -> str:
        element, dims = b.pick(INT8, UINT8), b.pick((), (), (1,), (width,))
        # Seven bits, since the sums of x86 kernels saturate.
        low = -60 if element == INT8 else 0
        weights = b.constant(b.random.integers(low, 60, (int(x.shape[-1]), width)), element)
        zeros = [b.mostly(zero, ""), b.constant(b.random.integers(0, 4, dims), element)]
        total = b.op("MatMulInteger", quantized, weights, *zeros[: b.mostly(2, 1)], element=INT32)
        scales = b.op("Mul", scale, b.constant(b.random.uniform(0.01, 0.03, dims)))
        return b.op("Mul", b.op("Cast", total, to=FLOAT), scales)

    name = b.op("Sub", layer(), layer()) if b.chance(0.2) else layer()
    return _ending(b, Value(name, (*x.shape[:-1], width)))
