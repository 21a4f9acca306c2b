"""A matrix product takes its bias, its Transposes, its scale and its quantisation."""

import numpy as np
import pytest

from tests.passes.optimizing.fusion_cases import assert_fires, assert_stops, case, rows
from tests.passes.optimizing.support import optimized
from tests.support import floats, model, needs

DENSE = case("h = MatMul(x, w) y = Add(h, b)", inputs="x[N,4]", w=(4, 6), b=(6,))
TURNED = case("t = Transpose(x) y = Gemm(t, w)", inputs="x[4,N]", w=(4, 6))
SCORES = case("t = Transpose<perm = [0, 2, 1]>(z) y = MatMul(x, t)", inputs="x[2,N,4] z[2,N,4]")
SCALED = case("h = MatMul(x, z) y = Div(h, $3)", inputs="x[2,3,N] z[N,5]")
ACTIVE = case("h = Gemm(x, w, b) y = Relu(h)", inputs="x[N,4]", w=(4, 6), b=(6,))
BYTES = (floats(8, 6) * 15).astype(np.int8)  # Small, so that no CPU's products saturate.
INTEGER = case(
    """q, s, o = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, o, zero) f = Cast<to = 1>(i)
    k = Mul(s, scale) y = Mul(f, k)""",
    w=BYTES,
    zero=np.int8(1),
    scale=np.float32(0.02),
    b=(6,),
)
BIASED = INTEGER.but("y = Mul(f, k)", "h = Mul(f, k) y = Add(b, h)")
GROUP = DENSE.but(
    "h = MatMul(x, w)",
    """q = QuantizeLinear(x, $0.1) d = DequantizeLinear(q, $0.1)
    k = DequantizeLinear(w, $0.1) h = MatMul(d, k)""",
    inputs="x[N,8]",
    w=BYTES,
    level="standard",
)
DYNAMIC, COLUMNS = "DynamicQuantizeMatMul", np.arange(6, dtype=np.int8)

FIRES = {
    "matmul_to_gemm": {
        "bias": (DENSE, "Gemm"),
        "opset 9": (DENSE.but(opset=9, level="standard"), "Gemm"),
        "scalar": (DENSE.but(b=()), "Gemm"),
        "column": (DENSE.but(inputs="x[6,4]", b=(6, 1)), "Gemm"),
        "float16": (DENSE.but(element="float16", level="standard"), "Gemm"),
    },
    "fold_transpose_into_gemm": {
        "first": (TURNED, "Gemm"),
        "back": (TURNED.but("Gemm", "Gemm<transA = 1>", inputs="x[N,4]"), "Gemm"),
        "both": (TURNED.but("t, w", "t, t", inputs="x[4,4]"), "Gemm"),
    },
    "fuse_transpose_into_matmul": {
        "second": (SCORES, "FusedMatMul"),
        "first, broadcast": (SCORES.but("x, t", "t, x", inputs="x[N,3] z[2,N,4]"), "FusedMatMul"),
    },
    "fuse_scale_into_matmul": {
        "after": (SCALED, "FusedMatMul"),
        "vectors": (SCALED.but(inputs="x[4] z[4]"), "FusedMatMul"),
        "on both inputs": (case("a = Mul(x, $3) y = MatMul(a, a)", inputs="x[4,4]"), "FusedMatMul"),
    },
    "fuse_activation_into_gemm": {
        name: (ACTIVE.but("Relu", name), "FusedGemm")
        for name in ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid<alpha = 0.3>")
    },
    "fuse_scales_into_integer_matmul": {
        "per tensor": (INTEGER, DYNAMIC),
        "per column": (INTEGER.but(scale=(6,), zero=COLUMNS), DYNAMIC),
        "scale per column": (INTEGER.but(scale=(6,)), DYNAMIC),
        "zero per column": (INTEGER.but(zero=COLUMNS), DYNAMIC),
        "unsigned": (INTEGER.but(w=BYTES.view("B"), zero=np.uint8(3)), DYNAMIC),
        "vector": (INTEGER.but(inputs="x[8]", scale=(1,)), DYNAMIC),
        "branch": (INTEGER.but(in_branch=True), DYNAMIC),
    },
    "fuse_bias_into_integer_matmul": {
        "bias": (BIASED, DYNAMIC),
        "then a scale": (BIASED.but("y = Add(b, h)", "a = Add(b, h) y = Mul(a, $0.3)"), DYNAMIC),
    },
    "fuse_dynamic_quantization": {"all zero": (BIASED.but(values=np.zeros_like), DYNAMIC)},
}
STOPS = {
    "matmul_to_gemm": {
        "batched": DENSE.but(inputs="x[N,3,4]"),
        "bias adds an axis": DENSE.but(b=(2, 1, 6)),
        "bias adds rows": DENSE.but(b=(2, 6), sizes=(1, 2)),
        "depth may be 0": DENSE.but("x, w", "x, z", inputs="x[2,N] z[N,6]"),
        "integers": DENSE.but(element="int32"),
        "shared": DENSE.but(outputs="y h"),
        "quantised": GROUP,
    },
    "fold_transpose_into_gemm": {
        "identity": TURNED.but("Transpose", "Transpose<perm = [0, 1]>", inputs="x[4,4]"),
        "shared": TURNED.but(outputs="y t"),
    },
    "fuse_transpose_into_matmul": {
        "other axes": SCORES.but("0, 2, 1", "1, 0, 2", inputs="x[4,4,4] z[4,4,4]"),
        "vector": SCORES.but(inputs="x[4] z[2,N,4]"),
        "integers": SCORES.but(element="int32", sizes=(2,)),
    },
    "fuse_scale_into_matmul": {
        "per column": SCALED.but("$3", "c", c=(5,)),
        "adds an axis": SCALED.but("$3", "c", c=(1, 1, 1, 1)),
        "divides a constant": SCALED.but("h, $3", "$3, h"),
        "extreme": SCALED.but("$3", "$1e30"),
        "shared": SCALED.but(outputs="y h"),
    },
    "fuse_activation_into_gemm": {
        "shared": ACTIVE.but(outputs="y h"),
        "depth may be 0": ACTIVE.but("x, w", "x, z", inputs="x[2,N] z[N,6]"),
    },
    "fuse_scales_into_integer_matmul": {
        "scale per row": BIASED.but(scale=(3, 1)),
        "scale widens one column": INTEGER.but(w=BYTES[:, :1], scale=(6,)),
        "batched weights": INTEGER.but(w=BYTES[None]),
        "no depth": BIASED.but(inputs="x[2,0]", w=BYTES[:0], sizes=()),  # Its result is undefined.
        "shared": INTEGER.but(outputs="y f"),
        "standard": INTEGER.but(level="standard"),
    },
    "fuse_bias_into_integer_matmul": {
        "per row": BIASED.but(b=(3, 1)),
        "single": BIASED.but(b=(1,)),
    },
    "fuse_dynamic_quantization": {
        "scale is read": INTEGER.but(outputs="y s"),
        "zero point is left out": INTEGER.but("w, o, zero", "w"),
    },
}


@rows(FIRES)
def test_fires(rule, row):
    if row is FIRES["fuse_transpose_into_matmul"]["first, broadcast"]:
        needs("a MatMul that gives zeros in every batch for a depth of 0", onnxruntime="1.32")
    assert_fires(rule, row)


@rows(STOPS)
def test_stops(rule, row):
    assert_stops(rule, row)


@pytest.mark.parametrize("level", ["cpu", "standard"])
@pytest.mark.parametrize("opset", [13, 17])
def test_a_tied_table_is_stored_once_though_its_transpose_feeds_an_if(level, opset):
    text = """g (int64[B, S] ids, bool c) => (float[] y) { t = Transpose(table) y = If(c) <
        then_branch = a () => (float[] p) { e = Gather(table, ids) p = MatMul(e, t) },
        else_branch = b () => (float[] q) {
            f = Gather(table, ids) n = Neg(f) q = MatMul(n, t) }> }"""
    shapes = [(2, 3), (1, 0), (0, 2)]
    feeds = [{"ids": np.ones(s, np.int64), "c": c} for s in shapes for c in (True, False)]
    result = optimized(model(text, opset, table=floats(2000, 32)), *feeds, level=level)
    assert len(result.data) < 1.1 * 2000 * 32 * 4
    assert "Transpose" not in result.operators
