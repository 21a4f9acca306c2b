"""Workers that die or are stopped, and folders that cannot be read."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ort_convert import compat
from ort_convert.formats.storage import atomic
from tests.support import linear, posix, python, save

FORKING = """
import multiprocessing, os, signal, sys, time
from ort_convert.cli import console
from ort_convert.formats.storage import atomic
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
multiprocessing.set_start_method("fork")
write = atomic.write_pieces
def replaced(file, pieces):
    {}
    write(file, pieces)
atomic.write_pieces = replaced
sys.exit(console())
"""


def fill(count):
    for number in range(count):
        save(linear(), f"models/{number:02}/m.onnx")


@posix("fork")
def test_a_worker_that_dies_fails_its_own_model_only():
    fill(12)
    code = FORKING.format(
        "if os.path.dirname(file.name)[-2:] in ('01', '07'): os.kill(os.getpid(), signal.SIGKILL)"
    )
    result = python(code, "to-ort", "models", "-o", "out", "--jobs", "3")
    assert (result.returncode, result.stdout.split()[-2:]) == (1, ["2", "failed"])
    assert result.stderr.count("died") == 2
    written = {path.parent.name for path in Path("out").rglob("*.ort")}
    assert written == {f"{number:02}" for number in range(12)} - {"01", "07"}


@posix("fork and signals")
@pytest.mark.parametrize(
    ("name", "jobs", "kill"),
    [
        *((name, jobs, "kill") for name in ("SIGTERM", "SIGINT") for jobs in (1, 2)),
        ("SIGHUP", 1, "kill"),
        ("SIGHUP", 2, "killpg"),  # As a terminal that closes does.
    ],
)
def test_a_signal_stops_the_workers_and_leaves_no_temporary_file(name, jobs, kill):
    fill(4)
    number = getattr(signal, name)
    code = FORKING.format("open(f'{os.getpid()}.pid', 'w').close(); time.sleep(60)")
    command = [sys.executable, "-c", code, "to-ort", "models", "-o", "out", "--jobs", str(jobs)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        while len(marks := list(Path().glob("*.pid"))) < jobs:
            assert process.poll() is None
            time.sleep(0.02)
        assert len(list(Path("out").rglob("*.tmp"))) == jobs
        getattr(os, kill)(process.pid, number)
        errors = process.communicate(timeout=30)[1]
    assert (process.returncode, "Traceback" in errors) == (128 + number, False)
    assert [path for path in Path("out").rglob("*") if path.is_file()] == []
    for mark in marks:
        with pytest.raises(ProcessLookupError):
            os.kill(int(mark.stem), 0)


@posix("fork and signals")
def test_a_killed_run_leaves_no_workers():
    fill(3)  # One worker is done and waits for a job, and two are at work.
    code = FORKING.format(
        "if '00' != file.name.split(os.sep)[1]: open(f'{os.getpid()}.pid', 'w'); time.sleep(60)"
    )
    command = [sys.executable, "-c", code, "to-ort", "models", "-o", "out", "--jobs", "3"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while len(list(Path().glob("*.pid"))) < 2 or not Path("out/00/m.ort").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
        process.communicate(timeout=30)  # The pipe stays open while any worker lives.
    assert not list(Path("out").rglob("*.tmp"))


@posix("signals")
@pytest.mark.parametrize(
    ("name", "handler", "status"),
    [
        ("SIGHUP", signal.SIG_IGN, 0),  # As under nohup.
        ("SIGHUP", signal.SIG_DFL, 129),
        ("SIGQUIT", signal.SIG_DFL, 131),
    ],
)
def test_the_drop_in_cleans_up_also_if_a_signal_comes_twice(monkeypatch, name, handler, status):
    number = getattr(signal, name)

    def after_signal(function):
        def signalled(*arguments):
            assert signal.getsignal(number) != signal.SIG_DFL  # It would end the tests.
            signal.raise_signal(number)
            return function(*arguments)

        return signalled

    monkeypatch.setattr(atomic, "write_pieces", after_signal(atomic.write_pieces))
    monkeypatch.setattr(Path, "unlink", after_signal(Path.unlink))
    before = signal.signal(number, handler)
    try:
        with pytest.raises(SystemExit) as stop:
            sys.exit(compat.main([str(save(linear())), "--optimization_style", "Fixed"]))
    finally:
        assert signal.signal(number, before) == handler
    assert (stop.value.code, Path("model.ort").exists()) == (status, status == 0)
    assert not list(Path().glob("*.tmp"))


def test_an_unreadable_subfolder_is_a_failure(cli, monkeypatch):
    fill(2)
    command = ("to-ort", "models", "-o", "out", "--update", "--jobs", "1")
    assert cli(*command)[0] == 0
    scan = os.scandir

    def refusing(path):  # Modes do not stop root.
        if str(path).endswith(f"{os.sep}01"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scan(path)

    monkeypatch.setattr(os, "scandir", refusing)
    status, printed, errors = cli(*command)
    assert (status, printed.strip().endswith("0 removed, 1 failed")) == (1, True)
    assert f"{Path('models/01')}: " in errors
    assert cli("ops-config", "models")[0] == cli("verify", "models", "out")[0] == 1
