"""Convert models on an emulated aarch64 CPU, plain and at both levels, and run them there.

All three files must have the bytes that this machine gives, and compute what the source
does in the aarch64 runtime, as `verify --run` judges it, with the inputs in NAME.inputs.npz if that
lies beside the model.
Needs uv and micromamba. Exits 1 on a miss.
"""

import argparse
import hashlib
import json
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


def compare(models: list[Path], scratch: Path) -> bool:
    wheels = [arm_wheels(f"{name}=={version(name)}") for name in (*PACKAGES, *PURE_PACKAGES)]
    python = arm_python(Path(ort_convert.__file__).parents[1], *wheels)
    counts: dict[str, Counter[str]] = {name: Counter() for name in LEVELS}
    command = [*python, "-m", "scripts.check.arm", "--on-arm", *map(str, models)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as emulated:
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
    parser.add_argument("--on-arm", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    found = (sorted(p.rglob("*.onnx")) if p.is_dir() else [p] for p in arguments.paths)
    models = [model for group in found for model in group]
    if not models or not all(model.is_file() for model in models):
        parser.error("name models that exist, or folders that hold some")
    with TemporaryDirectory() as folder:
        scratch = Path(folder, "model.ort")
        if arguments.on_arm:
            work_on_arm(models, scratch)
        elif not compare(models, scratch):
            sys.exit(1)


if __name__ == "__main__":
    main()
