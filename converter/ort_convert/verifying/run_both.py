"""What `verify --run` adds: the source and the converted file, run on the same inputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ort_convert.checks.support import NEEDS_PROVIDER, check_support
from ort_convert.errors import UnsupportedModelError, naming, quote
from ort_convert.graph.model import SHRUNK_TO, Graph, OrtModel
from ort_convert.graph.walk import all_graphs
from ort_convert.inspecting.weights import Weights, mapped
from ort_convert.operators.saved_fusions import saved_fusions
from ort_convert.operators.target import Target
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.to_onnx import decode
from ort_convert.results import Difference, OutputComparison, Verification
from ort_convert.storage.onnx_file import read_onnx
from ort_convert.storage.ort_file import read_ort
from ort_convert.streams.payloads import joined
from ort_convert.streams.source import Source, open_source
from ort_convert.verifying.accuracy import MOST_ERROR, Accuracy, Gates, idle_gates
from ort_convert.verifying.blame import rules_behind
from ort_convert.verifying.doubts import Doubts
from ort_convert.verifying.evidence import Seen
from ort_convert.verifying.feeds import missing_inputs
from ort_convert.verifying.inputs import Given, InputSets, narrow_inputs
from ort_convert.verifying.jitter import jittered
from ort_convert.verifying.judging import Judge, References
from ort_convert.verifying.locating import Locator
from ort_convert.verifying.running import Run, output_steps
from ort_convert.verifying.sessions import Sessions
from ort_convert.verifying.steering import is_random
from ort_convert.verifying.trials import Trial

REPLAYED = "with its saved fusions replayed"
INNER_LAYERS = "Layers inside If, Loop and Scan are not ranked. `to-ort --json` lists their loss."
WITH_CASTS = (
    "The file keeps float16 that the CPU has no kernels for. So its graph was run as ONNX, "
    "into which the runtime puts casts."
)


class Request(NamedTuple):
    inputs: Given
    tolerance: float | None
    gates: Gates
    locate: bool
    options: Options
    is_converted_by_them: bool  # Otherwise the options give only the sizes and the library.


def run_both(original: Source, converted: Path, request: Request) -> Verification:
    """What the runs show. `ok` and `identical` are for the caller to set."""
    with open_source(converted) as file:  # A model's weights are read from its file on demand.
        return _Comparison(original, file, request).run()


class _Comparison:
    def __init__(self, original: Source, file: Source, request: Request) -> None:
        assert original.path and file.path
        self.original, self.path = original, original.path
        self.file, self.converted = file, file.path
        self.request, options = request, request.options
        self.sessions = Sessions(options.custom_op_library, options.on_progress)
        self.model = read_onnx(original).model
        self.stored: OrtModel = read_ort(file).model
        narrow_inputs(self.model.graph, options.sizing, self.stored.graph)
        form = dict(self.stored.metadata).get(SHRUNK_TO, "")
        self.form = form if form in MOST_ERROR else ""
        doubts = check_support(self.stored, Target(provider="coreml"), lambda problem: None)
        self.needs_casts = NEEDS_PROVIDER in doubts.warnings
        self.by_accuracy = bool(self.form or request.gates)
        self.judge = Judge(
            _references(self.sessions, self.path),
            output_steps(self.model.graph, Weights(self.model.graph, original, mapped(self.path))),
            is_random(self.model),
            request.tolerance,
        )
        self.accuracy, self.seen = Accuracy(self.model.graph), Seen()

    def run(self) -> Verification:
        on_search = partial(self.sessions.report, "finding inputs")
        sets = InputSets(self.model, self.request.inputs, self.judge.references.plain(), on_search)
        self._compare(sets)
        doubts = Doubts(self.model, sets.given)
        outputs = doubts.weigh(sets.findings, self.seen, self._outputs(not doubts.made_up))
        found = Verification(
            ok=False,
            identical=False,
            differences=tuple(_other_interface(self.model.graph, self.stored.graph)),
            outputs=outputs,
            notes=(*self._on_limit(bool(doubts.made_up)), *doubts.notes, *self.judge.notes),
            input_sets=tuple(sets.labels),
            unjudged=(*doubts.reasons, *idle_gates(self.request.gates, outputs)),
            needed_inputs=tuple(doubts.needed),
            by_accuracy=self.by_accuracy,
        )
        if self.request.locate and self.accuracy.worst:
            return self._located(found, self.accuracy.worst)
        return found

    def _compare(self, sets: InputSets) -> None:
        has_fusions = any(map(saved_fusions, all_graphs(self.stored.graph)))
        replays = (has_fusions or not sets.is_folder) and not self.needs_casts
        manners = ["", f" {REPLAYED}"] if replays else [""]
        for done, manner in enumerate(manners):
            self.sessions.report("comparing", done / len(manners))
            run = self._replaying() if manner else self._load_converted()
            for number, trial in enumerate(sets):
                self.sessions.report("comparing", (done + number / len(sets.labels)) / len(manners))
                actual = self.judge.attempt(run, trial, manner)
                if not self.by_accuracy or self.request.tolerance is not None:
                    self.judge.hear(run, trial, actual, manner)
                if has_fusions or not manner:
                    self.accuracy.add(trial, actual)
                if not manner:
                    self.seen.add(trial.expected)
            del run  # Each session holds all the weights.

    def _load_converted(self) -> Run:
        if not self.needs_casts:
            return self.sessions.load(self.converted, "ORT")
        self.judge.notes[WITH_CASTS] = None
        return self._load_as_onnx(self.file)

    def _load_as_onnx(self, file: Source) -> Run:
        data = joined(decode(file, portable=False, optimized=True).pieces)
        return self.sessions.load(self.converted, "ONNX", data)

    def _load_exposed(self, path: Path, kind: str, data: bytes) -> Run:
        if kind == "ORT" and self.needs_casts:
            return self._load_as_onnx(Source.of_bytes(data))
        return self.sessions.load(path, kind, data)

    def _replaying(self) -> Run:
        with naming(REPLAYED):
            return self.sessions.load(
                self.converted, "ORT", optimizes=True, enable_saved_runtime_optimizations="1"
            )

    def _outputs(self, is_real: bool) -> dict[str, OutputComparison]:
        outputs = {name: self.accuracy.beside(o) for name, o in self.judge.outputs.items()}
        if self.by_accuracy:
            has_tolerance = self.request.tolerance is not None
            for found in self.accuracy.judged(
                self.form, self.request.gates, is_real, has_tolerance
            ):
                is_chance = self.judge.is_random and not found.matches
                if found.name not in outputs or not found.matches:
                    outputs[found.name] = replace(found, judged=found.judged and not is_chance)
        return outputs

    def _on_limit(self, is_made_up: bool) -> Iterator[str]:
        if self.form and not self.request.gates and self.request.tolerance is None:
            yield (
                f"The weights are {self.form}, so the file passes up to a relative error of "
                f"{MOST_ERROR[self.form]}. That only shows that it is not broken: set your own "
                f"limit with --min-cosine or --min-agreement{', on real --inputs' * is_made_up}."
            )

    def _located(self, found: Verification, trial: Trial) -> Verification:
        differs = any(output.judged and not output.matches for output in found.outputs)
        if not differs and not self.form:
            return replace(found, notes=(*found.notes, "No output differs, so nothing is located."))
        self.sessions.report("locating", 0)
        graphs = self.model.graph, self.stored.graph
        changes: dict[str, Any] = {}
        try:
            locator = Locator((self.path, self.converted), graphs, trial, self._load_exposed)
            if self.form:
                changes["layer_errors"] = tuple(locator.layer_errors())
                if any(node.operation.subgraphs for node in graphs[0].nodes):
                    changes["notes"] = (*found.notes, INNER_LAYERS)
                elif not changes["layer_errors"]:
                    changes["notes"] = (*found.notes, "No layer adds more error than rounding.")
            elif stray := locator.first_stray():
                location, part = stray
                options, are_known = self.request.options, self.request.is_converted_by_them
                rules = rules_behind(self.original, graphs[1], part, options, are_known)
                remedy = " ".join(f"--skip-rule {name}" for name in rules)
                changes["location"] = replace(location, rules=rules, remedy=remedy)
            else:
                changes["notes"] = (
                    *found.notes,
                    "No inner value differs, so a saved fusion may be at fault.",
                )
        except UnsupportedModelError as error:
            changes["notes"] = (*found.notes, f"The inner values could not be compared: {error}")
        return replace(found, **changes)


def _references(sessions: Sessions, path: Path) -> References:
    load = partial(sessions.load, path, "ONNX")
    return References(
        plain=cache(load),
        jittered=cache(lambda: load(data=jittered(path.read_bytes()))),
        fused=cache(lambda: load(optimizes=True)),
        fused_without_overflow=cache(lambda: load(optimizes=True, x64quantprecision="1")),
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
