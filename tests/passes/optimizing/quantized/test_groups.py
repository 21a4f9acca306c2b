"""Each rule on QDQ groups: where it fires, and each condition that stops it."""

import numpy as np
import pytest

from tests.passes.optimizing.quantized.groups import (
    IMAGE,
    SAME,
    WINDOW,
    also_returned,
    between_convs,
    binary,
    built,
    conv,
    fake_quantized,
    float8,
    float_bias,
    long_sum,
    moved,
    overridable_scale,
    product,
    scaled,
    softmax,
    unary,
    vector,
    where,
)
from tests.passes.optimizing.quantized.support import S8, U8, Net, converted, operators
from tests.support import needs


def case(name, build, present="", absent="", platform=None, **net):
    return pytest.param(build, present.split(), absent.split(), platform, net, id=name)


fuses = stays = case


def conv_without_channels(n):
    # In 1.20 the source itself returns whatever lay in the memory.
    needs("a Conv that clears an empty sum", onnxruntime="1.32")
    return n.pair(n.conv(n.input(1, 0, 3), 2, 0, 1))


def overhanging_pool(n):
    # Older releases miscount the source's last windows, while the file computes them rightly.
    needs("an AveragePool that does not count its overhang", onnxruntime="1.29")
    return unary("AveragePool", strides=[2, 2], ceil_mode=1, count_include_pad=1, **WINDOW)(n)


ARM = {"sign": S8, "platform": "arm"}
FINE = {"scale": 1e-8}
RELU = {"scale": 0.02, "zero": 0}
AT_CPU = [
    fuses("conv", conv(), "QLinearConv"),
    fuses("conv, opset 10", conv(), "QLinearConv", opset=10),
    fuses("conv, the runtime's pairs", conv(axis=0), "QLinearConv", domain="com.microsoft"),
    fuses("conv, signed", conv(axis=0), "QLinearConv", **ARM),
    fuses("conv, no zero point", conv(axis=0, zeros=None), "QLinearConv"),
    fuses("conv, float bias", conv(float_bias), "QLinearConv"),
    stays("conv, float bias finer than a step", conv(float_bias, {"scale": 1e-4}), "Conv"),
    fuses("conv, saturating bias", conv(lambda n, *_: n.constant([1e9] * 3, "f")), "QLinearConv"),
    stays("conv, bias that is fed", conv(lambda n, x, w: n.floats(3)), "Conv"),
    fuses("conv, unusual bias scale", conv(lambda n, x, w: n.bias(x, w, 3, 2)), "QLinearConv"),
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
    stays("conv, sum beyond 32 bits", long_sum("Conv", 255), "Conv"),
    stays("matmul, sum beyond 32 bits", long_sum("MatMul", 255), "MatMul"),
    stays("gemm, sum beyond 32 bits", long_sum("Gemm", 255, transB=1), "Gemm"),
    fuses("conv, long sum", long_sum("Conv", 200), "QLinearConv"),
    fuses("matmul, long sum", long_sum("MatMul", 200), "QLinearMatMul"),
    fuses("gemm, long sum", long_sum("Gemm", 200, transB=1), "QGemm"),
    stays("conv, nothing to sum", conv_without_channels, "Conv"),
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
    stays("pool, overhang", overhanging_pool, "AveragePool"),
    stays(
        "pool, window beyond the image", unary("AveragePool", kernel_shape=[6, 2]), "AveragePool"
    ),
    fuses(
        "pool, window within the padding",
        unary("AveragePool", kernel_shape=[6, 2], pads=[0, 0, 1, 0]),
        "QLinearAveragePool",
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


@pytest.mark.parametrize(("build", "present", "absent", "platform", "choices"), AT_CPU)
def test_a_group_becomes_its_kernel_or_stays(build, present, absent, platform, choices):
    found = operators(converted(built(build, **choices), target_platform=platform))
    assert set(present) <= set(found)
    assert set(absent).isdisjoint(found)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_pool_over_an_image_that_may_be_too_small(stride):
    net = Net()
    x = net.input(1, 4, stride, 4, declared=[1, 4, "H", 4])
    y = net.pair(net.conv(x, 4, 4, 1, 1))
    y = net.pair(net.op("AveragePool", y, kernel_shape=[2, 2], strides=[stride] * 2))
    assert "QLinearAveragePool" not in operators(converted(net.output(y, step=0.1)))
