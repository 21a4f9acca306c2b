import numpy as np
import pytest

import ort_convert
from ort_convert import ConvertError, cli
from ort_convert.graph.walk import all_graphs
from tests.passes.optimizing.support import assert_close
from tests.support import floats, model, op_types, run, save, tables


def heads():
    return model(
        """g (float[N, T, 8] x, float[N, ?] m) => (float[N, T, 2, 4] y, float[N, U] z) {
            s = Shape<end = 2>(x)
            t = Concat<axis = 0>(s, rest)
            [split] y = Reshape(x, t)
            r = ReduceMax<axes = [2], keepdims = 0>(x)
            [mask] z = Add(r, m)
        }""",
        rest=[2, 4],
    )


def shapes(data):
    return {n: t.shape for g in all_graphs(tables(data).graph) for n, t in g.types.items()}


@pytest.mark.parametrize("level", [None, "standard", "cpu"])
def test_sizes_reach_every_value_and_the_source_comes_back(level):
    data = ort_convert.dumps(heads(), optimize=level, dims={"T": 5}, shapes={"m": (3, 5)})
    found = shapes(data)
    assert (found["x"], found["y"], found["z"]) == ((3, 5, 8), (3, 5, 2, 4), (3, 5))
    assert all(isinstance(size, int) for shape in found.values() for size in shape)
    assert ("Shape" in op_types(tables(data).graph)) == (level is None)
    feeds = {"x": floats(3, 5, 8), "m": floats(3, 5)}
    np.testing.assert_equal(run(data, **feeds), run(heads(), **feeds))
    assert ort_convert.loads(data) == heads()


def test_sizes_reach_subgraphs():
    proto = model("""g (float[N, 2] x, int64 n, bool c) => (float[N, 2] y) {
        y = Loop(n, , x) <body = b (int64 i, bool go, float[N, 2] v) => (bool on, float[N, 2] w) {
            on = Identity(go)
            w = If(c) <
                then_branch = t () => (float[N, 2] p) { p = Add(v, x) },
                else_branch = e () => (float[N, 2] q) { q = Neg(v) }
            >
        }>
    }""")
    found = shapes(ort_convert.dumps(proto, dims={"N": 3}, optimize=None))
    assert {found[name] for name in "xvwpqy"} == {(3, 2)}


def test_an_output_that_only_shares_a_name_keeps_its_own_size():
    proto = model("g (float[N] x) => (float[N] y) { y = Concat<axis = 0>(x, x) }")
    assert shapes(ort_convert.dumps(proto, dims={"N": 3}, optimize=None))["y"] == (6,)


def test_shapes_can_part_inputs_that_share_a_name():
    proto = model("g (float[N] a, float[N] b) => (float[M] y) { y = Concat<axis = 0>(a, b) }")
    assert shapes(ort_convert.dumps(proto, shapes={"a": [2], "b": [3]}, optimize=None))["y"] == (5,)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"dims": {"batch": 1}}, 'no dimension "batch". There are "N", "T"'),
        ({"shapes": {"y": [1]}}, 'no input "y". There are "x", "m"'),
        ({"shapes": {"x": [1, 5, 9]}}, r'input\[0\] "x": it has \[N, T, 8\]'),
        ({"shapes": {"x": [1, 5]}}, "contradicts"),
        ({"dims": {"T": 4}, "shapes": {"x": [1, 5, 8]}}, '"x": --dim makes "T" 4, .* makes it 5'),
        ({"shapes": {"x": [1, 5, 8], "m": [1, 4]}}, '"mask": with the sizes given, Add'),
    ],
)
@pytest.mark.parametrize("level", [None, "cpu"])
def test_wrong_sizes_are_refused(sizes, message, level):
    with pytest.raises(ConvertError, match=message):
        ort_convert.dumps(heads(), optimize=level, **sizes)
    assert not ort_convert.validate(heads(), **sizes).ok


@pytest.mark.parametrize("target", [[2, 3], [-1, 2]])
def test_a_size_that_breaks_a_reshape_is_refused_there(target):
    proto = model("g (float[N] x) => (float[A, B] y) { [fold] y = Reshape(x, s) }", s=target)
    ort_convert.dumps(proto, dims={"N": 6}, optimize=None)
    with pytest.raises(ConvertError, match='"fold": with the sizes given'):
        ort_convert.dumps(proto, dims={"N": 7}, optimize=None)


@pytest.mark.parametrize(
    "command",
    [
        "to-ort",
        "to-ort --optimize fixed",
        "verify",
        "validate",
        "inspect",
        "inspect --graph",
        "ops-config",
    ],
)
def test_every_command_refuses_a_dim_that_a_shape_contradicts(capsys, command):
    sizes = ["--dim", "N=2", "--shape", "x=3,5,8"]
    assert cli.main([*command.split(), str(save(heads())), *sizes]) == 1
    assert '--dim makes "N" 2' in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("flag", "one", "other"), [("--dim", "N=1", "N=2"), ("--shape", "m=1,5", "m=2,5")]
)
def test_a_flag_may_repeat_itself_but_not_contradict_itself(capsys, flag, one, other):
    command = ["to-ort", str(save(heads())), "--dim", "N=1", flag, one, flag]
    assert cli.main([*command, one]) == 0
    with pytest.raises(SystemExit, match="2"):
        cli.main([*command, other])
    assert f"{one[0]!r} is given as" in capsys.readouterr().err


def test_a_size_is_a_natural_number():
    with pytest.raises(ValueError, match="a size is from 0"):
        ort_convert.dumps(heads(), dims={"N": -1}, optimize=None)


def test_in_a_folder_a_name_need_only_occur_once(capsys):
    save(heads(), "models/a.onnx")
    save(model("g (float[K] x) => (float[K] y) { y = Neg(x) }"), "models/b.onnx")
    assert cli.main(["to-ort", "models", "--jobs", "1", "--dim", "K=2", "--dim", "T=5"]) == 0
    assert ort_convert.inspect("models/b.ort").graph_outputs[0].shape == (2,)
    assert cli.main(["to-ort", "models", "--dim", "Q=2"]) == 1
    assert 'There are "N", "T", "K"' in capsys.readouterr().err


def test_verify_feeds_the_sizes_that_the_file_has_fixed():
    ort_convert.to_ort(save(heads()), dims={"T": 5}, shapes={"m": (3, 5)}, optimize="cpu")
    assert ort_convert.verify("model.onnx", "model.ort", run=True).ok
    assert cli.main(["verify", "model.onnx", "--shape", "m=2,7", "--dim", "T=7"]) == 0


def test_the_config_follows_the_sizes():
    sizes = {"optimize": "standard", "dims": {"N": 1, "T": 5}}
    assert "Shape" not in ort_convert.required_operators(save(heads()), **sizes).config


def test_float16_stays_at_standard_for_other_providers():
    proto = model(
        """g (float16[N, 2, 5, 5] x) => (float16[N, 2, 5, 5] y) {
            c = Conv(x, w)
            m = Mul(c, k)
            y = Softplus(m)
        }""",
        w=floats(2, 2, 1, 1).astype(np.float16),
        k=np.float16(0.5),
    )
    data = ort_convert.dumps(proto, optimize="standard", allow_unsupported=True)
    graph = tables(data).graph
    assert op_types(graph) == ["Conv", "Softplus"]
    assert {found.element for found in graph.types.values()} == {10}
    x = floats(1, 2, 5, 5).astype(np.float16)
    assert_close(run(ort_convert.loads(data, optimized=True), x=x)[0], run(proto, x=x)[0], 2e-3)
