"""scripts/check/commands.py, on a small generated model of each kind."""

import re
from pathlib import Path

import numpy as np
import pytest

from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import INT4
from scripts.check import commands
from tests.support import RELEASE, floats, model, save

W = floats(128, 128) / 8
CODES = np.round(W * 127).clip(-127, 127).astype(np.int8)
STEP = np.float32(1 / 127)


def layer(nodes, element="float", **weights):
    text = f"g ({element}[N, 128] x) => ({element}[N, 128] y) {{ {nodes} y = Relu(p) }}"
    return model(text, 21, 10, **weights)


KINDS = {
    "float": layer("p = MatMul(x, w)", w=W),
    "float16": layer("p = MatMul(x, w)", "float16", w=np.float16(W)),
    "QDQ": layer(
        """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear(w, t, o)
        m = MatMul(d, v) r = QuantizeLinear(m, s, z) p = DequantizeLinear(r, s, z)""",
        w=CODES,
        t=STEP,
        o=np.int8(0),
        s=np.float32(0.05),
        z=np.uint8(128),
    ),
    "dynamic": layer(
        """q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z, o) c = Cast<to = 1>(i)
        both = Mul(s, t) p = Mul(c, both)""",
        w=CODES,
        t=STEP,
        o=np.int8(0),
    ),
    "four-bit": layer(
        "v = DequantizeLinear<axis = 0, block_size = 32>(w, t) p = MatMul(x, v)",
        w=(CODES // 16).astype(dtype_of(INT4)),
        t=np.full((4, 128), 16 * STEP, np.float32),
    ),
    "subgraphs": layer(
        """m = ReduceMin<keepdims = 0>(x) c = Less(m, zero) p = If(c) <
        then_branch = t () => (float[N, 128] a) { a = MatMul(x, w) },
        else_branch = e () => (float[N, 128] b) { b = Sin(x) }>""",
        w=W,
        zero=np.float32(0),
    ),
}


def failures(source):
    element = source.graph.input[0].type.tensor_type.elem_type
    np.savez("inputs.npz", x=floats(3, 128).astype(dtype_of(element)))
    conversion = ("--runtime-version", RELEASE) if RELEASE else ()
    return list(commands.failures(save(source), Path("inputs.npz"), *conversion))


@pytest.mark.parametrize("kind", KINDS)
def test_every_command_succeeds(kind):
    assert failures(KINDS[kind]) == []


def test_no_kind_and_no_command_is_left_out(cli):
    assert set(commands.KINDS.values()) == set(KINDS)
    listed = re.findall(r"^    (\S+)", cli("--help")[1], re.MULTILINE)
    assert {line.split()[0] for line in commands.COMMANDS} == set(listed)


def test_a_failing_command_is_reported(monkeypatch):
    monkeypatch.setattr(commands, "COMMANDS", ["validate {out}/missing.ort"])
    (found,) = failures(KINDS["float"])
    assert "missing.ort exits 1" in found
