"""Judge the outputs: by what rounding explains, or by their accuracy."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ort_convert.errors import ConvertError, quote
from ort_convert.examining.verifying.pair import ModelPair
from ort_convert.examining.verifying.parts import PartJudge
from ort_convert.examining.verifying.verdicts import DIFFERENT, SAME, Finding, Verdict, unsure
from ort_convert.findings import OutputComparison
from ort_convert.graph.model import SHRUNK_TO
from ort_convert.running import measures
from ort_convert.running.dataflow import is_random
from ort_convert.running.input_sets import InputSet
from ort_convert.running.measures import Deviation, OutputAccuracy, finite
from ort_convert.running.session import Values

# A file with weights of such a form counts as broken beyond this relative error.
MOST_ERROR = {"float16": 0.02, "int8": 0.2, "int4": 0.5}
LEAST_AGREEMENT = 0.8  # An output of labels is broken if a smaller share of them stays the same.
LEAST_MARKS = 20  # Fewer labels other than 0 may all be near ties.
NO_FLOATS = "No output holds floats, so --min-cosine has nothing to judge. Use --min-agreement."
NO_CHOICES = "No output is a label or a row of scores, so --min-agreement has nothing to judge."


class _OutputResult(NamedTuple):
    """One output on one set of inputs. Of two results, `max` gives the graver one."""

    finding: Finding
    error: float
    limit: float
    label: str


class RoundingJudge:
    """Holds each output to what rounding explains, or else to the user's `tolerance`."""

    def __init__(self, pair: ModelPair, tolerance: float | None) -> None:
        self._pair, self._tolerance = pair, tolerance
        self.notes: dict[str, None] = {}  # The notes keep their order, and each is said once.
        self._results: dict[str, list[_OutputResult]] = defaultdict(list)
        self._different: set[str] = set()
        self._seen: set[tuple[str, int]] = set()

    def note(self, text: str) -> None:
        self.notes[text] = None

    def add(self, inputs: InputSet, actual: Values, manner: str) -> None:
        """Judge the outputs that have not differed yet. `manner` tells of replayed fusions."""
        if (run := (inputs.label, _fingerprint(actual))) in self._seen:
            return  # Replaying the saved fusions has changed nothing.
        self._seen.add(run)
        found = {
            name: self._compare(name, inputs.expected, actual)
            for name in inputs.expected | actual
            if name not in self._different
        }
        findings = {name: SAME if each.ratio <= 1 else DIFFERENT for name, each in found.items()}
        beyond = [name for name, each in found.items() if each.ratio > 1 and each.limit < math.inf]
        if beyond and self._tolerance is None:
            try:
                parts = PartJudge(self._pair, inputs, bool(manner))
                findings |= parts.findings(beyond, actual, self.note)
            except ConvertError as failure:
                cause = f"the inner values could not be compared ({failure.cause.rstrip('.')})"
                findings |= dict.fromkeys(beyond, unsure(cause))
        for name, finding in findings.items():
            error, limit = found[name]
            if finding.verdict == Verdict.DIFFERENT:
                self._different.add(name)
            if name in self._different and limit < math.inf:
                cause = f": {finding.cause}" * bool(finding.cause)
                self.note(f"On the {inputs.label} inputs{manner}, {quote(name)} differs{cause}.")
            elif error > limit:
                limit = math.inf
            self._results[name].append(_OutputResult(finding, error, limit, inputs.label))

    def conclude(self, made_up_sets: int) -> tuple[dict[str, OutputComparison], dict[str, str]]:
        """Each output's gravest result, and why some are not judged.

        A few made-up sets may be too wild for a sound model. They are left out, if most are not.
        """
        outputs, causes = {}, {}
        for name, results in self._results.items():
            doubtful = {each for each in results if each.finding.verdict == Verdict.UNSURE}
            if 0 < 2 * len({each.label for each in doubtful}) < made_up_sets:
                finding, _, _, label = max(doubtful)
                self.note(f"The {label} inputs were left out, since on them {finding.cause}.")
                results = [each for each in results if each not in doubtful]
            finding, error, limit, label = max(results)
            is_judged = finding.verdict != Verdict.UNSURE
            outputs[name] = OutputComparison(
                name, finding == SAME, finite(error), finite(limit), label, is_judged
            )
            if not is_judged:
                causes[name] = f"On the {label} inputs, {finding.cause}"
        return outputs, causes

    def _compare(self, name: str, expected: Values, actual: Values) -> Deviation:
        """Where no rounding could explain the difference, there is no limit either."""
        if name in actual and name in expected and type(actual[name]) is type(expected[name]):
            if self._tolerance is not None:
                error = measures.largest_difference(expected[name], actual[name])
                return Deviation(error, self._tolerance)
            if measures.same_ranks(expected[name], actual[name]):
                return measures.deviation(expected[name], actual[name])
        return Deviation(math.inf, math.inf)


def _fingerprint(outputs: Values) -> int:
    arrays = measures.flatten(list(outputs.values()))
    contents = (str(a.tolist()) if a.dtype.kind == "O" else a.tobytes() for a in arrays)
    return hash((*((a.dtype, a.shape) for a in arrays), *contents))


class AccuracyLimits(NamedTuple):
    tolerance: float | None = None
    min_cosine: float | None = None
    min_agreement: float | None = None

    def unused(self, outputs: Sequence[OutputComparison]) -> Iterator[str]:
        """A doubt for each limit that no output has a figure for, since it could never fail."""
        if outputs and self.min_cosine is not None and all(o.cosine is None for o in outputs):
            yield NO_FLOATS
        if outputs and self.min_agreement is not None and all(o.agreement is None for o in outputs):
            yield NO_CHOICES


class AccuracyJudge:
    """Measures all outputs, and judges them if the weights are smaller or the user sets limits."""

    def __init__(self, pair: ModelPair, limits: AccuracyLimits) -> None:
        self._source, self._limits = pair.source, limits
        form = dict(pair.converted.metadata).get(SHRUNK_TO, "")
        self.form = form if form in MOST_ERROR else ""
        self.applies = bool(self.form) or (limits.min_cosine, limits.min_agreement) != (None, None)
        graph = pair.source.graph
        self._outputs = {name: OutputAccuracy(graph, name) for name in graph.outputs}
        self.worst: InputSet | None = None  # The set with the largest relative error.
        self._worst_error = -1.0

    def add(self, inputs: InputSet, actual: Values) -> None:
        for name, expected in inputs.expected.items():
            self._outputs[name].add(inputs.label, expected, actual.get(name))
            if self._outputs[name].worst_error > self._worst_error:
                self.worst, self._worst_error = inputs, self._outputs[name].worst_error

    def conclude(
        self, by_rounding: dict[str, OutputComparison], is_real_data: bool
    ) -> dict[str, OutputComparison]:
        """Add the figures to the other judge's results, and overrule those that are inaccurate."""
        outputs = {name: self._with_figures(found) for name, found in by_rounding.items()}
        for name in self._outputs if self.applies and self.worst else ():
            found = self._judged(name, is_real_data)
            if found and not found.matches:
                outputs[name] = replace(found, judged=found.judged and not is_random(self._source))
            elif found:
                outputs.setdefault(name, found)
        return outputs

    def notes(self, is_made_up: bool) -> Iterator[str]:
        if self.form and self._limits == AccuracyLimits():
            yield (
                f"The weights are {self.form}, so the file passes up to a relative error of "
                f"{MOST_ERROR[self.form]}. That only shows that it is not broken: set your own "
                f"limit with --min-cosine or --min-agreement{', on real --inputs' * is_made_up}."
            )

    def _with_figures(self, found: OutputComparison) -> OutputComparison:
        if not (output := self._outputs.get(found.name)):
            return found
        return replace(
            found,
            relative_error=finite(output.relative_error) if output.is_float else None,
            cosine=min(output.cosines) if output.is_float else None,
            agreement=output.agreement,
            worst_sample=output.worst_sample,
        )

    def _judged(self, name: str, is_real_data: bool) -> OutputComparison | None:
        """An output must meet the limits that apply to it. If none does, it must not be broken."""
        output, limits = self._outputs[name], self._limits
        largest = finite(output.largest_difference)
        found = self._with_figures(OutputComparison(name, True, largest, None, output.worst_sample))
        pairs = (found.cosine, limits.min_cosine), (found.agreement, limits.min_agreement)
        passes = [have >= least for have, least in pairs if have is not None and least is not None]
        if passes:
            is_comparable = largest is not None or output.is_resized
            return replace(found, matches=all(passes) and is_comparable)
        if limits.tolerance is not None:
            return None
        holds = _is_unbroken(output, MOST_ERROR.get(self.form, max(MOST_ERROR.values())))
        # A label that changes on made-up inputs proves nothing: noise makes near ties.
        is_sure = bool(self.form) and not output.is_resized and (output.is_float or is_real_data)
        return replace(found, matches=holds, judged=holds or is_sure)


def _is_unbroken(output: OutputAccuracy, most_error: float) -> bool:
    """A few loud samples, or a background of zeros, must not make up for the rest."""
    if output.is_float:
        wrong = sum(cosine < math.sqrt(1 - most_error**2) for cosine in output.cosines)
        return output.relative_error <= most_error and 2 * wrong <= len(output.cosines)
    keeps_marks = output.marks < LEAST_MARKS or 2 * output.same_marks >= output.marks
    keeps_labels = (output.agreement or 0) >= LEAST_AGREEMENT
    return not output.largest_difference or (keeps_marks and keeps_labels)
