"""What keeps a file from older releases, minimal builds and other CPUs."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import ort_convert
from ort_convert import UnsupportedModelError
from tests.support import (
    assert_converts,
    floats,
    has,
    model,
    needs,
    rebuilt,
    run,
    save,
    tables,
    written_by_runtime,
)

QUANTIZATION = {"s": np.float32(0.1), "t": np.float32(1 / 256), "z": np.uint8(0)}


def attribute_names(data):
    return {a.name for a in tables(data).graph.nodes[0].operation.attributes}


def tree(dtype, **numbers):
    numbers = {
        "nodes_values": [0.5, 0, 0],
        "target_weights": [1, 2],
        "base_values": [100],
    } | numbers
    node = helper.make_node(
        "TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=1,
        nodes_falsenodeids=[2, 0, 0], nodes_featureids=[0, 0, 0], nodes_nodeids=[0, 1, 2],
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_treeids=[0, 0, 0],
        nodes_truenodeids=[1, 0, 0], target_ids=[0, 0], target_nodeids=[1, 2],
        target_treeids=[0, 0],
        **{f"{k}_as_tensor": numpy_helper.from_array(dtype(v)) for k, v in numbers.items()},
    )  # fmt: skip
    name = "float" if dtype is np.float32 else "double"
    source = model(f"g ({name}[2, 1] x) => (float[2, 1] y) {{ }}")
    source.graph.node.append(node)
    return source


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_trees_tensors_become_lists(dtype):
    assert_converts(tree(dtype), x=dtype([[0], [1]]))
    report = ort_convert.to_ort(tree(dtype), "m.ort", optimize=None)
    assert not any(
        name.endswith("_as_tensor")
        for name in attribute_names(ort_convert.dumps("m.ort", optimize=None))
    )
    assert (run("m.ort", x=dtype([[0], [1]]))[0].tolist(), report.warnings) == ([[101], [102]], ())


def test_a_tree_that_needs_doubles_needs_a_full_build():
    source = tree(np.float64, nodes_values=[0.1, 0, 0])
    assert_converts(source, x=np.float64([[0.1], [0.100000001]]))
    (warning,) = ort_convert.to_ort(source, "m.ort", optimize=None).warnings
    assert "needs a full build" in warning
    assert "nodes_values_as_tensor" in warning
    assert ort_convert.validate("m.ort").warnings == (warning,)


@pytest.mark.parametrize(
    ("node", "opset", "is_training"),
    [
        ("y, m, v = BatchNormalization<training_mode = 1>", 15, True),
        ("y, m, v, a, b = BatchNormalization", 9, True),
        ("y = BatchNormalization", 15, False),
    ],
)
def test_training_mode_needs_a_full_build(node, opset, is_training):
    text = f"g (float[2, 2] x) => (float[2, 2] y) {{ {node}(x, w, w, w, w) }}"
    warnings = ort_convert.to_ort(model(text, opset, w=floats(2)), "m.ort", optimize=None).warnings
    assert ["needs a full build" in warning for warning in warnings] == [True] * is_training


def test_operators_that_a_minimal_build_lacks():
    text = "g (float[1, 32] x) => (float[1, 1] y) { y = com.microsoft.MatMulFpQ4(x, w, s) }"
    packed = model(text, w=np.zeros(21, np.uint8), s=np.int64([32, 1]))
    ensemble = model("""g (float[1, 1] x) => (float[1, 1] y) { y = ai.onnx.ml.TreeEnsemble<
        n_targets = 1, tree_roots = [0], nodes_modes = uint8[1] {0}, nodes_featureids = [0],
        nodes_splits = float[1] {0}, nodes_truenodeids = [0], nodes_trueleafs = [1],
        nodes_falsenodeids = [1], nodes_falseleafs = [1], leaf_targetids = [0, 0],
        leaf_weights = float[2] {1, 2}>(x) }""")
    ensemble.opset_import[2].version = 5
    for source in (packed, ensemble):
        (warning,) = ort_convert.to_ort(source, "m.ort", optimize=None).warnings
        assert f"minimal one has no {source.graph.node[0].op_type}" in warning


def test_the_inverse_of_a_one_sided_transform_came_late():
    needs("the shapes of this transform", onnx="1.24")
    text = "g (float[1, 5, 2] x) => (float[?, ?, ?] y) { y = DFT<inverse = 1, onesided = 1>(x) }"
    assert ort_convert.to_ort(model(text), "m.ort", optimize=None).oldest_runtime == "1.27"
    with pytest.raises(UnsupportedModelError, match=r"inverse and onesided\. Target release 1.27"):
        ort_convert.dumps(model(text), runtime_version="1.24", optimize=None)


def test_a_custom_operator_is_found_at_any_start_version():
    source = model("g (float x) => (float y) { y = local.Op(x) }")
    source.opset_import[3].version = 2
    stored = tables(ort_convert.dumps(source, allow_unsupported=True, optimize=None))
    assert list(stored.resolver) == ["local:Op:1", "local:Op:2"]
    assert stored.graph.nodes[0].operation.since_version == 1


def packed_product(extra=""):
    node = f"com.microsoft.MatMulNBits<K = 32, N = 8, bits = 4, block_size = 32{extra}>"
    text = f"g (float[1, 32] x) => (float[1, 8] y) {{ y = {node}(x, w, s) }}"
    return model(text, w=np.arange(128, dtype=np.uint8).reshape(8, 1, 16), s=floats(8))


@pytest.mark.parametrize("extra", ["", ", weight_prepacked = 0"])
@pytest.mark.parametrize(
    "options", [{"optimize": None}, {"optimize": "cpu", "runtime_version": "1.20"}]
)
def test_a_default_that_came_later_is_left_out(extra, options):
    if extra and options["optimize"]:
        needs("the attribute in the source", onnxruntime="1.28")
    report = ort_convert.to_ort(packed_product(extra), "m.ort", **options)
    assert report.oldest_runtime == "1.17"
    assert "weight_prepacked" not in attribute_names(Path("m.ort").read_bytes())
    x = floats(1, 32)
    np.testing.assert_equal(run("m.ort", x=x), run(packed_product(), x=x))


def test_a_late_attribute_in_use_is_named():
    with pytest.raises(UnsupportedModelError, match=r'no attribute "weight_prepacked"\. Target'):
        ort_convert.dumps(
            packed_product(", weight_prepacked = 1"), runtime_version="1.20", optimize=None
        )


def test_an_unused_default_opset_keeps_no_release_out():
    text = "g (float[2] x) => (float[2] y) { y = ai.onnx.ml.Binarizer(x) }"
    opset = 24 if has(onnxruntime="1.24") else 21
    for options in ({"optimize": None}, {"optimize": "cpu"}):
        report = ort_convert.to_ort(model(text, opset), "m.ort", runtime_version="1.15", **options)
        assert report.oldest_runtime == "1.15"


def test_saved_fusions_count_towards_the_oldest_release():
    needs("the fusion that it saves", onnxruntime="1.32")
    text = """g (uint8[1, 8] x) => (uint8[1, 8] y) {
        d = DequantizeLinear(x, s, z) p = Softmax(d) y = QuantizeLinear(p, t, z) }"""
    source = model(text, **QUANTIZATION)
    written_by_runtime(source, saves_fusions=True)
    assert ort_convert.to_ort("theirs.ort", "m.ort", optimize=None).oldest_runtime == "1.32"
    assert not ort_convert.validate("m.ort", runtime_version="1.20").ok
    report = ort_convert.to_ort("theirs.ort", "m.ort", runtime_version="1.20", optimize=None)
    assert (report.oldest_runtime, "1.20 lacks it" in report.warnings[0]) == ("1.15", True)
    assert tables(Path("m.ort").read_bytes()).graph.saved_optimizations == []


@pytest.mark.parametrize(
    "body",
    [
        "(float[2, 2] y) { q = DequantizeLinear(x, t, z) y = MatMul(d, q)",
        "(uint8[2, 1] y, uint8[2, 1] w) { a, b = Split<axis = 1>(d) y = QuantizeLinear(a, s, z) "
        "w = QuantizeLinear(b, s, z)",
    ],
)
def test_a_fusion_that_fails_on_replay_is_dropped(body):
    text = f"g (uint8[2, 2] x) => {body} d = DequantizeLinear(x, s, z) }}"
    written_by_runtime(str(save(model(text, **QUANTIZATION))), saves_fusions=True)
    assert (
        "fails to replay it" in ort_convert.to_ort("theirs.ort", "m.ort", optimize=None).warnings[0]
    )
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.enable_saved_runtime_optimizations", "1")
    x = np.uint8([[1, 2], [3, 4]])
    replayed = onnxruntime.InferenceSession("m.ort", options)
    np.testing.assert_allclose(replayed.run(None, {"x": x}), run("model.onnx", x=x), rtol=1e-6)


def test_a_signed_product_that_fails_on_replay_is_dropped_for_arm():
    text = """g (int8[2, 2] x) => (float[2, 2] y) {
        d = DequantizeLinear(x, s, z) v = DequantizeLinear(w, s, z) y = MatMul(d, v) }"""
    source = save(model(text, w=np.int8([[1, -2], [3, 4]]), s=np.float32(0.1), z=np.int8(0)))
    written_by_runtime(str(source), saves_fusions=True, is_arm=True)
    (warning,) = ort_convert.to_ort(
        "theirs.ort", "model.ort", target_platform="arm", optimize=None
    ).warnings
    assert "fails to replay it" in warning
    assert ort_convert.verify(source, "model.ort", run=True).ok


def test_a_version_too_new_for_its_opset_is_repaired():
    text = "g (float[4] x) => (float[2, 2] y) { y = Reshape(x, s) }"
    stored = tables(
        ort_convert.dumps(model(text, 14, s=np.int64([2, 2])), supplement=False, optimize=None)
    )
    stored.opsets[""] = 13
    assert "since_version should be 13" in ort_convert.validate(rebuilt(stored)).problems[0].message
    repaired = ort_convert.dumps(rebuilt(stored), optimize=None)
    assert ort_convert.validate(repaired).ok
    assert run(repaired, x=floats(4))[0].shape == (2, 2)


def test_a_version_that_means_something_else_is_not():
    source = model("g (float[2, 2, 2] x) => (float[2, 2, 2] y) { y = Softmax<axis = 1>(x) }", 13)
    stored = tables(ort_convert.dumps(source, supplement=False, optimize=None))
    stored.opsets[""] = 12
    with pytest.raises(ort_convert.InvalidModelError, match="from its ONNX source"):
        ort_convert.dumps(rebuilt(stored), optimize=None)
    assert all("`to-ort`" not in p.message for p in ort_convert.validate(rebuilt(stored)).problems)


def test_validate_goes_by_the_name_as_the_runtime_does():
    onnx.save(packed_product(), "m.ort", "protobuf")
    Path("m.onnx").write_bytes(ort_convert.dumps(packed_product(), optimize=None))
    for name in ("m.ort", "m.onnx"):
        (problem,) = ort_convert.validate(name).problems
        assert "by its name. Rename it" in problem.message


def test_nchwc_nodes_are_named():
    text = "g (float[1, 16, 2, 2] x) => (float[1, 16, 1, 1] y) { y = GlobalMaxPool(x) }"
    source = model(text)
    source.graph.node[0].domain = "com.microsoft.nchwc"
    source.opset_import.add(domain="com.microsoft.nchwc", version=1)
    assert "NCHWc" in ort_convert.validate(ort_convert.dumps(source, optimize=None)).warnings[0]


@pytest.mark.parametrize(
    "value",
    [
        {"value": numpy_helper.from_array(np.zeros(1 << 18, np.float32))},
        {"value_floats": [1.0] * (1 << 18)},
        {"value_string": "x" * (1 << 20)},
    ],
)
def test_we_read_a_large_constant_that_many_calls_share(cli, value):
    calls = " ".join(f"v{n + 1} = local.f(v{n})" for n in range(128))
    source = model(
        f"""g (int64 v0) => (int64 v128) {{ {calls} }}
        <domain: "local", opset_import: ["": 17]> f (a) => (b) {{ n = Size(c) b = Add(a, n) }}"""
    )
    source.functions[0].node.insert(0, helper.make_node("Constant", [], ["c"], **value))
    assert ort_convert.to_ort(source, "m.ort", optimize=None).output_bytes < 3 << 20
    assert [cli(verb, "m.ort")[0] for verb in ("validate", "inspect", "strip")] == [0, 0, 0]
