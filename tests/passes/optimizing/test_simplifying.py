"""Per rule that folds, removes or moves less: where it fires, and what stops it."""

import numpy as np
import pytest

from ort_convert.passes.optimizing import RULES
from tests.passes.optimizing.support import optimized
from tests.support import floats, has, model

END = 2**63 - 1
LISTS = {"zero": [0], "one": [1], "two": [2], "four": [4], "back": [-1], "end": [END]}
LISTS |= {
    "front": [-END],
    "flat": [-1, 4],
    "copy": [0, 0, 2, 2],
    "ones": [1, 1, 1],
    "none": [0] * 6,
}
LISTS |= {"wide": [64, 1024], "more": [1, 2, 1], "pad": [0, 0, 1, 0, 0, -1], "i0": 0, "i1": 1}
CONSTANTS = {name: np.array(values, np.int64) for name, values in LISTS.items()}
CONSTANTS |= {"f0": np.float32(0), "f1": np.float32(1), "f2": np.float32(2), "yes": True}
CONSTANTS |= {"no": False, "w": floats(4), "w2": floats(4), "m": floats(3, 4)}
CONSTANTS |= {"deep": np.ones((1, 1, 1, 1), np.float32), "words": np.array(["a", "b"], object)}
DIMS = "s = Shape(x) n = Slice(s, zero, one) "
SPLIT = "a = Slice(x, zero, one, two) b = Slice(x, {}) y = Concat<axis=2>(b, a)"
TURNED = "t = Transpose<perm=[0, 2, 1]>(x) {} y = Transpose<perm=[0, 2, 1]>(u)"
BRANCHES = """y = If({}) <
    then_branch = a () => (float[] p) {{ t = Neg(x) p = Mul(t, w) }},
    else_branch = b () => (float[] q) {{ t = Abs(x) q = Relu(t) }}>"""

# Per rule, graphs from `x` of shape [N, 3, 4] to `y`: those where it fires, then the others.
CASES = {
    "remove_dead_node": (
        ["t = Neg(x) u = Abs(t) y = Relu(x)"],
        ["a, y = Split<axis=2>(x)", "y = Neg(x) also = Abs(x)"],
    ),
    "fold_shape_arithmetic": (
        ["s = Shape(x) n = Gather(s, two) y = Cast<to=1>(n)"],
        [DIMS + "y = Cast<to=1>(n)"],
    ),
    "fold_split": (
        ["a, b = Split<axis=1>(m) c = Concat<axis=1>(b, a) y = Add(x, c)"],
        ["a, b = Split<axis=2>(x) y = Concat<axis=2>(b, a)"],
    ),
    "fold_constants": (
        [
            "t = Neg(w) y = Add(x, t)",
            "y = Transpose(m) also = Neg(x)",
            "t = Unsqueeze(words, zero) e = Shape(t) y = Cast<to=1>(e) also = Neg(x)",
        ],
        [
            "t = Neg(free) y = Add(x, t)",
            "y = Expand(f1, wide)",
            "y = ConstantOfShape(wide)",
            "t = RandomUniformLike<seed=1.0>(w) y = Add(x, t)",
            "t = Gather(words, one) e = Cast<to=8>(x) c = Reshape(e, back) "
            "j = Concat<axis=0>(t, c) k = Slice(j, one, end) y = Cast<to=1>(k)",
        ],
    ),
    "make_range_bounds_scalar": (
        ["k = Cast<to=1>(four) twice = Add(k, k) step = Div(k, twice) y = Range(f0, k, step)"],
        [DIMS + "r = Range(i0, n, i1) y = Cast<to=1>(r)", "y = Range(f0, f2, f1)"],
    ),
    "inline_constant_branch": (
        [BRANCHES.format("yes"), BRANCHES.format("no")],
        [DIMS + "c = Equal(n, one) " + BRANCHES.format("c")],
    ),
    "remove_no_op": (
        [
            f"t = {node} y = Neg(t)"
            for node in (
                *("Identity(x)", "Dropout(x)", "Dropout(x, f0, no)", "Cast<to=1>(x)", "Sum(x)"),
                *("Concat<axis=0>(x)", "Expand(x, ones)", "Tile(x, ones)", "Pad(x, none)"),
                *("Slice(x, zero, end)", "Slice(x, zero, four, two)", "Split(x)", "Max(x)"),
                "Transpose<perm=[0, 1, 2]>(x)",
            )
        ]
        + ["t = Neg(x) y = Identity(t)", "y = Cast<to=1>(x)"],
        [
            *("y = Identity(x)", "also = Neg(x) y = Identity(also)", "y = Sum(x, x)"),
            *("y = Dropout(x, f0, yes)", "y, k = Dropout(x) also = Cast<to=1>(k)"),
            *("y = Slice(x, back, front, two, back)", "y = Slice(x, zero, end, two, two)"),
            *(
                "y = Slice(x, zero, two)",
                "y = Pad(x, pad)",
                "y = Tile(x, more)",
                "y = Transpose(x)",
            ),
        ],
    ),
    "remove_neutral_operand": (
        ["y = Add(f0, x)", "y = Sub(x, f0)", "y = Mul(x, f1)", "y = Div(x, f1)", "y = Pow(x, f1)"],
        ["y = Sub(f0, x)", "y = Div(f1, x)", "y = Mul(x, f2)", "y = Mul(x, deep)"],
    ),
    "skip_lossless_cast": (
        ["c = Less(x, f0) t = Cast<to=7>(c) y = Cast<to=1>(t)"],
        ["t = Cast<to=7>(x) y = Cast<to=1>(t)", "t = Cast<to=9>(x) y = Cast<to=1>(t)"],
    ),
    "share_equal_sizes": (
        ["t = Neg(x) a = Shape(x) b = Shape(t) c = Concat<axis=0>(a, b) y = Cast<to=1>(c)"],
        ["t = Transpose(x) a = Shape(x) b = Shape(t) c = Concat<axis=0>(a, b) y = Cast<to=1>(c)"],
    ),
    "share_equal_nodes": (
        [
            "a = Elu(x) b = Elu<alpha=1.0>(x) y = Add(a, b)",
            "a = Mul(x, w) b = Mul(x, w2) y = Add(a, b)",
        ],
        [
            "a = Elu(x) b = Elu<alpha=2.0>(x) y = Add(a, b)",
            "a = Sub(x, w) b = Sub(w, x) y = Mul(a, b)",
            "a = Mul(x, w) b = Mul(x, free) y = Add(a, b)",
            "y = Neg(x) also = Neg(x)",
            "a = RandomNormalLike<seed=1.0>(x) b = RandomNormalLike<seed=1.0>(x) y = Add(a, b)",
            "a = Dropout<seed=1>(x, f0, yes) b = Dropout<seed=1>(x, f0, yes) y = Add(a, b)",
        ],
    ),
    "fix_reshape_target": (
        [DIMS + "k = Add(one, two) t = Concat<axis=0>(n, four, k) y = Reshape(x, t)"],
        [
            "y = Reshape(x, flat)",
            "r = Abs(x) v = ReduceMax<keepdims=0>(w) c = Less(v, free) p = Where(c, one, two) "
            "q = Slice(p, zero, one) t = Concat<axis=0>(q, back) y = Reshape(x, t)",
        ],
    ),
    "merge_reshapes": (
        ["t = Flatten(x) y = Reshape(t, flat)", "t = Unsqueeze(x, one) y = Reshape(t, flat)"],
        [
            "t = Reshape(x, copy) u = Neg(t) y = Flatten(u)",
            "t = Unsqueeze(x, zero) u = Reshape(t, flat) y = Neg(t)",
            # With no rows, nothing would tell the kernel the open size.
            DIMS + "k = Concat<axis=0>(n, n, one) e = Expand(f1, k) t = Unsqueeze(e, zero) "
            "y = Unsqueeze(t, zero)",
        ],
    ),
    "merge_transposes": (
        [
            "t = Transpose(x) y = Transpose<perm=[1, 2, 0]>(t)",
            "also = Transpose(x) y = Transpose(also)",
        ],
        ["t = Transpose(x) u = Softmax(t) y = Transpose(u)"],
    ),
    "transpose_to_reshape": (
        ["t = Slice(x, zero, one, one) y = Transpose<perm=[0, 2, 1]>(t)"],
        ["y = Transpose<perm=[0, 2, 1]>(x)", "t = Slice(x, zero, one, one) y = Transpose(t)"],
    ),
    "cancel_transposes": (
        [
            TURNED.format("r = Relu(t) u = Mul(r, t)"),
            TURNED.format("k = Transpose(m) u = Add(t, k)"),
        ],
        [
            TURNED.format("u = Softmax(t)"),
            TURNED.format("also = Relu(t) u = Neg(also)"),
            TURNED.format("r = Relu(t) u = Neg(r) also = Abs(r)"),
            TURNED.format("k = Unsqueeze(free, one) u = Add(t, k)"),
            TURNED.format("k = Transpose(m) u = Add(t, k) also = Sub(t, k)"),
            "t = Transpose(x) u = Relu(t) y = Transpose<perm=[0, 2, 1]>(u)",
        ],
    ),
    "hide_disputed_operand": (
        ["y = Slice(x, back, end, two, back)"],
        ["y = Slice(x, back, front, two, back)", "y = Slice(x, one, end, two)"],
    ),
    "slices_to_split": (
        [SPLIT.format("one, end, two"), SPLIT.format("one, four, back")],
        [
            *map(SPLIT.format, ("two, end, two", "one, back, two", "one, end, two, two")),
            "y = Slice(x, zero, one, two) also = Slice(x, one, end, one)",
            "y = Slice(x, zero, one, zero) also = Slice(x, one, end, zero)",
        ],
    ),
}


def fired(body, opset=17):
    """`also` is a second output, and `free` an initializer that the caller overrides."""
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    inputs = "float[N, 3, 4] x" + ", float[4] free" * ("free" in words)
    outputs = "float[] y" + ", float[] also" * ("also" in words)
    constants = {name: c for name, c in (CONSTANTS | {"free": floats(4)}).items() if name in words}
    proto = model(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **constants)
    free = {"free": floats(4, seed=1)} if "free" in words else {}
    return optimized(proto, *({"x": floats(rows, 3, 4), **free} for rows in (0, 1, 3))).fired


@pytest.mark.parametrize(("rule", "body"), [(r, b) for r in CASES for b in CASES[r][0]])
def test_fires(rule, body):
    assert rule in fired(body)


@pytest.mark.parametrize(("rule", "body"), [(r, b) for r in CASES for b in CASES[r][1]])
def test_does_not_fire(rule, body):
    assert rule not in fired(body)


def test_every_rule_of_these_families_has_cases():
    families = ("folding", "branches", "redundant", "layout")
    assert set(CASES) == {n for n, r in RULES.items() if r.function.__module__.endswith(families)}


def test_slices_of_old_opsets():
    body = """a = Slice<starts=[0], ends=[1], axes=[2]>(x)
        b = Slice<starts=[1], ends=[9], axes=[2]>(x) y = Concat<axis=2>(b, a)"""
    assert "slices_to_split" in fired(body, opset=9)


def test_reshape_by_attribute():
    assert "merge_reshapes" not in fired("t = Flatten(x) y = Reshape<shape=[-1, 4]>(t)", opset=4)


REVERSED = "t = Slice(x, back, k, two, back) y = Add(t, x)"
DISPUTED = {
    "backwards": (REVERSED, [END]),
    "all axes": ("t = Squeeze(x, k) y = Neg(t)", np.array([], np.int64)),
    "rounded size": ("t = Resize(x, , k) y = Add(t, seven)", np.float32([1, 1, 0.7])),
    "pads in a matrix": ("y = Pad(x, k)", [[0, 0, 1, 0, 0, 1]]),
    "captured": (
        f"""y = If(c) <then_branch = a () => (float[] p) {{ {REVERSED.replace("y =", "p =")} }},
            else_branch = b () => (float[] q) {{ q = Neg(x) }}>""",
        [END],
    ),
}


@pytest.mark.parametrize("case", DISPUTED)
@pytest.mark.parametrize("source", ["Identity(given)", "Tile(given, once)"])
def test_operand_stays_computed_where_onnx_and_the_kernel_disagree(case, source):
    body, given = DISPUTED[case]
    text = f"g (float[1, 1, 10] x, bool c) => (float[] y) {{ k = {source} {body} }}"
    once = [1] * np.ndim(given)
    proto = model(text, given=given, once=once, back=[-1], two=[2], seven=floats(7))
    optimized(proto, {"x": floats(1, 1, 10), "c": True})


def test_branch_stays_where_its_constant_would_mislead_onnx():
    text = f"""g (float[1, 1, 10] x) => (float[] y) {{
        k = If(yes) <then_branch = a () => (int64[1] p) <int64[1] p = {{{END}}}> {{}},
            else_branch = b () => (int64[1] q) {{ q = Neg(two) }}>
        {REVERSED} }}"""
    optimized(model(text, yes=True, back=[-1], two=[2]), {"x": floats(1, 1, 10)})


def test_output_that_contradicts_its_declaration_stays_computed():
    text = "g () => (float[3] y) { k = Cast<to=7>(size) y = ConstantOfShape(k) }"
    optimized(model(text, size=np.float32([4])), {})


@pytest.mark.parametrize("level", ["standard", "cpu"])
@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (17, "t = Resize(r, , scales) y = Add(t, seven)"),
        (10, "t = Resize(r, scales) y = Add(t, seven)"),
        (17, "t = Slice(r, back, end, two, back) y = Add(t, x)"),
    ],
)
def test_a_size_that_folding_reveals_misleads_nobody(level, opset, body):
    text = f"g (float[10] x) => (float[] y) {{ k = Cast<to=7>(size) r = Reshape(x, k) {body} }}"
    lists = {"size": np.float32([1, 1, 10]), "scales": np.float32([1, 1, 0.7]), "seven": floats(7)}
    proto = model(text, opset, back=[-1], two=[2], end=[END], **lists)
    fired = optimized(proto, {"x": floats(10)}, level=level).fired
    if "Slice" in body or has(onnx="1.24"):  # On Resize, onnx 1.17 agrees with the kernel.
        assert fired["hide_disputed_operand"] == 1


def test_a_squeeze_of_no_axes_drops_all():
    text = "g (float[1, 3, 1] x) => (float[] y) { t = Squeeze(x, k) y = Neg(t) }"
    optimized(model(text, k=np.array([], np.int64)), {"x": floats(1, 3, 1)})


def test_the_length_of_a_float_range_is_the_kernels():
    text = "g () => (int64[1] y) { r = Range(start, limit, step) y = Shape(r) }"
    optimized(model(text, start=np.float32(0.1), limit=np.float32(1.1), step=np.float32(0.25)), {})
