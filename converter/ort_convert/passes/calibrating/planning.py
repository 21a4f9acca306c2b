"""Decide what computes in integers, for a given price of error in time.

Times are estimates in nanoseconds, from sizes alone: a clock would make each file differ.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from ort_convert.graph.streams.payloads import Payload
from ort_convert.passes.calibrating.cutting import NO, YES, Decision
from ort_convert.passes.calibrating.layers import Layer
from ort_convert.passes.calibrating.units import Kind, Unit
from ort_convert.passes.compressing.recipe import Choice
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.target.facts import KernelTimes

# A form's harm over that of eight bits, and the time that each byte of its weights is worth.
HARM = {"int4": 150, "int8": 1, "float16": 0}
BYTES, BYTE_TIME = {"int4": 0.5, "int8": 1, "float16": 2}, 0.1


class Harms(NamedTuple):
    """The squared error of the outputs that each rounding causes alone. They nearly add up."""

    values: dict[str, float]
    layers: dict[Unit, float]
    weights: dict[Payload, float]


class Plan(NamedTuple):
    integer: frozenset[Unit]
    wider: dict[Payload, str]  # Weights that get a wider type than they do without samples.
    time: float
    harm: float


class Planner:
    def __init__(
        self,
        graph: Editor,
        units: Sequence[Unit],
        layers: Mapping[Unit, Layer],
        roots: Mapping[str, tuple[str, float]],
        sizes: Mapping[str, float],
        choices: Sequence[Choice],
        times: KernelTimes,
    ) -> None:
        self.units, self.layers = units, layers
        self._times = {unit: _times(unit, layers.get(unit), sizes, times) for unit in units}
        self._choices = {c.uses[0].tensor.payload: c for c in choices if c.form}
        touching: dict[str, list[Unit]] = defaultdict(list)
        self._rounding: dict[str, list[Unit]] = defaultdict(list)
        for unit in units:
            for name in unit.values:
                touching[name].append(unit)
                self._rounding[roots[name][0]].append(unit)
        # Each value's units, whether a float node makes or reads it, and the time to convert.
        self._borders = [
            (near, len(near) <= graph.use_count(x), times.node + times.conversion * sizes[x])
            for x, near in touching.items()
        ]

    def plan(self, harms: Harms, price: float, may_widen: bool) -> Plan:
        forms = {
            payload: _form(choice, harms.weights.get(payload, 0), price, may_widen)
            for payload, choice in self._choices.items()
        }
        decision = Decision()
        for unit, (in_float, in_integers) in self._times.items():
            if layer := self.layers.get(unit):
                _, time, harm = forms.get(layer.tensor.payload, ("", 0, 0))
                in_float += time + price * harm
                in_integers += price * harms.layers.get(unit, 0)
            decision.add_cost(unit, in_integers, in_float)
        for name, harm in harms.values.items():
            decision.add_cost_of_any(YES, self._rounding[name], price * harm)
        for near, has_float, time in self._borders:
            decision.add_cost_of_any(YES, near, time)
            decision.add_cost_of_any(NO, near, time * (not has_float))
        integer = frozenset(self.units) & decision.yeses()
        for unit in integer & self.layers.keys():
            forms.pop(self.layers[unit].tensor.payload, None)
        return self._summed(integer, forms, harms)

    def _summed(
        self,
        integer: frozenset[Unit],
        forms: Mapping[Payload, tuple[str, float, float]],
        harms: Harms,
    ) -> Plan:
        time = sum(times[unit in integer] for unit, times in self._times.items())
        for near, has_float, cost in self._borders:
            is_mixed = not integer.isdisjoint(near) and (has_float or not integer.issuperset(near))
            time += cost * is_mixed
        harm = sum(harm for unit, harm in harms.layers.items() if unit in integer)
        harm += sum(h for x, h in harms.values.items() if not integer.isdisjoint(self._rounding[x]))
        return Plan(
            integer,
            {payload: form for payload, (form, added, _) in forms.items() if added},
            time + sum(added for _, added, _ in forms.values()),
            harm + sum(each for _, _, each in forms.values()),
        )

    @property
    def float_time(self) -> float:
        return sum(in_float for in_float, _ in self._times.values())


def _form(choice: Choice, harm: float, price: float, may_widen: bool) -> tuple[str, float, float]:
    """The best type for a weight, the time that it adds, and its harm."""
    assert choice.form
    own, count = choice.form.type_name, choice.uses[0].tensor.element_count
    forms = [
        (form, (size - BYTES[own]) * count * BYTE_TIME, HARM[form] * harm)
        for form, size in BYTES.items()
        if form == own or (may_widen and size > BYTES[own])
    ]
    return min(forms, key=lambda form: form[1] + price * form[2])


def _times(
    unit: Unit, layer: Layer | None, sizes: Mapping[str, float], times: KernelTimes
) -> tuple[float, float]:
    """The unit's time in float, and in integers."""
    read, made = (sum(sizes[name] for name in names) for names in (unit.inputs, unit.outputs))
    if layer:
        rates = times.depthwise if layer.is_depthwise else times.product
        rows = made / layer.outputs * layer.groups * layer.columns * (prod(layer.taps) > 1)
        work = [
            (made * layer.columns, rates),
            (made, times.result),
            (rows * (not layer.is_depthwise), times.gathering),
            (layer.tensor.element_count, times.weight),
        ]
    elif unit.node.operation.label == "Sigmoid":
        work = [(made, times.sigmoid)]
    elif unit.kind is Kind.MOVE:
        work = [
            (max(read, made) * (unit.gain == 1), times.move),
            (made * (unit.gain != 1), (times.element[0], 0)),
        ]
    else:
        work = [(max(read / len(unit.inputs), made), times.element)]
    in_float, in_integers = (sum(count * rates[n] for count, rates in work) for n in (0, 1))
    return in_float + times.node, in_integers + times.node
