"""`to-ort --update`, and `verify` of two folders."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

import ort_convert
from ort_convert.api.batch import converting as batch
from ort_convert.api.batch import updating
from tests.support import branching, linear, posix, python, save, with_side_file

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


def once_after(monkeypatch, owner, name, action):
    """Do this when that function first returns, as another process might."""
    original = getattr(owner, name)

    def replaced(*arguments, **options):
        monkeypatch.setattr(owner, name, original)
        result = original(*arguments, **options)
        action()
        return result

    monkeypatch.setattr(owner, name, replaced)


def retarget(link, target):
    os.remove(link)
    os.symlink(target, link)


def swap(one, other):
    for old, new in ((one, "aside"), (other, one), ("aside", other)):
        os.rename(old, new)


@pytest.fixture
def twins(monkeypatch):
    """Two folders whose files have the same sizes and times, as if unpacked in one tick."""
    for folder in ("one", "two"):
        with_side_file(f"{folder}/a.onnx", "a.data")
    Path("two/a.data").write_bytes(bytes(1024))
    stat = Path.stat

    def timeless(path, **options):
        status = stat(path, **options)
        times = {"st_mtime_ns": 1, "st_ctime_ns": 1}
        return os.stat_result(status, times) if path.stem == "a" else status

    monkeypatch.setattr(Path, "stat", timeless)


def linked_folder():
    os.symlink("one", "models")
    return lambda: retarget("models", "two")


def swapped_folder():
    os.rename("one", "models")
    return lambda: swap("models", "two")


def linked_model():
    os.mkdir("models")
    os.symlink("../one/a.onnx", "models/a.onnx")
    return lambda: retarget("models/a.onnx", "../two/a.onnx")


def linked_side_file():
    os.rename("one", "models")
    os.rename("models/a.data", "models/first")
    os.rename("two/a.data", "models/second")
    os.symlink("first", "models/a.data")
    return lambda: retarget("models/a.data", "second")


def shadowed_side_file():
    linked_model()
    return lambda: shutil.copy("two/a.data", "models")


@posix("links")
@pytest.mark.parametrize("is_during_the_run", [False, True])
@pytest.mark.parametrize(
    "arrange", [linked_folder, swapped_folder, linked_model, linked_side_file, shadowed_side_file]
)
def test_another_file_with_the_same_size_and_times_counts(
    cli, twins, monkeypatch, arrange, is_during_the_run
):
    change = arrange()
    if is_during_the_run:
        once_after(monkeypatch, batch, "write_ort", change)
    assert cli(*COMMAND)[0] == 0
    if not is_during_the_run:
        assert "1 unchanged" in cli(*COMMAND)[1]
        change()
    assert cli(*COMMAND)[1].startswith("1 model converted")
    assert not ort_convert.weights("out/a.ort")["w"].any()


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


def test_other_code_of_the_same_version_converts_again(update, monkeypatch):
    for folder in ("old", "same", "new"):
        Path(folder, "__pycache__").mkdir(parents=True)
        Path(folder, "__pycache__/rules.pyc").write_text(folder)
        Path(folder, "rules.py").write_text("mended" if folder == "new" else "faulty")
    for folder, converted in (("old", "ab"), ("same", ""), ("new", "ab")):
        monkeypatch.setattr("ort_convert.cli.update.PACKAGE", Path(folder))
        assert update() == converted


def test_a_run_keeps_the_records_of_one_that_ended_meanwhile(update, cli, monkeypatch):
    save(linear(), "models/c.onnx")
    save(linear(), "elsewhere/d.onnx")
    other = ("to-ort", "elsewhere", "-o", "out", "--update")
    once_after(monkeypatch, batch, "write_ort", lambda: cli(*other))
    assert (update(), update()) == ("c", "")
    assert "1 unchanged" in cli(*other)[1]


def test_an_output_that_two_runs_wrote_at_once_is_converted_again(update, monkeypatch):
    save(linear(), "models/c.onnx")
    once_after(monkeypatch, batch, "write_ort", lambda: update("--no-supplement"))
    assert (update(), update(), update()) == ("c", "acb", "")
    assert ort_convert.inspect("out/c.ort").supplement_bytes


def test_runs_that_end_at_once_take_turns(monkeypatch):
    ledgers = [updating.Ledger(Path(), "") for _ in "ab"]
    for ledger, name in zip(ledgers, "ab", strict=True):
        ledger.unchanged((save(linear(), f"{name}.onnx"), Path(f"{name}.ort")))
        ledger.record(ort_convert.to_ort(f"{name}.onnx"))
    with ThreadPoolExecutor() as pool:

        def let_the_other_try():
            wait([pool.submit(ledgers[1].save)], timeout=0.1)

        once_after(monkeypatch, ledgers[0], "_read", let_the_other_try)
        ledgers[0].save()
    assert sorted(json.loads(Path(updating.LEDGER).read_text())) == ["a.ort", "b.ort"]


def test_nothing_to_do_imports_no_onnx(update):
    code = "import sys; from ort_convert.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    printed = python(code, *COMMAND, "--json", "--depfile", "all.d").stdout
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


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_each_output_that_goes_is_named(update, cli, flags):
    os.remove("models/deep/b.onnx")
    assert f"removed: {Path('out/deep/b.ort')}: its source is gone\n" in cli(*COMMAND, *flags)[2]


@posix("links")
def test_an_output_goes_when_its_folder_leads_elsewhere(cli):
    save(linear(), "one/a.onnx")
    save(linear(), "two/b.onnx")
    change = linked_folder()
    assert (cli(*COMMAND)[0], outputs()) == (0, ["a.ort"])
    change()
    assert (cli(*COMMAND)[0], outputs()) == (0, ["b.ort"])


def test_a_model_that_fails_keeps_its_output_and_fails_again(update, cli):
    Path("models/a.onnx").write_bytes(b"")
    assert [cli(*COMMAND)[0], cli(*COMMAND)[0], outputs()] == [1, 1, ["a.ort", "b.ort"]]


@pytest.mark.parametrize("text", [b"", b"\xff", b"[1]", b'{"a.ort": 3, "deep/b.ort": {}}'])
def test_a_damaged_record_only_costs_time(update, text):
    Path("out/.ort-convert.json").write_bytes(text)
    assert (update(), update()) == ("ab", "")


@pytest.mark.parametrize("depth", [sys.getrecursionlimit() * 2 // 3, 100_000])
@pytest.mark.parametrize("key", ["optimizations", "output", "a.ort"])
def test_a_deeply_nested_record_only_costs_time(update, key, depth):
    record = Path("out/.ort-convert.json")
    nested = f'"{key}": {"[" * depth}{"]" * depth}, "rest":'
    record.write_text(record.read_text().replace(f'"{key}":', nested))
    assert update() in ("", "a", "ab")
    assert (update(), outputs()) == ("", ["a.ort", "b.ort"])


def test_an_edited_report_is_not_believed(update, cli):
    record = Path("out/.ort-convert.json")
    record.write_text(record.read_text().replace('"error": null', '"error": [1]'))
    assert update() == "ab"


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
