import json

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import ort_convert
from ort_convert.errors import attribute_place, item_place, join_places
from ort_convert.formats.onnx.protos import as_text
from tests import strategies
from tests.support import branching, floats, linear, model, save


def differences(left, right):
    return ort_convert.diff(save(left, "a.onnx"), save(right, "b.onnx"))


def parts(graph, place=""):
    """Each node, attribute, initializer and value of a graph, with the path that diff gives it."""
    for field in ("node", "initializer", "value_info", "output"):
        for index, item in enumerate(getattr(graph, field)):
            here = join_places(place, item_place(f"graph.{field}", index, as_text(item.name)))
            yield item, here
            for attribute in getattr(item, "attribute", ()):
                inner = join_places(here, attribute_place(attribute.name))
                yield attribute, inner
                yield from parts(attribute.g, inner)


@given(strategies.model_protos(), st.data())
def test_any_single_mutation_is_found_at_its_path(source, data):
    mutant = onnx.ModelProto.FromString(source.SerializeToString())
    item, path = data.draw(st.sampled_from(list(parts(mutant.graph))))
    mutation = data.draw(st.sampled_from(["text", "unknown", "content"]))
    if mutation == "unknown":
        item.MergeFromString(b"\xf8\x3f\x01")
    elif mutation == "content" and isinstance(item, onnx.NodeProto):
        item.input.append("more")
        path += " › input"
    elif mutation == "content" and isinstance(item, onnx.AttributeProto):
        item.i += 1
    elif mutation == "content" and getattr(item, "raw_data", None):
        item.raw_data = bytes([item.raw_data[0] ^ 1]) + item.raw_data[1:]
    else:
        item.doc_string += "!"
        path += " › doc_string"
    ort_convert.to_ort(source, "a.ort", optimize=None)
    assert [found.path for found in ort_convert.diff("a.ort", save(mutant, "b.onnx"))] == [path]


def test_attribute_path_and_description():
    text = "g (float[1, 1, 3] x) => (float[1, 1, N] y) {{ [conv1] y = Conv<pads = {}>(x, x) }}"
    (found,) = differences(model(text.format([0, 0])), model(text.format([1, 0])))
    assert (found.path, found.description) == (
        'graph.node[0] "conv1" › attribute "pads"',
        "[0, 0] against [1, 0]",
    )


@pytest.mark.parametrize(
    ("left", "right", "count", "error"),
    [
        (np.float32([1, 2, 3]), np.float32([1, 2.5, 1]), 2, 2.0),
        (np.float32([0.0, np.nan]), np.float32([-0.0, np.nan]), 1, 0.0),
        (np.float32([1]), np.float32([np.nan]), 1, None),
        (np.uint8([0, 255]), np.uint8([255, 255]), 1, 255.0),
        (np.int64([2**62]), np.int64([2**62 + 1]), 1, 1.0),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), 1, None),
    ],
)
def test_tensors_give_a_count_and_the_largest_error(left, right, count, error):
    text = "g (float x) => (float y) { y = Neg(x) }"
    (found,) = differences(model(text, w=left), model(text, w=right))
    assert (found.differing_elements, found.largest_error) == (count, error)


def test_equal_elements_in_another_encoding():
    other = linear()
    other.graph.initializer[0].CopyFrom(helper.make_tensor("w", 1, [16, 16], floats(16, 16)))
    assert [found.description for found in differences(linear(), other)] == [
        "the same elements, stored differently"
    ]


def test_an_inserted_node_is_one_difference():
    longer = linear()
    longer.graph.node.insert(0, helper.make_node("Neg", ["x"], ["unused"], "extra"))
    (found,) = differences(linear(), longer)
    assert (found.path, found.description) == ('graph.node[0] "extra"', "only in the second model")


def test_verify_with_one_file_and_with_two(cli):
    assert cli("verify", save(branching()), "--run")[:2] == (
        0,
        'output "y": largest difference 0\nok: restores byte for byte\n',
    )
    other = linear()
    other.graph.initializer[0].CopyFrom(numpy_helper.from_array(floats(16, 16) + 1, "w"))
    ort_convert.to_ort(other, "other.ort", optimize=None)
    status, output, _ = cli("verify", save(linear()), "other.ort", "--dim", "N=3", "--json")
    result = json.loads(output)
    assert (status, result["ok"], result["differences"][0]["differing_elements"]) == (1, False, 256)
    assert not result["outputs"][0]["matches"]
    assert cli("diff", "model.onnx", "other.ort")[0] == 1
    assert cli("diff", "other.ort", "other.ort")[:2] == (0, "no differences\n")


def test_verify_notes_a_source_that_differs_in_spelling_only():
    ort_convert.to_ort(save(linear()), optimize=None)
    with open("model.onnx", "ab") as file:
        file.write(b"\x08\x08")  # ir_version again
    result = ort_convert.verify("model.onnx", "model.ort")
    assert (result.ok, result.identical) == (True, False)
    assert "spell" in result.notes[0]


def test_verify_of_a_plain_file_needs_a_run():
    ort_convert.to_ort(save(linear()), supplement=False, optimize=None)
    assert not ort_convert.verify("model.onnx", "model.ort").ok
    assert ort_convert.verify("model.onnx", "model.ort", run=True).ok


def test_verify_takes_real_inputs_and_names_wrong_ones(cli):
    save(
        model(
            "g (float[N] x, float[N] z) => (float[3] y) { r = Reshape(x, s) y = Add(r, z) }", s=[3]
        )
    )
    assert "--inputs or --dim" in cli("verify", "model.onnx", "--run")[2]
    np.savez("good.npz", x=floats(3))
    np.savez("bad.npz", image=floats(3))
    assert cli("verify", "model.onnx", "--inputs", "good.npz")[0] == 0
    assert cli("verify", "model.onnx", "--dim", "N=3")[0] == 0
    assert 'no input "image"' in cli("verify", "model.onnx", "--inputs", "bad.npz")[2]
    assert 'no dimension "M"' in cli("verify", "model.onnx", "--dim", "M=3")[2]
    assert "not an .npz" in cli("verify", "model.onnx", "--inputs", "model.onnx")[2]


def test_verify_run_catches_a_kernel_that_rejects_its_attributes():
    save(
        model(
            "g (float[1, 4, 2, 2] x) => (float[] y) { "
            'y = DepthToSpace<blocksize = 2, mode = "odd">(x) }'
        )
    )
    with pytest.raises(ort_convert.UnsupportedModelError, match="cannot load"):
        ort_convert.verify("model.onnx", run=True)
