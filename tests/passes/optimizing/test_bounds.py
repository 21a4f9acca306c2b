"""Memory and work stay in proportion, whatever the shape of a weight or of the graph."""

import itertools
import tracemalloc

import numpy as np
import pytest

import ort_convert
from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams import tiles
from ort_convert.passes.optimizing import rule, weights
from ort_convert.passes.rewriting.editor import Editor
from tests.passes.optimizing.quantized.support import S8, Net
from tests.passes.optimizing.support import optimized
from tests.support import floats, model, op_types, save, tables


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("p = MatMul(x, w) y = Mul(p, c)", (2, 1 << 22)),
        ("a = Mul(x, c) b = Add(a, c) y = Conv(b, w)", (2, 4096, 32, 32)),
        ("q = QuantizeLinear(w, c) d = DequantizeLinear(q, c) y = Add(x, d)", (1, 1 << 23)),
    ],
)
def test_a_weight_with_a_short_first_axis_is_folded_in_parts(nodes, shape):
    given = [1, 2] if "MatMul" in nodes else [1, *shape[1:]]
    text = f"g (float{given} x) => (float[] y) {{ {nodes} }}"
    source = save(model(text, w=floats(*shape), c=np.float32(0.3)))
    tracemalloc.start()
    report = ort_convert.to_ort(source, optimize="cpu")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert report.nodes_after < report.nodes_before and peak < 16 << 20


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("shape", [(1, 2, 3000), (3000, 2, 1), (17, 19, 23)])
@pytest.mark.parametrize("readings", [0, 1000], ids=["through a file", "read again"])
def test_a_transpose_in_parts_is_the_whole_one(shape, order, readings, monkeypatch):
    monkeypatch.setattr(tiles, "MOST_READINGS", readings)
    monkeypatch.setattr(tiles, "BAND_SIZE", 1024)
    monkeypatch.setattr(tiles, "CHUNK_SIZE", 512)
    monkeypatch.setattr(tiles, "PART_SIZE", 2048)
    monkeypatch.setattr(tiles.tiles_of, "__defaults__", (512,))
    array = floats(*shape)
    turned = weights.transposed(Tensor("", FLOAT, shape, array.tobytes()), order)
    np.testing.assert_array_equal(weights.array_of(turned), array.transpose(order))


def sizes_into_concat(count):
    steps = " ".join(f"r{n + 1} = Relu(r{n}) s{n} = Shape(r{n + 1})" for n in range(count))
    parts = ", ".join(f"s{n}" for n in reversed(range(count)))
    return model(f"g (float[3] r0) => (int64[] y) {{ {steps} y = Concat<axis = 0>({parts}) }}")


def convolutions_into_concat(count):
    net = Net(sign=S8)
    x = net.input(1, 2, 3, 3)
    parts = [net.pair(net.conv(x, 2, 2, 1, 1)) for _ in range(count)]
    return net.output(net.pair(net.op("Concat", *parts, axis=1))).model()


@pytest.mark.parametrize("build", [sizes_into_concat, convolutions_into_concat])
def test_work_on_a_wide_concat_grows_as_the_graph_does(build, monkeypatch):
    questions = itertools.count()
    for name in ("constant", "shape"):
        ask = getattr(Editor, name)
        monkeypatch.setattr(Editor, name, lambda *given, ask=ask: (next(questions), ask(*given))[1])

    def work(count):
        before = next(questions)
        ort_convert.dumps(build(count), optimize="cpu")
        return next(questions) - before

    assert work(400) < 4.4 * work(100)


def test_float16_that_would_not_fit_as_float32_stays(monkeypatch):
    monkeypatch.setattr("ort_convert.passes.optimizing.driver.MOST_WIDENED", 10_000)
    text = "g (float16[1, 64] x) => (float16[1, 64] y) { y = MatMul(x, w) }"
    source = model(text, w=floats(64, 64).astype("e"))
    report = ort_convert.to_ort(source, "m.ort", optimize="cpu", supplement=False)
    assert "stay float16" in report.warnings[0] and report.output_bytes < 12_000


def test_a_file_that_only_its_supplement_takes_over_the_limit_says_so(monkeypatch):
    for module in ("pipeline.to_ort", "target.checks.limits"):
        monkeypatch.setattr(f"ort_convert.{module}.SIZE_LIMIT", 24_000)
    text = "g (float[1, 64] x) => (float[] y) { t = Sin(w) y = MatMul(x, t) }"
    source = model(text, w=floats(64, 64))
    with pytest.raises(ort_convert.UnsupportedModelError, match="fits with --no-supplement"):
        ort_convert.dumps(source, optimize="cpu")
    assert ort_convert.dumps(source, optimize="cpu", supplement=False)


def test_a_rule_that_loading_needs_is_not_skipped():
    text = "g () => (float[] y) { limit = Neg(below) y = Range(start, limit, step) }"
    bounds = {"start": [0.5], "below": [-2], "step": [0.25]}
    source = model(text, **{name: np.float32(bound) for name, bound in bounds.items()})
    required = [name for name, found in rule.RULES.items() if found.is_required]
    assert {"make_range_bounds_scalar", "hide_disputed_operand"} <= set(required)
    found = optimized(source, {}, skip_rules=frozenset(required))
    assert op_types(tables(found.data).graph) == ["Range"]
    report = ort_convert.to_ort(source, "m.ort", optimize="cpu", skip_rules=required[0])
    assert "is not skipped" in report.warnings[0]
