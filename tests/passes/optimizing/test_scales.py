"""Constant scales and shifts go into weights, unless that changes the result."""

import numpy as np

from tests.passes.optimizing.fusion_cases import (
    assert_fires,
    assert_stops,
    case,
    rows,
    with_extremes,
)
from tests.support import floats

IMAGE = "x[N,4,5,5]"
CONV = case("h = Conv(x, w, b) y = Mul(h, c)", inputs=IMAGE, w=(6, 4, 3, 3), b=(6,), c=(6, 1, 1))
NORM = CONV.but(
    "Mul(h, c)", "BatchNormalization(h, k, t, m, v)", k=(6,), t=(6,), m=(6,), v=abs(floats(6))
)
LARGE = NORM.but(w=(6, 64, 3, 3), inputs="x[N,64,3,3]")
GEMM = case(
    "h = Gemm<alpha = 2.0, beta = 3.0>(x, w, b) y = Mul(h, c)",
    inputs="x[N,4]",
    w=(4, 6),
    b=(6,),
    c=(6,),
)
BEFORE = case(
    "s = Mul(x, c) a = Add(s, d) y = Conv(a, w)",
    inputs=IMAGE,
    w=(6, 4, 3, 3),
    c=1 + abs(floats(4, 1, 1)),
    d=(4, 1, 1),
)
PADDED = BEFORE.but("Conv", "Conv<pads = [1, 1, 1, 1]>")
SHIFTED = BEFORE.but("s = Mul(x, c) a = Add(s,", "a = Add(x,")
QUERY = case(
    "h = MatMul(x, w) a = Add(h, b) t = Transpose<perm = [1, 0, 2]>(a) y = Mul(t, $0.125)",
    w=(8, 6),
    b=(6,),
)
THIRDS = case("h = Div(x, $3) y = Mul(h, $7)")
IN_BOTH_BRANCHES = LARGE.but(
    "h = Conv",
    """top = ReduceMax<keepdims = 0>(x) choice = Greater(top, $0) z = If(choice) <
    else_branch = no () => (float[] plain) { plain = Conv(x, w) },
    then_branch = yes () => (float[] y) { h = Conv""",
    *("m, v)", "m, v) }>"),
    outputs="z",
    sizes=(1,),
)

FIRES = {
    "fold_affine_after_layer": {
        "Mul": (CONV, "Conv"),
        "Sub from a constant": (CONV.but("Mul(h, c)", "Sub(c, h)", ", b)", ")"), "Conv"),
        "zero scale": (CONV.but("h, c", "h, $0"), "Conv"),
        "run": (CONV.but("y = Mul(h, c)", "p = Div(h, c) q = Neg(p) y = Add(q, $2)"), "Conv"),
        "BatchNormalization": (NORM.but(opset=9, level="standard", provider="nnapi"), "Conv"),
        "groups": (NORM.but("Conv", "Conv<group = 2>", w=(6, 2, 3, 3)), "Conv"),
        "one axis": (NORM.but(inputs="x[N,4,5]", w=(6, 4, 3)), "Conv"),
        "ConvTranspose": (
            NORM.but("Conv", "ConvTranspose<group = 2>", w=(4, 3, 2, 2), sizes=(2,)),
            "ConvTranspose",
        ),
        "float16": (NORM.but(element="float16", v=np.ones(6, "e")), "Conv"),
        "weights outside the branch": (LARGE.but(in_branch=True), "Conv"),
        "Gemm": (GEMM, "Gemm"),
        "Gemm, transposed": (GEMM.but("alpha", "transB = 1, alpha", w=(6, 4)), "Gemm"),
        "Dense without a bias": (
            NORM.but("Conv(x, w, b)", "MatMul(x, w)", inputs="x[N,4]", w=(4, 6)),
            "Gemm",
        ),
    },
    "fold_affine_before_layer": {
        "scale and shift": (BEFORE, "Conv"),
        "groups": (BEFORE.but("Conv", "Conv<group = 2>", w=(6, 2, 3, 3)), "Conv"),
        "shift stays before padding": (PADDED, "Add Conv"),
        "ConvTranspose": (
            BEFORE.but("Conv", "ConvTranspose<group = 2>", w=(4, 3, 2, 2), sizes=(2,)),
            "Add ConvTranspose",
        ),
        "Gemm": (
            BEFORE.but("Conv", "Gemm<alpha = 2.0>", inputs="x[N,4]", w=(4, 6), c=(4,), d=(4,)),
            "Gemm",
        ),
    },
    "fold_scale_upstream": {
        "query": (QUERY, "MatMul Add Transpose"),
        "Relu": (QUERY.but("Transpose<perm = [1, 0, 2]>", "Relu"), "MatMul Add Relu"),
        "scores": (
            QUERY.but("Transpose<perm = [1, 0, 2]>(a)", "MatMul(a, z)", inputs="x[N,3,8] z[6,2]"),
            "MatMul Add MatMul",
        ),
        "two scales": (THIRDS, "Mul"),
    },
    "divide_by_multiplying": {
        "power of two": (case("y = Div(x, $8)", values=with_extremes), "Mul")
    },
}
STOPS = {
    "fold_affine_after_layer": {
        "along the width": CONV.but(c=(3,)),
        "adds an axis": CONV.but(c=(1, 1, 6, 1, 1)),
        "widens one channel": CONV.but(w=(1, 4, 3, 3), b=(1,)),
        "divides a constant": CONV.but("Mul(h, c)", "Div(c, h)"),
        "divides by zero": CONV.but("Mul(h, c)", "Div(h, $0)"),
        "infinite": CONV.but("h, c", "h, $inf"),
        "overflow": CONV.but("h, c", "h, $3e38", values=lambda x: x * 1e-9),
        "subnormal": CONV.but("h, c", "h, $1e-38", values=lambda x: x * 1e9),
        "overflow in float16": CONV.but(
            "h, c",
            "h, $60000",
            ", b)",
            ")",
            element="float16",
            level="standard",
            keeps_float16=True,
            values=lambda x: x / 100,
        ),
        "negative variance": NORM.but(v=-np.ones(6, "f")),
        "shared result": CONV.but(outputs="y h"),
        "overridable weights": CONV.but(inputs=f"{IMAGE} w[6,4,3,3]"),
        "overridable bias": CONV.but(inputs=f"{IMAGE} b[6]"),
        "shared weights": LARGE.but("h = ", "z = Conv(x, w) h = ", outputs="y z"),
        "weights in both branches": IN_BOTH_BRANCHES,
        "bias per row": GEMM.but(inputs="x[6,4]", b=(6, 1)),
    },
    "fold_affine_before_layer": {
        "padding": SHIFTED.but("Conv", "Conv<pads = [0, 0, 1, 0]>"),
        "automatic padding": SHIFTED.but("Conv", 'Conv<auto_pad = "SAME_UPPER">'),
        "large shift": SHIFTED.but("x, d", "x, $-1e5", values=lambda x: x + 1e5),
        "shift in float16": SHIFTED.but(
            "x, d", "x, $-200", element="float16", level="standard", values=lambda x: x + 200
        ),
        "along the width": SHIFTED.but(d=(5,)),
        "widens one channel": SHIFTED.but(inputs="x[N,1,5,5]"),
        "transposed input": case(
            "a = Mul(x, c) y = Gemm<transA = 1>(a, w)", inputs="x[4,4]", c=(4,), w=(4, 6)
        ),
    },
    "fold_scale_upstream": {
        "negative through Relu": QUERY.but("Transpose<perm = [1, 0, 2]>", "Relu", "$0", "$-0"),
        "shared": QUERY.but(outputs="y a"),
        "huge": QUERY.but("0.125", "1e9"),
        "up in float16": QUERY.but(
            "0.125", "8", element="float16", level="standard", keeps_float16=True
        ),
        "far down in float16": QUERY.but(
            "0.125", "0.001", element="float16", level="standard", keeps_float16=True
        ),
        "rounded down": THIRDS.but(
            "y = Mul(h, $7)", "m = Mul(h, $7) y = Floor(m)", values=np.round
        ),
        "cast to a size": THIRDS.but(
            "y = Mul(h, $7)", "m = Mul(h, $7) a = Add(m, $1) y = Cast<to = 7>(a)", outputs="int64:y"
        ),
    },
    "divide_by_multiplying": {
        "inexact": case("y = Div(x, $3)"),
        "integers": case("y = Div(x, $2)", element="int32"),
        "subnormal reciprocal": case("y = Div(x, $1.7014118346e38)"),
    },
}


@rows(FIRES)
def test_fires(rule, row):
    assert_fires(rule, row)


@rows(STOPS)
def test_stops(rule, row):
    assert_stops(rule, row)
