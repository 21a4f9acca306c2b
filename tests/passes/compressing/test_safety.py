"""--weights on layers that plain rounding would ruin, or would shrink for nothing."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ort_convert
from ort_convert import UnsupportedModelError
from tests.passes.compressing.support import LAYER, W, error, shrunk
from tests.support import floats, model, needs, op_types, run, tables

LIMITS = {"int8": 0.03, "int4": 0.2, "float16": 0.002}
FRONTS = {
    "none": "h = Identity(x)",
    "scaler": "c = Sub(x, mean) h = Div(c, spread)",
    "scale and shift": "c = Mul(x, inverse) h = Add(c, shift)",
    "norm": "h = LayerNormalization(x, ones)",
    "norm with a huge gain": "h = LayerNormalization(x, spread)",
}
LAYERS = {
    "MatMul": "y = MatMul(h, w)",
    "Gemm": "t = Transpose(w) y = Gemm<transB=1>(h, t)",
    "Einsum": 'y = Einsum<equation="nk,km->nm">(h, w)',
}


def operators():
    with open("small.ort", "rb") as file:
        return op_types(tables(file.read()).graph)


@given(
    front=st.sampled_from(list(FRONTS)),
    layer=st.sampled_from(list(LAYERS)),
    form=st.sampled_from(list(LIMITS)),
    rows=st.sampled_from([2, 7, 20, 80]),
    is_open=st.booleans(),
    decades=st.sampled_from([0, 2, 3]),
    spoiler=st.sampled_from([np.nan, np.inf, -np.inf, 1e15, 0]),
    seed=st.integers(0, 99),
)
def test_uneven_channels_and_bad_rows_do_no_harm(
    front, layer, form, rows, is_open, decades, spoiler, seed
):
    random = np.random.default_rng(seed)
    spread = np.float32(10 ** random.uniform(-decades / 2, decades / 2, 128))
    mean = np.float32(spread * random.normal(0, 3, 128))
    x, w = floats(rows, 128, seed=seed), floats(128, 160, seed=seed + 1)
    if "scale" in front:
        x = x * spread + mean
    elif front == "none":
        x = x * spread
    if front in ("none", "norm with a huge gain"):
        w[spread.argmax()] = 0  # The largest channel adds nothing, and so must cost nothing.
    constants = {"mean": mean, "spread": spread, "inverse": 1 / spread, "shift": -mean / spread}
    text = f"g (float[{'N' if is_open else rows}, 128] x) => (float[] y) {{ %s %s }}"
    proto = model(text % (FRONTS[front], LAYERS[layer]), w=w, ones=np.ones(128, "f"), **constants)
    shrunk(proto, form)
    assert error(proto, {"x": x}) < LIMITS[form]

    spoilt = x.copy()
    spoilt[0, 3 if spoiler else slice(None)] = spoiler
    (clean,), (actual,), (expected,) = (
        run(file, x=feed)
        for file, feed in [("small.ort", x), ("small.ort", spoilt), (proto, spoilt)]
    )
    np.testing.assert_array_equal(actual[1:], clean[1:])
    assert np.isfinite(actual[0]).all() == np.isfinite(expected[0]).all()


@pytest.mark.parametrize("opset", [17, 21, 23])
def test_integer_products_need_no_named_release(opset):
    needs("opset 23", onnx="1.18")
    text = "g (float[N, 256] x) => (float[] y) { h = LayerNormalization(x, ones) y = MatMul(h, w) }"
    proto = model(text, opset, w=W, ones=np.ones(256, "f"))
    assert ort_convert.to_ort(proto, "small.ort", weights="int8").weights[0].rounds_input


@pytest.mark.parametrize(("front", "rounds"), [("norm", True), ("norm with a huge gain", False)])
def test_an_input_is_rounded_only_behind_an_even_norm(front, rounds):
    text = f"g (float[N, 256] x) => (float[] y) {{ {FRONTS[front]} y = MatMul(h, w) }}"
    gains = {"ones": np.ones(256, "f"), "spread": np.float32([500] + [1] * 255)}
    assert shrunk(model(text, w=W, **gains)).weights[0].rounds_input == rounds


BANK = np.maximum(0, 1 - abs(np.arange(257)[:, None] - 3.0 * np.arange(80)) / 3).astype("f")
SMALL = np.float32(10 ** np.linspace(-7, 0, 4096)).reshape(64, 64)
LARGE = floats(64, 64) * 1000


@pytest.mark.parametrize("form", LIMITS)
@pytest.mark.parametrize(
    ("nodes", "w", "reason"),
    [
        ("p = Mul(x, x) y = MatMul(p, w)", BANK, "filterbank"),
        ("h = MatMul(x, w) p = Mul(h, h) t = Transpose(p) y = Log(t)", W, "logarithm"),
        ("r = Gather(w, i) t = Tanh(x) y = Div(t, r)", SMALL, "division"),
        ("r = Gather(w, i) s = Sqrt(r) y = Mul(x, s)", SMALL, "root"),
        ('a = Einsum<equation="nk,km->nm">(x, w) t = Transpose(a) y = Cos(t)', LARGE, "angles"),
        ("r = Gather(w, i) y = Sub(x, r)", LARGE, "offset"),
    ],
)
def test_numbers_that_were_not_trained_stay_exact(nodes, w, reason, form):
    text = f"g (float[N, {len(w)}] x, int64[N] i) => (float[] y) {{ {nodes} }}"
    (found,) = shrunk(model(text, w=w), form).weights
    assert found.form == "float32"
    assert reason in found.reason


def test_a_table_is_no_offset_of_an_input_that_only_gives_a_size():
    text = """g (float[N, P] past, int64[N] i) => (float[] y) {
        e = Gather(w, i) n = Shape<start=1>(past) p = Gather(places, n) y = Add(e, p) }"""
    (found,) = shrunk(model(text, w=W, places=floats(2, 512))).weights
    assert found.form == "int8"


def test_each_output_of_a_transposed_convolution_has_its_own_scale():
    sizes = np.float32(10 ** np.linspace(-2, 1, 32))[:, None, None]
    text = "g (float[1, 64, 5, 5] x) => (float[] y) { y = ConvTranspose(x, w) }"
    proto, x = model(text, w=floats(64, 32, 3, 3) * sizes), floats(1, 64, 5, 5, seed=1)
    assert shrunk(proto).weights[0].form == "int8"
    (expected,), (actual,) = run(proto, x=x), run("small.ort", x=x)
    assert abs((actual - expected) / sizes).max() < 0.02 * abs(expected / sizes).max()


def test_a_convolution_that_became_a_product_keeps_eight_bits():
    text = "g (float[1, 256, 1, 1] x) => (float[] y) { y = Conv(x, w) }"
    (found,) = shrunk(model(text, w=floats(128, 256, 1, 1)), "int4").weights
    assert (found.form, found.rounds_input) == ("int8", False)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    ("node", "gates"),
    [
        ('y, h, c = LSTM<hidden_size=192>(x, w, r, b, "", state, state)', 4),
        ('y, h = GRU<hidden_size=192>(x, w, r, b, "", state)', 3),
        ('y, h = GRU<hidden_size=192, linear_before_reset=1>(x, w, r, "", "", state)', 3),
    ],
)
def test_a_streaming_cell_multiplies_in_integers(node, gates, steps):
    text = f"g (float[{steps}, 2, 128] x, float[1, 2, 192] state) => (float[] y, float[] h)"
    w, r, b = (floats(1, 192 * gates, n, seed=n) / 12 for n in (128, 192, 2))
    proto = model(f"{text} {{ {node} }}", w=w, r=r, b=b.reshape(1, -1))
    report = shrunk(proto)
    assert {weight.form for weight in report.weights} == {"int8"}
    assert not {"LSTM", "GRU"} & set(operators())
    feeds = {"x": floats(steps, 2, 128), "state": floats(1, 2, 192, seed=1) / 2}
    for expected, actual in zip(run(proto, **feeds), run("small.ort", **feeds), strict=True):
        assert actual.shape == expected.shape
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("width", [64, 128])
def test_the_weights_inside_fused_operators_get_eight_bits(width):
    text = """g (int32[1, N] i) => (float[] y) {
        e, m = com.microsoft.EmbedLayerNormalization(i, "", words, places, "", gain, shift)
        y = com.microsoft.Attention<num_heads=4>(e, w, b) }"""
    tables = {"words": floats(300, width), "places": floats(64, width, seed=1)}
    norm = {"gain": np.ones(width, "f"), "shift": np.zeros(width, "f")}
    proto = model(text, w=floats(width, 3 * width) / 16, b=floats(3 * width), **tables, **norm)
    assert [weight.form for weight in shrunk(proto).weights] == ["int8"] * 3
    assert error(proto, {"i": np.int32([[5, 7, 299]])}) < 0.03


@pytest.mark.parametrize("pattern", ["net.head", "head", "net.head.*"])
def test_keep_float_knows_the_modules_of_pytorchs_exporter(pattern):
    text = """g (float[N, 256] x) => (float[] y) {
        a = MatMul(x, val_1) b = Tanh(a) y = MatMul(b, val_2) }"""
    proto = model(text, val_1=W, val_2=floats(512, 64))
    for node, module in zip(proto.graph.node, ["body", "body", "head"], strict=True):
        scopes = ["", "net", f"net.{module}", f"net.{module}.0", "linear"]
        node.metadata_props.append(
            onnx.StringStringEntryProto(key="pkg.torch.onnx.name_scopes", value=str(scopes))
        )
    forms = {weight.name: weight.form for weight in shrunk(proto, keep_float=pattern).weights}
    assert forms == {"val_1": "int8", "val_2": "float32"}


@pytest.mark.parametrize("form", ["int8", "float16"])
def test_smaller_weights_take_no_work_from_a_provider(form):
    proto = model(LAYER.replace("N,", "8,"), w=W)
    with pytest.raises(UnsupportedModelError, match="100% of the weights"):
        ort_convert.dumps(proto, weights=form, provider="nnapi")
    assert ort_convert.dumps(proto, provider="nnapi")
    assert shrunk(proto, form, provider="coreml").weights[0].form == form
