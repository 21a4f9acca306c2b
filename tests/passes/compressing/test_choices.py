"""--weights: which form each weight gets, how it is rounded, and what the user is told."""

from pathlib import Path

import numpy as np
import pytest

import ort_convert
from tests.passes.compressing.support import LAYER, W, behind_a_norm, error, shrunk
from tests.support import floats, model, needs, op_types, tables

PRODUCT, LOOKUP = "y = MatMul(x, w)", "y = Gather(w, i)"
NORMED = "n = LayerNormalization(x, gain) "
BY_CONCAT = PRODUCT + " present = Concat<axis=2>(past, past)"
BY_ATTENTION = (
    PRODUCT + " present = com.microsoft.MultiHeadAttention<num_heads=1>(query, past, past)"
)


def layer(nodes, w, x="float[N, K]", **others):
    cache = ", float[1, 1, P, 8] past, float[1, 1, 8] query" * ("past" in nodes)
    outputs = "float[] y" + ", float[] present" * bool(cache)
    return model(f"g ({x} x, int64[N] i{cache}) => ({outputs}) {{ {nodes} }}", w=w, **others)


def graph():
    return tables(Path("small.ort").read_bytes()).graph


def stored(dtype):
    (found,) = (w for w in ort_convert.weights("small.ort").values() if w.dtype == dtype)
    return found


@pytest.mark.parametrize("weights", [W, abs(W)], ids=["both signs", "one sign"])
def test_four_bits_lose_less_than_a_grid_over_each_blocks_whole_range(weights):
    needs("four-bit products", onnxruntime="1.17")
    blocks = weights.T.reshape(-1, 128)
    step = (blocks.max(1) - blocks.min(1, initial=0))[:, None] / 15
    plain = np.linalg.norm(np.rint(blocks / step) * step - blocks) / np.linalg.norm(blocks)
    assert shrunk(model(LAYER, w=weights), "int4").weights[0].relative_error < 0.98 * plain


@pytest.mark.parametrize(
    ("nodes", "shape", "block"),
    [
        (PRODUCT, (256, 32), 64),
        (PRODUCT, (32, 64), 32),
        (BY_CONCAT, (256, 32), 32),
        (BY_ATTENTION, (256, 32), 32),
        (LOOKUP, (8192, 128), 32),
    ],
    ids=["long rows", "short rows", "decoder", "fused decoder", "table"],
)
def test_the_size_of_a_four_bit_block(nodes, shape, block):
    weights = floats(*shape)
    (found,) = shrunk(layer(nodes, weights), "int4").weights
    assert found.stored_bytes == weights.size // 2 + 5 * weights.size // block  # Scale and zero.


@pytest.mark.parametrize(
    ("shape", "level", "strips"),
    [
        ((256, 1000), "cpu", 3),
        ((256, 1000), "standard", 1),
        ((256, 512), "cpu", 1),
        ((2048, 1600), "cpu", 1),
        ((2, 800_000), "cpu", 1),
    ],
)
def test_a_float16_matrix_of_middling_size_is_cut_into_strips(shape, level, strips):
    proto = layer(PRODUCT, floats(*shape))
    shrunk(proto, "float16", optimize=level)
    assert op_types(graph()).count("MatMul") == strips
    assert error(proto, {"x": floats(1, shape[0]), "i": np.int64([0])}) < 0.002


@pytest.mark.parametrize("form", ["int8", "int4"])
def test_an_output_whose_weights_are_all_zero_keeps_no_layer_wide(form):
    weights = W * (np.arange(512) > 0).astype("f")
    assert shrunk(model(LAYER, w=weights), form).weights[0].form == form


def test_a_file_for_arm_uses_the_whole_range_of_bytes():
    shrunk(behind_a_norm(abs(W)), target_platform="arm")
    assert (stored(np.int8).max(0) == 127).all()


def test_the_errors_of_a_filter_cancel():
    filters = floats(8, 64, 8, 8)
    shrunk(layer("y = Conv(x, w)", filters, "float[N, 64, H, W]"))
    errors = stored(np.int8).reshape(8, -1) - filters.reshape(8, -1) / stored("f").reshape(8, 1)
    assert abs(errors.sum(1)).max() < 0.6
    assert abs(errors).max() < 0.6


TIED = "e = Gather(w, i) s = Tanh(e) y = Gemm<transB=1>(s, w)"
BOTH_WAYS = "h = MatMul(x, w) s = Tanh(h) y = Gemm<transB=1>(s, w)"


@pytest.mark.parametrize(
    ("nodes", "shape", "asked", "form", "reason"),
    [
        (TIED, (16384, 64), "int4", "int8", "also scores"),
        (LOOKUP, (64, 64), "int4", "int8", "most of the model"),
        ("y = Conv(x, w)", (16, 16, 3, 3), "int8", "float16", "so small a convolution"),
        (BOTH_WAYS, (64, 64), "int8", "float16", "different shapes"),
        (PRODUCT, (8, 512), "int8", "float16", "too short"),
        (PRODUCT, ((1 << 20) + 2, 1), "int8", "float16", "too long"),
        ("y = ConvTranspose(x, w)", (64, 32, 3, 3), "int8", "int8", ""),
        ("e = Gather(w, i) h = MatMul(e, x) y = Sin(h)", (64, 64), "int8", "float32", "angles"),
        (PRODUCT, (64, 64), "int8", "int8", ""),
    ],
)
def test_the_form_follows_the_weights_size_and_readers(nodes, shape, asked, form, reason):
    x = "float[N, C, H, W]" if "Conv" in nodes else "float[N, K]"
    (found,) = shrunk(layer(nodes, floats(*shape), x), asked).weights
    assert (found.form, bool(found.reason)) == (form, bool(reason))
    assert reason in found.reason


RAMP = np.arange(4096, dtype="f").reshape(64, 64)
OUTPUT = "g (float[64, 64] x) => (float[] y, float[64, 64] w) { y = MatMul(x, w) }"
UNKNOWN = """g (float[64, 64] x) => (float[64, 64] y) {
    y = local.Run<body = b () => (float[64, 64] z) { z = MatMul(x, w) }>(x) }"""


@pytest.mark.parametrize(
    ("proto", "reason"),
    [
        (layer("h = MatMul(x, w) y = Floor(h)", RAMP), "jumps"),
        (model(OUTPUT, w=floats(64, 64)), "an output"),
        (model(UNKNOWN, w=floats(64, 64)), "may need it exact"),
    ],
    ids=["untrained before a jump", "output", "in an unknown operator's graph"],
)
def test_a_weight_that_may_be_needed_exactly_is_not_rounded(proto, reason):
    (found,) = shrunk(proto, allow_unsupported=True).weights
    assert found.form == "float32"
    assert reason in found.reason


def test_a_matrix_that_is_also_the_bias_of_a_replaced_product_stays():
    proto = layer("h = Gemm(x, w, b) y = MatMul(h, b)", floats(256, 64), b=floats(64, 64))
    assert {w.name: w.form for w in shrunk(proto).weights} == {"w": "int8", "b": "float32"}


def test_float16_weights_are_not_rounded_again():
    mask = np.triu(np.full((256, 512), -np.inf, np.float16))
    proto = model(LAYER.replace("float", "float16"), w=mask)
    (found,) = shrunk(proto, "float16", optimize="standard").weights
    assert (found.form, found.reason) == ("float16", "")


def test_a_product_with_a_transposed_input_stays_right():
    proto = layer("y = Gemm<transA=1>(x, w)", floats(64, 64))
    shrunk(proto)
    assert 0 < error(proto, {"x": floats(64, 64, seed=1), "i": np.int64([0])}) < 0.03


def test_a_build_without_integer_products_gets_expanded_bytes():
    Path("build.config").write_text("ai.onnx;13;Cast,MatMul\nai.onnx;14;Mul\n")
    assert shrunk(model(LAYER, w=W), build_config="build.config").weights[0].form == "int8"
    assert op_types(graph()) == ["Cast", "Mul", "MatMul"]


@pytest.mark.parametrize(
    ("nodes", "x", "level", "operator", "count"),
    [
        (PRODUCT, "float[1, 256]", "cpu", "ReduceMax", 0),
        (PRODUCT, "float[N, 256]", "cpu", "If", 1),
        (PRODUCT, "float[100, 256]", "cpu", "MatMul", 1),
        (
            NORMED + "a = MatMul(n, w) b = MatMul(n, v) y = Mul(a, b)",
            "float[N, 256]",
            "cpu",
            "Abs",
            1,
        ),
        (PRODUCT, "float[]", "cpu", "MatMul", 1),
        (PRODUCT, "float[N, 256]", "standard", "DequantizeLinear", 1),
    ],
    ids=["one row", "open rows", "many rows", "shared ranges", "unknown rank", "standard"],
)
def test_the_nodes_around_eight_bit_weights(nodes, x, level, operator, count):
    shrunk(layer(nodes, W, x, v=-W, gain=np.ones(256, "f")), optimize=level)
    assert op_types(graph()).count(operator) == count


@pytest.mark.parametrize(
    ("pattern", "kept"), [("fc[1]", "v"), ("fc?", "w")], ids=["exact name", "whole match"]
)
def test_a_pattern_means_the_names_that_fit_it_best(pattern, kept):
    proto = layer("t = Transpose(v) h = MatMul(x, w) y = MatMul(h, t)", W, v=floats(64, 512))
    proto.graph.node[1].name, proto.graph.node[2].name = "fc1", "fc[1]"
    report = shrunk(proto, keep_float=pattern)
    assert [w.name for w in report.weights if w.form == "float32"] == [kept]


@pytest.mark.parametrize(
    ("nodes", "form", "options", "note"),
    [
        (BY_CONCAT, "float16", {}, "only a few rows"),
        (PRODUCT, "int8", {"optimize": "standard"}, "expands each weight"),
        (PRODUCT, "float16", {}, None),
        (PRODUCT, "int4", {"target_platform": "arm"}, None),
    ],
)
def test_a_slow_choice_gets_a_note(nodes, form, options, note):
    notes = shrunk(layer(nodes, W), form, **{"optimize": "cpu"} | options).notes
    assert [note in line for line in notes] == ([True] if note else [])


def test_a_small_share_of_wider_weights_gets_no_warning():
    report = shrunk(layer("h = MatMul(x, w) y = Add(h, b)", W, "float[8, 256]", b=floats(8, 512)))
    assert {w.form for w in report.weights} == {"int8", "float16"}
    assert report.warnings == ()
