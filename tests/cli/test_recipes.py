"""The build recipes of the docs, run as printed, and the depfile that they rest on."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ort_convert
from tests.support import ROOT, floats, linear, posix, run, save, with_side_file

PAGE = (ROOT / "docs/pipeline.md").read_text(encoding="utf-8")
pytestmark = posix("Make's shell, and names with any character")


def recipe(language):
    (text,) = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    return text


def build(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(command, env=os.environ | {"PATH": search}, capture_output=True)
    assert result.returncode == 0, result.stderr


def age(*paths):
    """Spares a wait where file times are coarse."""
    for path in paths:
        os.utime(path, (os.path.getmtime(path) - 10,) * 2)


def assert_follows_side_file(source, side_file, output, *command):
    build(*command)
    assert ort_convert.inspect(output).supplement_bytes == 0
    assert run(output, x=floats(1, 16))[0].any()
    written = output.stat().st_mtime_ns
    build(*command)
    assert output.stat().st_mtime_ns == written
    age(source, output)
    side_file.write_bytes(bytes(side_file.stat().st_size))
    build(*command)
    assert not run(output, x=floats(1, 16))[0].any()


@pytest.mark.parametrize("location", ["model.onnx.data", "a b #1 $HOME x:0", "w[0]*?"])
def test_make_follows_a_side_file(location):
    source = with_side_file("models/model.onnx", location)
    Path("Makefile").write_text(recipe("make"))
    side_file, output = Path("models", location), Path("assets/model.ort")
    assert_follows_side_file(source, side_file, output, "make")
    age(output)
    save(linear(), source)
    side_file.unlink()
    build("make")
    assert run(output, x=floats(1, 16))[0].any()


def test_cmake_follows_a_side_file():
    source = with_side_file("model.onnx", "model.onnx.data")
    header = "cmake_minimum_required(VERSION 3.21)\nproject(app NONE)\n"
    Path("CMakeLists.txt").write_text(header + recipe("cmake"))
    build("cmake", "-B", "out")
    output = Path("out/model.ort")
    assert_follows_side_file(source, Path("model.onnx.data"), output, "cmake", "--build", "out")


def test_the_report_names_side_files():
    source = with_side_file("models/m.onnx", "w.bin")
    assert ort_convert.to_ort(source).side_files == (str(Path("models/w.bin")),)
    assert ort_convert.to_ort(save(linear())).side_files == ()


@pytest.mark.parametrize("location", ["w\nall: ; touch hacked", "w;x", "a=b", "w%", "w|x"])
def test_a_name_that_make_would_act_on_is_refused(cli, location):
    status, _, errors = cli("to-ort", with_side_file("m.onnx", location), "--depfile", "m.d")
    assert (status, "a depfile cannot hold" in errors) == (1, True)
    assert not Path("m.d").exists()
    assert not Path("m.ort").exists()  # Make would take it for current.


@pytest.mark.parametrize("depfile", ["m.onnx", "w.bin", "m.ort"])
def test_the_depfile_replaces_no_other_file(cli, depfile):
    assert cli("to-ort", with_side_file("m.onnx", "w.bin"))[0] == 0
    before = Path(depfile).read_bytes()
    status, _, errors = cli("to-ort", "m.onnx", "--depfile", depfile)
    assert (status, "also an input" in errors, Path(depfile).read_bytes()) == (1, True, before)


def test_a_depfile_covers_a_folder_also_when_nothing_is_converted(cli):
    with_side_file("models/a.onnx", "w.bin")
    save(linear(), "models/b.onnx")
    texts = []
    for _ in range(2):
        assert cli("to-ort", "models", "-o", "out", "--update", "--depfile", "deps/all.d")[0] == 0
        texts.append(Path("deps/all.d").read_text())
        os.remove("deps/all.d")
    side_file = "models/w.bin"
    lines = [f"out/a.ort: models/a.onnx {side_file}", f"{side_file}:", "out/b.ort: models/b.onnx"]
    assert texts == ["\n".join(lines) + "\n"] * 2
