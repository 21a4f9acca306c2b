"""--weights: what each kind of weight becomes, and that the file still computes nearly the same."""

import json
import shlex
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_convert
from ort_convert import UnsupportedModelError
from ort_convert.cli import main
from tests.passes.compressing.support import LAYER, W, behind_a_norm, error, shrunk
from tests.support import RELEASE, floats, model, needs, op_types, run, save, tables

FORMS = {"int8": 0.03, "int4": 0.25, "float16": 0.002}  # With the error that each may cause.
X = {"x": floats(3, 256)}
IDS = {"i": np.int64([[1, -1, 70]])}
KINDS = {
    "product": (LAYER, {"w": W}, X),
    "vector": (LAYER.replace("N, 256", "256"), {"w": W}, {"x": floats(256)}),
    "odd sizes": (LAYER.replace("256", "201"), {"w": floats(201, 999)}, {"x": floats(2, 201)}),
    "gemm": (
        """g (float[N, 256] x) => (float[] y) {
            h = Gemm<transB=1, alpha=-0.5, beta=2.0>(x, w, b) y = LeakyRelu<alpha=0.3>(h) }""",
        {"w": W.T, "b": floats(512)},
        X,
    ),
    "table": (
        "g (int64[1, N] i) => (float[] y) { y = Gather(w, i) }",
        {"w": floats(11000, 100)},
        IDS,
    ),
    "tied": (
        """g (int64[1, N] i) => (float[] y) {
            e = Gather(w, i) s = Tanh(e) t = Transpose(w) y = MatMul(s, t) }""",
        {"w": floats(2000, 64)},
        IDS,
    ),
    "conv": (
        "g (float[N, 64, 12, 12] x) => (float[] y) { c = Conv(x, w) y = Relu(c) }",
        {"w": floats(128, 64, 3, 3)},
        {"x": floats(1, 64, 12, 12)},
    ),
    "recurrent": (
        "g (float[N, 1, 256] x) => (float[] y) { y = GRU<hidden_size=128>(x, w, r) }",
        {"w": floats(1, 384, 256) / 16, "r": floats(1, 384, 128) / 16},
        {"x": floats(2, 1, 256)},
    ),
    "branches": (
        """g (bool c, float[N, 256] x) => (float[] y) { y = If(c) <
            then_branch = a () => (float[] p) { p = MatMul(x, w) },
            else_branch = b () => (float[] q) { n = Sin(x) q = MatMul(n, w) }> }""",
        {"w": W},
        X | {"c": np.array(False)},
    ),
}


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("form", "level"),
    [
        *((form, "cpu") for form in FORMS),
        ("int8", "standard"),
        ("float16", "standard"),
        ("int8", None),
    ],
)
def test_each_kind_of_weight_shrinks(form, level, kind, opset):
    text, weights, feeds = KINDS[kind]
    proto = model(text, opset, **weights)
    report = shrunk(proto, form, optimize=level)
    assert report.output_bytes < (0.53 if form == "float16" else 0.29) * proto.ByteSize()
    assert 0 < error(proto, feeds) < FORMS[form]
    assert ort_convert.validate("small.ort").problems == ()
    assert not report.exact
    if level != "cpu":
        assert {node.domain for node in ort_convert.load("small.ort").graph.node} == {""}
    elif opset > 9:
        portable = ort_convert.load("small.ort", portable=True)
        onnx.checker.check_model(portable)
        assert error(proto, feeds, portable) < FORMS[form]


@pytest.mark.parametrize("level", ["cpu", "standard"])
@pytest.mark.parametrize("form", ["int8", "float16"])
def test_a_float16_source(form, level):
    proto = model(LAYER.replace("float", "float16"), w=W.astype(np.float16))
    report = shrunk(proto, form, optimize=level)
    assert report.output_bytes < (1.05 if form == "float16" else 0.55) * proto.ByteSize()
    assert error(proto, {"x": X["x"].astype(np.float16)}) < FORMS[form]


def test_a_faint_row_is_as_exact_as_a_loud_one():
    proto, x = model(LAYER, w=W), floats(3, 256) * np.float32([[1e4], [1e-4], [0]])
    shrunk(proto)
    (expected,), (actual,) = run(proto, x=x), run("small.ort", x=x)
    assert (abs(actual - expected).max(1) <= 0.03 * abs(expected).max(1)).all()
    assert run("small.ort", x=x[:0])[0].shape == (0, 512)


def test_an_empty_input_of_unknown_rank_gives_an_empty_result():
    shrunk(model(LAYER.replace("N, 256", ""), w=W))
    assert run("small.ort", x=floats(2, 0, 256))[0].shape == (2, 0, 512)


def test_no_two_neighbours_can_saturate_x86():
    shrunk(behind_a_norm(abs(W)))
    (codes,) = (w for w in ort_convert.weights("small.ort").values() if w.dtype == np.int8)
    assert 120 < abs(codes[::2].astype(int) + codes[1::2]).max() <= 128


def with_first_row(value):
    weights = W.copy()
    weights[0] = value
    return weights


@pytest.mark.parametrize(
    ("weights", "asked", "form", "reason"),
    [
        (with_first_row(np.nan), "int8", "float32", "NaN"),
        (with_first_row(np.inf), "int4", "float32", "infinity"),
        (with_first_row(1e5), "float16", "float32", "overflow"),
        (with_first_row(50), "int8", "float16", "would change"),
        (W * 1e-7, "float16", "float32", "would change"),
    ],
)
def test_a_weight_that_would_suffer_stays_wider(weights, asked, form, reason):
    (stored,) = shrunk(model(LAYER, w=weights), asked).weights
    assert (stored.name, stored.layers, stored.form) == ("w", ("fc",), form)
    assert reason in stored.reason


def test_layers_before_a_jump_stay_wider():
    text = """g (float[N, 256] x) => (float[] y) {
        h = MatMul(x, first) f = Floor(h) y = MatMul(f, second) }"""
    report = shrunk(model(text, first=W, second=floats(512, 256)))
    assert {w.name: w.form for w in report.weights} == {"first": "float16", "second": "int8"}
    assert "jumps" in report.warnings[0]


def test_thresholds_stay_exact():
    text = "g (float[4096] x) => (bool[] y) { y = Less(x, w) }"
    assert shrunk(model(text, w=floats(4096)), "float16").weights[0].form == "float32"


@pytest.mark.parametrize("pattern", ["head/Conv", "head/*", "head", "filters", "filt?rs"])
def test_names_exempt_a_layer_that_was_fused(pattern):
    text = """g (float[1, 64, 12, 12] x) => (float[] y) {
        a = Conv(x, early) b = Softsign(a) c = Conv(b, filters) d = Mul(c, s) y = Relu(d) }"""
    weights = {
        "early": floats(64, 64, 3, 3),
        "filters": floats(32, 64, 3, 3),
        "s": floats(32, 1, 1),
    }
    proto = model(text, **weights)
    proto.graph.node[2].name = "head/Conv"
    report = shrunk(proto, keep_float=pattern)
    assert {w.name: w.form for w in report.weights} == {"early": "int8", "filters": "float32"}


def test_a_pattern_that_matches_nothing_is_named():
    assert "matches no" in shrunk(model(LAYER, w=W), keep_float=["typo"]).warnings[0]


def test_quantised_weights_stay():
    text = "g (float[N, 256] x) => (float[] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }"
    proto = model(text, q=np.int8(W * 400), s=np.float32(0.01))
    assert shrunk(proto, "int4").weights == ()
    assert error(proto, X, "small.ort") == error(
        proto, X, ort_convert.dumps(proto, runtime_version=RELEASE)
    )


def test_a_choice_that_cannot_work_is_refused():
    proto = model(LAYER, w=W)
    with pytest.raises(UnsupportedModelError, match="no four-bit tensors"):
        ort_convert.dumps(proto, weights="int4", optimize="standard")
    with pytest.raises(UnsupportedModelError, match=r"1\.17 or later"):
        ort_convert.dumps(proto, weights="int4", runtime_version="1.16")
    with pytest.raises(ValueError, match="keep_float"):
        ort_convert.dumps(proto, keep_float="w")


def test_only_four_bits_cost_a_release_and_say_so():
    reports = {f: ort_convert.to_ort(model(LAYER, w=W), "m.ort", weights=f) for f in FORMS}
    assert [r.oldest_runtime for r in reports.values()] == ["1.15", "1.17", "1.15"]
    assert "1.17 or later" in reports["int4"].warnings[0]
    assert "on the web" in reports["int4"].notes[0]


def test_a_decoder_is_told_of_eight_bits():
    assert "int8" in shrunk(model(LAYER.replace("N,", "1,"), w=W), "float16").notes[0]


def test_weights_are_widened_just_before_their_readers():
    text = "g (float[N, 256] x) => (float[] y) { a = MatMul(x, v) b = Tanh(a) y = MatMul(b, w) }"
    shrunk(model(text, v=floats(256, 64), w=floats(64, 256)), "float16")
    with open("small.ort", "rb") as file:
        assert op_types(tables(file.read()).graph)[:2] == ["Cast", "Cast"]


@pytest.mark.parametrize("form", FORMS)
def test_memory_does_not_follow_the_weights(form):
    text = "g (float[N, 2048] x) => (float[] y) { y = Gemm<transB=1>(x, w) }"
    source = save(model(text, w=floats(12000, 2048)))
    tracemalloc.start()
    ort_convert.to_ort(source, weights=form)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40 << 20


def test_the_command_says_that_it_is_lossy(capsys):
    needs("four-bit products", onnxruntime="1.17")
    source = str(save(model(LAYER, w=W)))
    assert main(["to-ort", source, "--weights", "int8"]) == 0
    printed = capsys.readouterr().out
    assert "524.4 kB -> 140" in printed
    assert "lossy" in printed
    assert "ort-convert verify model.onnx model.ort --inputs SAMPLES" in printed
    assert main(["to-ort", source, "--weights", "int4", "--json"]) == 0
    ((weight,),) = (report["weights"] for report in json.loads(capsys.readouterr().out))
    assert (weight["name"], weight["form"]) == ("w", "int4")
    assert 0.05 < weight["relative_error"] < 0.15


def test_verify_fails_a_file_of_another_model():
    shrunk(model(LAYER, w=floats(256, 512, seed=1) / 16))
    result = ort_convert.verify(
        save(model(LAYER, w=W)), "small.ort", inputs={"x": floats(4, 256)}, max_error=0.5
    )
    assert result.by_accuracy
    assert not result.ok
    assert not result.unjudged


def test_the_mark_does_not_pass_to_a_file_that_is_not_lossy():
    shrunk(model(LAYER, w=W))
    lifted = ort_convert.to_onnx("small.ort").destination
    assert not ort_convert.verify(lifted, run=True).by_accuracy
    assert ort_convert.verify(lifted).identical


def test_a_matrix_by_columns_is_not_transposed_twice_at_once():
    source = save(model(LAYER.replace("256", "2048"), w=floats(2048, 8192)))
    tracemalloc.start()
    ort_convert.to_ort(source, weights="int8")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 74 << 20  # Two passes of one transposition.


def test_a_matrix_gets_the_same_codes_whichever_way_it_lies():
    turned = model(LAYER.replace("MatMul", "Gemm<transB=1>"), w=W.T)
    files = (ort_convert.dumps(proto, weights="int8") for proto in (model(LAYER, w=W), turned))
    np.testing.assert_array_equal(*(run(file, **X)[0] for file in files))


@pytest.mark.parametrize(
    ("form", "level"),
    [*((form, "cpu") for form in FORMS), ("int8", "standard"), ("float16", "standard")],
)
@pytest.mark.parametrize(
    ("element", "indices", "head"),
    [
        ("float16", "1, N", "t = Transpose(w) y = MatMul(s, t)"),
        ("float16", "N", "y = Gemm<transB=1>(s, w)"),
        ("float", "", "t = Transpose(w) y = MatMul(s, t)"),
    ],
)
def test_a_tied_weight_is_stored_once_though_a_copy_was_folded(element, indices, head, form, level):
    text = f"g (int64[{indices}] i) => ({element}[] y) {{ e = Gather(w, i) s = Tanh(e) {head} }}"
    table = floats(4000, 64).astype("float32" if element == "float" else element)
    proto = model(text, w=table)
    report = shrunk(proto, form, optimize=level)
    assert report.output_bytes < (2.1 if form == "float16" else 1.2) * table.size
    assert error(proto, {"i": IDS["i"][0]} if indices == "N" else IDS) < FORMS[form]


def test_the_bias_beside_a_tied_weight_shrinks():
    text = """g (int64[N] i) => (float[] y) {
        e = Gather(w, i) s = Tanh(e) y = Gemm<transB=1>(s, w, b) }"""
    report = shrunk(model(text, w=floats(4096, 64), b=floats(4096)))
    assert {w.name: w.form for w in report.weights} == {"w": "int8", "b": "float16"}


@pytest.mark.parametrize(
    ("nodes", "weights", "form"),
    [
        ("y = Div(x, w)", np.float32([1e-9, *(1 + floats(4095) ** 2)]), "float32"),
        ("a = Mul(x, w) y = Sin(a)", np.arange(4096, dtype="f") * np.float32(1.37), "float32"),
        ("a = Gather(w, i) y = Cos(a)", floats(128, 64) * 500, "float32"),
        ("a = Gather(w, i) y = Softmax(a)", floats(128, 64) - np.triu([1e4] * 64)[[32]], "float16"),
    ],
    ids=["divisors", "frequencies", "angles", "masks"],
)
def test_constants_whose_small_parts_count_stay_wider(nodes, weights, form):
    text = f"g (float[4096] x, int64[1, N] i) => (float[] y) {{ {nodes} }}"
    proto = model(text, w=np.float32(weights))
    assert [w.form for w in shrunk(proto).weights] == [form]
    assert error(proto, IDS | {"x": floats(4096)}) < FORMS["float16"]


@pytest.mark.parametrize(
    ("text", "weights", "warning"),
    [
        (LAYER.replace("] x", "] x, float[256, 512] w"), W, "--constant-weights"),
        (LAYER.replace("float", "double"), np.float64(W), "float64"),
        (LAYER, W[:, :2], "large enough"),
    ],
)
def test_a_file_that_does_not_shrink_says_why(text, weights, warning):
    assert any(warning in line for line in shrunk(model(text, w=weights)).warnings)


@pytest.mark.parametrize("models", [["a"], ["a", "b"], ["a/m.onnx", "b/n.onnx"], ["-m.onnx"]])
def test_the_suggested_command_runs(models, capsys):
    for path in map(Path, ("a/m.onnx", "b/n.onnx", "-m.onnx")):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(model(LAYER, w=W).SerializeToString())
    assert main(["to-ort", "--weights", "int8", "--jobs", "1", "-o", "out/", "--", *models]) == 0
    Path("SAMPLES").mkdir()
    np.savez("SAMPLES/m.npz", x=floats(4, 256))
    assert main(shlex.split(capsys.readouterr().out.partition("ort-convert")[2])) == 0


def test_no_ort_file_is_suggested_as_the_source(capsys):
    ort_convert.to_ort(model(LAYER, w=W), "whole.ort")
    assert main(["to-ort", "whole.ort", "-o", "small.ort", "--weights", "int8"]) == 0
    assert "verify SOURCE.onnx small.ort" in capsys.readouterr().out
