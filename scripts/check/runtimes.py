"""Run our files in several releases of ONNX Runtime, on emulated ARM, and in onnxruntime-web.

Each runtime gets the models that convert with its --runtime-version: plain, and at both levels for
that release. It also gets the files made for no release, if it runs the plain one, and those made
for the newest, if their `oldest_runtime` claims it. In a default session, our file must give what
the source gives there or in the newest release, unless that runtime gets the source wrong too.
Small models of every operator that the optimiser writes are always among them. Needs uv, npm and
micromamba, which fetch the runtimes. Exits 1 on a failure.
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
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

import ort_convert
from scripts.check.runtimes_models import drawn_cases, fusion_cases
from scripts.common.cases import Case, Outputs, computes_alike, folder_cases, operator_cases, run
from scripts.common.wheels import RELEASES, arm_python, arm_wheels, numpy_for, wheel_python

WEB_VERSION = "1.31.1"
SCRIPTS = Path(__file__).resolve().parent
WEB_TOOLS = SCRIPTS.parents[1] / ".tools/web"
Runnable = tuple[Case, Outputs]  # With what the newest release computes from the source.
ARM = "arm-"


class Kind(NamedTuple):
    level: Literal["standard", "cpu"] | None
    release: Literal["named", "unnamed", "newest"] = "named"

    def __str__(self) -> str:
        return f"{self.level}, {self.release}" if self.level else "plain"


KINDS = (
    Kind(None),
    *(Kind(level, way) for level in ("standard", "cpu") for way in ("named", "unnamed", "newest")),
)


def is_plain_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.isbuiltin == 1 and value.dtype != object


def runnable(cases: list[Case]) -> Iterator[Runnable]:
    """Those whose inputs and outputs can cross to another process as bare numbers."""
    for case in cases:
        if all(map(is_plain_array, case.feeds.values())):
            expected = run(case.model.SerializeToString(), case.feeds)
            if expected and all(map(is_plain_array, expected)):
                yield case, expected


@cache
def converted(source: bytes, level: Any, release: str | None) -> tuple[bytes, str | None]:
    """The file, and the oldest release that it claims."""
    data = ort_convert.dumps(source, runtime_version=release, optimize=level, supplement=False)
    return data, ort_convert.validate(data).oldest_runtime


def file_for(case: Case, kind: Kind, release: str) -> bytes | None:
    """None if this kind of file owes that release nothing."""
    source, releases = case.model.SerializeToString(), list(RELEASES)
    wanted = {"named": release, "unnamed": None, "newest": releases[-1]}[kind.release]
    data, claim = converted(source, kind.level, wanted)
    if kind.release == "unnamed":
        with suppress(ort_convert.UnsupportedModelError):
            claim = converted(source, None, None)[1]
    is_claimed = claim is not None and releases.index(claim) <= releases.index(release)
    return data if kind.release == "named" or is_claimed else None


def write_case(case: Case, folder: Path, data: bytes) -> None:
    folder.mkdir()
    (folder / "model.ort").write_bytes(data)
    (folder / "model.onnx").write_bytes(case.model.SerializeToString())
    inputs = [(name, array.dtype.name, array.shape) for name, array in case.feeds.items()]
    (folder / "inputs.json").write_text(json.dumps(inputs))
    for number, array in enumerate(case.feeds.values()):
        (folder / f"input{number}").write_bytes(array.tobytes())


def python_with(runtime: str) -> list[str]:
    if not runtime.startswith(ARM):
        return wheel_python(runtime)
    release = runtime.removeprefix(ARM)
    return arm_python(arm_wheels(f"onnxruntime=={release}.*"), arm_wheels(numpy_for(release)))


def web_modules() -> Path:
    """A node_modules folder with onnxruntime-web."""
    install = ["install", "--silent", "--ignore-scripts", "--prefix", str(WEB_TOOLS)]
    subprocess.run(
        [shutil.which("npm") or "npm", *install, f"onnxruntime-web@{WEB_VERSION}"], check=True
    )
    return WEB_TOOLS / "node_modules"


def execute(runtime: str, cases: Path) -> None:
    if runtime != "web":
        subprocess.run([*python_with(runtime), SCRIPTS / "runtimes_wheel.py", cases], check=True)
        return
    environment = os.environ | {"NODE_PATH": str(web_modules())}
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


def try_runtime(runtime: str, cases: list[Runnable]) -> dict[Kind, Counter[str]]:
    tallies: dict[Kind, Counter[str]] = {kind: Counter() for kind in KINDS}
    release = WEB_VERSION.rpartition(".")[0] if runtime == "web" else runtime.removeprefix(ARM)
    with tempfile.TemporaryDirectory() as scratch:
        written = []
        for number, (case, newest) in enumerate(cases):
            folders: dict[bytes, Path] = {}  # Equal files run once.
            for kind in KINDS:
                named = case._replace(name=f"{case.name} ({runtime}, {kind})")
                try:
                    data = file_for(case, kind, release)
                except ort_convert.UnsupportedModelError as error:
                    converts_plain = Path(scratch, f"{number}-plain").exists()
                    if converts_plain and kind.release == "named":
                        print(f"{named.name}: {error}", file=sys.stderr)
                        tallies[kind]["fail"] += 1
                    else:
                        tallies[kind]["refused"] += 1
                    continue
                if data and data not in folders:
                    folders[data] = Path(scratch, f"{number}-{kind}")
                    write_case(case, folders[data], data)
                if data:
                    written.append((kind, named, newest, folders[data]))
        execute(runtime, Path(scratch))
        for kind, case, newest, folder in written:
            tallies[kind][judge(case, newest, folder)] += 1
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
        choices=[*RELEASES, *(ARM + release for release in RELEASES), "web", "all"],
        default=[oldest, others[len(others) // 2 - 1], newest, "web"],
        help="`all` is every release on this machine, and the web",
    )
    parser.add_argument("--drawn", type=int, default=0, metavar="N", help="N drawn graphs too")
    arguments = parser.parse_args()
    found = folder_cases(arguments.folders) if arguments.folders else operator_cases()
    more = fusion_cases() + folder_cases(arguments.also) + drawn_cases(arguments.drawn)
    cases = list(runnable(found[:: arguments.sample] + more))
    named = [[*RELEASES, "web"] if name == "all" else [name] for name in arguments.runtimes]
    columns = ("refused", "match", "fail in the source too", "fail")
    print(f"| runtime | file | {' | '.join(columns)} |\n{'|---' * (2 + len(columns))}|")
    is_ok = True
    for runtime in (runtime for group in named for runtime in group):
        for kind, tally in try_runtime(runtime, cases).items():
            counts = " | ".join(f"{tally[column]:,}" for column in columns)
            print(f"| {runtime} | {kind} | {counts} |", flush=True)
            is_ok = is_ok and tally["match"] > 0 and not tally["fail"]
    return int(not is_ok)


if __name__ == "__main__":
    sys.exit(main())
