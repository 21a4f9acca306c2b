"""No stack trace ships unless it is asked for, and all else comes back."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_convert
from tests.support import floats, model, save, written_by_runtime

TRACES = [
    'File "/home/secret/net.py", line 3, in forward\n    return self.head(x)',
    "C:\\Users\\secret\\net.py(31): forward\r\n",
    "<secret-input-3>(8): <module>\n",
    "/home/secret/net.py:12:4 (Net.__call__)",
]
PROSE = ["See net.py:12 for the reason.", "Step (1): scale", "converted from nmp", ""]


def nested():
    text = """g (bool c, float[64] x) => (float[64] y) {
        f = local.F(x)
        h = Add(f, w)
        y = If(c) <then_branch = a () => (float[64] p) { p = LeakyRelu<alpha = 0.5>(h) },
                   else_branch = b () => (float[64] q) { q = Neg(h) }>
    }
    <domain: "local", opset_import: ["": 17]> F (i) => (o) { o = Abs(i) }"""
    source = model(text, ir=10, w=floats(64))
    source.graph.initializer.append(onnx.numpy_helper.from_array(floats(2000), "unused"))
    return source


def places(source):
    graph, function = source.graph, source.functions[0]
    branch = graph.node[2].attribute[0].g
    inner = (branch, branch.node[0], branch.output[0], function, function.node[0])
    return [source, graph, graph.node[0], graph.input[0], *graph.initializer, *inner]


def annotated(text, key="note"):
    source = nested()
    for part in places(source):
        part.metadata_props.add(key="before", value="kept")
        if text is not None:
            part.doc_string = text
            part.metadata_props.add(key=key, value=text)
        part.metadata_props.add(key="after", value="kept")
    return source


@pytest.mark.parametrize("level", [None, "cpu"])
@pytest.mark.parametrize("trace", TRACES)
def test_traces_are_left_out_and_counted(trace, level):
    report = ort_convert.to_ort(save(annotated(trace)), optimize=level)
    assert b"secret" not in Path("model.ort").read_bytes()
    back = ort_convert.to_onnx("model.ort", "back.onnx")
    assert report.traces_left_out == back.traces_left_out == 2 * len(places(nested()))
    assert Path("back.onnx").read_bytes() == annotated(None).SerializeToString()


def test_a_key_can_mark_a_trace_of_an_unknown_form():
    source = annotated("secret.rs:10", key="pkg.other.stacktrace")
    for part in places(source):
        part.ClearField("doc_string")
    assert ort_convert.loads(ort_convert.dumps(source)) == annotated(None)


@pytest.mark.parametrize("text", PROSE)
def test_other_text_comes_back(text):
    assert ort_convert.loads(ort_convert.dumps(annotated(text))) == annotated(text)


def test_a_trace_behind_a_long_list():
    source = model(
        "g (float[1] x) => (float[] y) { c = Constant<value_floats = [1.0]>() y = Add(x, c) }"
    )
    attribute = source.graph.node[0].attribute[0]
    attribute.floats.extend(np.arange(2000.0))
    attribute.doc_string = TRACES[0]
    assert b"secret" not in ort_convert.dumps(source)


def test_the_commands_say_what_was_left_out(cli):
    save(annotated(TRACES[0]), save_as_external_data=True, size_threshold=0, location="data")
    assert "22 stack traces left out" in cli("to-ort", "model.onnx")[1]
    status, out, notes = cli("verify", "model.onnx", "model.ort")
    assert (status, out, "equal but for the stack traces" in notes) == (0, "ok\n", True)
    assert cli("diff", "model.onnx", "model.ort")[0] == 0
    assert "but for 22 stack traces" in cli("to-onnx", "model.ort")[1]
    other = annotated(TRACES[0])
    other.graph.name = "other"
    save(other, "other.onnx", save_as_external_data=True, size_threshold=0, location="more")
    found = [d.path for d in ort_convert.verify("other.onnx", "model.ort").differences]
    assert "graph.name" in found and not any("doc_string" in path for path in found)


def test_keep_traces(cli):
    assert cli("to-ort", save(annotated(TRACES[0])), "--keep-traces")[0] == 0
    assert ort_convert.verify("model.onnx", "model.ort").identical


def test_the_runtimes_own_file_loses_its_traces_when_written_again():
    theirs = written_by_runtime(annotated(TRACES[1]))
    assert b"secret" in ort_convert.dumps(theirs, keep_traces=True)
    assert b"secret" not in ort_convert.dumps(theirs)
