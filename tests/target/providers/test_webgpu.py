"""Copies between the devices, and the guard in other files. scripts/check/webgpu.py runs them."""

import numpy as np
import pytest

import ort_convert
from ort_convert.passes.lowering.devices import GUARD
from ort_convert.target.operators.releases import releases_from
from ort_convert.target.providers import webgpu
from tests.support import NEWEST, conv, floats, model, needs, op_types, run, tables

WEBGPU = {"provider": "webgpu", **NEWEST}


def unary(body, **weights):
    return model(f"g (float[2, 4, 4, 4] x) => (float[] y) {{ {body} }}", **weights)


def problems(data):
    return [p.message for p in ort_convert.validate(data, provider="webgpu").problems]


def guards(data):
    stored = tables(data)
    added = [node for node in stored.graph.nodes if node.name.startswith(GUARD)]
    return len(added), [key.split(":")[1] for key, entry in stored.resolver.items() if not entry]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Neg(x) b = Round(a) y = Abs(b)", "Neg MemcpyToHost Round MemcpyFromHost Abs"),
        ("a = Round(x) y = Add(a, x)", "Round MemcpyFromHost MemcpyFromHost Add"),
        ("a = Abs(x) y = Neg(a)", "Abs Neg"),
    ],
)
@pytest.mark.parametrize("level", ["cpu", "standard", None])
def test_copies_lie_where_a_value_changes_its_device(body, expected, level):
    needs("copies on the CPU", onnxruntime="1.24")
    data = ort_convert.dumps(proto := unary(body), optimize=level, **WEBGPU)
    assert op_types(tables(data).graph) == expected.split()
    assert not problems(data) and guards(data) == (0, [])
    np.testing.assert_array_equal(run(data, x=floats(2, 4, 4, 4)), run(proto, x=floats(2, 4, 4, 4)))
    assert ort_convert.loads(data) == proto


def test_each_device_gets_its_own_constant():
    data = ort_convert.dumps(unary("a = Mod<fmod = 1>(x, c) y = Add(a, c)", c=floats(4)), **WEBGPU)
    mod, _, add = tables(data).graph.nodes
    assert mod.inputs[1] != add.inputs[1] and not problems(data)


def test_a_fused_conv_brings_the_entry_of_a_conv():
    stored = tables(ort_convert.dumps(conv(), **WEBGPU))
    assert op_types(stored.graph) == ["FusedConv"] and ":Conv:11" in stored.resolver
    assert "kernel type resolver has none" in problems(ort_convert.dumps(conv()))[0]


def test_a_kernel_that_only_later_releases_have_asks_for_the_release(monkeypatch):
    # The real releases differ only in rare operators.
    monkeypatch.setattr(webgpu, "gpu_releases", lambda *_: releases_from("1.31"))
    old = unary("y = Neg(x)")
    with pytest.raises(ort_convert.UnsupportedModelError, match=r"1\.31 on.*--runtime-version"):
        ort_convert.dumps(old, provider="webgpu")
    assert ort_convert.to_ort(old, "m.ort", **WEBGPU).oldest_runtime == "1.31"
    with pytest.raises(ort_convert.UnsupportedModelError, match=r"known from release 1\.30"):
        ort_convert.dumps(old, provider="webgpu", runtime_version="1.29")


@pytest.mark.parametrize("level", ["cpu", "standard"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Neg(x) y = Round(a)", (1, ["BatchNormalization"])),
        ("a = GlobalMaxPool(x) y = Round(a)", (0, ["GlobalMaxPool"])),
        ("a = Round(x) y = Abs(a)", (0, [])),  # The runtime reports this one itself.
        ("y = Abs(x)", (0, [])),
    ],
)
def test_only_a_file_that_would_be_silently_wrong_is_guarded(body, expected, level):
    data = ort_convert.dumps(proto := unary(body), optimize=level)
    assert guards(data) == expected
    assert any("made to fail" in message for message in problems(data)) == bool(expected[1])
    np.testing.assert_array_equal(run(data, x=floats(2, 4, 4, 4)), run(proto, x=floats(2, 4, 4, 4)))


def test_validate_names_a_residual_that_would_be_ignored():
    data = ort_convert.dumps(unary("c = Conv(x, w) y = Add(c, x)", w=floats(4, 4, 1, 1)))
    assert any("silently wrong: the kernel ignores the residual" in m for m in problems(data))


@pytest.mark.parametrize("form", ["int8", "int4"])
def test_smaller_weights_are_read_in_place(form):
    needs("a file for WebGPU", onnxruntime="1.32")
    text = """g (int64[1, 6] i) => (float[] y) { e = Gather(table, i) n = LayerNormalization(e, g)
        m = MatMul(n, w) y = Add(m, b) }"""
    proto = model(text, table=floats(512, 192), w=floats(192, 512), g=floats(192), b=floats(512))
    data, feeds = ort_convert.dumps(proto, weights=form, **WEBGPU), {"i": np.arange(6)[None]}
    kinds = set(op_types(tables(data).graph)) - {"Reshape"}
    assert kinds == {"GatherBlockQuantized", "LayerNormalization", "MatMulNBits"}
    (actual,), (expected,) = run(data, **feeds), run(proto, **feeds)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert error < {"int8": 0.02, "int4": 0.12}[form]
