"""Types that one kernel needs of another, in a build with type reduction."""

from pathlib import Path

import numpy as np
import pytest
from onnxruntime.tools.reduced_build_config_parser import parse_config

import ort_convert
from ort_convert.target.builds.borrowing import BORROWERS
from ort_convert.target.builds.kernel_types import has_kernel
from tests.support import model, save

GLOBAL = "!globally_allowed_types"
SCAN = """s, y = Scan<num_scan_inputs = 1, {0}, body = b (int16 p, {1}[] q) => (int16 r, {1}[] t) {{
    r = Identity(p) t = Identity(q) }}>(state, x)"""
QUANTIZED = "y = com.microsoft.QLinearSoftmax<axis = 1, opset = {}>(x, scale, zero, scale, zero)"
STACK = "s = SequenceConstruct(x, x) y = ConcatFromSequence<axis = 0>(s)"


def using(nodes, element="float", shape="[2, 3, 4, 5]", opset=17, name="model.onnx"):
    weights = {"state": np.int16(0), "scale": np.float32(1), "zero": np.uint8(0), "at": [0]}
    used = {key: value for key, value in weights.items() if f"{key}," in nodes}
    text = f"g ({element}{shape} x) => ({element}[] y) {{ {nodes} }}"
    return save(model(text, opset, **used), name)


def config(*lines, name="a.config"):
    Path(name).write_text("\n".join(lines))
    return name


def limiting(lender, *types):
    side = "outputs" if lender == "Multinomial" else "inputs"
    return f'ai.onnx;13;{lender}{{"{side}": {{"0": {list(types)}}}}}'.replace("'", '"')


def compiled(lender, *paths):
    """The types to which the build's own parser limits the lender, or None for no limit."""
    written = ort_convert.required_operators(paths, types=True).config
    _, limits = parse_config(config(written, name="all.config"), True)
    entries = limits.get_cpp_entries() if limits else []
    found = [entry for entry in entries if f" {lender}, " in entry]
    return set(found[0].removesuffix(");").split(", ")[4:]) if found else None


def missing(path, *lines):
    """With a build that has what the model needs by itself, and these lines."""
    own = ort_convert.required_operators(path, types=True).config
    return ort_convert.required_operators(path, check=config(own, *lines, name="b.config")).missing


@pytest.mark.parametrize(
    ("nodes", "options", "lender", "lent"),
    [
        ("y = Softmax<axis = 1>(x)", {}, "Transpose", "float"),
        ("y = Softmax<axis = 3>(x)", {"shape": "[]"}, "Transpose", "float"),
        ("y = LogSoftmax<axis = -3>(x)", {"element": "double"}, "Transpose", "double"),
        ("y = Hardmax<axis = 0>(x)", {}, "Transpose", "float"),
        ('y = Einsum<equation = "abcd->dcba">(x)', {"element": "int64"}, "Transpose", "int64_t"),
        ("y = MeanVarianceNormalization(x)", {}, "Transpose", "float"),
        (SCAN.format("scan_input_axes = [1]", "float"), {}, "Transpose", "float"),
        (
            SCAN.format("scan_output_axes = [1]", "string"),
            {"element": "string"},
            "Transpose",
            "std::string",
        ),
        (QUANTIZED.format(13), {"element": "uint8"}, "Transpose", "uint8_t"),
        (STACK, {"element": "bool"}, "Concat", "bool"),
        ("y = DynamicSlice(x, at, at)", {"element": "uint8", "opset": 9}, "Slice", "uint8_t"),
    ],
)
def test_a_borrowed_type_is_written_and_checked(nodes, options, lender, lent):
    source, limit = using(nodes, **options), limiting(lender, "int16_t")
    assert compiled(lender, source, config(limit)) == {"int16_t", lent}
    assert ort_convert.required_operators(source, check="all.config").missing == ()
    (lack,) = missing(source, limit)
    assert lack.startswith(f"type {lent} for ai.onnx;{lender} input 0, as ")


@pytest.mark.parametrize(
    ("nodes", "options", "lender", "listed"),
    [
        ("y = Softmax(x)", {"shape": "[]"}, "Transpose", "int16_t"),
        ("y = Softmax<axis = 3>(x)", {}, "Transpose", "int16_t"),
        ("y = Softmax<axis = 1>(x)", {"opset": 12}, "Transpose", "int16_t"),
        ("y = MeanVarianceNormalization<axes = [-1, 2]>(x)", {}, "Transpose", "int16_t"),
        (SCAN.format("scan_input_axes = [0]", "float"), {}, "Transpose", "int16_t"),
        (QUANTIZED.format(12), {"element": "uint8"}, "Transpose", "int16_t"),
        ("y = Softmax<axis = 1>(x)", {}, "Transpose", "int32_t"),  # It is as wide as float,
        (STACK, {}, "Concat", "int16_t"),  # and Concat always keeps it.
    ],
)
def test_nothing_is_added_that_the_kernel_does_without(nodes, options, lender, listed):
    source, limit = using(nodes, **options), limiting(lender, listed)
    assert (compiled(lender, source, config(limit)), missing(source, limit)) == ({listed}, ())


def test_a_lender_that_is_not_listed_has_all_types():
    source = using("y = Softmax<axis = 1>(x)")
    assert (compiled("Transpose", source), missing(source)) == (None, ())
    assert "Transpose" not in Path("all.config").read_text()


def test_one_model_borrows_from_a_kernel_that_it_or_another_limits():
    softmax, transpose = using("y = Softmax<axis = 1>(x)"), "y = Transpose(x)"
    both = using(
        "t = Transpose(x) f = Cast<to = 1>(t) s = Softmax<axis = 1>(f) y = Cast<to = 2>(s)",
        "uint8",
        name="both.onnx",
    )
    for paths in ([both], [softmax, using(transpose, "uint8", name="other.onnx")]):
        assert compiled("Transpose", *paths) == {"float", "uint8_t"}


@pytest.mark.parametrize(
    ("borrower", "lender", "listed", "merged"),
    [
        (limiting("Softmax", "double"), "Transpose", "bool", {"bool", "double"}),
        ("ai.onnx;13;Softmax", "Transpose", "bool", {"bool", "double", "float"}),
        ("ai.onnx;11;Softmax", "Transpose", "bool", {"bool"}),
        ("ai.onnx;16;Scan", "Transpose", "bool", None),
        ("com.microsoft;1;QLinearSoftmax", "Transpose", "Float8E5M2", {"Float8E5M2", "uint8_t"}),
        ("com.microsoft;1;Sampling", "Multinomial", "int64_t", {"int32_t", "int64_t"}),
    ],
)
def test_a_config_keeps_what_its_build_could_borrow(borrower, lender, listed, merged):
    first, limit = config(borrower, name="first.config"), limiting(lender, listed)
    assert compiled(lender, first, config(limit)) == merged
    assert bool(missing(first, limit)) == (merged != {listed})
    assert compiled(lender, config(borrower, limit)) == {listed}


def test_a_global_list_limits_a_lender_that_is_not_listed():
    source = using("y = Hardmax<axis = 1>(x)")
    lack = "type float for ai.onnx;Transpose input 0, as Hardmax borrows that kernel"
    for allowed, lacks in (("bool", (lack,)), ("uint32_t", ())):
        build = config(f"{GLOBAL};{allowed}", "ai.onnx;13;Hardmax")
        assert ort_convert.required_operators(source, check=build).missing == lacks


def test_every_borrower_is_an_operator_with_a_kernel():
    assert [o for o in BORROWERS if not (has_kernel(o, 9) or has_kernel(o, 13))] == []
