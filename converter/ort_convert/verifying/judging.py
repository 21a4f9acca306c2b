"""Whether a converted model's outputs differ from the source's by more than rounding explains."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ort_convert.errors import UnsupportedModelError, quote
from ort_convert.onnx_format.arrays import Array
from ort_convert.results import OutputComparison
from ort_convert.verifying.bands import LEAST_SCALE, Band, dwarfed_bands, within
from ort_convert.verifying.jitter import nudged, with_noise
from ort_convert.verifying.running import Gap, Run, flatten, forms, gap, least_allowance, magnitude
from ort_convert.verifying.trials import Trial

MARGIN = 2  # Times the spread that was seen.
MOST_SAMPLES = 24  # Sampling stops as soon as the difference is explained.
LOOSE = (
    0.25  # From this share of an output up, an allowance is worth a note, and an error is gross.
)
CHAOS = "On some inputs, rounding alone changes an output greatly, so it was judged loosely."
OVERFLOW = (
    "This CPU's 8-bit kernels overflow on the model, as they do in a default session of the "
    "source, and that difference was let pass. Quantise with reduce_range if you ship to x86 "
    "without VNNI."
)
Outputs = Mapping[str, Any]
Sample = dict[str, list[Gap]]  # By output: how far noise has moved the whole, and each band.


class References(NamedTuple):
    """Sessions of the source. Each is loaded when it is first needed."""

    plain: Callable[[], Run]
    jittered: Callable[[], Run]
    fused: Callable[[], Run]
    fused_without_overflow: Callable[[], Run]


class Ruling(NamedTuple):
    matches: bool
    error: float
    allowed: float
    is_sure: bool = True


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
        self._samples: dict[str, list[Sample]] = {}  # By trial.

    def attempt(self, converted: Run, trial: Trial, manner: str) -> Outputs:
        try:
            return converted(trial.feeds, trial.seconds)
        except UnsupportedModelError as error:
            self._note(f"On the {trial.label} inputs{manner}, which the source takes, {error}")
            return {}

    def hear(self, converted: Run, trial: Trial, actual: Outputs, manner: str) -> None:
        """Keep for each output its first failure, or else its worst doubt or difference."""
        where = f"On the {trial.label} inputs{manner}"
        for name in dict.fromkeys([*trial.expected, *actual]):
            before = self.outputs.get(name)
            if before and differs(before):
                continue
            matches, largest, allowed, is_sure = self._compare(name, trial, actual, converted)
            found = OutputComparison(
                name, matches, _finite(largest), _finite(allowed), trial.label, is_sure
            )
            if not before or _gravity(found) > _gravity(before):
                self.outputs[name] = found
            if differs(found) and found.allowed_error is not None:
                self._note(f"{where}, {quote(name)} differs.")

    def _note(self, text: str) -> None:
        self.notes[text] = None

    def _compare(self, name: str, trial: Trial, actual: Outputs, run: Run) -> Ruling:
        is_in_both = name in actual and name in trial.expected
        if not is_in_both or type(actual[name]) is not type(trial.expected[name]):
            return Ruling(False, math.inf, math.inf)
        expected, values = flatten(trial.expected[name]), flatten(actual[name])
        error = gap(expected, values).largest
        if self.tolerance is not None:
            return Ruling(error <= self.tolerance, error, self.tolerance)
        if error and self.is_random and self._is_chance(name, trial, values, run):
            self._note("The model draws random numbers, so only types and shapes had to agree.")
            return Ruling(True, error, math.inf)
        ruling = self._is_rounding(name, trial, expected, values)
        if not ruling.matches and self._is_overflow(name, trial, values):
            self._note(OVERFLOW)
            return Ruling(True, error, math.inf)
        return ruling

    def _is_rounding(
        self, name: str, trial: Trial, expected: list[Array], values: list[Array]
    ) -> Ruling:
        """The ruling on the whole output, unless a band of it fares worse."""
        ruling = self._rule_on(name, trial, expected, values)
        if ruling.error and forms(expected) == forms(values) == forms(
            flatten(trial.expected[name])
        ):
            for number, band in enumerate(self._bands(name, trial), 1):
                if not ruling.matches and ruling.is_sure:
                    break
                pair = within(band, expected), within(band, values)
                if not (found := self._rule_on(name, trial, *pair, number)).matches:
                    ruling = found
        return ruling

    def _bands(self, name: str, trial: Trial) -> list[Band]:
        """All values of a quantised output are known to one step."""
        return [] if name in self.steps else dwarfed_bands(flatten(trial.expected[name]))

    def _rule_on(
        self, name: str, trial: Trial, expected: list[Array], values: list[Array], part: int = 0
    ) -> Ruling:
        """The limit is on the largest difference. It is less if the typical one is at fault."""
        error, least_scale = gap(expected, values), LEAST_SCALE if part else 0
        least = least_allowance(expected, least_scale=least_scale) + self.steps.get(name, 0)
        if error.largest > least and part:
            least = max(least, MARGIN * self._cancellation(name, trial, part))
        if error.largest <= least:
            return Ruling(True, error.largest, least)
        scale = max([least_scale, *(magnitude(a) for a in expected if a.dtype.kind == "f")])
        allowed = Gap(least, least)
        for sample in self._jittered_gaps(trial):
            spread = sample[name][part]
            # Rounding that tips a length or a label excuses the like, and no other difference.
            if math.isinf(spread.largest) == math.isinf(error.largest):
                allowed = Gap(*map(max, allowed, (MARGIN * size for size in spread)))
            if error.largest <= allowed.largest and error.typical <= allowed.typical:
                if math.isinf(error.largest) and _kinds(expected) != _kinds(values):
                    break
                if allowed.largest > LOOSE * scale:
                    self._note(CHAOS)
                return Ruling(True, error.largest, allowed.largest)
        if error.largest <= allowed.largest < math.inf:
            return Ruling(False, error.largest, error.largest * allowed.typical / error.typical)
        is_sure = bool(self._samples[trial.label]) or error.largest > LOOSE * scale
        return Ruling(False, error.largest, allowed.largest, is_sure)

    def _cancellation(self, name: str, trial: Trial, part: int) -> float:
        """Where large terms cancel, the small rest has their rounding. A nudge shows it."""
        with suppress(UnsupportedModelError):
            moved = self.references.plain()(nudged(trial.feeds), trial.seconds)[name]
            spreads = _gaps(trial.expected[name], moved, self._bands(name, trial))
            return _finite(spreads[part].largest) or 0
        return 0

    def _jittered_gaps(self, trial: Trial) -> Iterator[Sample]:
        samples = self._samples.setdefault(trial.label, [])
        yield from samples
        bands = {name: self._bands(name, trial) for name in trial.expected}
        try:
            while len(samples) < MOST_SAMPLES:
                feeds = with_noise(trial.feeds, len(samples))
                noisy = self.references.jittered()(feeds, trial.seconds)
                samples.append({n: _gaps(trial.expected[n], noisy[n], bands[n]) for n in noisy})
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
            rulings = (self._is_rounding(name, trial, *pair) for pair in pairs)
            return gap(fused, safe).largest > 0 and all(ruling.matches for ruling in rulings)
        return False


def differs(comparison: OutputComparison) -> bool:
    return comparison.judged and not comparison.matches


def _gaps(first: Any, second: Any, bands: list[Band]) -> list[Gap]:
    left, right = flatten(first), flatten(second)
    whole = gap(left, right)
    is_alike = forms(left) == forms(right)
    return [whole, *(gap(within(b, left), within(b, right)) if is_alike else whole for b in bands)]


def _kinds(arrays: list[Array]) -> set[tuple[Any, int]]:
    return {(array.dtype, array.ndim) for array in arrays}


def _gravity(comparison: OutputComparison) -> tuple[bool, bool, float]:
    error = math.inf if comparison.largest_error is None else comparison.largest_error
    return differs(comparison), not comparison.judged, error


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
