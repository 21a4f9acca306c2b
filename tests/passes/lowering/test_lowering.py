"""Constants, order, functions, wiring and shapes, each against the runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper

import ort_convert
from ort_convert.graph.value_types import TensorType
from ort_convert.target.shapes.symbols import without_symbols
from tests.support import assert_converts, branching, floats, model, op_types, run, session, tables

STANDARD_IMPORTS = {"": 17, "com.microsoft": 1, "com.ms.internal.nhwc": 17}
X = floats(2)
LOCAL = '<domain: "local", opset_import: ["": 17, "local": 1]>'


def test_constants_of_every_form_become_initializers():
    source = model(
        """g () => (float a, float[2] b, int64 c, int64[2] d, string e,
                string[2] f, int32[1] h, float[3] s) {
            a = Constant<value_float = -0.0>()
            b = Constant<value_floats = [1.0, 2.0]>()
            c = Constant<value_int = -7>()
            d = Constant<value_ints = [1, 2]>()
            e = Constant<value_string = "é">()
            f = Constant<value_strings = ["a", ""]>()
            h = Constant<value = int32[1] {3}>()
            s = Neg(sparse)
        }"""
    )
    parts = helper.make_tensor("v", 1, [1], [4.0]), helper.make_tensor("i", 7, [1], [2])
    sparse = helper.make_node(
        "Constant", [], ["sparse"], sparse_value=helper.make_sparse_tensor(*parts, [3])
    )
    source.graph.node.insert(0, sparse)
    graph = assert_converts(source).graph
    assert op_types(graph) == ["Neg"]
    assert graph.constant_names == [*"abcdefh", "sparse"]


def test_unsorted_nodes_and_the_other_spelling_of_the_domain():
    source = model("g (float[2] x) => (float[2] y) { y = Neg(h) h = Relu(x) }")
    source.graph.node[0].domain = source.opset_import[0].domain = "ai.onnx"
    stored = assert_converts(source, x=X)
    assert [n.operation.identifier for n in stored.graph.nodes] == [":Relu:14", ":Neg:13"]
    assert stored.opsets == STANDARD_IMPORTS


def test_wiring_of_captured_values():
    stored = assert_converts(branching(), c=True, x=X)
    double, choose = stored.graph.nodes
    assert (choose.implicit_inputs, choose.input_arg_counts) == (["d", "x"], (1,))
    assert stored.graph.input_edges == {0: [], 1: [double.number, 0, 1]}
    assert stored.graph.output_edges == {0: [choose.number, 0, 1], 1: []}
    (leak,) = choose.operation.get("then_branch").nodes
    assert leak.operation.get("alpha") == np.float32(0.01)
    assert stored.resolver[":If:16"] == {"B": [(0, 0)], "V": [(1, 0)]}


def test_omitted_and_variadic_inputs_are_counted():
    text = (
        'g (float[2] x, float m) => (float[6] y) { c = Clip(x, "", m) '
        "y = Concat<axis = 0>(c, c, x) }"
    )
    graph = assert_converts(model(text), x=X, m=np.float32(0)).graph
    assert [node.input_arg_counts for node in graph.nodes] == [(1, 1, 1), (3,)]
    assert graph.has_empty_name


def test_a_branch_that_returns_an_outer_value_gets_an_identity():
    source = branching()
    branch = source.graph.node[1].attribute[0].g
    branch.ClearField("node")
    branch.output[0].name = "d"
    np.testing.assert_equal(run(ort_convert.dumps(source, optimize=None), c=True, x=X), [X + X])


def test_a_branch_may_use_a_name_that_the_outer_graph_defines_later():
    source = branching()
    source.graph.node.append(helper.make_node("Constant", [], ["a"], value_float=1.0))
    np.testing.assert_equal(
        run(ort_convert.dumps(source, optimize=None), c=True, x=abs(X)), [2 * abs(X)]
    )


def test_nested_functions_with_references_defaults_and_overloads():
    source = model(
        f"""g (float[2] x) => (float[2] a, float[2] b, float[2] c) {{
            a = local.outer(x)
            b = local.outer<slope = 0.5>(x)
            c = local.inner:negated(x)
        }}
        {LOCAL} outer <slope: float = 0.25> (p) => (q)
            {{ t = Neg(p) q = local.inner<k: float = @slope>(t) }}
        {LOCAL} inner <k> (p) => (q) {{ t = Abs(p) u = Neg(t) q = LeakyRelu<alpha: float = @k>(u) }}
        <domain: "local", overload: "negated", opset_import: ["": 17]>
        inner (p) => (q) {{ q = Neg(p) }}""",
        ir=10,
    )
    data = ort_convert.dumps(source, optimize=None)
    np.testing.assert_equal(run(data, x=X), [-abs(X) / 4, -abs(X) / 2, -X])
    assert tables(data).opsets == STANDARD_IMPORTS


def test_inlined_copies_of_a_constant_share_one_payload():
    source = model(
        f"""g (float[1] x) => (float[N] y) {{ h = local.f(x) y = local.f(h) }}
        {LOCAL} f (p) => (q) {{ k = Constant<value = float[1] {{0}}>() q = Add(p, k) }}"""
    )
    source.functions[0].node[0].attribute[0].t.CopyFrom(
        onnx.numpy_helper.from_array(floats(25_000))
    )
    assert_converts(source, x=X[:1])
    assert len(ort_convert.dumps(source, optimize=None)) < 105_000


def test_operators_without_a_kernel_are_inlined():
    source = model("g (float[2] x) => (float[2] y, float[2] z) { y = Mish(x) z = Softmax(x) }", 18)
    assert op_types(assert_converts(source, x=X).graph) == ["Softplus", "Tanh", "Mul", "Softmax"]


@pytest.mark.parametrize("opset", [None, 15, 21])
def test_a_body_from_another_domain_goes_by_the_default_opset(opset):
    if not onnx.defs.has("FlexAttention", "ai.onnx.preview"):
        pytest.skip("needs a newer onnx for FlexAttention")
    source = model(
        """g (float[1, 2, 3, 4] q, float[1, 2, 5, 4] k) => (float[1, 2, 3, 4] y) {
            y = ai.onnx.preview.FlexAttention(q, k, k)
        }"""
    )
    imports = {"ai.onnx.preview": 1} | ({"": opset} if opset else {})
    del source.opset_import[:]
    source.opset_import.extend(helper.make_opsetid(*entry) for entry in imports.items())
    q, k = floats(1, 2, 3, 4), floats(1, 2, 5, 4)
    scores = np.exp(q @ k.swapaxes(2, 3) / 2)
    (y,) = run(ort_convert.dumps(source, optimize=None), q=q, k=k)
    np.testing.assert_allclose(y, scores / scores.sum(-1, keepdims=True) @ k, atol=1e-5)


def test_function_with_a_graph_attribute():
    source = model(
        """g (float[2] x) => (float[4] y) {
            s = SequenceConstruct(x, x)
            t = SequenceMap<body = b (float[2] e) => (float[2] r) { r = Mul(e, x) }>(s)
            y = ConcatFromSequence<axis = 0>(t)
        }"""
    )
    assert "Loop" in op_types(assert_converts(source, x=X).graph)


@pytest.mark.parametrize("ir", [3, 8])
def test_an_initializer_among_the_inputs_is_constant_before_ir_4_only(ir):
    text = "g (float[6] x, int64[2] s) => (float[?, ?] y) { h = Reshape(x, s) y = Neg(h) }"
    graph = assert_converts(model(text, 9, ir, s=[2, 3]), x=floats(6)).graph
    assert (graph.types["h"].shape == (2, 3)) == (ir == 3)


def test_wrong_annotations_are_not_stored():
    source = model("g (float[N, 2] x) => (float[7, 7] y) <float[5] h> { h = Relu(x) y = Neg(h) }")
    types = assert_converts(source, x=floats(3, 2)).graph.types
    assert types["h"] == types["y"] == TensorType(1, ("N", 2))


def test_minus_one_is_an_unknown_size():
    source = model("g (float[-1] a, float[-1] b) => (float[?] y) { y = Concat<axis = 0>(a, b) }")
    assert assert_converts(source, a=X, b=floats(3)).graph.types["a"].shape == (None,)


@pytest.mark.parametrize(("step", "shape"), [("Concat<axis = 0>(v, v)", (None,)), ("Neg(v)", (2,))])
@pytest.mark.parametrize("count", [0, 3])
def test_a_carried_shape_is_stored_only_if_it_holds(step, shape, count):
    source = model(
        f"""g (int64 n, float[2] x) => (float[?] y, float[?, 1] sums) {{
            y, sums = Loop(n, "", x) <body = b (int64 i, bool c, float[2] v)
                => (bool go, float[?] w, float[1] s) {{
                go = Identity(c)
                w = {step}
                s = ReduceSum(v)
            }}>
        }}"""
    )
    (loop,) = assert_converts(source, n=count, x=X).graph.nodes
    assert without_symbols(loop.operation.get("body").types["v"]).shape == shape


def test_a_loop_condition_keeps_the_rank_that_it_has_outside():
    source = model(
        """g (int64 n, bool[1] c, float[2] x) => (float[2] y) {
            y = Loop(n, c, x) <body = b (int64 i, bool[] k, float[2] v) => (bool[] go, float[2] w) {
                go = Identity(k)
                w = Add(v, v)
            }>
        }"""
    )
    assert_converts(source, n=2, c=[True], x=X)


def test_the_layout_pass_of_a_default_session_finds_its_domain():
    source = model(
        "g (uint8[1, 2, 4, 4] x) => (uint8[1, 3, 4, 4] y) "
        "{ y = QLinearConv(x, s, z, w, s, z, s, z) }",
        s=np.float32(0.1),
        z=np.uint8(1),
        w=np.full((3, 2, 1, 1), 2, np.uint8),
    )
    x = np.arange(32, dtype=np.uint8).reshape(1, 2, 4, 4)
    outputs = session(ort_convert.dumps(source, optimize=None), optimize=True).run(None, {"x": x})
    np.testing.assert_equal(outputs, run(source, x=x))


def test_scan_along_another_axis():
    source = model(
        """g (float[2] start, float[2, 5] x) => (float[2] last, float[2, 5] y) {
            last, y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1],
                scan_output_axes = [-1],
                body = b (float[] s, float[] e) => (float[] t, float[] o)
                    { t = Add(s, e) o = Neg(t) }>
        }"""
    )
    (scan,) = assert_converts(source, start=X, x=floats(2, 5)).graph.nodes
    assert scan.operation.get("body").types["o"].shape == (2,)


def test_each_consumer_gets_its_own_dequantize_node():
    text = (
        "g (uint8[2] q) => (float[2] a, float[2] b) { d = DequantizeLinear(q, s) a = Neg(d) "
        "b = Add(d, d) }"
    )
    graph = assert_converts(model(text, s=np.float32(0.5)), q=np.uint8([1, 2])).graph
    assert op_types(graph).count("DequantizeLinear") == 3


def test_types_pass_through_the_runtimes_own_operators():
    source = model(
        """g (float[1, 2, 4] x, uint8[2, 2] q) => (float[1, 2, 4] y, float[2, 2] z) {
            n, mean = com.microsoft.SkipLayerNormalization(x, x, gamma)
            h = com.microsoft.FastGelu(n)
            y = Neg(h)
            p = com.microsoft.QGemm(q, s, zero, q, s, zero)
            z = Neg(p)
        }""",
        gamma=floats(4),
        s=np.float32(0.5),
        zero=np.uint8(1),
    )
    types = assert_converts(source, x=floats(1, 2, 4), q=np.uint8([[1, 2], [3, 4]])).graph.types
    assert types["mean"] == TensorType(1)
    assert (types["h"], types["p"]) == (TensorType(1, (1, 2, 4)), TensorType(1, (2, 2)))


def test_stft_of_a_signal_without_its_last_axis():
    source = model(
        'g (float[1, 64] x) => (float[1, 13, 9, 2] y) { y = STFT(x, step, "", size) }',
        step=4,
        size=16,
    )
    assert_converts(source, x=floats(1, 64))
    onnx.checker.check_model(
        ort_convert.loads(ort_convert.dumps(source, supplement=False, optimize=None)), True
    )


def test_tree_ensemble_is_stored_once():
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    x = floats(300, 6)
    forest = RandomForestClassifier(20, random_state=0).fit(x, (x[:, 0] > x[:, 1]).astype(int))
    source = to_onnx(forest, x[:1])
    assert_converts(source, X=x[:20])
    supplement = len(ort_convert.dumps(source, optimize=None)) - len(
        ort_convert.dumps(source, supplement=False, optimize=None)
    )
    assert supplement < source.ByteSize() / 3  # Node modes are strings too short to be worth a cut.


@pytest.mark.parametrize(
    ("x", "attribute", "expected"),
    [
        ("float[2, N]", "", TensorType(1, (2, "N"))),
        ("double[3]", "<dtype = 7>", TensorType(7, (3,))),
        ("float[]", "<dtype = 9>", TensorType(9, None)),
    ],
)
def test_bernoulli_types(x, attribute, expected):
    source = model(f"g ({x} x) => (int64[?] y) {{ b = Bernoulli{attribute}(x) y = Shape(b) }}")
    assert ort_convert.validate(source).ok
    assert tables(ort_convert.dumps(source, optimize=None)).graph.types["b"] == expected


def test_bernoulli_of_a_sequence_is_an_error():
    source = model("g (seq(float[2]) x) => (float[2] y) { y = Bernoulli(x) }")
    (problem,) = ort_convert.validate(source).problems
    assert "does not take the type seq(tensor(float))" in problem.message
    with pytest.raises(ort_convert.InvalidModelError, match="Bernoulli"):
        ort_convert.dumps(source, optimize=None)
