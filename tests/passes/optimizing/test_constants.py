"""What is folded beyond single small operators, and what is said of the rest."""

import numpy as np
import pytest

import ort_convert
from ort_convert.passes.optimizing.evaluating import parts
from ort_convert.passes.optimizing.rules import folding
from tests.passes.optimizing.support import optimized
from tests.support import floats, model, session

X = {"x": floats(1)}
WEIGHTS = floats(40, 30, 100)


def warnings_of(proto, **options):
    return ort_convert.to_ort(proto, "m.ort", **options).warnings


@pytest.mark.parametrize(
    "body",
    [
        "n = ReduceL2<axes=[0, 1]>(w) u = Div(w, n) c = Mul(u, row)",
        "s = Mul(w, w) c = ReduceMean<axes=[-1], keepdims=0>(s)",
        "c = ReduceMax<axes=[1]>(w)",
        "m = Less(w, row) c = Where(m, w, row)",
        "c = Clip(w, low)",
        "c = Slice(w, starts, ends, axes, steps)",
        "c = Gather<axis=1>(w, picked)",
        "v = Neg(w) j = Concat<axis=1>(w, v) c = Relu(j)",
        "v = Neg(w) c = Concat<axis=0>(w, v)",
        "a, b = Split<axis=2>(w) c = Add(a, b)",
    ],
)
def test_large_constants_fold_in_parts(body, monkeypatch):
    monkeypatch.setattr(folding, "MOST_IN_MEMORY", 1000)
    monkeypatch.setattr(parts, "PART", 700)
    monkeypatch.setattr("ort_convert.passes.optimizing.budget.MOST_GROWTH", 1 << 20)
    given = {"starts": [3, 7], "ends": [33, -2], "axes": [0, 2], "steps": [4, 3]}
    given |= {"picked": [[29, -30], [4, 4]], "low": np.float32(0.5), "row": floats(100)}
    proto = model(f"g (float[1] x) => (float[] y) {{ {body} y = Add(x, c) }}", w=WEIGHTS, **given)
    assert optimized(proto, X).operators == {"Add": 1}


def test_weight_norm_over_a_large_filter_costs_no_second_copy():
    text = """g (float[1] x) => (float[] y) {
        n = ReduceL2<axes=[0, 1]>(v) u = Div(v, n) w = Mul(u, gain) y = Add(x, w) }"""
    weights = floats(300, 64, 128)
    result = optimized(model(text, v=weights, gain=floats(128)), X)
    assert result.operators == {"Add": 1}
    assert len(result.data) < 1.1 * weights.nbytes


def test_value_that_grows_and_shrinks_again_is_folded():
    text = """g (float[1] x) => (float[] y) {
        h = MatMul(places, up) a = Relu(h) t = MatMul(a, down) y = Add(x, t) }"""
    proto = model(text, places=floats(225, 2), up=floats(2, 512), down=floats(512, 3))
    assert optimized(proto, X).operators == {"Add": 1}


def test_fold_that_would_bloat_the_file_is_left_with_a_warning():
    text = "g (float[1] x) => (float[] y) { [outer] t = MatMul(a, b) y = Max(x, t) }"
    (warning,) = warnings_of(model(text, a=floats(400, 1), b=floats(1, 400)))
    assert 'MatMul "outer"' in warning
    assert "much larger" in warning


def test_operator_without_an_evaluator_is_named():
    text = "g (float[1] x) => (float[] y) { d = Det(a) y = Add(x, d) }"
    (warning,) = warnings_of(model(text, a=floats(3, 3)))
    assert "Det" in warning
    assert "each inference" in warning


def test_compact_constants_are_no_cause_for_a_warning():
    text = """g (float[1] x) => (float[] y) {
        z = ConstantOfShape(size) w = DequantizeLinear(q, s) a = Max(x, z) y = Min(a, w) }"""
    proto = model(text, size=[400, 400], q=np.ones(400, np.int8), s=np.float32(0.3))
    assert warnings_of(proto) == ()


def test_weights_among_the_inputs_become_constants_on_request():
    text = """g (float[1, 4] x, float[4, N] w, float[3] b) => (float[1, 3] y) {
        p = MatMul(x, w) y = Mul(p, b) }"""
    proto = model(text, w=floats(4, 3), b=floats(3))
    (warning,) = warnings_of(proto)
    assert "--constant-weights" in warning
    assert warnings_of(proto, constant_weights=True) == ()
    result = optimized(proto, {"x": floats(1, 4)}, constant_weights=True)
    assert result.operators == {"MatMul": 1}
    assert session(result.data).get_overridable_initializers() == []


@pytest.mark.parametrize("level", ["cpu", "standard"])
@pytest.mark.parametrize("is_equal", [True, False])
def test_table_that_is_stored_again_transposed_is_stored_once(level, is_equal):
    table = floats(500, 64)
    head = table.T.copy()
    head[-1, -1] += not is_equal
    text = """g (int64[1, N] ids) => (float[1, N, 500] y) {
        h = Gather(table, ids) y = MatMul(h, head) }"""
    proto = model(text, table=table, head=head)
    result = optimized(proto, {"ids": np.int64([[0, 499, 7]])}, level=level)
    assert (len(result.data) < 1.1 * table.nbytes) == is_equal
