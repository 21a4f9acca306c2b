import hashlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import ort_convert
from tests.support import branching, linear, model, python, save

ONNX = linear().SerializeToString()
BAD_FILES = {
    "No such file": None,
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML": b"\xef\xbb\xbf\r\n<!DOCTYPE html><html></html>",
    "zip archive": b"PK\x03\x04rest",
}


def assert_one_line(result, cause):
    status, output, errors = result
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert cause in errors
    assert set(os.listdir()) <= {"in.onnx", "in.ort"}


@pytest.mark.parametrize("cause", BAD_FILES)
@pytest.mark.parametrize(
    ("verb", "name"),
    [
        ("to-ort", "in.onnx"),
        ("to-onnx", "in.ort"),
        ("verify", "in.onnx"),
        ("strip", "in.ort"),
        ("inspect", "in.onnx"),
    ],
)
def test_files_that_are_no_model(cli, verb, name, cause):
    if BAD_FILES[cause] is not None:
        Path(name).write_bytes(BAD_FILES[cause])
    assert_one_line(cli(verb, name), cause)


def test_truncated_files_and_those_of_the_other_format(cli):
    ort = ort_convert.dumps(linear())
    for verb, name, data, cause in (
        ("to-ort", "in.onnx", ONNX[:500], "truncated"),
        ("to-ort", "in.onnx", ort, "is ORT already"),
        ("to-ort", "in.ort", ort, "is ORT already"),
        ("to-onnx", "in.ort", ort[:1500], "truncated"),
        ("to-onnx", "in.ort", ONNX, "is ONNX already"),
    ):
        Path(name).write_bytes(data)
        assert_one_line(cli(verb, name), cause)
        os.remove(name)


def test_default_names_never_replace_the_source(cli):
    status, output, errors = cli("to-ort", save(linear(), "m.v1.onnx"))
    assert (status, errors.count("\n"), "--provider" in errors) == (0, 1, True)
    assert output.startswith("m.v1.ort: ")
    for name in ("m.v1.restored.onnx", "m.v1.restored.2.onnx"):
        assert cli("to-onnx", "m.v1.ort")[1] == f"{name}: 1.2 kB, restored exactly\n"
        assert Path(name).read_bytes() == ONNX


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["to-ort"],
        ["to-ort", "m", "--jobs", "0"],
        ["to-ort", "m", "--runtime-version", "9"],
        ["to-ort", "m", "--optimize", "fast"],
        ["verify", "m", "--dim", "N"],
    ],
)
def test_wrong_usage(cli, arguments):
    assert cli(*arguments)[0] == 2


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_folder_keeps_its_tree_and_goes_on_past_a_bad_model(cli, jobs):
    save(linear(), "in/a.onnx")
    save(branching(), "in/deep/b.ONNX", format="protobuf")
    save(linear(), "in/a.optimized.onnx")
    Path("in/bad.onnx").write_bytes(b"")
    status, output, errors = cli("to-ort", "in", "-o", "out", "--jobs", jobs)
    assert (status, output.startswith("2 models converted"), output.endswith("1 failed\n")) == (
        1,
        True,
        True,
    )
    assert "bad.onnx: the file is empty" in errors
    assert "\r" not in errors
    assert sorted(path.as_posix() for path in Path("out").rglob("*.*")) == [
        "out/a.ort",
        "out/deep/b.ort",
    ]
    good, bad, _ = json.loads(cli("to-ort", "in", "-o", "out", "--jobs", jobs, "--json")[1])
    data = Path(good["destination"]).read_bytes()
    assert (good["sha256"], good["output_bytes"]) == (hashlib.sha256(data).hexdigest(), len(data))
    assert (good["oldest_runtime"], good["error"], "empty" in bad["error"]) == ("1.15", None, True)


def test_progress_on_a_terminal(cli, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert (
        "2/2" in cli("to-ort", save(linear(), "a.onnx"), save(linear(), "b.onnx"), "--jobs", 1)[2]
    )


def test_two_sources_with_one_output_are_refused_before_any_work(cli):
    sources = [save(linear(), name) for name in ("first.onnx", "a/m.onnx", "b/m.onnx")]
    status, _, errors = cli("to-ort", *sources, "-o", "out")
    assert (status, "would both be written" in errors, os.path.exists("out")) == (1, True, False)


def test_qdq_models_get_a_warning_if_left_plain(cli):
    text = (
        "g (uint8[2] x) => (uint8[2] y) { d = DequantizeLinear(x, s) r = Sigmoid(d) "
        "y = QuantizeLinear(r, s) }"
    )
    (line,) = cli("to-ort", save(model(text, s=np.float32(0.1))), "--optimize=none")[2].splitlines()
    assert line.startswith("warning: model.onnx: The model is in QDQ form")
    assert cli("to-ort", "--no-supplement", "--optimize", "model.onnx")[::2] == (0, "")


def test_help_imports_nothing_heavy():
    code = (
        "import sys\nfrom ort_convert.cli import main\ntry: main(['--help'])\n"
        "finally: print(*sys.modules)"
    )
    words = set(python(code, check=True).stdout.split())
    assert "ops-config" in words
    assert not {"onnx", "numpy", "rich", "flatbuffers"} & words


def test_everything_but_running_works_without_onnxruntime():
    code = (
        "import sys; sys.modules['onnxruntime'] = None; from ort_convert.cli import main; "
        "print([main(line.split()) for line in sys.argv[1:]])"
    )
    save(linear(), "m.onnx")
    without = [
        "to-ort m.onnx",
        "to-onnx m.ort",
        "verify m.onnx",
        "validate m.ort",
        "ops-config m.ort",
    ]
    result = python(code, *without, "to-ort m.onnx --optimize", "verify m.onnx --run")
    assert result.stdout.endswith("[0, 0, 0, 0, 0, 0, 1]\n")
    assert result.stderr.count("pip install onnxruntime") == 1


def test_a_console_without_unicode():
    source = branching()
    source.graph.node[1].attribute[0].g.node[0].input[0] = "名"
    code = "import sys; from ort_convert.cli import main; sys.exit(main())"
    result = python(code, "validate", save(source), env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr, "\\u540d" in result.stdout) == (1, "", True)
