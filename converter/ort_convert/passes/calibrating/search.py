"""Try plans, from the fastest to the most accurate, on samples that they were not fitted to."""

from collections.abc import Callable, Sequence
from math import inf, sqrt

from ort_convert.passes.calibrating.planning import Harms, Plan, Planner

PRICES = [0, *(1.6**power for power in range(-9, 22))]  # Of the fastest plan's harm, in its time.
SPENT = 0.18  # The share of the time saved that may be spent on accuracy.
NEGLIGIBLE = 0.003**2  # A harm that no user would pay time to lower.
MOST_TRIALS = 5
CAUTION = 0.75  # An app's inputs differ from the samples, so the search aims below the limit.


def plans(planner: Planner, harms: Harms, may_widen: bool) -> list[Plan]:
    """Each is slower than the one before it, and more accurate."""
    found = [fastest := planner.plan(harms, 0, may_widen)]
    unit_price = (fastest.time or 1) / max(fastest.harm, 1e-30)
    for price in (*PRICES, 1e15):
        if found[-1].integer or may_widen:
            plan = planner.plan(harms, price * unit_price, may_widen)
            found += [plan] * (plan[:2] != found[-1][:2])
    return found


def best_bargain(candidates: Sequence[Plan], float_time: float) -> int:
    """Spend a little of the time that is saved, as far as each hundredth saves one of the error."""
    most = candidates[0].time + SPENT * (float_time - candidates[0].time)
    merits = [sqrt(plan.harm + NEGLIGIBLE) * plan.time for plan in candidates if plan.time <= most]
    return merits.index(min(merits))


def fastest_within(
    candidates: Sequence[Plan], limit: float, measure: Callable[[Plan], float]
) -> Plan:
    """The fastest plan that is measured within the limit, or else the last one.

    Each measurement corrects the predictions, which then name the next plan to try.
    """
    failed, passed, factor = -1, len(candidates), 1.0
    for _ in range(MOST_TRIALS):
        open_places = range(failed + 1, passed)
        fitting = (at for at in open_places if factor * sqrt(candidates[at].harm) <= limit)
        at = next(fitting, len(candidates) - 1)
        if at not in open_places:
            break
        error = measure(candidates[at])
        failed, passed = (failed, at) if error <= limit else (at, passed)
        factor = error / sqrt(candidates[at].harm or inf)
    return candidates[min(passed, len(candidates) - 1)]
