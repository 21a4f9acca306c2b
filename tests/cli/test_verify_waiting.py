"""While the runtime works, `verify` shows progress and can be stopped."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import ort_convert
from ort_convert.cli import progress
from tests.support import linear, model, posix, save

# It says when the runtime has been at work for a while.
ANNOUNCING = """
import signal, sys
from contextlib import nullcontext
from ort_convert.cli import console, verify
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
stages = []
def announce(stage, share):
    stages.append(stage)
    if stages.count("finding inputs") == 3:
        print("running", flush=True)
verify.following_stages = lambda: nullcontext(announce)
sys.exit(console())
"""


def endless():
    return model(
        """g (float x) => (float y) {
            y = Loop("", yes, x) <body = b (int64 n, bool c, float v) => (bool k, float u) {
                k = Identity(c) u = Neg(v) }> }""",
        yes=True,
    )


def one_long_kernel():
    """Some 10**13 comparisons in one node, where the runtime cannot be told to stop."""
    return model(
        """g (float[1] x) => (float[?, ?, ?] y) {
            e = Expand(x, s) y = MaxPool<kernel_shape = [4000000]>(e) }""",
        s=[1, 1, 8_000_000],
    )


@posix("signals")
@pytest.mark.parametrize(
    ("build", "number"),
    [(endless, signal.SIGINT), (one_long_kernel, signal.SIGTERM)],
)
def test_a_signal_stops_a_run(build, number):
    Path("scratch").mkdir()
    command = [sys.executable, "-c", ANNOUNCING, "verify", save(build()), "--run"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": "scratch"}, **pipes) as process:
        watchdog = threading.Timer(60, process.kill)
        watchdog.start()
        assert process.stdout.readline() == "running\n"
        assert list(Path("scratch").rglob("*.ort"))
        process.send_signal(number)
        errors = process.communicate()[1]
        watchdog.cancel()
    assert (process.returncode, "Traceback" in errors) == (128 + number, False)
    assert not list(Path("scratch").rglob("*.ort"))


def test_an_interrupted_program_is_not_left_with_a_running_loop():
    stages, before = [], set(threading.enumerate())

    def interrupt(stage, share):
        stages.append(stage)
        if stages.count("finding inputs") == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ort_convert.verify(save(endless()), run=True, on_progress=interrupt)
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
    assert set(threading.enumerate()) <= before


def test_a_terminal_shows_the_stages(cli, monkeypatch):
    save(linear(), "models/m.onnx")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "SECONDS_PER_FRAME", 0)
    assert cli("verify", "models/m.onnx", "--run")[2] == ""
    ort_convert.to_ort("models/m.onnx")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    status, output, errors = cli("verify", "models/m.onnx", "--run", "--optimize", "cpu")
    assert all(stage in errors for stage in ("optimising", "finding inputs", "comparing"))
    assert status == 0 and "\x1b" not in output
    assert "model 1 of 1" in cli("verify", "models", "models", "--run")[2]
