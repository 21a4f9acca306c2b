import numpy as np
import pytest

from tests.passes.optimizing.fusion_cases import (
    assert_fires,
    assert_stops,
    case,
    rows,
    with_extremes,
)
from tests.passes.optimizing.support import optimized
from tests.support import floats, needs, tables

HIDDEN = np.float32(-np.inf)
CAUSAL = np.triu(np.full((4, 4), HIDDEN), 1)
GUARDED = case(
    """s = MatMul(x, k) m = Add(s, mask) p = Softmax(m) bad = IsNaN(p) w = Where(bad, $0, p)
    y = MatMul(w, v)""",
    inputs="x[N,4,8] k[N,8,4] v[N,4,8]",
    mask=CAUSAL,
)
SELF = GUARDED.but(
    "s = MatMul(x, k)",
    """n = LayerNormalization(x, gain) q = MatMul(n, a) j = MatMul(n, b) v = MatMul(n, c)
    k = Transpose<perm=[0, 2, 1]>(j) s = MatMul(q, k)""",
    inputs="x[N,4,8]",
    level="standard",
    gain=(8,),
    **dict.fromkeys("abc", (8, 8)),
)
PROJECTED = "LayerNormalization MatMul MatMul MatMul Transpose MatMul Softmax MatMul"
CHOSEN = GUARDED.but(
    "s =",
    "on = Less(gate, $0) mask = Where(on, $0, $-3.4e38) s =",
    inputs=GUARDED.inputs + " gate[4,1]",
)._replace(weights={})
OPEN = CHOSEN.but("-3.4e38", "-inf", inputs="x[2,4,8] k[2,8,T] v[2,T,8] gate[4,1]")
SWAPPED = case(
    "f = Reshape(x, flat) t = Transpose<perm=[0, 2, 1]>(f) y = Reshape(t, back)",
    inputs="x[2,3,T,8]",
    flat=np.int64([6, -1, 8]),
    back=np.int64([2, 3, 8, -1]),
)
REPEATED = "u = Unsqueeze(k, two) e = Expand(u, grown) r = Reshape(e, joined)"
GROUPED = case(
    f"{REPEATED} t = Transpose<perm=[0, 1, 3, 2]>(r) y = MatMul(x, t)",
    inputs="x[1,6,S,8] k[1,2,T,8]",
    two=np.int64([2]),
    grown=np.int64([1, 2, 3, 1, 8]),
    joined=np.int64([1, 6, -1, 8]),
)
AS_OPERATOR = GROUPED._replace(
    body=f"""{REPEATED} v = Neg(k) a = Unsqueeze(v, two) b = Expand(a, grown) c = Reshape(b, joined)
    y = Attention(x, r, c)""",
    opset=23,
    sizes=(3, 1),
)
HEADS = case(
    """a = Transpose<perm=[0, 2, 1, 3]>(x) b = Transpose<perm=[0, 2, 3, 1]>(k)
    c = Transpose<perm=[0, 2, 1, 3]>(v) s = MatMul(a, b) d = Mul(s, $0.3) p = Softmax(d)
    o = MatMul(p, c) y = Transpose<perm=[0, 2, 1, 3]>(o)""",
    inputs="x[2,5,3,8] k[2,7,3,8] v[2,7,3,8]",
)
BY_ROWS = "Less Where MatMul Add Softmax Sub ReduceSum IsNaN MatMul Where"
BY_GROUPS = "Shape Slice Reshape FusedMatMul Concat Reshape"

FIRES = {
    "remove_softmax_guard": {
        "causal": (SELF, f"{PROJECTED} Add"),
        "no mask": (SELF.but("m = Add(s, mask) ", "", "(m)", "(s)"), PROJECTED),
        "an input with NaN": (SELF.but(values=with_extremes), f"{PROJECTED} Add"),
    },
    "guard_softmax_by_rows": {
        "hidden rows": (OPEN, BY_ROWS),
        "NaN everywhere": (OPEN.but(values=with_extremes, sizes=(2,)), BY_ROWS),
    },
    "transpose_without_reshapes": {"keys": (SWAPPED, "Transpose")},
    "group_queries": {"keys": (GROUPED, BY_GROUPS)},
    "fuse_attention": {
        "cross": (HEADS, "Reshape Reshape Reshape MultiHeadAttention Reshape"),
    },
}
STOPS = {
    "remove_softmax_guard": {
        "a hidden row": SELF.but(mask=CAUSAL + np.float32([[0], [HIDDEN], [0], [0]])),
        "a mask that is fed": SELF.but("mask", "fed", inputs=SELF.inputs + " fed[4,4]"),
        "another axis": SELF.but("Softmax", "Softmax<axis=1>"),
        "another value": SELF.but("$0", "$1"),
        "scores of inputs": GUARDED.but(values=with_extremes),
        "no norm": SELF.but("LayerNormalization(x, gain)", "Mul(x, $1e30)"),
        "cosines": SELF.but("s = MatMul(q, k)", "z = Sub(q, q) u = Div(z, z) s = MatMul(u, k)"),
        "huge weights": SELF.but(a=np.full((8, 8), 1e30, "f")),
        "other queries": SELF.but("(n, a)", "(z, a)", inputs="z[N,4,8] x[N,4,8]"),
        "no scores": GUARDED.but("MatMul(x, k)", "Log(z)", inputs="z[N,4,4] v[N,4,8] x[1]"),
    },
    "guard_softmax_by_rows": {"short rows": CHOSEN.but("-3.4e38", "-inf")},
    "transpose_without_reshapes": {
        "other rows": SWAPPED.but(inputs="x[2,3,4,8]", flat=np.int64([3, -1, 8])),
        "another result": SWAPPED.but(back=np.int64([3, 2, 8, -1])),
    },
    "group_queries": {
        "tiled heads": GROUPED.but(two=np.int64([1]), grown=np.int64([1, 3, 2, 1, 8])),
        "one head of queries": GROUPED.but(inputs="x[1,1,S,8] k[1,2,T,8]"),
    },
    "fuse_attention": {
        "a batch that may be empty": HEADS.but(inputs=HEADS.inputs.replace("[2", "[N")),
        "keys that broadcast": HEADS.but(inputs="x[2,5,3,8] k[1,7,3,8] v[1,7,3,8]"),
        "a negative scale": HEADS.but("0.3", "-0.3"),
        "weights that are read": HEADS.but(outputs="y p"),
        "standard": HEADS.but(level="standard"),
    },
}


@rows(FIRES)
def test_fires(rule, row):
    assert_fires(rule, row)


@rows(STOPS)
def test_stops(rule, row):
    assert_stops(rule, row)


def test_keys_that_also_broadcast_along_the_sequence_are_grouped():
    source = GROUPED.but(grown=np.int64([1, 2, 3, 5, 8]), sizes=(5, 1))
    assert "group_queries" in source.optimized().fired


@pytest.mark.parametrize(("release", "fires"), [("1.24", True), ("1.23", False)])
def test_the_operator_groups_queries_where_its_kernel_pairs_them_rightly(release, fires):
    needs("grouped queries", onnxruntime="1.24")
    fired = AS_OPERATOR.but(release=release).optimized().fired
    assert ("let_attention_group_queries" in fired) == fires


@pytest.mark.parametrize(("release", "inputs"), [("1.15", 4), ("1.16", 3)])
def test_the_fused_kernel_gets_a_bias_in_the_release_that_is_wrong_without(release, inputs):
    result = HEADS.but(release=release, opset=17).optimized()
    nodes = tables(result.data).graph.nodes
    (node,) = (node for node in nodes if node.operation.op_type == "MultiHeadAttention")
    assert len(node.inputs) == inputs


def test_the_web_keeps_attention_spelled_out():
    feeds = {"x": floats(2, 5, 3, 8), "k": floats(2, 7, 3, 8), "v": floats(2, 7, 3, 8, seed=1)}
    assert "fuse_attention" not in optimized(HEADS.model(), feeds, target_platform="web").fired
