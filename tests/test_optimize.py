"""Optimising, rewriting, batches on any executor, and the drop-in entry point."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnxruntime.tools import convert_onnx_models_to_ort as official

import ort_convert
from ort_convert import compat
from tests.support import (
    branching,
    floats,
    linear,
    model,
    op_types,
    run,
    save,
    tables,
    written_by_runtime,
)

IMAGE = floats(1, 8, 6, 6)


def conv():
    text = (
        "g (float[1, 8, 6, 6] x) => (float[1, 16, 4, 4] y) { v = Neg(w) c = Conv(x, v) "
        "y = Relu(c) }"
    )
    return model(text, w=floats(16, 8, 3, 3))


@pytest.mark.parametrize("platform", [None, "amd64", "arm"])
def test_fixed_bakes_fusions_in_but_no_layout_of_this_cpu(platform):
    data = ort_convert.dumps(conv(), optimize="fixed", target_platform=platform)
    assert [node.operation.label for node in tables(data).graph.nodes] == [
        "com.microsoft.FusedConv"
    ]
    assert ort_convert.inspect(data).alignment == 64
    np.testing.assert_allclose(run(data, x=IMAGE), run(conv(), x=IMAGE), atol=1e-4)


def test_runtime_style_keeps_fusions_that_the_runtime_replays():
    report = ort_convert.to_ort(conv(), "m.ort", optimize="runtime")
    graph = tables(Path("m.ort").read_bytes()).graph
    assert (report.exact, op_types(graph), len(graph.saved_optimizations)) == (
        False,
        ["Conv", "Relu"],
        1,
    )
    assert "com.microsoft;1;FusedConv" in ort_convert.required_operators("m.ort").config
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.enable_saved_runtime_optimizations", "1")
    options.enable_profiling = True
    session = onnxruntime.InferenceSession("m.ort", options)
    np.testing.assert_allclose(session.run(None, {"x": IMAGE}), run(conv(), x=IMAGE), atol=1e-4)
    assert "FusedConv" in Path(session.end_profiling()).read_text()


@pytest.mark.parametrize("style", ["fixed", "runtime"])
def test_optimised_files_are_reproducible(style):
    assert len({ort_convert.dumps(branching(), optimize=style) for _ in range(6)}) == 1


def test_when_the_runtime_refuses_our_message_names_the_place():
    source = model("g (float x) => (float y) { [n] y = Neg(z) }")
    with pytest.raises(ort_convert.InvalidModelError, match=r'node\[0\] "n": reads "z"'):
        ort_convert.to_ort(source, "m.ort", optimize="fixed")
    assert os.listdir() == []


def test_rewriting_aligns_and_gives_one_result(cli):
    results = {ort_convert.dumps(written_by_runtime(conv())) for _ in range(4)}
    assert cli("to-ort", "theirs.ort", "-o", "ours.ort")[0] == 0
    assert results == {Path("ours.ort").read_bytes()} == {ort_convert.dumps("ours.ort")}
    assert ort_convert.inspect("ours.ort").alignment == 64
    np.testing.assert_equal(run("ours.ort", x=IMAGE), run(conv(), x=IMAGE))


def test_rewriting_our_own_file_keeps_its_supplement():
    assert ort_convert.dumps(ort_convert.dumps(linear())) == ort_convert.dumps(linear())


def assert_converts_all(executor):
    save(linear(), "zoo/a.onnx")
    Path("zoo/b.onnx").write_bytes(b"")
    good, bad = ort_convert.convert_all("zoo", output_dir="out", executor=executor)
    assert (good.destination, good.error, "empty" in bad.error) == (
        str(Path("out/a.ort")),
        None,
        True,
    )
    assert Path("out/a.ort").read_bytes() == ort_convert.dumps(linear())
    save(branching(), "zoo/b.onnx")
    assert [
        report.error
        for report in ort_convert.convert_all(["zoo"], output_dir="out", executor=executor)
    ] == [None, None]


def test_convert_all_on_threads():
    with ThreadPoolExecutor(2) as executor:
        assert_converts_all(executor)


def test_convert_all_on_dask():
    from distributed import Client

    with Client(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:
        assert_converts_all(client.get_executor())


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
