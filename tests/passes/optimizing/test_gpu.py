"""The rules for WebGPU. Such a file also runs on the CPU, where it is held to its source."""

from itertools import product

import numpy as np
import pytest

from tests.passes.optimizing.support import optimized
from tests.support import floats, model, needs, needs_opset

X = "float[B, S, 16] x"
W = {name: floats(16, 16, seed=n) for n, name in enumerate("abc")}
W |= {name: floats(16, seed=n) for n, name in enumerate("stu")}
SHAPES = [(2, 3, 16), (0, 3, 16), (2, 0, 16)]
SIBLINGS = "m = MatMul(x0, a) q = Add(m, s) n = MatMul(x0, b) k = Add(n, t) o = MatMul(x0, c)"


def for_gpu(text, *feeds, opset=18, tolerance=1e-5, **weights):
    needs("a file for WebGPU", onnxruntime="1.32")
    needs_opset(opset)
    used = {name: w for name, w in W.items() if f"{name})" in text or f" {name}," in text}
    proto = model(text, opset=opset, ir=10, **used | weights)
    return optimized(proto, *feeds, provider="webgpu", tolerance=tolerance)


def on_rows(body, **options):
    feeds = ({"x": floats(*shape)} for shape in SHAPES)
    return for_gpu(f"g ({X}) => (float[] y) {{ x0 = Abs(x) {body} }}", *feeds, **options)


@pytest.mark.parametrize(
    ("rule", "body", "fires"),
    [
        ("add_within_product", "m = MatMul(x0, a) y = Add(m, s)", True),
        ("add_within_product", "m = MatMul(x0, a) y = Add(x, m)", True),
        ("add_within_product", "m = MatMul(x0, a) n = Add(m, s) y = Mul(m, n)", False),
        ("add_within_product", "m = MatMul(x0, a) n = ReduceSum(x) y = Add(m, n)", False),
        ("add_within_norm", "n = Add(x0, x) y = LayerNormalization(n, s, t)", True),
        ("add_within_norm", "m = Add(x0, u) n = Add(x, m) y = LayerNormalization(n, s)", True),
        (
            "add_within_norm",
            "n = Add(x0, x) m = Neg(n) o = LayerNormalization(n, s) y = Mul(m, o)",
            True,
        ),
        ("add_within_norm", "m = ReduceSum(x) n = Add(x0, m) y = LayerNormalization(n, s)", False),
        ("add_within_gelu", "n = Add(x0, s) y = com.microsoft.Gelu(n)", True),
        ("add_within_gelu", "n = Add(x0, x) y = com.microsoft.Gelu(n)", False),
        ("merge_sibling_products", f"{SIBLINGS} v = Add(o, u) y = Max(q, k, v)", True),
        ("merge_sibling_products", f"{SIBLINGS} y = Max(q, k, o)", False),
        ("spell_out_log_softmax", "y = LogSoftmax(x0)", True),
    ],
)
def test_a_rule_fires_or_stops(rule, body, fires):
    assert (rule in on_rows(body).fired) == fires


def test_an_old_opset_keeps_its_bias_apart_where_sizes_are_open():
    assert "add_within_product" not in on_rows("m = MatMul(x0, a) y = Add(m, s)", opset=12).fired


@pytest.mark.parametrize(("last", "fires"), [([0, 0, 2, 8], True), ([0, 0, 4, 4], False)])
def test_heads_are_transposed_together(last, fires):
    body = f"""{SIBLINGS} v = Add(o, u) q1 = Reshape(q, heads) k1 = Reshape(k, heads)
        v1 = Reshape(v, last) y = Transpose<perm = [0, 2, 1, 3]>(q1)
        z = Transpose<perm = [0, 2, 3, 1]>(k1) w = Transpose<perm = [0, 2, 1, 3]>(v1)"""
    text = f"g ({X}) => (float[] y, float[] z, float[] w) {{ x0 = Abs(x) {body} }}"
    feeds = ({"x": floats(*shape)} for shape in SHAPES)
    found = for_gpu(text, *feeds, heads=np.array([0, 0, 2, 8]), last=np.array(last))
    assert found.operators["Transpose"] == (2 if fires else 3)


@pytest.mark.parametrize(("bound", "fires"), [(1, True), (2**40, False)])
def test_flags_are_compared_in_int32(bound, fires):
    text = """g (float[4] x) => (float[] y) {
        f = Greater(x, zero) i = Cast<to = 7>(f) e = Less(i, bound) y = Where(e, x, zero) }"""
    found = for_gpu(text, {"x": floats(4)}, zero=np.float32(0), bound=np.int64(bound))
    assert (found.operators["MemcpyToHost"] == 0) == fires


@pytest.mark.parametrize(("stated", "size"), [(3, 3), ("N", 0)])
def test_only_a_filled_tensor_is_reduced_in_int32(stated, size):
    text = f"g (int32[{stated}] x) => (int64[] y) {{ i = Cast<to = 7>(x) y = ReduceMax(i) }}"
    found = for_gpu(text, {"x": np.ones(size, np.int32)})
    assert ("compute_in_int32" in found.fired) == bool(size)


@pytest.mark.parametrize(
    ("groups", "mask", "is_causal", "past"),
    [*product([4, 2], [None, "bool", "float"], [0, 1], [0, 3])],
)
def test_the_attention_operator_stays_on_the_gpu(groups, mask, is_causal, past):
    keys = f"float[2, {groups}, 5, 8]"
    feeds = {"q": floats(2, 4, 5, 8), "k": floats(2, groups, 5, 8, seed=1)}
    feeds["v"], inputs, extra = floats(2, groups, 5, 8, seed=2), "", ", "
    if mask:
        seen = floats(2, 1, 5, 5 + past) > -0.5
        seen[0, 0, 2] = False  # This row is hidden as a whole.
        feeds["m"] = seen if mask == "bool" else np.where(seen, 0.5, -np.inf).astype("f")
        inputs, extra = f", {mask}[2, 1, 5, {5 + past}] m", ", m"
    if past:
        feeds["p"] = floats(2, groups, past, 8)
        inputs, extra = f"{inputs}, float[2, {groups}, {past}, 8] p", f"{extra}, p, p"
    results = "y, y1, y2" if past else "y"
    text = f"""g (float[2, 4, 5, 8] q, {keys} k, {keys} v{inputs})
        => (float[] {results.replace(", ", ", float[] ")}) {{
        {results} = Attention<is_causal = {is_causal}>(q, k, v{extra.rstrip(", ")}) }}"""
    found = for_gpu(text, feeds, opset=23)
    assert not found.operators["Attention"] and not found.operators["MemcpyToHost"]


def test_attention_with_a_cap_is_left_to_the_cpu():
    text = """g (float[1, 2, 5, 8] q) => (float[] y) {
        n = Neg(q) y = Attention<softcap = 2.0>(n, n, n) }"""
    found = for_gpu(text, {"q": floats(1, 2, 5, 8)}, opset=23)
    assert found.operators["Attention"] == found.operators["MemcpyToHost"] == 1


def test_one_causal_query_with_several_new_keys_is_left_to_the_cpu():
    text = """g (float[1, 2, 1, 8] q, float[1, 2, 3, 8] k) => (float[] y, float[] p, float[] r) {
        y, p, r = Attention<is_causal = 1>(q, k, k, , k, k) }"""
    found = for_gpu(text, {"q": floats(1, 2, 1, 8), "k": floats(1, 2, 3, 8)}, opset=23)
    assert found.operators["Attention"] == 1
