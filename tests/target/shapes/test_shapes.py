"""What inference proves, and what it must not claim."""

import numpy as np
import pytest

import ort_convert
from ort_convert.errors import InvalidModelError
from ort_convert.graph.model import Attribute, Kind, Node, Operation
from ort_convert.graph.value_types import TensorType
from ort_convert.target.shapes.sizes import SizeAlgebra
from tests.support import assert_converts, floats, model, needs, run, tables
from tests.target.shapes.claims import Claims

NUMBERS = {"zero": [0], "one": [1], "two": [2], "rest": [-1], "end": [2**63 - 1]}


def numbered(text, **weights):
    return model(text, **{name: np.int64(value) for name, value in NUMBERS.items()}, **weights)


def test_a_computed_reshape_keeps_its_symbols():
    claims = Claims(
        numbered(
            """g (float[B, S, 6] x) => (float[?, ?, ?] y) {
                shape = Shape(x)
                leading = Slice(shape, zero, two)
                split = Concat<axis = 0>(leading, two, rest)
                heads = Reshape(x, split)
                flat = Flatten<axis = 2>(heads)
                y = Reshape(heads, shape)
            }"""
        )
    )
    assert claims.graph.integers["split"] == ("B", "S", 2, -1)
    assert (claims["heads"], claims["y"]) == (("B", "S", 2, 3), ("B", "S", 6))
    assert claims["flat"] == (claims.shapes.sizes.product(["S", "B"]), 6)
    assert claims.shapes.is_positive("S")
    claims.assert_hold(x=floats(2, 5, 6))


def test_a_target_that_may_be_zero_is_not_claimed():
    claims = Claims(
        model(
            """g (float[A, B] x, float[C, D] like) => (float[?, ?] y) {
                shape = Shape(like)
                y = Reshape(x, shape)
                again = Reshape(x, shape)
            }"""
        )
    )
    assert claims["y"] == claims["again"]
    claims.assert_hold(x=floats(2, 3), like=floats(0, 3))


@pytest.mark.parametrize("batch", [0, 3])
def test_the_rest_of_a_reshape_that_allows_zero(batch):
    if batch == 0:
        needs("a kernel that takes both 0 and -1", onnxruntime="1.29")
    claims = Claims(
        numbered(
            """g (float[B, 4, 3] x) => (float[?, ?, ?] y) {
                batch = Shape<end = 1>(x)
                target = Concat<axis = 0>(batch, rest, two)
                y = Reshape<allowzero = 1>(x, target)
            }"""
        )
    )
    assert claims["y"] == ("B", 6, 2)
    claims.assert_hold(x=floats(batch, 4, 3))


def test_pytorchs_expand_and_pad():
    claims = Claims(
        numbered(
            """g (float[B, S] x, float[1, 4] row) => (float[?, ?] y) {
                batch = Shape<end = 1>(x)
                asked = Concat<axis = 0>(batch, rest)
                ones = ConstantOfShape<value = int64[1] {1}>(two)
                kept = Equal(asked, rest)
                shape = Where(kept, ones, asked)
                rows = Expand(row, shape)
                pairs = Reshape(amounts, square)
                reversed = Slice(pairs, rest, front, zero, rest)
                turned = Transpose(reversed)
                pads = Reshape(turned, rest)
                y = Pad(rows, pads)
            }""",
            amounts=np.int64([1, 2, 0, 0]),
            square=np.int64([-1, 2]),
            front=np.int64([-(2**63) + 1]),
        )
    )
    assert (claims["rows"], claims["y"]) == (("B", 4), ("B", 7))
    claims.assert_hold(x=floats(3, 2), row=floats(1, 4))


@pytest.mark.parametrize("sizes", [(2, 5), (0, 3), (4, 4)])
def test_sizes_that_share_a_name_are_kept_apart(sizes):
    source = model(
        """g (float[N] a, float[N] b) => (float[N] y, float[N] z) {
            p = Neg(a)
            q = Exp(p)
            y = Softmax(q)
            r = Softmax(b)
            s = Softmax(r)
            t = Softmax(s)
            z = Neg(t)
        }"""
    )
    a, b = map(floats, sizes)
    data = ort_convert.dumps(source, optimize=None)
    types = tables(data).graph.types
    assert {types[name] for name in "abyz"} == {TensorType(1, ("N",))}
    assert types["p"] == types["q"] != types["r"] == types["s"]
    assert [result.shape for result in run(data, a=a, b=b)] == [a.shape, b.shape]


def test_sizes_that_depend_on_data_differ_between_equal_nodes():
    claims = Claims(
        model(
            """g (float[4] a, float[4] b) => (int64[1, ?] y) {
                p = NonZero(a)
                q = NonZero(b)
                r = Neg(p)
                y = Add(p, r)
            }"""
        )
    )
    assert claims["y"] == claims["p"] != claims["q"]
    claims.assert_hold(a=np.float32([1, 0, 0, 1]), b=np.float32([1, 1, 0, 1]))


def test_new_symbols_avoid_those_of_the_source():
    source = model("g (float[?] a, float[X] b) => (float[?] y) { y = Concat<axis = 0>(a, b) }")
    source.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "#1"
    Claims(source).assert_hold(a=floats(2), b=floats(3))


def test_what_a_branch_proves_stays_in_it():
    claims = Claims(
        numbered(
            """g (bool c, float[N, 2] x) => (float[?, ?] y) {
                shape = Shape(x)
                y = If(c) <
                    then_branch = yes () => (float[?, ?] a) {
                        target = Concat<axis = 0>(zero, rest)
                        a = Reshape(x, target)
                    },
                    else_branch = no () => (float[?, ?] b) { b = Reshape(x, shape) }
                >
            }"""
        )
    )
    assert claims["y"] == ("N", 2)
    assert claims.graph.nodes[1].operation.get("else_branch").integers["shape"] == ("N", 2)
    claims.assert_hold(c=False, x=floats(0, 2))


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_loops_symbols_stay_in_it(count):
    source = model(
        """g (int64 n, float[N] x) => (float[?] y, float[?] same, float[?, ?] all) {
            y, same, all = Loop(n, "", x, x) <body = b (int64 i, bool c, float[N] v, float[N] u)
                => (bool go, float[N] w, float[N] t, float[N] s) {
                go = Identity(c)
                w = Concat<axis = 0>(v, x)
                t = Neg(u)
                s = Neg(x)
            }>
        }"""
    )
    claims = Claims(source)
    for _ in range(2):
        assert claims["same"] == ("N",) != claims["y"]
        claims.assert_hold(n=count, x=floats(2))
        claims.shapes.refresh(claims.graph)
    assert_converts(source, n=count, x=floats(2))


@pytest.mark.parametrize(
    "node",
    [
        "a = Squeeze(grid, one)",
        "s = Shape(grid) a = Expand(x, s)",
        "a = com.microsoft.FusedMatMul(grid, x)",
    ],
)
def test_a_branch_that_cannot_run_does_not_stop_the_conversion(node):
    source = numbered(
        """g (bool c, float[6] x, float[2, 3] like) => (float[] y) {
            shape = Shape(like)
            sizes = Abs(shape)
            grid = Reshape(x, sizes)
            y = If(c) <
                then_branch = yes () => (float[] a) { NODE },
                else_branch = no () => (float[] b) { b = Neg(grid) }
            >
        }""".replace("NODE", node)
    )
    for output in (*source.graph.output, *(a.g.output[0] for a in source.graph.node[3].attribute)):
        output.type.tensor_type.ClearField("shape")
    assert_converts(source, c=False, x=floats(6), like=floats(2, 3))


def test_a_pool_whose_size_the_standard_and_the_kernel_dispute():
    source = model(
        """g (float[1, 1, 6] x) => (float[1, 1, ?] y) {
            y = AveragePool<kernel_shape = [1], strides = [3], ceil_mode = 1>(x)
        }""",
        opset=19,
    )
    Claims(source).assert_hold(x=floats(1, 1, 6))


def test_integers_round_and_overflow_as_the_kernels_do():
    claims = Claims(
        numbered(
            """g (float[N, 7] x) => (int64[1] y) {
                seven = Shape<start = 1>(x)
                negative = Neg(seven)
                y = Div(negative, two)
                rest_of = Mod(negative, two)
                wrapped = Mul(seven, end)
                narrow = Cast<to = 6>(end)
            }"""
        )
    )
    assert (claims.graph.integers["y"], claims.graph.integers["rest_of"]) == ((-3,), (1,))
    claims.assert_hold(x=floats(2, 7))


def test_refresh_follows_a_rewrite_and_keeps_the_interface():
    claims = Claims(model("g (float[N, N] x) => (float[N, N] y) { h = Neg(x) y = Relu(h) }"))
    graph, rows_and_columns = claims.graph, claims["x"]
    graph.nodes[0] = Node(Operation("Transpose", since_version=13), ["x"], ["h"])
    claims.shapes.refresh(graph)
    assert claims["h"] == claims["y"] == rows_and_columns[::-1] != rows_and_columns
    assert graph.types["x"] == graph.types["y"] == TensorType(1, ("N", "N"))


def test_a_new_node_is_inferred_or_refused():
    shapes = Claims(model("g (float[N] x) => (float[N] y) { y = Neg(x) }")).shapes
    concat = Operation("Concat", [Attribute("axis", Kind.INT, 0)], since_version=13)
    single = TensorType(7, (1,))
    inferred = shapes.infer(concat, [single, single], [None, None], [("N",), None], ["y"])
    assert (list(inferred.types), list(inferred.integers)) == ([TensorType(7, (2,))], [("N", None)])
    with pytest.raises(InvalidModelError, match="does not fit"):
        shapes.infer(concat, [single, TensorType(7, (1, 1))], [], [], ["y"])


def test_equal_sizes_get_one_symbol_and_large_ones_none():
    sizes = SizeAlgebra()
    both = sizes.broadcast("a", "b")
    assert sizes.broadcast(both, "a") == sizes.broadcast("b", "a") == both
    total = sizes.add("a", "b")
    assert sizes.floor_divide(sizes.product([total, "c", 4]), sizes.multiply(total, 4)) == "c"
    assert sizes.product([total] * 50) is None


def test_lifting_finds_an_outputs_rank_behind_a_computed_shape():
    source = numbered(
        """g (float[N, 4] x) => (float[] y) {
            h = com.microsoft.Gelu(x)
            shape = Shape(h)
            target = Concat<axis = 0>(shape, one)
            y = Reshape(h, target)
        }"""
    )
    source.graph.output[0].type.tensor_type.ClearField("shape")
    (output,) = ort_convert.loads(
        ort_convert.dumps(source, supplement=False, optimize=None)
    ).graph.output
    dims = output.type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in dims] == ["N", 4, 1]
