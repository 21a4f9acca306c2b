"""A convolution takes its padding, its residual and its activation."""

import numpy as np

from tests.passes.optimizing.fusion_cases import (
    assert_fires,
    assert_stops,
    case,
    rows,
    with_extremes,
)

IMAGE = "x[N,4,5,5]"
PAD = case(
    "p = Pad(x, pads) y = Conv(p, w)",
    inputs=IMAGE,
    w=(4, 4, 3, 3),
    pads=np.array([0, 0, 1, 0, 0, 0, 2, 1]),
)
AVERAGE = PAD.but("Conv(p, w)", "AveragePool<kernel_shape = [3, 3]>(p)")
MAXIMUM = AVERAGE.but("Average", "Max")
RESIDUAL = case(
    "s = Sin(x) h = Conv<pads = [1, 1, 1, 1]>(s, w, b) y = Add(h, s)",
    inputs=IMAGE,
    w=(4, 4, 3, 3),
    b=(4,),
)
ACTIVE = case("h = Conv(x, w) y = Relu(h)", inputs=IMAGE, w=(4, 4, 1, 1))
SWISH = ACTIVE.but("y = Relu(h)", "a = Add(h, $3) c = Clip(a, $0, $6) m = Mul(h, c) y = Div(m, $6)")
GATED = ACTIVE.but("y = Relu(h)", "s = HardSigmoid<alpha = 0.16666667>(h) y = Mul(h, s)")
QUANTIZED = ACTIVE.but(
    "h = Conv(x, w)",
    """q = QuantizeLinear(x, $0.1) d = DequantizeLinear(q, $0.1)
    k = DequantizeLinear(bytes, $0.1) h = Conv(d, k)""",
    bytes=np.arange(16, dtype="B").reshape(4, 4, 1, 1),
)

FIRES = {
    "fold_pad_into_window": {
        "Conv": (PAD, "Conv"),
        "own padding": (PAD.but("Conv", "Conv<pads = [1, 2, 0, 3], strides = [2, 2]>"), "Conv"),
        "VALID": (PAD.but("Conv", 'Conv<auto_pad = "VALID">'), "Conv"),
        "attribute": (
            PAD.but("Pad(x, pads)", "Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1]>(x)", opset=9),
            "Conv",
        ),
        "AveragePool": (AVERAGE, "AveragePool"),
        "as wide as the window": (
            AVERAGE.but("[3, 3]", "[3, 3], strides = [2, 2]", inputs="x[N,4,5,2]"),
            "AveragePool",
        ),
        "AveragePool, opset 19": (AVERAGE.but(opset=19), "AveragePool"),
        "MaxPool after Relu": (MAXIMUM.but("p = Pad(x", "r = Relu(x) p = Pad(r"), "Relu MaxPool"),
    },
    "fuse_residual_into_conv": {
        "its own input": (RESIDUAL, "Sin FusedConv"),
        "depthwise": (
            RESIDUAL.but("<", "<group = 4, ", ", b)", ")", w=(4, 1, 3, 3)),
            "Sin FusedConv",
        ),
        "then Relu": (RESIDUAL.but("y = Add(h, s)", "a = Add(s, h) y = Relu(a)"), "Sin FusedConv"),
    },
    "fuse_activation_into_conv": {
        **{
            name: (ACTIVE.but("Relu", name, values=with_extremes), "FusedConv")
            for name in ("Relu", "Tanh", "Sigmoid", "LeakyRelu<alpha = 2.0>", "HardSigmoid")
        },
        "Clip": (ACTIVE.but("Relu(h)", "Clip(h, $-1, $6)"), "FusedConv"),
        "Clip by attributes": (ACTIVE.but("Relu", "Clip<min = 0.0>", opset=9), "FusedConv"),
        "hard-swish": (SWISH, "FusedConv"),
        "gated": (GATED, "FusedConv"),
        "HardSwish": (ACTIVE.but("Relu", "HardSwish"), "FusedConv"),
        "float16": (ACTIVE.but(element="float16"), "FusedConv"),
        "branch": (ACTIVE.but(in_branch=True), "FusedConv"),
        "only one": (ACTIVE.but("y = Relu(h)", "r = Relu(h) y = Tanh(r)"), "FusedConv Tanh"),
    },
}
STOPS = {
    "fold_pad_into_window": {
        "reflect": PAD.but("Pad", 'Pad<mode = "reflect">'),
        "ones": PAD.but("pads)", "pads, $1)"),
        "crop": PAD.but(pads=np.array([0, 0, -1, 0, 0, 0, 0, 0])),
        "channels": PAD.but(pads=np.array([0, 1, 1, 1, 0, 0, 1, 1]), w=(4, 5, 3, 3)),
        "other axes": PAD.but("pads)", "pads, $0, axes)", axes=np.array([0, 1, 3, 2]), opset=18),
        "SAME": PAD.but("Conv", 'Conv<auto_pad = "SAME_LOWER">'),
        "may be empty": PAD.but(inputs="x[1,4,N,5]"),
        "shared": PAD.but(outputs="y p"),
        "wider than the window": AVERAGE.but("[3, 3]", "[2, 2]"),
        # Before 1.21 the source's result has another shape, so the model is refused there.
        "narrower than the window": AVERAGE.but(
            "[3, 3]", "[3, 3], strides = [2, 2]", inputs="x[N,4,5,1]", release="1.21"
        ),
        "own padding is not counted": AVERAGE.but("<", "<pads = [1, 0, 0, 0], "),
        "faulty kernel": AVERAGE.but(opset=19, release="1.18"),
        "ceil_mode": AVERAGE.but("<", "<ceil_mode = 1, strides = [2, 2], "),
        "maximum of negatives": MAXIMUM,
    },
    "fuse_residual_into_conv": {
        "broadcast": RESIDUAL.but("h, s)", "h, z)", inputs=f"{IMAGE} z[1,4,1,1]"),
        "may broadcast": RESIDUAL.but("h, s)", "h, z)", inputs=f"{IMAGE} z[N,4,5,5]"),
        "doubled": RESIDUAL.but("h, s)", "h, h)"),
        "after the activation": RESIDUAL.but("y = Add(h", "r = Relu(h) y = Add(r"),
        "shared": RESIDUAL.but(outputs="y h"),
    },
    "fuse_activation_into_conv": {
        "shared": ACTIVE.but(outputs="y h"),
        "open bound": ACTIVE.but("Relu(h)", "Clip(h, z)", inputs=f"{IMAGE} z[]"),
        "hard-swish in an old release": SWISH.but(release="1.29"),
        "another slope": ACTIVE.but("y = Relu(h)", "s = HardSigmoid(h) y = Mul(h, s)"),
        "shared gate": GATED.but(outputs="y s"),
        "quantised": QUANTIZED,
    },
}


@rows(FIRES)
def test_fires(rule, row):
    assert_fires(rule, row)


def test_standard_keeps_standard_operators():
    assert ACTIVE.but(level="standard").optimized().operators == {"Conv": 1, "Relu": 1}


@rows(STOPS)
def test_stops(rule, row):
    assert_stops(rule, row)
