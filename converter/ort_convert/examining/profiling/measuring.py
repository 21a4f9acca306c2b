"""Load models as an app would, and time them in turns."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ort_convert.errors import ConvertError, naming
from ort_convert.examining.profiling.memory import peak_bytes
from ort_convert.examining.profiling.nodes import times_of
from ort_convert.examining.verifying.feeds import Feeds, missing_inputs
from ort_convert.examining.verifying.inputs import InputSets, narrow_inputs
from ort_convert.examining.verifying.samples import Given, Samples
from ort_convert.examining.verifying.sessions import Sessions
from ort_convert.formats.storage.formats import identify
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.formats.storage.ort_file import read_ort
from ort_convert.graph.model import Model
from ort_convert.graph.streams.source import StrPath, open_source
from ort_convert.graph.value_types import Sizing, shape_of
from ort_convert.results import Profile, Progress, Timing
from ort_convert.running import session as runtime

ROUNDS = 3  # Of fresh sessions: where a session's memory lies changes its speed a little.
LEAST_TURNS = 2
THIS_MACHINE = (
    "These are this machine's times. A phone or a browser may even rank the files otherwise."
)


class Plan(NamedTuple):
    inputs: Given
    sizes: Sizing
    seconds: float
    threads: int
    library: StrPath | None
    on_progress: Progress | None


def measure(paths: list[Path], plan: Plan) -> Profile:
    sessions = Sessions(plan.library, plan.on_progress)
    kinds, models = zip(*map(_read, paths), strict=True)
    apps = [
        runtime.Setup(*pair, plan.library, True, plan.threads)
        for pair in zip(paths, kinds, strict=True)
    ]
    samples = Samples(plan.inputs, models[0].graph)
    narrow_inputs(models[0].graph, plan.sizes, models[-1].graph)
    feeds, notes = _feeds(apps[0], models[0], samples, sessions)
    loads, laps = _in_turns(apps, feeds, plan.seconds, sessions)
    timings = []
    for number, app in enumerate(apps):
        sessions.report("looking at the nodes", number / len(apps))
        peak = peak_bytes(app, feeds)
        operators, nodes, caveat = times_of(app, feeds, peak or 0)
        notes += [f"{app.path}: {caveat}"] * bool(caveat)
        timing = Timing(
            path=str(app.path),
            load_seconds=statistics.median(loads[number]),
            peak_bytes=peak,
            median_seconds=statistics.median(laps[number]),
            runs=len(laps[number]),
            operators=operators,
            nodes=nodes,
        )
        timings.append(timing)
    return Profile(
        models=tuple(timings),
        ratio=float(np.median(np.divide(laps[0], laps[1]))) if laps[1:] else None,
        inputs={name: getattr(value, "shape", ()) for name, value in feeds.items()},
        runtime=runtime.require().__version__,
        threads=plan.threads,
        notes=(*notes, THIS_MACHINE),
    )


def _read(path: Path) -> tuple[str, Model]:
    with naming(path), open_source(path) as source:
        is_ort = identify(source) == "ort"
        return ("ORT", read_ort(source).model) if is_ort else ("ONNX", read_onnx(source).model)


def _feeds(
    app: runtime.Setup, model: Model, samples: Samples, sessions: Sessions
) -> tuple[Feeds, list[str]]:
    on_search = partial(sessions.report, "finding inputs")
    sets = InputSets(model, samples, sessions.load(app.path, app.kind), on_search)
    trials = sets.findings.trials
    if not trials:
        raise ConvertError(f"{sets.findings.refusal} Give --inputs, or --dim.", str(app.path))
    notes = [*samples.notes, *_on_open_sizes(model, missing_inputs(model.graph, sets.given))]
    return trials[:2][-1].feeds, notes  # The first made-up set has every size and index at 1.


def _on_open_sizes(model: Model, names: list[str]) -> Iterator[str]:
    shapes = (shape_of(model.graph.types.get(name)) for name in names)
    if any(shape is None or not all(isinstance(n, int) for n in shape) for shape in shapes):
        yield "Some sizes were made up. Give your app's with --dim, --shape or --inputs."


def _in_turns(
    apps: list[runtime.Setup], feeds: Feeds, seconds: float, sessions: Sessions
) -> tuple[list[list[float]], list[list[float]]]:
    """Run by run, since a machine's speed drifts by more than files differ."""
    loads: list[list[float]] = [[] for _ in apps]
    laps: list[list[float]] = [[] for _ in apps]
    for done in range(ROUNDS):
        runners = []
        for app, load, lap in zip(apps, loads, laps, strict=True):
            start = time.perf_counter()
            session = runtime.Timed(app)
            load.append(time.perf_counter() - start)
            session.time(feeds)  # The first run also allocates.
            runners.append((session, lap))
        end, turns = time.perf_counter() + seconds / ROUNDS, 0
        while turns < LEAST_TURNS or time.perf_counter() < end:
            sessions.report("timing", done / ROUNDS)
            for session, lap in runners[:: (-1) ** turns]:
                lap.append(session.time(feeds))
            turns += 1
    return loads, laps
