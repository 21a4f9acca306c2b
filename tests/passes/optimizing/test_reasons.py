"""A reason is kept where a rule has recognised its pattern and given up, and nowhere else."""

import numpy as np
import pytest
from onnx import helper

from ort_convert.graph.streams.source import Source
from ort_convert.passes.rewriting.reasons import Cause
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.to_ort import encode
from tests.support import NEWEST, floats, model

WEIGHTS = {"k": floats(4, 4, 1, 1), "w": floats(4, 4), "b": floats(4), "v": floats(4) ** 2}
WEIGHTS |= {"one": np.float32(1), "half": np.float32(0.5), "root2": np.float32(2**0.5)}
WEIGHTS |= {"step": np.float32(0.03), "zero": np.uint8(128), "three": np.float32(3)}
WEIGHTS |= {"pads": np.int64([0, 0, 1, 1] * 2), "bytes": np.ones((4, 4), np.int8)}
WEIGHTS |= {"large": floats(256, 256, 1, 1)}
IMAGE, ROWS, OPEN = "[1, 4, 6, 6]", "[3, 4]", "[1, 4, H, W]"
NORMED = "h = Conv(x, k) y = BatchNormalization(h, b, b, b, v)"
GELU = "d = Div(x, root2) h = Erf(d) a = Add(h, one) t = Mul(x, a) y = Mul(t, half)"
NORM = "q = Mul(x, x) m = ReduceMean<axes=[-1]>(q) e = Add(m, step) h = Sqrt(e) y = Div(x, h)"
PADDED = "h = Pad(x, pads) y = Conv(h, k)"
BIASED = "h = MatMul(x, w) y = Add(h, b)"
GROUP = """q = QuantizeLinear(x, step, zero) a = DequantizeLinear(q, step, zero) h = {}(a)
    r = QuantizeLinear(h, step, zero) y = DequantizeLinear(r, step, zero)"""


def left(shape, nodes, outputs="", overridable=(), **options):
    text = f"g (float{shape} x) => (float[] y{outputs}) {{ {nodes} }}"
    proto = model(text, **WEIGHTS)
    for tensor in proto.graph.initializer:
        if tensor.name in overridable:
            declared = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            proto.graph.input.append(declared)
    settings = Options.of({"optimize": "cpu", "explain": True} | NEWEST | options)
    with encode(Source.of_bytes(proto.SerializeToString()), settings) as encoded:
        return list(encoded.lowered.left)


def causes(*arguments, **options):
    return [(each.rule, each.cause) for each in left(*arguments, **options)]


FUSIONS = {
    "fold_affine_after_layer": (IMAGE, NORMED),
    "fuse_activation_into_conv": (IMAGE, "h = Conv(x, k) y = Relu(h)"),
    "fuse_activation_into_gemm": (ROWS, "h = Gemm(x, w) y = Relu(h)"),
    "fuse_residual_into_conv": (IMAGE, "h = Conv(x, k) y = Add(h, x)"),
    "fuse_gelu": (ROWS, GELU),
    "fuse_silu": (ROWS, "h = Sigmoid(x) y = Mul(x, h)"),
    "fuse_norm": (ROWS, NORM),
    "fold_affine_into_norm": (ROWS, "h = LayerNormalization(x, v) y = Mul(h, b)"),
    "matmul_to_gemm": (ROWS, BIASED),
    "fold_pad_into_window": (IMAGE, PADDED),
    "fuse_quantized_activation": (ROWS, GROUP.format("Sigmoid")),
}


@pytest.mark.parametrize("rule", FUSIONS)
def test_a_value_that_is_used_elsewhere_is_named(rule):
    shape, nodes = FUSIONS[rule]
    assert left(shape, nodes) == []
    for more, output, how in (
        ("", "h", "an output of the graph"),
        (" z = Sin(h)", "z", "read by another node"),
    ):
        (found,) = left(shape, nodes + more, f", float[] {output}")
        assert (found.rule, found.cause) == (rule, Cause.READERS)
        assert found.reason == f"the value 'h' is also {how}"


@pytest.mark.parametrize(
    ("rule", "shape", "nodes", "weight"),
    [
        ("fold_affine_after_layer", IMAGE, NORMED, "k"),
        ("fold_affine_after_layer", IMAGE, NORMED, "v"),
        ("fold_constants", ROWS, "h = Neg(b) y = Add(x, h)", "b"),
        ("fold_pad_into_window", IMAGE, PADDED, "pads"),
        ("fuse_gelu", ROWS, GELU, "root2"),
        ("fuse_quantized_activation", ROWS, GROUP.format("Sigmoid"), "step"),
        ("fuse_block_matmul", ROWS, "u = DequantizeLinear(bytes, step) y = MatMul(x, u)", "bytes"),
    ],
)
def test_an_overridable_weight_is_named(rule, shape, nodes, weight):
    (found,) = left(shape, nodes, overridable=[weight])
    assert (found.rule, found.cause) == (rule, Cause.OVERRIDABLE)
    assert repr(weight) in found.reason


@pytest.mark.parametrize(
    ("rule", "shape", "nodes", "sizes"),
    [
        ("fuse_norm", "[3, N]", NORM, (3, 4)),
        ("matmul_to_gemm", "[]", BIASED, (3, 4)),
        ("fold_pad_into_window", OPEN, PADDED, (1, 4, 6, 6)),
        ("fuse_quantized_pool", OPEN, GROUP.format("GlobalAveragePool"), (1, 4, 6, 6)),
    ],
)
def test_fixing_an_open_size_removes_its_reason(rule, shape, nodes, sizes):
    assert causes(shape, nodes) == [(rule, Cause.OPEN_SIZE)]
    assert causes(shape, nodes, shapes={"x": sizes}) == []


def test_an_obstacle_that_two_rules_meet_is_told_once():
    nodes = "h = Conv(x, large) a = Mul(h, three) c = Conv(a, large) y = Sin(c)"
    found = left("[1, 256, 2, 2]", nodes)
    assert [(each.node.operation.op_type, each.cause) for each in found] == [
        ("Mul", Cause.FILE_SIZE),
        ("Conv", Cause.FILE_SIZE),
    ]


def test_the_level_is_a_cause():
    assert causes(ROWS, GELU, optimize="standard") == [("fuse_gelu", Cause.LEVEL)]


def test_the_release_is_a_cause():
    nodes = "h = Conv(x, k) y = HardSwish(h)"
    gated = "h = Conv(x, k) s = HardSigmoid<alpha = 0.16666667>(h) y = Mul(h, s)"
    for spelling in (nodes, gated):
        found = causes(IMAGE, spelling, runtime_version=None)
        assert found == [("fuse_activation_into_conv", Cause.RELEASE)]
        assert causes(IMAGE, spelling) == []


def test_rounding_before_a_jump_is_a_cause():
    nodes = GELU.replace("y =", "u =") + " y = Floor(u)"
    assert causes(ROWS, nodes) == [("fuse_gelu", Cause.ROUNDING)]


@pytest.mark.parametrize(
    ("shape", "nodes"),
    [
        (ROWS, "h = Sin(x) y = Add(h, x)"),
        (ROWS, "h = Sin(x) y = Mul(h, three)"),
        (ROWS, "h = Sin(x) y = Transpose(h)"),
        (ROWS, "h = Erf(x) a = Add(h, three) t = Mul(x, a) y = Add(t, h)"),
        ("[2, 3, 4]", "h = MatMul(x, w) a = Add(h, b) y = Max(a, h)"),
        (IMAGE, "p = GlobalAveragePool(x) h = Conv(p, k) y = Add(h, x)"),
    ],
)
def test_an_absent_pattern_leaves_no_reason(shape, nodes):
    assert left(shape, nodes) == []
