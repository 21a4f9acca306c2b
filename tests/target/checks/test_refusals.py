"""What would fail on the device is refused here, with its place, its cause and a remedy."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper

import ort_convert
from ort_convert import InvalidModelError, UnsupportedModelError
from ort_convert.formats.storage.ort_file import read_ort
from ort_convert.graph.streams.source import Source
from ort_convert.target.checks import limits
from tests.support import (
    assert_converts,
    branching,
    floats,
    linear,
    model,
    needs,
    run,
    save,
    session,
    tables,
)

RECURSIVE = '<domain: "local", opset_import: ["local": 1]> f (p) => (q) { q = local.f(p) }'
PLAIN = "g (float[2] x) => (float[2] y)"
CASES = [
    (
        UnsupportedModelError,
        "g (bfloat16[2] x) => (bfloat16[2] y) { [act] y = Pow(x, x) }",
        (
            r'node\[0\] "act": .* no CPU kernel for Pow \(version 15\) as \(bfloat16, '
            r"bfloat16\).*--allow-unsupported"
        ),
    ),
    (
        UnsupportedModelError,
        "g () => (float16[2] y) { y = RandomNormal<dtype = 10, shape = [2]>() }",
        "no CPU kernel for RandomNormal",
    ),
    (
        UnsupportedModelError,
        "g (optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }",
        r'input\[0\] "x": .* no optional types',
    ),
    (
        UnsupportedModelError,
        f"{PLAIN} {{ o = Optional(x) y = OptionalGetElement(o) }}",
        r"node\[0\]: .* no optional types",
    ),
    (
        UnsupportedModelError,
        f"{PLAIN} {{ y = local.Mine(x) }}",
        "no operator local.Mine.*--custom-op-library",
    ),
    (InvalidModelError, f"{PLAIN} {{ y = Neg(z) }}", 'reads "z", which nothing defines'),
    (InvalidModelError, f"{PLAIN} {{ y = Neg(x) y = Abs(x) }}", r'node\[1\]: "y" is defined twice'),
    (
        InvalidModelError,
        f"{PLAIN} {{ y = Neg(b) a = Add(x, b) b = Neg(a) }}",
        r"node\[2\]: is part of a cycle",
    ),
    (
        InvalidModelError,
        "g (bool c, float[2] x) => (float[2] y) { y = If(c) <then_branch = t () => (float[2] a) "
        "{ a = Add(x) }, else_branch = e () => (float[2] b) { b = Neg(x) }> }",
        r'^graph.node\[0\] › attribute "then_branch" › graph.node\[0\]: Add',
    ),
    (InvalidModelError, f"{PLAIN} {{ y = Add(x) }}", "takes at least 2 inputs, not 1"),
    (InvalidModelError, f"{PLAIN} {{ y = Neg<axis = 1>(x) }}", 'has no attribute "axis"'),
    (InvalidModelError, f"{PLAIN} {{ y = Cast(x) }}", 'needs the attribute "to"'),
    (
        InvalidModelError,
        f"{PLAIN} {{ y = Elu<alpha = [1]>(x) }}",
        'needs FLOAT for the attribute "alpha", not INTS',
    ),
    (
        InvalidModelError,
        f"{PLAIN} {{ y = Cast<to = 7>(x) }}",
        r'output\[0\] "y": it is declared as tensor\(float\), but is tensor\(int64\)',
    ),
    (
        InvalidModelError,
        "g (float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }",
        "Add does not fit its inputs",
    ),
    (
        InvalidModelError,
        "g (float[2] x, double[2] z) => (float[2] y) { y = Add(x, z) }",
        "to match its other inputs",
    ),
    (InvalidModelError, f"{PLAIN} {{ y = local.f(x) }} {RECURSIVE}", '"f" calls itself'),
    (
        InvalidModelError,
        (
            "g (float[1, 2, 4] x, float[4, 12] w) => (float[1, 2, 4] y) { "
            "y = com.microsoft.Attention<num_heads = 3>(x, w) }"
        ),
        "hidden size of 4 into 3 heads",
    ),
    (
        InvalidModelError,
        "g (float[2, 4] x, float[4, 12] w) => (float[2, 4] y) "
        "{ y = com.microsoft.Attention<num_heads = 2>(x, w) }",
        "needs an input of rank 3, not 2",
    ),
    (
        InvalidModelError,
        "g (float[2, 4] x) => (float[2, 4] y) { y = com.microsoft.FusedMatMul(x, x) }",
        "cannot multiply 4 columns by 2 rows",
    ),
    (
        InvalidModelError,
        "g (float[2, 8] x, uint8[4, 1, 16] w, float[4] s) => (float[2, 4] y) "
        "{ y = com.microsoft.MatMulNBits<K = 32, N = 4, block_size = 32>(x, w, s) }",
        "cannot multiply 8 columns by 32 rows",
    ),
]


@pytest.mark.parametrize(("error", "text", "message"), CASES)
def test_conversion_and_validation_refuse_alike(error, text, message):
    with pytest.raises(error, match=message) as raised:
        ort_convert.to_ort(model(text), "model.ort", optimize=None)
    assert os.listdir() == []
    problem = ort_convert.validate(model(text)).problems[0]
    assert f"{problem.place}: {problem.message}" == str(raised.value)


def test_allow_unsupported_writes_it_anyway():
    report = ort_convert.to_ort(
        model(CASES[0][1]), "model.ort", allow_unsupported=True, optimize=None
    )
    assert report.oldest_runtime is None
    assert ort_convert.load("model.ort") == model(CASES[0][1])


def test_allow_unsupported_writes_no_opset_or_type_that_does_not_exist():
    with pytest.raises(InvalidModelError, match="opset 0 does not exist"):
        ort_convert.dumps(
            model(f"{PLAIN} {{ y = Softmax(x) }}", 0), allow_unsupported=True, optimize=None
        )
    source = linear()
    source.graph.input.append(helper.make_tensor_value_info("spare", 64, [1]))
    with pytest.raises(InvalidModelError, match=r'"spare": tensor\(type 64\) is no type'):
        ort_convert.dumps(source, allow_unsupported=True, optimize=None)


def test_four_bit_initializers_point_to_the_optimiser():
    source = model("g (float s) => (float[2] y) { y = DequantizeLinear(w, s) }", 21, 10)
    source.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.INT4, [2], [1, -2]))
    with pytest.raises(
        UnsupportedModelError, match=r'initializer\[0\] "w": .* int4.*without --optimize none'
    ):
        ort_convert.dumps(source, allow_unsupported=True, optimize=None)
    assert run(ort_convert.dumps(source, optimize="cpu"), s=np.float32(2))[0].tolist() == [2, -4]
    unused = linear()
    unused.graph.initializer.append(
        helper.make_tensor("spare", onnx.TensorProto.INT4, [2], [1, -2])
    )
    assert tables(ort_convert.dumps(unused, optimize=None)).graph.constant_names == ["w"]
    assert ort_convert.loads(ort_convert.dumps(unused, optimize=None)) == unused


def test_complex_tensors_which_the_runtime_does_not_load():
    source = model("g () => (complex64[1] y) { y = Identity(w) }", w=np.complex64([1j]))
    with pytest.raises(UnsupportedModelError, match="complex64"):
        ort_convert.dumps(source, optimize=None)
    unused = linear()
    unused.graph.initializer.append(onnx.numpy_helper.from_array(np.complex64([1j]), "spare"))
    assert run(ort_convert.dumps(unused, optimize=None), x=floats(1, 16))


def nested_ifs(depth):
    def branch(level):
        name = f"v{level}"
        node = helper.make_node("Neg", ["x"], [name])
        if level:
            node = helper.make_node(
                "If", ["c"], [name], then_branch=branch(level - 1), else_branch=branch(0)
            )
        return helper.make_graph([node], name, [], [helper.make_tensor_value_info(name, 1, [2])])

    source = branching()
    inputs = list(source.graph.input)
    source.graph.CopyFrom(branch(depth))
    source.graph.input.extend(inputs)
    return source


def test_eighteen_nested_subgraphs_load_and_nineteen_are_refused():
    np.testing.assert_equal(
        run(ort_convert.dumps(nested_ifs(18), optimize=None), c=True, x=floats(2)), [-floats(2)]
    )
    with pytest.raises(UnsupportedModelError, match="nested more than 18 deep"):
        ort_convert.dumps(nested_ifs(19), optimize=None)


def chain(count):
    source = model(f"g (float[1, 2, 3, 4] v0) => (float[1, 2, 3, 4] v{count}) {{ v1 = Neg(v0) }}")
    source.graph.node.extend(
        helper.make_node("Neg", [f"v{n}"], [f"v{n + 1}"]) for n in range(1, count)
    )
    return source


def test_our_table_count_is_the_verifiers():
    for source in (branching(), linear(), chain(5), nested_ifs(3)):
        file = read_ort(Source.of_bytes(ort_convert.dumps(source, optimize=None)))
        assert limits.table_count(file.model) == file.table_count
        assert limits.table_depth(file.model) == file.table_depth


def test_shapes_are_dropped_before_a_large_graph_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLES", 1000)
    assert ort_convert.to_ort(chain(60), "m.ort", optimize=None).warnings == ()
    assert "left out" in ort_convert.to_ort(chain(150), "m.ort", optimize=None).warnings[0]
    types = tables(ort_convert.dumps(chain(150), optimize=None)).graph.types
    assert (types["v0"].shape, types["v1"].shape) == ((1, 2, 3, 4), None)
    with pytest.raises(UnsupportedModelError, match="verifier stops at 1,000"):
        ort_convert.dumps(chain(250), optimize=None)


def test_two_gibibytes_are_refused_before_any_copy(monkeypatch):
    source = model("g (int64 i) => (uint8 y) { y = Gather(w, i) }")
    tensor = source.graph.initializer.add(name="w", data_type=2, dims=[2**31], data_location=1)
    tensor.external_data.add(key="location", value="w.bin")
    with open("w.bin", "wb") as sparse_file:
        sparse_file.truncate(2**31)
    monkeypatch.delattr("ort_convert.formats.storage.atomic.Staging.create")
    with pytest.raises(UnsupportedModelError, match="ends at 2 GiB"):
        ort_convert.to_ort(save(source), optimize=None)


@pytest.mark.parametrize(
    ("text", "opset", "oldest", "version"),
    [
        (f"{PLAIN} {{ y = Relu(x) }}", 13, "1.15", 5),
        (f"{PLAIN} {{ y = Relu(x) }}", 20, "1.17", 5),
        (f"{PLAIN} {{ y = Relu(x) }}", 23, "1.23", 5),
        (f"{PLAIN} {{ h = Cast<to = 17>(x) y = Cast<to = 1>(h) }}", 19, "1.16", 6),
    ],
)
def test_oldest_release_and_format_label(text, opset, oldest, version):
    if opset == 23:
        needs("opset 23", onnx="1.18")
    report = ort_convert.to_ort(model(text, opset), "m.ort", runtime_version=oldest, optimize=None)
    assert (report.oldest_runtime, report.format_version) == (oldest, version)
    assert ort_convert.to_ort(model(text, opset), "m.ort", optimize=None).oldest_runtime == oldest
    if oldest != "1.15":
        with pytest.raises(UnsupportedModelError, match=f"1.15 lacks .*Target release {oldest} or"):
            ort_convert.dumps(model(text, opset), runtime_version="1.15", optimize=None)


def test_a_release_that_lacks_the_operator_or_is_unknown():
    source = model(
        "g (float[2, 32] x, uint8[4, 1, 16] w, float[4] s) => (float[2, 4] y) { "
        "y = com.microsoft.MatMulNBits<K = 32, N = 4, bits = 4, block_size = 32>(x, w, s) }"
    )
    with pytest.raises(
        UnsupportedModelError, match=r"1.15 has no CPU kernel for com.microsoft.MatMulNBits"
    ):
        ort_convert.dumps(source, runtime_version="1.15", optimize=None)
    with pytest.raises(ValueError, match=r"give one from 1.15 to 1.32"):
        ort_convert.dumps(source, runtime_version="1.9", optimize=None)


def test_custom_operators():
    from onnxruntime_extensions import get_library_path

    library = get_library_path()
    source = model(
        "g (float[2] x) => (float[2] y) { n, p = ai.onnx.contrib.NegPos(x) y = Sub(p, n) }"
    )
    source.opset_import.add(domain="ai.onnx.contrib", version=1)
    with pytest.raises(UnsupportedModelError, match=r'type of "n".* is not known.*value_info'):
        ort_convert.dumps(source, allow_unsupported=True, optimize=None)
    learnt = ort_convert.dumps(source, custom_op_library=library, optimize=None)
    source.graph.value_info.extend(helper.make_tensor_value_info(name, 1, None) for name in "np")
    for data in (learnt, ort_convert.dumps(source, allow_unsupported=True, optimize=None)):
        assert session(data, library=library).run(None, {"x": np.float32([-1, 2])})[0].tolist() == [
            1,
            2,
        ]
        assert {"Input0", "Output1", "T0"} <= tables(data).resolver[
            "ai.onnx.contrib:NegPos:1"
        ].keys()


def test_an_old_if_with_unequal_branches_loads_or_is_refused():
    def branches(other):
        text = f"""g (bool c, float[2] x) => (float[] y) {{
            s = Shape(x)
            t = Concat<axis = 0>(s, one)
            y = If(c) <
                then_branch = p () => (float[] a) {{ a = Relu(x) }},
                else_branch = q () => (float[] b) {{ b = {other} }}
            >
        }}"""
        return model(text, 10, one=[1])

    assert_converts(branches("Reshape(x, t)"), c=False, x=np.ones(2, "f"))
    with pytest.raises(InvalidModelError, match="from opset 11"):
        ort_convert.dumps(branches("Unsqueeze<axes = [0]>(x)"), optimize=None)
