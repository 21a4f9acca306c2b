"""Run our files in several releases of ONNX Runtime, and in onnxruntime-web under node.

Each runtime gets the models that convert with its --runtime-version, plain and at both of our
levels. In a default session, our file must give what the source gives there or in the newest
release, unless that runtime gets the source wrong too. Small models of the main fusions are always
among them. Needs uv and npm, which fetch the runtimes. Exits 1 on a failure.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

import ort_convert
from cases import Case, Outputs, computes_alike, folder_cases, operator_cases, run
from runtimes_models import fusion_cases
from wheels import RELEASES, wheel_python

WEB_VERSION = "1.31.1"
SCRIPTS = Path(__file__).resolve().parent
WEB_TOOLS = SCRIPTS.parent / ".tools/web"
Runnable = tuple[Case, Outputs]  # With what the newest release computes from the source.
Level = Literal["standard", "cpu"] | None
LEVELS: tuple[Level, ...] = (None, "standard", "cpu")


def is_plain_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 1 and value.dtype != object


def runnable(cases: list[Case]) -> Iterator[Runnable]:
    """Those whose inputs and outputs can cross to another process as bare numbers."""
    for case in cases:
        if all(map(is_plain_array, case.feeds.values())):
            expected = run(case.model.SerializeToString(), case.feeds)
            if expected and all(map(is_plain_array, expected)):
                yield case, expected


def write_case(case: Case, folder: Path, release: str, level: Level) -> None:
    data = ort_convert.dumps(case.model, runtime_version=release, optimize=level)
    folder.mkdir()
    (folder / "model.ort").write_bytes(data)
    (folder / "model.onnx").write_bytes(case.model.SerializeToString())
    inputs = [(name, array.dtype.name, array.shape) for name, array in case.feeds.items()]
    (folder / "inputs.json").write_text(json.dumps(inputs))
    for number, array in enumerate(case.feeds.values()):
        (folder / f"input{number}").write_bytes(array.tobytes())


def execute(runtime: str, cases: Path) -> None:
    if runtime != "web":
        subprocess.run([*wheel_python(runtime), SCRIPTS / "runtimes_wheel.py", cases], check=True)
        return
    install = ["install", "--silent", "--ignore-scripts", "--prefix", str(WEB_TOOLS)]
    subprocess.run(
        [shutil.which("npm") or "npm", *install, f"onnxruntime-web@{WEB_VERSION}"], check=True
    )
    environment = os.environ | {"NODE_PATH": str(WEB_TOOLS / "node_modules")}
    subprocess.run(["node", SCRIPTS / "runtimes_web.cjs", cases], env=environment, check=True)


def read_outputs(folder: Path, like: Outputs) -> Outputs | None:
    if (folder / "error").exists():
        return None
    shapes = json.loads((folder / "shapes.json").read_text())
    return [
        np.fromfile(folder / f"output{number}", array.dtype).reshape(shape)
        for number, (array, shape) in enumerate(zip(like, shapes, strict=True))
    ]


def judge(case: Case, newest: Outputs, folder: Path) -> str:
    source, ours = (read_outputs(folder / kind, newest) for kind in ("onnx", "ort"))
    if ours and any(computes_alike(case, reference, ours) for reference in (source, newest)):
        return "match"
    if not computes_alike(case, newest, source):
        print(f"{case.name}: this runtime fails on the source too", file=sys.stderr)
        return "fail in the source too"
    cause = "other outputs" if ours else (folder / "ort/error").read_text()
    print(f"{case.name}: {cause}", file=sys.stderr)
    return "fail"


def try_runtime(runtime: str, cases: list[Runnable]) -> dict[Level, Counter[str]]:
    tallies: dict[Level, Counter[str]] = {level: Counter() for level in LEVELS}
    with tempfile.TemporaryDirectory() as scratch:
        written = []
        for number, (case, newest) in enumerate(cases):
            for level in LEVELS:
                named = case._replace(name=f"{case.name} ({runtime}, {level or 'plain'})")
                folder = Path(scratch, f"{number}-{level}")
                try:
                    write_case(case, folder, WEB_VERSION if runtime == "web" else runtime, level)
                    written.append((level, named, newest, folder))
                except ort_convert.UnsupportedModelError as error:
                    converts_plain = Path(scratch, f"{number}-None").exists()
                    if converts_plain:
                        print(f"{named.name}: {error}", file=sys.stderr)
                    tallies[level]["fail" if converts_plain else "refused"] += 1
        execute(runtime, Path(scratch))
        for level, case, newest, folder in written:
            tallies[level][judge(case, newest, folder)] += 1
    return tallies


def main() -> int:
    oldest, *others, newest = RELEASES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="default: onnx's operator cases")
    parser.add_argument("--sample", type=int, default=1, metavar="N", help="every Nth model")
    parser.add_argument(
        "--also", nargs="+", type=Path, default=[], metavar="FOLDER", help="more models, unsampled"
    )
    parser.add_argument(
        "--runtimes",
        nargs="+",
        choices=[*RELEASES, "web"],
        default=[oldest, others[len(others) // 2 - 1], newest, "web"],
    )
    arguments = parser.parse_args()
    found = folder_cases(arguments.folders) if arguments.folders else operator_cases()
    cases = list(
        runnable(found[:: arguments.sample] + fusion_cases() + folder_cases(arguments.also))
    )
    columns = ("refused", "match", "fail in the source too", "fail")
    print(f"| runtime | level | {' | '.join(columns)} |\n{'|---' * (2 + len(columns))}|")
    is_ok = True
    for runtime in arguments.runtimes:
        for level, tally in try_runtime(runtime, cases).items():
            counts = " | ".join(f"{tally[column]:,}" for column in columns)
            print(f"| {runtime} | {level or 'plain'} | {counts} |", flush=True)
            is_ok = is_ok and tally["match"] > 0 and not tally["fail"]
    return int(not is_ok)


if __name__ == "__main__":
    sys.exit(main())
