"""Regenerate the operator catalogue from the onnxruntime wheel of every release.

Needs uv, and Linux on x86-64, whose CPU kernels every other platform has too. What ARM adds to
them comes from the aarch64 wheels, which need micromamba and qemu-aarch64-static.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from scripts.common.wheels import RELEASES, arm_python, arm_wheels, numpy_for, wheel_python

SCRIPTS = Path(__file__).resolve().parent
DESCRIBE = "scripts.generate.describe_wheel"
CATALOGUE = SCRIPTS.parents[1] / "converter/ort_convert/target/operators/catalogue.txt"
ARM_KERNELS = CATALOGUE.with_name("arm_kernels.txt")
PARTS = ("schemas", "kernels")
Description = dict[str, Any]


def describe_releases(cache: Path) -> list[Description]:
    """Newest first, because the oldest wheel is probed with what its successor lists."""
    descriptions = []
    successor: list[str] = []
    for release in reversed(RELEASES):
        path = cache / f"{release}.json"
        if not path.exists():
            command = [*wheel_python(release), "-m", DESCRIBE, str(path)]
            subprocess.run(command + successor, check=True, stdout=subprocess.DEVNULL)
        descriptions.append(json.loads(path.read_text()))
        successor = [str(path)]
    return descriptions[::-1]


def describe_arm_releases(cache: Path) -> dict[str, Description]:
    """All but the oldest, whose wheel lists nothing."""
    descriptions = {}
    for release, version in list(RELEASES.items())[:0:-1]:
        path = cache / f"{release}-arm.json"
        if not path.exists():
            wheels = map(arm_wheels, (f"onnxruntime=={version}", numpy_for(release)))
            command = [*arm_python(*wheels), "-m", DESCRIBE, str(path)]
            subprocess.run([*command, "--kernels"], check=True, stdout=subprocess.DEVNULL)
        descriptions[release] = json.loads(path.read_text())
    return descriptions


def serves(first: int, last: int, since: int) -> bool:
    """The runtime's VerifyVersion: a range without an end covers its first version only."""
    return first == since or first < since <= last < 2**31 - 1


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
                if serves(first, last, since):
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


def arm_additions(descriptions: dict[str, Description], catalogue: str) -> str:
    """One line per kernel that the catalogue lacks: operator version, releases, and types."""
    first_line, *lines = catalogue.splitlines()
    header = json.loads(first_line)
    operators = {name: json.loads(rows) for name, rows in (line.split("\t") for line in lines)}
    masks: dict[tuple[str, str], int] = defaultdict(int)
    for release, description in descriptions.items():
        bit = 1 << header["releases"].index(release)
        for domain, name, first, last, constraints in description["kernels"]:
            types = {constraint: spelled(names) for constraint, names in constraints.items()}
            for since, schemas, kernels, _ in operators.get(f"{domain}:{name}", ()):
                on_x86 = [
                    {constraint: header["type_sets"][n] for constraint, n in numbers.items()}
                    for mask, numbers in kernels
                    if mask & bit
                ]
                has_schema = any(mask & bit for mask, _ in schemas)
                if has_schema and serves(first, last, since) and types not in on_x86:
                    masks[f"{domain}:{name}:{since}", compact(types)] |= bit
    return "".join(f"{key}\t{mask}\t{types}\n" for (key, types), mask in sorted(masks.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="a folder that keeps each wheel's description")
    parser.add_argument("--arm-only", action="store_true", help="renew only what ARM adds")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cache = arguments.cache or Path(scratch)
        if not arguments.arm_only:
            CATALOGUE.write_text(merge(describe_releases(cache)))
        ARM_KERNELS.write_text(arm_additions(describe_arm_releases(cache), CATALOGUE.read_text()))


if __name__ == "__main__":
    main()
