"""Files without a supplement, as the runtime writes them, come back as valid ONNX."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from onnx import helper

import ort_convert
from ort_convert.graph.model import Tensor
from ort_convert.graph.walk import renamed
from ort_convert.target.checks.wiring import wire
from tests import strategies
from tests.support import (
    branching,
    floats,
    linear,
    model,
    rebuilt,
    run,
    session,
    tables,
    written_by_runtime,
)

CONV = "g (float[1, 2, 5, 5] x) => (float[1, 3, 3, 3] y) { c = Conv(x, w) y = Relu(c) }"


def assert_lifts(data, source, **feeds):
    lifted = ort_convert.loads(data)
    onnx.checker.check_model(lifted, full_check=True)
    np.testing.assert_allclose(run(lifted, **feeds), run(source, **feeds), atol=1e-5)
    return lifted


def test_fused_nodes_stay_and_opsets_are_trimmed():
    source = model(CONV, w=floats(3, 2, 3, 3))
    lifted = assert_lifts(written_by_runtime(source, optimize=True), source, x=floats(1, 2, 5, 5))
    assert [opset.domain for opset in lifted.opset_import] == ["", "com.microsoft"]
    report = ort_convert.to_onnx("theirs.ort")
    assert not report.exact
    assert "graph names" in report.warnings[0]
    assert "com.microsoft.FusedConv" in report.warnings[1]


def test_nodes_in_any_order_with_gaps_in_their_indices():
    stored = tables(written_by_runtime(branching()))
    stored.graph.nodes[0].number, stored.graph.nodes[1].number = 40, 7
    lifted = assert_lifts(rebuilt(stored), branching(), c=True, x=floats(2))
    assert [node.name for node in lifted.graph.node] == ["double", "choose"]


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_old_format_versions_lift_and_can_be_renewed(version):
    stored = tables(written_by_runtime(branching()))
    stored.format_version, stored.resolver, stored.model_version = version, {}, 2**63 - 1
    assert assert_lifts(rebuilt(wire(stored)), branching(), c=False, x=floats(2)).model_version == 0
    assert "Minimal builds do not load" in ort_convert.validate(rebuilt(stored)).warnings[0]
    renewed = ort_convert.dumps(rebuilt(stored), optimize=None)
    assert tables(renewed).format_version == 5
    np.testing.assert_equal(run(renewed, c=False, x=floats(2)), [-floats(2)])


def test_ir_3_with_new_initializers_keeps_its_constants_constant():
    text = (
        "g (float[2] x, float[2] w) => (float[2] y) { k = Constant<value = float[1] {2}>() "
        "h = Mul(x, k) y = Add(h, w) }"
    )
    source = model(text, 8, 3, w=floats(2))
    assert_lifts(written_by_runtime(source), source, x=floats(2))
    lifted = assert_lifts(
        ort_convert.dumps(source, supplement=False, optimize=None), source, x=floats(2)
    )
    assert (lifted.ir_version, [value.name for value in lifted.graph.input]) == (4, ["x"])


def test_layer_normalization_under_an_opset_that_lacks_it():
    source = model(
        "g (float[2, 4] x) => (float[2, 4] y) { y = LayerNormalization(x, w) }", 12, w=floats(4)
    )
    assert_lifts(written_by_runtime(source), source, x=floats(2, 4))


@pytest.mark.parametrize("opset", [9, 17])
def test_sparse_initializers_with_narrowed_indices(opset):
    source = model("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, s) }", opset)
    parts = (
        helper.make_tensor("s", 1, [2], [4.0, 5.0]),
        helper.make_tensor("", 7, [2, 2], [0, 1, 1, 2]),
    )
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    for data in (
        written_by_runtime(source),
        ort_convert.dumps(source, supplement=False, optimize=None),
    ):
        assert_lifts(data, source, x=floats(2, 3))


def test_a_node_output_that_repeats_an_outer_name_is_renamed_but_an_initializer_is_not():
    stored = tables(written_by_runtime(branching()))
    (attribute,) = (
        a for a in stored.graph.nodes[1].operation.attributes if a.name == "else_branch"
    )
    attribute.value = renamed(attribute.value, lambda name: "d" if name == "b" else name)
    attribute.value.initializers.append(Tensor("c", 9, (), b"\1"))
    lifted = assert_lifts(rebuilt(wire(stored)), branching(), c=False, x=floats(2))
    assert (
        helper.get_node_attr_value(lifted.graph.node[1], "else_branch").initializer[0].name == "c"
    )


def test_an_output_without_a_shape_gets_one_or_a_warning():
    source = model("g (float[2] x, float[] z) => (float[] y, float[] u) { y = Neg(x) u = Neg(z) }")
    ort_convert.to_ort(source, "m.ort", supplement=False, optimize=None)
    warnings = ort_convert.to_onnx("m.ort").warnings
    assert [w.split('"')[1] for w in warnings if "rank" in w] == ["z", "u"]
    assert onnx.load("m.onnx").graph.output[0].type.tensor_type.shape.dim[0].dim_value == 2


def test_portable_restores_a_source_that_is_standard_already():
    Path("m.ort").write_bytes(ort_convert.dumps(linear(), optimize=None))
    assert ort_convert.to_onnx("m.ort", portable=True).exact


@given(strategies.model_protos())
def test_any_plain_file_of_ours_lifts_to_a_model_that_computes_the_same(source):
    data = ort_convert.dumps(source, supplement=False, optimize=None)
    session(data)
    lifted = ort_convert.loads(data)
    if b"\xff\xfe\xfd" not in data:  # Names stay as they are, and the checker wants UTF-8.
        onnx.checker.check_model(lifted, full_check=True)
        feeds = {"x": floats(3), "flag": True}
        np.testing.assert_equal(run(lifted, **feeds), run(data, **feeds))
