import numpy as np
import pytest

import ort_convert
from ort_convert.examining.inspecting.summary import OperatorCost
from tests.support import floats, linear, model, save

ONE, ZERO = np.float32(1), np.uint8(0)
CASES = {
    "grouped conv": (
        "(float[2,4,9,9] x) => (float y) { y = Conv<group=2, strides=[2,2]>(x, w) }",
        {"w": floats(6, 2, 3, 3)},
        2 * 6 * 4 * 4 * 2 * 9,
    ),
    "transposed conv": (
        "(float[1,4,5] x) => (float y) { y = ConvTranspose<strides=[2]>(x, w) }",
        {"w": floats(4, 3, 2)},
        4 * 5 * 3 * 2,
    ),
    "integer conv": (
        "(uint8[1,2,4,4] x) => (uint8 y) { y = QLinearConv(x, s, z, w, s, z, s, z) }",
        {"w": np.ones((3, 2, 3, 3), np.uint8), "s": ONE, "z": ZERO},
        3 * 4 * 18,
    ),
    "broadcast": (
        "(float[5,1,2,3] x) => (float y) { y = MatMul(x, w) }",
        {"w": floats(7, 3, 4)},
        840,
    ),
    "vector": ("(float[2,3] x) => (float y) { y = MatMul(x, w) }", {"w": floats(3)}, 6),
    "empty": ("(float[0,3] x) => (float y) { y = MatMul(x, w) }", {"w": floats(3, 2)}, 0),
    "gemm": (
        "(float[3,2] x) => (float y) { y = Gemm<transA=1, transB=1>(x, w) }",
        {"w": floats(5, 3)},
        30,
    ),
    "four bits": (
        """(float[3,32] x) => (float y) {
            y = com.microsoft.MatMulNBits<K=32, N=2, bits=4, block_size=32>(x, w, s) }""",
        {"w": np.ones((2, 1, 16), np.uint8), "s": floats(2)},
        3 * 32 * 2,
    ),
    "lstm": (
        "(float[7,2,3] x) => (float y) { y = LSTM<hidden_size=5>(x, w, r) }",
        {"w": floats(1, 20, 3), "r": floats(1, 20, 5)},
        14 * 20 * 8,
    ),
    "attention": (
        "(float[2,5,8] x) => (float y) { y = com.microsoft.Attention<num_heads=2>(x, w, b) }",
        {"w": floats(8, 24), "b": floats(24)},
        10 * 8 * 24 + 2 * 10 * 5 * 8,
    ),
    "cross attention": (
        """(float[2,5,8] q, float[2,7,8] k) => (float y) {
            y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, k) }""",
        {},
        2 * 10 * 7 * 8,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_multiply_adds(case):
    text, weights, expected = CASES[case]
    source = model("g " + text, **weights)
    source.graph.output[0].type.tensor_type.ClearField("shape")
    summary = ort_convert.inspect(source)
    assert (summary.multiply_adds, summary.multiply_adds_exact) == (expected, True)


def test_an_open_size_counts_as_one_until_it_is_fixed(cli):
    for form in (linear(), ort_convert.dumps(linear(), optimize=None)):
        summary = ort_convert.inspect(form)
        assert (summary.multiply_adds, summary.multiply_adds_exact) == (256, False)
        assert summary.operator_costs == (OperatorCost("MatMul", 1024, 256),)
    assert "256 in all, with each open size as 1" in cli("inspect", save(linear()))[1]
    assert "768 in all\n" in cli("inspect", "model.onnx", "--dim", "N=3")[1]


def test_a_weight_counts_for_the_node_that_it_serves():
    source = model(
        """g (float[1,4] x) => (float[1,4] y) {
            b = Constant<value = float[4] {1, 2, 3, 4}>()
            w = DequantizeLinear(q, s)  h = MatMul(x, w)  y = Add(h, b) }""",
        q=np.ones((4, 4), np.int8),
        s=ONE,
        spare=floats(2),
    )
    assert ort_convert.inspect(source).operator_costs == (
        OperatorCost("MatMul", 20, 16),
        OperatorCost("Add", 16, 0),
        OperatorCost("(no reader)", 8, 0),
    )
