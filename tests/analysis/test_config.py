from pathlib import Path

import numpy as np
import pytest
from onnxruntime.tools.ort_format_model import create_config_from_models

import ort_convert
from tests.support import branching, linear, model, save, written_by_runtime

FLOAT, DOUBLE = '{"inputs": {"0": ["float"]}}', '{"inputs": {"0": ["double"]}}'
BOTH = '{"inputs": {"0": ["double", "float"]}}'


def lines(text):
    return [line for line in text.splitlines() if not line.startswith("#")]


def config(text, name="a.config"):
    Path(name).write_bytes(text.encode())
    return name


def merged(*texts, **options):
    paths = [config(text, f"{number}.config") for number, text in enumerate(texts)]
    return lines(ort_convert.required_operators(paths, **options).config)


@pytest.mark.parametrize("types", [False, True])
def test_the_same_lines_as_the_official_tool(types):
    text = """g (int64[3] i, float[2] v) => (int32[3, 2] y, float[3] z) {
        h = OneHot(i, depth, v) y = Cast<to = 6>(h) z = Gather(v, i) }"""
    for source in (model(text, depth=np.int32(2)), branching()):
        written_by_runtime(source)
        create_config_from_models([Path("theirs.ort")], Path("theirs.config"), types)
        ours = ort_convert.required_operators("theirs.ort", types=types).config
        assert lines(ours) == lines(Path("theirs.config").read_text())


def test_onnx_lists_what_our_file_needs():
    function = '<domain: "local", opset_import: ["": 17]> f (p) => (q) { q = Mul(p, p) }'
    save(
        model(
            "g (float16[2] x) => (float16[2] y) { k = Constant<value_int = 1>() y = local.f(x) }"
            + function
        )
    )
    expected = ["ai.onnx;13;Cast", "ai.onnx;14;Mul"]
    assert lines(ort_convert.required_operators(".").config) == expected


def test_merging_loses_no_type():
    assert merged(f"ai.onnx;13;Abs{FLOAT}", f"ai.onnx;6;Abs{DOUBLE}") == [
        f"ai.onnx;6;Abs{BOTH}",
        f"ai.onnx;13;Abs{BOTH}",
    ]
    assert merged(f"ai.onnx;13;Abs{FLOAT}\nai.onnx;13;Abs{DOUBLE}") == [f"ai.onnx;13;Abs{BOTH}"]
    assert merged(f"ai.onnx;13;Abs{FLOAT}", "ai.onnx;13;Abs", types=True) == ["ai.onnx;13;Abs"]


def test_opsets_on_one_line_do_not_share_later_operators():
    assert merged("ai.onnx;12,13;Add\nai.onnx;13;Mul") == ["ai.onnx;12;Add", "ai.onnx;13;Add,Mul"]


def test_directives():
    only = "!globally_allowed_types;{}\nai.onnx;13;Abs"
    assert (
        merged(only.format("float"), only.format("bool"))[0] == "!globally_allowed_types;bool,float"
    )
    assert merged(only.format("float"), "ai.onnx;13;Neg") == ["ai.onnx;13;Abs,Neg"]
    everything = "!no_ops_specified_means_all_ops_are_required"
    assert merged(everything, "ai.onnx;13;Neg") == [everything]


def test_configs_as_people_save_them():
    saved = f"\ufeff# ours\r\n\r\n  ai.onnx ; 13 , 14 ; Abs {FLOAT} , Neg,  # why\r\n\t\r\n"
    assert merged(saved) == merged(f"ai.onnx;13,14;Abs{FLOAT},Neg")


@pytest.mark.parametrize(
    "line",
    [
        "Add",
        ";13;Add",
        "ai.onnx;x;Add",
        "ai.onnx;13;Add{",
        'ai.onnx;13;Add{"inputs": 3}',
        'ai.onnx;13;Add{"inputs": {"0": "float"}}',
    ],
)
def test_a_bad_line_is_named(line):
    with pytest.raises(ort_convert.InvalidModelError, match=r"0.config › line 2: "):
        merged(f"# fine\n{line}")


def test_utf_16_is_named(cli):
    Path("a.config").write_text("ai.onnx;13;Add", "utf-16")
    assert "Save it as UTF-8" in cli("ops-config", "a.config")[2]


def test_a_name_cannot_inject_lines():
    source = model("g (float x) => (float y) { y = local.Op(x) }")
    source.graph.node[0].op_type = "Op\nai.onnx;1;Other"
    with pytest.raises(ort_convert.UnsupportedModelError, match="cannot hold the name"):
        ort_convert.required_operators(save(source), allow_unsupported=True)


@pytest.mark.parametrize(
    ("build", "missing"),
    [
        ("ai.onnx;17;MatMul,Relu", []),
        ("!no_ops_specified_means_all_ops_are_required", []),
        ("ai.onnx;13;MatMul,Relu", ["operator ai.onnx;14;Relu"]),
        (f"ai.onnx;14;MatMul{DOUBLE},Relu{BOTH}", ["type float for ai.onnx;MatMul input 0"]),
        (
            f"ai.onnx;14;MatMul,Relu{FLOAT}\nai.onnx;6;Relu{DOUBLE}",
            ["type float for ai.onnx;Relu input 0"],
        ),
        ("!globally_allowed_types;float\nai.onnx;14;Relu", ["operator ai.onnx;13;MatMul"]),
    ],
)
def test_check_names_what_a_shipped_build_lacks(cli, build, missing):
    status, output, _ = cli("ops-config", save(linear()), "--check", config(build))
    assert status == bool(missing)
    assert [line[8:] for line in output.splitlines() if line.startswith("missing ")] == missing


def test_index_types_that_every_build_keeps():
    save(model("g (int64 x) => (int64 y) { y = Add(x, x) }"))
    assert (
        ort_convert.required_operators("model.onnx", check=config(f"ai.onnx;14;Add{FLOAT}")).missing
        == ()
    )


def test_a_mistyped_path_or_a_model_as_output_is_an_error(cli):
    assert cli("ops-config", "absent.onnx")[0] == cli("ops-config", ".")[0] == 1
    assert "is also an input" in cli("ops-config", save(linear()), "-o", "model.onnx")[2]


def test_an_empty_file_is_no_config():
    Path("empty.config").write_text("\n")
    with pytest.raises(ort_convert.InvalidModelError, match=r"empty\.config: the file is empty"):
        ort_convert.required_operators("empty.config")
