import json
import random
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import ort_convert
from ort_convert.target.execution import running_order, sources_of
from tests.support import floats, model, run, tables


def profiled(data, **feeds):
    """The names of the nodes, in the order in which the runtime ran them."""
    Path("model.ort").write_bytes(data)
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    session = onnxruntime.InferenceSession("model.ort", options, ["CPUExecutionProvider"])
    session.run(None, feeds)
    names = (event["name"] for event in json.loads(Path(session.end_profiling()).read_text()))
    return [name.removesuffix("_kernel_time") for name in names if name.endswith("_kernel_time")]


def as_run(graph):
    return running_order(graph.nodes, sources_of(graph.nodes))


@pytest.mark.parametrize("level", [None, "cpu"])
@pytest.mark.parametrize("seed", range(5))
def test_the_traversal_is_the_runtimes(seed, level):
    draw, values, lines = random.Random(seed), ["x"], []
    for n in range(40):
        a, b = draw.choices(values, k=2)
        branch = f"b () => (float[2] r{n}) {{ [inner] r{n} = Sub({a}, {b}) }}"
        choice = f"If<then_branch = {branch}, else_branch = {branch}>(c)"
        call = draw.choice([f"Sin({a})", f"Sub({a}, {b})", f"Sum({a}, x, {b})", choice])
        lines.append(f"[n{n}] v{n} = {call}")
        values.append(f"v{n}")
    outputs = ", ".join(f"float[2] {name}" for name in draw.sample(values[1:], 12))
    proto = model(f"g (float[2] x, bool c) => ({outputs}) {{ {' '.join(lines)} }}")
    data = ort_convert.dumps(proto, optimize=level)
    expected = [node.name for node in as_run(tables(data).graph)]
    ran = profiled(data, x=floats(2), c=np.array(True))
    assert [name for name in ran if name != "inner"] == expected


SIDES = """a = Sin(x) s = Cos(x) b = Sub(a, s) t = Tan(x) c = Sub(b, t) u = Atan(x) y = Sub(c, u)"""


def test_a_short_branch_runs_just_before_its_reader():
    proto = model(f"g (float[N, 64] x) => (float[N, 64] y) {{ {SIDES} }}")
    plain, ordered = (ort_convert.dumps(proto, optimize=level) for level in (None, "standard"))
    assert [n.outputs[0] for n in as_run(tables(plain).graph)] == list("utsabcy")
    assert [n.outputs[0] for n in as_run(tables(ordered).graph)] == list("sabtcuy")
    np.testing.assert_array_equal(*(run(data, x=floats(3, 64)) for data in (plain, ordered)))


def test_a_subgraph_is_ordered_too():
    first, second = f"b () => (float[N, 64] y) {{ {SIDES} }}", "b () => (float[] z) { z = Neg(x) }"
    text = f"r = If<then_branch = {first}, else_branch = {second}>(f)"
    proto = model(f"g (float[N, 64] x, bool f) => (float[N, 64] r) {{ {text} }}")
    (node,) = tables(ort_convert.dumps(proto)).graph.nodes
    assert [n.outputs[0] for n in as_run(node.operation.get("then_branch"))] == list("sabtcuy")


def test_the_given_order_stays_where_it_holds_less():
    """The shallow branch is the large one, and ends small, so it is best done first."""
    text = """a = Sin(x) b = Cos(a) c = Tan(b)
        wide = MatMul(x, w) s = ReduceMax(wide) y = Sub(c, s)"""
    proto = model(f"g (float[8, 8] x) => (float[8, 8] y) {{ {text} }}", w=floats(8, 512))
    order = as_run(tables(ort_convert.dumps(proto)).graph)
    assert [n.outputs[0] for n in order] == ["wide", "s", "a", "b", "c", "y"]


def test_one_weight_is_expanded_at_a_time():
    text = "g (float[N, 256] x) => (float[] y) { a = MatMul(x, v) b = Tanh(a) y = MatMul(b, w) }"
    proto = model(text, v=floats(256, 64), w=floats(64, 256))
    order = as_run(tables(ort_convert.dumps(proto, weights="float16")).graph)
    assert [n.operation.op_type for n in order] == ["Cast", "MatMul", "Tanh", "Cast", "MatMul"]
