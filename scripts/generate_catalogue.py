"""Regenerate the operator catalogue from the onnxruntime wheel of every release.

Needs uv, and Linux on x86-64, whose CPU kernels every other platform has too.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from wheels import RELEASES, wheel_python

SCRIPTS = Path(__file__).resolve().parent
CATALOGUE = SCRIPTS.parent / "converter/ort_convert/operators/catalogue.txt"
PARTS = ("schemas", "kernels")
Description = dict[str, Any]


def describe_releases(cache: Path) -> list[Description]:
    """Newest first, because the oldest wheel is probed with what its successor lists."""
    descriptions = []
    successor: list[str] = []
    for release in reversed(RELEASES):
        path = cache / f"{release}.json"
        if not path.exists():
            command = [*wheel_python(release), str(SCRIPTS / "describe_wheel.py"), str(path)]
            subprocess.run(command + successor, check=True, stdout=subprocess.DEVNULL)
        descriptions.append(json.loads(path.read_text()))
        successor = [str(path)]
    return descriptions[::-1]


def spelled(types: list[str]) -> str:
    """Schemas write map(K, V) where kernels write map(K,tensor(V))."""
    return " ".join(sorted({re.sub(r", (\w+)\)", r",tensor(\1))", name) for name in types}))


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True)


def merge(descriptions: list[Description]) -> str:
    """One line per operator. Bit n of a mask stands for the nth release."""
    type_sets: dict[str, int] = {}
    elements: dict[str, int] = defaultdict(int)
    spans: dict[tuple[str, int], list[int]] = {}
    # By operator, version, "schemas" or "kernels", and content.
    masks: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(lambda: defaultdict(int))))

    def numbered(constraints: dict[str, list[str]]) -> dict[str, int]:
        return {
            name: type_sets.setdefault(spelled(types), len(type_sets))
            for name, types in sorted(constraints.items())
        }

    for number, description in enumerate(descriptions):
        for element in re.findall(r"tensor\((\w+)\)", str(description["kernels"])):
            elements[element] |= 1 << number
        kernels = defaultdict(list)
        for domain, name, *kernel in sorted(description["kernels"], key=compact):
            kernels[domain, name].append(kernel)
        for schema in sorted(description["schemas"], key=compact):
            domain, name, since = (schema.pop(key) for key in ("domain", "name", "since"))
            entry = masks[f"{domain}:{name}"][since]
            entry["schemas"][compact(schema | {"types": numbered(schema["types"])})] |= 1 << number
            covering = []
            for first, last, constraints in kernels[domain, name]:
                # The runtime's VerifyVersion: a range without an end covers its first version only.
                if first == since or first < since <= last < 2**31 - 1:
                    entry["kernels"][compact(numbered(constraints))] |= 1 << number
                    covering.append((first, last))
            # What every kernel of this version serves, in the newest release that has it.
            firsts, lasts = zip(*covering or [(since, since)], strict=True)
            spans[f"{domain}:{name}", since] = [max(firsts), min(lasts)]

    header = {
        "releases": list(RELEASES),
        "opsets": {
            domain: [description["opsets"].get(domain, 0) for description in descriptions]
            for domain in descriptions[-1]["opsets"]
        },
        "elements": elements,
        "type_sets": list(type_sets),
    }
    lines = [compact(header)]
    for operator, versions in sorted(masks.items()):
        rows = [
            [
                since,
                *([[m, json.loads(c)] for c, m in entry[p].items()] for p in PARTS),
                spans[operator, since],
            ]
            for since, entry in sorted(versions.items())
        ]
        lines.append(f"{operator}\t{compact(rows)}")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="a folder that keeps each wheel's description")
    cache = parser.parse_args().cache
    with tempfile.TemporaryDirectory() as scratch:
        CATALOGUE.write_text(merge(describe_releases(cache or Path(scratch))))


if __name__ == "__main__":
    main()
