import json
import random
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.tools.mobile_helpers import usability_checker

import ort_convert
from ort_convert.target.providers.history import listed
from ort_convert.target.providers.remedies import RemedyFinder
from ort_convert.target.providers.values import GraphValues
from scripts.generate.provider_operators import TABLES, gather
from tests.support import branching, floats, linear, model, needs, rebuilt, save, tables

PROGRAM, NETWORK, NNAPI = PROVIDERS = tuple(TABLES)
WEIGHTS = {
    "w": floats(4, 4, 1, 1),
    "line": floats(4, 4, 1),
    "m": floats(8, 8),
    "zero": np.float32(0),
    "six": np.float32(6),
    "half": np.float32(0.5),
    "flat": np.array([1, -1]),
    "twice": np.float32([1, 1, 2, 2]),
    "odd": np.float32([1, 1, 1.5, 1.5]),
    "channels": np.array([0, 1, 0, 0, 0, 1, 0, 0]),
    "parts": np.array([1, 3]),
}
FLOOR = 'nearest_mode="floor", coordinate_transformation_mode="asymmetric"'
IMAGE = "float[1,4,8,8]"
# The input, the nodes, and a part of each provider's reason, or None where it takes them all.
CONDITIONS = [
    (IMAGE, "y = Conv(x, w)", None, None, None),
    (IMAGE, "y = Conv(x, x)", None, "weights must be constant", "weights must be constant"),
    ("float[1,4,8]", "y = Conv(x, line)", None, None, "rank 4, not 3"),
    (IMAGE, "y = MatMul(x, m)", None, "rank 2, not 4", "same rank"),
    ("float[8,8]", "y = Gemm<alpha=2.0>(x, m)", *["alpha must be 1.0"] * 3),
    (IMAGE, "y = Clip(x, zero, six)", None, None, None),
    (IMAGE, "y = Clip(x, half, six)", None, None, "0 and 6"),
    (IMAGE, "y = Concat<axis=2>(x, x)", None, "channels", None),
    (IMAGE, "y = MaxPool<kernel_shape=[3,3], ceil_mode=1>(x)", None, "ceil_mode", "ceil_mode"),
    (IMAGE, "y = Reshape(x, flat)", "too little", "too little", "alone"),
    (IMAGE, f"y = Resize<{FLOOR}>(x, , twice)", None, None, None),
    (IMAGE, f"y = Resize<{FLOOR}>(x, , odd)", "whole factors", "whole factors", None),
    (IMAGE, "y = Resize(x, , twice)", *["nearest_mode must be floor"] * 3),
    (IMAGE, "y = Pad(x, channels, zero)", None, "last two axes", None),
    (IMAGE, "y, z = Split<axis=1>(x, parts)", None, None, "equal"),
    (IMAGE, "y = Erf(x)", None, "lacks", "lacks"),
    ("float16[4]", "y = Add(x, x)", None, "not float16", "not float16"),
    ("int64[4]", "y = Add(x, x)", None, "not int64", "not int64"),
    ("float[20000]", "y = Relu(x)", None, None, None),
    ("float[1,1,1,1,2]", "y = Add(x, x)", None, None, "not 5"),
    ("float[N,4]", "y = Relu(x)", None, None, "open size"),
    ("float[N,4]", "y = Softmax(x)", None, None, "open size"),
    ("uint8[2,2]", "y = Transpose(x)", "not uint8", "not uint8", "in its partition"),
]


def graph(inputs, nodes, opset=17, **weights):
    source = model(f"g ({inputs}) => (float y) {{ {nodes} }}", opset, **weights)
    source.graph.output[0].ClearField("type")
    return source


def estimate(source, provider, optimize=None, **sizes):
    summary = ort_convert.inspect(source, provider=provider, optimize=optimize, **sizes)
    assert summary.provider_error is None
    found = summary.provider
    assert (
        found.supported_node_count + sum(r.node_count for r in found.refusals) == found.node_count
    )
    return found


@pytest.mark.parametrize("case", CONDITIONS, ids=lambda case: f"{case[0]} {case[1]}")
def test_conditions(case):
    given, nodes, *reasons = case
    source = graph(f"{given} x", nodes, **WEIGHTS)
    stored = ort_convert.dumps(source, allow_unsupported=True, optimize=None)
    for provider, expected in zip(PROVIDERS, reasons, strict=True):
        found = estimate(source, provider)
        if "float16" not in given:  # For a provider that lacks it, the source gets casts.
            assert found == estimate(stored, provider)
        found = estimate(stored, provider)
        assert [expected in r.reason for r in found.refusals] == [True] * bool(expected), provider


def test_the_lists_are_those_of_the_wheel():
    needs("the lists that we ship", onnxruntime=listed()["release"])
    assert listed() == gather()


@pytest.mark.parametrize("seed", range(8))
def test_partitions_equal_those_of_the_official_checker(seed):
    needs("the lists that we ship", onnxruntime=listed()["release"])
    draw, names, lines = random.Random(seed), ["x"], []
    for number in range(40):
        op_type = draw.choice(["Add", "Mul", "Relu", "Tanh", "Erf", "Abs", "Sign"])
        inputs = draw.choices(names[-5:], k=1 + (op_type in ("Add", "Mul")))
        lines.append(f"v{number} = {op_type}({', '.join(inputs)})")
        names.append(f"v{number}")
    source = graph("float[2,3] x", "\n".join([*lines, "y = Relu(v39)"]))
    inferred = onnx.shape_inference.infer_shapes(source)
    for provider in PROVIDERS:
        if provider == NNAPI:
            theirs = usability_checker.check_nnapi_partitions(inferred, True)
        else:
            theirs = usability_checker.check_coreml_partitions(inferred, True, TABLES[provider])
        sizes = [part.node_count for part in estimate(source, provider).partitions]
        assert sizes == list(map(len, theirs.supported_groups))
        assert len(sizes) > 1


def quantized(middle, element=np.uint8, weight_zero=0):
    nodes = f"""q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  {middle}
        r = QuantizeLinear(b, s, z)  y = DequantizeLinear(r, s, z)"""
    weights = {"k": np.ones((4, 4, 1, 1), np.int8), "kz": np.int8(weight_zero)}
    return graph(f"{IMAGE} x", nodes, s=np.float32(0.1), z=element(0), **weights)


def test_nnapi_takes_or_leaves_a_quantised_group_whole():
    conv = "w = DequantizeLinear(k, s, kz)  b = Conv(a, w)"
    found = estimate(quantized(conv), NNAPI)
    assert (found.supported_node_count, len(found.partitions), found.multiply_add_share) == (
        6,
        1,
        1,
    )
    rectified = conv.replace("b =", "c =") + " b = Relu(c)"
    assert estimate(quantized(rectified), NNAPI).supported_node_count == 7
    for source, op_type, count, reason in (
        (quantized(conv, weight_zero=1), "Conv", 4, "zero point 0"),
        (quantized(conv, np.int8), "Conv", 4, "uint8, not int8"),
        (quantized("b = Tanh(a)"), "Tanh", 3, "no quantised form"),
        (quantized("b = Softmax(a)"), "Softmax", 3, "1/256"),
    ):
        refusal = estimate(source, NNAPI).refusals[0]
        assert (refusal.op_type, refusal.node_count) == (op_type, count)
        assert reason in refusal.reason


@pytest.mark.parametrize(
    ("inputs", "nodes", "remedy"),
    [
        ("float[N,4] x, float[M] other", "y = Relu(x)", "--dim N=N"),
        ("float[N] x, float[M] z", "c = Concat<axis=0>(x, z) y = Relu(c)", "--dim M=N --dim N=N"),
        ("float[?,4] x", "y = Relu(x)", "--shape x=N,4"),
        ("float[] x", "y = Relu(x)", "--shape x=N,..."),
        ("float[N] x", "i = NonZero(x) c = Cast<to=1>(i) y = Relu(c)", None),
        ("float[N] x, int64[2] n", "r = Reshape(x, n) y = Relu(r)", None),
        ("float[N] x, int64[1] n", "s = Neg(n) r = ConstantOfShape(s) y = Relu(r)", None),
        ("float[N] x", "s = Shape(x) r = ConstantOfShape(s) y = Relu(r)", "--dim N=N"),
        ("float[N,M] x", "t = ReduceMax<axes=[0], keepdims=0>(x) y = Relu(t)", "--dim M=N"),
    ],
)
def test_a_refusal_names_the_flags_that_fix_it(inputs, nodes, remedy):
    (refusal,) = (r for r in estimate(graph(inputs, nodes), NNAPI).refusals if r.op_type == "Relu")
    assert (refusal.kind, refusal.remedy) == ("shape", remedy)
    assert refusal.reason.endswith("depends on the data") == (remedy is None)
    assert refusal.first_node == "y"


def test_no_flag_helps_where_the_operator_or_the_data_is_the_cause():
    source = graph("float[2] x, int64[1] n", "e = Sign(x) y = Reshape(e, n)")
    source.graph.node[0].name = "first"
    found = {(r.reason, r.remedy, r.first_node) for r in estimate(source, PROGRAM).refusals}
    assert found == {
        ("the provider lacks the operator", None, "first"),
        ("its shape must be constant", None, "y"),
    }


@pytest.mark.parametrize("size", ["n{}", "?"])
def test_a_chain_of_open_sizes_takes_memory_by_its_length(size):
    length = 500
    inputs = ", ".join(f"float[{size.format(n)}] x{n}" for n in range(length))
    sums = " ".join(f"v{n} = Add(v{n - 1}, x{n})" for n in range(1, length))
    stored = ort_convert.dumps(
        graph(inputs, f"v0 = Neg(x0) {sums} y = Relu(v{length - 1})"), optimize=None
    )
    values = GraphValues(tables(stored))
    tracemalloc.start()
    RemedyFinder(values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * length
    (refusal,) = (r for r in estimate(stored, NNAPI).refusals if r.op_type == "Relu")
    assert refusal.remedy.count("--") == length


def test_a_computed_shape_points_to_the_optimiser():
    source = graph("float[N,4] x", "s = Shape(x) r = Relu(x) y = Reshape(r, s)")
    (refusal,) = estimate(source, PROGRAM).refusals
    assert refusal.remedy == "--dim N=N --optimize standard"
    stored = ort_convert.dumps(source, dims={"N": 2}, optimize="standard")
    assert estimate(stored, PROGRAM).refusals == ()


def test_nothing_in_a_subgraph_is_taken():
    found = estimate(branching(), NNAPI)
    assert (found.supported_node_count, found.node_count) == (1, 4)
    assert {r.op_type for r in found.refusals if "subgraph" in r.reason} == {"LeakyRelu", "Neg"}


def test_four_bit_weights_do_not_stop_the_estimate():
    nodes = "w = DequantizeLinear(q, s) y = MatMul(x, w)"
    source = graph("float[1,4] x", nodes, 21, q=np.ones((4, 4), ml_dtypes.int4), s=np.float32(1))
    assert estimate(source, PROGRAM).multiply_add_share == 1


def test_the_command(cli):
    save(linear())
    status, out, _ = cli("inspect", "model.onnx", "--provider", NNAPI)
    assert status == 0
    assert all(text in out for text in ("no device is asked", "0 of 2", "try --dim N=N"))
    sized = ("inspect", "model.onnx", "--provider", NNAPI, "--dim", "N=2")
    found = json.loads(cli(*sized, "--json")[1])["provider"]
    assert found["partitions"] == [{"node_count": 2, "multiply_adds": 512}]
    assert cli(*sized, "--graph")[1].count('partition 1", style=filled') == 2
    assert "filled" not in cli(*sized[:4], "--graph")[1]


def test_wrong_arguments_raise():
    with pytest.raises(ValueError, match="coreml-neuralnetwork"):
        ort_convert.inspect(linear(), provider="metal")
    with pytest.raises(ort_convert.ConvertError, match='no dimension "batch"'):
        ort_convert.inspect(linear(), dims={"batch": 1})
    with pytest.raises(ort_convert.ConvertError, match="sizes of an ORT file"):
        ort_convert.inspect(
            ort_convert.dumps(linear(), optimize=None), dims={"N": 1}, provider="coreml"
        )


def test_a_model_that_cannot_be_typed_gets_an_error_and_no_estimate(cli):
    source = graph("float[2] x", "h = custom.Unknown(x) y = Relu(h)")
    source.opset_import.append(helper.make_opsetid("custom", 1))
    summary = ort_convert.inspect(source, provider=PROGRAM)
    assert (summary.provider, summary.multiply_adds_exact) == (None, False)
    assert "custom.Unknown" in summary.provider_error
    assert cli("inspect", save(source), "--provider", PROGRAM)[0] == 1


def test_shapes_that_do_not_fit_are_a_reason():
    stored = tables(
        ort_convert.dumps(graph("float[1,4] x", "y, z = Split<axis=1>(x)"), optimize=None)
    )
    stored.graph.types["x"] = stored.graph.types["x"]._replace(shape=())
    (refusal,) = estimate(rebuilt(stored), NNAPI).refusals
    assert "do not fit" in refusal.reason


def test_the_estimate_is_of_the_file_that_to_ort_writes_for_a_provider():
    source = graph("float[2,4] x", "s = Shape(x) r = Relu(x) y = Reshape(r, s)")
    stored = ort_convert.dumps(source, allow_unsupported=True)
    found = [ort_convert.inspect(m, provider=PROGRAM).provider for m in (source, stored)]
    assert found[0] == found[1] != estimate(source, PROGRAM)
