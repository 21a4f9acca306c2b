"""The outputs that the runs prove nothing about, since a wrong model would give the same."""

from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ort_convert.examining.verifying.feeds import missing_inputs
from ort_convert.examining.verifying.running import flatten
from ort_convert.examining.verifying.steering import tracer
from ort_convert.formats.onnx.arrays import Array
from ort_convert.graph.model import Model
from ort_convert.graph.value_types import shape_of

UNMOVED = ("zero", "the same")


class Blank(NamedTuple):
    output: str
    state: str  # What it is on every input, such as "empty".
    inputs: list[str]  # Those that it is computed from.
    is_decisive: bool  # If not, a sound model often does this, and a note will do.


class Seen:
    """What each output has been so far."""

    def __init__(self) -> None:
        self.ranges: dict[str, _Range] = {}

    def add(self, outputs: Mapping[str, Any]) -> None:
        for name, value in outputs.items():
            self.ranges.setdefault(name, _Range()).add(value)


def blank_outputs(
    model: Model, outputs: Seen, given: Mapping[str, Any], varied: Collection[str]
) -> Iterator[Blank]:
    """An output that no input reaches is a constant, which one run judges, whatever it holds."""
    ranges = outputs.ranges
    flags = {n: bool(v.item()) for n, v in given.items() if _is_flag(v)}
    trace = cache(partial(tracer, model, flags))
    inputs = [name for name in model.graph.inputs if name in given] + missing_inputs(
        model.graph, given
    )
    has_lively = any(seen.varies() for seen in ranges.values())
    for name, seen in ranges.items():
        state = seen.blank_state()
        if not state or (state == "empty" and 0 in (shape_of(model.graph.types.get(name)) or ())):
            continue
        origins = trace(state != "empty")(name)
        behind = [each for each in inputs if each in origins]
        is_varied = any(each in varied for each in behind)
        if not behind or (state in UNMOVED and not (is_varied and seen.runs > 1)):
            continue
        if state == "partly NaN":  # On real data, that is what the model means.
            is_decisive = any(each not in given for each in behind)
        elif state in UNMOVED and not seen.is_float:  # A label beside its scores.
            is_decisive = not has_lively
        else:
            is_decisive = state != "the same" or seen.most_elements > 1
        yield Blank(name, state, behind, is_decisive)


def _is_flag(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "b" and value.size == 1


class _Range:
    """The least and the greatest that each element has been. NaN where it never was a number."""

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
