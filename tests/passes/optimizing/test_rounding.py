"""Rounding stays harmless: it reaches no jump, it does not grow, and float16 gets none anew."""

import numpy as np
import pytest

import ort_convert
from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import INT4
from tests.passes.optimizing.quantized.support import Net, converted, operators
from tests.passes.optimizing.support import optimized
from tests.support import NEWEST, floats, model, needs_opset, run, runnable, tables

LEVELS = pytest.mark.parametrize("level", ["cpu", "standard"])
MASK = {"x": np.ones((1, 1, 8, 8), np.float32)}
ERODED = "c = Conv<pads = [2, 2, 2, 2]>(x, w) m = Div(c, n)"
WHOLE = {"n": np.float32(25), "one": np.float32(1), "times": np.int64(2), "yes": True}
JUMPS = {
    "Floor": "y = Floor(m)",
    "Cast": "t = Transpose(m) i = Cast<to = 6>(t) y = Cast<to = 1>(i)",
    "comparison": "r = Relu(m) e = Less(r, one) y = Cast<to = 1>(e)",
    "far away": "a0 = Neg(m) "
    + " ".join(f"a{n + 1} = Transpose(a{n}) b{n} = Neg(a{n})" for n in range(20))
    + " y = Ceil(a20)",
    "root": "d = Sub(one, m) y = Sqrt(d)",
    "tie": "q = QuantizeLinear(m, two) y = DequantizeLinear(q, two)",
    "unknown to be smooth": "y = ThresholdedRelu(m)",
    "sequence": "s = SequenceConstruct(m) t = ConcatFromSequence<axis = 0>(s) y = Floor(t)",
    "captured": """y = If(yes) <then_branch = a () => (float[] p) { p = Floor(m) },
        else_branch = b () => (float[] q) { q = Neg(m) }>""",
    "next iteration": """last, y = Loop(times, yes, x) <body = b (int64 i, bool go, float[] s)
        => (bool on, float[] t, float[] f) { on = Identity(go) t = Identity(m) f = Floor(s) }>""",
}


def eroding(ending, weights):
    text = f"g (float[1, 1, 8, 8] x) => (float[] y) {{ {ERODED} {ending} }}"
    return model(text, w=weights, two=np.float32(2), **WHOLE)


@LEVELS
@pytest.mark.parametrize("ending", JUMPS.values(), ids=JUMPS)
def test_an_exact_value_keeps_its_last_bit_before_a_jump(ending, level):
    source = eroding(ending, np.ones((1, 1, 5, 5), np.float32))
    assert optimized(source, MASK, level=level, tolerance=0).operators["Div"] == 1


def test_a_first_layer_may_be_exact_whatever_its_weights():
    assert "Div" in optimized(eroding("y = Floor(m)", floats(1, 1, 5, 5)), MASK).operators


PICKS = np.eye(12, dtype="f")[:, np.arange(40) % 12]
STANDARDISED = "c = Sub(x, a) d = Div(c, b)"
EXACT = {
    "a scaler before a tree": (f"{STANDARDISED} m = MatMul(d, w)", PICKS),
    "picks with factors": (f"{STANDARDISED} m = MatMul(d, w)", PICKS * floats(40)),
    "picks beside sums": (f"{STANDARDISED} m = MatMul(d, w)", np.hstack([floats(12, 9), PICKS])),
    "an input at its mean": (
        "s = Mul(x, k) c = Sub(s, k) n = Neg(c) m = Gemm(n, w, b)",
        floats(12, 12),
    ),
    "a one-hot input": ("p = MatMul(x, w) m = Mul(p, k)", floats(12, 40)),
    "a scaled one-hot input": ("s = Mul(x, a) p = MatMul(s, w) m = Div(p, k)", floats(12, 40)),
    "noise that is masked": (
        "c = Sub(x, a) n = MatMul(c, w) z = Sub(x, x) o = Mul(n, z) "
        "p = MatMul(x, w) q = Mul(p, k) m = Add(o, q)",
        floats(12, 12),
    ),
}


@LEVELS
@pytest.mark.parametrize(("nodes", "weights"), EXACT.values(), ids=EXACT)
def test_random_constants_leave_an_exact_value_exact(nodes, weights, level):
    given = {"a": floats(12), "b": abs(floats(12, seed=1)) + 1, "k": np.float32(1.7), "w": weights}
    feed = {"x": np.eye(12, dtype="f")}
    (met,) = run(model(f"g (float[12, 12] x) => (float[] m) {{ {nodes} }}", **given), **feed)
    text = f"g (float[12, 12] x) => (bool[] y) {{ {nodes} y = Equal(m, met) }}"
    optimized(model(text, met=met, **given), feed, level=level)


def test_a_dense_layer_on_irregular_values_may_be_rounded_before_a_jump():
    text = (
        "g (float[3, 12] x) => (float[] y) { c = MatMul(x, a) p = MatMul(c, w) m = Mul(p, k) "
        "y = Floor(m) }"
    )
    source = model(text, a=floats(12, 12), w=floats(12, 4), k=np.float32(1.7))
    assert "Mul" not in optimized(source, {"x": floats(3, 12)}).operators


@LEVELS
@pytest.mark.parametrize("sizes", ["8, 8", "H, W"])
def test_a_constant_channel_is_normalised_to_zero(sizes, level):
    text = f"""g (float[1, 3, {sizes}] x) => (float[] y) {{ m = ReduceMean<axes = [2, 3]>(x)
        c = Sub(x, m) s = Mul(c, c) v = ReduceMean<axes = [2, 3]>(s) e = Add(v, tiny)
        r = Sqrt(e) d = Div(c, r) y = Add(d, b) }}"""
    x = floats(1, 3, 8, 8)
    x[0, 1] = 255
    optimized(model(text, tiny=np.float32(1e-10), b=floats(3, 1, 1)), {"x": x}, level=level)


def test_the_webs_layer_norm_gives_a_constant_row_its_bias():
    text = "g (float[2, 768] x) => (float[] y) { y = LayerNormalization(x, gain, bias) }"
    source = model(text, gain=floats(768), bias=floats(768, seed=1))
    data = ort_convert.dumps(source, target_platform="web")
    assert "LayerNormalization" not in operators(data)
    (y,) = run(data, x=np.full((2, 768), 1000.1, "f"))
    np.testing.assert_array_equal(y[0], floats(768, seed=1))


@LEVELS
def test_float16_attention_still_hides_a_whole_row(level):
    needs_opset(23)
    text = """g (float16[1, 2, 4, 8] x, bool[1, 1, 4, 4] keep) => (float16[] y) {
        mask = Where(keep, zero, lowest) q = MatMul(x, w) v = Tanh(q)
        a = Attention(q, q, v, mask) y = Transpose(a) }"""
    given = {"zero": np.float16(0), "lowest": np.float16(-65504), "w": floats(8, 8).astype("e")}
    feed = {"x": floats(1, 2, 4, 8).astype("e"), "keep": np.tri(4, k=-1, dtype=bool)[None, None]}
    optimized(model(text, 23, 11, **given), feed, level=level, tolerance=4e-3)


@pytest.mark.parametrize("level", [None, "cpu", "standard"])
@pytest.mark.parametrize("sizes", ["a, b", "a, 3", "2, 3"])
def test_a_loop_without_trips_keeps_its_shape(sizes, level):
    text = f"""g (float[2, 3] x, int64 n) => (float[] y) {{ last, y = Loop(n, yes, x) <body = b
        (int64 i, bool go, float[{sizes}] v) => (bool on, float[] r, float[] s) {{
            on = Identity(go) r = Relu(v) s = Neg(r) }}> }}"""
    feeds = [{"x": floats(2, 3), "n": np.int64(trips)} for trips in (0, 2)]
    optimized(model(text, 13, yes=True), *feeds, level=level)


def test_with_no_jump_behind_it_an_exact_value_may_be_rounded():
    source = eroding("y = Tanh(m)", np.ones((1, 1, 5, 5), np.float32))
    assert "Div" not in optimized(source, MASK).operators


@LEVELS
@pytest.mark.parametrize("move", ["Expand(s, shape)", "Transpose(s)", "Tile(s, shape)"])
def test_a_clipped_index_stays_whole(move, level):
    text = f"""g (float[1, 56] x) => (int64[] y) {{ a = Add(x, one) c = Clip(a, zero, top)
        s = Mul(c, width) e = {move} y = Cast<to = 7>(e) }}"""
    numbers = {"one": 1, "zero": 0, "top": 55, "width": 56}
    source = model(text, shape=[2, 56], **{k: np.float32(v) for k, v in numbers.items()})
    optimized(source, {"x": np.arange(56, dtype="f")[None]}, level=level)


@pytest.mark.parametrize(
    "table", [2 ** np.arange(20), np.arange(1, 600) / 10, [[8, 27], [1, 0.125]]]
)
def test_a_logarithm_of_constants_is_left_to_the_kernel_before_a_cast(table):
    text = "g () => (int64[] y) { l = Log(w) d = Div(l, base) y = Cast<to = 7>(d) }"
    source = model(text, w=np.float32(table), base=np.log(np.float32(2)))
    assert optimized(source, {}).operators["Log"] == 1


def test_an_exact_power_of_constants_is_folded_before_a_cast():
    text = "g () => (int64[] y) { p = Pow(w, half) y = Cast<to = 7>(p) }"
    assert not optimized(model(text, w=np.float32(1369), half=np.float32(0.5)), {}).operators


@LEVELS
def test_float16_equals_its_own_maximum(level):
    text = """g (float16[2, 4, 6] x) => (bool[] y) { s = Sigmoid(x) r = Reshape(s, shape)
        t = Transpose<perm = [0, 2, 1]>(r) i = Identity(t) m = ReduceMax<axes = [-1]>(i)
        a = Cast<to = 1>(t) b = Cast<to = 1>(m) y = Equal(a, b) }"""
    source, feed = model(text, shape=[0, 6, 4]), {"x": floats(2, 4, 6).astype("e")}
    assert run(source, **feed)[0].any(-1).all()
    optimized(source, feed, level=level)


@LEVELS
@pytest.mark.parametrize("centring", ["c = Sub(x, mean)", "n = Neg(mean) c = Add(x, n)"])
@pytest.mark.parametrize("scaling", ["Div(c, spread)", "Identity(c)"])
@pytest.mark.parametrize(("mean", "spread"), [(1, 1e-3), (200, 0.01), (0.02, 1e-5)])
def test_a_standardised_input_keeps_its_precision(mean, spread, scaling, centring, level):
    text = f"g (float[8, 16] x) => (float[] y) {{ {centring} z = {scaling} y = Gemm(z, w) }}"
    moments = {"mean": np.full(16, mean, "f"), "spread": np.full(16, spread, "f")}
    feed = {"x": floats(8, 16) * np.float32(spread) + np.float32(mean)}
    optimized(model(text, w=floats(16, 4), **moments), feed, level=level, tolerance=5e-7)


def test_rounding_by_a_large_sum_survives():
    text = "g (float[4, 600] x) => (float[] y) { p = Gemm(x, w) a = Add(p, m) y = Sub(a, m) }"
    source = model(text, w=floats(600, 4), m=np.float32(3 << 22))
    optimized(source, {"x": floats(4, 600)}, tolerance=0)


HALVES = {
    "position table": (
        "(float16[512, 4] x) => (float16[] y) { p = Mul(t, f) s = Sin(p) y = Add(x, s) }",
        {"t": np.arange(512)[:, None], "f": [0.7588, 0.089, 0.0105, 0.0012]},
        (512, 4),
    ),
    "norm under a large mean": (
        "(float16[2, 4, 3] x) => (float16[] y) { c = Conv(x, w, far) "
        "y = BatchNormalization(c, g, g, far, g) }",
        {"w": floats(4, 4, 1), "far": [500] * 4, "g": [1.3] * 4},
        (2, 4, 3),
    ),
}


@pytest.mark.parametrize("options", [{}, {"allow_unsupported": True}])
@LEVELS
@pytest.mark.parametrize(("text", "weights", "shape"), HALVES.values(), ids=HALVES)
def test_float16_is_not_rounded_where_the_runtime_carries_float32(
    text, weights, shape, level, options
):
    source = model(f"g {text}", **{name: np.asarray(w, "e") for name, w in weights.items()})
    optimized(source, {"x": floats(*shape).astype("e")}, level=level, tolerance=1e-3, **options)


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("between", [None, "Flatten"])
def test_a_chain_of_pairs_moves_by_one_step_at_most(count, between):
    net = Net()
    x = net.feed(np.linspace(-1, 1, 4000, dtype="f")[None])
    for scale in 0.01 * 1.49 ** np.arange(count)[::-1]:
        x = net.pair(net.op(between, x) if between else x, scale=scale, zero=128)
    data = converted(net.output(x))
    assert between or operators(data)["QuantizeLinear"] == (1 if count == 2 else count)


def quantized_product(nodes, lowest, **more):
    codes = np.random.default_rng(0).integers(lowest, 64, (256, 256), np.int8)
    text = f"g (float[2, 256] x) => (float[] y) {{ d = DequantizeLinear<axis = 1>(w, s) {nodes} }}"
    return model(text, 13, w=codes, s=abs(floats(256)) / 99, **more)


@pytest.mark.parametrize(
    "nodes",
    [
        "p = MatMul(x, d) n = Neg(x) q = MatMul(n, d) y = Sub(p, q)",
        "e = DequantizeLinear<axis = 1>(w, s) p = MatMul(x, d) q = MatMul(x, e) y = Add(p, q)",
        "t = Transpose(d) y = MatMul(x, t)",
        "y = Gemm<transB = 1>(x, d)",
        "p = MatMul(x, d) y = Add(p, s)",
    ],
)
def test_an_input_stays_float_where_the_runtime_keeps_it_so(nodes):
    x = floats(2, 256)
    x[:, ::32] = 300
    optimized(quantized_product(nodes, -64), {"x": x}, tolerance=2e-6)


@pytest.mark.parametrize("nodes", ["p = MatMul(x, d)", "t = Transpose(d) p = MatMul(x, t)"])
def test_a_mel_filter_keeps_its_quiet_bands(nodes):
    source = quantized_product(f"{nodes} y = Log(p)", 0)
    source.graph.initializer[0].raw_data = (np.eye(256, dtype=np.int8) * 99).tobytes()
    optimized(source, {"x": np.exp(5 * floats(2, 256))})


def test_an_input_is_rounded_where_the_runtime_rounds_it():
    source, feed = quantized_product("y = MatMul(x, d)", -64), {"x": floats(2, 256)}
    assert optimized(source, feed, tolerance=0.02).operators == {"MatMulNBits": 1}


WEIGHTS = {
    "a negative axis": ("DequantizeLinear<axis = -1>", (256,), "1.32", 0),
    "scales of shape [1]": ("DequantizeLinear", (1,), "1.32", 0),
    "the runtime's own operator": ("com.microsoft.DequantizeLinear<axis = 1>", (256,), "1.32", 0),
    "blocks of 48": ("DequantizeLinear<axis = 0, block_size = 48>", (32, 256), "1.32", 0),
    "blocks of 512": ("DequantizeLinear<axis = 0, block_size = 512>", (3, 256), "1.32", 0),
    "blocks from the back": ("DequantizeLinear<axis = -2, block_size = 32>", (48, 256), "1.32", 0),
    "columns, too early": ("DequantizeLinear<axis = 1>", (256,), "1.24", 0),
    "columns, in any release": ("DequantizeLinear<axis = 1>", (256,), None, 0),
    "columns": ("DequantizeLinear<axis = 1>", (256,), "1.25", 4),
    "blocks": ("DequantizeLinear<axis = 0, block_size = 32>", (48, 256), None, 4),
}


@pytest.mark.parametrize(("node", "scales", "release", "rounds"), WEIGHTS.values(), ids=WEIGHTS)
def test_four_bit_weights_round_their_input_only_as_the_release_does(node, scales, release, rounds):
    needs_opset(21)
    text = f"g (float[N, 1536] x) => (float[] y) {{ d = {node}(w, s) y = MatMul(x, d) }}"
    codes = np.random.default_rng(0).integers(-7, 8, (1536, 256)).astype(dtype_of(INT4))
    source = model(text, 21, 10, w=codes, s=abs(floats(*scales)))
    nodes = tables(ort_convert.dumps(source, runtime_version=release)).graph.nodes
    assert any(node.operation.get("accuracy_level") == 4 for node in nodes) == bool(rounds)


def test_a_quantised_pool_of_open_size_does_not_overflow():
    net = Net()
    image = net.feed(np.full((1, 1, 3000, 3000), 255, np.uint8), [1, 1, "H", "W"])
    given = net.parameters(1 / 255, 0)
    source = net.output(net.pair(net.op("GlobalAveragePool", net.dequantize(image, given)), given))
    data = runnable(source.model(), ort_convert.dumps(net.model(), optimize="cpu", **NEWEST))
    np.testing.assert_allclose(run(data, **net.feeds)[0], 1, atol=1 / 255)


def test_a_product_of_open_depth_stays_in_float():
    net = Net()
    left, right = net.input(2, 8, declared=[2, "K"]), net.input(8, 2, declared=["K", 2])
    assert "MatMul" in operators(converted(net.output(net.pair(net.op("MatMul", left, right)))))
