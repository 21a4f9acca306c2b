"""to-ort --explain"""

import pytest

import ort_convert
from ort_convert.cli import main
from tests.support import floats, model, save

CONV = "c = Conv<pads=[1, 1, 1, 1]>(x, w)"


def explained(nodes, inputs="", outputs="", **options):
    text = f"g (float[1, 4, 9, 9] x{inputs}) => (float[] y{outputs}) {{ {CONV} {nodes} }}"
    proto = model(text, w=floats(4, 4, 3, 3), s=floats(4, 1, 1))
    return ort_convert.to_ort(proto, "m.ort", explain=True, **options).explanation


def test_operators_and_bytes_before_and_after():
    found = explained("m = Mul(c, s) y = Relu(m)")
    assert found.operators_before == {"Conv": 1, "Mul": 1, "Relu": 1}
    assert found.operators_after == {"FusedConv": 1}
    assert (found.weight_bytes_before, found.weight_bytes_after, found.left) == (592, 576, ())


@pytest.mark.parametrize(
    ("nodes", "inputs", "remedy", "options"),
    [
        ("y = Add(c, z)", ", float[1, 4, H, 9] z", "--dim H=N", {"dims": {"H": 9}}),
        ("y = HardSwish(c)", "", "--runtime-version 1.30", {"runtime_version": "1.30"}),
        ("y = Mul(c, s)", ", float[4, 1, 1] s", "--constant-weights", {"constant_weights": True}),
    ],
)
def test_the_flag_that_is_named_helps(nodes, inputs, remedy, options):
    assert remedy in [left.remedy for left in explained(nodes, inputs).left]
    after = explained(nodes, inputs, **options).operators_after
    assert len(after.keys() - {"BatchNormalization"}) == 1  # That one guards against WebGPU.


def test_a_second_reader_is_named():
    (left,) = explained("[act] y = Relu(c)", outputs=", float[] c").left
    assert (left.rule, left.first_node, left.remedy) == ("fuse_activation_into_conv", "act", "")
    assert "also an output" in left.reason


def test_it_fits_a_screen_and_names_stay_text(capsys):
    kinds = ["Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid"] * 20
    body = " ".join(
        f"c{n} = Conv(x{n}, w) a{n} = {kind}(c{n}) x{n + 1} = Max(a{n}, c{n})"
        for n, kind in enumerate(kinds)
    )
    proto = model(f"g (float[1, 4, 9, 9] x0) => (float[] x100) {{ {body} }}", w=floats(4, 4, 1, 1))
    proto.graph.node[1].name = "\x1b[2J"
    assert main(["to-ort", str(save(proto)), "--explain"]) == 0
    printed = capsys.readouterr().out
    assert '100 nodes, such as "\\x1b[2J"' in printed
    assert len(printed.splitlines()) < 36


def test_a_file_that_is_only_written_again_says_so(capsys):
    explained("y = Relu(c)")
    assert main(["to-ort", "m.ort", "-o", "again.ort", "--explain"]) == 0
    assert "nothing to explain" in capsys.readouterr().err
