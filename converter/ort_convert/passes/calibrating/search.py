"""Try plans, from the fastest to the most accurate, on samples that they were not fitted to."""

from collections.abc import Callable, Sequence
from math import inf, sqrt

import numpy as np

from ort_convert.passes.calibrating.planning import Harms, Plan, Planner
from ort_convert.running.accuracy import Accuracy, OutputAccuracy

# A price says how many times the fastest plan's time it is worth to remove all of that plan's harm.
PRICES = [0, *(1.6**power for power in range(-9, 22))]
SPENT = 0.18  # The share of the time saved that may be spent on accuracy.
NEGLIGIBLE = 0.003**2  # A harm that no user would pay time to lower.
MOST_TRIALS = 5
DEVIATIONS = 3  # Other samples may raise the squared error by so many standard errors.
CAUTION = 0.85  # An app's inputs differ from the samples, so the search aims below the limit.


def plans(planner: Planner, harms: Harms, may_widen: bool) -> list[Plan]:
    """The plans worth trying. Each is slower than the one before it, and more accurate."""
    found = [fastest := planner.plan(harms, 0, may_widen)]
    unit_price = (fastest.time or 1) / max(fastest.harm, 1e-30)
    for price in (*PRICES, 1e15):
        if found[-1].integer or may_widen:
            plan = planner.plan(harms, price * unit_price, may_widen)
            found += [plan] * (plan[:2] != found[-1][:2])
    return found


def best_bargain(candidates: Sequence[Plan], float_time: float) -> int:
    """The plan to start from: give up a little speed while 1% more time saves 1% of the error."""
    most = candidates[0].time + SPENT * (float_time - candidates[0].time)
    merits = [sqrt(plan.harm + NEGLIGIBLE) * plan.time for plan in candidates if plan.time <= most]
    return merits.index(min(merits))


def likely_most(accuracy: Accuracy) -> float:
    """The error on other samples: higher where a few of these make up most of it."""

    def most(output: OutputAccuracy) -> float:
        squares = np.square(np.minimum([*output.errors.values()], 1))
        doubt = squares.std() / max(squares.mean(), 1e-30) / sqrt(len(squares))
        return output.error * sqrt(1 + DEVIATIONS * doubt)

    return max(map(most, accuracy.outputs.values()), default=0)


def fastest_within(
    candidates: Sequence[Plan], limit: float, measure: Callable[[Plan], float]
) -> Plan:
    """The fastest plan that is measured within the limit, or else the last one.

    Each measurement corrects the predictions, which then name the next plan to try.
    """
    failed, passed, factor = -1, len(candidates), 1.0
    passed_error = inf
    for _ in range(MOST_TRIALS):
        open_places = range(failed + 1, passed)
        fitting = (at for at in open_places if factor * sqrt(candidates[at].harm) <= limit)
        at = next(fitting, len(candidates) - 1)
        if not open_places or (at >= passed and passed_error > limit / 2):
            break
        if at >= passed:  # The predictions disagree with the measurements.
            at = (failed + passed) // 2
        error = measure(candidates[at])
        if error <= limit:
            passed, passed_error = at, error
        else:
            failed = at
        factor = error / sqrt(candidates[at].harm or inf)
    return candidates[min(passed, len(candidates) - 1)]
