"""Whether a converted model's outputs differ from the source's by more than rounding explains."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ort_convert.analysis.arrays import Array
from ort_convert.analysis.running import Gap, Run, flatten, forms, gap, least_allowance, magnitude
from ort_convert.analysis.trials import Trial
from ort_convert.errors import UnsupportedModelError, quote
from ort_convert.results import OutputComparison

MARGIN = 2  # Times the spread that was seen.
MOST_SAMPLES = 24  # Sampling stops as soon as the difference is explained.
LOOSE = 0.25  # An allowance from this share of an output up is worth a note.
CHAOS = "On some inputs, rounding alone changes an output greatly, so it was judged loosely."
OVERFLOW = (
    "This CPU's 8-bit kernels overflow on the model, as they do in a default session of the "
    "source, and that difference was let pass. Quantise with reduce_range if you ship to x86 "
    "without VNNI."
)
Outputs = Mapping[str, Any]


class References(NamedTuple):
    """Sessions of the source. Each is loaded when it is first needed."""

    plain: Callable[[], Run]
    jittered: Callable[[], Run]
    fused: Callable[[], Run]
    fused_without_overflow: Callable[[], Run]


class Judge:
    def __init__(
        self,
        references: References,
        steps: Mapping[str, float],
        is_random: bool,
        tolerance: float | None,
    ) -> None:
        self.references = references
        self.steps = steps
        self.is_random = is_random
        self.tolerance = tolerance
        self.outputs: dict[str, OutputComparison] = {}
        self.notes: dict[str, None] = {}  # In order, and each once.
        self._samples: dict[str, list[dict[str, Gap]]] = {}  # By trial.

    def hear(self, converted: Run, trials: list[Trial], manner: str) -> None:
        """Keep for each output its first failure, or else its largest difference."""
        for trial in trials:
            where = f"On the {trial.label} inputs{manner}"
            try:
                actual = converted(trial.feeds, trial.seconds)
            except UnsupportedModelError as error:
                actual = {}
                self._note(f"{where}, which the source takes, {error}")
            for name in dict.fromkeys([*trial.expected, *actual]):
                before = self.outputs.get(name)
                if before and not before.matches:
                    continue
                found = self._compare(name, trial, actual, converted)
                if not before or not found.matches or _size(found) > _size(before):
                    self.outputs[name] = found
                if not found.matches and found.allowed_error is not None:
                    self._note(
                        f"{where}, the limit for {quote(name)} is {found.allowed_error:.3g}."
                    )

    def _note(self, text: str) -> None:
        self.notes[text] = None

    def _compare(self, name: str, trial: Trial, actual: Outputs, run: Run) -> OutputComparison:
        if name not in actual or name not in trial.expected:
            return OutputComparison(name, False, None, None, trial.label)
        expected, values = flatten(trial.expected[name]), flatten(actual[name])
        error = gap(expected, values).largest
        if self.tolerance is not None:
            matches, allowed = error <= self.tolerance, self.tolerance
        elif error and self.is_random and self._is_chance(name, trial, values, run):
            self._note("The model draws random numbers, so only types and shapes had to agree.")
            matches, allowed = True, math.inf
        else:
            matches, allowed = self._is_rounding(name, trial, expected, values)
            if not matches and self._is_overflow(name, trial, values):
                self._note(OVERFLOW)
                matches, allowed = True, math.inf
        return OutputComparison(name, matches, _finite(error), _finite(allowed), trial.label)

    def _is_rounding(
        self, name: str, trial: Trial, expected: list[Array], values: list[Array]
    ) -> tuple[bool, float]:
        """Also the largest difference allowed, which is less if the typical one is at fault."""
        error = gap(expected, values)
        least = least_allowance(expected) + self.steps.get(name, 0)
        if error.largest <= least:
            return True, least
        allowed = Gap(least, least)
        for sample in self._jittered_gaps(trial):
            # Rounding that tips a length or a label excuses the like, and no other difference.
            if math.isinf(sample[name].largest) == math.isinf(error.largest):
                allowed = Gap(*map(max, allowed, (MARGIN * part for part in sample[name])))
            if error.largest <= allowed.largest and error.typical <= allowed.typical:
                if math.isinf(error.largest) and _kinds(expected) != _kinds(values):
                    break
                floats = [magnitude(array) for array in expected if array.dtype.kind == "f"]
                if allowed.largest > LOOSE * max(floats, default=0):
                    self._note(CHAOS)
                return True, allowed.largest
        if error.largest <= allowed.largest < math.inf:
            return False, error.largest * allowed.typical / error.typical
        return False, allowed.largest

    def _jittered_gaps(self, trial: Trial) -> Iterator[dict[str, Gap]]:
        samples = self._samples.setdefault(trial.label, [])
        yield from samples
        try:
            while len(samples) < MOST_SAMPLES:
                noisy = self.references.jittered()(trial.feeds, trial.seconds)
                samples.append(
                    {n: gap(flatten(trial.expected[n]), flatten(noisy[n])) for n in noisy}
                )
                yield samples[-1]
        except UnsupportedModelError as error:
            self._note(f"The source's sensitivity is unknown, so consider --tolerance: {error}")

    def _is_chance(self, name: str, trial: Trial, values: list[Array], converted: Run) -> bool:
        """Whether either model varies this output from run to run; its shape, if that differs."""
        expected = flatten(trial.expected[name])
        same_form = forms(expected) == forms(values)
        runs = [(self.references.plain(), expected), (converted, values)]
        with suppress(UnsupportedModelError):
            for run, first in runs * MOST_SAMPLES if _kinds(expected) == _kinds(values) else ():
                again = flatten(run(trial.feeds, trial.seconds)[name])
                if gap(first, again).largest if same_form else forms(first) != forms(again):
                    return True
        return False

    def _is_overflow(self, name: str, trial: Trial, values: list[Array]) -> bool:
        """Whether the file computes as the fused source does, which errs by this CPU's fault alone.

        Without VNNI, x86 kernels add pairs of uint8 times int8 products in 16 bits, and saturate.
        """
        with suppress(UnsupportedModelError):
            fused, safe = (
                flatten(load()(trial.feeds, trial.seconds)[name])
                for load in (self.references.fused, self.references.fused_without_overflow)
            )
            pairs = (flatten(trial.expected[name]), safe), (fused, values)
            verdicts = (self._is_rounding(name, trial, *pair) for pair in pairs)
            return gap(fused, safe).largest > 0 and all(is_rounding for is_rounding, _ in verdicts)
        return False


def _kinds(arrays: list[Array]) -> set[tuple[Any, int]]:
    return {(array.dtype, array.ndim) for array in arrays}


def _size(comparison: OutputComparison) -> float:
    return math.inf if comparison.largest_error is None else comparison.largest_error


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
