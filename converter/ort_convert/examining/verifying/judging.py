"""Whether a converted model's outputs differ from the source's by more than rounding explains."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ort_convert.errors import ConvertError, UnsupportedModelError, quote
from ort_convert.examining.verifying.drift import Drift
from ort_convert.examining.verifying.limits import Excess, excess, steps_of
from ort_convert.examining.verifying.pair import Pair
from ort_convert.examining.verifying.parts import Parts
from ort_convert.examining.verifying.running import Run, flatten, gap, kinds
from ort_convert.examining.verifying.trials import Trial
from ort_convert.examining.verifying.verdicts import DIFFERENT, SAME, Finding, Verdict, unsure
from ort_convert.results import OutputComparison

Outputs = Mapping[str, Any]


class Ruling(NamedTuple):
    """On one output, for one set of inputs. The graver one is the greater."""

    finding: Finding
    error: float
    limit: float
    label: str


class Judge:
    def __init__(self, pair: Pair, tolerance: float | None) -> None:
        self.pair, self.tolerance = pair, tolerance
        self.notes: dict[str, None] = {}  # In order, and each once.
        self._gravest: dict[str, dict[Verdict, Ruling]] = defaultdict(dict)
        self._unsure_sets: dict[str, set[str]] = defaultdict(set)

    def attempt(self, converted: Run, trial: Trial, manner: str) -> Outputs:
        try:
            return converted(trial.feeds, trial.seconds)
        except UnsupportedModelError as error:
            self._note(f"On the {trial.label} inputs{manner}, which the source takes, {error}")
            return {}

    def hear(self, trial: Trial, actual: Outputs, manner: str) -> None:
        """An output that has differed once is settled."""
        names = dict.fromkeys([*trial.expected, *actual])
        ends = {
            name: self._compare(name, trial.expected, actual)
            for name in names
            if Verdict.DIFFERENT not in self._gravest[name]
        }
        findings = {name: SAME if end.ratio <= 1 else DIFFERENT for name, end in ends.items()}
        if self.tolerance is None:
            beyond = [name for name, end in ends.items() if end.ratio > 1 and end.limit < math.inf]
            findings |= self._look_inside(beyond, trial, actual, bool(manner)) if beyond else {}
        for name, finding in findings.items():
            error, limit = ends[name]
            if finding.verdict == Verdict.UNSURE:
                self._unsure_sets[name].add(trial.label)
            if finding.verdict == Verdict.DIFFERENT and limit < math.inf:
                cause = f": {finding.cause}" * bool(finding.cause)
                self._note(f"On the {trial.label} inputs{manner}, {quote(name)} differs{cause}.")
            elif error > limit:
                limit = math.inf
            ruling, known = Ruling(finding, error, limit, trial.label), self._gravest[name]
            known[finding.verdict] = max(known.get(finding.verdict, ruling), ruling)

    def conclude(self, made_up_sets: int) -> tuple[dict[str, OutputComparison], dict[str, str]]:
        """Each output's gravest ruling, and why some are not judged.

        A few made-up sets may be too wild for a sound model. They are left out, if most are not.
        """
        outputs, causes = {}, {}
        for name, rulings in self._gravest.items():
            if 0 < 2 * len(self._unsure_sets[name]) < made_up_sets:
                finding, _, _, label = rulings.pop(Verdict.UNSURE)
                self._note(f"The {label} inputs were left out, since on them {finding.cause}.")
            finding, error, limit, label = rulings[max(rulings)]
            is_judged = finding.verdict != Verdict.UNSURE
            outputs[name] = OutputComparison(
                name, finding == SAME, _finite(error), _finite(limit), label, is_judged
            )
            if not is_judged:
                causes[name] = f"On the {label} inputs, {finding.cause}"
        return outputs, causes

    def _note(self, text: str) -> None:
        self.notes[text] = None

    def _compare(self, name: str, expected: Outputs, actual: Outputs) -> Excess:
        """Where no rounding could explain the difference, there is no limit either."""
        is_in_both = name in actual and name in expected
        if not is_in_both or type(actual[name]) is not type(expected[name]):
            return Excess(math.inf, math.inf)
        left, right = flatten(expected[name]), flatten(actual[name])
        if self.tolerance is not None:
            return Excess(gap(left, right), self.tolerance)
        return excess(left, right) if kinds(left) == kinds(right) else Excess(math.inf, math.inf)

    def _look_inside(
        self, names: Collection[str], trial: Trial, actual: Outputs, is_replayed: bool
    ) -> dict[str, Finding]:
        try:
            twins = self.pair.twins(trial.feeds, is_replayed)
            twins.forget_smooth_values()
            steps = steps_of(twins.source.graph, self.pair.constants)
            findings = Parts(twins, steps).findings(names)
            drift = Drift(twins, steps, self.pair.rounded_by_default)
            for name in [name for name in names if findings[name] == SAME]:
                found = drift.findings(name, trial.expected[name], actual[name])
                findings[name] = max(found, default=SAME, key=lambda finding: finding.verdict)
                if findings[name] == SAME:
                    self._note(drift.explanation(name, trial.expected[name]))
        except ConvertError as error:
            cause = f"the inner values could not be compared ({error.cause.rstrip('.')})"
            return dict.fromkeys(names, unsure(cause))
        return findings


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
