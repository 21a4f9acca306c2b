"""--build-config: a model for an app whose kernels are fixed."""

from pathlib import Path

import numpy as np
import pytest

import ort_convert
from ort_convert import UnsupportedModelError
from ort_convert.cli import main
from scripts.check.runtimes_models import fusion_cases
from tests.passes.optimizing.fusion_cases import case
from tests.passes.optimizing.support import optimized
from tests.support import NEWEST, RELEASE, floats, model, run, save


def config_of(proto, **options):
    ort_convert.to_ort(proto, "app.ort", **NEWEST | options)
    Path("app.config").write_text(ort_convert.required_operators("app.ort", types=True).config)
    return "app.config"


def config_with(operators, opset=17):
    Path("app.config").write_text(f"ai.onnx;{opset};{operators.replace(' ', ',')}\n")
    return "app.config"


def assert_fits(data):
    Path("sent.ort").write_bytes(data)
    assert ort_convert.required_operators("sent.ort", check="app.config").missing == ()


@pytest.mark.parametrize("level", ["cpu", "standard"])
@pytest.mark.parametrize("source", fusion_cases(), ids=lambda source: source.name)
def test_a_model_fits_the_build_of_its_plain_file(source, level):
    config = config_of(source.model, optimize=None)
    assert_fits(ort_convert.dumps(source.model, optimize=level, build_config=config, **NEWEST))


@pytest.mark.parametrize("source", fusion_cases()[:12], ids=lambda source: source.name)
def test_a_model_fits_the_build_of_its_optimised_file(source):
    config = config_of(source.model)
    data = ort_convert.dumps(source.model, build_config=config, **NEWEST)
    assert data == Path("app.ort").read_bytes()


def test_rules_still_fire_within_the_build():
    source = case(
        "c = Conv(x, w) m = Mul(c, s) y = Relu(m)", inputs="x[1,4,8,8]", w=(4, 4, 3, 3), s=(4, 1, 1)
    )
    result = optimized(source.model(), *source.feeds(), build_config=config_with("Conv Relu"))
    assert result.operators == {"Conv": 1, "Relu": 1}


@pytest.mark.parametrize("level", ["cpu", None])
@pytest.mark.parametrize(
    ("source", "operators"),
    [
        (case("y = Gemm<transB=1>(x, w, b)", inputs="x[N,8]", w=(4, 8), b=(4,)), "MatMul Add"),
        (case("y = MatMul(x, w)", inputs="x[2,3,8]", w=(8, 4)), "Gemm Reshape"),
        (case("y = Relu(x)"), "Clip"),
        (case("y = Relu(x)"), "Max"),
        (case("y = LeakyRelu<alpha=0.2>(x)"), "Max Mul"),
        (case("y = Flatten(x)"), "Reshape"),
        (case("y = GlobalAveragePool(x)", sizes=(2,)), "ReduceMean"),
        (case("y = ReduceMean<axes=[-1]>(x)", inputs="x[2,3,8]"), "GlobalAveragePool"),
        (case("y = LayerNormalization(x, w)", w=(8,)), "ReduceMean Sub Mul Add Sqrt Div"),
        (case("y = Gelu(x)", opset=20), "Mul Add Erf"),
        (case("s = Sub(x, $2) y = Div(s, $3)"), "Add Mul"),
        (case("y = Add(x, w)", w=(8,)), "Sum"),
    ],
)
def test_a_missing_operator_is_written_another_way(source, operators, level):
    config = config_with(operators, source.opset)
    result = optimized(source.model(), *source.feeds(), level=level, build_config=config)
    assert_fits(result.data)


def test_all_that_is_missing_is_named(capsys):
    text = """g (float[3] x, double[3] i) => (float[3] y, double[3] j) {
        s = Sin(x) c = Cos(s) y = Max(c, x) j = Max(i, i) }"""
    Path("app.config").write_text('ai.onnx;17;Max{"inputs": {"0": ["float"]}}\r\n')
    assert main(["to-ort", str(save(model(text))), "--build-config", "app.config"]) == 1
    message = capsys.readouterr().err
    assert all(name in message for name in ("Sin", "Cos", "double"))
    assert not Path("model.ort").exists()
    assert not ort_convert.validate("model.onnx", build_config="app.config").ok


def test_an_ort_file_is_held_to_the_build_too():
    ort_convert.to_ort(case("y = Sin(x)").model(), "first.ort")
    with pytest.raises(UnsupportedModelError, match="Sin"):
        ort_convert.to_ort("first.ort", "second.ort", build_config=config_with("Cos"))


@pytest.mark.parametrize(
    ("operators", "form"),
    [("MatMul DequantizeLinear", "int8"), ("MatMul Cast", "float16"), ("MatMul", "float32")],
)
def test_weights_shrink_as_far_as_the_build_allows(operators, form):
    proto = model("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    options = {
        "weights": "int4",
        "build_config": config_with(operators),
        "runtime_version": RELEASE,
    }
    report = ort_convert.to_ort(proto, "m.ort", **options)
    assert report.weights[0].form == form
    assert_fits(Path("m.ort").read_bytes())
    np.testing.assert_allclose(run("m.ort", x=floats(2, 64)), run(proto, x=floats(2, 64)), atol=0.3)


def test_a_changed_config_is_a_reason_to_convert_again(capsys):
    save(case("y = Relu(x)").model(), "models/m.onnx")
    command = ["to-ort", "models", "-o", "out", "--update", "--depfile", "deps.d"]
    for operators in ("Relu", "Clip Add"):
        assert main([*command, "--build-config", config_with(operators)]) == 0
        assert list(ort_convert.inspect("out/m.ort").op_type_counts) == operators.split()[:1]
    assert "app.config" in Path("deps.d").read_text()


NORM_PARTS = "ReduceMean Sub Mul Add Sqrt Div"


@pytest.mark.parametrize(
    ("source", "operators"),
    [
        (case("y = Relu(x)", opset=7), "Max"),
        (case("y = Add(x, w)", w=(8,), opset=7), "Sum"),
        (case("y = ReduceMean<axes=[2,3,4,5]>(x)", inputs="x[2,2,2,2,2,2]"), "GlobalAveragePool"),
        (case("y = LayerNormalization(x, w)", inputs="x[2,4,4]", w=(4, 1)), NORM_PARTS),
        (case("y = LayerNormalization<axis=1>(x, w)", inputs="x[2,H,W]", w=(12,)), NORM_PARTS),
        (case("y = LeakyRelu<alpha=1e-9>(x)", element="float16"), "Max Mul"),
        (case("y = HardSigmoid<alpha=2e4>(x)", element="float16"), "Mul Add Clip"),
    ],
)
def test_a_spelling_that_would_fail_or_differ_is_not_written(source, operators):
    config = config_with(operators, source.opset)
    with pytest.raises(UnsupportedModelError, match="the build lacks"):
        ort_convert.dumps(source.model(), build_config=config, allow_unsupported=True)


def test_sum_adds_equal_shapes_before_it_broadcasts():
    source = case("y = Add(x, w)", inputs="x[3,8]", w=(3, 8), opset=7)
    assert_fits(optimized(source.model(), *source.feeds(), build_config=config_with("Sum", 7)).data)


def test_a_build_needs_no_kernels_for_sizes_that_fold():
    source = case("n = Size(x) c = Cast<to=1>(n) y = Mul(x, c)", inputs="x[2,3]")
    assert_fits(optimized(source.model(), *source.feeds(), build_config=config_with("Mul")).data)


@pytest.mark.parametrize(
    "options", [{}, {"level": None}, {"level": "standard", "provider": "coreml"}], ids=str
)
def test_float16_fits_the_build_of_its_plain_file(options):
    source = case(
        "c = Conv(x, w) y = Transpose(c)", inputs="x[1,4,8,8]", w=(4, 4, 1, 1), element="float16"
    )
    options = options | {"build_config": config_of(source.model(), optimize=None)}
    assert_fits(optimized(source.model(), *source.feeds(), tolerance=4e-3, **options).data)


@pytest.mark.parametrize(
    ("source", "operators"),
    [
        (case("y = Clip(x, $1, $2)"), "Max Min"),
        (case("y = Identity(x)", inputs="x[2,3]"), "Reshape"),
    ],
)
def test_no_rule_undoes_a_spelling(source, operators):
    report = ort_convert.to_ort(source.model(), "m.ort", build_config=config_with(operators))
    assert report.warnings == ()
    assert report.optimizations == {"spell_for_the_build": 1}


def test_a_refusal_says_which_lines_the_build_misreads():
    Path("app.config").write_text("ai.onnx;17;Sin\n", encoding="utf-8-sig")
    with pytest.raises(UnsupportedModelError, match=r"Sin.*line 1.*byte order mark"):
        ort_convert.dumps(case("y = Sin(x)").model(), build_config="app.config")
