"""Load models as an app would, and time them in turns."""

import statistics
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ort_convert.errors import ConvertError, naming
from ort_convert.examining.inspecting.summary import read_either
from ort_convert.examining.profiling.memory import Loader, peak_bytes
from ort_convert.examining.profiling.nodes import node_times
from ort_convert.findings import Profile, Timing
from ort_convert.graph.model import Model
from ort_convert.graph.streams.source import open_source
from ort_convert.graph.value_types import shape_of
from ort_convert.passes.lowering.sizing import fix_sizes
from ort_convert.pipeline.options import Options
from ort_convert.running.input_sets import InputSets, narrow_inputs
from ort_convert.running.samples import GivenInputs, Samples
from ort_convert.running.session import Session, Values, report_stage, require

ROUNDS = 3  # Each round has fresh sessions, since where their memory lies changes their speed.
LEAST_TURNS = 2
MADE_UP_SIZES = "Some sizes were made up. Give your app's with --dim, --shape or --inputs."
THIS_MACHINE = (
    "These are this machine's times. A phone or a browser may even rank the files otherwise."
)


def measure(
    paths: list[Path], inputs: GivenInputs, options: Options, seconds: float, threads: int
) -> Profile:
    """The options give the inputs' sizes and the custom operators."""
    feeds, notes = _feeds(paths, inputs, options)
    as_app = partial(Session, library=options.custom_op_library, optimizes=True, is_timed=True)
    loaders = [partial(as_app, path, threads=threads) for path in paths]
    loads, runs = _in_turns(loaders, feeds, seconds)
    timings = []
    for number, (path, load) in enumerate(zip(paths, loaders, strict=True)):
        report_stage("looking at the nodes", number / len(paths))
        peak = peak_bytes(load, feeds)
        operators, nodes, caveat = node_times(load, feeds, peak or 0)
        notes += [f"{path}: {caveat}"] * bool(caveat)
        timing = Timing(
            path=str(path),
            load_seconds=statistics.median(loads[number]),
            peak_bytes=peak,
            median_seconds=statistics.median(runs[number]),
            runs=len(runs[number]),
            operators=operators,
            nodes=nodes,
        )
        timings.append(timing)
    return Profile(
        models=tuple(timings),
        ratio=float(np.median(np.divide(runs[0], runs[1]))) if runs[1:] else None,
        inputs={name: getattr(value, "shape", ()) for name, value in feeds.items()},
        runtime=require().__version__,
        threads=threads,
        notes=(*notes, THIS_MACHINE),
    )


def _read(path: Path) -> Model:
    with naming(path), open_source(path) as source:
        return read_either(source)


def _feeds(paths: list[Path], inputs: GivenInputs, options: Options) -> tuple[Values, list[str]]:
    """The inputs to time the models on, and notes about them."""
    models = list(map(_read, paths))
    graph = models[0].graph
    samples = Samples(inputs, graph)
    fix_sizes(graph, options.sizing)
    narrow_inputs(graph, models[-1].graph)
    report_stage("loading", 0)
    sets = InputSets(models[0], samples, Session(paths[0], library=options.custom_op_library))
    if not sets.held:
        raise ConvertError(f"{sets.refusal} Give --inputs, or --dim.", str(paths[0]))
    shapes = (shape_of(graph.types.get(name)) for name in sets.made_up)
    is_open = any(shape is None or not all(isinstance(n, int) for n in shape) for shape in shapes)
    # The second made-up set is more like real data: the first has every size and index at 1.
    return sets.held[:2][-1].feeds, [*samples.notes, *[MADE_UP_SIZES] * is_open]


def _in_turns(
    loaders: Sequence[Loader], feeds: Values, seconds: float
) -> tuple[list[list[float]], list[list[float]]]:
    """Each model's load times and run times. They take turns, since a machine's speed drifts."""
    loads: list[list[float]] = [[] for _ in loaders]
    runs: list[list[float]] = [[] for _ in loaders]
    for done in range(ROUNDS):
        sessions = []
        for load, load_times, run_times in zip(loaders, loads, runs, strict=True):
            start = time.perf_counter()
            session = load()
            load_times.append(time.perf_counter() - start)
            session.time(feeds)  # The first run also allocates.
            sessions.append((session, run_times))
        end, turns = time.perf_counter() + seconds / ROUNDS, 0
        while turns < LEAST_TURNS or time.perf_counter() < end:
            report_stage("timing", done / ROUNDS)
            for session, run_times in sessions[:: (-1) ** turns]:
                run_times.append(session.time(feeds))
            turns += 1
    return loads, runs
