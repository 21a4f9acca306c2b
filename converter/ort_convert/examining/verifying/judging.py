"""Judge the outputs by what rounding explains."""

import math
from collections import defaultdict
from typing import NamedTuple

from ort_convert.errors import ConvertError, quote
from ort_convert.examining.verifying.pair import ModelPair
from ort_convert.examining.verifying.parts import PartJudge
from ort_convert.examining.verifying.verdicts import DIFFERENT, SAME, Finding, Verdict, unsure
from ort_convert.findings import OutputComparison
from ort_convert.running import measures
from ort_convert.running.input_sets import InputSet
from ort_convert.running.measures import Deviation, finite
from ort_convert.running.session import Values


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
