"""`verify` as the gate for a file with smaller weights."""

import json
import os
import shlex

import numpy as np
import pytest

import ort_convert
from ort_convert import ConvertError
from ort_convert.cli import main
from tests.examining.verifying.support import verdict
from tests.support import ROOT, floats, model, run, save

LAYER = "g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }"
W = floats(64, 64)
SAMPLES = [{"x": floats(4, 64, seed=seed)} for seed in range(6)]


def pair(source, other=None, form="int8"):
    ort_convert.to_ort(other or source, "small.ort", weights=form)
    return str(save(source)), "small.ort"


def saved(samples=SAMPLES, folder="data"):
    os.makedirs(folder)
    for number, sample in enumerate(samples):
        np.savez(f"{folder}/{number}.npz", **sample)
    return folder


def test_to_ort_claims_nothing_and_its_command_runs_on_samples(capsys):
    assert main(["to-ort", str(save(model(LAYER, w=W))), "--weights", "int8"]) == 0
    claim, _, command = capsys.readouterr().out.partition("ort-convert")
    assert "has not been measured" in claim
    assert command.endswith("--inputs SAMPLES\n")
    saved(folder="SAMPLES")
    assert main(shlex.split(command)) == 0


@pytest.mark.parametrize("flags", [[], ["--run"], ["--max-error", "9"], ["--tolerance", "0"]])
def test_made_up_inputs_give_no_verdict_and_no_figures(flags, capsys):
    assert main(["verify", *pair(model(LAYER, w=W)), "--json", *flags]) == 3
    found = json.loads(capsys.readouterr().out)
    assert found["needed_inputs"] == ["x"]
    assert found["outputs"][0]["relative_error"] is None


@pytest.mark.parametrize("inputs", [None, SAMPLES])
@pytest.mark.parametrize("fault", ["n = Neg(a) y = Sqrt(n)", "y = Gather(a, far)"])
def test_a_file_that_gives_nan_or_does_not_run_is_different(fault, inputs):
    def build(end):
        body = "p = MatMul(x, w) a = Abs(p) s = Size(x) far = Unsqueeze(s, zero)"
        return model(f"g (float[N, 64] x) => (float[] y) {{ {body} {end} }}", w=W, zero=[0])

    files = pair(build("y = Sqrt(a)"), build(fault))
    assert verdict(ort_convert.verify(*files, inputs=inputs)) == "different"


def test_nan_that_the_source_has_too_is_no_fault():
    rows = np.concatenate([floats(4, 64), np.full((1, 64), np.nan, np.float32)])
    assert ort_convert.verify(*pair(model(LAYER, w=W)), inputs={"x": rows}).ok


@pytest.mark.parametrize("form", ["float16", "int8", "int4"])
@pytest.mark.parametrize(
    ("factor", "flags", "status"),
    [
        (1.07, [], 0),
        (1.45, [], 3),
        (1.45, ["--max-error", "0.5"], 0),
        (1.45, ["--max-error", "0.4"], 1),
        (1.07, ["--max-error", "0.05"], 1),
        (1.45, ["--max-error", "0.4", "--min-cosine", "0.9"], 1),
    ],
)
def test_one_limit_holds_for_every_form(form, factor, flags, status, capsys):
    text = LAYER.replace("MatMul(x, w)", "Conv(x, w)").replace("64]", "64, 1]")
    files = pair(model(text, w=W[..., None]), model(text, w=W[..., None] * factor), form)
    inputs = saved([{"x": sample["x"][..., None]} for sample in SAMPLES])
    assert main(["verify", *files, "--inputs", inputs, *flags]) == status
    shown = capsys.readouterr().out.partition("relative error ")[2].partition(",")[0]
    assert float(shown) == pytest.approx(factor - 1, abs=0.005)


def decoder(cache_factor=1.0):
    names = [f"present.{layer}.{kind}" for layer in range(3) for kind in ("key", "value")]
    proto = model(LAYER, w=W, k=np.float32(cache_factor))
    for name in names:
        proto.graph.node.add(op_type="Mul", input=["x", "k"], output=[name])
        proto.graph.output.add().CopyFrom(proto.graph.output[0])
        proto.graph.output[-1].name = name
    return proto


def test_outputs_are_picked_by_patterns():
    files = pair(decoder(), decoder(1.5))
    assert verdict(ort_convert.verify(*files, inputs=SAMPLES)) == "unjudged"
    assert ort_convert.verify(*files, inputs=SAMPLES, outputs="y").ok
    result = ort_convert.verify(*files, inputs=SAMPLES, outputs=["*.1.*", "y"], max_error=0.1)
    found = {output.name: output.matches for output in result.outputs}
    assert found == {"y": True, "present.1.key": False, "present.1.value": False}
    with pytest.raises(ConvertError, match=r'"logits" matches no output. Give one of "y"'):
        ort_convert.verify(*files, inputs=SAMPLES, outputs=["y", "logits"])


def test_an_exact_file_is_judged_by_the_picked_outputs_too():
    ort_convert.to_ort(decoder(1.5), "other.ort", supplement=False)
    assert ort_convert.verify(save(decoder()), "other.ort", outputs="y").ok
    assert not ort_convert.verify("model.onnx", "other.ort", outputs="present*").ok


def test_a_cache_takes_one_line(capsys):
    assert main(["verify", *pair(decoder(), decoder(1.5)), "--inputs", saved()]) == 3
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "present" in line)
    assert line.startswith("6 outputs, of which 0 pass") and "relative error 0.5" in line


def biased(bias):
    text = "g (float[N, 64] x) => (float[] logits) { p = MatMul(x, w) logits = Add(p, b) }"
    return model(text, w=np.eye(64, dtype=np.float32), b=np.float32([0, bias] + [0] * 62))


def test_flipped_samples_are_listed_beside_their_margins(capsys):
    rows = np.zeros((4, 10, 64), np.float32)
    rows[..., 0] = 9
    rows[1, 3, 1], rows[3, 0, 1], rows[3, 5, 1] = 8.875, 8.75, 8.9375
    files, folder = pair(biased(0), biased(0.5)), saved([{"x": each} for each in rows])
    (output,) = ort_convert.verify(*files, inputs=folder).outputs
    assert (output.agreement, output.sample_agreement) == (37 / 40, 0.5)
    flips = [(flip.sample, flip.changed, flip.choices, flip.margin) for flip in output.flips]
    assert flips == [("3.npz", 2, 10, 0.25), ("1.npz", 1, 10, 0.125)]
    main(["verify", *files, "--inputs", folder])
    assert "3.npz: 2 of 10 changed, margin in the source 0.25" in capsys.readouterr().out


@pytest.mark.parametrize("classes", [1, 2])
def test_the_limits_on_the_page_pass_two_classes_that_always_agree(classes):
    def build(shift):
        text = """g (float[N, 64] x) => (float[] logits) {
            h = MatMul(x, w) r = Relu(h) logits = Gemm(r, v, b) }"""
        head = np.eye(64, classes, dtype=np.float32)
        return model(text, w=np.eye(64, dtype=np.float32), v=head, b=np.float32([shift] * classes))

    # The last sample is a near tie, so its scores are small, and their cosine is low.
    rows = [[[first, second] + [0] * 62] for first, second in ((3, 0), (2, 4), (5, 1), (0.02, 0))]
    files, folder = pair(build(0), build(0.04)), saved([{"x": np.float32(x)} for x in rows])
    page = (ROOT / "docs/checking.md").read_text("utf-8").splitlines()
    (gate,) = (line for line in page if line.startswith("$") and "--min-agreement" in line)
    assert main(["verify", *files, "--inputs", folder, *gate.split("samples")[1].split()]) == 0


def test_labels_are_held_to_the_share_that_changes():
    def build(bias):
        proto = biased(bias)
        proto.graph.node.add(op_type="ArgMax", input=["logits"], output=["label"])
        proto.graph.node[-1].attribute.add(name="axis", type=2, i=1)
        proto.graph.output[0].name, proto.graph.output[0].type.tensor_type.elem_type = "label", 7
        return proto

    rows = np.eye(64, dtype=np.float32)[:5] * np.float32([[0.1], [9], [9], [9], [9]])
    files, inputs = pair(build(0), build(0.5)), {"x": rows}
    assert ort_convert.verify(*files, inputs=inputs).outputs[0].relative_error == 0.2
    assert verdict(ort_convert.verify(*files, inputs=inputs)) == "unjudged"
    assert verdict(ort_convert.verify(*files, inputs=inputs, max_error=0.1)) == "different"
    assert ort_convert.verify(*files, inputs=inputs, max_error=0.1, min_agreement=0.8).ok


def test_each_model_of_a_folder_has_its_own_samples():
    save(model(LAYER, w=W), "models/a.v2.onnx")
    save(decoder(), "models/text/b.onnx")
    ort_convert.convert_all("models", output_dir="out", weights="int8")
    saved(folder="data/text/b")
    result = ort_convert.verify("models", "out", inputs="data")
    assert (verdict(result), result.needed_inputs) == ("unjudged", ("a.v2.onnx › x",))
    np.savez("data/a.v2.npz", **SAMPLES[0])
    result = ort_convert.verify("models", "out", inputs="data", outputs="*.0.key")
    assert result.ok
    assert [output.samples for output in result.outputs] == [1, 6]
    assert main(["verify", "models", "out", "--inputs", "data", "--max-error", "0.001"]) == 1
    with pytest.raises(ConvertError, match="matches no output"):
        ort_convert.verify("models", "out", inputs="data", outputs="z")
    with pytest.raises(ConvertError, match="no samples for any"):
        ort_convert.verify("models", "out", inputs="data/text")


def test_a_fault_is_located_inside_a_nested_if():
    def build(factor):
        text = """g (bool c, float[N, 64] x) => (float[] y) { y = If(c) <
            then_branch = a () => (float[] p) { p = If(c) <
                then_branch = d () => (float[] r) {
                    [one] h = MatMul(x, w) t = Tanh(h) [two] r = MatMul(t, v) },
                else_branch = e () => (float[] s) { s = Neg(x) }> },
            else_branch = b () => (float[] q) { q = Tanh(x) }> }"""
        return model(text, w=W, v=W.T * factor)

    inputs = {"c": True, **SAMPLES[0]}
    result = ort_convert.verify(*pair(build(1), build(1.5)), inputs=inputs, locate=True)
    assert [place.node for place in result.layer_errors] == ["two", "one"]


@pytest.mark.parametrize("seed", ["", "<seed = 5.0>"])
@pytest.mark.parametrize("level", ["cpu", "standard"])
def test_both_runs_get_the_same_noise(seed, level):
    def build(w):
        text = f"""g (float[N, 64] x) => (float[] y) {{
            r = RandomNormalLike{seed}(x) s = Add(x, r) p = MatMul(s, w)
            d = Dropout(p, half, yes) y = Loop(two, "", d) <
            body = b (int64 i, bool c, float[?, ?] v) => (bool k, float[?, ?] u) {{
                k = Identity(c) n = RandomUniformLike(v) u = Mul(v, n) }}> }}"""
        return model(text, w=w, two=2, half=np.float32(0.5), yes=True)

    options = {"inputs": SAMPLES, "weights": "int8", "optimize": level, "max_error": 0.02}
    first, second = (ort_convert.verify(save(build(W)), **options) for _ in range(2))
    assert first.ok and first.outputs == second.outputs
    wrong = ort_convert.verify(*pair(build(W), build(-W)), inputs=SAMPLES, max_error=0.1)
    assert verdict(wrong) == "different"


def test_noise_that_cannot_be_shared_is_not_judged():
    def build(name):
        body = f"{name} = RandomNormalLike(x) s = Add(x, {name}) y = MatMul(s, w)"
        return model(LAYER.replace("y = MatMul(x, w)", body), w=W)

    result = ort_convert.verify(*pair(build("r"), build("q")), inputs=SAMPLES, max_error=0.1)
    assert "other noise" in result.unjudged[0]


def voice(phase=0.0, pitch=0.2, hiss=0.01, pace=1.0):
    """Each phoneme lasts some frames, and a frame is a tone whose loudness is partly noise."""
    text = """g (float[P] lengths) => (float[] output) {
        scaled = Mul(lengths, pace) durations = Ceil(scaled) total = ReduceSum(durations)
        count = Cast<to = 7>(total) size = Concat<axis = 0>(front, count)
        ones = ConstantOfShape<value = float[1] {1}>(size) noise = RandomUniformLike(ones)
        tone = ConvTranspose<strides = [256]>(noise, frame) static = RandomNormalLike(tone)
        quiet = Mul(static, hiss) both = Add(tone, quiet) output = Tanh(both) }"""
    frame = np.sin(np.arange(256) * pitch + phase) * np.hanning(256) * np.ones((16, 1, 1)) / 20
    numbers = {"frame": frame, "pace": pace, "hiss": hiss}
    return model(text, front=[1, 16], **{name: np.float32(x) for name, x in numbers.items()})


LENGTHS = [{"lengths": np.float32([2.5] * 20 + [last])} for last in (2.5, 2.9999, 3.5)]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"phase": 1}, "same"),
        ({"pace": 1.0001}, "same"),  # One duration is a near tie.
        ({"pitch": 0.25}, "different"),
        ({"hiss": 0.03}, "different"),
        ({"pace": 1.3}, "unjudged"),
    ],
)
def test_a_voice_is_judged_by_its_spectrum(change, expected):
    files = pair(voice(), voice(**change))
    result = ort_convert.verify(*files, inputs=LENGTHS, max_error=0.1)
    assert verdict(result) == expected
    assert result.outputs[0].by_spectrum == (expected != "unjudged")


def test_the_voice_of_the_tests_changes_its_length_at_a_near_tie():
    sizes = [run(voice(pace=pace), **LENGTHS[1])[0].size for pace in (1, 1.0001)]
    assert sizes[1] == sizes[0] + 256
