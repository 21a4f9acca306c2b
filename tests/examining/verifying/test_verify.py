"""`verify --run`: good files pass, and wrong ones do not."""

import json

import numpy as np
import pytest

import ort_convert
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.graph.streams.source import Source
from ort_convert.running import input_sets
from ort_convert.running.dataflow import dividing_values, steering_values
from tests.examining.verifying.support import against, unary
from tests.support import floats, model, needs, save, written_by_runtime

ALL_SETS = ("safe", "signed", "large", "small", "positive", "unit")
REPLAY = "with its saved fusions replayed"


def optimised(source, style="fixed"):
    """Verify what the runtime makes of the source, whether or not `to_ort` would ship it."""
    written_by_runtime(str(save(source)), optimize=True, saves_fusions=style == "runtime")
    return ort_convert.verify("model.onnx", "theirs.ort", run=True)


def read(proto):
    return read_onnx(Source.of_bytes(proto.SerializeToString())).model


# Wrong fusions of the runtime.

WRONG_FUSIONS = {
    "norm over two axes": model(
        """g (float[2, 3, 4] x, float[2, 3, 4] z) => (float[2, 3, 4] y) {
            a = Add(x, z) y = LayerNormalization<axis = 1>(a, g, b) }""",
        g=floats(4),
        b=floats(4, seed=1),
    ),
    "fourth power": unary(
        """m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) p = Pow(c, four)
        v = ReduceMean<axes = [-1]>(p) e = Add(v, tiny) s = Sqrt(e) n = Div(c, s)
        t = Mul(n, g) y = Add(t, b)""",
        four=np.float32(4),
        tiny=np.float32(1e-5),
        g=floats(6),
        b=floats(6, seed=1),
    ),
    "integer reciprocal": model(
        "g (int64[3] x, int64[3] z) => (int64[3] y) { r = Div(one, z) y = Mul(x, r) }", one=1
    ),
    "overhanging pool": unary(
        """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        p = AveragePool<ceil_mode = 1, count_include_pad = 1, kernel_shape = [2, 2],
            strides = [2, 2]>(d)
        r = QuantizeLinear(p, s, z) y = DequantizeLinear(r, s, z)""",
        "float[1, 1, 3, 3]",
        "float[?, ?, ?, ?]",
        opset=19,
        s=np.float32(0.1),
        z=np.uint8(0),
    ),
}


@pytest.mark.parametrize("style", ["fixed", "runtime"])
@pytest.mark.parametrize("name", WRONG_FUSIONS)
def test_wrong_fusions_are_caught(name, style):
    if name == "norm over two axes":
        needs("a scale that broadcasts", onnxruntime="1.24")
    if name == "overhanging pool":
        needs("a pool that differs from its fusion", onnxruntime="1.22")
    result = optimised(WRONG_FUSIONS[name], style)
    # The runtime style neither makes nor saves the fusion of Add with a norm.
    assert result.ok == ((name, style) == ("norm over two axes", "runtime"))
    is_saved = (name, style) == ("overhanging pool", "runtime")
    assert any(REPLAY in note for note in result.notes) == is_saved


# Networks of two layers, in each kind of arithmetic, sound and with a planted fault.


def network(kind, fault=""):
    weights = {"w1": floats(32, 32) / 4, "w2": floats(32, 32, seed=1) / 4}
    weights |= {"b1": floats(32), "b2": floats(32, seed=1)}
    if fault == "weight":
        weights["w1"][3, :] *= -1
    if fault == "bias":
        weights["b2"][5] += 1
    for layer in "12" if kind not in ("float", "float16") else "":
        weights[f"w{layer}"] = np.round(weights[f"w{layer}"] * 127).clip(-127, 127).astype(np.int8)
        weights |= {"ws": np.float32(1 / 127)}
    if kind == "qdq":
        weights |= {"s": np.float32(0.06), "o": np.uint8(128), "wo": np.int8(0)}
    if kind == "float16":
        weights = {name: array.astype(np.float16) for name, array in weights.items()}
    dense = {
        "qdq": "{x}q = QuantizeLinear({x}, s, o) {x}d = DequantizeLinear({x}q, s, o) "
        "d{n} = DequantizeLinear(w{n}, ws, wo) m{n} = MatMul({x}d, d{n}) "
        "q{n} = QuantizeLinear(m{n}, s, o) p{n} = DequantizeLinear(q{n}, s, o)",
        "dynamic": "q{n}, s{n}, o{n} = DynamicQuantizeLinear({x}) i{n} = MatMulInteger(q{n}, w{n}, "
        "o{n}) c{n} = Cast<to = 1>(i{n}) t{n} = Mul(s{n}, ws) p{n} = Mul(c{n}, t{n})",
        "weights only": "d{n} = DequantizeLinear(w{n}, ws) p{n} = MatMul({x}, d{n})",
    }.get(kind, "p{n} = MatMul({x}, w{n})")
    element = "float16" if kind == "float16" else "float"
    return model(
        f"""g ({element}[N, 32] x, {element}[N, 32] z) => ({element}[N, 32] y) {{
            a = {"Sub(z, x)" if fault == "swap" else "Sub(x, z)"}
            {dense.format(x="a", n=1)} h = Add(p1, b1)
            r = {"Identity" if fault == "relu" else "Relu"}(h)
            {dense.format(x="r", n=2)} y = Add(p2, b2) }}""",
        **weights,
    )


KINDS = ["float", "float16", "qdq", "dynamic", "weights only"]


@pytest.mark.parametrize("writer", ["cpu", "standard", "the runtime"])
@pytest.mark.parametrize("kind", KINDS)
def test_sound_optimised_files_pass(kind, writer):
    source = save(network(kind))
    if writer == "the runtime":
        source.with_suffix(".ort").write_bytes(written_by_runtime(str(source), optimize=True))
    else:
        ort_convert.to_ort(source, optimize=writer)
    result = ort_convert.verify("model.onnx", "model.ort", run=True)
    assert (result.ok, result.input_sets) == (True, ALL_SETS)


def test_a_saved_fusion_that_fails_on_replay_is_caught():
    """The runtime's own file keeps a record that `to_ort` drops."""
    with pytest.raises(ort_convert.UnsupportedModelError, match=f"{REPLAY}: .* cannot load"):
        optimised(network("qdq"), "runtime")


@pytest.mark.parametrize("fault", ["weight", "bias", "relu", "swap"])
@pytest.mark.parametrize("kind", KINDS)
def test_planted_faults_are_caught(kind, fault):
    written_by_runtime(network(kind, fault), optimize=True)
    result = ort_convert.verify(save(network(kind)), "theirs.ort", run=True)
    assert not result.ok
    assert result.outputs[0].largest_error > result.outputs[0].allowed_error


# What is allowed.


def shifted(by, body="y = Identity(a)", result="float[?, ?]", **weights):
    return unary(f"a = Add(x, by) {body}", result=result, by=np.float32(by), **weights)


@pytest.mark.parametrize(("by", "ok"), [(2e-7, True), (1e-5, False)])
def test_an_output_near_zero(by, ok):
    def tiny(by):
        return unary("t = Mul(x, k) y = Add(t, by)", k=np.float32(1e-9), by=np.float32(by))

    assert against(tiny(0), tiny(by)).ok == ok


@pytest.mark.parametrize(("steps", "ok"), [(0.9, True), (4, False)])
@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("y = QuantizeLinear(a, s)", "uint8[?, ?]"),
        ("q = QuantizeLinear(a, s) d = DequantizeLinear(q, s) y = Transpose(d)", "float[?, ?]"),
    ],
)
def test_a_fused_quantiser_may_be_one_step_off(body, result, steps, ok):
    source, other = (shifted(by, body, result, s=np.float32(0.5)) for by in (0, steps / 2))
    assert not against(source, other, inputs={"x": floats(8, 6)}).ok
    # As in a fused kernel, the value before the quantiser has no twin.
    other.graph.node[0].output[0] = other.graph.node[1].input[0] = "fused"
    assert against(source, other, inputs={"x": floats(8, 6)}).ok == ok


def cancelling(order):
    """Its output is the rounding error of a sum, which depends on the order of the terms."""
    body = "p = Gather<axis = 1>(x, order) a = MatMul(p, v) b = MatMul(x, w) y = Sub(a, b)"
    w = floats(6, 6) * 1000
    return unary(body, order=order, v=w[order], w=w)


def test_an_output_that_is_all_rounding_is_not_judged():
    source, other = cancelling(np.arange(6)), cancelling(np.arange(6)[::-1])
    result = against(source, other)
    assert "magnifies rounding" in result.unjudged[0] and result.outputs[0].largest_error > 1e-3
    assert against(source, other, tolerance=1).ok
    save(source, save_as_external_data=True, size_threshold=100)
    assert ort_convert.verify("model.onnx", "other.ort", run=True).unjudged == result.unjudged


def test_tolerance_replaces_the_rule(cli):
    assert not against(shifted(0), shifted(0.25)).ok
    status, output, _ = cli("verify", "model.onnx", "other.ort", "--tolerance", "0.3", "--json")
    assert (status, json.loads(output)["outputs"][0]["allowed_error"]) == (0, 0.3)
    assert cli("verify", "model.onnx", "other.ort", "--tolerance", "0.2")[0] == 1
    assert against(shifted(0), shifted(1e-7)).ok
    assert not against(shifted(0), shifted(1e-7), tolerance=0).ok


@pytest.mark.parametrize("tolerance", ["-1", "nan", "inf"])
def test_a_senseless_tolerance_is_refused(cli, tolerance):
    assert cli("verify", save(shifted(0)), f"--tolerance={tolerance}")[0] == 2
    with pytest.raises(ort_convert.ConvertError, match="tolerance"):
        ort_convert.verify("model.onnx", tolerance=float(tolerance))


def test_chance_excuses_only_the_values_that_it_touches():
    def drawing(seed, steady="Neg", shape=3):
        return model(
            f"""g (float[3] x) => (float[?] r, float[3] y) {{
                r = RandomNormal<seed = {seed}.0, shape = [{shape}]>() y = {steady}(x) }}"""
        )

    result = against(drawing(1), drawing(2))
    assert [o.judged for o in result.outputs] == [False, True]
    assert against(drawing(1), drawing(1)).ok
    assert [o.matches for o in against(drawing(1), drawing(1, "Abs")).outputs] == [True, False]
    assert [o.matches for o in against(drawing(1), drawing(2, shape=4)).outputs] == [False, True]


# The inputs.

BRANCH = """y = If(x) <then_branch = t () => (float a) {{ a = Constant<value_float = 1.0>() }},
    else_branch = e () => (float b) {{ b = Constant<value_float = {}>() }}>"""


@pytest.mark.parametrize(
    ("kind", "result", "right", "wrong"),
    [
        ("float[4]", "float[4]", "y = Relu(x)", "y = Identity(x)"),
        ("float[4]", "float[4]", "y = Identity(x)", "y = Min(x, six)"),
        ("int32[4]", "int32[4]", "y = Mul(x, x)", "y = Identity(x)"),
        ("int8[4]", "int8[4]", "y = Abs(x)", "y = Identity(x)"),
        ("bool", "float", BRANCH.format(2.0), BRANCH.format(3.0)),
        ("float[N]", "float[N]", "y = Softmax(x)", "y = Hardmax(x)"),
        ("float[?, ?]", "float[?, ?]", "y = Transpose(x)", "y = Identity(x)"),
    ],
)
def test_faults_that_the_safe_set_hides(kind, result, right, wrong):
    found = against(*(unary(body, kind, result, six=np.float32(6)) for body in (right, wrong)))
    assert not found.ok and found.outputs[0].input_set != "safe"


def test_given_sizes_and_inputs_are_kept():
    pair = [unary(f"y = {name}(x)", "float[N]", "float[N]") for name in ("Softmax", "Hardmax")]
    assert against(*pair, dims={"N": 1}).ok
    result = against(*pair, inputs={"x": floats(1)})
    assert (result.ok, result.input_sets) == (True, ("given",))


def test_an_input_that_the_source_rejects_does_not_hold_back_the_others():
    def capped(cap):
        return model(
            """g (int64[8] i, float[8] x) => (float[8] y) {
                e = Gather(table, i) m = Min(x, cap) y = Add(e, m) }""",
            table=floats(2),
            cap=np.float32(cap),
        )

    result = against(capped(100), capped(200))
    assert (result.ok, result.outputs[0].input_set) == (False, "positive")


def test_a_net_that_halves_its_image_gets_sizes_that_it_takes():
    body = "y = SpaceToDepth<blocksize = 16>(x)"
    source = unary(body, "float[N, 1, H, W]", "float[?, ?, ?, ?]")
    assert ort_convert.verify(save(source), run=True).input_sets == ALL_SETS[1:]


def test_inputs_that_give_nan_are_left_out():
    source = unary("y = Sqrt(x)")
    assert against(source, unary("a = Abs(x) y = Sqrt(a)")).ok
    assert not against(source, unary("a = Neg(x) y = Sqrt(a)")).ok


def test_a_mask_holds_zeros_and_ones():
    def masking(body):
        return model(f"g (int64[N, 4] mask) => (int64[N, 4] y) {{ {body} }}", one=1)

    source = masking("y = Identity(mask)")
    assert against(source, masking("y = Sign(mask)")).ok
    assert not against(source, masking("y = Max(mask, one)")).ok


def test_a_file_that_fails_where_its_source_runs():
    result = against(unary("y = Identity(x)"), unary("y = Reshape(x, s)", s=[1, 6]))
    assert not result.ok
    assert "On the signed inputs, which the source takes" in result.notes[1]


def test_inputs_that_set_the_work_are_found_through_functions_and_loops():
    source = model(
        """g (float[1] speed, int64 trips, float[N] x, float limit, int64[2] d, int64[2] i)
            => (float[?] y, float[?] w, float l, int64[2] q) {
            y = local.stretch(speed)
            s = Shape(x) w = ConstantOfShape(s)
            l = Loop(trips, "", zero) <body = b (int64 n, bool c, float v) => (bool k, float u) {
                u = Add(v, limit) k = Less(v, zero) }>
            e = Gather(d, i) q = Div(i, e)
        }
        <domain: "local", opset_import: ["": 17]>
        stretch (a) => (b) { r = Reciprocal(a) n = Cast<to = 7>(r) b = ConstantOfShape(n) }""",
        zero=np.float32(0),
    )
    inputs = {value.name for value in source.graph.input}
    assert steering_values(read(source)) & inputs == {"speed", "trips", "limit"}
    assert dividing_values(read(source)) & inputs == {"d"}


def test_a_length_stays_small():
    body = "r = Range(zero, x, one) y = Min(r, {})"
    pair = [unary(body.format(n), "int64", "int64[?]", zero=0, one=1, two=2) for n in ("r", "two")]
    assert against(*pair).ok  # They differ from a length of 4 on.
    assert not against(*pair, inputs={"x": np.array(4)}).ok


def test_a_loop_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setattr(input_sets, "LEAST_SECONDS", 0.2)
    monkeypatch.setattr(input_sets, "BOLD", input_sets.BOLD[:1])
    source = unary(
        """y = Loop("", yes, x) <body = b (int64 n, bool c, bool v) => (bool k, bool u) {
            k = Not(v) u = Identity(v) }>""",
        "bool",
        "bool",
        yes=True,
    )
    result = ort_convert.verify(save(source), run=True)
    assert (result.ok, result.input_sets) == (True, ("safe",))
    assert "Only the safe values" in result.notes[0]
