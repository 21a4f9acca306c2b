"""What `verify --run` adds: the source and the converted file, run on the same inputs."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from ort_convert.errors import naming, quote
from ort_convert.graph.model import Graph
from ort_convert.graph.value_types import refined, shape_of
from ort_convert.inspecting.weights import Weights, mapped
from ort_convert.lowering.sizing import Sizing, fix_sizes
from ort_convert.operators.shapes.symbols import erased
from ort_convert.results import Difference, Progress, Verification
from ort_convert.runtime import runner
from ort_convert.storage.onnx_file import read_onnx
from ort_convert.storage.ort_file import read_ort
from ort_convert.streams.source import Source, StrPath, open_source
from ort_convert.verifying.doubts import Doubts
from ort_convert.verifying.feeds import missing_inputs
from ort_convert.verifying.given import read_given
from ort_convert.verifying.jitter import jittered
from ort_convert.verifying.judging import Judge, References
from ort_convert.verifying.running import Run, output_steps
from ort_convert.verifying.steering import is_random
from ort_convert.verifying.trials import Findings, find_trials

REPLAYED = "with its saved fusions replayed"


def run_both(
    original: Source,
    converted: Path,
    inputs: Mapping[str, Any] | StrPath | None,
    sizes: Sizing,
    library: StrPath | None,
    tolerance: float | None,
    on_progress: Progress | None,
) -> Verification:
    """What the runs show. `ok` and `identical` are for the caller to set."""
    path, sessions = original.path, _Sessions(library, on_progress)
    assert path
    given = read_given({} if inputs is None else inputs)
    model = read_onnx(original).model
    with open_source(converted) as file:
        stored = read_ort(file).model.graph
    _narrow_inputs(model.graph, sizes, stored)
    judge = Judge(
        _references(sessions, path),
        output_steps(model.graph, Weights(model.graph, original, mapped(path))),
        is_random(model),
        tolerance,
    )
    if not given and not isinstance(inputs, Mapping | None) and missing_inputs(model.graph, {}):
        findings = Findings([], set(), f"{inputs} holds no arrays.")
    else:
        on_search = partial(sessions.report, "finding inputs")
        findings = find_trials(model, given, judge.references.plain(), on_search)
    trials = findings.trials
    for done, manner in enumerate(("", f" {REPLAYED}")):
        sessions.report("comparing", done / 2)
        run = _replaying(sessions, converted) if manner else sessions.load(converted, "ORT")
        for number, trial in enumerate(trials):
            sessions.report("comparing", (done + number / len(trials)) / 2)
            judge.hear(run, trial, manner)
        del run  # Each session holds all the weights.
    doubts = Doubts(model, given)
    outputs = doubts.weigh(findings, judge.outputs)
    return Verification(
        ok=False,
        identical=False,
        differences=tuple(_other_interface(model.graph, stored)),
        outputs=outputs,
        notes=(*doubts.notes, *judge.notes),
        input_sets=tuple(trial.label for trial in trials),
        unjudged=tuple(doubts.reasons),
        needed_inputs=tuple(doubts.needed),
    )


class _Sessions:
    """Loads models, and keeps the progress alive while the runtime works."""

    def __init__(self, library: StrPath | None, on_progress: Progress | None) -> None:
        self.library, self.on_progress = library, on_progress
        self.latest = ("loading", 0.0)

    def report(self, stage: str, share: float) -> None:
        self.latest = (stage, share)
        if self.on_progress:
            self.on_progress(stage, share)

    def load(
        self, path: Path, kind: str, optimizes: bool = False, data: bytes | None = None, **more: str
    ) -> Run:
        entries = {f"session.{k}": v for k, v in {"load_model_format": kind, **more}.items()}
        return runner(
            path, self.library, optimizes, data, lambda: self.report(*self.latest), **entries
        )


def _references(sessions: _Sessions, path: Path) -> References:
    load = partial(sessions.load, path, "ONNX")
    return References(
        plain=cache(load),
        jittered=cache(lambda: load(data=jittered(path.read_bytes()))),
        fused=cache(lambda: load(optimizes=True)),
        fused_without_overflow=cache(lambda: load(optimizes=True, x64quantprecision="1")),
    )


def _replaying(sessions: _Sessions, converted: Path) -> Run:
    with naming(REPLAYED):
        return sessions.load(
            converted, "ORT", optimizes=True, enable_saved_runtime_optimizations="1"
        )


def _other_interface(source: Graph, converted: Graph) -> Iterator[Difference]:
    """Apps take inputs and outputs by position, too."""
    for path, first, second in (
        ("graph.input", missing_inputs(source, {}), missing_inputs(converted, {})),
        ("graph.output", list(source.outputs), list(converted.outputs)),
    ):
        if first != second:
            lists = " against ".join(f"[{', '.join(map(quote, each))}]" for each in (first, second))
            is_shuffled = sorted(first) == sorted(second)
            yield Difference(path, f"in another order: {lists}" if is_shuffled else lists)


def _narrow_inputs(source: Graph, sizes: Sizing, converted: Graph) -> None:
    """Make up inputs of the sizes that were asked for, and of those that the file has fixed."""
    fix_sizes(source, sizes)
    for name in source.inputs:
        declared, stored = source.types.get(name), converted.types.get(name)
        if declared and stored and shape_of(stored) != shape_of(declared):
            source.types[name] = refined(refined(erased(declared), erased(stored)), declared)
