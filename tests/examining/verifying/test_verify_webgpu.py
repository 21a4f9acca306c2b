"""`verify --provider webgpu`, on the real provider where there is one."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ort_convert
from ort_convert.api import verify as api
from ort_convert.running import session
from ort_convert.target.facts import PROVIDERS
from tests.examining.verifying.support import against, unary, verdict
from tests.support import RELEASE, floats, linear, model, save

WEBGPU = {"provider": "webgpu"}
FOR_WEBGPU = {**WEBGPU, "runtime_version": RELEASE}


def layers(dtype, count=6, width=256, fault=1):
    """The third layer's weights are multiplied by `fault`."""
    kind = f"{'float16' if dtype == np.float16 else 'float'}[N, {width}]"
    nodes = (f"[m{n}] p{n} = MatMul(h{n}, w{n}) h{n + 1} = Relu(p{n})" for n in range(count))
    weights = {f"w{n}": floats(width, width, seed=n) * (2 / width) ** 0.5 for n in range(count)}
    weights["w2"] *= fault
    text = f"g ({kind} h0) => ({kind} h{count}) {{ {' '.join(nodes)} }}"
    return model(text, **{name: array.astype(dtype) for name, array in weights.items()})


def on_webgpu(source, other, **options):
    """The file keeps its float16 nodes."""
    flags = {"supplement": False, "optimize": None, "allow_unsupported": True, **FOR_WEBGPU}
    ort_convert.to_ort(save(other, "other.onnx"), "other.ort", **flags)
    return ort_convert.verify(save(source), "other.ort", **WEBGPU, **options)


def test_the_flag_implies_a_run_with_or_without_the_file(gpu, cli):
    ort_convert.to_ort(save(unary("n = Neg(x) r = Round(n) y = Exp(r)")), **FOR_WEBGPU)
    for rest in (["model.ort"], ["--runtime-version", RELEASE]):
        status, printed, _ = cli("verify", "model.onnx", *rest, "--provider", "webgpu")
        assert status == 0 and 'output "y": largest difference' in printed


def test_a_misplaced_value_is_a_difference_and_the_file_is_not_run(monkeypatch):
    ort_convert.to_ort(save(unary("n = Neg(x) y = Round(n)")), optimize=None)
    assert ort_convert.verify("model.onnx", "model.ort", run=True).ok
    monkeypatch.setattr(session.Session, "__init__", lambda *_, **__: pytest.fail("it was run"))
    result = ort_convert.verify("model.onnx", "model.ort", **WEBGPU)
    problems = ort_convert.validate("model.ort", **FOR_WEBGPU).problems
    assert verdict(result) == "different" and result.notes == (api.NOT_RUN,)
    assert [each.description for each in result.differences] == [each.message for each in problems]


def test_a_kernel_that_is_wrong_only_there_is_found_by_the_run(gpu, monkeypatch):
    """The provider's FusedConv ignores its fourth input. It stands for a fault not yet known."""
    body = """a = Conv(x, k) c = com.microsoft.FusedConv<activation = "Relu">(a, k, b, x)
        y = Neg(c)"""
    source = unary(
        body, "float[1, 8, 4, 4]", "float[1, 8, 4, 4]", k=floats(8, 8, 1, 1), b=floats(8)
    )
    assert verdict(against(source, source)) == "same"
    monkeypatch.setattr(api, "_problems_on_provider", lambda *_: ())
    result = ort_convert.verify("model.onnx", "other.ort", locate=True, **WEBGPU)
    assert verdict(result) == "different" and result.outputs


@pytest.mark.parametrize(("dtype", "fault"), [(np.float32, 1.005), (np.float16, 1.05)])
def test_rounding_passes_and_a_small_fault_is_located(gpu, dtype, fault):
    assert verdict(on_webgpu(layers(dtype), layers(dtype))) == "same"
    result = on_webgpu(layers(dtype), layers(dtype, fault=fault), locate=True)
    assert verdict(result) == "different" and result.location.node == "m2"


def test_an_overflow_of_float16_cannot_be_judged(gpu):
    source = unary("a = Mul(x, x) y = Sqrt(a)", "float16[N, 6]", "float16[N, 6]")
    for number in range(2):
        np.savez(f"{number}.npz", x=np.float16(1000 + abs(floats(2, 6, seed=number)) * 100))
    result = on_webgpu(source, source, inputs=".")
    assert verdict(result) == "unjudged" and "too large for float16" in result.unjudged[0]


def test_smaller_weights_are_held_to_the_limit(gpu):
    ort_convert.to_ort(save(layers(np.float32, 3)), weights="int8", **FOR_WEBGPU)
    given = {"inputs": {"h0": floats(4, 256)}, **WEBGPU}
    for limit, wanted in ((0.05, "same"), (1e-4, "different")):
        result = ort_convert.verify("model.onnx", "model.ort", max_error=limit, **given)
        assert verdict(result) == wanted and result.by_accuracy


def test_a_folder_is_checked_for_the_provider_too():
    os.mkdir("out")
    ort_convert.to_ort(save(unary("n = Neg(x) y = Round(n)"), "in/a.onnx"), "out/a.ort")
    assert ort_convert.verify("in", "out", run=True).ok
    assert f"a.onnx: {api.NOT_RUN}" in ort_convert.verify("in", "out", **WEBGPU).notes


def test_a_provider_that_cannot_run_here_is_only_for_converting():
    with pytest.raises(ValueError, match="provider: this says how to convert"):
        ort_convert.verify("model.onnx", "model.ort", provider="coreml")


def test_without_the_plugin_it_names_the_extra(monkeypatch, cli):
    monkeypatch.setitem(sys.modules, PROVIDERS["webgpu"].plugin, None)
    monkeypatch.setattr(session, "devices_of", session.devices_of.__wrapped__)
    monkeypatch.setattr(api, "_problems_on_provider", lambda *_: ())
    ort_convert.to_ort(save(linear()))
    status, _, errors = cli("verify", "model.onnx", "model.ort", "--provider", "webgpu")
    assert status == 1 and "`webgpu` extra" in errors


@pytest.mark.skipif(sys.platform != "linux", reason="needs Vulkan, whose drivers can be hidden")
@pytest.mark.parametrize("allows_software", ["0", "1"])
def test_without_a_driver_it_says_how_to_get_one(allows_software):
    pytest.importorskip(PROVIDERS["webgpu"].plugin)
    ort_convert.to_ort(save(linear()), **FOR_WEBGPU)
    command = ["-m", "ort_convert", "verify", "model.onnx", "model.ort", "--provider", "webgpu"]
    hidden = {"VK_DRIVER_FILES": "none", "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": allows_software}
    done = subprocess.run(
        [sys.executable, *command], env=os.environ | hidden, capture_output=True, text=True
    )
    assert done.returncode == 1 and session.NO_DEVICE in done.stderr and not done.stdout
