"""Files that the runtime optimised or wrote, written again by us."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import ort_convert
from ort_convert import compat, runtime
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


@pytest.fixture
def on_arm(monkeypatch):
    """A stand-in for the aarch64 runtime, which keeps a float16 Conv. The result is that model."""
    text = "g (float16[1, 8, 6, 6] x) => (float16[1, 16, 4, 4] y) { y = Conv(x, w) }"
    source = model(text, w=floats(16, 8, 3, 3).astype("f2"))
    kept = ort_convert.dumps(source, allow_unsupported=True, supplement=False)
    monkeypatch.setattr(runtime, "optimize", lambda _, path, *others: path.write_bytes(kept))
    monkeypatch.setattr(runtime, "check_loads", lambda *_: None)
    return source


@pytest.mark.parametrize("style", ["fixed", "runtime"])
def test_nodes_of_an_arm_host_stay_out_of_the_file(on_arm, style):
    (warning, *_) = reversed(ort_convert.to_ort(on_arm, "m.ort", optimize=style).warnings)
    assert "writes nodes that only ARM runs" in warning
    assert ort_convert.validate("m.ort", runtime_version="1.32").ok
    x = IMAGE.astype("f2")
    np.testing.assert_allclose(run("m.ort", x=x), run(on_arm, x=x), atol=2e-2)


def test_the_target_platform_arm_accepts_what_only_arm_has(on_arm):
    report = ort_convert.to_ort(on_arm, "m.ort", optimize="fixed", target_platform="arm")
    assert op_types(tables(Path("m.ort").read_bytes()).graph) == ["Conv"]
    assert "only ARM runs" in report.warnings[0]
    with pytest.raises(ort_convert.UnsupportedModelError, match="--target-platform arm"):
        ort_convert.dumps("m.ort")
    assert ort_convert.dumps("m.ort", target_platform="arm") == Path("m.ort").read_bytes()


def test_the_drop_in_converts_on_an_arm_host(on_arm):
    assert compat.main([str(save(on_arm)), "--save_optimized_onnx_model"]) == 0
    assert "Cast" in Path("model.required_operators.config").read_text()
    assert Path("model.optimized.onnx").exists()
