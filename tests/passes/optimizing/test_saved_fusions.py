"""At `standard`, groups stay whole and their fusions are saved."""

from pathlib import Path

import numpy as np
import pytest

import ort_convert
from tests.passes.optimizing.quantized.groups import (
    IMAGE,
    WINDOW,
    binary,
    built,
    conv,
    float_bias,
    moved,
    product,
    softmax,
    unary,
    vector,
    where,
)
from tests.passes.optimizing.quantized.support import S8, U8, Net, actions, converted, operators


def conv_relu(n):
    return n.op("Relu", n.op("Conv", n.floats(*IMAGE), n.constant(np.ones((2, 4, 1, 1), "f"))))


SAVED = {
    "conv": (conv(axis=0), "Conv", "QLinearConv"),
    "matmul": (product("MatMul"), "MatMul", "QLinearMatMul"),
    "matmul, float": (product("MatMul", is_quantized=False), "MatMul", "MatMulIntegerToFloat"),
    "gemm": (product("Gemm", bias=vector), "Gemm", "QGemm"),
    "add": (binary("Add"), "2DQ", "QLinearAdd"),
    "sigmoid": (unary("Sigmoid"), "1DQ", "QLinearSigmoid"),
    "leaky relu": (unary("LeakyRelu"), "1DQ", "QLinearLeakyRelu"),
    "where": (where(lambda n: n.input(5)), "Where", "QLinearWhere"),
    "softmax": (softmax(), "1DQ", "QLinearSoftmax"),
    "max pool": (moved("MaxPool", **WINDOW), "drop", "MaxPool"),
    "activation": (conv_relu, "ConvAct", "FusedConv"),
}
NOT_SAVED = {
    "concat, for minimal builds": (binary("Concat", lambda n: n.input(*IMAGE), axis=1), {}),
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
    assert kernel in str(ort_convert.required_operators("model.ort", optimize=None))


@pytest.mark.parametrize(("build", "choices"), NOT_SAVED.values(), ids=NOT_SAVED)
def test_standard_saves_no_fusion_that_the_action_would_get_wrong(build, choices):
    assert actions(converted(built(build, **choices), "standard")) == []


def rescaled(op_type, constant, scale, zero=100):
    return lambda n: n.pair(
        n.op(op_type, n.input(4, 500, scale=0.01, zero=100), n.constant(constant, np.float32)),
        scale=scale,
        zero=zero,
    )


def standard(build, **choices):
    net = Net(**choices)
    net.output(build(net)).steps[0] = 0  # No integer may change.
    return converted(net, "standard")


@pytest.mark.parametrize("sign", [U8, S8])
@pytest.mark.parametrize("opset", [10, 13, 21])
@pytest.mark.parametrize("case", [("Div", 6, 0.01 / 6), ("Div", [2], 0.005), ("Mul", 300, 3)])
def test_a_factor_that_only_changes_the_scale_becomes_a_group(case, opset, sign):
    data = standard(rescaled(*case), opset=opset, sign=sign)
    assert actions(data) == ["2DQ"]
    assert operators(data).keys() == {"QuantizeLinear", "DequantizeLinear", "Mul"}


@pytest.mark.parametrize("case", [(6, 0.01), (6, 0.01 / 6, 99), (-6, 0.01 / 6), (0, 0.01)])
def test_a_factor_that_changes_the_integers_stays_in_float(case):
    assert "Div" in operators(standard(rescaled("Div", *case)))
