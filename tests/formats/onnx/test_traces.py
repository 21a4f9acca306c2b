"""No stack trace ships unless it is asked for, and all else comes back."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_convert
from ort_convert.formats.onnx import trace_forms, traces
from ort_convert.formats.onnx.traces import without_traces
from ort_convert.graph.streams.source import Source
from tests.formats.supplement.cases import CASES
from tests.support import floats, model, op_types, save, tables, written_by_runtime

TRACES = [
    'File "/home/secret/net.py", line 3, in forward\n    return self.head(x)',
    "C:\\Users\\secret\\net.py(31): forward\r\n",
    "<secret-input-3>(8): <module>\n",
    "/home/secret/net.py:12:4 (Net.__call__)",
    '  File "/home/secret/net.py", line 10\n    x = x + 1\n        ~~~~~ <--- HERE\n',
    "my secret.py(6): forward\nexport.py(8): <module>\n",
]
PROSE = [
    *("See net.py:12 for the reason.", "Step (1): scale", "converted from nmp", ""),
    "CC BY 4.0. Cite IEEE TPAMI vol.39(6): 1137",
    "vol.39(6): 1137",
    "/data/papers/vol.39(6): 1137",
    "See net.py(12): forward",
    "Changed in net.py:12 (forward)",
    'Known fault:\n  File "/home/me/net.py", line 3, in forward',
    'File "LICENSE", line 3 has the terms.',
    "Weights are in /home/me/runs, and were trained on /data/coco",
]
# What an exporter writes with a path, and what is left of it.
EXPORTED = {
    "tf2onnx": ("converted from {}", {}),
    "merged": ("Graph combining a and b\n\nconverted from {}\n\nMine.", {}),
    "ultralytics": (
        "",
        {
            "description": "Ultralytics YOLO11n model trained on {}",
            "args": "{{'batch': 1, 'data': {!r}, 'nms': False}}",
            "names": "{{0: '/m/01g317'}}",
        },
    ),
    "olive": ("", {"hf_model_name": "{}", "olive_version": "0.13.0"}),
}
LEFT = {
    "tf2onnx": ("", {}),
    "merged": ("Graph combining a and b\n\n\n\nMine.", {}),
    "ultralytics": (
        "",
        {
            "description": "Ultralytics YOLO11n model",
            "args": "{{'batch': 1, 'data': {}, 'nms': False}}",
            "names": "{{0: '/m/01g317'}}",
        },
    ),
    "olive": ("", {"olive_version": "0.13.0"}),
}
PATHS = ["/home/secret/my data.yaml", "C:\\Users\\o'secret\\m", "D:/secret", "\\\\secret\\share"]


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
    assert "22 traces left out" in cli("to-ort", "model.onnx")[1]
    status, out, notes = cli("verify", "model.onnx", "model.ort")
    assert (status, out, "equal but for the traces" in notes) == (0, "ok\n", True)
    assert cli("diff", "model.onnx", "model.ort")[0] == 0
    assert "but for 22 traces" in cli("to-onnx", "model.ort")[1]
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


def described(source, texts, path=""):
    doc, entries = texts
    if doc:
        source.graph.doc_string = doc.format(path)
    for key, text in entries.items():
        source.metadata_props.add(key=key, value=text.format(path))
    return source


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("exporter", EXPORTED)
def test_an_exporters_path_goes_and_the_rest_stays(exporter, path):
    source = described(nested(), EXPORTED[exporter], path)
    left = described(nested(), LEFT[exporter], 2 * repr(path)[0])
    ort_convert.to_ort(save(source))
    assert ort_convert.load("model.ort") == left
    assert ort_convert.verify("model.onnx", "model.ort").ok
    bare = ort_convert.dumps(left, supplement=False)
    kept = ort_convert.dumps(source, keep_traces=True)
    assert ort_convert.dumps(source, supplement=False) == bare
    for written in (kept, written_by_runtime(source)):
        assert b"secret" in written
        assert b"secret" not in ort_convert.dumps(written)
        again = ort_convert.dumps(written, supplement=False)
        assert b"secret" not in again and dict(tables(again).metadata) == dict(
            tables(bare).metadata
        )


def test_a_users_path_stays_under_a_key_that_an_exporter_has_too():
    entries = {"description": "My model trained on {}", "args": "{{'data': {!r}}}"}
    entries |= {"hf_model_name": "{}", "traceback_policy": "see (1)", "note": "converted from {}"}
    source = described(nested(), ("", entries), "/home/me")
    source.graph.node[0].doc_string = "converted from /layer1/Conv"
    assert ort_convert.loads(ort_convert.dumps(source)) == source


def test_verify_notices_a_users_entry_that_is_lost():
    ort_convert.to_ort(annotated(TRACES[0]), "model.ort")
    source = described(annotated(TRACES[0]), ("", {"licence": "vol.39(6): 1137"}))
    assert not ort_convert.verify(save(source), "model.ort").ok


def test_one_trace_among_many_nodes():
    steps = " ".join(f"[{'n' * (n % 150 + 1)}{n}] x{n + 1} = Relu(x{n})" for n in range(300))
    source = model(f"g (float[1] x0) => (float[1] x300) {{ {steps} }}")
    expected = source.SerializeToString()
    for node in source.graph.node:
        node.doc_string = TRACES[1]
        cleaned, count = without_traces(Source.of_bytes(source.SerializeToString()))
        assert (cleaned.read(0, cleaned.size), count) == (expected, 1)
        node.ClearField("doc_string")


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_our_own_file_loses_its_traces_and_keeps_its_recipes(name, is_external):
    source = described(CASES[name](), EXPORTED["ultralytics"], PATHS[0])
    source.graph.node[0].doc_string = source.graph.initializer[0].doc_string = TRACES[0]
    save(source, save_as_external_data=is_external, location="data")
    first = ort_convert.to_ort("model.onnx", "kept.ort", keep_traces=True)
    report = ort_convert.to_ort("kept.ort", "again.ort")
    kept, again = Path("kept.ort").read_bytes(), Path("again.ort").read_bytes()
    assert b"secret" not in again and op_types(tables(again).graph) == op_types(tables(kept).graph)
    assert (report.traces_left_out, report.supplement_bytes < first.supplement_bytes) == (4, True)
    assert ort_convert.verify("model.onnx", "again.ort").ok
    assert ort_convert.dumps(again) == again


@pytest.mark.parametrize("options", [{}, {"optimize": "cpu"}, {"keep_traces": True}])
def test_traces_that_were_left_out_earlier_still_count(options):
    ort_convert.to_ort(save(annotated(TRACES[0])))
    assert ort_convert.to_ort("model.ort", "again.ort", **options).traces_left_out == 22
    assert ort_convert.verify("model.onnx", "again.ort").ok


def test_a_supplement_of_version_1_loses_its_traces(monkeypatch):
    """The golden file has none, so here each of its doc strings and entries counts as one."""
    folder = Path(__file__).parents[1] / "supplement" / "golden" / "v1"
    monkeypatch.setattr(traces, "HINTS", (b"",))
    monkeypatch.setattr(trace_forms, "FRAME", re.compile(""))
    report = ort_convert.to_ort(folder / "model.ort", "again.ort")
    back, old = ort_convert.load("again.ort"), tables((folder / "model.ort").read_bytes())
    assert report.traces_left_out and not (back.doc_string or back.metadata_props)
    assert op_types(tables(Path("again.ort").read_bytes()).graph) == op_types(old.graph)
    assert ort_convert.verify(folder / "model.onnx", "again.ort").ok
