"""What `verify --run` counts as a difference, and how it reports one."""

import re

import numpy as np
import pytest

import ort_convert
from ort_convert.passes.optimizing import RULES
from tests.examining.verifying.support import against, assert_tells_apart, unary, verdict
from tests.support import floats, linear, model, run, save

MASKS = {
    "one": np.float32([0, 0, 0, 0, 0, -1e9]),
    "all but one": np.float32([0, *[-1e9] * 5]),
    "mild": np.float32([0, 0, 0, -1e4, -1e4, -1e4]),
    "lowest": np.float32([0, 0, 0, 0, 0, np.finfo(np.float32).min]),
    "several": np.float32([0, 0, 1e5, -1e9, 1e20, -np.inf]),
    "float16": np.float16([0, 0, 0, 0, 0, -1e4]),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_does_not_hide_wrong_logits(mask):
    kind = "float16" if mask.itemsize == 2 else "float"

    def build(k):
        weights = {"k": mask.dtype.type(k), "w": floats(6, 6).astype(mask.dtype), "mask": mask}
        body = "p = MatMul(x, w) t = Tanh(p) m = Mul(t, k) y = Add(m, mask)"
        return unary(body, f"{kind}[N, 6]", f"{kind}[N, 6]", **weights)

    assert_tells_apart(build, 1, 1.1)


def test_noise_on_a_masked_value_excuses_nothing_beside_it():
    def build(k):
        body = "t = Tanh(x) m = Mul(t, k) a = Add(m, mask) y = MatMul(a, same)"
        return unary(body, k=np.float32(k), mask=MASKS["one"], same=np.eye(6, dtype=np.float32))

    assert_tells_apart(build, 1, 1.1)


def test_a_mask_from_an_input_does_not_hide_wrong_logits():
    def build(k):
        return model(
            """g (float[N, 6] x, float[N, 6] keep) => (float[N, 6] y) {
                d = Sub(one, keep) b = Mul(d, low) m = Mul(x, k) y = Add(m, b) }""",
            one=np.float32(1),
            low=np.float32(-1e9),
            k=np.float32(k),
        )

    inputs = {"x": floats(2, 6), "keep": np.float32(floats(2, 6, seed=1) > 0)}
    assert_tells_apart(build, 1, 1.1, inputs=inputs)


def test_boxes_do_not_hide_wrong_scores():
    def build(by):
        return unary("y = Add(x, by)", "float[2, 64]", by=np.float32([[0], [by]]))

    boxes_and_scores = np.float32([np.geomspace(1, 640, 64), np.linspace(0, 1, 64)])
    assert_tells_apart(build, 0, 0.01, inputs={"x": boxes_and_scores})


def test_one_tensor_of_a_sequence_does_not_hide_another():
    def build(k):
        body = "a = Mul(x, large) t = Tanh(x) b = Mul(t, k) y = SequenceConstruct(a, b)"
        return unary(body, result="seq(float[?, ?])", large=np.float32(1e9), k=np.float32(k))

    assert_tells_apart(build, 1, 1.1)


def test_what_is_left_of_large_terms_is_not_judged():
    weights = {"a": np.float32(1000.1), "k": np.float32(7.3), "b": np.float32(-1e5)}
    source = unary("m = Mul(x, a) s = Add(m, b) y = Mul(s, k)", **weights)
    folded = unary("c = Mul(a, k) d = Mul(b, k) m = Mul(x, c) y = Add(m, d)", **weights)
    x = np.float32([[99.9901, 99.9902, 99.9903, 200.5, 300.5, 400.5]])
    small = [run(each, x=x)[0][0, :3] for each in (source, folded)]
    assert abs(small[0] - small[1]).max() > 1e-3
    assert verdict(against(source, folded, inputs={"x": x})) == "unjudged"


@pytest.mark.parametrize(
    ("inputs", "outputs", "path"),
    [("xz", "ba", "graph.output"), ("zx", "ab", "graph.input"), ("xz", "a", "graph.output")],
)
def test_inputs_and_outputs_keep_their_places(inputs, outputs, path):
    def build(*names):
        ends = (", ".join(f"float[4] {name}" for name in each) for each in names)
        return model("g ({}) => ({}) {{ a = Tanh(x) b = Sin(z) }}".format(*ends))

    result = against(build("xz", "ab"), build(inputs, outputs))
    assert (verdict(result), [each.path for each in result.differences]) == ("different", [path])


def test_another_element_type_is_a_difference():
    wide = unary("y = Cast<to = 11>(x)", result="double[?, ?]")
    assert verdict(against(unary("y = Identity(x)"), wide)) == "different"


def test_a_sequence_of_one_is_not_its_tensor():
    listed = unary("y = SequenceConstruct(x)", result="seq(float[?, ?])")
    assert verdict(against(unary("y = Identity(x)"), listed)) == "different"


def test_a_difference_is_found_without_a_standard_opset():
    def build(alpha):
        body = f"y = com.microsoft.FusedMatMul<alpha = {alpha}>(x, w)"
        proto = unary(body, w=floats(6, 6))
        del proto.opset_import[0]
        return proto

    save(build(1.0))
    ort_convert.to_ort(build(1.01), "other.ort", supplement=False)
    assert verdict(ort_convert.verify("model.onnx", "other.ort", run=True)) == "different"


@pytest.mark.parametrize("as_file", [True, False])
def test_arrays_of_the_other_byte_order_keep_their_values(as_file):
    def build(k):
        return model(
            "g (int64[3] i, float[3] x) => (float[3] y) { e = Gather(table, i) y = Add(e, x) }",
            table=floats(4) * np.float32(k),
        )

    arrays = {"i": np.array([1, 2, 3]), "x": floats(3)}
    swapped = {name: array.astype(array.dtype.newbyteorder()) for name, array in arrays.items()}
    np.savez("swapped.npz", **swapped)
    found = against(build(1), build(2), inputs="swapped.npz" if as_file else swapped)
    assert found == against(build(1), build(2), inputs=arrays)
    assert found.outputs[0].largest_error == pytest.approx(abs(floats(4)[1:]).max())


def test_the_limit_stands_beside_each_difference(cli):
    against(*(unary("y = Add(x, by)", by=np.float32(by)) for by in (0, 0.25)))
    command = ("verify", "model.onnx", "other.ort")
    assert cli(*command, "--tolerance", "0.5")[1] == (
        'output "y": largest difference 0.25, limit 0.5\nok\n'
    )
    line = r'output "y": largest difference 0.25, limit [\d.e-]+, too much\nDIFFERENT\n'
    assert re.fullmatch(line, cli(*command, "--run")[1])


def test_skipping_a_rule_is_advised_only_where_one_fired():
    def advice(*files, **options):
        result = ort_convert.verify(*files, **options)
        return verdict(result), [note for note in result.notes if "--skip-rule" in note]

    source = save(unary("m = MatMul(x, w) y = Mul(m, k)", w=floats(6, 6), k=np.float32(0.3)))
    found, (note,) = advice(source, optimize="cpu", tolerance=0)
    fired = ort_convert.to_ort(source, optimize="cpu").optimizations
    assert found == "different" and {name for name in RULES if name in note} == set(fired)
    assert advice(source, optimize="cpu", run=True) == ("same", [])
    against(linear(), unary("y = Neg(x)", "float[N, 16]"))
    assert advice("model.onnx", "other.ort", run=True) == ("different", [])
