"""How samples are given and checked, and what the commands do with them."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import ort_convert
from tests.passes.calibrating.support import calibrated, error, residual, samples
from tests.support import RELEASE, save

FLAGS = (
    "--weights",
    "int8",
    "--calibrate",
    "samples",
    *["--runtime-version", RELEASE] * bool(RELEASE),
)


def save_samples(folder="samples", **options):
    Path(folder).mkdir(parents=True)
    for number, feeds in enumerate(samples(**options)):
        np.savez(f"{folder}/{number}.npz", **feeds)


def test_a_folder_and_a_generator_give_the_same_bytes():
    save_samples()
    calibrated(residual(), "samples", file="a.ort")
    calibrated(residual(), iter(samples()), file="b.ort")
    assert Path("a.ort").read_bytes() == Path("b.ort").read_bytes()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (samples(7), "needs 8 samples or more, and got 7"),
        ([*samples(), {"x": np.full((1, 32, 16, 16), np.nan)}], 'sample 12.*"x" holds NaN'),
        ([*samples(), {"x": np.zeros((1, 3, 16, 16))}], r"sample 12.*shape \[1, 3, 16, 16\]"),
        ([{"image": np.zeros(3)}], 'no input "image"'),
    ],
)
def test_bad_samples_are_refused(given, message):
    with pytest.raises(ort_convert.ConvertError, match=message):
        calibrated(residual(), given)
    assert not Path("small.ort").exists()


def test_a_wrong_folder_is_told_from_too_few_samples(cli):
    status, _, said = cli("to-ort", save(residual()), *FLAGS)
    assert status == 1 and "samples" in said and "got 1" not in said
    with pytest.raises(FileNotFoundError):
        calibrated(residual(), "samples")
    Path("samples").mkdir()
    np.save("samples/0.npy", samples()[0]["x"])
    with pytest.raises(ort_convert.ConvertError, match=r'got 0.* not read: "0.npy"'):
        calibrated(residual(), "samples")


@pytest.mark.parametrize("value", [0, 1e30, np.inf])
def test_samples_without_spread_or_bounds_give_a_file(value):
    calibrated(residual(), [{"x": np.full((1, 32, 16, 16), value, np.float32)}] * 8)
    assert ort_convert.validate("small.ort").ok


def test_without_the_runtime_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ort_convert.ConvertError, match="`runtime` extra"):
        calibrated(residual())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--calibrate s", "goes with --weights int8 or int4"),
        ("--calibrate s --weights float16", "goes with --weights int8 or int4"),
        ("--calibrate s --weights int8 --optimize none", "needs the optimiser"),
        ("--weights int8 --max-error 0.1", "need the samples"),
        ("--calibrate s --weights int8 --max-error 0", "above 0"),
    ],
)
def test_flags_that_do_not_go_together(cli, flags, message):
    status, _, said = cli("to-ort", "model.onnx", *flags.split())
    assert status == 2 and message in said


def test_verify_refuses_a_limit_that_calibration_cannot_take(cli):
    status, _, said = cli("verify", save(residual()), *FLAGS, "--max-error", 0)
    assert status == 2 and "above 0" in said


def test_the_summary_gives_what_was_measured(cli):
    save_samples()
    status, shown, _ = cli("to-ort", save(residual()), *FLAGS, "--keep-float", "last")
    assert status == 0 and "not been measured" not in shown
    assert "Relative error 0.0" in shown and "on 3 samples that it was not fitted to" in shown
    assert 'Left in float, 1 of 3 layers: "last"' in shown
    (report,) = json.loads(cli("to-ort", "model.onnx", *FLAGS, "--json")[1])
    assert [layer["form"] for layer in report["calibration"]["layers"]] == ["integer"] * 3


def test_the_other_commands_take_the_samples(cli):
    save_samples()
    save(residual())
    assert "QLinearConv" in cli("ops-config", "model.onnx", *FLAGS)[1]
    assert cli("validate", "model.onnx", *FLAGS)[0] == 0
    assert cli("inspect", "model.onnx", *FLAGS, "--provider", "nnapi")[0] == 0
    assert cli("verify", "model.onnx", *FLAGS, "--inputs", "samples", "--max-error", 0.005)[0] == 0


def test_each_model_of_a_folder_gets_its_own_samples(cli):
    for name, size in (("a", 16), ("deep/a", 12)):
        save(residual(inputs=f"float[1, 32, {size}, 16] x"), f"models/{name}.onnx")
        save_samples(f"samples/{name}", shape=(1, 32, size, 16))
    assert cli("to-ort", "models", "-o", "out", *FLAGS, "--jobs", 1)[0] == 0
    assert error(residual(), file="out/a.ort") < 0.04
    with pytest.raises(ValueError, match="for one model only"):
        ort_convert.convert_all("models", weights="int8", calibrate=iter(samples()))


def test_no_model_is_fitted_to_the_samples_of_another(cli):
    save(residual(), "models/a.onnx")
    save(residual(), "models/b.onnx")
    save_samples("samples/a")
    command = ("to-ort", "models", "-o", "out", *FLAGS, "--jobs", 1)
    status, _, said = cli(*command)
    assert status == 1 and "b.onnx" in said and "a.onnx" not in said
    assert not Path("out").exists()
    Path("samples/a").rename("samples/shared")
    assert cli(*command)[0] == 0


def test_update_and_the_depfile_know_the_samples(cli):
    save(residual(), "models/a.onnx")
    save_samples()
    command = ("to-ort", "models", "-o", "out", "--update", "--depfile", "out.d", *FLAGS)
    assert "1 model converted" in cli(*command)[1]
    assert "1 unchanged" in cli(*command)[1]
    inputs = Path("out.d").read_text().splitlines()[0].split()
    assert "samples/11.npz" in inputs and inputs[-1].endswith("samples")
    np.savez("samples/3.npz", **samples(seed=2)[0])
    assert "1 model converted" in cli(*command)[1]


def test_a_copy_of_a_sample_is_not_held_out():
    report = calibrated(residual(), [*samples(8), *samples(8)])
    assert (report.calibration.fitted_samples, report.calibration.checked_samples) == (6, 2)
    assert any("repeat" in note for note in calibrated(residual(), samples(1) * 8).notes)
