"""A short, seeded run of scripts/check/fuzz.py."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

import ort_convert
from tests.support import ROOT, branching, conv, linear, python, save, written_by_runtime

if sys.platform != "linux":
    pytest.skip("needs fork and a limit on the address space", allow_module_level=True)

from scripts.check import fuzz

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def test_mutated_files_end_in_a_result_or_a_convert_error():
    for number, source in enumerate([linear(), branching(), conv()]):
        save(source, f"seeds/{number}.onnx")
    Path("seeds/theirs.ort").write_bytes(written_by_runtime(conv(), optimize=True))
    ort_convert.to_ort(conv(), "seeds/saved.ort", optimize="runtime")
    code = f"import sys; sys.path[0] = {str(ROOT)!r}; from scripts.check import fuzz"
    code += "; exit(fuzz.main())"
    result = python(code, "seeds", ROOT / "tests/formats/supplement/golden", "--count", 3000)
    assert result.returncode == 0, result.stdout + result.stderr
    converted, refused, findings = map(int, result.stdout.split()[::2])
    assert (converted + refused, findings) == (3000, 0)
    assert min(converted, refused) > 300


def test_the_fuzzer_notices_an_exception_a_crash_and_a_hang(monkeypatch):
    steps = [
        lambda: 1 / 0,
        lambda: os.kill(os.getpid(), signal.SIGKILL),
        lambda: time.sleep(60),
        list,
    ]
    monkeypatch.setattr(fuzz, "mutant", lambda *_: (b"", b""))
    monkeypatch.setattr(fuzz, "exercise", lambda seed, data, number: steps[number]())
    monkeypatch.setattr(fuzz, "TIME_LIMIT", 1)
    found = [outcome.split("(")[0] for outcome in fuzz.outcomes({}, 0, len(steps))]
    assert found == ["ZeroDivisionError", "crash, exit -9", "hang", "refused"]
