"""Run each part of the converted file on the source's own values, and hold it to rounding.

Many sound models magnify a change in a last bit, so their outputs differ by more than rounding. A
part that starts from the source's values inherits no difference, and a fault in it stands out.
"""

from collections.abc import Collection, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from ort_convert.errors import quote
from ort_convert.examining.verifying.accuracy import sums_of
from ort_convert.examining.verifying.flow import name_of, with_inner
from ort_convert.examining.verifying.limits import QUANTISED_DRIFT, excess, quantises
from ort_convert.examining.verifying.running import NEAR_ZERO, forms, gap
from ort_convert.examining.verifying.steering import draws
from ort_convert.examining.verifying.twins import Twins, Values
from ort_convert.examining.verifying.verdicts import DIFFERENT, SAME, Finding, unsure

MOST_ROUNDS = 4
NUDGED_BIT = 21  # Of a float's fraction, counted from the point.
FEW_BITS = 10  # Values with no more may be masks, counts or pixels, which have no rounding.
MARGIN = 8  # A part is sensitive if its error is at most so many times what a nudge causes.
LEEWAY = 10  # A sensitive part passes up to so many times its limit.
MOST_STEPS = 2  # For a part with several quantisers, which optimisers merge.


class Parts:
    def __init__(self, twins: Twins, steps: Mapping[str, float]) -> None:
        self.twins, self.steps = twins, steps

    def findings(self, outputs: Collection[str]) -> dict[str, Finding]:
        """For each output, the worst of the parts that lead to it.

        A twin that differs may be another value under an old name. So further rounds pass such
        values on as they are. If one was wrong, that shows in the parts behind it.
        """
        twins, best = self.twins, dict.fromkeys(outputs, DIFFERENT)
        inner = set(twins.cuts) - {*twins.source.graph.outputs, *twins.drawn}
        passed_on: Values = {}
        for rounds_left in reversed(range(MOST_ROUNDS)):
            found = twins.by_parts(passed_on)
            # A tiny value may be a scale, so its error counts until the parts behind it have shown
            # what it does.
            strict = inner if rounds_left else ()
            parts = {n: self._finding(n, found[n], n in strict) for n in twins.expected}
            parts |= {name: SAME for name in passed_on if not gap([passed_on[name]], [found[name]])}
            for output in outputs:
                worst = max(parts[name] for name in twins.leading_to(output))
                best[output] = min(best[output], worst)
            strays = {name for name in inner if parts[name] != SAME}
            if max(best.values()) == SAME or not strays:
                break
            # A value may stray only because its part has read a false twin.
            passed_on |= {n: found[n] for n in strays if strays.isdisjoint(twins.read_for(n))}
            del found
        return best

    def _finding(self, name: str, found: Any, is_strict: bool) -> Finding:
        twins, wanted = self.twins, self.twins.expected[name]
        if name in twins.drawn:
            return SAME if forms([wanted]) == forms([found]) else DIFFERENT
        measure = partial(excess, near_zero=0 if is_strict else NEAR_ZERO)
        if measure(wanted, found).ratio <= 1:
            return SAME
        part, origin = twins.source_part(name), twins.origins[name]
        nodes = [inner for node in part for inner in with_inner(node)]
        # A quantiser that reads one of the source's own values gives just what the source does.
        made = {value for node in nodes for value in node.outputs}
        tipping = [node for node in nodes if quantises(node) and node.inputs[0] in made]
        step = self.steps.get(origin, 0) * min(len(tipping), MOST_STEPS)
        is_half = any(map(twins.is_half, nodes))
        if (ratio := measure(wanted, found, step, is_half).ratio) <= 1:
            return SAME
        place = quote(name_of(part[-1]) if part else name)
        if any(map(draws, nodes)):
            return unsure(f"the random numbers before {place} cannot be repeated")
        may_tip = len(tipping) > bool(step)  # The last one has had its step.
        if not (may_tip and sums_of(wanted, found).relative_error <= QUANTISED_DRIFT):
            moved = measure(twins.in_source[origin], self._nudged[origin], step, is_half)
            if ratio > MARGIN * moved.ratio:
                return DIFFERENT
        return SAME if ratio <= LEEWAY else unsure(f"the nodes up to {place} magnify rounding")

    @cached_property
    def _nudged(self) -> Values:
        """What the source's own parts give if the last bits of their inputs change."""
        source, values = self.twins.source, self.twins.in_source
        fed = {name: _nudge(values[name]) for name in source.tensors if name in self.twins.ends}
        return source.values({n: _nudge(v) for n, v in self.twins.feeds.items()}, fed, fed)


def _nudge(value: Any) -> Any:
    """Equal values stay equal, or a constant channel would seem sensitive."""
    if not isinstance(value, np.ndarray) or value.dtype not in (np.float32, np.float64):
        return value
    bits, length = value.view(f"u{value.itemsize}"), np.finfo(value.dtype).nmant
    tail, last = (bits.dtype.type(2 ** (length - place)) for place in (FEW_BITS, NUDGED_BIT))
    return np.where(bits % tail, bits ^ last, bits).view(value.dtype)
