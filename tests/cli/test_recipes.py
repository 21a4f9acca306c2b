"""The build recipes of the docs, run as printed."""

import os
import re
from pathlib import Path

import pytest

import ort_convert
from tests.cli.builds import GENERATORS, age, build, configure
from tests.support import ROOT, floats, linear, posix, run, save, with_side_file

PAGE = (ROOT / "docs/pipeline.md").read_text(encoding="utf-8")
pytestmark = posix("Make's shell, and names with any character")
FROM_PYTORCH = "onnx::MatMul_1"


def recipe(language):
    (text,) = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    return text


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


@pytest.mark.parametrize(
    ("tool", "file", "location"),
    [
        ("make", "Makefile", "model.onnx.data"),
        ("make", "Makefile", FROM_PYTORCH),
        ("ninja", "build.ninja", "it's"),
    ],
)
def test_a_recipe_follows_a_side_file_until_it_goes(tool, file, location):
    source = with_side_file("models/model.onnx", location)
    Path(file).write_text(recipe(tool))
    side_file, output = Path("models", location), Path("assets/model.ort")
    assert_follows_side_file(source, side_file, output, tool)
    age(output)
    save(linear(), source)
    side_file.unlink()
    build(tool)
    assert run(output, x=floats(1, 16))[0].any()


@pytest.mark.parametrize("tool", GENERATORS)
def test_cmake_follows_a_side_file(tool):
    os.mkdir("R&D's app")
    os.chdir("R&D's app")
    source = with_side_file("model.onnx", FROM_PYTORCH)
    command = configure(recipe("cmake"), tool)
    assert_follows_side_file(source, Path(FROM_PYTORCH), Path("out/model.ort"), *command)
