"""Which casts cancel changes the results, so these must match the runtime bit for bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import ort_convert
from scripts.check import sweep
from tests.support import assert_converts, floats, has, model, op_types, run, tables

HALF, SINGLE, DOUBLE = 10, 1, 11


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("m = Neg(s)", -300),
        ("m = Transpose(s)", 300),
        ("t = Transpose(s) m = Transpose(t)", np.inf),
    ],
)
def test_values_stay_wide_between_nodes_without_a_kernel(between, expected):
    source = model(
        f"g (float16[1] x) => (float16[1] y) {{ s = Mul(x, x) {between} y = Div(m, x) }}"
    )
    assert_converts(source, x=np.float16([300]))
    assert run(ort_convert.dumps(source, optimize=None), x=np.float16([300])) == [expected]


def test_the_models_own_downcast_cancels_against_an_inserted_upcast():
    text = (
        "g (float[2] x) => (float[2] y) { h = Cast<to = 10>(x) s = Add(h, h) y = Cast<to = 1>(s) }"
    )
    assert op_types(assert_converts(model(text), x=floats(2)).graph) == ["Add", "Cast"]


@pytest.mark.parametrize(
    ("op_type", "opset"), [("Softplus", 17), ("Relu", 14), ("HardSigmoid", 13)]
)
def test_a_body_for_a_later_opset_is_not_inlined(op_type, opset):
    source = model(f"g (float16[2] x) => (float16[2] y) {{ y = {op_type}(x) }}", opset)
    stored = assert_converts(source, x=np.float16([89, -89]))
    assert op_types(stored.graph) == ["Cast", op_type, "Cast"]


@pytest.mark.parametrize(
    "op_type", ["Elu", "HardSwish", "LeakyRelu", "LogSoftmax", "ReduceL2", "Softplus", "Softsign"]
)
def test_operators_with_a_body_match_at_every_opset(op_type):
    source = model(f"g (float[4, 4] x) => (float[?, ?] y) {{ y = {op_type}(x) }}", 18)
    cases = sweep.variants(sweep.Case(op_type, source, {"x": floats(4, 4)}))
    assert set(map(sweep.judge, cases)) - {"the source fails"} == {"match"}


def test_allow_unsupported_keeps_float16():
    source = model("g (float16[2] x) => (float16[2] y) { s = Add(x, x) y = Softmax(s) }")
    stored = tables(ort_convert.dumps(source, allow_unsupported=True, optimize=None))
    assert op_types(stored.graph) == ["Add", "Softmax"]


def test_a_branch_sees_a_value_whose_cast_was_cancelled():
    source = model(
        """g (bool c, float16[2] x) => (float[2] y) {
            s = Mul(x, x)
            w = Cast<to = 1>(s)
            y = If(c) <then_branch = a () => (float[2] p) { p = Neg(w) },
                else_branch = b () => (float[2] q) { q = Abs(w) }>
        }"""
    )
    x = floats(2).astype(np.float16)
    np.testing.assert_equal(
        run(ort_convert.dumps(source, optimize=None), c=True, x=x), [-(x.astype("f") ** 2)]
    )


def test_layer_normalization_of_mixed_types_sees_a_rounded_input():
    text = "g (float16[2, 8] x) => (float[2, 8] y) { s = Mul(x, x) y = LayerNormalization(s, w) }"
    source, x = model(text, 12, w=floats(8)), floats(2, 8).astype(np.float16)
    np.testing.assert_allclose(
        run(ort_convert.dumps(source, optimize=None), x=x), run(source, x=x), atol=1e-5
    )


@pytest.mark.skipif(not has(onnxruntime="1.31"), reason="needs the newest order of casts")
@settings(max_examples=250)
@given(st.randoms(use_true_random=True))
def test_random_graphs_match_bit_for_bit(random):
    types, nodes = {"a": HALF, "b": SINGLE}, []
    for number in range(random.randint(2, 9)):
        x, name = random.choice(list(types)[-3:]), f"v{number}"
        alike = random.choice([other for other in types if types[other] == types[x]])
        to = random.choice([HALF, HALF, SINGLE, SINGLE, DOUBLE])
        unary = random.choice(["Transpose", "Identity", "Sigmoid", "Softmax", "Sign"])
        binary = random.choice(["Add", "Mul", "Div", "Max", "MatMul"])
        choices = [("Cast", [x], {"to": to}), (unary, [x], {}), (binary, [x, alike], {})]
        op_type, inputs, attributes = random.choice(choices)
        nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        types[name] = attributes.get("to", types[x])
    outputs = [v for v in list(types)[2:] if v == name or random.random() < 0.2]
    ends = (
        [helper.make_tensor_value_info(v, types[v], [4, 4]) for v in s] for s in ("ab", outputs)
    )
    graph = helper.make_graph(nodes, "g", *ends)
    source = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    assert_converts(source, a=floats(4, 4).astype(np.float16), b=floats(4, 4, seed=1))
