"""Optimising costs no release unless one is named, and a file claims only those that are right."""

import numpy as np
import pytest

import ort_convert
from ort_convert import UnsupportedModelError
from ort_convert.target.operators.releases import RELEASES, parse_release, releases_between
from scripts.check.runtimes_models import fusion_cases
from tests.support import NEWEST, floats, model, needs_opset, op_types, rebuilt, save, tables

CASES = {case.name: case.model for case in fusion_cases()}


def written(name, level="cpu", **options):
    needs_opset(CASES[name].opset_import[0].version)
    report = ort_convert.to_ort(CASES[name], "m.ort", optimize=level, **options)
    with open("m.ort", "rb") as file:
        return report, tables(file.read()).graph


@pytest.mark.parametrize("level", ["cpu", "standard"])
@pytest.mark.parametrize("name", CASES)
def test_with_no_release_named_none_is_lost(name, level):
    ours, plain = (written(name, given)[0].oldest_runtime for given in (level, None))
    assert RELEASES.index(ours) <= RELEASES.index(plain)


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("hard_swish", "1.30"),
        ("large_mean", "1.27"),
        ("grouped_conv", "1.27"),
        ("uneven_pad", "1.25"),
        ("table_nibbles", "1.22"),
        ("table_nibbles_with_zero_points", "1.27"),
        ("table_octets", "1.23"),
        ("product_octets", "1.23"),
    ],
)
def test_a_later_kernel_is_advised_used_and_claimed_from_one_release(name, first):
    before = RELEASES[RELEASES.index(first) - 1]
    (note,) = written(name)[0].notes
    assert f"--runtime-version: from {first} on" in note
    older, _ = written(name, runtime_version=before)
    assert ort_convert.validate("m.ort", runtime_version=before).ok and not older.notes
    assert written(name, runtime_version=first)[0].oldest_runtime == first
    verdict = ort_convert.validate("m.ort", runtime_version=before)
    assert ort_convert.validate("m.ort").oldest_runtime == first
    (complaint,) = [problem.message for problem in verdict.problems][:1] or verdict.warnings
    assert f"Target release {first}" in complaint


def test_no_release_is_advised_for_a_rule_that_would_not_fire():
    text = "g (float[1, 2, 4] x) => (float[] y, float[] c) { c = Conv(x, w) y = HardSwish(c) }"
    assert ort_convert.to_ort(model(text, w=floats(2, 2, 1)), "m.ort", optimize="cpu").notes == ()


def test_a_models_own_layer_norm_keeps_no_release_out():
    text = "g (float[2, 8] x) => (float[] y) { n = LayerNormalization(x, w) y = Mul(n, w) }"
    report = ort_convert.to_ort(model(text, w=floats(8)), "m.ort", optimize="cpu", **NEWEST)
    assert (report.oldest_runtime, report.nodes_after) == ("1.15", 1)


@pytest.mark.parametrize(
    ("attributes", "size", "is_wrong"),
    [
        ("pads = [0, 0, 1, 1]", 6, True),
        ("pads = [1, 0, 1, 0]", "H", True),
        ("pads = [0, 0, 1, 1], strides = [2, 2]", 6, True),
        ("pads = [0, 0, 1, 1], strides = [2, 2]", 7, False),
        ("pads = [1, 1, 0, 0]", 6, False),
        ("pads = [1, 1, 1, 1]", "H", False),
        ('auto_pad = "SAME_UPPER", strides = [2, 2]', 6, True),
        ('auto_pad = "SAME_LOWER"', "H", False),
    ],
)
def test_a_models_own_uneven_average_is_refused_where_it_is_miscounted(attributes, size, is_wrong):
    text = f"""g (float[1, 1, {size}, 6] x) => (float[] y) {{
        y = AveragePool<kernel_shape = [3, 3], count_include_pad = 1, {attributes}>(x) }}"""
    report = ort_convert.to_ort(model(text, 19), "m.ort", optimize=None)
    assert report.oldest_runtime == ("1.25" if is_wrong else "1.16")
    assert ort_convert.validate("m.ort", runtime_version="1.22").ok != is_wrong


def test_blocks_came_in_1_19():
    needs_opset(21)
    with pytest.raises(UnsupportedModelError, match=r"in blocks\. Target release 1\.19"):
        written("table_octets", None, runtime_version="1.18")


@pytest.mark.parametrize(("platform", "is_fused"), [(None, False), ("arm", False), ("amd64", True)])
def test_what_arm_gets_wrong_is_written_for_x86_only(platform, is_fused):
    options = {"target_platform": platform, "runtime_version": "1.25"}
    assert ("FusedConv" in op_types(written("grouped_conv", **options)[1])) == is_fused
    assert bool(written("grouped_conv", "standard", **options)[1].saved_optimizations) == is_fused
    unsigned = op_types(written("unsigned_dynamic_quantization", **options)[1])
    assert ("DynamicQuantizeMatMul" in unsigned) == is_fused
    assert len(written("product_nibbles", **options)[1].nodes[0].inputs) == (3 if is_fused else 4)


def test_a_models_own_fault_on_arm_is_refused_only_for_arm():
    text = "g (float[2, 4] x) => (float[] y) { y = com.microsoft.DynamicQuantizeMatMul(x, w, s) }"
    source = model(text, w=np.ones((4, 4), np.uint8), s=np.float32(1))
    (warning,) = ort_convert.to_ort(source, "m.ort", optimize=None).warnings
    assert "on some ARM processors" in warning
    assert (
        ort_convert.to_ort(source, "m.ort", target_platform="amd64", optimize=None).warnings == ()
    )
    with pytest.raises(UnsupportedModelError, match="zero point 0"):
        ort_convert.dumps(source, target_platform="arm", optimize=None)


def test_a_saved_concat_is_flagged_and_dropped():
    stored = tables(ort_convert.dumps(CASES["QLinearAdd"], optimize="standard", supplement=False))
    (record,) = stored.graph.saved_optimizations
    selection = record.selection._replace(num_inputs=1, has_variadic_input=1, num_variadic_inputs=2)
    stored.graph.saved_optimizations = [record._replace(action="*DQ", selection=selection)]
    (problem,) = ort_convert.validate(rebuilt(stored)).problems
    assert "minimal build" in problem.message
    assert tables(ort_convert.dumps(rebuilt(stored), optimize=None)).graph.saved_optimizations == []


def test_a_claim_starts_behind_the_last_gap():
    releases = releases_between("1.15", "1.20") | releases_between("1.25", "1.30")
    assert releases.unbroken() == releases_between("1.25", "1.30")
    assert parse_release("1.20").unbroken() == parse_release("1.20")


def test_the_command_says_in_one_line_what_a_release_would_gain(cli):
    status, out, err = cli("to-ort", save(CASES["hard_swish"]), "--optimize", "cpu")
    (line,) = (line for line in err.splitlines() if "--runtime-version" in line)
    assert (status, "1.15 or later" in out, "from 1.30 on" in line) == (0, True, True)
