"""Networks compute in integers from end to end, and stay near their source."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest

import ort_convert
from ort_convert.passes.calibrating.cutting import NO, YES, Decision
from tests.passes.calibrating.support import (
    IMAGE,
    PADS,
    between_layers,
    calibrated,
    error,
    filters,
    operators,
    residual,
    samples,
)
from tests.support import RELEASE, floats, model

POOL = "<kernel_shape = [2, 2], strides = [2, 2]>"
BODIES = {
    "sum": ("s = Add(a, b) c = Relu(s)", {}),
    "concatenation": ("c = Concat<axis = 1>(a, b)", {"channels": 64}),
    "max pool": (f"c = MaxPool{POOL}(b)", {}),
    "average pool": (f"c = AveragePool{POOL}(b)", {}),
    "leaky": ("c = LeakyRelu<alpha = 0.1>(b)", {}),
    "silu": ("s = Sigmoid(b) c = Mul(b, s)", {}),
    "hard swish": ("c = HardSwish(b)", {}),
    "relu6": ("c = Clip(b, low, high)", {"low": np.float32(0), "high": np.float32(1.5)}),
    "gate": ("m = GlobalAveragePool(a) s = HardSigmoid(m) c = Mul(b, s)", {}),
    "resize": ('c = Resize<mode = "nearest">(b, , by)', {"by": np.float32([1, 1, 2, 2])}),
    "split": ("p, q = Split<axis = 1>(b) c = Add(p, q)", {"channels": 16}),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_block_stays_in_integers(name):
    body, settings = BODIES[name]
    report = calibrated(proto := between_layers(body, **settings), max_error=0.2)
    found = operators()
    assert (found["QLinearConv"], found["QuantizeLinear"], found["DequantizeLinear"]) == (3, 1, 1)
    assert error(proto) == pytest.approx(report.calibration.relative_error, rel=0.3)
    assert error(proto) < 0.04


@pytest.mark.parametrize("name", BODIES)
def test_the_standard_level_writes_qdq(name):
    body, settings = BODIES[name]
    calibrated(proto := between_layers(body, **settings), optimize="standard", max_error=0.2)
    assert operators()["Conv"] == 3 and operators()["DequantizeLinear"] >= 6
    assert error(proto) < 0.04


@pytest.mark.parametrize(("opset", "level"), [*product([9, 11, 13, 19], ["cpu", "standard"])])
def test_old_and_new_opsets(opset, level):
    calibrated(proto := residual(opset=opset), optimize=level)
    assert error(proto) < 0.04


def test_open_sizes_and_a_second_input():
    inputs = "float[N, 32, H, W] x, float[N, 32, H, W] other"
    proto = between_layers("c = Add(b, other)", inputs=inputs)
    shapes = [(1 + n % 2, 32, 12 + n, 16) for n in range(14)]
    given = [{"x": floats(*shape), "other": floats(*shape, seed=1)} for shape in shapes]
    calibrated(proto, given[:12], max_error=0.2)
    assert operators()["QLinearConv"] == 3
    assert error(proto, given[12:]) < 0.04


def test_convolutions_over_one_axis():
    text = """g (float[1, 32, T] x) => (float[] y) {
        a = Conv<strides = [2], auto_pad = "SAME_UPPER">(x, v) b = Relu(a)
        y = Conv<dilations = [2], group = 2>(b, w) }"""
    proto = model(text, v=filters(64, 32, 5), w=filters(64, 32, 3))
    calibrated(proto, samples(shape=(1, 32, 401)), max_error=0.2)
    assert operators()["QLinearConv"] == 2
    assert error(proto, samples(4, 1, (1, 32, 300))) < 0.04


def test_a_transposed_convolution_keeps_its_form_without_samples():
    proto = between_layers(
        "[up] c = ConvTranspose<strides = [2, 2]>(b, u)", u=filters(32, 32, 4, 4)
    )
    layers = {layer.name: layer for layer in calibrated(proto).calibration.layers}
    assert (layers["up"].form, layers["up"].computes_in_float) == ("int8", True)
    assert "no integer kernel for this ConvTranspose" in layers["up"].reason
    assert error(proto) < 0.04


def test_a_subgraph_reads_a_value_between_integer_layers():
    body = f"""c = If(flag) <
        then_branch = yes () => (float[1, 32, 16, 16] p) {{ [inner] p = Conv{PADS}(a, u) }},
        else_branch = no () => (float[1, 32, 16, 16] q) {{ q = Add(a, b) }}>"""
    proto = between_layers(body, inputs=f"{IMAGE} x, bool flag", u=filters(32, 32, 3, 3, seed=9))
    given = [feeds | {"flag": np.array(n % 3 == 0)} for n, feeds in enumerate(samples(16))]
    layers = {layer.name: layer for layer in calibrated(proto, given[:12]).calibration.layers}
    assert "subgraph" in layers["inner"].reason
    assert operators()["QLinearConv"] >= 2
    assert error(proto, given[12:]) < 0.04


def test_quiet_channels_keep_their_digits():
    sizes = np.float32(4.0 ** (np.arange(32) % 4))
    text = (
        f"g ({IMAGE} x) => (float[] y) {{ a = Conv{PADS}(x, v) b = Relu(a) y = Conv{PADS}(b, w) }}"
    )
    v, w = filters(32, 32, 3, 3) * sizes[:, None, None, None], filters(32, 32, 3, 3, seed=1)
    calibrated(proto := model(text, v=v, w=w / sizes[:, None, None]), max_error=0.5)
    assert operators()["QLinearConv"] == 2
    assert error(proto) < 0.04


def test_no_pair_of_weights_can_saturate_on_x86():
    def largest_pair(**options):
        calibrated(residual(), max_error=0.2, **options)
        codes = [w for w in ort_convert.weights("small.ort").values() if w.shape == (32, 32, 3, 3)]
        assert len(codes) == 3 and all(w.dtype == np.int8 for w in codes)
        return max(abs(w.astype(int).reshape(32, 16, 2, 9).sum(2)).max() for w in codes)

    assert largest_pair() <= 128 < largest_pair(target_platform="arm")


def test_the_web_keeps_depthwise_layers_in_float():
    text = f"""g ({IMAGE} x) => (float[] y) {{
        a = Conv<group = 32>(x, w) b = Relu(a) c = Conv<group = 32>(b, v) d = Relu(c)
        y = Conv<group = 32>(d, w) }}"""
    proto = model(text, w=filters(32, 1, 3, 3), v=filters(32, 1, 3, 3, seed=1))
    calibrated(proto, max_error=0.2)
    assert operators()["QLinearConv"] == 3
    calibrated(proto, max_error=0.2, target_platform="web")
    assert not operators()["QLinearConv"]


def test_keep_float_knows_a_small_layer_with_a_folded_scale():
    body = "[tiny] t2 = Conv(b, u) c = Mul(t2, gain)"
    proto = between_layers(body, channels=8, u=filters(8, 32, 1, 1), gain=floats(8, 1, 1))
    report = calibrated(proto, keep_float="tiny", max_error=0.2)
    left = {layer.name: layer.reason for layer in report.calibration.layers if layer.reason}
    assert left["tiny"] == "--keep-float names it"
    assert not report.warnings


@pytest.mark.parametrize("lacking", ["QLinearAdd", "QLinearConv", "QuantizeLinear"])
def test_a_reduced_build_gets_only_its_kernels(lacking):
    proto = residual()
    calibrated(proto, max_error=0.2)
    ort_convert.to_ort(proto, "float.ort", optimize=None)
    config = ort_convert.required_operators(["small.ort", "float.ort"]).config
    assert lacking in config
    lines = (line.split(";") for line in config.splitlines() if ";" in line)
    kept = ((a, b, [x for x in names.split(",") if x != lacking]) for a, b, names in lines)
    Path("build.config").write_text("".join(f"{a};{b};{','.join(x)}\n" for a, b, x in kept if x))
    calibrated(proto, build_config="build.config")
    assert not ort_convert.required_operators("small.ort", check="build.config").missing
    assert bool(operators()["QLinearConv"]) == (lacking == "QLinearAdd")
    assert error(proto) < 0.04


def test_nnapi_takes_the_convolutions():
    report = calibrated(proto := residual(), provider="nnapi")
    assert report.provider.multiply_add_share == 1
    assert report.output_bytes < 0.4 * proto.ByteSize()


def test_a_tighter_limit_leaves_more_in_float():
    proto, counts = residual(), []
    for limit in (0.1, 0.02, 0.002):
        report = calibrated(proto, max_error=limit)
        assert max(report.calibration.relative_error, error(proto)) <= limit
        counts.append(operators()["QLinearConv"])
    assert counts[0] == 3 and counts[0] > counts[1] >= counts[2] == 0


def test_a_limit_that_float16_misses_is_refused():
    proto = model("g (float[N, 256] x) => (float[] y) { y = MatMul(x, w) }", w=floats(256, 256))
    with pytest.raises(ort_convert.UnsupportedModelError, match=r"the least was 0\.000\d+, even"):
        calibrated(proto, samples(shape=(4, 256)), max_error=1e-6)
    assert not Path("small.ort").exists()


def test_outputs_pick_what_the_limit_is_for():
    text = "g (float[N, 256] x) => (float[] y, float[] same) { y = MatMul(x, w) same = Neg(x) }"
    proto, given = model(text, w=floats(256, 256)), samples(shape=(4, 256))
    report = calibrated(proto, given, max_error=1e-6, outputs="same")
    assert [weight.form for weight in report.weights] == ["int8"]


def test_four_bits_lose_less_with_samples():
    mixing = floats(16, 256) / 4
    given = [
        {"x": floats(64, 16, seed=n) @ mixing + floats(64, 256, seed=n) / 10} for n in range(20)
    ]
    proto = model("g (float[N, 256] x) => (float[] y) { y = MatMul(x, w) }", w=floats(256, 256))
    ort_convert.to_ort(proto, "plain.ort", weights="int4", runtime_version=RELEASE)
    calibrated(proto, given[:16], "int4")
    assert operators()["MatMulNBits"] == 1
    assert error(proto, given[16:]) < 0.5 * error(proto, given[16:], "plain.ort")


def test_an_outlying_channel_is_evened_out():
    text = "g (float[N, 256] x) => (float[] y) { n = LayerNormalization(x, gain) y = MatMul(n, w) }"
    gain = np.where(np.arange(256) % 64, 1, 60).astype(np.float32)
    proto = model(text, gain=gain, w=floats(256, 256) / gain[:, None])
    given = samples(20, shape=(64, 256))
    ort_convert.to_ort(proto, "plain.ort", weights="int8", runtime_version=RELEASE)
    calibrated(proto, given[:16])
    assert error(proto, given[16:]) < 0.5 * error(proto, given[16:], "plain.ort")


@pytest.mark.parametrize("seed", range(10))
def test_the_cut_finds_the_cheapest_answers(seed):
    random, decision = np.random.default_rng(seed), Decision()
    own = random.random((6, 2))
    groups = [(x, random.choice(6, 3).tolist(), random.random()) for x in (YES, NO, YES, NO)]
    for thing, costs in enumerate(own):
        decision.add_cost(thing, *costs)
    for group in groups:
        decision.add_cost_of_any(*group)

    def cost(yeses):
        shared = (
            c for answer, things, c in groups if (answer == YES) in [yeses[t] for t in things]
        )
        return sum(own[thing, int(not yes)] for thing, yes in enumerate(yeses)) + sum(shared)

    found = decision.yeses()
    least = min(map(cost, product([False, True], repeat=6)))
    assert cost([thing in found for thing in range(6)]) == pytest.approx(least)


def test_a_split_whose_other_half_nothing_reads():
    calibrated(proto := between_layers("c, unread = Split<axis = 1>(b)", channels=16))
    assert error(proto) < 0.04
