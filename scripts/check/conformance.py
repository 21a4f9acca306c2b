"""Print the conformance table: onnx's operator cases through ort-convert and through the runtime.

Exits 1 if one of our files does not load, computes something else, does not restore, or lifts to
invalid ONNX.
"""

import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import onnx

import ort_convert
from scripts.common.cases import Case, computes_alike, load_error, operator_cases, run

KERNEL_ERROR = "Exception during initialization"
ROWS = (
    "written, and loads",
    "written, but a kernel rejects its attributes, as in the source",
    "written, but does not load for another reason",
    "refused",
    "computes what the source does",
    "computes something else",
    "comes back as valid ONNX, from the plain file",
    "comes back exactly",
    "comes back exactly, with `allow_unsupported`",
)
LOADS, REJECTED, UNLOADABLE, REFUSED, MATCHES, DIFFERS, VALID, EXACT, EXACT_ANYWAY = ROWS
INVALID = "comes back as invalid ONNX, from the plain file"


def is_valid(model: bytes) -> bool:
    with suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        onnx.checker.check_model(model, full_check=True)
        return True
    return False


def judge(case: Case, data: bytes | None) -> set[str]:
    if data is None:
        return {REFUSED}
    source = case.model.SerializeToString()
    if error := load_error(data):
        is_kernel = KERNEL_ERROR in error and KERNEL_ERROR in load_error(source)
        return {REJECTED if is_kernel else UNLOADABLE}
    expected = run(source, case.feeds)
    if expected is None:
        return {LOADS}
    return {LOADS, MATCHES if computes_alike(case, expected, run(data, case.feeds)) else DIFFERS}


def ours(case: Case) -> set[str]:
    data, found = None, set()
    source = case.model.SerializeToString()
    with suppress(ort_convert.UnsupportedModelError):
        anyway = ort_convert.dumps(source, allow_unsupported=True, optimize=None)
        found |= {EXACT_ANYWAY} if ort_convert.loads(anyway) == case.model else {DIFFERS}
        data = ort_convert.dumps(source, optimize=None)
    found |= judge(case, data)
    if data and LOADS in found:
        found |= {EXACT} if ort_convert.loads(data).SerializeToString() == source else {DIFFERS}
        lifted = ort_convert.loads(ort_convert.dumps(source, supplement=False, optimize=None))
        found |= {VALID} if is_valid(lifted.SerializeToString()) else {INVALID}
    return found


def theirs(case: Case, scratch: Path) -> set[str]:
    source, written, back = case.model.SerializeToString(), scratch / "m.ort", scratch / "m.onnx"
    data = None if load_error(source, written) else written.read_bytes()
    found = judge(case, data)
    if data and not load_error(data, back):
        found |= {VALID} if is_valid(back.read_bytes()) else set()
        found |= {EXACT} if back.read_bytes() == source else set()
    return found


def main() -> int:
    cases = operator_cases()
    left, right = Counter[str](), Counter[str]()
    faults = 0
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases:
            mine, other = ours(case), theirs(case, Path(scratch))
            left.update(mine)
            right.update(other)
            if mine & {UNLOADABLE, DIFFERS, INVALID} or (REFUSED in mine and LOADS in other):
                print(f"{case.name}: {'; '.join(sorted(mine))}", file=sys.stderr)
                faults += 1
    print(f"| Of {len(cases):,} operator cases | ort-convert | ONNX Runtime |\n|---|---|---|")
    for row in ROWS:
        print(f"| {row} | {left[row]:,} | {'' if row == EXACT_ANYWAY else f'{right[row]:,}'} |")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
