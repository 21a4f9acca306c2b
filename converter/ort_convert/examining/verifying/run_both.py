"""What `verify --run` adds: the source and the converted file, run on the same inputs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ort_convert.errors import ConvertError, UnsupportedModelError, quote
from ort_convert.examining.verifying.accuracy import MOST_ERROR, Accuracy, Gates, idle_gates
from ort_convert.examining.verifying.blame import rules_behind
from ort_convert.examining.verifying.doubts import Doubts
from ort_convert.examining.verifying.evidence import Seen
from ort_convert.examining.verifying.feeds import missing_inputs
from ort_convert.examining.verifying.inputs import InputSets, narrow_inputs
from ort_convert.examining.verifying.judging import Judge
from ort_convert.examining.verifying.locating import Locator
from ort_convert.examining.verifying.pair import REPLAYED, Pair
from ort_convert.examining.verifying.running import flatten, forms
from ort_convert.examining.verifying.samples import Given, Samples
from ort_convert.examining.verifying.sessions import Sessions
from ort_convert.examining.verifying.steering import is_random
from ort_convert.examining.verifying.trials import Trial
from ort_convert.graph.model import SHRUNK_TO, Graph
from ort_convert.graph.streams.progress import listener
from ort_convert.graph.streams.source import Source, open_source
from ort_convert.pipeline.options import Options
from ort_convert.results import Difference, OutputComparison, Verification

INNER_LAYERS = "Layers inside Loop and Scan are not ranked. `to-ort --json` lists their loss."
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
    sessions = Sessions(request.options.custom_op_library, listener.get())
    with open_source(converted) as file:
        return _Comparison(Pair(original, file, sessions), request).run()


class _Comparison:
    def __init__(self, pair: Pair, request: Request) -> None:
        self.pair, self.request = pair, request
        self.model, self.stored, self.sessions = pair.source, pair.stored, pair.sessions
        self.samples = Samples(request.inputs, self.model.graph)
        narrow_inputs(self.model.graph, request.options.sizing, self.stored.graph)
        form = dict(self.stored.metadata).get(SHRUNK_TO, "")
        self.form = form if form in MOST_ERROR else ""
        self.by_accuracy = bool(self.form or request.gates)
        self.judge = Judge(pair, request.tolerance)
        self.accuracy, self.seen = Accuracy(self.model.graph), Seen()

    def run(self) -> Verification:
        on_search = partial(self.sessions.report, "finding inputs")
        try:
            source = self.pair.load_source()
        except UnsupportedModelError as error:
            self.pair.load_converted(is_replayed=False)  # It raises if the file fails too.
            cause = f"The file loads, but its source does not, so nothing was compared. {error}"
            return Verification(False, False, (), (), (), unjudged=(cause,))
        sets = InputSets(self.model, self.samples, source, on_search)
        self._compare(sets)
        doubts = Doubts(self.model, sets.given)
        judged, causes = self.judge.conclude(0 if sets.given else len(sets.labels))
        measured = self._outputs(judged, not doubts.made_up)
        outputs = doubts.weigh(sets.findings, self.seen, measured, causes)
        notes = [*self.samples.notes, *[WITH_CASTS] * self.pair.needs_casts, *self.judge.notes]
        found = Verification(
            ok=False,
            identical=False,
            differences=tuple(_other_interface(self.model.graph, self.stored.graph)),
            outputs=outputs,
            notes=(*self._on_limit(bool(doubts.made_up)), *doubts.notes, *notes),
            input_sets=tuple(sets.labels),
            unjudged=(*doubts.reasons, *idle_gates(self.request.gates, outputs)),
            needed_inputs=tuple(doubts.needed),
            by_accuracy=self.by_accuracy,
        )
        if self.request.locate and self.accuracy.worst:
            return self._located(found, self.accuracy.worst)
        return found

    def _compare(self, sets: InputSets) -> None:
        has_fusions = self.pair.has_fusions
        replays = (has_fusions or not self.samples.is_folder) and not self.pair.needs_casts
        manners = ["", f" {REPLAYED}"] if replays else [""]
        is_strict, heard = not self.by_accuracy or self.request.tolerance is not None, set()
        for done, manner in enumerate(manners):
            self.sessions.report("comparing", done / len(manners))
            run = self.pair.load_converted(is_replayed=bool(manner))
            for number, trial in enumerate(sets):
                self.sessions.report("comparing", (done + number / len(sets.labels)) / len(manners))
                actual = self.judge.attempt(run, trial, manner)
                case = (number, _fingerprint(actual))  # Replaying often changes nothing.
                if is_strict and case not in heard:
                    self.judge.hear(trial, actual, manner)
                    heard.add(case)
                if has_fusions or not manner:
                    self.accuracy.add(trial, actual)
                if not manner:
                    self.seen.add(trial.expected)
            del run  # Each session holds all the weights.

    def _outputs(
        self, judged: dict[str, OutputComparison], is_real: bool
    ) -> dict[str, OutputComparison]:
        outputs = {name: self.accuracy.beside(o) for name, o in judged.items()}
        if self.by_accuracy:
            has_tolerance = self.request.tolerance is not None
            for found in self.accuracy.judged(
                self.form, self.request.gates, is_real, has_tolerance
            ):
                is_chance = not found.matches and is_random(self.model)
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
        changes: dict[str, Any] = {}
        try:
            locator = Locator(self.pair.twins(trial.feeds, is_exact=False))
            if self.form:
                changes["layer_errors"] = tuple(locator.layer_errors())
                if any(node.operation.subgraphs for node in locator.source.graph.nodes):
                    changes["notes"] = (*found.notes, INNER_LAYERS)
                elif not changes["layer_errors"]:
                    changes["notes"] = (*found.notes, "No layer adds more error than rounding.")
            elif stray := locator.first_stray():
                location, part = stray
                options, are_known = self.request.options, self.request.is_converted_by_them
                rules = rules_behind(
                    self.pair.original, self.stored.graph, part, options, are_known
                )
                remedy = " ".join(f"--skip-rule {name}" for name in rules)
                changes["location"] = replace(location, rules=rules, remedy=remedy)
            else:
                changes["notes"] = (
                    *found.notes,
                    "No inner value differs, so a saved fusion may be at fault.",
                )
        except ConvertError as error:
            changes["notes"] = (*found.notes, f"The inner values could not be compared: {error}")
        return replace(found, **changes)


def _fingerprint(outputs: Mapping[str, Any]) -> int:
    arrays = flatten(list(outputs.values()))
    contents = (str(a.tolist()) if a.dtype.kind == "O" else a.tobytes() for a in arrays)
    return hash((*forms(arrays), *contents))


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
