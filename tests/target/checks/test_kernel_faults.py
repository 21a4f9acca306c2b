"""Nodes that a kernel rejects or computes wrongly. The releases are those of the real wheels."""

import numpy as np
import pytest

import ort_convert
from ort_convert import UnsupportedModelError
from tests.support import floats, model, needs_opset, run, save

IMAGE, HEADS = "float[1, 2, 5, 5] x", "float[1, 4, 3, 4] x, float[1, 2, 5, 4] k"
WINDOW = "kernel_shape = [2, 2], strides = [2, 2]"
WEIGHTS = {
    "w": floats(2, 2, 3, 3),
    "mask": floats(1, 1, 3, 5),
    "masks": floats(1, 4, 3, 5),
    "blind": np.tri(3, 5, -1, bool),
    "gain": floats(5),
    "two": np.float32([2, 2]),
    "five": np.float32([1, 1, 2, 2, 2]),
    "wide": np.int64([0, 0, 0, 6, 0, 0, 0, 0]),
    "shift": np.int64([0, 0, 0, -4, 0, 0, 0, 1]),
    "refill": np.int64([0, 0, 1, 0, 0, 0, -5, 0]),
    "crop": np.int64([0, 0, 1, -1, 0, 0, 1, -1]),
    "last": np.int64([-1]),
    "ends": np.int64([-6, 2]),
    "z": np.uint8(1),
    "zs": np.uint8([1, 2]),
    "q": np.ones((2, 2, 3, 3), np.uint8),
    "s": np.float32(0.1),
    "ss": np.float32([0.1, 0.1]),
}


def single(inputs, node, opset):
    needs_opset(opset)
    source = model(f"g ({inputs}) => (float y) {{ y = {node} }}", opset)
    source.graph.output[0].ClearField("type")
    used = source.graph.node[0].input
    weights = model("g () => () {}", **{x: WEIGHTS[x] for x in WEIGHTS if x in used})
    source.graph.initializer.extend(weights.graph.initializer)
    return source


def oldest(source, **options):
    return ort_convert.to_ort(source, "m.ort", **options).oldest_runtime


# The inputs, the node, the opset, and the oldest release of the plain and of the optimised file.
@pytest.mark.parametrize(
    ("inputs", "node", "opset", "plain", "optimised"),
    [
        (IMAGE, f"MaxPool<{WINDOW}, ceil_mode = 1>(x)", 13, "1.15", "1.15"),
        (IMAGE, f"MaxPool<{WINDOW}, ceil_mode = 1, pads = [1, 1, 1, 1]>(x)", 13, "1.21", "1.15"),
        (
            IMAGE,
            f"AveragePool<{WINDOW}, ceil_mode = 1, count_include_pad = 1>(x)",
            13,
            "1.29",
            "1.15",
        ),
        (IMAGE, "Resize<axes = [-2, -1]>(x, , two)", 18, "1.27", "1.15"),
        (IMAGE, "LayerNormalization(x, gain)", 17, "1.15", "1.15"),
        (IMAGE, "LayerNormalization<axis = 2>(x, gain)", 17, "1.24", "1.15"),
        (f"{IMAGE}, float[5, 1] g", "LayerNormalization(x, g)", 17, "1.24", "1.24"),
        (IMAGE, 'Pad<mode = "wrap">(x, wide)', 19, "1.31", "1.31"),
        (IMAGE, "Pad(x, shift)", 13, "1.15", "1.15"),
        (IMAGE, "Pad(x, refill)", 13, "1.24", "1.24"),
        (IMAGE, "Pad<pads = [0, 0, 0, -5, 0, 0, 0, 1]>(x)", 10, "1.24", "1.24"),
        (IMAGE, "Pad(x, ends, , last)", 18, "1.24", "1.24"),
        ("float[1, 2, H, W] x", "Pad(x, crop)", 13, "1.15", "1.15"),
        (IMAGE, "MaxPool<kernel_shape = [6, 2]>(x)", 13, "1.15", "1.15"),
        (IMAGE, "MaxPool<kernel_shape = [6, 2], strides = [2, 2]>(x)", 13, "1.21", "1.21"),
        (IMAGE, "ReduceL1<noop_with_empty_axes = 1>(x)", 18, "1.24", "1.24"),
        (IMAGE, "MeanVarianceNormalization<axes = [1]>(x)", 13, "1.16", "1.16"),
        ("float[5, 2] x", "DFT<axis = 0>(x)", 17, "1.27", "1.27"),
        ("uint8[1, 2, 5, 5] x", "QLinearConv(x, s, z, q, ss, zs, s, z)", 13, "1.27", "1.27"),
        (HEADS, "Attention(x, k, k)", 23, "1.24", "1.24"),
        (HEADS, "Attention(x, k, k, mask)", 23, "1.24", "1.24"),
        (HEADS, "Attention(x, k, k, masks)", 23, "1.25", "1.25"),
        (HEADS, "Attention(x, k, k, blind)", 23, "1.28", "1.28"),
        (HEADS, "Attention<softcap = 2.0, is_causal = 1>(x, k, k)", 23, "1.27", "1.27"),
    ],
)
def test_the_oldest_release_computes_the_file(inputs, node, opset, plain, optimised):
    source = single(inputs, node, opset)
    assert oldest(source, optimize=None) == plain == ort_convert.validate("m.ort").oldest_runtime
    assert oldest(source) == optimised == ort_convert.validate("m.ort").oldest_runtime
    if optimised != "1.15":
        with pytest.raises(UnsupportedModelError, match=f"Target release {optimised} or later"):
            oldest(source, runtime_version=f"1.{int(optimised[2:]) - 1}")
    elif plain != optimised:
        assert oldest(source, optimize=None, runtime_version="1.15") == "1.15"


def test_a_pad_that_may_crop_a_whole_axis_warns_of_old_releases():
    source = single("float[1, 2, 5, W] x", "Pad(x, shift)", 13)
    assert oldest(source) == "1.24"
    (warning,) = ort_convert.to_ort(source, "m.ort", runtime_version="1.23").warnings
    assert "crops a whole axis and pads it again for some inputs" in warning


def test_a_rule_groups_no_heads_under_a_mask_for_each():
    needs_opset(23)
    text = """g (float[1, 4, 3, 4] x, float[1, 1, 1, 5, 4] k, float[1, 1, 1, 5, 4] v,
        float[1, 4, 3, 5] m) => (float[1, 4, 3, 4] y) {
        e = Expand(k, grown) r = Reshape(e, flat) f = Expand(v, grown) t = Reshape(f, flat)
        y = Attention(x, r, t, m) }"""
    source = model(text, 23, grown=np.int64([1, 1, 4, 5, 4]), flat=np.int64([1, 4, 5, 4]))
    for release, is_grouped in (("1.24", False), ("1.25", True)):
        report = ort_convert.to_ort(source, "m.ort", runtime_version=release)
        assert ("let_attention_group_queries" in report.optimizations) == is_grouped


REFUSED = [
    (
        "float[1, 2, H, W] x",
        'Conv<auto_pad = "SAME_UPPER", dilations = [2, 2], strides = [2, 2]>(x, w)',
        "--shape",
    ),
    ("float[1, 1, 3, 3, 3, 3] x", "MaxPool<kernel_shape = [2, 2, 2, 2]>(x)", "fewer axes"),
    (IMAGE, "AveragePool<kernel_shape = [2, 2], pads = [2, 2, 2, 2]>(x)", "node of its own"),
    ("float[1, 1, 2, 2, 2] x", 'Resize<mode = "cubic">(x, , five)', "two axes at a time"),
    (IMAGE, 'Resize<mode = "linear", axes = [0, 3]>(x, , two)', "two axes at a time"),
    ("int32[3, 3] x", 'Resize<mode = "cubic">(x, , two)', "Cast to float"),
    (
        "float[1, 1, 2, 2, 2] x, float[1, 2, 2, 2, 3] g",
        'GridSample<mode = "cubic">(x, g)',
        "linear",
    ),
    (IMAGE, 'Pad<mode = "reflect">(x, wide)', "smaller steps"),
    ("uint8[2, 2] x", "MatMulInteger(x, x, zs)", "per tensor"),
    ("double[1, 1, 1] x, double[1, 3, 1] r", "GRU<hidden_size = 1>(x, r, r)", "Cast to float"),
]


@pytest.mark.parametrize(("inputs", "node", "remedy"), REFUSED)
def test_what_the_kernel_rejects_is_refused_and_found_in_a_file(inputs, node, remedy):
    source = single(inputs, node, 20)
    for level in (None, "cpu"):
        with pytest.raises(UnsupportedModelError, match=rf"node\[0\].* cannot compute .*{remedy}"):
            ort_convert.dumps(source, optimize=level)
    data = ort_convert.dumps(source, optimize=None, allow_unsupported=True)
    (problem,) = ort_convert.validate(data).problems
    assert (problem.place[:13], remedy in problem.message) == ("graph.node[0]", True)
    assert ort_convert.validate(data, allow_unsupported=True).ok


def test_fixed_sizes_give_a_strided_convolution_its_pads():
    ort_convert.to_ort(save(single(*REFUSED[0][:2], 17)), "m.ort", shapes={"x": (1, 2, 6, 7)})
    explicit = single(
        "float[1, 2, 6, 7] x",
        "Conv<pads = [1, 2, 2, 2], dilations = [2, 2], strides = [2, 2]>(x, w)",
        17,
    )
    x = floats(1, 2, 6, 7)
    np.testing.assert_allclose(run("m.ort", x=x), run(explicit, x=x), atol=1e-5)


def test_a_fault_at_some_sizes_or_in_a_later_release_is_a_warning():
    pool = 'MaxPool<kernel_shape = [2], strides = [3], auto_pad = "SAME_UPPER">(x)'
    source = single("float[1, 1, N] x", pool, 13)
    for release in (None, "1.20"):
        (warning,) = ort_convert.to_ort(source, "m.ort", runtime_version=release).warnings
        assert "strides wider than the window for some inputs" in warning


def test_heads_that_equal_reshapes_count_are_not_taken_for_grouped():
    needs_opset(23)
    text = """g (float[A, 8] a, float[B, 8] b) => (float[?, ?, ?, ?] y) {
        rows = Shape<end = 1>(b) to = Concat<axis = 0>(one, rest, rows, four)
        q = Reshape<allowzero = 1>(a, to) n = Neg(a) k = Reshape<allowzero = 1>(n, to)
        y = Attention(q, k, k) }"""
    source = model(text, 23, one=np.int64([1]), rest=np.int64([-1]), four=np.int64([4]))
    assert oldest(source, optimize=None) == "1.23"


def test_a_mask_that_the_app_gives_may_hide_a_whole_row():
    source = single(f"{HEADS}, bool[3, 5] m", "Attention(x, k, k, m)", 23)
    assert oldest(source) == "1.28"
    (warning,) = ort_convert.to_ort(source, "m.ort", runtime_version="1.24").warnings
    assert "hides a whole row for some inputs. Target release 1.28" in warning
