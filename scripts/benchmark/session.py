"""Measure sessions for run.py: `start PATH copy|map`, `inference NAME PATH...`,
`running INPUTS PATH`, or `race|web_race INPUTS OURS THEIRS`.
"""

import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ort_convert.running.session import Session, require

INFERENCE_SECONDS = 5
RACE_SECONDS, RACE_SESSIONS = 4, 3
IN_PLACE = {
    "session.use_memory_mapped_ort_model": "1",
    "session.use_ort_model_bytes_for_initializers": "1",
}


def megabytes(field: str = "RssAnon") -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def feeds(name: str) -> dict[str, Any]:
    ids = np.arange(1, 17)[None]
    if name == "qdq":
        return {"value_0": np.ones((1, 64, 56, 56), "f")}
    if name == "piper":
        return {"input": ids, "input_lengths": np.array([16]), "scales": np.array([0, 1, 0], "f")}
    if name == "kokoro":
        return {"input_ids": ids, "style": np.zeros((1, 256), "f"), "speed": np.ones(1, "f")}
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def open_session(path: str, mode: str = "copy") -> Session:
    """As an app on this machine would, so an ONNX file gets this CPU's own layouts."""
    entries = IN_PLACE if mode == "map" else {}
    return Session(Path(path), optimizes=True, is_portable=False, is_timed=True, entries=entries)


def start(path: str, mode: str) -> None:
    require()  # Importing the runtime is no part of a session's start.
    before, began = megabytes(), time.perf_counter()
    _session = open_session(path, mode)  # It has to live until its memory is read.
    print(time.perf_counter() - began, megabytes() - before)


def inference(name: str, *paths: str) -> None:
    """Take turns run by run: a machine's speed drifts by more than the files differ."""
    inputs = feeds(name)
    durations: dict[Any, list[float]] = {open_session(path): [] for path in paths}
    deadline = time.perf_counter() + INFERENCE_SECONDS
    while time.perf_counter() < deadline:
        for session, seconds in durations.items():
            seconds.append(session.time(inputs))
    print(*map(statistics.median, durations.values()))


def running(saved_inputs: str, path: str) -> None:
    """The peak of resident memory over three runs, weights included, but not that of loading."""
    inputs = dict(np.load(saved_inputs))
    require()
    before, session = megabytes("VmRSS"), open_session(path)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    for _ in range(3):
        session.time(inputs)
    print(megabytes("VmHWM") - before)


def race(saved_inputs: str, ours: str, theirs: str) -> None:
    """Their CPU time, and the median share of it that we take in the run beside it."""
    inputs = dict(np.load(saved_inputs))
    pairs: list[tuple[float, float]] = []
    for _ in range(RACE_SESSIONS):  # Where a session's memory lies changes its speed by a little.
        sessions = {path: open_session(path) for path in (ours, theirs)}
        for session in sessions.values():
            session.time(inputs)
        deadline = time.thread_time() + RACE_SECONDS / RACE_SESSIONS
        while time.thread_time() < deadline:
            seconds = {}
            for path in (ours, theirs)[:: (-1) ** len(pairs)]:
                seconds[path] = sessions[path].time(inputs, time.thread_time)
            pairs.append((seconds[theirs], seconds[ours] / seconds[theirs]))
    print(*map(statistics.median, zip(*pairs, strict=True)))


def web_race(saved_inputs: str, ours: str, theirs: str) -> None:
    """The same, in onnxruntime-web under node. NODE_PATH must lead to it."""
    inputs = []
    for number, (name, array) in enumerate(np.load(saved_inputs).items()):
        array.tofile(f"input{number}")
        inputs.append([name, array.dtype.name, array.shape])
    Path("inputs.json").write_text(json.dumps(inputs))
    # Without the baseline compiler, no run has slow code or pays for compiling it again.
    command = ["node", "--no-liftoff", str(Path(__file__).with_name("web_race.cjs")), ours, theirs]
    command += [str(RACE_SECONDS), str(RACE_SESSIONS)]
    pairs = json.loads(subprocess.check_output(command))
    print(*map(statistics.median, zip(*pairs, strict=True)))


if __name__ == "__main__":
    modes: dict[str, Callable[..., None]] = {
        f.__name__: f for f in (start, inference, running, race, web_race)
    }
    modes[sys.argv[1]](*sys.argv[2:])
