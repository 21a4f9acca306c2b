"""`verify --run` does not pass what its runs prove nothing about."""

import json
from zipfile import ZipFile

import numpy as np
import pytest

import ort_convert
from tests.examining.verifying.support import against, unary, verdict
from tests.support import floats, linear, model, save

# What follows `d = x - 1000`, with `k` for the factor that a fault changes.
BLANK = {
    "root": ("NaN", "r = Sqrt(d) y = Mul(r, k)"),
    "overflow": ("infinite", "n = Neg(d) r = Exp(n) y = Mul(r, k)"),
    "one part": ("partly NaN", "r = Sqrt(d) m = Mul(r, k) y = Concat<axis = 1>(x, m)"),
    "threshold": ("zero", "r = Relu(d) y = Mul(r, k)"),
    "saturated": ("the same", "r = Relu(d) m = Mul(r, k) y = Add(m, row)"),
    "selection": (
        "empty",
        "p = ReduceMax<axes = [1], keepdims = 0>(x) c = Greater(p, far) "
        "r = Compress<axis = 0>(x, c) y = Mul(r, k)",
    ),
}


def beyond_reach(body, k=2, result="float[?, ?]"):
    weights = {"far": np.float32(1000), "k": np.float32(k), "row": floats(6)}
    return unary(f"d = Sub(x, far) {body}", result=result, **weights)


@pytest.mark.parametrize(("state", "body"), BLANK.values(), ids=BLANK)
def test_an_output_that_shows_nothing_is_not_judged(state, body):
    source, other = beyond_reach(body), beyond_reach(body, k=3)
    result = against(source, other)
    (reason,), (output,) = result.unjudged, result.outputs
    assert f'"y" is {state} on every input' in reason and '"x" tensor(float)[N, 6]' in reason
    assert (result.ok, output.matches, output.judged) == (False, False, False)
    assert result.needed_inputs == ("x",)
    real = {"x": floats(2, 6) + 1010}
    assert verdict(against(source, other, inputs=real)) == "different"
    assert verdict(against(source, source, inputs=real)) == "same"


@pytest.mark.parametrize(("case", "options"), [("root", {"tolerance": 1}), ("selection", {})])
def test_given_inputs_can_show_nothing_too(case, options):
    source = beyond_reach(BLANK[case][1])
    result = against(source, source, inputs={"x": floats(2, 6)}, **options)
    assert 'Give other values for "x"' in result.unjudged[0]


@pytest.mark.parametrize("case", ["one part", "threshold"])
def test_on_given_inputs_a_zero_or_some_nan_is_a_result(case):
    source = beyond_reach(BLANK[case][1])
    assert against(source, source, inputs={"x": floats(2, 6)}).ok


def test_a_sequence_of_empty_tensors_is_not_judged():
    body = BLANK["selection"][1].replace("y =", "m =") + " y = SequenceConstruct(m, m)"
    source = beyond_reach(body, result="seq(float[?, ?])")
    assert "empty" in against(source, source).unjudged[0]


def test_only_the_inputs_behind_the_blank_output_are_asked_for():
    def pair(second):
        return model(
            f"""g (float[4] x, float[4] z) => (float[4] y, float[4] w) {{
                d = Sub(x, far) y = Sqrt(d) w = {second}(z) }}""",
            far=np.float32(1000),
        )

    result = against(pair("Neg"), pair("Neg"))
    assert (result.needed_inputs, [o.judged for o in result.outputs]) == (("x",), [False, True])
    result = against(pair("Neg"), pair("Abs"))
    assert (verdict(result), result.needed_inputs) == ("different", ())
    assert any("NaN on every input" in note for note in result.notes)


def test_constants_are_judged_whatever_they_hold():
    def constants(last):
        return model(
            """g (float[N] x, float[0] none) => (float[2] a, float[?] b, float[?] c, float[0] d) {
                a = Neg(nans) b = Neg(empty) s = Shape(x) c = ConstantOfShape(s) d = Neg(none) }""",
            nans=np.float32([np.nan, last]),
            empty=np.float32([]),
        )

    assert against(constants(np.nan), constants(np.nan)).ok
    assert verdict(against(constants(np.nan), constants(1))) == "different"


def test_an_output_that_a_given_flag_switches_off_is_a_constant():
    source = model(
        """g (bool[1] cached, float[2] x) => (float[?] keys) {
            keys = If(cached) <
                then_branch = t () => (float[?] k) { k = Identity(empty) },
                else_branch = e () => (float[?] k) { k = Neg(x) }> }""",
        empty=np.float32([]),
    )
    assert against(source, source, inputs={"cached": np.array([True]), "x": floats(2)}).ok


def test_a_label_that_never_changes_needs_its_scores():
    def labelling(outputs):
        return model(
            f"g (float[4] x) => ({outputs}) {{ s = Sub(x, far) l = Less(far, x) }}",
            far=np.float32(1000),
        )

    alone, beside = labelling("bool[4] l"), labelling("bool[4] l, float[4] s")
    assert verdict(against(alone, alone)) == "unjudged"
    result = against(beside, beside)
    assert result.ok and '"l" is zero' in result.notes[-1]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (unary("y = Reshape(x, s)", s=[1, 6 * 77]), "cannot run"),
        (
            unary(
                'y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a"]>(x)', "map(string, float)"
            ),
            "can be made up",
        ),
    ],
)
def test_a_model_that_takes_no_made_up_input_is_not_judged(source, cause):
    result = ort_convert.verify(save(source), run=True)
    assert (result.ok, result.identical, result.needed_inputs) == (False, True, ("x",))
    assert cause in result.unjudged[0]


def test_the_command_exits_3_and_says_why(cli):
    save(beyond_reach(BLANK["root"][1]))
    status, output, errors = cli("verify", "model.onnx", "--run")
    assert (status, output) == (3, 'output "y": not judged\nCANNOT JUDGE\n')
    assert errors.startswith('cannot judge: Output "y" is NaN') and "--inputs" in errors
    status, output, _ = cli("verify", "model.onnx", "--run", "--json")
    result = json.loads(output)
    assert (status, result["ok"], result["needed_inputs"]) == (3, False, ["x"])
    assert result["unjudged"] == [errors.removeprefix("cannot judge: ").rstrip()]


def test_in_a_folder_a_difference_outweighs_a_doubt(cli):
    save(beyond_reach(BLANK["root"][1]), "models/blank.onnx")
    save(linear(), "models/good.onnx")
    assert cli("to-ort", "models", "-o", "out", "--jobs", "1")[0] == 0
    assert cli("verify", "models", "out", "--run")[0] == 3
    assert ort_convert.verify("models", "out", run=True).needed_inputs == ("blank.onnx › x",)
    save(linear(), "models/missing.onnx")
    assert cli("verify", "models", "out", "--run")[0] == 1


@pytest.mark.parametrize("run", [["--run"], []])
def test_a_file_with_no_arrays_is_not_judged(cli, run):
    np.savez("none.npz")
    status, _, errors = cli("verify", save(linear()), "--inputs", "none.npz", *run)
    assert status == 3 and "none.npz holds no arrays" in errors and '"x"' in errors


def test_a_model_without_inputs_needs_no_arrays():
    np.savez("none.npz")
    source = model("g () => (float[2] y) { y = Neg(w) }", w=floats(2))
    assert ort_convert.verify(save(source), inputs="none.npz").input_sets == ("given",)


def test_an_archive_of_other_files_is_refused(cli):
    with ZipFile("text.npz", "w") as archive:
        archive.writestr("x", "words")
    status, _, errors = cli("verify", save(linear()), "--inputs", "text.npz")
    assert status == 1 and "not an .npz" in errors


def test_a_source_that_only_runs_once_converted_cannot_be_judged(cli):
    text = "g (float[1, 4, 3, 3] x) => (float[] y) { y = LRN<size = 2>(x) }"
    status, _, printed = cli("verify", save(model(text)), "--run")
    assert (status, "its source does not" in printed) == (3, True)
