"""Attention runs head by head on long inputs, however it is spelled, and gives the same."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import ort_convert
from ort_convert.passes.optimizing import planes
from tests.passes.optimizing.support import optimized
from tests.support import RELEASE, floats, model, needs, needs_opset, session, tables

QKV = "float[B, H, S, 8] q, float[B, H, T, 8] k, float[B, H, T, 8] v"
SCORES = "kt = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, kt)"
END = "p = Softmax<axis = -1>(a) y = MatMul(p, v)"
NUMBERS = {"zero": np.float32(0), "low": np.float32(-np.inf), "two": np.float32(2)}
SPELLINGS = {
    "additive mask": f"{SCORES} a = Add(s, m) {END}",
    "scale behind the mask": f"{SCORES} b = Add(m, s) a = Div(b, two) {END}",
    "boolean mask": f"{SCORES} f = Less(m, zero) a = Where(f, low, s) {END}",
    "mask expanded to the scores": f"""{SCORES} f = Less(m, zero) n = Shape(s) e = Expand(f, n)
        a = Where(e, low, s) {END}""",
    "capped": f"{SCORES} t = Tanh(s) c = Mul(t, two) a = Add(c, m) {END}",
    "guarded": f"""{SCORES} a = Add(s, m) p = Softmax<axis = -1>(a) n = IsNaN(p)
        w = Where(n, zero, p) y = MatMul(w, v)""",
}


@pytest.fixture(autouse=True)
def short_is_long(monkeypatch):
    monkeypatch.setattr(planes, "LEAST_ROWS", 4)
    monkeypatch.setattr(planes, "LEAST_WORK", 64)


def spelled(body, inputs=f"{QKV}, float[C, G, R, U] m", outputs="float[] y", opset=17, **weights):
    used = {name: number for name, number in NUMBERS.items() if name in body}
    return model(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset=opset, ir=10, **used | weights)


def feeds(batch=2, rows=5, keys=6, mask=None, groups=3):
    hidden = floats(*mask or (batch, 1, rows, keys)) < -0.5
    hidden[..., :1, :] = hidden.shape[-2] > 1  # A whole row is hidden.
    return {
        "q": floats(batch, 3, rows, 8),
        "k": floats(batch, groups, keys, 8, seed=1),
        "v": floats(batch, groups, keys, 8, seed=2),
        "m": np.where(hidden, -np.inf, 0.5).astype(np.float32),
    }


def runs_by_heads(data, feed):
    """The profiler tells which branch has run."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    loaded = onnxruntime.InferenceSession(data, options)
    loaded.run(None, feed)
    events = json.loads(Path(loaded.end_profiling()).read_text())
    return any(event["args"].get("op_name") == "Scan" for event in events)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_at_each_size(name, opset):
    masks = [(2, 1, 1, 6), (1, 3, 5, 6), (1, 1, 5, 1)]
    cases = [
        feeds(),
        feeds(rows=2),
        feeds(batch=0),
        feeds(rows=0),
        feeds(batch=1, mask=(2, 1, 5, 6)),
    ]
    found = optimized(
        spelled(SPELLINGS[name], opset=opset), *cases, *(feeds(mask=m) for m in masks)
    )
    assert found.fired["attend_head_by_head"] == 1


def test_only_a_long_input_takes_the_scan():
    data = ort_convert.dumps(spelled(SPELLINGS["additive mask"]), runtime_version=RELEASE)
    assert runs_by_heads(data, feeds()) and not runs_by_heads(data, feeds(rows=3))


def test_an_empty_mask_takes_no_scan():
    needs("a MatMul that broadcasts 1 to 0", onnxruntime="1.32")
    data = ort_convert.dumps(spelled(SPELLINGS["additive mask"]))
    assert not runs_by_heads(data, feeds(batch=1, mask=(0, 1, 5, 6)))


@pytest.mark.parametrize(("rows", "forms"), [(5, (2, 0)), (3, (0, 0))])
def test_fixed_sizes_need_no_if(rows, forms):
    inputs = QKV.replace("B, H", "2, 3").replace("S", str(rows)).replace("T", "6")
    proto = spelled(SPELLINGS["additive mask"], f"{inputs}, float[2, 1, {rows}, 6] m")
    found = optimized(proto, feeds(rows=rows)).operators
    assert (found["Scan"], found["If"]) == forms


def test_three_axes_with_a_mask_on_four_and_the_weights_returned():
    body = """kt = Transpose<perm = [0, 2, 1]>(k) s = MatMul(q, kt) r = Reshape(s, four)
        b = Add(r, m) a = Reshape(b, three) p = Softmax<axis = -1>(a) y = MatMul(p, v)
        w = Reshape(p, four)"""
    inputs = "float[6, 5, 8] q, float[6, 6, 8] k, float[6, 6, 8] v, float[2, 1, 5, 6] m"
    shapes = {"four": np.array([2, 3, 5, 6]), "three": np.array([6, 5, 6])}
    feed = {x: a if x == "m" else a.reshape(6, -1, 8) for x, a in feeds().items()}
    found = optimized(spelled(body, inputs, "float[] y, float[] w", **shapes), feed)
    assert found.operators["Scan"] == 2


def test_grouped_queries_share_their_keys():
    repeat = "{0}1 = Unsqueeze({0}0, axis) {0}2 = Expand({0}1, grown) {0} = Reshape({0}2, joined)"
    body = f"{repeat.format('k')} {repeat.format('v')} {SPELLINGS['additive mask']}"
    inputs = "float[2, 4, S, 8] q, float[2, 2, 6, 8] k0, float[2, 2, 6, 8] v0, float[6] m"
    sizes = {"axis": [2], "grown": [2, 2, 2, 6, 8], "joined": [2, 4, 6, 8]}
    feed = {"q": floats(2, 4, 5, 8), "k0": floats(2, 2, 6, 8), "m": floats(6)}
    found = optimized(spelled(body, inputs, **sizes), feed | {"v0": floats(2, 2, 6, 8, seed=1)})
    assert found.fired["group_queries"] == 2 and found.fired["attend_head_by_head"] == 1


def test_a_second_conversion_adds_no_third_form():
    first = optimized(spelled(SPELLINGS["additive mask"]))
    second = optimized(ort_convert.loads(first.data, optimized=True), feeds())
    assert second.operators["Softmax"] == first.operators["Softmax"] == 2


def test_attention_inside_an_if():
    body = f"""y = If(c) <then_branch = t () => (float[] o) {{
        {SPELLINGS["additive mask"].replace("y =", "o =")} }},
        else_branch = e () => (float[] u) {{ u = Neg(q) }}>"""
    proto = spelled(body, f"{QKV}, float[C, G, R, U] m, bool c")
    assert optimized(proto, feeds() | {"c": True}).fired["attend_head_by_head"] == 1


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        ("a = CumSum(s, axis)", None),
        ("b = ReduceMean<axes = [1]>(s) a = Add(s, b)", "a ReduceMean reads its scores"),
    ],
)
def test_a_step_across_planes_stops_it(middle, reason):
    proto = spelled(f"{SCORES} {middle} {END}", QKV, **{"axis": np.array(1)} if not reason else {})
    report = ort_convert.to_ort(proto, "m.ort", explain=True)
    assert "attend_head_by_head" not in report.optimizations
    assert [left.reason for left in report.explanation.left] == [reason] * bool(reason)


@pytest.mark.parametrize("middle", ["a = Identity(s)", "a = Add(s, m)"])
def test_attention_between_quantised_layers_says_why_it_stays(middle):
    pair = "{0}1 = QuantizeLinear({0}, step, mid) {0}2 = DequantizeLinear({0}1, step, mid)".format
    body = f"""kt = Transpose<perm = [0, 1, 3, 2]>(k) {pair("q")} {pair("kt")} {pair("v")}
        r = MatMul(q2, kt2) {pair("r")} s = Identity(r2) {middle} {pair("a")}
        p = Softmax<axis = -1>(a2) {pair("p")} o = MatMul(p2, v2) {pair("o")} y = Neg(o2)"""
    proto = spelled(body, step=np.float32(1 / 256), mid=np.uint8(0))
    left = ort_convert.to_ort(proto, "m.ort", explain=True).explanation.left
    (reason,) = (each.reason for each in left if each.rule == "attend_head_by_head")
    assert reason.startswith("its scores are quantised")


FIXED = "float[2, 3, 3, 8] q, float[2, 3, 6, 8] k, float[2, 3, 6, 8] v"


@pytest.mark.parametrize(
    ("middle", "returned", "fires"),
    [
        ("a = Add(s, wide)", "", True),
        ("a = Expand(s, twice)", "", False),
        ("i = Cast<to = 7>(s) a = Cast<to = 1>(i)", "", False),
        ("i = ArgMax<axis = 3>(s) f = Cast<to = 1>(i) a = Add(s, f)", "", False),
        ("t = Tanh(s) r = Reshape(t, five) a = Add(r, s)", "", False),
        ("r = Reshape(s, copying) t = Tanh(r) a = Reshape(t, four)", "", False),
        ("a = Tanh(s)", "w = ArgMax<axis = 3>(p)", False),
        ("a = Tanh(s)", "z = ReduceMax<axes = [3]>(y) w = Mul(p, z)", False),
    ],
)
def test_steps_that_reach_beyond_a_plane(middle, returned, fires, monkeypatch):
    monkeypatch.setattr(planes, "LEAST_ROWS", 3)
    values = {"wide": floats(1, 1, 1, 3, 6), "twice": [2, 2, 3, 3, 6], "five": [2, 1, 3, 3, 6]}
    values |= {"copying": [2, 1, 0, 3, 6], "four": [2, 3, 3, 6]}
    outputs = "float[] y" + f", {'int64' if 'Arg' in returned else 'float'}[] w" * bool(returned)
    body = f"{SCORES} {middle} {END} {returned}"
    proto = spelled(body, FIXED, outputs, **{x: a for x, a in values.items() if x in middle})
    feed = {x: a for x, a in feeds(rows=3).items() if x != "m"}
    assert ("attend_head_by_head" in optimized(proto, feed).fired) == fires


@pytest.mark.parametrize(("shape", "fires"), [("[]", False), ("[1, S, 16]", True)])
def test_the_operator_on_an_unknown_rank_or_one_sequence(shape, fires):
    needs_opset(23)
    body = "y = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x)"
    found = optimized(spelled(body, f"float{shape} x", opset=23), {"x": floats(1, 5, 16)})
    assert ("split_attention_by_heads" in found.fired) == fires


@pytest.mark.parametrize(
    ("groups", "mask", "is_causal"), [*product([3, 1], ["bool", "float"], [0, 1])]
)
def test_the_operator_of_opset_23(groups, mask, is_causal):
    needs("rows that are hidden as a whole", onnxruntime="1.28")
    needs_opset(23)
    keys = f"float[B, {groups}, T, 8]"
    inputs = f"float[B, 3, S, 8] q, {keys} k, {keys} v, {mask}[B, 1, S, T] m"
    proto = spelled(f"y = Attention<is_causal = {is_causal}>(q, k, v, m)", inputs, opset=23)
    cases = [feeds(groups=groups), feeds(groups=groups, rows=2)]
    cases = [feed | {"m": feed["m"] > 0} if mask == "bool" else feed for feed in cases]
    found = optimized(proto, *cases)
    assert found.fired["split_attention_by_heads"] == 1 and runs_by_heads(found.data, cases[0])


def test_the_layer_behind_it_still_multiplies_in_bytes():
    heads = """{0}0 = MatMul(n, w{0}) {0}1 = Reshape({0}0, heads)
        {0} = Transpose<perm = [0, 2, 1, 3]>({0}1)"""
    body = f"""n = LayerNormalization(x, gain) {" ".join(map(heads.format, "qkv"))}
        {SPELLINGS["additive mask"].replace("y =", "o =")} t = Transpose<perm = [0, 2, 1, 3]>(o)
        r = Reshape(t, rows) y = MatMul(r, wo)"""
    weights = {f"w{name}": floats(256, 256, seed=n) / 16 for n, name in enumerate("qkvo")}
    weights |= {"heads": [0, 0, 4, 64], "rows": [0, 0, 256], "gain": np.ones(256, "f")}
    proto = spelled(body, "float[B, S, 256] x, float[B, 1, 1, S] m", **weights)
    report = ort_convert.to_ort(proto, "m.ort", weights="int8", runtime_version=RELEASE)
    assert report.optimizations["attend_head_by_head"] == 1
    assert [weight.rounds_input for weight in report.weights] == [True] * 4
    assert session("m.ort").run(None, {"x": floats(1, 9, 256), "m": floats(1, 1, 1, 9)})[0].any()


def test_only_the_interface_names_the_sizes_of_tokens():
    proto = spelled(f"n = Neg(q) {SPELLINGS['additive mask'].replace('(q,', '(n,')}")
    types = tables(ort_convert.dumps(proto)).graph.types
    assert (types["q"].shape, types["n"].shape) == (("B", "H", "S", 8), (None, None, None, 8))
