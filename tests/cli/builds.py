"""Run real build tools."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SEARCH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
GENERATORS = {"make": "Unix Makefiles", "ninja": "Ninja"}


def need(tool):
    if not shutil.which(tool, path=SEARCH):
        pytest.skip(f"needs {tool}")


def status_of(*command):
    need(command[0])
    return subprocess.run(command, env=os.environ | {"PATH": SEARCH}).returncode


def build(*command):
    assert status_of(*command) == 0


def configure(rules, tool):
    """Make a CMake project of these rules. Return the command that builds it in `out`."""
    need(tool)
    header = "cmake_minimum_required(VERSION 3.21)\nproject(app NONE)\n"
    Path("CMakeLists.txt").write_text(header + rules)
    build("cmake", "-B", "out", "-G", GENERATORS[tool])
    return "cmake", "--build", "out"


def age(*paths):
    """Spares a wait where file times are coarse."""
    for path in paths:
        os.utime(path, (os.path.getmtime(path) - 10,) * 2)
