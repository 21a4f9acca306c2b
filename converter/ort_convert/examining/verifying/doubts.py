"""What the runs leave unjudged, and the inputs that would settle it.

An output is *blank* if a wrong model would give the same, as one that is always NaN is.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ort_convert.errors import listed, quote
from ort_convert.findings import OutputComparison
from ort_convert.formats.onnx.arrays import Array
from ort_convert.graph.model import Model
from ort_convert.graph.value_types import describe_type, shape_of
from ort_convert.running.dataflow import SHAPERS, origins_of, upstream
from ort_convert.running.input_sets import InputSets
from ort_convert.running.measures import flatten
from ort_convert.running.session import Values

UNCHANGING = ("zero", "the same")


class Doubts:
    def __init__(self, model: Model, sets: InputSets) -> None:
        self._model, self._sets, self._given = model, sets, sets.given
        self._ranges: dict[str, _OutputRange] = defaultdict(_OutputRange)
        self.reasons: list[str] = []
        self.notes: list[str] = []  # Lesser doubts, which leave the verdict standing.
        self.needed: dict[str, None] = {}  # The inputs to ask for, in order and each once.

    def add(self, source_outputs: Values) -> None:
        for name, value in source_outputs.items():
            self._ranges[name].add(value)

    def ask_for_samples(self, form: str) -> None:
        cause = f"The weights are {form}, and made-up inputs say nothing of what that costs."
        self.reasons.append(f"{cause} {self._ask_for(self._sets.made_up)}.")

    def conclude(
        self, outputs: dict[str, OutputComparison], causes: Mapping[str, str]
    ) -> tuple[OutputComparison, ...]:
        """Collect the doubts, and return the outputs without the matches that prove nothing."""
        sets = self._sets
        if not sets.labels:
            names = sets.made_up or [*self._given]
            remedy = f" {self._ask_for(names)} or --dim." if names else ""
            self.reasons.append(sets.refusal + remedy)
        elif unvaried := listed(name for name in sets.made_up if name not in sets.varied):
            self.notes.append(
                f"Only the safe values could be tried for {unvaried}. Pass real ones with --inputs."
            )
        unsure = defaultdict(list)
        for name in (name for name in causes if not outputs[name].judged):
            unsure[causes[name]].append(name)
        self.reasons += (
            f"{cause}, so a fault could hide in output {listed(names)}. Say what you accept with "
            "--tolerance or --max-error."
            for cause, names in unsure.items()
        )
        blanks: dict[tuple[str, bool], dict[str, list[str]]] = defaultdict(dict)
        for name, state, inputs in self._blank_outputs():
            # If only the file moves an output, the source's terms cancel, and they were judged.
            if outputs[name].matches and not (state in UNCHANGING and outputs[name].largest_error):
                blanks[state, self._is_suspect(name, state, inputs)][name] = inputs
        for (state, is_suspect), alike in blanks.items():
            subject = "Outputs {} are" if len(alike) > 1 else "Output {} is"
            fact = f"{subject.format(listed(alike))} {state} on every input that was tried"
            if is_suspect:
                inputs = list(dict.fromkeys(name for each in alike.values() for name in each))
                needed = [name for name in inputs if name not in self._given] or inputs
                self.reasons.append(f"{fact}, so a fault could hide. {self._ask_for(needed)}.")
                outputs |= {n: replace(outputs[n], matches=False, judged=False) for n in alike}
            else:
                self.notes.append(f"{fact}.")
        return tuple(outputs.values())

    def _blank_outputs(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each blank output, with what it always is, and the inputs that it is computed from."""
        graph, given = self._model.graph, self._given
        truths = {n: x for n, x in given.items() if isinstance(x, np.ndarray) and x.dtype == bool}
        flags = {name: bool(value.item()) for name, value in truths.items() if value.size == 1}
        origins = cache(lambda shaping: origins_of(self._model, {} if shaping else SHAPERS, flags))
        all_inputs = [name for name in graph.inputs if name in given] + self._sets.made_up
        for name, seen in self._ranges.items():
            state = seen.blank_state()
            if not state or (state == "empty" and 0 in (shape_of(graph.types.get(name)) or ())):
                continue
            before = upstream([name], origins(state == "empty"))
            inputs = [each for each in all_inputs if each in before]
            was_varied = seen.runs > 1 and not self._sets.varied.isdisjoint(inputs)
            # An output that no input reaches is a constant, which one run judges.
            if inputs and (was_varied or state not in UNCHANGING):
                yield name, state, inputs

    def _is_suspect(self, name: str, state: str, inputs: list[str]) -> bool:
        """Whether a blank output prevents a verdict. Otherwise sound models often have one."""
        if state == "partly NaN":  # On real data, the NaN is what the model means.
            return any(each not in self._given for each in inputs)
        if state in UNCHANGING and not self._ranges[name].is_float:  # A label has its scores.
            return not any(seen.varies() for seen in self._ranges.values())
        return state != "the same" or self._ranges[name].most_elements > 1

    def _ask_for(self, names: list[str]) -> str:
        self.needed |= dict.fromkeys(names)
        types = self._model.graph.types
        typed = {name: f" {describe_type(types[name])}" for name in names if name in types}
        described = listed(names, lambda name: quote(name) + typed.get(name, ""))
        kind = "other" if all(name in self._given for name in names) else "real"
        return f"Give {kind} values for {described} with --inputs"


class _OutputRange:
    """The least and the greatest that each element of an output has been, or else NaN."""

    def __init__(self) -> None:
        self.low: Array = np.array(np.nan)
        self.high: Array = np.array(np.nan)
        self.runs = self.most_elements = 0
        self.is_float = False

    def add(self, value: Any) -> None:
        arrays = [] if value is None else flatten(value)
        floats = [array for array in arrays if array.dtype.kind == "f"]
        parts = [_numbers(array) for array in floats or arrays if array.size]
        if not parts:
            return
        low = high = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=None)
        if self.runs:
            low, high = _merged(np.fmin, self.low, low), _merged(np.fmax, self.high, high)
        self.low, self.high = low, high
        self.runs += 1
        self.most_elements = max(self.most_elements, sum(part.size for part in parts))
        self.is_float = bool(floats)

    def varies(self) -> bool:
        return bool((self.low < self.high).any())

    def blank_state(self) -> str:
        if not self.runs:
            return "empty"
        if not (np.isfinite(self.low) | np.isfinite(self.high) | (self.low < self.high)).any():
            return "NaN" if np.isnan(self.low).all() else "infinite"
        if np.isnan(self.low).any():
            return "partly NaN"
        return "" if self.varies() else "the same" if self.low.any() else "zero"


def _numbers(array: Array) -> Array:
    if array.dtype.kind in "fiub":
        return array
    return np.array([hash(item) for item in array.reshape(-1).tolist()]).reshape(array.shape)


def _merged(extreme: np.ufunc, first: Array, second: Array) -> Array:
    """Along an axis whose size differs between the runs, all elements count as one."""
    axes = None
    if first.ndim == second.ndim:
        axes = tuple(axis for axis, size in enumerate(first.shape) if size != second.shape[axis])
    reduced = (extreme.reduce(array, axes, keepdims=axes is not None) for array in (first, second))
    return np.asarray(extreme(*reduced))
