import numpy as np
import pytest

from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.graph.streams.payloads import Computed, read_all
from ort_convert.graph.streams.source import Source
from ort_convert.passes.lowering import resolve
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.emitter import Emitter, NotExpressibleError
from ort_convert.passes.rewriting.operators import RuntimeOperators, StandardOperators
from ort_convert.pipeline.finishing import check_and_wire
from ort_convert.target.operators.catalogue import find_schema
from ort_convert.target.target import Target
from tests.support import branching, model, op_types, rebuilt, run

X = np.array([-1, 2], np.float32)


def edit(proto):
    return Editor(resolve(read_onnx(Source.of_bytes(proto.SerializeToString()))[0], Target()))


def written(graph):
    graph.finish()
    return rebuilt(check_and_wire(graph.draft.model, Target(), []).model)


@pytest.mark.parametrize("operators", [StandardOperators, RuntimeOperators])
def test_every_declared_operator_exists(operators):
    opset = 1 if operators.domain else 23
    assert [
        n for n in operators.__annotations__ if not find_schema(operators.domain, n, opset)
    ] == []


def test_a_misspelt_operator_is_no_attribute():
    graph = edit(branching())
    g = Emitter(graph, graph.producer("d"))
    with pytest.raises(AttributeError):
        g.Mull("x", "x")
    with pytest.raises(AttributeError):
        g.ms.Add("x", "x")


def test_a_draft_that_fails_leaves_the_graph_alone():
    graph = edit(branching())
    g = Emitter(graph, graph.producer("d"))
    with pytest.raises(NotExpressibleError, match="needs the type"):
        g.Add(g.Relu("x"), g.ints(1))
    assert written(graph) == written(edit(branching()))


def test_captures_follow_a_replaced_value():
    graph = edit(branching())
    choice = graph.producer("y")
    assert graph.consumers("d") == [choice]
    Emitter(graph, graph.producer("d")).replace("x")
    assert (graph.consumers("d"), graph.consumers("x")) == ([], [choice])
    np.testing.assert_allclose(run(written(graph), c=True, x=X)[0], [-0.01, 2])


def test_a_value_dies_with_its_last_capture():
    graph = edit(branching())
    (branch,) = (inner for inner in graph.walk() if inner.producer("a"))
    g = Emitter(branch, branch.producer("a"))
    g.replace(g.ms.QuickGelu("x", alpha=0.0))
    graph.drop_dead(["d"])
    np.testing.assert_allclose(run(written(graph), c=True, x=X)[0], X / 2)
    assert op_types(graph.graph) == ["If"]


@pytest.mark.parametrize(("result", "left"), [("a", ["Neg"]), ("x", ["Identity"])])
def test_an_output_keeps_its_name(result, left):
    graph = edit(model("g (float[2] x) => (float[2] y) { a = Neg(x) y = Relu(a) }"))
    Emitter(graph, graph.producer("y")).replace(result)
    np.testing.assert_equal(run(written(graph), x=X)[0], -X if result == "a" else X)
    assert op_types(graph.graph) == left


def test_a_name_that_a_subgraph_hides_is_not_put_there():
    graph = edit(
        model("""g (float[2] x, int64 n) => (float[2] y) {
            d = Relu(x)
            zero = Sub(x, x)
            y = Loop(n, , zero) <body = b (int64 i, bool go, float[2] x) => (bool on, float[2] s) {
                on = Identity(go)
                s = Add(x, d)
            }>
        }""")
    )
    Emitter(graph, graph.producer("d")).replace("x")
    np.testing.assert_equal(run(written(graph), x=X, n=3)[0], 3 * X)


def test_a_computed_payload_is_made_at_each_reading():
    calls = []
    payload = Computed(4, lambda: calls.append(1) or [b"ab", b"cd"])
    assert not calls
    assert [read_all(payload), read_all(payload), len(calls)] == [b"abcd", b"abcd", 2]
