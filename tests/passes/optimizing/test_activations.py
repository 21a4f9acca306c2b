"""Spelled activations become one node, and their near misses do not."""

import numpy as np

from tests.passes.optimizing.fusion_cases import (
    assert_fires,
    assert_stops,
    case,
    rows,
    with_extremes,
)

ERF = "a = Div(x, $1.4142135) e = Erf(a) p = Add(e, $1) "
GELU = case(ERF + "m = Mul(x, p) y = Mul(m, $0.5)")
ERFC = case("""n = Neg(x) a = Mul(n, $0.70710678) e = Erf(a) p = Sub($1, e)
    h = Mul($0.5, x) y = Mul(h, p)""")
TANH = case("""c = Pow(x, $3) d = Mul(c, $0.044715) s = Add(x, d) a = Mul(s, $0.79788456)
    t = Tanh(a) p = Add(t, $1) h = Mul(x, $0.5) y = Mul(h, p)""")
FACTORED = case("""q = Mul(x, x) d = Mul(q, $0.044715) s = Add(d, $1) b = Mul(x, $0.79788456)
    a = Mul(b, s) t = Tanh(a) p = Add(t, $1) h = Mul(p, $0.5) y = Mul(x, h)""")
SILU = case("s = Sigmoid(x) y = Mul(x, s)")
CLIPS = case("r = Relu(x) y = Min(r, $6)", values=with_extremes)
RAMP = case("a = Add(x, $3) c = Clip(a, $0, $6) y = Div(c, $6)")
SWISH = RAMP.but("y = Div(c,", "m = Mul(x, c) y = Div(m,", opset=13)
BIASED = case('a = Add(x, b) y = Gelu<approximate = "tanh">(a)', b=(8,), opset=20)
TWO = "x[N,3,8] z[N,3,8]"

GATED = case("g = HardSigmoid(z) m = Mul(x, g) y = Add(x, m)", inputs="x[N,3,8] z[N,3,1]")

FIRES = {
    "fold_residual_into_gate": {
        "plain": (GATED, "HardSigmoid Add Mul"),
        "swapped": (GATED.but("x, g", "g, x", "x, m", "m, x", "Hard", ""), "Sigmoid Add Mul"),
    },
    "fuse_gelu": {
        "PyTorch": (GELU, "Gelu"),
        "half first": (case(ERF + "h = Mul(x, $0.5) y = Mul(h, p)"), "Gelu"),
        "half in the gate": (case(ERF + "h = Mul($0.5, p) y = Mul(x, h)"), "Gelu"),
        "erfc": (ERFC, "Gelu"),
        "opset 9": (GELU.but(opset=9), "Gelu"),
        "scalar": (GELU.but(inputs="x[]"), "Gelu"),
        "standard": (GELU.but(opset=20, level="standard"), "Gelu"),
        "rounded root": (GELU.but("1.4142135", "1.41"), "Mul Gelu Mul"),
        "float16": (GELU.but(element="float16", opset=20, level="standard"), "Mul Gelu Mul"),
        "branch": (GELU.but(in_branch=True), "Gelu"),
    },
    "fuse_tanh_gelu": {
        "power": (TANH, "FastGelu"),
        "products": (TANH.but("c = Pow(x, $3)", "q = Mul(x, x) c = Mul(x, q)"), "FastGelu"),
        "factored": (FACTORED, "FastGelu"),
        "standard": (TANH.but(opset=20, level="standard", provider="coreml"), "Gelu"),
    },
    "fuse_silu": {
        "plain": (SILU, "QuickGelu"),
        "quick": (SILU.but("s = Sigmoid(x)", "a = Mul(x, $1.702) s = Sigmoid(a)"), "QuickGelu"),
        "float16": (SILU.but(element="float16"), "QuickGelu"),
    },
    "merge_clips": {
        "Relu and Min": (CLIPS, "Clip"),
        "attributes": (CLIPS.but(opset=9), "Clip"),
        "two Relus": (CLIPS.but("Min(r, $6)", "Relu(r)"), "Relu"),
        "absent bound": (CLIPS.but("Min(r, $6)", "Clip(r, $1)"), "Clip"),
        "infinite attribute": (
            CLIPS.but("r = Relu(x)", "s = Min(x, $7) r = Min(s, $8)", opset=9),
            "Clip",
        ),
        "attribute beyond float16": (
            CLIPS.but(
                "Min(r, $6)", "Clip<min = 1.0>(r)", opset=9, element="float16", level="standard"
            ),
            "Clip",
        ),
        "infinite bound": (CLIPS.but("Min(r, $6)", "Max($1, r)"), "Clip"),
    },
    "fuse_hard_sigmoid": {
        "plain": (RAMP.but(values=with_extremes), "HardSigmoid"),
        "Keras": (RAMP.but("c = Clip(a, $0, $6)", "r = Relu(a) c = Min(r, $6)"), "HardSigmoid"),
        "unit": (case("m = Mul(x, $0.2) a = Add(m, $0.5) y = Clip(a, $0, $1)"), "HardSigmoid"),
        "Paddle's hard-swish": (SWISH, "HardSigmoid Mul"),
        "float16": (SWISH.but(element="float16", level="standard"), "HardSigmoid Mul"),
    },
    "fuse_bias_into_gelu": {
        "tanh": (BIASED, "FastGelu"),
    },
}
STOPS = {
    "fold_residual_into_gate": {
        "another term": GATED.but("Add(x", "Add(z"),
        "shared product": GATED.but(outputs="y m"),
        "a gate that may cancel": GATED.but("HardSigmoid", "Tanh"),
        "nothing to save": GATED.but(inputs="x[2,8] z[2,8]"),
    },
    "fuse_gelu": {
        "another offset": GELU.but("$1)", "$2)"),
        "negative slope": GELU.but("$1.41", "$-1.41"),
        "shifted argument": GELU.but("Div", "Add"),
        "another factor": GELU.but("Mul(x, p)", "Mul(z, p)", inputs=TWO),
        "inner output": GELU.but(outputs="y e"),
        "constant adds an axis": GELU.but("$1)", "one)", one=np.ones((1, 1, 1, 1), "f")),
        "overridable": GELU.but("$1)", "one)", inputs="x[N,8] one[]", one=np.float32(1)),
        "no standard operator": GELU.but(level="standard"),
    },
    "fuse_tanh_gelu": {
        "another coefficient": TANH.but("0.044715", "0.0447"),
        "square": TANH.but("$3", "$2"),
        "scalar": TANH.but(inputs="x[]"),
        "no standard operator": TANH.but(level="standard"),
    },
    "fuse_silu": {
        "another factor": SILU.but("Mul(x", "Mul(z", inputs=TWO),
        "shifted gate": SILU.but("y = Mul(x, s)", "p = Add(s, $1) y = Mul(x, p)"),
        "shared gate": SILU.but(outputs="y s"),
        "double": SILU.but(element="double"),
        "standard": SILU.but(level="standard"),
    },
    "merge_clips": {
        "disjoint": CLIPS.but("$6", "$-1"),
        "crossed bounds": CLIPS.but("Min(r, $6)", "Clip(r, $2, $1)"),
        "shared": CLIPS.but(outputs="y r"),
        "bound adds an axis": CLIPS.but("$6", "top", top=np.ones((1, 1, 1, 1), "f")),
        "absent bound in float16": CLIPS.but(
            "Min(r, $6)",
            "Clip(r, $1)",
            opset=11,
            element="float16",
            level="standard",
            keeps_float16=True,
        ),
        "three operands": CLIPS.but("$6", "$6, $2"),
    },
    "fuse_hard_sigmoid": {
        "low bound": RAMP.but("$0", "$1"),
        "large shift": RAMP.but("$3", "$-1e7", values=lambda x: x + 1e7),
        "rounded down": RAMP.but("y = Div(c, $6)", "d = Mul(c, $7) y = Floor(d)"),
        "nothing to save": RAMP.but("Div(c, $6)", "Abs(c)"),
    },
    "fuse_bias_into_gelu": {
        "erf": BIASED.but("tanh", "none"),
        "bias broadcasts": BIASED.but(b=(1,)),
        "input broadcasts": BIASED.but(inputs="x[N,1]"),
        "matrix": BIASED.but(b=(3, 8)),
        "no columns": BIASED.but(inputs="x[N,0]", b=(0,)),
        "shared sum": BIASED.but(outputs="y a"),
    },
}


@rows(FIRES)
def test_fires(rule, row):
    assert_fires(rule, row)


@rows(STOPS)
def test_stops(rule, row):
    assert_stops(rule, row)
