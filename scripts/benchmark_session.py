"""Print a session's start time, private memory and inference time: NAME PATH copy|map."""

import os
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime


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


def main(name: str, path: str, mode: str) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if mode == "map":
        options.add_session_config_entry("session.use_memory_mapped_ort_model", "1")
        options.add_session_config_entry("session.use_ort_model_bytes_for_initializers", "1")
    before, start = private_megabytes(), time.perf_counter()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    started, private = time.perf_counter() - start, private_megabytes() - before
    durations: list[float] = []
    while len(durations) < 4 or sum(durations) < 1:
        start = time.perf_counter()
        session.run(None, feeds(name))
        durations.append(time.perf_counter() - start)
    print(started, private, statistics.median(durations[1:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
