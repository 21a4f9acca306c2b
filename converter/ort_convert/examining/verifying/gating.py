"""Judge the outputs by their accuracy: against the user's limits, or else the default one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median_low
from typing import NamedTuple

from ort_convert.errors import listed
from ort_convert.examining.verifying.pair import ModelPair
from ort_convert.findings import OutputComparison
from ort_convert.running.accuracy import DEFAULT_ERROR, Accuracy
from ort_convert.running.input_sets import InputSet
from ort_convert.running.measures import finite
from ort_convert.running.session import Values

NO_FLOATS = "No output holds floats, so --min-cosine has nothing to judge. Use --min-agreement."
NO_CHOICES = "No output is a label or a row of scores, so --min-agreement has nothing to judge."
UNLIMITED = (
    f"The relative error is above {DEFAULT_ERROR} for {{}}, overall or on most samples. Set your "
    "own limit with --max-error, or pick other outputs with --outputs."
)
RESIZED = "Output {} has another shape on some samples. Pick other outputs with --outputs."
OTHER_NOISE = "The file's random nodes have other names, so output {} is made from other noise."


class AccuracyLimits(NamedTuple):
    tolerance: float | None = None
    min_cosine: float | None = None
    min_agreement: float | None = None
    max_error: float | None = None


class AccuracyJudge:
    """Measures the outputs, and judges them if the weights are smaller or the user sets limits."""

    def __init__(self, pair: ModelPair, limits: AccuracyLimits, patterns: Sequence[str]) -> None:
        self._pair, self._limits = pair, limits
        self._accuracy = Accuracy(pair.source.graph, patterns)
        self.outputs = self._accuracy.outputs
        self.applies = bool(pair.form) or limits._replace(tolerance=None) != AccuracyLimits()
        self.worst: InputSet | None = None  # The set with the largest relative error.
        self._worst_error = -1.0
        self._doubted: dict[str, list[str]] = defaultdict(list)  # The outputs, by the reason.

    def add(self, inputs: InputSet, actual: Values) -> None:
        self._accuracy.add(inputs.label, inputs.expected, actual)
        error = max((output.errors[inputs.label] for output in self.outputs.values()), default=0)
        if error > self._worst_error:
            self.worst, self._worst_error = inputs, error

    def conclude(self, by_rounding: dict[str, OutputComparison]) -> dict[str, OutputComparison]:
        """Add the figures to the other judge's results, and overrule those that are inaccurate."""
        outputs = {name: self._with_figures(found) for name, found in by_rounding.items()}
        for name in self.outputs if self.applies and self.worst else ():
            found, earlier = self._judged(name), outputs.get(name)
            if not earlier or (not found.matches and (found.judged or earlier.matches)):
                outputs[name] = found
        return outputs

    def only_faults(self) -> dict[str, OutputComparison]:
        """The results on made-up inputs, which show no more of a lossy file than that it runs."""
        return {
            name: OutputComparison(
                name, False, finite(each.largest_difference), judged=each.is_broken
            )
            for name, each in self.outputs.items()
        }

    def doubts(self, outputs: Sequence[OutputComparison]) -> Iterator[str]:
        """Why outputs were not judged, and the limits that no output has a figure for."""
        yield from (reason.format(listed(names, most=3)) for reason, names in self._doubted.items())
        measured, limits = [output for output in outputs if output.samples], self._limits
        if not measured:
            return
        if limits.min_cosine is not None and all(o.cosine is None for o in measured):
            yield NO_FLOATS
        if limits.min_agreement is not None and all(o.agreement is None for o in measured):
            yield NO_CHOICES

    def _with_figures(self, found: OutputComparison) -> OutputComparison:
        if not (output := self.outputs.get(found.name)):
            return found
        errors, flips = output.errors, output.flips.values()
        return replace(
            found,
            relative_error=finite(output.error),
            cosine=output.lowest_cosine if output.is_float else None,
            agreement=output.agreement,
            worst_sample=max(errors, key=errors.__getitem__),
            samples=len(errors),
            sample_agreement=1 - len(flips) / len(errors) if output.choices else None,
            flips=tuple(sorted(flips, key=lambda flip: -(flip.margin or 0))),
            by_spectrum=output.is_waveform,
        )

    def _judged(self, name: str) -> OutputComparison:
        """An output must meet the limits that apply to it, or the default one if none does."""
        output, limits = self.outputs[name], self._limits
        found = self._with_figures(OutputComparison(name, False, finite(output.largest_difference)))
        found = replace(found, input_set=found.worst_sample)
        if output.is_broken:
            return found
        pairs = (found.cosine, limits.min_cosine), (found.agreement, limits.min_agreement)
        passes = [have >= least for have, least in pairs if have is not None and least is not None]
        doubt = OTHER_NOISE if self._pair.has_other_noise else ""
        if output.is_resized and output.is_float and all(passes):
            doubt = RESIZED
        if limits.max_error is not None and (output.is_float or not passes):
            passes.append(output.error <= limits.max_error)
        elif not passes and limits.tolerance is None:
            # A few loud samples must not make up for the rest.
            typical = median_low(output.errors.values()) if output.is_float else 0
            passes, doubt = [max(output.error, typical) <= DEFAULT_ERROR], doubt or UNLIMITED
        is_comparable = found.largest_error is not None or output.is_resized or not output.is_float
        if all(passes) and is_comparable:
            return replace(found, matches=True)
        if doubt:
            self._doubted[doubt].append(name)
        return replace(found, judged=not doubt)
