"""Measure sessions for run.py: `start PATH copy|map`, `inference NAME PATH...`, or
`race|web_race INPUTS OURS THEIRS`.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime

INFERENCE_SECONDS = 20
RACE_SECONDS, RACE_SESSIONS = 6, 3


def private_megabytes() -> float:
    found = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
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


def open_session(path: str, mode: str = "copy") -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if mode == "map":
        options.add_session_config_entry("session.use_memory_mapped_ort_model", "1")
        options.add_session_config_entry("session.use_ort_model_bytes_for_initializers", "1")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def start(path: str, mode: str) -> None:
    before, began = private_megabytes(), time.perf_counter()
    _session = open_session(path, mode)  # It has to live until its memory is read.
    print(time.perf_counter() - began, private_megabytes() - before)


def inference(name: str, *paths: str) -> None:
    """Take turns run by run: a machine's speed drifts by more than the files differ."""
    inputs = feeds(name)
    durations: dict[Any, list[float]] = {open_session(path): [] for path in paths}
    deadline = time.perf_counter() + INFERENCE_SECONDS
    while time.perf_counter() < deadline:
        for session, seconds in durations.items():
            began = time.perf_counter()
            session.run(None, inputs)
            seconds.append(time.perf_counter() - began)
    print(*map(statistics.median, durations.values()))


def race(saved_inputs: str, ours: str, theirs: str) -> None:
    """Their CPU time, and the median share of it that we take in the run beside it."""
    inputs = dict(np.load(saved_inputs))
    pairs: list[tuple[float, float]] = []
    for _ in range(RACE_SESSIONS):  # Where a session's memory lies changes its speed by a little.
        sessions = {path: open_session(path) for path in (ours, theirs)}
        for session in sessions.values():
            session.run(None, inputs)
        deadline = time.thread_time() + RACE_SECONDS / RACE_SESSIONS
        while time.thread_time() < deadline:
            seconds = {}
            for path in (ours, theirs)[:: (-1) ** len(pairs)]:
                began = time.thread_time()
                sessions[path].run(None, inputs)
                seconds[path] = time.thread_time() - began
            pairs.append((seconds[theirs], seconds[ours] / seconds[theirs]))
    print(*map(statistics.median, zip(*pairs, strict=True)))


def web_race(saved_inputs: str, ours: str, theirs: str) -> None:
    """The same, in onnxruntime-web under node."""
    from scripts.check.runtimes import web_modules

    inputs = []
    for number, (name, array) in enumerate(np.load(saved_inputs).items()):
        array.tofile(f"input{number}")
        inputs.append([name, array.dtype.name, array.shape])
    Path("inputs.json").write_text(json.dumps(inputs))
    # Without the baseline compiler, no run has slow code or pays for compiling it again.
    command = ["node", "--no-liftoff", str(Path(__file__).with_name("web_race.cjs")), ours, theirs]
    command += [str(RACE_SECONDS), str(RACE_SESSIONS)]
    environment = os.environ | {"NODE_PATH": str(web_modules())}
    pairs = json.loads(subprocess.check_output(command, env=environment))
    print(*map(statistics.median, zip(*pairs, strict=True)))


if __name__ == "__main__":
    modes: dict[str, Callable[..., None]] = {
        f.__name__: f for f in (start, inference, race, web_race)
    }
    modes[sys.argv[1]](*sys.argv[2:])
