"""Convert models on an emulated aarch64 CPU, plain and at `cpu` and `fixed`, and run them there.

Plain and `cpu` must give the bytes that this machine gives. All three must compute what the source
does in the aarch64 runtime, with the inputs in NAME.inputs.npz if that lies beside the model.
Needs uv, micromamba and qemu-aarch64-static. Exits 1 on a miss.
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
from ort_convert import ConvertError, runtime
from ort_convert.analysis.feeds import make_feeds
from ort_convert.analysis.running import flatten, forms, gap, least_allowance
from ort_convert.analysis.steering import RANDOM_OPERATORS
from ort_convert.graph.walk import all_operations
from ort_convert.storage.onnx_file import read_onnx
from ort_convert.streams.source import open_source
from wheels import arm_python, arm_wheels

Level = Literal["cpu", "fixed"] | None
LEVELS: dict[str, Level] = {"plain": None, "cpu": "cpu", "fixed": "fixed"}
PACKAGES = ("onnxruntime", "onnx", "numpy", "protobuf", "ml_dtypes", "flatbuffers")
PURE_PACKAGES = ("typing_extensions", "packaging")
REFUSED = "refused"
SAME, ALIKE, SAME_FORM = "same bytes", "computes alike", "random, with the same shapes and types"
BOTH_REFUSE, NO_REFERENCE = "refused on both machines", "loads, but the source runs on neither"
PASSES = (SAME, ALIKE, SAME_FORM, BOTH_REFUSE, NO_REFERENCE)


def convert(source: Path, destination: Path, level: Level) -> str:
    """The file's digest, or the refusal."""
    try:
        ort_convert.to_ort(source, destination, optimize=level)
    except ConvertError as error:
        return f"{REFUSED}: {error}"
    return hashlib.sha256(destination.read_bytes()).hexdigest()


class Reference:
    """What a source computes in this machine's runtime, if it runs."""

    def __init__(self, path: Path) -> None:
        self.outputs: list[Any] | None = None
        try:
            with open_source(path) as source:
                model = read_onnx(source).model
                stored = path.with_suffix(".inputs.npz")
                is_stored = stored.exists()
                self.feeds = _load_feeds(stored) if is_stored else make_feeds(model.graph, {}, {})
                operations = all_operations(model.graph)
                self.is_random = any(op.op_type in RANDOM_OPERATORS for op in operations)
            self.outputs = flatten(list(runtime.runner(path, None)(self.feeds, None).values()))
        except ConvertError:
            pass

    def judge(self, converted: Path) -> str:
        try:
            run = runtime.runner(converted, None)
            if self.outputs is None:
                return NO_REFERENCE
            outputs = flatten(list(run(self.feeds, None).values()))
        except ConvertError as error:
            return str(error)
        if forms(outputs) != forms(self.outputs):
            return "gives other shapes or types"
        if self.is_random:
            return SAME_FORM
        for expected, actual in zip(self.outputs, outputs, strict=True):
            largest = gap([expected], [actual]).largest
            if not largest <= least_allowance([expected], half_tolerance=1e-2):
                return f"differs by {largest:.3g}"
        return ALIKE


def _load_feeds(path: Path) -> dict[str, Any]:
    with np.load(path) as arrays:
        return {n: a.astype(object) if a.dtype.kind == "U" else a for n, a in arrays.items()}


def work_on_arm(models: list[Path], scratch: Path) -> None:
    """Print a line per model: by level, the digest or the refusal, and how the file runs."""
    for path in models:
        reference, results = Reference(path), {}
        for name, level in LEVELS.items():
            digest = convert(path, scratch, level)
            results[name] = digest, "" if digest.startswith(REFUSED) else reference.judge(scratch)
        print(json.dumps(results), flush=True)


def verdicts(path: Path, level: Level, digest: str, running: str, scratch: Path) -> list[str]:
    here = convert(path, scratch, level)
    if digest.startswith(REFUSED):
        return [BOTH_REFUSE if here.startswith(REFUSED) else f"only on ARM, {digest}"]
    if running == NO_REFERENCE and Reference(path).outputs is not None:
        running = "the source does not run on ARM"
    return [running] if level == "fixed" else [SAME if here == digest else "other bytes", running]


def compare(models: list[Path], scratch: Path) -> bool:
    wheels = [arm_wheels(f"{name}=={version(name)}") for name in (*PACKAGES, *PURE_PACKAGES)]
    python = arm_python(Path(ort_convert.__file__).parents[1], *wheels)
    counts: dict[str, Counter[str]] = {name: Counter() for name in LEVELS}
    command = [*python, __file__, "--on-arm", *map(str, models)]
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
