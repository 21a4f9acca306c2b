"""Run whole processes for the benchmark, and keep its misses."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

MODELS = {
    "minilm_q8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
SCRIPTS = Path(__file__).resolve().parent
ROOT = SCRIPTS.parents[1]
ZOO = ROOT / ".tools/zoo"
SESSION = SCRIPTS / "session.py"
OURS = str(Path(sys.executable).with_name("ort-convert"))
OFFICIAL = ("-m", "onnxruntime.tools.convert_onnx_models_to_ort")
Command = Sequence[str | Path]
ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
ENVIRONMENT.setdefault("ORT_DISABLE_TELEMETRY", "1")
# The work happens in a scratch folder, with this checkout's converter.
ENVIRONMENT["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, ROOT / "converter")))
missed: list[str] = []


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    cpu_seconds: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def python(*arguments: str | Path) -> Command:
    return [sys.executable, *arguments]


def output_of(command: Command) -> str:
    result = subprocess.run(command, env=ENVIRONMENT, text=True, capture_output=True)
    if result.returncode:
        sys.exit(f"failed: {command}\n{result.stderr}")
    return result.stdout.strip()


def run_once(command: Command) -> Cost:
    """This process imports nothing large: a child's peak memory starts from its parent's."""
    for stale in Path().glob("out*"):
        shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
    Path("out").mkdir()
    start = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, env=ENVIRONMENT, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return Cost(
        time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime
    )


def side_by_side(runs: int, *commands: Command) -> list[Cost]:
    """Take turns, so that a noisy moment hits all alike. The first round only warms the caches."""
    rounds = [[run_once(command) for command in commands] for _ in range(runs + 1)][1:]
    return [
        Cost(
            statistics.median(c.seconds for c in costs),
            max(c.megabytes for c in costs),
            statistics.median(c.cpu_seconds for c in costs),
        )
        for costs in zip(*rounds, strict=True)
    ]


def expect(holds: bool, target: str) -> None:
    if not holds:
        missed.append(target)
