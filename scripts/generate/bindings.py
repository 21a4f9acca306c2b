"""Regenerate flatc's Python bindings from schema/, or check that they are current.

Needs flatc of the pinned version: on PATH, in $FLATC, or fetched from conda-forge by micromamba.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FLATC_VERSION = "25.12.19"
ROOT = Path(__file__).resolve().parents[2]
BINDINGS = ROOT / "converter/ort_convert/formats/ort/generated"
FETCHED = ROOT / ".tools/flatc"


def is_pinned(flatc: str) -> bool:
    if not shutil.which(flatc):
        return False
    return subprocess.check_output([flatc, "--version"], text=True).split()[-1] == FLATC_VERSION


def find_flatc() -> str:
    fetched = str(FETCHED / "bin/flatc")
    for flatc in (os.environ.get("FLATC", "flatc"), fetched):
        if is_pinned(flatc):
            return flatc
    if not shutil.which("micromamba"):
        sys.exit(f"Set FLATC to flatc {FLATC_VERSION}, or install micromamba to fetch it.")
    create = ["micromamba", "create", "-qy", "-p", str(FETCHED), "-c", "conda-forge"]
    subprocess.run([*create, f"flatbuffers={FLATC_VERSION}"], check=True)
    return fetched


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail when stale")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as scratch:
        schemas = sorted(map(str, ROOT.glob("schema/*.fbs")))
        command = [find_flatc(), "--python", "--gen-onefile", "-o", scratch, *schemas]
        subprocess.run(command, check=True)
        for fresh in sorted(Path(scratch).glob("*_generated.py")):
            committed = BINDINGS / fresh.name
            if not check:
                shutil.copyfile(fresh, committed)
            elif not committed.exists() or committed.read_text() != fresh.read_text():
                print(f"{fresh.name} is stale: run scripts.generate.bindings", file=sys.stderr)
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
