"""Where commands write, and what they must leave alone."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import ort_convert
from ort_convert import compat
from tests.support import linear, posix, save, with_side_file


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def converted(in_empty_folder):
    ort_convert.to_ort(with_side_file("m.onnx", "m.data"))
    Path("m.config").write_text(ort_convert.required_operators("m.ort").config)


@pytest.mark.parametrize(
    "command",
    [
        "ops-config m.onnx -o m.data",
        "ops-config . -o m.data",
        "ops-config . -o m.ort",
        "ops-config m.onnx --types --check m.config -o m.config",
        "to-ort m.onnx -o m.data",
        "to-ort m.onnx -o m.data --optimize fixed",
        "to-onnx m.ort -o m.data",
        "to-onnx m.ort -o m.ort",
        "to-ort m.onnx m.ort",
    ],
)
def test_no_command_writes_over_an_input(cli, command):
    before = files()
    assert (cli(*command.split())[0], files()) == (1, before)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("to-ort m.onnx", "m.ort"),
        ("to-onnx m.ort", "m.onnx"),
        ("strip m.ort", "m.ort"),
        ("ops-config m.ort", "required_operators.config"),
    ],
)
def test_a_slash_means_a_folder(cli, command, name):
    assert cli(*command.split(), "-o", "new/deep/")[0] == 0
    assert Path("new/deep", name).is_file()
    Path("bad.ort").write_bytes(b"nothing")
    assert (cli(command.split()[0], "bad.ort", "-o", "other/")[0], Path("other").exists()) == (
        1,
        False,
    )


@posix("modes and symbolic links")
def test_strip_in_place_keeps_the_mode_and_follows_a_link(cli):
    os.chmod("m.ort", 0o640)
    os.symlink("m.ort", "link.ort")
    assert cli("strip", "link.ort")[0] == 0
    assert (Path("link.ort").is_symlink(), os.stat("m.ort").st_mode & 0o777) == (True, 0o640)
    assert ort_convert.inspect("m.ort").supplement_bytes == 0


@posix("sh")
@pytest.mark.parametrize("redirection", [">&-", ">&- 2>&-"])
@pytest.mark.parametrize("command", ["inspect m.ort", "ops-config m.ort", "to-ort m.onnx --json"])
def test_a_closed_stdout_gives_no_traceback(command, redirection):
    line = f'"$0" -m ort_convert {command} {redirection}'
    result = subprocess.run(["sh", "-c", line, sys.executable], capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False)


@pytest.mark.parametrize("start", ["", "\ufeff", "\r\n\r\n", "# A comment\n"])
def test_text_syntax_is_named(cli, start):
    Path("t.onnx").write_bytes((start + onnx.printer.to_text(linear())).encode())
    assert "ONNX's text syntax" in cli("to-ort", "t.onnx")[2]


def test_a_side_file_that_is_a_pointer_is_named(cli):
    Path("m.data").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert '"m.data" is a Git LFS pointer' in cli("to-ort", "m.onnx")[2]


@posix("symbolic links")
def test_to_onnx_works_inside_a_snapshot(cli):
    os.mkdir("blobs")
    os.makedirs("snapshots/main")
    for name in ("m.onnx", "m.data"):
        os.rename(name, f"blobs/{name}1")
        os.symlink(f"../../blobs/{name}1", f"snapshots/main/{name}")
    assert cli("to-ort", "snapshots/main/m.onnx")[0] == 0
    assert cli("to-onnx", "snapshots/main/m.ort")[0] == 0
    assert Path("snapshots/main/m.restored.onnx").read_bytes() == Path("blobs/m.onnx1").read_bytes()
    assert Path("snapshots/main/m.data").is_symlink()


@posix("a colon in a name")
def test_a_location_may_be_a_name_from_tensorflow():
    ort_convert.to_ort(with_side_file("tf/m.onnx", "x:0"))
    os.mkdir("back")
    ort_convert.to_onnx("tf/m.ort", "back/m.onnx")
    assert Path("back/x:0").read_bytes() == Path("tf/x:0").read_bytes()


def test_a_basepath_is_refused_as_the_runtime_does():
    proto = onnx.load("m.onnx", load_external_data=False)
    proto.graph.initializer[0].external_data.add(key="basepath", value=".")
    with pytest.raises(ort_convert.InvalidModelError, match='the key "basepath"'):
        ort_convert.to_ort(save(proto, "based.onnx"))


OTHERS = {
    "a.onnx": lambda: linear().SerializeToString(),
    "onnx.bin": lambda: linear().SerializeToString(),
    "onnx.ort": lambda: linear().SerializeToString(),
    "a.ort": lambda: Path("m.ort").read_bytes(),
    "ort.config": lambda: Path("m.ort").read_bytes(),
    "pointer.ONNX": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "a.data": lambda: Path("m.data").read_bytes(),
    "a.pt": lambda: b"PK\x03\x04",
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize(
    ("command", "alike"),
    [
        ("ops-config -o {} m.ort", ""),
        ("to-ort --depfile {} m.onnx -o new.ort", ""),
        ("to-ort -o {} m.onnx", "a.ort ort.config"),
        ("strip -o {} m.ort", "a.ort ort.config"),
        ("to-onnx -o {} m.ort", "a.onnx onnx.bin onnx.ort pointer.ONNX"),
    ],
)
def test_a_model_is_replaced_only_by_one_of_its_kind(cli, command, alike, name):
    Path(name).write_bytes(OTHERS[name]())
    before = files()
    status, _, errors = cli(*command.format(name).split())
    if name in alike.split():
        assert status == 0
    else:
        assert (status, "of another kind" in errors, files()) == (1, True, before)


@posix("symbolic links")
@pytest.mark.parametrize("name", ["m.ort", "m.required_operators.config"])
def test_names_that_nobody_gave_replace_no_model_either(name):
    Path(name).unlink(missing_ok=True)
    os.symlink(save(linear(), "blob"), name)
    assert compat.main(["m.onnx", "--optimization_style", "Fixed"]) == 1
    assert Path(name).is_symlink()


def test_a_damaged_output_is_replaced():
    Path("m.ort").write_bytes(bytes(100))
    ort_convert.to_ort("m.onnx")
    assert ort_convert.verify("m.onnx", "m.ort").identical
