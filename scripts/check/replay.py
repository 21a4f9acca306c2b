"""Convert a corpus with two commits, under every option, and compare the files' digests.

Run it after a change that should alter no file. Exits 1 if a byte or a refusal differs.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from scripts.check.runtimes_models import drawn_cases, fusion_cases
from scripts.common.cases import operator_cases

ROOT = Path(__file__).resolve().parents[2]


def exported(commit: str | None, folder: Path) -> Path:
    """The package's parent folder at that commit, or in the working tree."""
    if commit is None:
        return ROOT / "converter"
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "converter"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "converter"


def digests(commit: str | None, models: list[Path]) -> dict[str, str]:
    with TemporaryDirectory() as scratch:
        environment = os.environ | {"PYTHONPATH": str(exported(commit, Path(scratch)))}
        printed = subprocess.check_output(
            [sys.executable, Path(__file__).with_name("replay_digests.py")],
            input=json.dumps([str(path.resolve()) for path in models]).encode(),
            env=environment,
            cwd=scratch,
        )
    return dict(json.loads(printed))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="another commit (default: the working tree)")
    parser.add_argument("--models", nargs="*", type=Path, default=[], help="more folders")
    parser.add_argument("--every", type=int, default=10, help="take every nth operator case")
    parser.add_argument("--drawn", type=int, default=200, help="random graphs")
    arguments = parser.parse_args()
    cases = [*fusion_cases(), *drawn_cases(arguments.drawn), *operator_cases()[:: arguments.every]]
    with TemporaryDirectory() as corpus, ThreadPoolExecutor(2) as pool:
        for case in cases:
            onnx.save(case.model, Path(corpus, f"{case.name}.onnx"))
        models = [p for f in (Path(corpus), *arguments.models) for p in sorted(f.glob("*.onnx"))]
        old, new = pool.map(digests, (arguments.old, arguments.new), (models, models))
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    for key in changed:
        print(f"{key}: {old.get(key)} -> {new.get(key)}")
    print(f"{len(changed):,} of {len(old):,} results changed, for {len(models):,} models")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
