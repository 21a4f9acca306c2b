"""Find sets of inputs that a model takes, by asking it."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ort_convert.analysis import feeds
from ort_convert.analysis.feeds import BOLD, SAFE, Feeds, Recipe, Sizes
from ort_convert.analysis.running import Run, flatten
from ort_convert.analysis.steering import dividing_values, steering_values
from ort_convert.errors import UnsupportedModelError
from ort_convert.graph.model import Model

# A loop may never end on values that its author did not foresee.
LEAST_SECONDS, SLOWDOWN = 10.0, 100
MOST_BYTES = 1 << 28  # Of the safe set's inputs and outputs. All sets are held at once.


class Trial(NamedTuple):
    label: str
    feeds: Feeds
    expected: dict[str, Any]
    seconds: float | None  # When to give up on a run. Only the first set has no limit.


def find_trials(
    model: Model, given: Mapping[str, Any], dims: Mapping[str, int], source: Run
) -> tuple[list[Trial], list[str]]:
    """The safe set and what the source takes of each bold one, with notes for the user."""
    search = _Search(model, given, dims, source)
    trials = []
    try:
        trials.append(search.run_safe())
    except UnsupportedModelError as error:
        cause = error.cause
    held = sum(a.nbytes for t in trials for a in flatten([*t.feeds.values(), *t.expected.values()]))
    if search.names and held <= MOST_BYTES:
        trials += filter(None, map(search.run_bold, BOLD))
    if not trials:
        raise UnsupportedModelError(f"{cause} Give fitting inputs with --inputs or --dim.")
    notes = []
    if search.names and not search.has_varied:
        notes.append("Only the safe values could be tried. Pass real ones with --inputs.")
    return trials, notes


class _Search:
    def __init__(
        self, model: Model, given: Mapping[str, Any], dims: Mapping[str, int], source: Run
    ) -> None:
        self.graph, self.given, self.source = model.graph, given, source
        self.names = feeds.missing_inputs(self.graph, given)
        self.known = feeds.known_sizes(self.graph, given, dims)
        self.steering, self.dividing = steering_values(model), dividing_values(model)
        self.seconds = LEAST_SECONDS
        self.undefined: set[str] | None = None  # The outputs that are so even on safe values.
        self.has_varied = False

    def run_safe(self) -> Trial:
        values = self._values(SAFE, self.known)
        start = time.monotonic()
        expected = self.source(values, None)
        self.seconds = max(LEAST_SECONDS, SLOWDOWN * (time.monotonic() - start))
        self.undefined = set(_undefined(expected))
        return Trial(SAFE.label if self.names else "given", values, expected, None)

    def run_bold(self, recipe: Recipe) -> Trial | None:
        """If the source refuses the set, settle the sizes, then vary each input that can be."""
        choices = feeds.size_choices(self.graph, self.names, self.known, recipe.size)
        if trial := self._attempt(recipe, self._values(recipe, choices[0])):
            self.has_varied = True
            return trial
        for sizes in choices:
            if tame := self._attempt(recipe, self._values(SAFE, sizes)):
                break
        else:
            return None
        bold = self._values(recipe, sizes)
        if sizes is choices[0] or not (trial := self._attempt(recipe, bold)):
            trial = tame
            for name in self.names if len(self.names) > 1 else ():
                trial = self._attempt(recipe, trial.feeds | {name: bold[name]}) or trial
        self.has_varied |= trial is not tame
        return None if trial is tame and sizes == self.known else trial

    def _values(self, recipe: Recipe, sizes: Sizes) -> Feeds:
        values = dict(self.given)
        for name in self.names:
            fitted = recipe
            if recipe is not SAFE and name in self.steering:
                fitted = recipe._replace(floats=SAFE.floats, integers=(1, 3))
            value = feeds.invent(self.graph, name, fitted, sizes)
            for array in flatten(value) if name in self.dividing else ():
                if array.dtype.kind in "iu":
                    array[array == 0] = 1
            values[name] = value
        return values

    def _attempt(self, recipe: Recipe, values: Feeds) -> Trial | None:
        try:
            expected = self.source(values, self.seconds)
        except UnsupportedModelError:
            return None
        if self.undefined is None:
            self.undefined = set(_undefined(expected))
        if not self.undefined.issuperset(_undefined(expected)):
            return None
        return Trial(recipe.label, values, expected, self.seconds)


def _undefined(outputs: dict[str, Any]) -> Iterator[str]:
    """Kernels differ in what they make of NaN, and in where float16 overflows."""
    for name, value in outputs.items():
        floats = [array for array in flatten(value) if array.dtype.kind == "f"]
        if any(np.isnan(a).any() or (a.itemsize == 2 and np.isinf(a).any()) for a in floats):
            yield name
