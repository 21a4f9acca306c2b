"""Folders of samples, gates, and the place where a difference begins."""

import os
import shlex
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_convert
from ort_convert import ConvertError
from ort_convert.cli import main
from tests.support import RELEASE, floats, model, save, written_by_runtime

CLASSIFIER = "g (float[N, 64] x) => (float[N, 40] y) { [fc] y = MatMul(x, w) }"
W = floats(64, 40)


def samples(count, rows=4, width=64, folder="data"):
    os.mkdir(folder)
    for number in range(count):
        np.savez(f"{folder}/s{number}.npz", x=floats(rows, width, seed=number))
    return folder


def pair(other=W):
    ort_convert.to_ort(model(CLASSIFIER, w=other), "other.ort", supplement=False)
    return save(model(CLASSIFIER, w=W)), "other.ort"


def test_the_figures_are_those_of_all_samples():
    other = W + 0.2 * floats(64, 40, seed=1)
    result = ort_convert.verify(*pair(other), inputs=samples(12), min_cosine=0.9)
    xs = [floats(4, 64, seed=number).astype(float) for number in range(12)]
    left, right = (np.array([x @ w for x in xs]) for w in (W, other))
    norm = lambda a: np.linalg.norm(a, axis=(1, 2))  # noqa: E731
    (output,) = result.outputs
    assert result.ok
    assert result.input_sets == tuple(f"s{number}.npz" for number in range(12))
    assert output.largest_error == pytest.approx(abs(left - right).max(), 1e-4)
    whole = np.linalg.norm(left - right) / np.linalg.norm(left)
    assert output.relative_error == pytest.approx(whole, 1e-4)
    cosines = (left * right).sum((1, 2)) / norm(left) / norm(right)
    assert output.cosine == pytest.approx(cosines.min(), 1e-5)
    assert output.agreement == (left.argmax(2) == right.argmax(2)).mean() < 1
    assert output.worst_sample == f"s{np.argmax(norm(left - right) / norm(left))}.npz"


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ([], 1),
        (["--min-cosine", "0.9"], 0),
        (["--min-cosine", "0.999"], 1),
        (["--min-agreement", "0.3"], 0),
        (["--min-cosine", "0.9", "--min-agreement", "1"], 1),
        (["--min-cosine", "0.9", "--tolerance", "0.1"], 1),
    ],
)
def test_gates_decide_the_exit_status(flags, status):
    source, other = pair(W + 0.2 * floats(64, 40, seed=1))
    assert main(["verify", str(source), other, "--inputs", samples(12), *flags]) == status


def test_a_gate_with_nothing_to_judge_is_no_pass():
    source = save(model("g (float[N, 64] x) => (float[N, 64] y) { y = Sin(x) }"))
    result = ort_convert.verify(source, inputs=samples(2), min_agreement=0.5)
    assert result.outputs[0].agreement is None
    assert "--min-agreement" in result.unjudged[0]


@pytest.mark.parametrize("size", [1e4, 65504, 1e9])
def test_a_mask_does_not_hide_wrong_scores(size):
    text = "g (float[N, 64] x) => (float[N, 40] y) { p = MatMul(x, w) y = Add(p, m) }"
    mask = np.float32([-size] + [0] * 39)
    ort_convert.to_ort(model(text, w=-W, m=mask), "other.ort", supplement=False)
    assert not ort_convert.verify(save(model(text, w=W, m=mask)), "other.ort", min_cosine=0.5).ok


def lossy(text, right, wrong, **options):
    ort_convert.to_ort(model(text, **wrong), "other.ort", weights="int8")
    return ort_convert.verify(save(model(text, **right)), "other.ort", inputs="data", **options)


def test_a_loud_sample_does_not_hide_wrong_ones():
    text = "g (float[N, 64] x) => (float[N, 40] y) { p = MatMul(x, w) y = Add(p, b) }"
    np.savez(f"{samples(4)}/loud.npz", x=floats(4, 64) * 1e3)
    right = {"w": W, "b": floats(40) * 9}
    assert lossy(text, right, right).ok
    assert not lossy(text, right, right | {"b": -right["b"]}).ok


def test_a_background_does_not_hide_that_nothing_is_found():
    text = "g (float[N, 64] x) => (bool[N, 40] y) { p = MatMul(x, w) y = Greater(p, c) }"
    samples(4)
    right = {"w": W, "c": np.float32(12)}
    assert lossy(text, right, right).ok
    result = lossy(text, right, right | {"c": np.float32(1000)})
    assert result.outputs[0].agreement > 0.9
    assert not result.ok


@pytest.mark.parametrize(
    ("nodes", "gate"),
    [
        ("y = Tanh(x) k = ArgMax<axis=1>(p)", "min_cosine"),
        ("y = Tanh(p) k = ArgMax<axis=1>(x)", "min_agreement"),
    ],
)
def test_a_broken_output_that_no_gate_covers_is_no_pass(nodes, gate):
    text = f"g (float[N, 64] x) => (float[] y, int64[] k) {{ p = MatMul(x, w) {nodes} }}"
    options = {gate: 0.9}
    samples(4)
    assert lossy(text, {"w": W}, {"w": W}, **options).ok
    result = lossy(text, {"w": W}, {"w": -W}, **options)
    assert "above 0.1" in result.unjudged[0]
    ort_convert.to_ort(model(text, w=-W), "other.ort", supplement=False)
    assert ort_convert.verify("model.onnx", "other.ort", inputs="data", **options).unjudged


def test_onnx_test_sets_are_read_by_name_or_place():
    text = "g (float[2] a, int64[2] b) => (float[2] y) { c = Cast<to=1>(b) y = Sub(a, c) }"
    for number, names in ((10, ("", "")), (2, ("b", "a"))):
        Path(f"sets/test_data_set_{number}").mkdir(parents=True)
        arrays = [floats(2), np.int64([3, 4])][:: -1 if names[0] else 1]
        for place, (name, array) in enumerate(zip(names, arrays, strict=True)):
            file = f"sets/test_data_set_{number}/input_{place}.pb"
            onnx.save_tensor(onnx.numpy_helper.from_array(array, name), file)
    result = ort_convert.verify(save(model(text)), inputs="sets")
    assert result.ok
    assert result.input_sets == ("test_data_set_2", "test_data_set_10")
    Path("sets/test_data_set_10/input_0.pb").write_bytes(b"\xff")
    with pytest.raises(ConvertError, match="test_data_set_10"):
        ort_convert.verify("model.onnx", inputs="sets")


def test_a_bad_sample_is_named_and_an_empty_folder_is_no_pass():
    source, other = pair()
    assert (
        "holds no"
        in ort_convert.verify(source, other, inputs=samples(0, folder="none")).unjudged[0]
    )
    np.savez(f"{samples(2)}/wide.npz", x=floats(1, 65))
    with pytest.raises(ConvertError, match=r"wide\.npz"):
        ort_convert.verify(source, other, inputs="data")


def test_a_thousand_samples_take_the_memory_of_one():
    source, other = pair()
    peaks = []
    for count in (2, 2, 1000):  # The first run also imports.
        folder = samples(count, rows=200, folder=f"set{len(peaks)}")
        tracemalloc.start()
        assert ort_convert.verify(source, other, inputs=folder).ok
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 2_000_000  # The samples have 51 MB.


def convolutional(broken=""):
    body = " ".join(
        f"""[conv{n}] c{n} = Conv<pads=[1, 1, 1, 1]>(x{n}, conv{n})
        [norm{n}] n{n} = BatchNormalization(c{n}, g{n}, g{n}, g{n}, v)
        [sum{n}] s{n} = Add(n{n}, x{n}) [relu{n}] x{n + 1} = Relu(s{n})"""
        for n in range(3)
    )
    weights = {f"conv{n}": floats(8, 8, 3, 3, seed=n) / 8 for n in range(3)}
    weights |= {f"g{n}": floats(8, seed=n) for n in range(3)} | {"v": floats(8) ** 2 + 1}
    return planted(f"g (float[1, 8, 9, 9] x0) => (float[] x3) {{ {body} }}", weights, broken)


def transformer(broken=""):
    def linear(name, x):
        return f"[{name}] {name}p = MatMul({x}, {name}) {name}y = Add({name}p, {name}b)"

    def heads(name, x, order):
        moved = f"{name}r = Reshape({name}y, split) {name}t = Transpose<perm={order}>({name}r)"
        return f"{linear(name, x)} {moved}"

    body = " ".join(
        f"""n{n} = LayerNormalization(x{n}, gain) {heads(f"q{n}", f"n{n}", [0, 2, 1, 3])}
        {heads(f"k{n}", f"n{n}", [0, 2, 3, 1])} {heads(f"v{n}", f"n{n}", [0, 2, 1, 3])}
        a{n} = Mul(q{n}t, scale) b{n} = Mul(k{n}t, scale) s{n} = MatMul(a{n}, b{n})
        p{n} = Softmax(s{n}) m{n} = MatMul(p{n}, v{n}t) t{n} = Transpose<perm=[0, 2, 1, 3]>(m{n})
        j{n} = Reshape(t{n}, whole) {linear(f"o{n}", f"j{n}")} x{n + 1} = Add(x{n}, o{n}y)"""
        for n in range(2)
    )
    names = [f"{kind}{n}" for n in range(2) for kind in "qkvo"]
    weights = {name: floats(64, 64, seed=seed) / 8 for seed, name in enumerate(names)}
    weights |= {f"{name}b": floats(64, seed=seed) / 8 for seed, name in enumerate(names)}
    weights |= {"split": [1, 6, 4, 16], "whole": [1, 6, 64], "scale": np.float32(0.45)}
    text = f"g (float[1, 6, 64] x0) => (float[] x2) {{ {body} }}"
    return planted(text, weights | {"gain": floats(64)}, broken)


def planted(text, weights, broken):
    if broken:
        weights[broken].flat[::7] *= 1.2
    return model(text, **weights)


@pytest.mark.parametrize(
    ("build", "layer"),
    [(convolutional, "conv1"), *((transformer, name) for name in ("q1", "k1", "v0", "o0"))],
)
@pytest.mark.parametrize("maker", ["cpu", "standard", "official"])
def test_a_planted_fault_is_located_through_the_fusions(build, layer, maker):
    if maker == "official":
        written_by_runtime(build(layer), optimize=True)
    else:
        options = {"optimize": maker, "supplement": False, "runtime_version": RELEASE}
        ort_convert.to_ort(build(layer), "theirs.ort", **options)
    result = ort_convert.verify(save(build()), "theirs.ort", locate=True)
    assert not result.ok
    assert result.location.node == layer
    if (build, maker) == (convolutional, "cpu"):
        assert result.location.nodes == ("conv1", "norm1", "sum1", "relu1")
        assert "--skip-rule fold_affine_after_layer" in result.location.remedy


def test_a_sound_file_has_no_location():
    result = ort_convert.verify(save(transformer()), locate=True)
    assert result.ok
    assert result.location is None


def test_the_layer_that_loses_most_comes_first_and_its_remedy_works():
    text = """g (float[N, 64] x) => (float[] y) {
        [a] p = MatMul(x, u) s = Mul(p, mute) t = Abs(s) [b] q = MatMul(t, v) r = Abs(q)
        [c] y = MatMul(r, w) }"""
    u, v, w = (floats(64, 64, seed=seed) for seed in range(3))
    v[0] = 20  # These weights coarsen the others, and meet an input of zero.
    source = save(model(text, u=u, v=v, w=w, mute=np.float32([0] + [1] * 63)))
    options = {"weights": "int8", "inputs": samples(2), "locate": True}
    result = ort_convert.verify(source, **options)
    assert [place.node for place in result.layer_errors][:1] == ["b"]
    assert result.layer_errors[0].remedy == "--keep-float b"
    spared = ort_convert.verify(source, keep_float="b", **options)
    assert {place.node for place in spared.layer_errors} == {"a", "c"}
    assert spared.outputs[0].relative_error < result.outputs[0].relative_error


def test_names_stay_text_in_the_location(capsys):
    source = convolutional()
    source.graph.node[4].name = "[red]\x1b[2J\nconv"
    ort_convert.to_ort(convolutional("conv1"), "other.ort", supplement=False)
    assert main(["verify", str(save(source)), "other.ort", "--locate"]) == 1
    assert 'begins at Conv "[red]\\x1b[2J\\nconv"' in capsys.readouterr().out


def three_layers(element="float", fault=1.0):
    text = f"""g ({element}[4, 64] x) => ({element}[] y) {{
        [a] p = MatMul(x, u) s = Tanh(p) [b] q = MatMul(s, v) t = Tanh(q) [c] y = MatMul(t, w) }}"""
    u, v, w = (floats(64, 64, seed=seed) / 8 for seed in range(3))
    dtype = np.float32 if element == "float" else np.float16
    return model(text, u=dtype(u), v=dtype(v * fault), w=dtype(w))


@pytest.mark.parametrize("maker", ["cpu", "provider", "official"])
def test_a_fault_is_located_among_widened_values(maker):
    broken = three_layers("float16", 1.05)
    if maker == "official":
        written_by_runtime(broken, optimize=True)
    else:
        options = {"supplement": False, "allow_unsupported": maker == "provider"}
        ort_convert.to_ort(broken, "theirs.ort", runtime_version=RELEASE, **options)
    result = ort_convert.verify(save(three_layers("float16")), "theirs.ort", locate=True)
    assert result.location.nodes == ("b",)


def test_the_layers_of_a_float16_source_are_ranked_one_by_one():
    result = ort_convert.verify(save(three_layers("float16")), weights="int8", locate=True)
    assert sorted(place.node for place in result.layer_errors) == ["a", "b", "c"]


def test_the_printed_remedies_can_be_pasted(capsys):
    proto = three_layers()
    for node, name in zip(proto.graph.node[::2], ("-a", "[b]'\x1b\n", "c" * 300), strict=True):
        node.name = name
    assert main(["verify", str(save(proto)), "--weights", "int8", "--locate"]) == 3
    rows = [line.partition("MatMul")[2] for line in capsys.readouterr().out.splitlines()]
    assert main(["to-ort", "model.onnx", "--weights", "int8", *shlex.split(" ".join(rows))]) == 0
    assert {w.dtype.name for w in ort_convert.weights("model.ort").values()} == {"float32"}


def test_a_ranking_enters_branches_and_says_that_it_leaves_loops_out():
    text = """g (bool c, float[N, 64] x) => (float[] y) { y = If(c) <
        then_branch = a () => (float[] p) { [first] p = MatMul(x, w) },
        else_branch = b () => (float[] q) { n = Tanh(x) q = MatMul(n, w) }> }"""
    options = {"weights": "int8", "locate": True}
    result = ort_convert.verify(save(model(text, w=W)), inputs={"c": True}, **options)
    assert [place.node for place in result.layer_errors] == ["first"]
    text = """g (float[N, 64] x) => (float[] y) { y = Loop(two, "") <
        body = b (int64 i, bool c) => (bool k, float[] p) { k = Identity(c) p = MatMul(x, w) }> }"""
    result = ort_convert.verify(save(model(text, w=W, two=2)), **options)
    assert "not ranked" in result.notes[-1]
