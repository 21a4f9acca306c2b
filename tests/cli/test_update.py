"""`to-ort --update`, and `verify` of two folders."""

import json
import os
import shutil
from pathlib import Path

import pytest

import ort_convert
from tests.support import branching, linear, python, save, with_side_file

COMMAND = ("to-ort", "models", "-o", "out", "--update", "--jobs", "1")


@pytest.fixture
def update(cli):
    """Convert two models. The result updates, and gives the names of those converted again."""
    with_side_file("models/a.onnx", "a.data")
    save(branching(), "models/deep/b.onnx")

    def converted(*flags):
        status, printed, errors = cli(*COMMAND, "--json", *flags)
        assert status == 0, errors
        return "".join(Path(r["source"]).stem for r in json.loads(printed) if not r["unchanged"])

    assert converted() == "ab"
    return converted


def outputs():
    return sorted(path.name for path in Path("out").rglob("*.ort"))


def test_only_what_has_changed_is_converted(update):
    assert update() == ""
    Path("models/a.data").write_bytes(bytes(1024))
    assert update() == "a"
    save(linear(), "models/deep/b.onnx")
    assert update() == "b"
    os.remove("out/a.ort")
    Path("out/deep/b.ort").write_bytes(b"edited")
    assert (update(), update()) == ("ab", "")


@pytest.mark.skipif(os.name == "nt", reason="needs the time of a file's last change")
def test_a_change_that_keeps_size_and_date_counts(update):
    before = os.stat("models/a.data")
    Path("models/a.data").write_bytes(bytes(before.st_size))
    os.utime("models/a.data", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert update() == "a"


@pytest.mark.parametrize(
    "flags", ["--optimize cpu", "--no-supplement", "--runtime-version 1.20", "--dim N=2"]
)
def test_other_options_convert_again(update, flags):
    assert [update(*flags.split()), update(*flags.split()), update()] == ["ab", "", "ab"]


@pytest.mark.parametrize("name", ["__version__", "version"])
def test_other_versions_convert_again(update, monkeypatch, name):
    monkeypatch.setattr(f"ort_convert.cli.update.{name}", "9" if "_" in name else lambda _: "9")
    assert update() == "ab"


def test_nothing_to_do_imports_no_onnx(update):
    code = "import sys; from ort_convert.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    printed = python(code, *COMMAND, "--json").stdout
    assert '"unchanged": true' in printed
    assert "onnx" not in printed.split()


def test_only_our_own_orphans_go(update, cli):
    save(linear(), "models/c.onnx")
    save(linear(), "elsewhere/d.onnx")
    update()
    assert cli("to-ort", "elsewhere", "-o", "out", "--update")[0] == 0
    shutil.copy("out/a.ort", "out/theirs.ort")
    Path("out/c.ort").write_bytes(b"edited")
    for source in [*Path("models").rglob("*.onnx"), "elsewhere/d.onnx"]:
        os.remove(source)
    assert "0 unchanged, 2 removed, 0 failed" in cli(*COMMAND)[1]
    assert outputs() == ["c.ort", "d.ort", "theirs.ort"]


def test_a_model_that_fails_keeps_its_output_and_fails_again(update, cli):
    Path("models/a.onnx").write_bytes(b"")
    assert [cli(*COMMAND)[0], cli(*COMMAND)[0], outputs()] == [1, 1, ["a.ort", "b.ort"]]


@pytest.mark.parametrize("text", [b"", b"\xff", b"[1]", b'{"a.ort": 3, "deep/b.ort": {}}'])
def test_a_damaged_record_only_costs_time(update, text):
    Path("out/.ort-convert.json").write_bytes(text)
    assert (update(), update()) == ("ab", "")


def test_a_record_removes_nothing_outside_its_folder(update):
    record = Path("out/.ort-convert.json")
    entry = json.loads(record.read_text())["a.ort"]
    shutil.copy("out/a.ort", "kept.ort")
    status = os.stat("kept.ort")
    entry |= {"source": "../models/gone.onnx"}
    entry |= {"output": [status.st_size, status.st_mtime_ns, status.st_ctime_ns]}
    record.write_text(json.dumps({"../kept.ort": entry}))
    update()
    assert Path("kept.ort").exists()


def test_update_takes_folders(cli):
    assert cli("to-ort", save(linear()), "--update")[0] == 2


def test_verify_takes_two_folders(update, cli):
    assert cli("verify", "models", "out", "--run")[0] == 0
    shutil.copy("out/deep/b.ort", "out/a.ort")
    os.remove("out/deep/b.ort")
    result = ort_convert.verify("models", "out")
    named = {difference.path.split(" › ")[0] for difference in result.differences}
    assert (result.ok, named) == (False, {"a.onnx", str(Path("deep/b.onnx"))})
    assert cli("verify", "models", "out")[0] == cli("verify", "models")[0] == 1
