import json
import sys
from pathlib import Path

import numpy as np
import pytest

import ort_convert
from ort_convert.cli import main
from tests.support import branching, floats, has, model, posix, python, save

HEAVY = "g (float[N, 256] x) => (float[N, 256] y) { [mm] h = MatMul(x, w) [act] y = Sin(h) }"
ODD_NAME = 'a"b\\c}, {\n[red]\x1b'


def test_both_formats_are_timed_by_operator_and_node():
    source = save(model(HEAVY, w=floats(256, 256)))
    converted = ort_convert.to_ort(source).destination
    result = ort_convert.profile(source, converted, dims={"N": 7}, seconds=0)
    assert result.inputs == {"x": (7, 256)}
    assert result.ratio > 0
    assert "this machine" in result.notes[-1]
    for timing in result.models:
        assert {(t.name, t.op_type) for t in timing.nodes} == {("mm", "MatMul"), ("act", "Sin")}
        assert sum(t.share for t in timing.operators) == pytest.approx(1)
        assert min(timing.load_seconds, timing.median_seconds) > 0
        assert sys.platform == "win32" or timing.peak_bytes > 256 * 256 * 4


def test_a_branch_counts_once():
    (timing,) = ort_convert.profile(
        save(branching()), inputs={"c": np.array(True)}, seconds=0
    ).models
    assert {t.op_type for t in timing.operators} == {"Add", "LeakyRelu"}


def test_names_stay_text(capsys):
    proto = model(HEAVY, w=floats(256, 256))
    proto.graph.node[0].name = ODD_NAME
    assert main(["profile", str(save(proto)), "--seconds", "0", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    if names := {node["name"] for node in result["models"][0]["nodes"]}:
        assert names == {ODD_NAME, "act"}
    else:  # Older releases do not escape the name, so their record is not JSON.
        assert not has(onnxruntime="1.32") and "upgrade onnxruntime" in result["notes"][-2]
    assert main(["profile", "model.onnx", "--seconds", "0"]) == 0
    printed = capsys.readouterr()
    assert "\x1b" not in printed.out
    assert "made up" in printed.err


def test_files_with_other_inputs_are_refused(capsys):
    first, second = save(model(HEAVY, w=floats(256, 256))), save(branching(), "other.onnx")
    assert main(["profile", str(first), str(second), "--seconds", "0"]) == 1
    assert "cannot run other.onnx" in capsys.readouterr().err


def test_scripts_in_the_working_folder_are_not_run():
    Path("pickle.py").write_text("open('ran', 'w')")
    (timing,) = ort_convert.profile(save(model(HEAVY, w=floats(256, 256))), seconds=0).models
    assert not Path("ran").exists()
    assert sys.platform == "win32" or timing.peak_bytes


@posix("a limit on the size of files")
def test_a_full_temporary_folder_costs_only_the_times_by_node():
    code = """import resource, signal, sys
from ort_convert.cli import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
sys.exit(main(sys.argv[1:]))"""
    result = python(code, "profile", save(model(HEAVY, w=floats(256, 256))), "--seconds", 0)
    assert result.returncode == 0 and "is full" in result.stderr
    assert "median run" in result.stdout and "MatMul" not in result.stdout


@posix("the peak memory of a process")
def test_the_record_of_a_long_loop_is_cut_short():
    text = """g (float[4] x) => (float[4] y) { y = Loop(trips, "", x) <
        body = b (int64 i, bool c, float[4] v) => (bool k, float[4] u) {
            k = Identity(c) a = Sin(v) u = Cos(a) }> }"""
    code = """import ort_convert
from ort_convert.examining.profiling.memory import own_peak
result = ort_convert.profile("model.onnx", inputs={"x": [1, 2, 3, 4]}, seconds=0)
print(own_peak(), *(time.name for time in result.models[0].operators), *result.notes)"""
    save(model(text, trips=100_000))
    peak, *words = python(code).stdout.split()
    assert int(peak) < 1e9  # The whole record takes 2 GB.
    assert {"Sin", "Cos", "start."} <= set(words)
