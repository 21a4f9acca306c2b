"""At `standard`, groups stay whole and their fusions are saved."""

from pathlib import Path

import numpy as np
import pytest

import ort_convert
from tests.optimizing.groups import (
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
from tests.optimizing.quantized import S8, actions, converted, operators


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
