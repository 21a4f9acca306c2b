import json
import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import ort_convert
from tests.support import branching, floats, has, linear, model, save

KEYS = """byte_count ir_version producer_name producer_version domain model_version model_doc_string
opset_import model_metadata_props training_info_count functions_count graph_name raw_node_count
graph_node_count initializer_count sparse_initializer_count value_info_count graph_input_count
graph_output_count external_initializer_count op_type_counts graph_inputs graph_outputs parse_ok
proto_parse_error parse_error"""
HOSTILE = '\x1b[2J[bold]"a\\l"&amp;\n'


def test_json_of_a_model_and_of_its_ort_agree(cli):
    source = linear()
    source.producer_name, source.doc_string, source.model_version = "maker", "about", 3
    helper.set_model_props(source, {"labels": "a,b"})
    ort_convert.to_ort(save(source), optimize=None)
    before, after = (
        json.loads(cli("inspect", name, "--json")[1]) for name in ("model.onnx", "model.ort")
    )
    assert set(KEYS.split()) <= before.keys()
    assert before["graph_inputs"] == [{"name": "x", "type": "tensor(float)", "shape": ["N", 16]}]
    assert (before["weight_bytes"], before["oldest_runtime"]) == ({"float": 1024}, "1.15")
    for key in (
        "graph_inputs",
        "graph_outputs",
        "model_metadata_props",
        "producer_name",
        "model_doc_string",
        "model_version",
        "weight_bytes",
        "op_type_counts",
        "oldest_runtime",
    ):
        assert before[key] == after[key]
    assert (after["format_version"], after["alignment"]) == (5, 64)
    assert after["graph_bytes"] + after["supplement_bytes"] + 1024 == after["byte_count"]
    assert after["byte_count"] - after["supplement_bytes"] == len(
        ort_convert.dumps(source, supplement=False, optimize=None)
    )


def test_counts_reach_into_subgraphs():
    source = branching()
    source.graph.node.append(helper.make_node("Neg", ["y"], ["z"]))
    summary = ort_convert.inspect(source)
    assert (summary.raw_node_count, summary.graph_node_count) == (3, 5)
    assert next(iter(summary.op_type_counts.items())) == ("Neg", 2)
    assert (summary.subgraphs[0].owner, summary.subgraphs[0].depth) == (
        'graph.node[1] "choose" › attribute "then_branch"',
        1,
    )


def test_unreadable_and_unsound_files_still_give_json(cli):
    Path("junk.onnx").write_bytes(b"\xff" * 9)
    status, output, _ = cli("inspect", "junk.onnx", "--json")
    junk = json.loads(output)
    assert (status, junk["byte_count"], junk["parse_ok"], junk["parse_error"]) == (
        1,
        9,
        False,
        None,
    )
    assert junk["proto_parse_error"]
    status, output, _ = cli(
        "inspect", save(model("g (float x) => (float y) { y = Neg(z) }")), "--json"
    )
    unsound = json.loads(output)
    assert (status, unsound["proto_parse_error"], unsound["raw_node_count"]) == (1, None, 1)
    assert "nothing defines" in unsound["parse_error"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_text_from_the_model_stays_text(cli, monkeypatch, is_terminal):
    source = linear()
    source.producer_name = source.graph.node[0].name = HOSTILE
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    output = cli("inspect", save(source))[1]
    assert "\x1b[2J" not in output
    assert '\\x1b[2J[bold]"a\\l"&amp;' in output
    assert (
        r'label="MatMul\n\\x1b[2J[bold]\"a\\l\"&amp;amp;\\n"'
        in cli("inspect", "model.onnx", "--graph")[1]
    )


def test_graph_is_in_running_order_with_clusters(cli):
    source = branching()
    source.graph.node.reverse()
    dot = cli("inspect", save(source), "--graph")[1]
    named = {
        label.split("\\n")[0]: name
        for name, label in re.findall(r'^ *(\w+) \[.*label="(.*)"', dot, re.M)
    }
    assert list(named) == ["c", "x", "Add", "LeakyRelu", "a", "Neg", "b", "If", "y"]
    assert dot.count("subgraph cluster_") == 2
    for start, end in (("Add", "LeakyRelu"), ("a", "If"), ("If", "y"), ("x", "Neg")):
        assert f"{named[start]} -> {named[end]} " in dot


ARRAYS = {
    "single": floats(40, 3),
    "brain": floats(3).astype(ml_dtypes.bfloat16),
    "eight": floats(3).astype(ml_dtypes.float8_e4m3fn),
    "flags": np.array([True, False]),
    "scalar": np.array(3),
    "empty": floats(0, 2),
    "words": np.array([["é", ""]], object),
}


@pytest.mark.parametrize("form", ["onnx", "external", "ort"])
def test_weights_are_read_only_views(form):
    source = model(
        (
            "g () => (int32[2] y) <int32[2] typed = {-1, 2}> { k = Constant<value_ints = [4]>() "
            "y = Neg(typed) }"
        ),
        **ARRAYS,
    )
    parts = helper.make_tensor("sparse", 1, [1], [4.0]), helper.make_tensor("", 7, [1, 2], [1, 0])
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    path = save(source, save_as_external_data=form == "external", size_threshold=100)
    found = ort_convert.weights(
        ort_convert.to_ort(path, optimize=None).destination if form == "ort" else path
    )
    expected = ARRAYS | {
        "typed": np.int32([-1, 2]),
        "k": np.int64([4]),
        "sparse": np.float32([[0, 0], [4, 0]]),
    }
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].dtype, found[name].tolist()) == (array.dtype, array.tolist())
        assert not found[name].flags.writeable
    assert np.shares_memory(found["single"], found["single"])


def test_weights_of_one_name_in_several_graphs_are_numbered():
    source = branching()
    graphs = [source.graph, *(attribute.g for attribute in source.graph.node[1].attribute)]
    for number, graph in enumerate(graphs):
        graph.initializer.append(helper.make_tensor("w", 7, [], [number]))
    source.graph.initializer.append(helper.make_tensor("w#2", 7, [], [9]))
    found = {name: int(array) for name, array in ort_convert.weights(save(source)).items()}
    assert found == {"w": 0, "w#2": 9, "w#3": 1, "w#4": 2}


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn", "int2", "float6_e2m3fn"])
def test_packed_weights_are_decoded(dtype):
    array = np.array([1, 0, 1, 1, 0] if "u" in dtype else [1, -2, 0, -1, 1]).astype(
        getattr(ml_dtypes, dtype)
    )
    source = model("g (float x) => (float y) { y = Neg(x) }", raw=array)
    raw = source.graph.initializer[0]
    if has(onnx="1.24"):
        source.graph.initializer.append(helper.make_tensor("typed", raw.data_type, [5], array))
    else:  # It may not know the type. Those of six bits take a number each, and others a byte.
        numbers = array.view(np.uint8).tolist() if "6" in dtype else list(raw.raw_data)
        source.graph.initializer.add(
            name="typed", data_type=raw.data_type, dims=[5], int32_data=numbers
        )
    found = ort_convert.weights(save(source))
    assert found["raw"].tolist() == found["typed"].tolist() == array.tolist()
