"""Optimise drawn graphs, and hold each file to its source in the runtime. Exits 1 on a difference.

With no release named, the file must run wherever the plain one does.
Shapes, types and integers must be equal. Floats may differ by TOLERANCES times the output's largest
value. A graph that misses this may be ill-conditioned, so its source runs again with rounding
errors added to every node's result. The file may then also differ by MARGIN times what that has
changed in the output. Such graphs are counted. Where the source gives no finite number, nothing is
compared.
"""

import argparse
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx

from ort_convert import ConvertError
from ort_convert.graph.streams.payloads import joined
from ort_convert.graph.streams.source import Source
from ort_convert.passes.optimizing import RULES
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.to_ort import encode
from ort_convert.running.session import Session, installed_release
from ort_convert.target.operators.releases import RELEASES
from scripts.check.drawing import Drawn, draw
from scripts.check.drawing.builder import FLOAT, FLOAT16, Array
from scripts.common.cases import outputs_of

TOLERANCES: dict[int, float] = {FLOAT: 1e-5, FLOAT16: 4e-3}
NOISY_RUNS, MARGIN = 8, 2
INVALID, COMPARED, REFUSED = "sources that do not load", "runs compared", "runs the source refuses"
ABORTED, EXCUSED = "sources that abort the runtime", "ill-conditioned graphs"


class Outcome(NamedTuple):
    counts: Counter[str]  # Of rules that fired, and of the events above.
    failure: str = ""


def check(seed: int) -> Outcome:
    drawn, counts = draw(seed), Counter[str]()
    try:
        reference = Session(drawn.model.SerializeToString())
    except ConvertError:
        return Outcome(Counter([INVALID]))
    try:
        is_named = drawn.names_release or installed_release() != RELEASES[-1]
        release = installed_release() if is_named else None
        options = Options(optimize=drawn.level, supplement=False, runtime_version=release)
        source = Source.of_bytes(drawn.model.SerializeToString())
        with encode(source, options) as encoded:
            counts.update(encoded.lowered.optimizations)
            ours = Session(joined(encoded.pieces))
        if not is_named:
            with encode(source, options._replace(optimize=None)) as plain:
                if lost := plain.lowered.releases - encoded.lowered.releases:
                    raise AssertionError(f"it costs the release {lost.newest}")
        if _interface(ours) != _interface(reference):
            raise AssertionError("the interface has changed")
        for feed in drawn.feeds:
            wanted = _results(reference, feed)
            counts[COMPARED if wanted else REFUSED] += 1
            if wanted and not _is_close(seed, drawn, feed, outputs_of(ours, feed), wanted):
                counts[EXCUSED] = 1
    except Exception as error:
        return Outcome(counts, f"{drawn.level}: {type(error).__name__}: {error}")
    return Outcome(counts)


def _is_close(
    seed: int, drawn: Drawn, feed: dict[str, Array], found: list[Array], wanted: list[Array]
) -> bool:
    """False for a difference that rounding errors in the source explain. It raises for others."""
    noisy: list[list[Array]] = []
    for at, (actual, expected) in enumerate(zip(found, wanted, strict=True)):
        place = f"output {drawn.model.graph.output[at].name} of shape {expected.shape}"
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise AssertionError(f"{place} is {actual.dtype} of shape {actual.shape}")
        error, is_float = _distance(actual, expected), expected.dtype.kind == "f"
        allowed = is_float * TOLERANCES[drawn.element] * _distance(0, expected)
        if error > allowed and is_float:
            noisy = noisy or [
                outputs_of(Session(draw(seed, noise + 1).model.SerializeToString()), feed)
                for noise in range(NOISY_RUNS)
            ]
            allowed += MARGIN * max(_distance(other[at], expected, 0) for other in noisy)
        if error > allowed:
            raise AssertionError(f"{place} is off by {error:.3g}, over {allowed:.3g}")
    return not noisy


def _distance(actual: Array | int, expected: Array, if_not_finite: float = np.inf) -> float:
    with np.errstate(invalid="ignore"):
        errors = np.abs(np.asarray(actual, np.float64) - expected)[np.isfinite(expected)]
    return float(np.where(np.isfinite(errors), errors, if_not_finite).max(initial=0))


def _results(session: Session, feed: dict[str, Array]) -> list[Array]:
    try:
        return outputs_of(session, feed)
    except ConvertError:
        return []


def _interface(session: Session) -> list[list[tuple[str, str]]]:
    native = session.native
    parts = (native.get_inputs(), native.get_overridable_initializers(), native.get_outputs())
    return [[(value.name, value.type) for value in part] for part in parts]


def _run_source(seed: int) -> None:
    drawn = draw(seed)
    reference = Session(drawn.model.SerializeToString())
    for feed in drawn.feeds:
        _results(reference, feed)


def outcomes(seeds: Iterable[int]) -> Iterator[tuple[int, Outcome]]:
    """From another process, since the runtime aborts on some sources."""
    pending = deque(seeds)
    while pending:
        with ProcessPoolExecutor(1) as worker, suppress(BrokenProcessPool):
            while pending:
                yield pending[0], worker.submit(check, pending[0]).result()
                pending.popleft()
        if pending:
            seed = pending.popleft()
            with ProcessPoolExecutor(1) as worker:
                error = worker.submit(_run_source, seed).exception()
            if isinstance(error, BrokenProcessPool):
                yield seed, Outcome(Counter([ABORTED]))
            else:
                yield seed, Outcome(Counter(), "the process has died, but not of the source")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0, help="of the first graph")
    parser.add_argument("--show", action="store_true", help="print each graph that differs")
    arguments = parser.parse_args()
    counts, failures = Counter[str](), 0
    for seed, outcome in outcomes(range(arguments.seed, arguments.seed + arguments.count)):
        counts += outcome.counts
        if outcome.failure:
            failures += 1
            print(f"seed {seed}, {outcome.failure}", flush=True)
            if arguments.show:
                print(onnx.printer.to_text(draw(seed).model))
    for name in (*RULES, INVALID, ABORTED, REFUSED, COMPARED, EXCUSED):
        print(f"{counts[name]:7} {name}")
    print(f"{failures:7} of {arguments.count} graphs differ")
    return 1 if failures or not counts[COMPARED] else 0


if __name__ == "__main__":
    sys.exit(main())
