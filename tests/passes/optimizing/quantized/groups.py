"""Small QDQ groups. Each builder adds its nodes to a `Net` and returns the result."""

import numpy as np
from onnx import TensorProto, helper

from tests.passes.optimizing.quantized.support import S8, Net

IMAGE = (2, 4, 5, 5)
WINDOW = {"kernel_shape": [2, 2]}


def unary(op_type, shape=IMAGE, x=None, y=None, **attributes):
    return lambda n: n.pair(n.op(op_type, n.input(*shape, **x or {}), **attributes), **y or {})


def binary(op_type, other=lambda n: n.input(4, 1, 5), y=None, **attributes):
    return lambda n: n.pair(n.op(op_type, n.input(*IMAGE), other(n), **attributes), **y or {})


def conv(bias=lambda n, x, w: n.bias(x, w, 3), y=None, **choices):
    def build(n):
        x, w = n.input(*IMAGE), n.weights(3, 4, 3, 3, **choices)
        return n.pair(n.op("Conv", x, w, bias(n, x, w)), **y or {})

    return build


def product(op_type, depth=6, is_quantized=True, bias=None, axis=1, **attributes):
    def build(n):
        x, w = n.input(2, depth), n.weights(depth, 6, axis=axis)
        y = n.op(op_type, x, w, *([bias(n, x, w)] if bias else []), **attributes)
        return n.pair(y) if is_quantized else y

    return build


def where(other):
    return lambda n: n.pair(n.op("Where", n.feed(np.eye(5) > 0), n.input(*IMAGE), other(n)))


def softmax(shape=(2, 6), scale=1 / 256, **x):
    return unary("Softmax", shape, x, {"scale": scale, "zero": 0})


def moved(op_type, *constants, is_quantized=True, **attributes):
    def build(n):
        parameters = n.parameters()
        x = n.pair(n.floats(*IMAGE), parameters)
        y = n.op(op_type, x, *(n.constant(c) for c in constants), **attributes)
        return n.pair(y, parameters) if is_quantized else y

    return build


def doubled(first, last):
    return lambda n: n.pair(n.input(*IMAGE, **first), **last)


def between_convs(middle, shape=IMAGE):
    def build(n):
        kernel = [1] * (len(shape) - 2)
        x = n.pair(n.conv(n.input(*shape), 4, 4, *kernel))
        return n.pair(n.conv(middle(n, x), 4, 4, *kernel))

    return build


def resize(n, x, mode="nearest"):
    return n.pair(n.op("Resize", x, "", "", n.ints(2, 4, 10, 7), mode=mode))


def also_returned(n):
    y = n.conv(n.input(*IMAGE), 3, 4, 1, 1)
    n.output(y)
    return n.pair(y)


def overridable_scale(n):
    scale = n.feed(np.array(0.03, "f"))
    return n.pair(n.op("Sigmoid", n.pair(n.floats(4), [scale])))


def fake_quantized(value):
    def build(n):
        weights = n.constant(np.append(n.rng.standard_normal(5), value), "f")
        return n.op("Add", n.floats(6), n.pair(weights))

    return build


def returned_bytes(n):
    parameters = n.parameters()
    codes = n.quantize(n.floats(4), parameters)
    n.output(codes, dtype=S8)
    return n.dequantize(codes, parameters)


def float8(n):
    zero = helper.make_tensor(n.name(), TensorProto.FLOAT8E4M3FN, [], [0])
    n.constants.append(zero)
    parameters = [n.constant(0.1, "f"), zero.name]
    return n.pair(n.op("Sigmoid", n.pair(n.floats(4), parameters)), parameters)


def scaled(factor):
    return lambda n: n.op("Mul", n.input(2, 3), n.constant(factor, "f"))


def vector(n, x, w):
    return n.bias(x, w, 6)


def float_bias(n, x, w):
    return n.constant([0.3, -1, 2], "f")


SAME = {"scale": 0.02, "zero": 128}


def built(build, **choices):
    net = Net(**choices)
    return net.output(build(net))


def long_sum(op_type, code, **attributes):
    """The largest input, times weights that all lie that far from their zero point of 0."""

    def build(n):
        tail = (1,) * (op_type == "Conv")
        x = n.pair(n.feed(np.full((1, 40_000, *tail), 9, "f")), scale=0.01, zero=0)
        shape = (2, 40_000, *tail) if tail or attributes else (40_000, 2)
        w = n.dequantize(n.constant(np.full(shape, code), np.uint8), n.parameters(0.01, 0))
        return n.pair(n.op(op_type, x, w, **attributes), scale=2000, zero=0)

    return build
