import json
import sys

import numpy as np
import pytest

import ort_convert
from ort_convert.cli import main
from ort_convert.examining.profiling import measuring, nodes
from tests.support import floats, linear, model, save

CONVOLUTIONS = model(
    """g (float[1, 3, N, N] x) => (float[] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, u) b = Relu(a) c = Conv(b, v) d = Sin(c) e = Add(b, d)
        y = ConvTranspose<strides = [2, 2]>(e, w) }""",
    u=floats(32, 3, 3, 3),
    v=floats(32, 32, 1, 1),
    w=floats(32, 4, 2, 2),
)
ATTENTION = model(
    """g (float[1, 4, N, 8] x, float[1, 1, N, N] mask) => (float[] y) {
        k = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(x, k) m = Add(s, mask)
        p = Softmax(m) y = MatMul(p, x) }"""
)
KERNEL = model(
    """g (float[1, N, 32] x, float[1, 4, N, N] mask) => (float[] y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 4>(x, x, x, , , mask) }"""
)
WIDE = model(
    "g (float[N, 16] x) => (float[] y) { a = MatMul(x, v) b = Erf(a) y = MatMul(b, w) }",
    v=floats(16, 2048),
    w=floats(2048, 16),
)
BRANCHING = model(
    """g (float[N, 8] x) => (float[N, 8] y) { n = Size(x) long = Greater(n, limit)
        y = If(long) <
            then_branch = yes () => (float[N, 8] a) {
                a = Scan<num_scan_inputs = 1, body = row (float[8] r) => (float[8] s) {
                    one = MatMul(r, v) s = MatMul(one, w) }>(x) },
            else_branch = no () => (float[N, 8] b) { all = MatMul(x, v) b = MatMul(all, w) }> }""",
    limit=np.int64(800),
    v=floats(8, 4096),
    w=floats(4096, 8),
)


@pytest.mark.skipif(sys.platform != "linux", reason="the estimate follows Linux's allocator")
@pytest.mark.parametrize(
    ("proto", "size"),
    [(CONVOLUTIONS, 512), (ATTENTION, 1500), (KERNEL, 2000), (WIDE, 5000)],
    ids=["convolutions", "attention", "attention's kernel", "wide layer"],
)
def test_the_estimate_is_within_a_quarter_of_what_profile_measures(proto, size, monkeypatch):
    monkeypatch.setattr(measuring, "ROUNDS", 1)  # The times do not matter here.
    monkeypatch.setattr(nodes, "RUNS", 1)
    file = ort_convert.to_ort(save(proto)).destination
    (timing,) = ort_convert.profile(file, dims={"N": size}, seconds=0).models
    memory = ort_convert.inspect(file, dims={"N": size}).memory
    assert memory.is_complete
    assert memory.peak_bytes == pytest.approx(timing.peak_bytes, rel=0.25)


def test_a_source_is_judged_as_it_would_be_written():
    written = ort_convert.inspect(ort_convert.dumps(CONVOLUTIONS, dims={"N": 64})).memory
    assert ort_convert.inspect(CONVOLUTIONS, dims={"N": 64}).memory == written
    assert ort_convert.inspect(CONVOLUTIONS, dims={"N": 64}, optimize=None).memory != written


@pytest.mark.parametrize(("rows", "largest"), [(100, ("all", 100 * 4096)), (101, ("one", 4096))])
def test_the_sizes_choose_the_branch(rows, largest):
    data = ort_convert.dumps(BRANCHING, optimize=None)
    value = ort_convert.inspect(data, dims={"N": rows}).memory.values[0]
    assert (value.name, value.byte_count // 4) == largest


def test_a_dead_buffer_is_held_for_the_next_value_of_its_shape():
    text = """g (float[2, 8] x) => (float[] y) {
        a = Sin(x) b = MatMul(a, v) c = Cos(b) d = MatMul(c, w) y = Tan(d) }"""
    proto = model(text, v=floats(8, 64), w=floats(64, 8))
    assert {v.name for v in ort_convert.inspect(proto, optimize="cpu").memory.values} == {*"abc"}


def test_what_is_not_known_is_not_guessed():
    assert ort_convert.inspect(ort_convert.dumps(linear())).memory is None
    proto = model("g (float[8] x) => (int64[] y) { a = Sin(x) y = NonZero(a) }")
    memory = ort_convert.inspect(ort_convert.dumps(proto)).memory
    assert ([v.name for v in memory.values], memory.is_complete) == (["a"], False)
    with pytest.raises(ort_convert.ConvertError, match='no dimension "batch"'):
        ort_convert.inspect(ort_convert.dumps(linear()), dims={"batch": 1})


def test_the_command_prints_it(capsys):
    command = ["inspect", str(save(WIDE)), "--dim", "N=1000", "--optimize", "none"]
    assert main(command) == 0
    assert "float[1000, 2048]  8.2 MB" in capsys.readouterr().out.partition("peak of memory")[2]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["memory"]["values"][0]["shape"] == [1000, 2048]


def test_the_sizes_are_followed_past_a_scan():
    data = ort_convert.dumps(BRANCHING, optimize=None)
    values = ort_convert.inspect(data, dims={"N": 200}).memory.values
    assert {v.name: v.shape for v in values}["y"] == (200, 8)
