"""Rounding stays harmless: it reaches no jump, it does not grow, and float16 gets none anew."""

import numpy as np
import pytest

import ort_convert
from tests.optimizing.quantized.support import Net, converted, operators
from tests.optimizing.support import optimized
from tests.support import NEWEST, floats, model, run, runnable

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


def test_trained_weights_leave_no_last_bit_to_keep():
    assert "Div" not in optimized(eroding("y = Floor(m)", floats(1, 1, 5, 5)), MASK).operators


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
