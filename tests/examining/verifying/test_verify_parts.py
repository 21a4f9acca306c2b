"""Where outputs differ, `verify --run` judges each part of the file on the source's own values."""

import numpy as np
import pytest

import ort_convert
from ort_convert.errors import UnsupportedModelError
from ort_convert.examining.verifying.pair import ModelPair
from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import INT4
from tests.examining.verifying.support import against, unary, verdict
from tests.support import RELEASE, floats, model, run, save, written_by_runtime

F = np.float32
# What may follow the value `h`. None of it may hide a fault before it.
TAILS = {
    "nothing": "y = Identity(h)",
    "offset": "far = Constant<value_float = 1000.0>() y = Add(h, far)",
    "quantiser": "step = Constant<value_float = 0.05>() tq = QuantizeLinear(h, step) "
    "y = DequantizeLinear(tq, step)",
}
each_tail = pytest.mark.parametrize("tail", TAILS.values(), ids=TAILS)


# Files that are wrong on some inputs, by no more than noise in the source could explain.


@each_tail
@pytest.mark.parametrize(
    "jump",
    [
        "l = Less(m, edge) c = Cast<to = 1>(l)",
        *(f"u = Sub(m, edge) c = {j}(u)" for j in ("Sign", "Floor")),
    ],
)
def test_a_scale_that_is_folded_before_a_tie_is_no_pass(jump, tail):
    spread = abs(floats(60)) + F(0.5)
    weights = {"edge": F(7) / spread, "leaf": F(0.5)}
    rest = f"{jump} a = Abs(c) h = Mul(a, leaf) {tail}"
    source = unary(f"m = Div(x, spread) {rest}", "float[N, 60]", spread=spread, **weights)
    other = unary(f"m = Mul(x, inverse) {rest}", "float[N, 60]", inverse=1 / spread, **weights)
    result = against(source, other, inputs={"x": F(np.arange(600).reshape(10, 60) // 60)})
    assert not result.ok and result.outputs[0].largest_error > 0.01
    assert against(source, other, inputs={"x": floats(10, 60) * 9}).ok


@each_tail
def test_a_lost_flat_channel_is_no_pass(tail):
    def norm(mean):
        return unary(
            f"""{mean} s = Sub(x, m) q = Mul(s, s) v = ReduceMean<axes = [1]>(q) a = Add(v, tiny)
            r = Sqrt(a) h = Div(s, r) {tail}""",
            "float[N, 64]",
            tiny=F(1e-10),
            almost=F(1 - 2**-23),
        )

    source = norm("m = ReduceMean<axes = [1]>(x)")
    other = norm("n = ReduceMean<axes = [1]>(x) m = Mul(n, almost)")
    x = floats(2, 64)
    assert against(source, other, inputs={"x": x}).ok
    x[1] = 114
    assert not against(source, other, inputs={"x": x}).ok


@each_tail
def test_small_values_that_are_lost_beside_a_huge_one_are_a_difference(tail):
    w, x = floats(6, 6), floats(1, 6)
    w[0], x[0, 0] = 0, 1.7e9
    source = unary(f"h = MatMul(x, w) {tail}", w=w)
    other = unary(f"p = ReduceMax(x) a = Add(x, p) b = Sub(a, p) h = MatMul(b, w) {tail}", w=w)
    assert verdict(against(source, other, inputs={"x": x})) == "different"


def four_bits(axis, accuracy_level=None, k=1):
    """The source's form, or with an `accuracy_level` the kernel that computes it."""
    codes = np.random.default_rng(0).integers(-8, 8, (64, 32))
    codes[0] = 0
    if accuracy_level is None:
        form = {"blocks": "axis = 0, block_size = 32", "columns": "axis = -1"}[axis]
        scales = np.full((2, 32) if axis == "blocks" else 32, F(0.03))
        body = f"v = DequantizeLinear<{form}>(w, s) y = MatMul(x, v)"
        return unary(
            body, "float[N, 64]", opset=21, ir=10, w=codes.astype(dtype_of(INT4)), s=scales
        )
    nibbles = (codes.T + 8).astype(np.uint8).reshape(32, 2, 16, 2)
    return unary(
        f"""y = com.microsoft.MatMulNBits<K = 64, N = 32, bits = 4,
            block_size = 32, accuracy_level = {accuracy_level}>(x, w, s)""",
        "float[N, 64]",
        w=nibbles[..., 0] | nibbles[..., 1] << 4,
        s=np.full(64, F(0.03 * k)),
    )


def test_an_input_may_be_rounded_only_where_the_runtime_does_so():
    x = {"x": floats(2, 64)}
    assert against(four_bits("columns"), four_bits("columns", 0), inputs=x).ok
    result = against(four_bits("columns"), four_bits("columns", 4), inputs=x)
    assert verdict(result) == "different" and 'rounds the input of "y"' in result.notes[-1]
    result = against(four_bits("blocks"), four_bits("blocks", 4), inputs=x)
    assert result.ok and "as the runtime does" in result.notes[-1]


def test_a_rounded_input_hides_no_small_fault_and_no_large_loss():
    source, x = four_bits("blocks"), floats(2, 64)
    assert verdict(against(source, four_bits("blocks", 4, 1.002), inputs={"x": x})) == "different"
    x[:, 0] = 3000
    assert verdict(against(source, four_bits("blocks", 4), inputs={"x": x})) == "unjudged"


# Sound models that magnify rounding pass, and a fault that is smaller than that does not.


def dynamic_layers(norm, fault=1.0, wrapped=False):
    body = " ".join(
        f"""{norm.format(n=n)} q{n}, s{n}, z{n} = DynamicQuantizeLinear(n{n})
        i{n} = MatMulInteger(q{n}, w{n}, z{n}) c{n} = Cast<to = 1>(i{n}) t{n} = Mul(s{n}, k{n})
        x{n + 1} = Mul(c{n}, t{n})"""
        for n in range(6)
    )
    if wrapped:
        body = f"""y = If(go) <then_branch = t () => (float[?, ?] x6) {{ {body} }},
            else_branch = e () => (float[?, ?] other) {{ other = Neg(x0) }}>"""
    weights = {f"w{n}": (floats(64, 64, seed=n) * 14).astype(np.int8) for n in range(6)}
    weights |= {f"k{n}": F(0.03 * (fault if n == 2 else 1)) for n in range(6)}
    text = f"g (float[N, 64] x0, bool go) => (float[?, ?] {'y' if wrapped else 'x6'}) {{ {body} }}"
    return model(text, three=F(3), third=F(1 / 3 + 2e-6 * floats(64)), **weights)


@pytest.mark.parametrize("wrapped", [False, True])
def test_quantisers_that_tip_pass_and_hide_no_fault(wrapped):
    source = dynamic_layers("n{n} = Div(x{n}, three)", wrapped=wrapped)
    inputs = {"x0": floats(256, 64), "go": True}
    sound, faulty = (
        against(source, dynamic_layers("n{n} = Mul(x{n}, third)", k, wrapped), inputs=inputs)
        for k in (1, 1.001)
    )
    assert sound.ok and sound.outputs[0].relative_error > 1e-3 and "adds up" in sound.notes[-1]
    assert verdict(faulty) == "different"


def test_a_smooth_model_that_magnifies_rounding_passes():
    def build(body, k=1):
        w = floats(64, 64) * 2
        return unary(f"{body} y = Sin(a)", "float[N, 64]", w=w, s=F(0.3), v=w * F(0.3 * k))

    source, x = build("m = MatMul(x, w) a = Mul(m, s)"), {"x": floats(8, 64) * 200}
    result = against(source, build("a = MatMul(x, v)"), inputs=x)
    assert result.ok and result.outputs[0].largest_error > 1e-4
    assert verdict(against(source, build("a = MatMul(x, v)", 1.001), inputs=x)) == "different"


def quantised_convolutions(fault=1.0):
    body = " ".join(
        f"""d{n} = DequantizeLinear(q{n}, s, z) v{n} = DequantizeLinear(w{n}, k{n}, o)
        c{n} = Conv<pads = [1, 1, 1, 1]>(d{n}, v{n}) q{n + 1} = QuantizeLinear(c{n}, s, z)"""
        for n in range(6)
    )
    weights = {f"w{n}": (floats(16, 16, 3, 3, seed=n) * 14).astype(np.int8) for n in range(6)}
    weights |= {f"k{n}": F(0.00625 * (fault if n == 2 else 1)) for n in range(6)}
    body = f"q0 = QuantizeLinear(x, s, z) {body} y = DequantizeLinear(q6, s, z)"
    numbers = {"s": F(0.03), "z": np.uint8(128), "o": np.int8(0)}
    return unary(body, "float[1, 16, 24, 24]", "float[?, ?, ?, ?]", **numbers, **weights)


@pytest.mark.parametrize("writer", ["cpu", "standard", "the runtime"])
def test_quantised_values_are_found_under_other_names_and_layouts(writer):
    def verified(fault):
        if writer == "the runtime":
            written_by_runtime(quantised_convolutions(fault), optimize=True)
        else:
            options = {"optimize": writer, "supplement": False, "runtime_version": RELEASE}
            ort_convert.to_ort(quantised_convolutions(fault), "theirs.ort", **options)
        x = {"x": floats(1, 16, 24, 24)}
        return ort_convert.verify(save(quantised_convolutions()), "theirs.ort", inputs=x)

    sound = verified(1)
    assert sound.ok and sound.outputs[0].largest_error > 0.05
    assert verdict(verified(1.05)) == "different"


def test_large_values_hide_no_drift_of_small_ones():
    def wave(body):
        weights = {"three": F(3), "third": F(1 / 3), "boxes": floats(4, 16) * 5000}
        return unary(f"{body} s = Sin(a) y = Concat<axis = 0>(s, boxes)", "float[1, 16]", **weights)

    source, other = wave("a = Div(x, three)"), wave("a = Mul(x, third)")
    assert verdict(against(source, other, inputs={"x": floats(1, 16) * 1e7})) == "unjudged"


def test_another_value_under_an_old_name_is_no_fault():
    weights = {"w": floats(64, 64) * 2, "s": F(0.3)}
    source = unary("m = MatMul(x, w) a = Mul(m, s) y = Sin(a)", "float[N, 64]", **weights)
    other = unary("m = Mul(x, s) a = MatMul(m, w) y = Sin(a)", "float[N, 64]", **weights)
    result = against(source, other, inputs={"x": floats(8, 64) * 200})
    assert result.ok and result.outputs[0].largest_error > 1e-4


def test_a_random_model_is_judged_on_the_same_numbers():
    def noisy(k):
        return unary("r = RandomNormalLike(x) m = Mul(x, k) y = Add(m, r)", k=F(k))

    assert against(noisy(2), noisy(2)).ok
    assert verdict(against(noisy(2), noisy(2.01))) == "different"


def test_random_numbers_in_a_loop_are_not_judged():
    def noisy(seed):
        return unary(
            f"""y = Loop(two, "", x) <body = b (int64 i, bool c, float[?, ?] v)
            => (bool k, float[?, ?] u) {{
                k = Identity(c) r = RandomNormalLike<seed = {seed}.0>(v) u = Add(v, r) }}>""",
            two=2,
        )

    assert "cannot be repeated" in against(noisy(1), noisy(2)).unjudged[0]


def test_a_wild_made_up_set_is_left_out_and_a_given_one_is_not():
    def wave(body):
        return unary(f"c = Pow(x, three) {body} y = Sin(a)", three=F(3), third=F(1 / 3))

    source, other = wave("a = Div(c, three)"), wave("a = Mul(c, third)")
    result = against(source, other)
    assert result.ok and "positive inputs were left out" in result.notes[-1]
    assert verdict(against(source, other, inputs={"x": floats(4, 6) * 200})) == "unjudged"


def test_without_the_inner_values_a_difference_is_not_judged(monkeypatch):
    def fail(*_):
        raise UnsupportedModelError("no room.")

    monkeypatch.setattr(ModelPair, "twins", fail)
    result = against(unary("y = Neg(x)"), unary("y = Abs(x)"))
    assert "could not be compared (no room)" in result.unjudged[0]


def test_a_source_that_we_misread_excuses_nothing(monkeypatch):
    wrong = save(unary("y = Abs(x)"), "wrong.onnx").read_bytes()
    opened = ModelPair._with_casts
    misread = lambda self, file, path: opened(self, file.of_bytes(wrong), path)  # noqa: E731
    monkeypatch.setattr(ModelPair, "_with_casts", misread)
    assert verdict(against(unary("y = Neg(x)"), unary("y = Abs(x)"))) == "different"


def test_signed_weights_count_as_they_are_meant_on_any_cpu():
    """Without VNNI, the source's own products saturate, and those of unsigned weights do not."""

    def product(w, zero, norm):
        body = f"""{norm} q, s, z = DynamicQuantizeLinear(n) i = MatMulInteger(q, w, z, o)
            c = Cast<to = 1>(i) y = Mul(c, s)"""
        return unary(body, "float[N, 64]", w=w, o=zero, three=F(3), third=F(1 / 3 + 1e-5))

    w, x = np.full((64, 16), 127, np.int8), abs(floats(256, 64)) + 9
    source = product(w, np.int8(0), "n = Div(x, three)")
    other = product(w.view(np.uint8) + 128, np.uint8(128), "n = Mul(x, third)")
    overflows = not np.allclose(run(source, x=x), run(other, x=x), 0.01)
    result = against(source, other, inputs={"x": x})
    assert result.ok and any("overflow" in note for note in result.notes) == overflows
    result = against(other, source, inputs={"x": x})
    assert result.ok != overflows and any("VNNI" in why for why in result.unjudged) == overflows
