"""The drop-in entry point, beside the official tool."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnxruntime.tools import convert_onnx_models_to_ort as official

import ort_convert
from ort_convert import compat
from tests.support import (
    conv,
    floats,
    op_types,
    python,
    run,
    save,
    tables,
)

IMAGE = floats(1, 8, 6, 6)
FLAGS = [
    "",
    "--output_dir out",
    "--optimization_style Fixed",
    "--optimization_style Runtime --enable_type",
    "--save_optimized_onnx_model --out out",
    "--allow_conversion_failures",
    "--target_platform arm",
    "--target_platform amd64",
    "--custom_op_library LIBRARY",
    "LEVEL",
]


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("given", ["in", "in/m.v1.onnx"])
def test_drop_in_writes_the_official_names(monkeypatch, flags, given):
    from onnxruntime_extensions import get_library_path

    if flags == "LEVEL":
        monkeypatch.setenv(compat.LEVEL_VARIABLE, "basic")
    arguments = [given, *flags.replace("LEVEL", "").replace("LIBRARY", get_library_path()).split()]

    def files_after(convert):
        for folder in ("in", "out"):
            shutil.rmtree(folder, ignore_errors=True)
        save(conv(), "in/m.v1.onnx")
        save(conv(), "in/sub/other.onnx")
        if "failures" in flags:
            Path("in/bad.onnx").write_bytes(b"")
        convert()
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def run_official():
        monkeypatch.setattr("sys.argv", ["official", *arguments])
        parsed = vars(official.parse_args())
        parsed["optimization_styles"] = parsed.pop("optimization_style")
        parsed["custom_op_library_path"] = parsed.pop("custom_op_library")
        official.convert_onnx_models_to_ort(**parsed)

    theirs = files_after(run_official)
    ours = files_after(lambda: compat.main(arguments))
    assert ours.keys() == theirs.keys()
    for _ in range(3):
        assert files_after(lambda: compat.main(arguments)) == ours
    for path in (path for path in ours if path.suffix == ".ort"):
        np.testing.assert_allclose(run(str(path), x=IMAGE), run(conv(), x=IMAGE), atol=1e-4)


def test_drop_in_function_and_exit_status():
    compat.convert_onnx_models_to_ort(save(conv()))
    assert os.listdir() == ["model.onnx"]
    compat.convert_onnx_models_to_ort(Path("model.onnx"), None, [official.OptimizationStyle.Fixed])
    assert sorted(os.listdir()) == ["model.onnx", "model.ort", "model.required_operators.config"]
    Path("bad.onnx").write_bytes(b"")
    assert compat.main(["."]) == compat.main(["absent.onnx"]) == 1


def test_the_styles_are_our_levels_and_need_no_runtime():
    save(conv())
    code = """import sys; sys.modules["onnxruntime"] = None
from ort_convert import compat
sys.exit(compat.main(["model.onnx", "--save_optimized_onnx_model"]))"""
    assert python(code).returncode == 0
    for name, level in {"model.ort": "cpu", "model.with_runtime_opt.ort": "standard"}.items():
        assert Path(name).read_bytes() == ort_convert.dumps("model.onnx", optimize=level)


@pytest.mark.parametrize(
    ("level", "left"),
    [("disable", ["Neg", "Conv", "Relu"]), ("basic", ["Conv", "Relu"]), ("layout", ["FusedConv"])],
)
def test_the_variable_sets_the_level(monkeypatch, level, left):
    monkeypatch.setenv(compat.LEVEL_VARIABLE, level)
    assert compat.main([str(save(conv()))]) == 0
    assert op_types(tables(Path(f"model.{level}.ort").read_bytes()).graph) == left


def test_the_fusions_of_the_runtime_style_replay():
    assert compat.main([str(save(conv()))]) == 0
    config = Path("model.required_operators.with_runtime_opt.config").read_text()
    assert all(name in config for name in ("FusedConv", "Relu"))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.enable_saved_runtime_optimizations", "1")
    options.enable_profiling = True
    session = onnxruntime.InferenceSession("model.with_runtime_opt.ort", options)
    np.testing.assert_allclose(session.run(None, {"x": IMAGE}), run(conv(), x=IMAGE), atol=1e-4)
    assert "FusedConv" in Path(session.end_profiling()).read_text()
