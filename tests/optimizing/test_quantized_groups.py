"""Each rule on QDQ groups: where it fires, and each condition that stops it."""

from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import ort_convert
from tests.optimizing.quantized import S8, U8, Net, actions, converted, element, operators
from tests.support import tables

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


def case(name, build, present="", absent="", platform=None, **net):
    return pytest.param(build, present.split(), absent.split(), platform, net, id=name)


fuses = stays = case


def vector(n, x, w):
    return n.bias(x, w, 6)


def float_bias(n, x, w):
    return n.constant([0.3, -1, 2], "f")


ARM = {"sign": S8, "platform": "arm"}
SAME, FINE = {"scale": 0.02, "zero": 128}, {"scale": 1e-8}
RELU = {"scale": 0.02, "zero": 0}
AT_CPU = [
    fuses("conv", conv(), "QLinearConv"),
    fuses("conv, opset 10", conv(), "QLinearConv", opset=10),
    fuses("conv, the runtime's pairs", conv(axis=0), "QLinearConv", domain="com.microsoft"),
    fuses("conv, signed", conv(axis=0), "QLinearConv", **ARM),
    fuses("conv, no zero point", conv(axis=0, zeros=None), "QLinearConv"),
    fuses("conv, float bias", conv(float_bias), "QLinearConv"),
    stays("conv, float bias finer than a step", conv(float_bias, {"scale": 1e-4}), "Conv"),
    stays("conv, bias beyond 32 bits", conv(lambda n, x, w: n.constant([1e9] * 3, "f")), "Conv"),
    stays("conv, bias that is fed", conv(lambda n, x, w: n.floats(3)), "Conv"),
    stays("conv, unusual bias scale", conv(lambda n, x, w: n.bias(x, w, 3, 2)), "Conv"),
    stays("conv, scales per input channel", conv(lambda n, x, w: "", axis=1), "Conv"),
    stays("conv, zero points that differ", conv(axis=0, zeros=[0, 1, 2]), "Conv"),
    stays("conv, result of the other sign", conv(y={"sign": U8}), "Conv", **ARM),
    stays("conv, very fine result", conv(y=FINE), "Conv"),
    stays("conv, float result returned", also_returned, "Conv"),
    stays("conv, 16 bits", conv(), "Conv", sign=np.uint16, opset=21),
    fuses(
        "float16, cast for the CPU", unary("Sigmoid"), "QLinearSigmoid", real=np.float16, opset=19
    ),
    stays("float8", float8, "Sigmoid", opset=19),
    stays("scale that is fed", overridable_scale, "Sigmoid"),
    stays("extreme scale", unary("Sigmoid", x={"scale": 1e-30}), "Sigmoid"),
    fuses("matmul", product("MatMul"), "QLinearMatMul"),
    fuses("matmul, float", product("MatMul", is_quantized=False), "MatMulIntegerToFloat"),
    stays("matmul, scales per row", product("MatMul", axis=0), "MatMul"),
    case("matmul, nothing to sum", product("MatMul", depth=0), absent="QLinearMatMul"),
    fuses("gemm", product("Gemm", bias=vector), "QGemm"),
    fuses("gemm, float", product("Gemm", is_quantized=False, bias=vector), "QGemm"),
    fuses("gemm, turned", product("Gemm", axis=0, transB=1), "QGemm"),
    stays("gemm, scales per row", product("Gemm", axis=0), "Gemm"),
    stays("gemm, alpha", product("Gemm", bias=vector, alpha=0.5), "Gemm"),
    stays("gemm, beta", product("Gemm", bias=vector, beta=0.5), "Gemm"),
    stays("gemm, matrix bias", product("Gemm", bias=lambda n, x, w: n.floats(2, 6)), "Gemm"),
    fuses("add", binary("Add"), "QLinearAdd"),
    fuses("add, scales of shape [1]", binary("Add"), "QLinearAdd", scale_shape=(1,)),
    fuses("add, signed constant", binary("Add", lambda n: n.weights(5)), "QLinearAdd"),
    fuses("mul", binary("Mul"), "QLinearMul", **ARM),
    stays("add, both signs", binary("Add", lambda n: n.input(5, sign=U8)), "Add", **ARM),
    stays("add, float operand", binary("Add", lambda n: n.floats(5)), "Add"),
    stays("add, very fine result", binary("Add", y=FINE), "Add"),
    stays("mul, very fine result", binary("Mul", y=FINE), "Mul"),
    fuses("concat", binary("Concat", lambda n: n.input(*IMAGE), axis=1), "QLinearConcat"),
    stays(
        "concat, both signs",
        binary("Concat", lambda n: n.input(*IMAGE, sign=U8), axis=1),
        "Concat",
        **ARM,
    ),
    fuses("where", where(lambda n: n.input(5)), "QLinearWhere", **ARM),
    stays("where, both signs", where(lambda n: n.input(5, sign=U8)), "Where", **ARM),
    fuses("sigmoid", unary("Sigmoid"), "QLinearSigmoid"),
    fuses("leaky relu", unary("LeakyRelu", alpha=0.3), "QLinearLeakyRelu"),
    stays("sigmoid, both signs", unary("Sigmoid", y={"sign": U8}), "Sigmoid", **ARM),
    fuses("global pool", unary("GlobalAveragePool"), "QLinearGlobalAveragePool"),
    stays("global pool, fine", unary("GlobalAveragePool", y={"scale": 1e-5}), "GlobalAveragePool"),
    stays("global pool, coarse", unary("GlobalAveragePool", y={"scale": 1e9}), "GlobalAveragePool"),
    fuses("pool", unary("AveragePool", auto_pad="SAME_LOWER", **WINDOW), "QLinearAveragePool"),
    fuses(
        "pool, dilations of 1",
        unary("AveragePool", dilations=[1, 1], **WINDOW),
        "QLinearAveragePool",
        opset=19,
    ),
    stays(
        "pool, dilated", unary("AveragePool", dilations=[2, 1], **WINDOW), "AveragePool", opset=19
    ),
    stays(
        "pool, overhang",
        unary("AveragePool", strides=[2, 2], ceil_mode=1, count_include_pad=1, **WINDOW),
        "AveragePool",
    ),
    fuses("softmax", softmax(), "QLinearSoftmax"),
    fuses("softmax, flattening", softmax((2, 3, 4)), "QLinearSoftmax", opset=11),
    fuses("softmax, calibrated", softmax(scale=0.0021, zero=128), "QLinearSoftmax"),
    fuses("softmax, signed", softmax(scale=1 / 255), "QLinearSoftmax", **ARM),
    stays("softmax, signed result wraps", softmax(), "Softmax", **ARM),
    case("softmax, one element", softmax((2, 1)), absent="QLinearSoftmax"),
    stays("softmax, may be empty", softmax((0, 6), declared=["N", 6]), "Softmax"),
    stays("softmax, large", softmax((256, 256)), "Softmax"),
    case("relu in the range", lambda n: n.pair(n.op("Relu", n.floats(9)), **RELU), absent="Relu"),
    case("relu on bytes", unary("Relu", x=SAME, y=SAME), "Clip", "Relu"),
    stays("relu on bytes, old opset", unary("Relu", x=SAME, y=SAME), "Relu", opset=11),
    stays("relu on floats", lambda n: n.pair(n.op("Relu", n.floats(9))), "Relu"),
    case("weights", fake_quantized(1e3), absent="QuantizeLinear"),
    stays("weights, infinite", fake_quantized(np.inf), "QuantizeLinear"),
    case("factor", scaled(0.3), absent="Mul"),
    stays("factor, negative", scaled(-0.3), "Mul"),
    stays("factor per column", scaled([1, 2, 3]), "Mul"),
    case("max pool, old opset", moved("MaxPool", **WINDOW), "NhwcMaxPool", opset=11),
    case(
        "rank 3",
        between_convs(lambda n, x: n.pair(n.op("Add", x, n.input(2, 4, 5))), (2, 4, 5)),
        "QLinearAdd",
    ),
]


def built(build, **choices):
    net = Net(**choices)
    return net.output(build(net))


@pytest.mark.parametrize(("build", "present", "absent", "platform", "choices"), AT_CPU)
def test_a_group_becomes_its_kernel_or_stays(build, present, absent, platform, choices):
    found = operators(converted(built(build, **choices), target_platform=platform))
    assert set(present) <= set(found)
    assert set(absent).isdisjoint(found)


PADS = [0, 0, 1, 2, 0, 0, 3, 0]
TWICE = np.array([1, 1, 2, 2], "f")
PAIRS_LEFT = {
    "same": (doubled(SAME, SAME), 1),
    "first a little wider": (doubled({"scale": 0.025, "zero": 120}, SAME), 1),
    "first clips": (doubled({"scale": 0.02, "zero": 60}, SAME), 2),
    "first coarse": (doubled({"scale": 0.1, "zero": 128}, SAME), 2),
    "transpose": (moved("Transpose", perm=[0, 2, 1, 3]), 1),
    "gather": (moved("Gather", [1, 0], axis=1), 1),
    "max pool": (moved("MaxPool", **WINDOW), 1),
    "resize": (moved("Resize", TWICE[:0], TWICE), 1),
    "pad": (moved("Pad", PADS), 1),
    "pad, reflecting": (moved("Pad", PADS, mode="reflect"), 1),
    "pad, other value": (moved("Pad", PADS, np.float32(0.5)), 2),
    "resize, linear": (moved("Resize", TWICE[:0], TWICE, mode="linear"), 2),
}


@pytest.mark.parametrize(("build", "count"), PAIRS_LEFT.values(), ids=PAIRS_LEFT)
def test_pairs_cancel(build, count):
    assert operators(converted(built(build)))["QuantizeLinear"] == count


LAST_NODES = {
    "selection": (moved("Gather", [1], is_quantized=False), "DequantizeLinear"),
    "repetition": (moved("Tile", [1, 1, 2, 2], is_quantized=False), "Tile"),
    "dilated window": (moved("MaxPool", is_quantized=False, dilations=[2, 2], **WINDOW), "MaxPool"),
}


@pytest.mark.parametrize(("build", "last"), LAST_NODES.values(), ids=LAST_NODES)
def test_bytes_move_before_they_are_dequantized(build, last):
    assert tables(converted(built(build))).graph.nodes[-1].operation.op_type == last


@pytest.mark.parametrize(("op_type", "first"), [("Transpose", "QuantizeLinear"), ("Neg", "Neg")])
def test_floats_are_quantized_before_they_move(op_type, first):
    data = converted(built(lambda n: n.pair(n.op(op_type, n.floats(2, 3)))))
    assert tables(data).graph.nodes[0].operation.op_type == first


@pytest.mark.parametrize(
    ("build", "platform", "sign"),
    [(conv(), None, U8), (conv(), "arm", S8), (returned_bytes, None, S8)],
)
def test_activations_become_unsigned(build, platform, sign):
    graph = tables(converted(built(build, sign=S8), target_platform=platform)).graph
    codes = [n.outputs[0] for n in graph.nodes if n.operation.op_type == "QuantizeLinear"]
    assert {graph.types[name].element for name in codes} == {element(sign)}


@pytest.mark.parametrize("level", ["cpu", "standard"])
@pytest.mark.parametrize(("largest", "sign"), [(127, U8), (63, S8)])
def test_weights_that_would_saturate_become_unsigned(level, largest, sign):
    graph = tables(converted(built(conv(largest=largest)), level)).graph
    assert [t.element for t in graph.initializers if len(t.dims) == 4] == [element(sign)]


TRANSPOSES_LEFT = {
    "nothing": (lambda n, x: x, 2),
    "residual": (lambda n, x: n.pair(n.op("Add", x, n.pair(n.op("Sigmoid", x)))), 2),
    "constant": (lambda n, x: n.pair(n.op("Mul", x, n.weights(4, 1, 5))), 2),
    "concat": (lambda n, x: n.pair(n.op("Concat", x, x, axis=-1)), 2),
    "max pool": (lambda n, x: n.pair(n.op("MaxPool", x, **WINDOW)), 2),
    "average pool": (lambda n, x: n.pair(n.op("AveragePool", x, **WINDOW)), 2),
    "float activation": (lambda n, x: n.pair(n.op("Tanh", x)), 2),
    "pad": (lambda n, x: n.pair(n.op("Pad", x, n.ints(*PADS))), 2),
    "pad, fed": (lambda n, x: n.pair(n.op("Pad", x, n.feed(np.array(PADS)))), 4),
    "resize": (resize, 2),
    "resize, linear": (lambda n, x: resize(n, x, "linear"), 4),
    "operand of lower rank": (lambda n, x: n.pair(n.op("Add", x, n.input(5))), 4),
}


@pytest.mark.parametrize(("middle", "count"), TRANSPOSES_LEFT.values(), ids=TRANSPOSES_LEFT)
def test_channels_stay_last_between_convolutions(middle, count):
    data = converted(built(between_convs(middle)), skip_rules="skip_wider_quantization")
    assert operators(data)["Transpose"] == count


def conv_relu(n):
    return n.op("Relu", n.op("Conv", n.floats(*IMAGE), n.constant(np.ones((2, 4, 1, 1), "f"))))


SAVED = {
    "conv": (conv(axis=0), "Conv", "QLinearConv"),
    "matmul": (product("MatMul"), "MatMul", "QLinearMatMul"),
    "matmul, float": (product("MatMul", is_quantized=False), "MatMul", "MatMulIntegerToFloat"),
    "gemm": (product("Gemm", bias=vector), "Gemm", "QGemm"),
    "add": (binary("Add"), "2DQ", "QLinearAdd"),
    "concat": (binary("Concat", lambda n: n.input(*IMAGE), axis=1), "*DQ", "QLinearConcat"),
    "where": (where(lambda n: n.input(5)), "Where", "QLinearWhere"),
    "softmax": (softmax(), "1DQ", "QLinearSoftmax"),
    "max pool": (moved("MaxPool", **WINDOW), "drop", "MaxPool"),
    "activation": (conv_relu, "ConvAct", "FusedConv"),
}
NOT_SAVED = {
    "float bias": (conv(float_bias), {}),
    "no zero point": (conv(axis=0, zeros=None), {}),
    "signed, not for ARM": (conv(), {"sign": S8}),
    "scales of shape [1]": (binary("Add"), {"scale_shape": (1,)}),
    "constant of the other sign": (binary("Add", lambda n: n.weights(5)), {}),
    "dilations": (unary("AveragePool", dilations=[1, 1], **WINDOW), {"opset": 19}),
    "move to another scale": (unary("MaxPool", **WINDOW), {}),
}


@pytest.mark.parametrize(("build", "action", "kernel"), SAVED.values(), ids=SAVED)
def test_standard_saves_the_fusion_and_counts_its_kernel(build, action, kernel):
    data = converted(built(build), "standard")
    assert actions(data) == [action]
    assert operators(data).keys() == {node.op_type for node in built(build).nodes}
    Path("model.ort").write_bytes(data)
    assert kernel in str(ort_convert.required_operators("model.ort"))


@pytest.mark.parametrize(("build", "choices"), NOT_SAVED.values(), ids=NOT_SAVED)
def test_standard_saves_no_fusion_that_the_action_would_get_wrong(build, choices):
    assert actions(converted(built(build, **choices), "standard")) == []
