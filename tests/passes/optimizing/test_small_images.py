"""Convolutions that are computed another way, and kernels that are spelled out."""

import numpy as np
import pytest

import ort_convert
from tests.passes.optimizing.fusion_cases import assert_stops, case, rows
from tests.passes.optimizing.support import optimized
from tests.support import floats, model, tables

FEW = case(
    "c = Conv<pads=[1, 0, 2, 1]>(x, w, b) y = Relu(c)",
    inputs="x[N,64,6,8]",
    w=(64, 64, 3, 3),
    b=(64,),
)
PIXEL = FEW.but("<pads=[1, 0, 2, 1]>", "", inputs="x[N,64,1,1]", w=(64, 64, 1, 1))
PLANES = FEW.but("pads=[1, 0, 2, 1]", "group=64, pads=[2, 1, 2, 3]", w=(64, 1, 5, 5))
ROWS = PLANES.but(inputs="x[N,64,28,15]")
SOFTMAX = case("y = Softmax<axis=1>(x)", inputs="x[N,5,H,300]")
SCALED = case("p = MatMul(x, w) a = Add(p, b) y = Mul(a, s)", w=(8, 4), b=(4,), s=(4,))
ENDS = {
    "no bias": (", b)", ")"),
    "clip": ("Relu(c)", "Clip(c, $-1, $2)"),
    "hard swish": ("Relu(c)", "HardSwish(c)"),
    "leaky": ("Relu", "LeakyRelu<alpha=0.3>"),
    "hard sigmoid": ("Relu", "HardSigmoid<alpha=0.3, beta=0.1>"),
    "no activation": ("Relu", "Sin"),
}


def each_end(label, source):
    return {f"{label}, {name}": source.but(*edit, tolerance=2e-4) for name, edit in ENDS.items()}


FIRES = {
    "multiply_for_few_pixels": {
        **each_end("window", FEW),
        **each_end("pixel", PIXEL),
        "strides": FEW.but("pads", "strides=[2, 3], pads"),
        "one axis": FEW.but("1, 0, 2, 1", "2, 0", inputs="x[N,128,9]", w=(64, 128, 5)),
        "pointwise": PIXEL.but(inputs="x[N,512,7,7]", w=(64, 512, 1, 1)),
        "residual": PIXEL.but(
            "y = Relu(c)",
            "s = Add(c, x) y = Relu(s)",
            inputs="x[N,256,3,3]",
            w=(256, 256, 1, 1),
            b=(256,),
        ),
        "old opset": FEW.but(opset=9),
    },
    "multiply_for_small_planes": {
        **each_end("planes", PLANES),
        "uneven filter": PLANES.but(w=(64, 1, 5, 7)),
        "residual": PLANES.but("y = Relu(c)", "s = Add(c, x) y = Relu(s)"),
        "old opset": PLANES.but(opset=9),
    },
    "compute_depthwise_rows_together": {
        **each_end("rows", ROWS),
        "strides": ROWS.but("pads", "strides=[2, 2], pads", inputs="x[N,64,31,30]"),
        "a row to spare": ROWS.but("pads", "strides=[2, 2], pads", inputs="x[N,64,32,30]"),
        "seven": ROWS.but(inputs="x[N,64,18,16]", w=(64, 1, 7, 7)),
        "old opset": ROWS.but(opset=9),
    },
    "spell_out_inner_softmax": {
        "classes": SOFTMAX,
        "from the back": SOFTMAX.but("=1", "=-3", opset=18),
    },
    "fold_scale_past_bias": {"layer scale": SCALED},
    "remove_neutral_operand": {
        "mask of zeros": case("s = Sin(x) y = Add(s, z)", z=np.zeros((3, 8), "f"))
    },
}
STOPS = {
    "multiply_for_few_pixels": {
        "open size": FEW.but(inputs="x[N,64,H,8]", sizes=(6,)),
        "full vectors": FEW.but(inputs="x[N,64,7,9]"),
        "groups": FEW.but("pads", "group=2, pads", w=(128, 32, 3, 3), b=(128,)),
        "dilations": FEW.but("pads", "dilations=[2, 1], pads"),
        "automatic pads": FEW.but(
            "pads=[1, 0, 2, 1]", 'auto_pad="SAME_UPPER"', inputs="x[N,64,7,7]"
        ),
        "standard": FEW.but(level="standard"),
        "more indices than weights": FEW.but(
            "pads=[1, 0, 2, 1]", "strides=[20]", inputs="x[N,1,2000]", w=(64, 1, 1024)
        ),
        "most pixels are skipped": FEW.but(
            "pads=[1, 0, 2, 1]", "strides=[16, 16]", inputs="x[N,512,32,32]", w=(64, 512, 1, 1)
        ),
    },
    "multiply_for_small_planes": {
        "strides": PLANES.but("pads", "strides=[1, 2], pads"),
        "two filters a plane": PLANES.but(w=(128, 1, 5, 5), b=(128,)),
        "narrow filter": PLANES.but(w=(64, 1, 3, 3)),
    },
    "compute_depthwise_rows_together": {
        "a prime count of rows": ROWS.but(inputs="x[N,64,29,15]"),
        "residual": ROWS.but("y = Relu(c)", "y = Add(c, x)"),
    },
    "spell_out_inner_softmax": {
        "last axis": SOFTMAX.but("=1", "=3"),
        "old opset": SOFTMAX.but(opset=11),
        "open classes": SOFTMAX.but("=1", "=2"),
    },
    "fold_scale_past_bias": {
        "by row": SCALED.but(s=(3, 1)),
        "a sum that is read": SCALED.but(outputs="y a"),
    },
    "remove_neutral_operand": {
        "one is not zero": case("y = Add(x, z)", z=np.float32([0] * 7 + [1])),
        "it broadcasts": case("y = Add(x, z)", z=np.zeros((2, 1, 1, 1), "f")),
    },
}


@rows(FIRES)
def test_fires(rule, row):
    assert rule in row.optimized().fired


@rows(STOPS)
def test_stops(rule, row):
    assert_stops(rule, row)


@pytest.mark.parametrize("source", [PLANES, ROWS])
def test_copies_of_the_filters_are_not_stored(source):
    sizes = [
        len(ort_convert.dumps(source.model(), optimize=o, supplement=False)) for o in ("cpu", None)
    ]
    assert sizes[0] < sizes[1] + 60_000


@pytest.mark.parametrize(
    "attributes",
    [
        'activation="Clip"',
        'activation="Clip", activation_params=[1.0, 2.0, 3.0]',
        'activation="LeakyRelu"',
        'activation="Sin"',
        "kernel_shape=[2, 2]",
        "strides=[4000000000, 4000000000], pads=[0, 0, 4000000000, 4000000000]",
    ],
)
def test_odd_convolution_is_left_to_the_kernel(attributes):
    text = f"""g (float[1, 64, 3, 3] x) => (float[] y) {{
        y = com.microsoft.FusedConv<{attributes}>(x, w) }}"""
    data = ort_convert.dumps(model(text, w=floats(64, 64, 3, 3)), optimize="cpu")
    assert [node.operation.op_type for node in tables(data).graph.nodes] == ["FusedConv"]


def test_spelled_softmax_hides_what_is_masked():
    def masked(array):
        array[:, 1:3] = -np.inf
        return array * 30

    assert "spell_out_inner_softmax" in SOFTMAX.but(values=masked).optimized().fired


@pytest.mark.parametrize("platform", [None, "amd64", "arm", "web"])
def test_the_web_gets_the_kernels_that_are_faster_there(platform):
    text = """g (float[2, 3, 4, 8] x) => (float[] y) {
        n = LayerNormalization(x, w, b) y = ReduceMean<axes=[-1, 2]>(n) }"""
    proto = model(text, w=floats(8), b=floats(8, seed=1))
    result = optimized(proto, {"x": floats(2, 3, 4, 8) + 3}, target_platform=platform)
    for_the_web = {"centre_outside_for_the_web", "pool_for_the_web"}
    assert for_the_web & set(result.fired) == (for_the_web if platform == "web" else set())


@pytest.mark.parametrize(
    ("release", "batch", "expands"),
    [("1.31", "N", True), ("1.31", "2", False), ("1.32", "N", False)],
)
def test_bands_are_not_broadcast_to_an_empty_batch_where_that_fails(release, batch, expands):
    result = PLANES.but(inputs=f"x[{batch},64,6,8]", release=release, tolerance=2e-4).optimized()
    assert "multiply_for_small_planes" in result.fired
    assert ("Expand" in result.operators) == expands


@pytest.mark.parametrize("platform", [None, "web"])
def test_only_the_web_packs_a_huge_filter(platform):
    proto = model(
        "g (float[1, 512, 5, 5] x) => (float[] y) { y = Conv(x, w) }", w=floats(256, 512, 3, 3)
    )
    result = optimized(proto, {"x": floats(1, 512, 5, 5)}, target_platform=platform, tolerance=1e-4)
    assert ("multiply_for_few_pixels" in result.fired) == (platform == "web")
