import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def
from onnxruntime.tools import convert_onnx_models_to_ort as official
from onnxruntime.tools.ort_format_model import create_config_from_models
from onnxruntime.tools.reduced_build_config_parser import parse_config

import ort_convert
from ort_convert.target.builds.kernel_types import registered_by
from tests.support import branching, linear, model, rebuilt, save, tables, written_by_runtime

GLOBAL, EVERYTHING = "!globally_allowed_types", "!no_ops_specified_means_all_ops_are_required"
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


def test_pad_keeps_the_index_types_too():
    source = save(model("g (int64[1] x, int64[2] p) => (int64[N] y) { y = Pad(x, p) }"))
    assert checked(source, f"ai.onnx;13;Pad{FLOAT}").missing == ()


def test_a_mistyped_path_or_a_model_as_output_is_an_error(cli):
    assert cli("ops-config", "absent.onnx")[0] == cli("ops-config", ".")[0] == 1
    assert "is also an input" in cli("ops-config", save(linear()), "-o", "model.onnx")[2]


def test_an_empty_file_is_no_config():
    Path("empty.config").write_text("\n")
    with pytest.raises(ort_convert.InvalidModelError, match=r"empty\.config: the file is empty"):
        ort_convert.required_operators("empty.config")


def test_merging_lifts_the_limit_on_a_value_that_one_config_leaves_free():
    both = '{"inputs": {"0": ["double"]}, "outputs": {"0": ["float"]}}'
    assert merged(f"ai.onnx;13;Cast{FLOAT}", f"ai.onnx;13;Cast{both}") == [f"ai.onnx;13;Cast{BOTH}"]
    indexed = '{"inputs": {"0": ["float"], "1": ["int64_t"]}}'
    assert merged(f"ai.onnx;1;Slice{FLOAT}", f"ai.onnx;13;Slice{indexed}")[0].endswith(indexed)


def test_joined_files_with_a_bom_each_are_merged():
    assert merged("\ufeffai.onnx;13;Abs\n\ufeffai.onnx;13;Neg") == ["ai.onnx;13;Abs,Neg"]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (f"{GLOBAL};int64\nai.onnx;13;Abs", 'takes no type "int64". Write int64_t.'),
        ("ai.onnx;13;Abs Neg", 'reads "Abs Neg" as one operator'),
    ],
)
def test_merging_warns_of_a_fault_that_it_passes_on(cli, text, fault):
    status, _, warning = cli("ops-config", config(text))
    assert status == 0
    assert warning.startswith("warning: the merged config › line 2: ")
    assert fault in warning


def checked(source, build):
    return ort_convert.required_operators(
        source, optimize=None, check=config(build, "build.config")
    )


def build_keeps(path, name, opset, registration):
    """Whether the build's own parser and filter keep a standard operator's typed kernel."""
    operators, types = parse_config(path, enable_type_reduction=True)
    is_listed = operators is None or name in operators.get("ai.onnx", {}).get(opset, ())
    return is_listed and (
        types is None or types.is_typed_registration_needed("ai.onnx", name, registration)
    )


RELU = "g (float[2] x) => (float[2] y) { y = Relu(x) }"


@pytest.mark.parametrize(
    ("build", "is_kept", "line", "words"),
    [
        ("ai.onnx;14;Relu # ours", False, 1, "Move the comment to a line of its own"),
        ("ai.onnx;14;Relu,Abs # ours", True, 1, "reads the comment as part of"),
        ("ai.onnx;14;Abs # or, Relu", True, 1, "reads the comment as part of"),
        (f"ai.onnx;14;Relu{FLOAT} # ours", True, 1, "reads the comment as part of"),
        ("\ufeffai.onnx;14;Relu", False, 1, "UTF-8 without a BOM"),
        ("ai.onnx;14;Abs\r\n\ufeffai.onnx;14;Relu", False, 2, "byte order mark"),
        (";14;Relu", False, 1, 'knows no domain ""'),
        ("ai.onnx;14;Abs Relu", False, 1, 'reads "Abs Relu" as one operator'),
        (f"ai.onnx;14;Abs{FLOAT}Relu", False, 1, 'takes the "R" after the types of "Abs"'),
        ("ai.onnx;13,14;Abs\rai.onnx;13;Relu", True, 2, 'also keeps "Relu" for opset 14'),
        (f"ai.onnx;14;Relu{FLOAT}\nai.onnx;6;Relu{DOUBLE}", False, 2, "forgets those on line 1"),
        ('ai.onnx;14;Relu{"inputs": {"0": []}}', False, 1, "drops its kernels"),
        ('ai.onnx;14;Relu{"inputs": {"0": ["float32"]}}', False, 1, '"float32". Write float.'),
        ('ai.onnx;14;Relu{"inputs": {"0": [" float"]}}', False, 1, '" float". Write float.'),
        ("ai.onnx;14;Relu,Erf{anything}", True, 1, 'ignores types for "Erf"'),
        (f"{GLOBAL};double;float\nai.onnx;14;Relu", False, 1, "Separate types by commas"),
        (f"{EVERYTHING}\nai.onnx;14;", False, 1, "ignores this line"),
    ],
)
def test_check_reads_a_line_as_the_build_does_and_says_so(cli, build, is_kept, line, words):
    status, _, warnings = cli("ops-config", save(model(RELU)), "--check", config(build))
    assert build_keeps("a.config", "Relu", 14, "float") == is_kept
    assert status == (not is_kept)
    assert warnings.startswith(f"warning: a.config › line {line}: ")
    assert words in warnings


@pytest.mark.parametrize(
    ("build", "is_kept"),
    [
        (f"# ours\r\n\r\n  ai.onnx ; 13 , +14 ; Abs {FLOAT} , Relu,\r\n\t\r\n", True),
        (f"ai.onnx;14;Abs{FLOAT} Relu", True),
        ("ai.onnx;14;Relu,Cast{}", True),
        (f"ai.onnx;14;Relu{{}}\nai.onnx;14;Relu{FLOAT}", True),
        ("ai.onnx;14;Abs\nai.onnx;13,14;Neg\nai.onnx;13;Relu", False),
        ("# a form feed ends no line\fai.onnx;14;Relu", False),
    ],
)
def test_check_is_silent_about_what_the_build_reads_as_written(build, is_kept):
    result = checked(save(model(RELU)), build)
    assert build_keeps("build.config", "Relu", 14, "float") == is_kept
    assert (not result.missing, result.warnings) == (is_kept, ())


@pytest.mark.parametrize(
    ("build", "line", "words"),
    [
        ("\ufeff# ours\nai.onnx;14;Relu", 1, "UTF-8 without a BOM"),
        ("\ufeff\nai.onnx;14;Relu", 1, "UTF-8 without a BOM"),
        (f"\ufeff{GLOBAL};float", 1, "UTF-8 without a BOM"),
        ("ai.onnx;14;Relu # a; b", 1, "Move the comment"),
        (f"{GLOBAL};float # ours", 1, "Move the comment"),
        (f"{EVERYTHING} # ours", 1, "Move the comment"),
        (f"{GLOBAL};float\n\n{GLOBAL};bool", 3, "Move these types to line 1"),
        (f"{GLOBAL};float,int64", 1, "Write int64_t."),
        (f"{GLOBAL};float,Int4x2", 1, "Write one of float, double"),
        (f"{GLOBAL};float,", 1, "spare comma"),
        (f"{GLOBAL} ;float", 1, f"expected {GLOBAL};type,type"),
        (f"{GLOBAL};float\nai.onnx;14;Erf{{}}", 2, "not both. Remove either"),
        ("# ours\nai.onnx;14;Relu{}", 2, "or remove the braces"),
        ('ai.onnx;14;Relu{"outputs": {"0": ["float"]}}', 1, 'as {"inputs": {"0": ["TYPE"]}}'),
        ("ai.onnx;14;Relu{'inputs': {}}", 1, "malformed"),
        ("ai.onnx;14;Relu{", 1, "never closed"),
        ("ai.onnx;14;Relu;", 1, "expected domain;opset"),
        ("\x1b[32m# ours", 1, 'not "\\x1b[32m"'),
    ],
)
def test_check_names_the_line_at_which_the_build_stops(cli, build, line, words):
    status, output, error = cli("ops-config", save(model(RELU)), "--check", config(build))
    with pytest.raises((ValueError, RuntimeError, KeyError)):
        build_keeps("a.config", "Relu", 14, "float")
    assert (status, output) == (1, "")
    assert error.startswith(f"error: a.config › line {line}: the build stops here: ")
    assert words in error


def test_inputs_are_read_leniently_and_merging_mends_them():
    faulty = f"\ufeff{GLOBAL};float # a\n{GLOBAL};bool\nai.onnx;14;Relu{{}} # b"
    mended = ort_convert.required_operators(config(faulty)).config
    result = checked([save(model(RELU)), "a.config"], mended)
    assert result.missing == result.warnings == ()
    assert build_keeps("build.config", "Relu", 14, "float")


@pytest.mark.parametrize(
    ("signature", "node", "opset", "registration"),
    [
        ("(double x) => (double y)", "Cos(x)", 7, "double"),
        ("(float x) => (float y)", "Erf(x)", 13, "float"),
        ("(int64 x) => (bool y)", "LessOrEqual(x, x)", 16, "int64_t"),
        ("(double[2] x) => (double[2] y)", "LayerNormalization(x, x)", 17, "double"),
        ("(uint32[2] x) => (uint32 y)", "MatMul(x, x)", 13, "int32_t"),
    ],
)
def test_a_global_list_limits_every_typed_kernel(signature, node, opset, registration):
    source, name = save(model(f"g {signature} {{ y = {node} }}")), node.partition("(")[0]
    lack = f"type {registration} for ai.onnx;{name}" + " input 0" * (name != "Erf")
    for allowed, missing in (("bool,uint32_t", (lack,)), (registration, ())):
        assert checked(source, f"{GLOBAL};{allowed}\nai.onnx;{opset};{name}").missing == missing
        assert build_keeps("build.config", name, opset, registration) == (not missing)


def test_a_global_list_drops_kernels_that_are_named_by_two_types():
    text = "g (float[2] x) => (float[2] y) { y = Dropout(x) }"
    build = f"{GLOBAL};float\nai.onnx;10,13;Dropout"
    (lack,) = checked(save(model(text)), build).missing
    assert not build_keeps("build.config", "Dropout", 13, "float_float")
    assert lack.startswith("kernels of ai.onnx;Dropout: the build drops them")
    assert checked(save(model(text, opset=10)), build).missing == ()
    assert checked(save(model(text)), f"ai.onnx;13;Dropout,Abs{FLOAT}").missing == ()


def test_a_global_list_limits_types_inside_a_kernel_except_those_that_it_requires():
    text = """g (double[2] x, bool[2] b) => (double[2] y, int64[2] z) {
        m = Mod<fmod = 1>(x, x) y = Identity(m) z = Cast<to = 7>(b) }"""
    result = checked(save(model(text)), f"{GLOBAL};float\n{EVERYTHING}")
    assert result.missing == ("type double for ai.onnx;Mod input 0",)


def test_every_operator_with_a_kernel_per_type_is_known():
    kernels = Counter(
        ((kernel.domain or "ai.onnx", kernel.op_name), kernel.version_range[0])
        for kernel in get_all_opkernel_def()
        if kernel.provider == "CPUExecutionProvider"
    )
    several = [key for key, count in kernels.items() if count > 1]
    assert len(several) > 100
    assert [key for key in several if not registered_by(*key)] == []


def test_unsigned_matmul_is_written_under_the_name_of_its_kernel():
    source = save(model("g (uint64[2] x) => (uint64 y) { y = MatMul(x, x) }"))
    written = ort_convert.required_operators(source, types=True).config
    assert build_keeps(config(written), "MatMul", 13, "int64_t")


def test_a_config_is_checked_by_what_its_build_would_keep():
    narrow = f"{GLOBAL};float\nai.onnx;13;Abs,Cos,Erf,Dropout,Identity"
    assert checked(config(narrow), narrow).missing == ()
    assert checked(config(narrow.replace("float", "float,double")), narrow).missing == (
        "type double for ai.onnx;Abs input 0",
        "type double for ai.onnx;Cos input 0",
    )
    assert checked(config("ai.onnx;13;Cos,Erf,Identity"), narrow).missing == (
        "types of ai.onnx;Cos: the build limits them, and all are needed",
    )
    assert checked(config(EVERYTHING), f"{GLOBAL};float\n{EVERYTHING}").missing == (
        "types of all operators: the build limits them, and all are needed",
    )


def quantized(*operations, element="uint8", shape="[1, 2, 4, 4]"):
    """A chain of operators, each between a DQ and a Q node. `@` stands for the input."""
    body = "".join(
        f"""d{n} = DequantizeLinear(q{n}, s, z) f{n} = {operation.replace("@", f"d{n}")}
        q{n + 1} = QuantizeLinear(f{n}, s, z) """
        for n, operation in enumerate(operations)
    )
    text = f"""g ({element}{shape} q0) => ({element}[] q{len(operations)}) {{
        w = DequantizeLinear(k, s, z) {body} }}"""
    weights = {"k": np.ones((2, 2, 1, 1), element), "z": np.zeros((), element)}
    return model(text, s=np.float32(0.1), scales=np.float32([1, 1, 2, 2]), **weights)


def official_runtime_style(source, types=True):
    """The official file, and the text of its config."""
    styles = [official.OptimizationStyle.Runtime]
    official.convert_onnx_models_to_ort(
        save(source), None, styles, target_platform="arm", enable_type_reduction=types
    )
    return "model.with_runtime_opt.ort", next(Path().glob("model.required_*")).read_text()


def after_replay(path, level):
    """The graph that the runtime really runs, as a file."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = "replayed.ort"
    options.add_session_config_entry("session.enable_saved_runtime_optimizations", "1")
    onnxruntime.InferenceSession(path, options)
    return "replayed.ort"


CONV, POOL = "Conv(@, w)", "MaxPool<kernel_shape = [2, 2]>(@)"


@pytest.mark.parametrize("types", [False, True])
@pytest.mark.parametrize("element", ["int8", "uint8"])
def test_the_official_config_serves_its_saved_fusions_at_the_default_level(element, types):
    path, theirs = official_runtime_style(
        quantized(CONV, POOL, "Add(@, @)", element=element), types
    )
    result = checked(path, theirs)
    assert result.missing == checked(after_replay(path, "ORT_ENABLE_ALL"), theirs).missing == ()
    if hasattr(onnxruntime.GraphOptimizationLevel, "ORT_ENABLE_LAYOUT"):
        assert checked(after_replay(path, "ORT_ENABLE_LAYOUT"), theirs).missing == ()
    below = checked(after_replay(path, "ORT_ENABLE_EXTENDED"), theirs).missing
    assert "operator ai.onnx;10;QLinearConv" in below
    assert [w.removeprefix("the build lacks ").partition(",")[0] for w in result.warnings] == [
        *below
    ]


@pytest.mark.parametrize(
    "operations",
    [
        (CONV, POOL, "Add(@, @)"),
        (POOL, "Mul(@, @)"),
        ("Resize(@, , scales)", "ReduceMax(@)"),
    ],
)
def test_our_config_has_the_types_that_run_with_and_without_replay(operations):
    path, theirs = official_runtime_style(quantized(*operations))
    ours = ort_convert.required_operators(path, types=True).config
    for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"):
        assert checked(after_replay(path, level), ours).missing == ()
    assert checked(config(theirs), ours).missing == ()
    assert '"int8_t"' not in ours
    assert not re.search(r"QLinear\w+\b(?!{)", ours)


@pytest.mark.parametrize(
    ("operation", "lack"),
    [
        (POOL, "type uint8_t for ai.onnx;MaxPool input 0"),
        ("Add(@, @)", "type uint8_t for com.microsoft;QLinearAdd input 0"),
    ],
)
def test_check_names_a_type_that_only_replay_needs(operation, lack):
    path, theirs = official_runtime_style(quantized(operation, "Transpose(@)"))
    build = re.sub(r'"inputs": {"0": \[.*?\]', '"inputs": {"0": ["float"]', theirs)
    assert checked(path, build).missing == (lack,)


def test_a_convolution_of_unknown_rank_keeps_its_layout():
    path, theirs = official_runtime_style(quantized(CONV, shape="[]"))
    build = "\n".join(line for line in lines(theirs) if "QLinearConv" not in line)
    lacks = ("operator ai.onnx;10;QLinearConv",)
    assert checked(after_replay(path, "ORT_ENABLE_ALL"), build).missing == lacks
    assert checked(path, build).missing == lacks


def test_a_record_of_absent_nodes_needs_all_types():
    stored = tables(Path(official_runtime_style(quantized("Add(@, @)"))[0]).read_bytes())
    (saved,) = stored.graph.saved_optimizations
    stored.graph.saved_optimizations = [saved._replace(node_indices=(90, 91, 92, 93))]
    Path("odd.ort").write_bytes(rebuilt(stored))
    written = ort_convert.required_operators("odd.ort", types=True).config
    assert lines(written)[-1] == "com.microsoft;1;QLinearAdd"


def test_a_four_bit_kernel_is_kept_by_its_own_name_only():
    source = model("g (int4[2] x, float s) => (float[2] y) { y = DequantizeLinear(x, s) }", 21, 10)
    written_by_runtime(source)
    line = "ai.onnx;21;DequantizeLinear"
    assert lines(ort_convert.required_operators("theirs.ort", types=True).config) == [line]
    for build, is_kept in ((line + FLOAT, False), (line + FLOAT.replace("float", "Int4x2"), True)):
        assert (not checked("theirs.ort", build).missing) == is_kept
        assert build_keeps("build.config", "DequantizeLinear", 21, "Int4x2") == is_kept
