"""A weight that has changed since conversion is noticed, and named."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_convert
from tests.formats.supplement.cases import normalized_conv
from tests.support import save, tables

GOLDEN = Path(__file__).with_name("golden")


def zeroed(data, tensor):
    start, length = tensor.payload.offset, tensor.payload.length
    return data[:start] + bytes(length) + data[start + length :]


@pytest.mark.parametrize("level", [None, "cpu"])
@pytest.mark.parametrize("rank", [1, 4], ids=["in the tables", "behind them"])
def test_every_reader_names_a_zeroed_weight(cli, level, rank):
    data = ort_convert.dumps(save(normalized_conv()), optimize=level)
    tensor = next(t for t in tables(data).graph.initializers if len(t.dims) == rank)
    Path("m.ort").write_bytes(zeroed(data, tensor))
    for command in (
        "verify model.onnx",
        "diff model.onnx",
        "validate",
        "to-onnx",
        "to-ort -o n.ort",
        "to-ort -o n.ort --no-supplement",
    ):
        status, out, errors = cli(*command.split(), "m.ort")
        assert status == 1
        assert f'tensor "{tensor.name}"' in out + errors and "strip" in out + errors
    assert not ort_convert.verify("model.onnx", "m.ort").ok
    assert cli("strip", "m.ort")[0] == cli("validate", "m.ort")[0] == 0
    edited = {t.name: t for t in ort_convert.load("m.ort").graph.initializer}[tensor.name]
    assert not onnx.numpy_helper.to_array(edited).any()


def test_strip_names_every_weight_that_has_changed(cli):
    data = ort_convert.dumps(normalized_conv(), optimize=None)
    Path("m.ort").write_bytes(data)
    assert cli("strip", "m.ort")[::2] == (0, "")
    *edited, kept = tables(data).graph.initializers
    for tensor in edited:
        data = zeroed(data, tensor)
    Path("m.ort").write_bytes(data)
    status, _, errors = cli("strip", "m.ort")
    assert (status, errors.count("have changed")) == (0, len(edited)) and len(edited) > 1
    assert all(f'"{t.name}"' in errors for t in edited) and f'"{kept.name}"' not in errors


@pytest.mark.parametrize("end", [b"", bytes(8) + b"ORTSUPP>"], ids=["cut off", "overwritten"])
def test_weights_that_cannot_be_checked_pass_only_through_strip(cli, end):
    Path("m.ort").write_bytes(ort_convert.dumps(normalized_conv())[:-16] + end)
    assert cli("to-ort", "m.ort", "-o", "n.ort", "--no-supplement")[0] == 1
    status, _, errors = cli("strip", "m.ort")
    assert (status, "the supplement" in errors.lower(), "strip" in errors) == (0, True, False)


def test_verify_names_the_weights_that_version_1_cannot_vouch_for():
    source, converted = (GOLDEN / "v1-optimized" / f"model.{kind}" for kind in ("onnx", "ort"))
    result = ort_convert.verify(source, converted)
    (note,) = result.notes
    folded = max(tables(converted.read_bytes()).graph.initializers, key=lambda t: t.element_count)
    assert result.ok and f'not checked: "{folded.name}".' in note
    assert ort_convert.verify(GOLDEN / "v2/model.onnx", GOLDEN / "v2/model.ort").notes == ()


def test_in_version_1_an_edited_weight_comes_back_edited():
    data = (GOLDEN / "v1/model.ort").read_bytes()
    (stored,) = (t for t in tables(data).graph.initializers if t.name == "raw_weight")
    restored = {t.name: t for t in ort_convert.loads(zeroed(data, stored)).graph.initializer}
    assert not np.any(onnx.numpy_helper.to_array(restored[stored.name]))
