"""Convert models on an emulated aarch64 CPU, plain and at both levels, and run them there.

All three files must have the bytes that this machine gives, and compute what the source
does in the aarch64 runtime, as `verify --run` judges it, with the inputs in NAME.inputs.npz if that
lies beside the model.
With --calibrate, the files are calibrated on this machine, as an app's are. Their error on those
samples must then be about the same on ARM as here.
Needs uv and micromamba. Exits 1 on a miss.
"""

import argparse
import hashlib
import json
import math
import os
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np

import ort_convert
from ort_convert import ConvertError
from scripts.common.wheels import arm_python, arm_wheels

Level = Literal["cpu", "standard"] | None
LEVELS: dict[str, Level] = {"plain": None, "cpu": "cpu", "standard": "standard"}
PACKAGES = ("onnxruntime", "onnx", "numpy", "protobuf", "ml_dtypes", "flatbuffers")
PURE_PACKAGES = ("typing_extensions", "packaging")
REFUSED = "refused"
SAME, ALIKE = "same bytes", "computes alike"
BOTH_REFUSE = "refused on both machines"
PASSES = (SAME, ALIKE, BOTH_REFUSE)
CALIBRATED: dict[str, dict[str, Any]] = {
    "int8": {"weights": "int8"},
    "int8 for arm": {"weights": "int8", "target_platform": "arm"},
    "int8 at standard": {"weights": "int8", "optimize": "standard"},
    "int4": {"weights": "int4"},
}
# Integer kernels round differently on the two machines, and later layers magnify that.
ERROR_FACTOR, ERROR_MARGIN = 1.25, 1e-3


def convert(source: Path, destination: Path, level: Level) -> str:
    """The file's digest, or the refusal."""
    try:
        ort_convert.to_ort(source, destination, optimize=level)
    except ConvertError as error:
        return f"{REFUSED}: {error}"
    return hashlib.sha256(destination.read_bytes()).hexdigest()


def judge(source: Path, converted: Path) -> str:
    """What `verify --run` finds on this machine."""
    stored = source.with_suffix(".inputs.npz")
    try:
        feeds = _load_feeds(stored) if stored.exists() else None
        result = ort_convert.verify(source, converted, run=True, inputs=feeds)
    except ConvertError as error:
        return str(error)
    if result.unjudged:
        return f"cannot be judged: {result.unjudged[0]}"
    errors = [output.largest_error for output in result.outputs if not output.matches]
    return ALIKE if result.ok else f"differs by {errors}"


def _load_feeds(path: Path) -> dict[str, Any]:
    with np.load(path) as arrays:
        return {n: a.astype(object) if a.dtype.kind == "U" else a for n, a in arrays.items()}


def work_on_arm(models: list[Path], scratch: Path) -> None:
    """Print a line per model: by level, the digest or the refusal, and how the file runs."""
    for path in models:
        results = {}
        for name, level in LEVELS.items():
            digest = convert(path, scratch, level)
            results[name] = digest, "" if digest.startswith(REFUSED) else judge(path, scratch)
        print(json.dumps(results), flush=True)


def verdicts(path: Path, level: Level, digest: str, running: str, scratch: Path) -> list[str]:
    here = convert(path, scratch, level)
    if digest.startswith(REFUSED):
        return [BOTH_REFUSE if here.startswith(REFUSED) else f"only on ARM, {digest}"]
    return [SAME if here == digest else "other bytes", running]


def on_arm(*arguments: str | Path) -> list[str]:
    """The command that runs this script on the emulated CPU."""
    wheels = [arm_wheels(f"{name}=={version(name)}") for name in (*PACKAGES, *PURE_PACKAGES)]
    python = arm_python(Path(ort_convert.__file__).parents[1], *wheels)
    return [*python, "-m", "scripts.check.arm", "--on-arm", *map(str, arguments)]


def relative_error(source: Path, converted: Path, samples: Path) -> float:
    """That of the worst output, as `verify` measures it on this machine."""
    outputs = ort_convert.verify(source, converted, inputs=samples).outputs
    return max(math.inf if each.relative_error is None else each.relative_error for each in outputs)


def compare_calibrated(source: Path, samples: Path, scratch: Path) -> bool:
    misses = 0
    for name, options in CALIBRATED.items():
        ort_convert.to_ort(source, scratch, calibrate=samples, **options)
        here = relative_error(source, scratch, samples)
        there = float(subprocess.check_output(on_arm(source, scratch, "--calibrate", samples)))
        is_alike = there <= ERROR_FACTOR * here + ERROR_MARGIN < math.inf
        misses += not is_alike
        verdict = ALIKE if is_alike else "MISSED"
        print(f"{name}: an error of {here:.4f} here, {there:.4f} on ARM; {verdict}", flush=True)
    return not misses


def compare(models: list[Path], scratch: Path) -> bool:
    counts: dict[str, Counter[str]] = {name: Counter() for name in LEVELS}
    with subprocess.Popen(on_arm(*models), stdout=subprocess.PIPE, text=True) as emulated:
        assert emulated.stdout
        for path in models:
            if not (line := emulated.stdout.readline()):
                sys.exit(f"{path}: the emulated process ended with {emulated.wait()}")
            for name, (digest, running) in json.loads(line).items():
                for verdict in verdicts(path, LEVELS[name], digest, running, scratch):
                    counts[name][verdict if verdict in PASSES else "MISSED"] += 1
                    if verdict not in (SAME, ALIKE):
                        print(f"{path.name}, {name}: {verdict}", flush=True)
    for name, found in counts.items():
        print(f"{name}, {len(models)} models:", "; ".join(f"{n} {v}" for v, n in found.items()))
    return not any(found["MISSED"] for found in counts.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="models, or folders of them")
    parser.add_argument("--calibrate", type=Path, metavar="SAMPLES", help="for a single model")
    parser.add_argument("--on-arm", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    found = (sorted(p.rglob("*.onnx")) if p.is_dir() else [p] for p in arguments.paths)
    models = [model for group in found for model in group]
    if not models or not all(model.is_file() for model in models):
        parser.error("name models that exist, or folders that hold some")
    if (samples := arguments.calibrate) and len(models) > 1 and not arguments.on_arm:
        parser.error("--calibrate takes one model")
    with TemporaryDirectory() as folder:
        scratch = Path(folder, "model.ort")
        if arguments.on_arm and samples:
            print(relative_error(models[0], models[1], samples))
        elif arguments.on_arm:
            work_on_arm(models, scratch)
        elif samples:
            sys.exit(not compare_calibrated(models[0], samples, scratch))
        else:
            sys.exit(not compare(models, scratch))


if __name__ == "__main__":
    main()
