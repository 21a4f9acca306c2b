"""What the README and the examples show, run as printed, and the names that they promise."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ort_convert
from tests.support import ROOT, floats, posix, python, run

README = (ROOT / "README.md").read_text(encoding="utf-8")
RUN_BY_CI = ("pip install ", "pytest")  # A test can neither install itself nor run itself.


def blocks(language, text=README):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def printed_by(text):
    Path("examples").symlink_to(ROOT / "examples")
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    lines = "".join(blocks("sh", text)).splitlines()
    commands = [part for line in lines for part in line.split(" && ")]
    script = "\n".join(command for command in commands if not command.startswith(RUN_BY_CI))
    result = subprocess.run(
        ["sh", "-ec", script], env=os.environ | {"PATH": search}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@posix("sh")
def test_the_walk_to_coreml_runs():
    page = (ROOT / "docs/pipeline.md").read_text(encoding="utf-8")
    printed_by(page.partition("## From an export to CoreML")[2].partition("\n## ")[0])
    assert ort_convert.inspect("tiny.ort").graph_outputs[0].shape == (1, 10)


@posix("sh")
def test_the_checks_before_shipping_run():
    printed = printed_by((ROOT / "docs/checking.md").read_text(encoding="utf-8"))
    shown = (
        "try --runtime-version 1.30",
        "worst of 50 samples",
        "--keep-float body",
        "of the time",
    )
    assert [part for part in shown if part not in printed] == []


@posix("sh")
def test_the_readme_runs():
    assert "identical" in printed_by(README).splitlines()
    image = floats(1, 3, 32, 32)
    assert "FusedConv" in ort_convert.required_operators("tiny.ort").config
    np.testing.assert_allclose(
        run("tiny.ort", image=image), run("tiny.onnx", image=image), rtol=1e-5, atol=1e-5
    )
    (code,) = blocks("python")
    assert python(code, check=True).stdout.split("\n")[0] == "1.15"


def test_the_library_example():
    printed = python((ROOT / "examples/library.py").read_text(), check=True).stdout
    assert "[3. 4. 5.]" in printed
    assert printed.endswith("restored exactly: True\n")


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_public_names_change_only_on_purpose():
    verbs = "to_ort to_onnx dumps loads load weights verify diff inspect validate"
    verbs += " required_operators convert_all strip profile"
    results = "Report Summary Difference Validation Verification RequiredOperators Profile"
    errors = "ConvertError InvalidModelError UnsupportedModelError"
    found = {getattr(ort_convert, name).__name__ for name in ort_convert.__all__}
    assert found == set(f"{verbs} {results} {errors}".split())
