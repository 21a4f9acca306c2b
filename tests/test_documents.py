"""What the README, the docs and the examples show, run as printed, and the names that they promise.

A `sh` block must succeed. A `console` block must print what it shows, where `...` is any lines.
"""

import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import ort_convert
from ort_convert import compat
from ort_convert.cli import main
from tests.support import ROOT, floats, model, posix, python, run, save

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
README = PAGES[0].read_text(encoding="utf-8")
RUN_BY_CI = ("pip install ", "pytest")  # A test can neither install itself nor run itself.
MAKE_THEIR_FILES = ("checking.md", "inspecting.md")
# cli/test_recipes.py runs the first three. The others need an app's SDK.
NOT_RUN_HERE = ("make", "ninja", "cmake", "kotlin", "swift", "js")
DIAGRAMS = ("development.md", "supplement.md")  # Their blocks without a language are no output.
SUMMARY = r"(?m)^(?:Relative error|Left in float).*\n"  # What calibration adds to a summary.
DECIMAL = r"[0-9]+\.[0-9]+(?:e-[0-9]+)?"


def blocks(text):
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def codes(language, text=README):
    return [code for each, code in blocks(text) if each == language]


def printed_by(text):
    Path("examples").symlink_to(ROOT / "examples")
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    lines = "".join(codes("sh", text)).splitlines()
    commands = [part for line in lines for part in line.split(" && ")]
    script = "\n".join(command for command in commands if not command.startswith(RUN_BY_CI))
    result = subprocess.run(
        ["sh", "-ec", script], env=os.environ | {"PATH": search}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def execute(line):
    """A command's status and all that it prints. It runs in this process, to save time."""
    program, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
    printed = io.StringIO()
    with redirect_stdout(printed), redirect_stderr(printed):
        if program == "ort-convert":
            status = main(arguments)
        elif arguments[:2] == ["-m", "ort_convert.compat"]:
            status = compat.main(arguments[2:])
        else:
            assert program == "python" and len(arguments) == 1, line
            status, _ = 0, runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
    return status, printed.getvalue()


def shows(shown, command, printed):
    """Measured errors depend on the CPU, so they need only be near."""
    if "--calibrate" in command:
        shown, printed = ("".join(re.findall(SUMMARY, side)) for side in (shown, printed))
    elif not command.startswith("ort-convert verify"):
        pattern = re.escape(shown).replace(re.escape("...\n"), "(?:.*\n)*")
        return bool(re.fullmatch(pattern, printed))
    lines = shown.removeprefix("...\n").splitlines()
    found = printed.splitlines()[-len(lines) if shown.startswith("...") else 0 :]
    words = [re.sub(DECIMAL, "N", " ".join(side)).split() for side in (lines, found)]
    figures = [list(map(float, re.findall(DECIMAL, " ".join(side)))) for side in (lines, found)]
    return words[0] == words[1] and figures[1] == pytest.approx(figures[0], rel=0.2, abs=1e-3)


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """The files that most pages take a reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        execute("python examples/make_model.py")
        execute("python examples/make_classifier.py")
        classifier = onnx.load("classifier.onnx")
        classifier.graph.node[-1].name = "/encoder/layer.4/attention/MatMul"
        save(classifier, "model.onnx")
        save(classifier, "models/model.onnx")
        ort_convert.to_ort("tiny.onnx")
        ort_convert.to_ort("tiny.onnx", "old.ort", optimize=None)
        execute("ort-convert ops-config old.ort -o old.config")
        execute("ort-convert ops-config models --runtime-version 1.23 -o shipped.config")
    return folder


def run_python(code):
    tensor = SimpleNamespace(numpy=partial(floats, 1, 3, 32, 32))  # It stands in for PyTorch's.
    names = {"ort_convert": ort_convert, "np": np, "Path": Path, "loader": [(tensor, 0)] * 2}
    if "distributed" in code:
        client = pytest.importorskip("distributed").Client
        local = partial(client, processes=False, dashboard_address=None)
        names["distributed"] = SimpleNamespace(Client=local)
    exec(code, names)
    assert not any(report.error for report in names.get("reports", ()))


def run_rule(code):
    """In another process, since a rule lists itself for good."""
    head = """import ort_convert
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.rule import Rewriter, Stage, rule
"""
    save(model("g (float[2] x) => (float[2] y) { a = Neg(x) b = Neg(a) y = Sin(b) }"))
    result = python(f"{head}{code}print(ort_convert.to_ort('model.onnx').nodes_after)")
    assert result.stdout == "1\n", result.stderr


def run_refusal(shown):
    save(model("g (double[2] x) => (double[2] y) { [gate] y = Atan(x) }"))
    status, printed = execute("ort-convert to-ort model.onnx")
    assert (status, printed.split()) == (1, shown.split())


@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if blocks(p.read_text("utf-8"))], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run_as_printed(page, readers_files):
    for language, code in blocks(page.read_text(encoding="utf-8")):
        if language in NOT_RUN_HERE or (not language and page.name in DIAGRAMS):
            continue
        if page.name not in MAKE_THEIR_FILES:
            shutil.copytree(readers_files, ".", dirs_exist_ok=True)
        if language == "console":
            for example in re.split(r"^\$ ", code, flags=re.MULTILINE)[1:]:
                command, _, shown = example.partition("\n")
                printed = execute(command)[1]
                assert shows(shown, command, printed), f"{command}\n{printed}"
        elif language in ("sh", "diff"):
            lines = re.findall(r"^\+ (.*)" if language == "diff" else ".+", code, re.MULTILINE)
            for line in lines:
                status, printed = execute(line)
                assert not status, f"{line}\n{printed}"
        elif language == "python":
            (run_rule if code.startswith("@rule") else run_python)(code)
        else:
            assert code.startswith("error:"), "Show output in a console block, with its command."
            run_refusal(code)


@pytest.mark.parametrize("command", ["ort-convert verify", "ort-convert inspect"])
@pytest.mark.parametrize("printed", ["a\nerror 0.9\n", "a\nlimit 0.5\n", "a\nerror 0.5\nb\n"])
def test_old_output_is_noticed(command, printed):
    assert shows("...\nerror 0.5\n", command, "a\nerror 0.5\n")
    assert not shows("...\nerror 0.5\n", command, printed)


@posix("sh")
def test_the_readme_runs():
    assert "identical" in printed_by(README).splitlines()
    image = floats(1, 3, 32, 32)
    assert "FusedConv" in ort_convert.required_operators("tiny.ort").config
    np.testing.assert_allclose(
        run("tiny.ort", image=image), run("tiny.onnx", image=image), rtol=1e-5, atol=1e-5
    )
    (code,) = codes("python")
    assert python(code, check=True).stdout.split("\n")[0] == "1.15"


def test_the_library_example():
    printed = python((ROOT / "examples/library.py").read_text(), check=True).stdout
    assert "[3. 4. 5.]" in printed
    assert printed.endswith("restored exactly: True\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_public_names_change_only_on_purpose():
    verbs = "to_ort to_onnx dumps loads load weights verify diff inspect validate"
    verbs += " required_operators convert_all strip profile"
    results = "Report Summary Difference Validation Verification RequiredOperators Profile"
    errors = "ConvertError InvalidModelError UnsupportedModelError"
    found = {getattr(ort_convert, name).__name__ for name in ort_convert.__all__}
    assert found == set(f"{verbs} {results} {errors}".split())
