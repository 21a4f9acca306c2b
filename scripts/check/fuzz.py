"""Feed mutated files to every reader. Each must end in a result or a ConvertError, within limits.

The seeds are the small models in the given folders, or else onnx's operator cases, and our .ort
files of them. A run is repeatable. Findings are saved, and make it exit 1. Needs Linux.
"""

import argparse
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

import ort_convert
from ort_convert import ConvertError
from ort_convert.api.examine import draw
from ort_convert.formats.storage.formats import sniff
from ort_convert.formats.supplement.footer import MAGIC
from scripts.check.fuzz_mutations import MUTATIONS
from scripts.common.cases import operator_cases

MEMORY_LIMIT, TIME_LIMIT = 2 << 30, 10
LARGEST_SEED = 50_000
Seeds = dict[str, list[bytes]]


def collect_seeds(folders: list[Path]) -> Seeds:
    seeds: Seeds = {kind: [] for kind in MUTATIONS}
    paths = sorted(p for f in folders for p in f.rglob("*") if p.suffix in (".onnx", ".ort"))
    sources: list[Any] = [path for path in paths if 0 < path.stat().st_size <= LARGEST_SEED]
    for source in sources if folders else [case.model for case in operator_cases()]:
        data = source.read_bytes() if isinstance(source, Path) else source.SerializeToString()
        if sniff(data) == "ort":
            seeds["supplemented" if data.endswith(MAGIC) else "plain"].append(data)
            continue
        with suppress(ConvertError):
            seeds["supplemented"].append(ort_convert.dumps(source, allow_unsupported=True))
            seeds["plain"].append(
                ort_convert.dumps(source, allow_unsupported=True, supplement=False)
            )
            seeds["onnx"].append(data)
    return seeds


def mutant(seeds: Seeds, run: int, number: int) -> tuple[bytes, bytes]:
    """A seed, and what became of it."""
    random = Random(f"{run}/{number}")
    kind = random.choice(["onnx", "onnx", "plain", "plain", "supplemented", "supplemented"])
    seed = random.choice(seeds[kind])
    return seed, random.choice(MUTATIONS[kind])(seed, random)


def round_trip(path: Path, out: Path, allow_unsupported: bool) -> None:
    """What we write must be sound, and must restore if it says so."""
    report = ort_convert.to_ort(path, out / "model.ort", allow_unsupported=allow_unsupported)
    if path.suffix == ".onnx":
        found = ort_convert.validate(report.destination, allow_unsupported=allow_unsupported)
        assert found.ok, "our own file is unsound"
        verdict = ort_convert.verify(path, report.destination)
        assert verdict.ok if report.traces_left_out else verdict.identical, "it does not restore"


def read_weights(path: Path) -> None:
    for _ in ort_convert.weights(path).values():
        pass


def exercise(seed: bytes, data: bytes, number: int) -> bool:
    """Return whether the file converted. The verbs that only look take turns."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        path = out / ("input.ort" if sniff(seed) == "ort" else "input.onnx")
        path.write_bytes(data)
        (original := path.with_stem("seed")).write_bytes(seed)
        looks: list[Callable[[], object]] = [
            lambda: ort_convert.inspect(path),
            lambda: ort_convert.validate(path),
            lambda: read_weights(path),
            lambda: draw(path),
            lambda: ort_convert.diff(original, path),
            lambda: ort_convert.required_operators(path, types=True),
            lambda: path.suffix == ".ort" and ort_convert.load(path),
        ]
        with suppress(ConvertError):
            looks[number % len(looks)]()
        with suppress(ConvertError):
            if path.suffix == ".ort" and number % 3:
                ort_convert.to_onnx(path, out / "model.onnx", portable=number % 2 == 0)
            else:
                round_trip(path, out, allow_unsupported=number % 2 == 0)
            return True
    return False


def work(seeds: Seeds, run: int, numbers: range, pipe: Any) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # It must also end a hang in C++.
    for number in numbers:
        seed, data = mutant(seeds, run, number)
        signal.alarm(TIME_LIMIT)
        try:
            pipe.send("converted" if exercise(seed, data, number) else "refused")
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            pipe.send(f"{error!r:.120} at {os.path.basename(frame.filename)}:{frame.lineno}")
        signal.alarm(0)


def outcomes(seeds: Seeds, run: int, count: int) -> Iterator[str]:
    """One per mutant. They run in a child process, and a new one takes over when that dies."""
    context, done = multiprocessing.get_context("fork"), 0
    while done < count:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(seeds, run, range(done, count), writer))
        child.start()
        writer.close()
        with suppress(EOFError):
            while True:
                yield reader.recv()
                done += 1
        child.join()
        if done < count:
            yield "hang" if child.exitcode == -signal.SIGALRM else f"crash, exit {child.exitcode}"
            done += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--count", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--findings", type=Path, default=Path("findings"), metavar="FOLDER")
    arguments = parser.parse_args()
    seeds = collect_seeds(arguments.folders)
    if not seeds["onnx"]:
        parser.error("the folders hold no small ONNX model that converts")
    tally: Counter[str] = Counter()
    for number, outcome in enumerate(outcomes(seeds, arguments.seed, arguments.count)):
        is_finding = outcome not in ("converted", "refused")
        tally["findings" if is_finding else outcome] += 1
        if is_finding:
            seed, data = mutant(seeds, arguments.seed, number)
            path = arguments.findings / f"{number}.{'ort' if sniff(seed) == 'ort' else 'onnx'}"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
            print(f"{path}: {outcome}", flush=True)
    print(", ".join(f"{tally[name]} {name}" for name in ("converted", "refused", "findings")))
    return int(tally["findings"] > 0)


if __name__ == "__main__":
    sys.exit(main())
