"""What must hold whichever rule fires: the interface, subgraphs, size and loading."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import ort_convert
from ort_convert.graph.streams.source import Source
from ort_convert.passes.optimizing import RULES
from ort_convert.passes.rewriting.reasons import Cause
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.to_ort import encode
from tests.passes.optimizing.support import optimized
from tests.support import floats, model, save, session, tables

X = {"x": floats(2)}
CHOICES = [{**X, "c": True}, {**X, "c": False}]


def choosing(then, otherwise="q = Abs(x)", before="", condition="c", **weights):
    text = f"""g (bool c, float[2] x) => (float[] y) {{ {before} y = If({condition}) <
        then_branch = a () => (float[] p) {{ {then} }},
        else_branch = b () => (float[] q) {{ {otherwise} }}> }}"""
    return model(text, **weights)


def test_outputs_that_are_inputs_constants_or_listed_twice():
    text = """g (float[2] x) => (float[2] x, float[2] y, float[2] y, float[K] a, float[2] b,
        float[2] w) { t = Neg(x) y = Identity(t) a = Neg(w) b = Neg(w) }"""
    found = optimized(model(text, w=floats(2)), X)
    assert found.operators == {"Neg": 1}
    assert tables(found.data).graph.outputs == ["x", "y", "y", "a", "b", "w"]


@pytest.mark.parametrize(("ir", "left"), [(3, {"Add": 1}), (4, {"Add": 1, "Neg": 1})])
def test_initializer_among_the_inputs_is_constant_only_before_ir_4(ir, left):
    text = "g (float[2] x, float[2] w, float[2] idle) => (float[2] y) { t = Neg(w) y = Add(x, t) }"
    proto = model(text, 9, ir, w=floats(2), idle=floats(2))
    found = optimized(proto, X)
    assert found.operators == left
    names = [value.name for value in session(found.data).get_overridable_initializers()]
    assert names == ([] if ir == 3 else ["w", "idle"])


def test_subgraph_returns_constants_and_captures():
    proto = choosing("p = Neg(w)", "q = Identity(t)", "t = Identity(x)", w=floats(2))
    assert optimized(proto, *CHOICES).operators == {"If": 1, "Identity": 1}


@pytest.mark.parametrize(
    "then", ["p = Identity(x)", "p = Neg(w)", "p = Constant<value_float=1.0>()"]
)
def test_inlined_branch_that_computes_nothing(then):
    proto = choosing(then, condition="yes", yes=True, w=floats(2))
    assert "If" not in optimized(proto, *CHOICES).operators


def test_inlined_branches_keep_their_equal_names_apart():
    text = """g (float[2] x) => (float[2] y) { t = local.F(x) y = local.F(t) }
        <domain: "local", opset_import: ["": 17]> F (x) => (y) {
            c = Constant<value = bool {1}>()
            y = If(c) <then_branch = a () => (float[2] p) { [one] t = Sin(x) [two] p = Add(t, x) },
                       else_branch = b () => (float[2] q) { q = Abs(x) }> }"""
    assert optimized(model(text), X).operators == {"Sin": 2, "Add": 2}


def test_capture_is_not_redirected_to_a_name_that_the_body_takes():
    text = """g (float[2] x) => (float[2] y) { t = Identity(x) u = Neg(x) y = Loop(n, yes, u) <
        body = b (int64 i, bool c, float[2] x) => (bool d, float[2] z) {
            d = Identity(c) z = Sub(t, x) }> }"""
    optimized(model(text, n=3, yes=True), X)


def test_loop_returns_its_counter_and_constants():
    text = """g (float[2] x) => (float[2] y, int64[3] steps, float[3, 2] each) {
        y, steps, each = Loop(n, yes, x) <
            body = b (int64 i, bool c, float[2] s) => (bool d, float[2] z, int64 j, float[2] k) {
                d = And(yes, yes) z = Mul(s, one) j = Add(i, zero) k = Neg(w) }> }"""
    proto = model(text, n=3, yes=True, zero=0, one=np.float32(1), w=floats(2))
    assert optimized(proto, X).operators == {"Loop": 1, "Identity": 2}


def test_equal_branches_that_draw_numbers_stay_apart():
    branch = """If(c) <then_branch = a () => (float[2] p) { p = RandomNormalLike(x) },
        else_branch = b () => (float[2] q) { q = Abs(x) }>"""
    text = f"g (bool c, float[2] x) => (float[2] y) {{ s = {branch} t = {branch} y = Sub(s, t) }}"
    assert optimized(model(text)).operators["RandomNormalLike"] == 2


def test_long_concat_keeps_its_order():
    body = " ".join(f"a{n} = {('Identity', 'Neg', 'Abs')[n % 3]}(x)" for n in range(90))
    parts = ", ".join(f"a{n % 90}" for n in range(0, 700, 7))
    proto = model(f"g (float[2] x) => (float[] y) {{ {body} y = Concat<axis=0>({parts}) }}")
    assert optimized(proto, X).operators == {"Neg": 1, "Abs": 1, "Concat": 1}


def test_sequences_pass_through():
    text = """g (float[2] x) => (float[] y) { s = SequenceConstruct(x, x) t = Identity(s)
        u = SequenceConstruct(x, x) a = SequenceInsert(t, w) b = SequenceErase(u)
        p = ConcatFromSequence<axis=0>(a) q = ConcatFromSequence<axis=0>(b)
        y = Concat<axis=0>(p, q) }"""
    found = optimized(model(text, w=floats(2, seed=1)), X).operators
    assert (found["SequenceConstruct"], found["Identity"]) == (1, 0)


def test_sparse_initializers():
    proto = model("g (float[2] x) => (float[2] y) { t = Identity(w) u = Neg(t) y = Add(x, u) }")
    for name in ("w", "idle"):
        parts = (
            numpy_helper.from_array(np.float32([3]), name),
            numpy_helper.from_array(np.int64([1])),
        )
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    assert "Identity" not in optimized(proto, X).operators


def test_unknown_operators_are_neither_merged_nor_folded():
    text = """g (float[2] x) => (float[2] y) <float[] a, float[] b> {
        a = local.Draw(w) b = local.Draw(w) t = Identity(a) u = Transpose(b) y = Sum(x, t, u) }"""
    found = ort_convert.dumps(model(text, w=floats(2)), optimize="cpu", allow_unsupported=True)
    assert [node.operation.op_type for node in tables(found).graph.nodes].count("Draw") == 2


@pytest.mark.parametrize(
    "then",
    [
        "e = Expand(three, size) p = Add(x, e)",
        "p = Squeeze(x, size)",
        "z = Sub(size, size) i = Cast<to=7>(x) d = Div(i, z) p = Cast<to=1>(d)",
    ],
)
def test_branch_that_folding_shows_to_fail_still_loads(then):
    before = "size = Cast<to=7>(three) n = Neg(w) x = Add(input, n)"
    proto = choosing(then, before=before, three=np.float32([3]), w=floats(2))
    proto.graph.input[1].name = "input"
    proto.graph.node.extend([helper.make_node("Abs", ["w"], ["a"])])
    proto.graph.node.extend([helper.make_node("Mul", ["y", "a"], ["z"])])
    proto.graph.output[0].name = "z"
    found = optimized(proto, {"input": floats(2), "c": False})
    assert found.fired == {"fold_constants": 1}  # The Abs behind the branch.
    (warning,) = ort_convert.to_ort(save(proto), optimize="cpu").warnings
    assert "not optimised" in warning


def test_layers_before_a_failing_branch_are_optimised():
    before = "size = Cast<to=7>(three) m = MatMul(x, w) h = Mul(m, two)"
    weights = {"three": np.float32([3]), "w": floats(2, 2), "two": np.float32(2)}
    proto = choosing("p = Squeeze(h, size)", "q = Abs(h)", before, **weights)
    assert "Mul" not in optimized(proto, CHOICES[1]).operators


def test_a_budget_ends_rules_that_undo_each_other(monkeypatch):
    def swap(g, node):
        return g.replace(g.Add(*node.inputs[::-1]))

    monkeypatch.setitem(
        RULES, "swap", RULES["remove_no_op"]._replace(name="swap", labels=("Add",), function=swap)
    )
    proto = model("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=floats(2))
    assert optimized(proto, X).operators == {"Add": 1}
    (warning,) = ort_convert.to_ort(save(proto), optimize="cpu").warnings
    assert "undoing each other: swap" in warning


def test_a_rule_that_gives_up_keeps_its_reason():
    text = "g (float[1] x) => (float[99999] y) { [wide] e = Expand(w, size) y = Add(x, e) }"
    source = Source.of_bytes(model(text, w=floats(1), size=np.int64([99999])).SerializeToString())
    with encode(source, Options(explain=True)) as encoded:
        (left,) = encoded.lowered.left
    assert (left.rule, left.node.name, left.cause) == ("fold_constants", "wide", Cause.STORAGE)
    assert left.reason == "the result is much larger than its inputs"


def size(proto):
    return len(ort_convert.dumps(proto, optimize="cpu", supplement=False))


def test_equal_weights_are_stored_once():
    text = "g (float[N, 99] x) => (float[N, 99] y) { t = MatMul(x, a) u = Sin(t) y = MatMul(u, b) }"
    assert size(model(text, a=floats(99, 99), b=floats(99, 99))) < 1.1 * floats(99, 99).nbytes


def test_views_of_one_constant_are_not_each_stored():
    weights, steps = floats(200, 200), ("Neg", "Abs", "Floor", "Ceil")
    body = " ".join(f"v{op} = Flatten(w) {op}ed = {op}(v{op})" for op in steps)
    text = f"g (float[1] x) => (float[] y) {{ {body} y = Sum(x, w, {'ed, '.join(steps)}ed) }}"
    assert size(model(text, w=weights)) < 1.1 * weights.nbytes


def test_constant_that_both_branches_read_is_not_stored_for_each():
    weights = floats(20000, 2)
    proto = choosing("t = Neg(w) p = Add(t, x)", "q = Mul(w, x)", "v = Max(w, x)", w=weights)
    proto.graph.output.append(helper.make_tensor_value_info("v", 1, None))
    assert size(proto) < 1.1 * weights.nbytes


def test_doubling_constants_stop_growing():
    body = " ".join(f"c{n + 1} = Concat<axis=0>(c{n}, c{n})" for n in range(28))
    assert size(model(f"g () => (float[] c28) {{ {body} }}", c0=floats(2))) < 200_000


def test_empty_result_of_vast_repeats():
    proto = model("g () => (float[] y) { y = Tile(w, n) }", w=floats(4, 4), n=[2**40, 0])
    assert size(proto) < 5000
