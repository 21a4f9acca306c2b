"""The levels, through each function and command that takes them."""

import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from inspect import signature
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_convert
from ort_convert.cli import progress
from ort_convert.graph.streams.progress import listening
from ort_convert.graph.streams.source import open_source
from ort_convert.passes.optimizing import RULES
from ort_convert.pipeline.options import FLAGS, Options
from ort_convert.pipeline.to_ort import write_ort
from tests.support import floats, linear, model, op_types, python, run, save, tables

IMAGE = floats(1, 8, 6, 6)
FUSION = "fuse_activation_into_conv"
levels = pytest.mark.parametrize("level", ["cpu", "standard"])


def block():
    text = """g (float[1, 8, 6, 6] x) => (float[1, 16, 4, 4] y) {
        c = Conv(x, w) n = BatchNormalization(c, s, b, m, v) y = Relu(n) }"""
    vectors = {name: floats(16, seed=seed) ** 2 + 1 for seed, name in enumerate("sbmv")}
    return model(text, w=floats(16, 8, 3, 3), **vectors)


def operators(proto):
    return [node.op_type for node in proto.graph.node]


@pytest.mark.parametrize(
    ("level", "left"), [("cpu", ["FusedConv"]), ("standard", ["Conv", "Relu"])]
)
def test_the_report_describes_the_file(level, left):
    report = ort_convert.to_ort(save(block()), optimize=level)
    assert op_types(tables(Path("model.ort").read_bytes()).graph) == left
    assert (report.exact, report.nodes_before, report.nodes_after) == (True, 3, len(left))
    assert report.optimizations.get(FUSION) == 1  # At `standard`, as a saved fusion.
    assert report in {report}
    stripped = ort_convert.strip("model.ort", "bare.ort")
    assert stripped.output_bytes == report.output_bytes - report.supplement_bytes
    bare = ort_convert.dumps(block(), optimize=level, supplement=False)
    assert Path("bare.ort").read_bytes() == bare
    assert ort_convert.to_ort("model.ort", "again.ort").supplement_bytes == report.supplement_bytes
    assert ort_convert.load("model.ort") == block()


def test_no_flags_write_the_cpu_file_and_say_so(cli):
    status, printed, notes = cli("to-ort", save(block()))
    assert (status, "3 nodes -> 1," in printed) == (0, True)
    (note,) = notes.splitlines()
    assert "--provider" in note
    assert Path("model.ort").read_bytes() == ort_convert.dumps(block(), optimize="cpu")
    assert cli("to-ort", "model.onnx", "--optimize", "cpu")[2] == ""


@pytest.mark.parametrize(
    ("flags", "level"), [("--optimize none", None), ("--allow-unsupported", "standard")]
)
def test_flags_that_change_the_level(cli, flags, level):
    assert cli("to-ort", save(block()), *flags.split())[0] == 0
    assert Path("model.ort").read_bytes() == ort_convert.dumps(block(), optimize=level)


def test_an_ort_file_is_only_written_again():
    for supplement in (True, False):
        plain = ort_convert.dumps(block(), optimize=None, supplement=supplement)
        assert op_types(tables(ort_convert.dumps(plain)).graph) == operators(block())


def test_other_commands_mean_the_file_that_to_ort_writes(cli):
    source = model("g (float s) => (float[2] y) { y = DequantizeLinear(w, s) }", 21, 10)
    source.graph.initializer.append(
        onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [2], [1, 2])
    )
    save(source)
    for command in ("to-ort", "verify", "validate", "ops-config"):
        assert cli(command, "model.onnx")[0] == 0
        assert cli(command, "model.onnx", "--optimize", "none")[0] == 1


def test_the_command_advises_on_a_large_supplement(cli):
    text = "g (float[1, 256] x) => (float[1, 256] y) { t = Tanh(w) y = MatMul(x, t) }"
    assert "--no-supplement" in cli("to-ort", save(model(text, w=floats(256, 256))))[2]


def test_batches_take_the_level_to_their_workers():
    save(block(), "in/a.onnx")
    with ProcessPoolExecutor(1) as pool:
        (report,) = ort_convert.convert_all("in", executor=pool, optimize="cpu", skip_rules=FUSION)
    assert (report.nodes_after, FUSION in report.optimizations) == (2, False)


def test_configs_follow_the_level(cli):
    ort_convert.to_ort(save(block()), optimize="cpu")
    config = cli("ops-config", "model.onnx", "--optimize", "cpu")[1]
    assert "FusedConv" in config
    assert config == cli("ops-config", "model.ort")[1]
    skipping = cli("ops-config", "model.onnx", "--optimize", "cpu", "--skip-rule", FUSION)[1]
    assert "Conv" in skipping and "FusedConv" not in skipping


@pytest.mark.parametrize(("alias", "level"), [("fixed", "cpu"), ("runtime", "standard")])
def test_the_official_names_are_our_levels(cli, alias, level):
    assert cli("to-ort", save(block()), "--optimize", alias)[0] == 0
    assert Path("model.ort").read_bytes() == ort_convert.dumps(block(), optimize=level)


@pytest.mark.parametrize("arguments", ["model.onnx --optimize", "--optimize model.onnx"])
def test_a_bare_optimize_is_cpu(cli, arguments):
    save(block())
    assert cli("to-ort", *arguments.split())[0] == 0
    assert Path("model.ort").read_bytes() == ort_convert.dumps(block(), optimize="cpu")


def test_keywords_are_shown_and_checked():
    assert all(f"{name}: " in ort_convert.to_ort.__doc__ for name in FLAGS)
    assert FLAGS.keys() < signature(ort_convert.to_ort).parameters.keys()
    with pytest.raises(TypeError, match="'optimise'"):
        ort_convert.dumps(block(), optimise="cpu")


@levels
def test_verify_converts_at_the_level(cli, level):
    result = ort_convert.verify(save(block()), run=True, optimize=level)
    assert (result.ok, result.identical) == (True, True)
    assert result.outputs[0].largest_error > 0  # Folding rounds otherwise; a plain file gives 0.
    assert cli("verify", "model.onnx", "--optimize", level)[0] == 0
    with pytest.raises(ValueError, match="leave out"):
        ort_convert.verify("model.onnx", "model.ort", optimize=level)


def test_a_skipped_rule_must_exist_and_have_a_level():
    with pytest.raises(ValueError, match="no rule 'fuse'") as caught:
        ort_convert.dumps(block(), optimize="cpu", skip_rules="fuse")
    assert all(name in str(caught.value) for name in RULES)
    with pytest.raises(ValueError, match="only the levels cpu and standard"):
        ort_convert.dumps(block(), optimize=None, skip_rules=[FUSION])


@pytest.mark.parametrize("command", ["to-ort", "verify", "ops-config"])
def test_an_unknown_rule_is_a_usage_error(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        ort_convert.cli.main([command, "m.onnx", "--optimize", "cpu", "--skip-rule", "fuse"])
    assert FUSION in capsys.readouterr().err


@levels
def test_an_ort_file_is_optimised_from_its_source(level):
    save(block(), save_as_external_data=True, size_threshold=0, location="weights")
    expected = ort_convert.dumps("model.onnx", optimize=level)
    for first in (None, "cpu"):
        data = ort_convert.dumps("model.onnx", optimize=first)
        assert ort_convert.dumps(data, optimize=level) == expected


@pytest.mark.parametrize("first", [None, "cpu"])
def test_without_a_supplement_the_remedy_works(first):
    ort_convert.to_ort(block(), "bare.ort", supplement=False, optimize=first)
    with pytest.raises(ort_convert.UnsupportedModelError, match="Run `to-onnx` on it first"):
        ort_convert.to_ort("bare.ort", "fast.ort", optimize="cpu")
    lifted = ort_convert.to_onnx("bare.ort").destination
    assert ort_convert.to_ort(lifted, "fast.ort", optimize="cpu").nodes_after == 1
    np.testing.assert_allclose(run("fast.ort", x=IMAGE), run(block(), x=IMAGE), atol=1e-4)


def test_optimized_lifts_what_the_runtime_runs(cli):
    data = ort_convert.dumps(block(), optimize="cpu")
    Path("m.ort").write_bytes(data)
    assert "lifted" in cli("to-onnx", "m.ort", "--optimized")[1]
    assert operators(onnx.load("m.onnx")) == ["FusedConv"]
    assert operators(ort_convert.loads(data, optimized=True)) == ["FusedConv"]
    portable = ort_convert.load("m.ort", optimized=True, portable=True)
    assert operators(portable) == ["Conv", "Relu"]
    np.testing.assert_allclose(run(portable, x=IMAGE), run(block(), x=IMAGE), atol=1e-4)


def test_portable_judges_the_source_not_the_tables():
    assert ort_convert.loads(ort_convert.dumps(block(), optimize="cpu"), portable=True) == block()
    dead = model("g (float[2] x) => (float[2] y) { d = com.microsoft.Gelu(x) y = Neg(x) }")
    data = ort_convert.dumps(dead, optimize="cpu")
    assert operators(ort_convert.loads(data, portable=True)) == ["Neg"]


@pytest.mark.parametrize(("body", "is_exact"), [("Neg", True), ("com.microsoft.Gelu", False)])
def test_portable_looks_into_functions(body, is_exact):
    source = model(
        f"""g (float[2] x) => (float[2] y) {{ y = local.f(x) }}
        <domain: "local", opset_import: ["": 17, "com.microsoft": 1]>
        f (a) => (b) {{ b = {body}(a) }}"""
    )
    assert (ort_convert.loads(ort_convert.dumps(source), portable=True) == source) == is_exact


def test_growth_names_the_weights_that_did_it():
    text = """g (float16[1, 64] x, float[1, 64] v) => (float16[1, 64] y, float[1, 1] h) {
        n = Neg(w) h = MatMul(v, n) y = MatMul(x, half) }"""
    source = model(text, w=floats(64, 1), half=floats(64, 64).astype(np.float16))
    (warning,) = ort_convert.to_ort(source, "m.ort", optimize="cpu").warnings
    assert re.search(r'larger: "[^"]*half[^"]*" \(16,384 bytes\)\. ', warning)


def test_growth_counts_side_files_and_widened_weights():
    text = "g (float16[1, 64] x) => (float16[1, 64] y) { y = MatMul(x, w) }"
    save(model(text, w=floats(64, 64).astype(np.float16)), save_as_external_data=True)
    (warning,) = ort_convert.to_ort("model.onnx", optimize="cpu").warnings
    assert "16,384 bytes" in warning
    assert ort_convert.to_ort("model.onnx", optimize="standard").warnings == ()


@pytest.mark.parametrize("level", ["cpu", "standard"])
def test_tables_that_grow_are_no_reason_to_warn(level):
    report = ort_convert.to_ort(linear(), "m.ort", optimize=level, supplement=False)
    assert (report.output_bytes > 1.1 * report.source_bytes, report.warnings) == (True, ())


def test_progress_rises_through_each_stage():
    calls = []
    with listening(lambda *call: calls.append(call)), open_source(save(block())) as source:
        write_ort(source, Path("m.ort"), Options())
    assert calls == sorted(calls)
    assert {stage for stage, _ in calls} == {"optimising", "writing"}
    assert all(0 <= share <= 1 for _, share in calls)


@pytest.mark.parametrize(("quiet", "is_shown"), [(0, True), (3600, False)])
def test_a_terminal_gets_a_bar_on_long_work(cli, monkeypatch, quiet, is_shown):
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    status, _, errors = cli("to-ort", str(save(block())), "--optimize", "cpu")
    assert (status, "optimising" in errors) == (0, is_shown)


def test_only_our_levels_import_the_optimiser_and_none_needs_the_runtime():
    save(block())
    code = """import sys; sys.modules["onnxruntime"] = None
from ort_convert.cli import main
assert main(["to-ort", "model.onnx", "--optimize", "none"]) == 0
assert not [name for name in sys.modules if name.startswith("ort_convert.passes.optimizing")]
assert main(["to-ort", "model.onnx", "--optimize", "cpu", "-o", "cpu.ort"]) == 0
assert main(["to-ort", "model.onnx", "--optimize", "runtime"]) == 0"""
    result = python(code)
    assert result.returncode == 0, result.stderr
    assert os.path.exists("cpu.ort")
