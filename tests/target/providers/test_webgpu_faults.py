"""Faults of WebGPU: `validate` names each, and a file for the provider avoids it."""

from contextlib import suppress

import numpy as np
import pytest

import ort_convert
from ort_convert.running.session import Session
from tests.support import RELEASE, floats, model, needs_opset

FOR_WEBGPU = {"provider": "webgpu", "runtime_version": "1.32"}
X = np.float32([-3.2, 1.2])


def branching(before, branch):
    text = f"""g (bool c, float[N] x) => (float[N] y) {{ p = {before}(x) y = If(c) <
        then_branch = yes () => (float[N] f) {{ {branch} }},
        else_branch = no () => (float[N] e) {{ e = Abs(x) }}> }}"""
    return model(text), {"c": np.array(True), "x": X}


def at_opset_22(node):
    text = f"g (float[1, 2, 4, 4] x) => (float[1, 2, ?, ?] y) {{ y = {node} }}"
    weights = {"k": floats(2, 2, 3, 3), "b": floats(2)}
    return model(text, 22, 10, **weights), {"x": floats(1, 2, 4, 4)}


def behind_conv(nodes, opset=17):
    text = f"""g (float[1, 2, 4, 4] x, int64[4] counts) => (float[?, ?, ?, ?] y) {{
        c = Conv(x, k) {nodes} }}"""
    feeds = {"x": floats(1, 2, 4, 4), "counts": np.array([1, 1, 2, 1])}
    needs_opset(opset)
    return model(text, opset, 10, k=floats(2, 2, 1, 1), step=np.float32(0.1)), feeds


STRANDED = "may put a Transpose here on the wrong device"
CASES = {
    "ArgMax": (behind_conv, ["a = ArgMax<axis = 1>(c) y = Cast<to = 1>(a)"], STRANDED),
    "a mask": (behind_conv, ["a = Greater(c, step) b = Xor(a, a) y = Cast<to = 1>(b)"], STRANDED),
    "Where": (behind_conv, ["a = Greater(x, step) y = Where(a, c, x)"], STRANDED),
    "Tile": (behind_conv, ["y = Tile(c, counts)"], STRANDED),
    "DequantizeLinear": (
        behind_conv,
        ["q = QuantizeLinear(x, step) d = DequantizeLinear(q, step) e = Conv(d, k) y = Add(c, e)"],
        STRANDED,
    ),
    "opset 25": (behind_conv, ["y = Identity(c)", 25], "up to opset 24"),
    "opset 28": (behind_conv, ["y = Cast<to = 1>(c)", 28], "up to opset 24"),
    "a branch reads from the GPU": (
        branching,
        ("Neg", "s = Round(p) f = Neg(s)"),
        'reads "p" on the CPU, which lies on the GPU',
    ),
    "a branch returns on the CPU": (
        branching,
        ("Round", "f = Round(p)"),
        'returns "f" on the CPU',
    ),
    "Conv": (at_opset_22, ["Conv(x, k)"], "Conv of version 11"),
    "AveragePool": (at_opset_22, ["AveragePool<kernel_shape = [2, 2]>(x)"], "of version 19"),
    "InstanceNorm": (at_opset_22, ["InstanceNormalization(x, b, b)"], "of version 6"),
}


@pytest.mark.parametrize("name", CASES)
def test_validate_names_the_fault_and_our_file_avoids_it(name):
    build, arguments, words = CASES[name]
    source, _ = build(*arguments)
    problems = ort_convert.validate(ort_convert.dumps(source, optimize=None), **FOR_WEBGPU).problems
    assert any(words in problem.message for problem in problems)
    assert ort_convert.validate(ort_convert.dumps(source, **FOR_WEBGPU), **FOR_WEBGPU).ok


@pytest.mark.parametrize("name", CASES)
def test_our_file_is_right_on_the_provider(gpu, name):
    build, arguments, _ = CASES[name]
    source, feeds = build(*arguments)
    data = ort_convert.dumps(source, provider="webgpu", runtime_version=RELEASE)
    expected = Session(source.SerializeToString()).run(feeds)["y"]
    np.testing.assert_allclose(gpu(data, **feeds)["y"], expected, atol=1e-5)


LINEAR = 'y = Resize<mode = "linear">(x, , w)'
# The node, its opset, the input's shape and the constant; then what makes the node a sound one.
KERNELS = {
    "wraps around": (
        ('y = Pad<mode = "wrap">(x, w)', 19, [2, 5], np.array([0, -1, 0, 2])),
        {3: np.array([0, 1, 0, 2])},
    ),
    "along axis 1": (
        (LINEAR, 19, [1, "H", 4, 3], np.float32([1, 2, 2, 1])),
        {3: np.float32([1, 1, 2, 2])},
    ),
    "antialias": (
        (LINEAR.replace("<", "<antialias = 1, "), 19, [1, 1, 4, 4], np.float32([1, 1, 0.5, 0.5])),
        {0: LINEAR},
    ),
    "groups in 3D": (
        ("y = Conv<group = 2>(x, w)", 19, [1, 2, 3, 3, 3], floats(2, 1, 2, 2, 2)),
        {2: [1, 2, 3, 3], 3: floats(2, 1, 2, 2)},
    ),
    "no indices": (
        ("y, i = MaxPool<kernel_shape = [2]>(x)", 19, [1, 2, 4], X),
        {0: "y = MaxPool<kernel_shape = [2]>(x)"},
    ),
    "no empty input": (("y = ReduceMax(x)", 19, [2, 0], X), {2: [2, 1]}),
    "cannot join": (("y = Softmax<axis = 1>(x)", 11, [2, 4, 3], X), {2: [2, 3, 4]}),
}


def faulty_and_sound(words):
    faulty, changes = KERNELS[words]
    for node, opset, shape, w in faulty, [changes.get(*each) for each in enumerate(faulty)]:
        sizes, unknown = ", ".join(map(str, shape)), ", ".join("?" * len(shape))
        text = f"g (float[{sizes}] x) => (float[{unknown}] y) {{ {node} }}"
        yield model(text, opset, 9, w=w), floats(*(4 if size == "H" else size for size in shape))


@pytest.mark.parametrize("words", KERNELS)
def test_a_faulty_kernel_is_refused(words):
    (faulty, _), (sound, _) = faulty_and_sound(words)
    with pytest.raises(ort_convert.UnsupportedModelError, match=words):
        ort_convert.dumps(faulty, optimize=None, **FOR_WEBGPU)
    ort_convert.dumps(sound, optimize=None, **FOR_WEBGPU)


def test_a_product_that_would_crash_the_provider_is_refused():
    source = model("g (float[2, 0] a, float[0, 3] b) => (float[2, 3] y) { y = MatMul(a, b) }")
    with pytest.raises(ort_convert.UnsupportedModelError, match="rows of no elements"):
        ort_convert.dumps(source, **FOR_WEBGPU)


@pytest.mark.parametrize("words", KERNELS)
def test_the_kernel_has_that_fault(gpu, words):
    def is_right(source, x):
        data = source.SerializeToString()
        expected = Session(data).run({"x": x})["y"]
        with suppress(ort_convert.UnsupportedModelError):
            return np.allclose(gpu(data, x=x)["y"], expected, atol=1e-5)
        return False

    assert [is_right(*each) for each in faulty_and_sound(words)] == [False, True]
