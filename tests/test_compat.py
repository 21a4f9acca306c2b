"""The drop-in entry point, beside the official tool."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from onnxruntime.tools import convert_onnx_models_to_ort as official

from ort_convert import compat
from tests.pipeline.test_by_runtime import IMAGE, conv
from tests.support import (
    run,
    save,
)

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
