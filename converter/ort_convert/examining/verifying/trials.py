"""Find sets of inputs that a model takes, by asking it."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ort_convert.errors import UnsupportedModelError, quote
from ort_convert.examining.verifying import feeds, steering
from ort_convert.examining.verifying.feeds import BOLD, LENGTHS, SAFE, Feeds, Recipe
from ort_convert.examining.verifying.layouts import Layout, Layouts
from ort_convert.examining.verifying.running import Run, flatten
from ort_convert.graph.model import Model
from ort_convert.graph.value_types import shape_of

# A loop may never end on values that its author did not foresee.
LEAST_SECONDS, SLOWDOWN = 10.0, 100
MOST_BYTES = 1 << 28  # Of the first set's inputs and outputs. All sets are held at once.
MOST_DECODER_GUESSES = 100
MOST_LENGTHS = 6  # To try for each input that may be one.
SHORT = 16  # The most for a length that may as well be a size or a number of repeats.


class Trial(NamedTuple):
    label: str
    feeds: Feeds
    expected: dict[str, Any]
    seconds: float | None  # When to give up on a run. Only the safe set has no limit.


class Findings(NamedTuple):
    trials: list[Trial]
    varied: set[str]  # The made-up inputs that have had other values than the safe ones.
    refusal: str  # Why there is no trial, if so.


def find_trials(
    model: Model, given: Mapping[str, Any], source: Run, on_progress: Callable[[float], None]
) -> Findings:
    """The safe set, and what the source takes of each bold one."""
    search = _Search(model, given, source)
    for name in search.names:
        if not feeds.can_invent(model.graph.types.get(name)):
            return Findings([], set(), f"No value of the type of {quote(name)} can be made up.")
    trials, refusal = [], ""
    on_progress(0)
    try:
        trials.append(search.run_safe())
    except UnsupportedModelError as error:
        refusal = error.cause
    recipes = [*BOLD, *[LENGTHS] * bool(search.lengths)] if search.names else []
    for done, recipe in enumerate(recipes, 1):
        if trials and _byte_count(trials[0]) > MOST_BYTES:
            break
        on_progress(done / (len(recipes) + 1))
        if trial := search.run_lengths() if recipe is LENGTHS else search.run_bold(recipe):
            trials.append(trial)
    return Findings(trials, search.varied, refusal)


def completed(model: Model, given: Mapping[str, Any], source: Run) -> Feeds:
    """With safe values for the inputs that are not given."""
    if feeds.missing_inputs(model.graph, given):
        return _Search(model, given, source).safe_values()
    return feeds.make_feeds(model.graph, given, {})


class _Search:
    def __init__(self, model: Model, given: Mapping[str, Any], source: Run) -> None:
        self.graph, self.given, self.source = model.graph, given, source
        self.names = feeds.missing_inputs(self.graph, given)
        self.layouts = Layouts(self.graph, given, feeds.known_sizes(self.graph, given, {}))
        self.steering = steering.steering_values(model)
        self.dividing = steering.dividing_values(model)
        self.pinned = steering.cache_length_values(model)
        self.known_lengths = steering.length_values(model)
        self.lengths = list(filter(self._may_be_lengths, self.names))
        self.seconds = LEAST_SECONDS
        self.undefined: set[str] | None = None  # The outputs that are so even in the first set.
        self.varied: set[str] = set()
        self.proven: list[Layout] = []
        self.guesses_fail = False

    def safe_values(self) -> Feeds:
        return self._values(SAFE, self.layouts.smallest())

    def run_safe(self) -> Trial:
        values = self.safe_values()
        return Trial(SAFE.label if self.names else "given", values, self._run(values, None), None)

    def run_bold(self, recipe: Recipe) -> Trial | None:
        """If the source refuses the set, settle the sizes, then vary each input that can be."""
        first = next(self._layouts(recipe))
        if trial := self._attempt(recipe, self._values(recipe, first)):
            self.proven.append(first)
            self.varied.update(set(self.names) - self.pinned)
            return trial
        if not (settled := self._settle(recipe)):
            return None
        layout, tame = settled
        bold = self._values(recipe, layout)
        trial = self._vary(recipe, tame, bold, self.names, is_refused=layout == first)
        return None if trial is tame and layout == self.layouts.smallest() else trial

    def run_lengths(self) -> Trial | None:
        """Let each input that may be a length reach the end of an axis. Chance seldom does."""
        if not (settled := self._settle(LENGTHS)):
            return None
        layout, trial = settled
        reaching = []
        for name in self.lengths:
            values = self._reaching(name, layout)
            attempts = (self._attempt(LENGTHS, trial.feeds | {name: value}) for value in values)
            if longer := next(filter(None, attempts), None):
                trial = longer
                reaching.append(name)
        if not reaching:
            return None
        self.varied.update(reaching)
        others = [name for name in self.names if name not in reaching]
        return self._vary(LENGTHS, trial, self._values(LENGTHS, layout), others)

    def _layouts(self, recipe: Recipe) -> Iterator[Layout]:
        good: set[Hashable] = {layout.guess for layout in self.proven}
        guesses: list[Layout] = []
        if not self.guesses_fail:
            decoders = islice(self.layouts.for_decoders(recipe), MOST_DECODER_GUESSES)
            guesses = [*decoders, *self.layouts.long(recipe)]
            guesses.sort(key=lambda layout: layout.guess not in good)
        # Some decoders take a mask that is too short, and then ignore their cache.
        if all(layout.masks for layout in self.proven):
            yield from filter(self._spans_a_cache, guesses)
        yield from self.layouts.usual(recipe) or [self.layouts.smallest()]
        yield from guesses
        self.guesses_fail = not any(layout.guess in good for layout in guesses)
        yield self.layouts.smallest()
        yield from self.proven[:1]

    def _spans_a_cache(self, layout: Layout) -> bool:
        dims = self.layouts.dims
        return any(len(dims[name]) > 3 for name in self.layouts.caches) and any(
            len(dims[name]) == 2 and (feeds.is_called_mask(name) or name in self.pinned)
            for name in layout.masks[:1]
        )

    def _settle(self, recipe: Recipe) -> tuple[Layout, Trial] | None:
        """The first sizes at which the source takes safe values, or those with full lengths."""
        tried = []
        for layout in self._layouts(recipe):
            if layout.shapes in tried:
                continue
            tried.append(layout.shapes)
            values = self._values(SAFE, layout)
            full = {n: v for n in self.lengths for v in islice(self._reaching(n, layout), 1)}
            for attempt in (values, values | full) if full else (values,):
                if trial := self._attempt(recipe, attempt):
                    self.proven.append(layout)
                    return layout, trial
        return None

    def _vary(
        self, recipe: Recipe, trial: Trial, bold: Feeds, names: list[str], is_refused: bool = False
    ) -> Trial:
        """Give those inputs their bold values. If the source refuses, do so for each half."""
        values = trial.feeds | {name: bold[name] for name in names}
        if names and not is_refused and (taken := self._attempt(recipe, values)):
            self.varied.update(set(names) - self.pinned)
            return taken
        middle = len(names) // 2
        for half in (names[:middle], names[middle:]) if middle else ():
            trial = self._vary(recipe, trial, bold, half)
        return trial

    def _values(self, recipe: Recipe, layout: Layout) -> Feeds:
        values = dict(self.given)
        for name in self.names:
            fitted = SAFE if name in self.pinned else recipe
            if fitted is not SAFE and name in self.steering:
                fitted = recipe._replace(floats=SAFE.floats, integers=(1, 3))
            shape = layout.shapes[name]
            value = feeds.invent(self.graph, name, fitted, shape, name in layout.masks)
            for array in flatten(value) if name in self.dividing else ():
                if array.dtype.kind in "iu":
                    array[array == 0] = 1
            values[name] = value
        return values

    def _may_be_lengths(self, name: str) -> bool:
        kind = self.graph.types.get(name)
        numbers = "iuf" if name in self.known_lengths else "iu"
        is_list = all(dim == 1 for dim in (shape_of(kind) or ())[1:])
        return is_list and feeds.number_kind(kind) in numbers and name not in self.pinned

    def _reaching(self, name: str, layout: Layout) -> Iterator[Any]:
        """Values that count down from the size of an axis of another input, the longest first."""
        shapes = layout.shapes | self.layouts.given
        sizes = {size for other in shapes.keys() - {name} for size in shapes[other] if size > 1}
        is_per_row = not self.layouts.batch.isdisjoint(self.layouts.dims[name])
        if name in self.steering and not is_per_row and name not in self.known_lengths:
            sizes = {size for size in sizes if size <= SHORT}
        safe = feeds.invent(self.graph, name, SAFE, layout.shapes[name])
        if safe.dtype.kind != "f":
            sizes = {size for size in sizes if size <= np.iinfo(safe.dtype).max}
        for size in sorted(sizes, reverse=True)[:MOST_LENGTHS]:
            falling = size - np.arange(safe.size).reshape(safe.shape) % size
            yield np.asarray(falling).astype(safe.dtype)

    def _attempt(self, recipe: Recipe, values: Feeds) -> Trial | None:
        try:
            expected = self._run(values, self.seconds)
        except UnsupportedModelError:
            return None
        if not set(_undefined(expected)).issubset(self.undefined or ()):
            return None
        return Trial(recipe.label, values, expected, self.seconds)

    def _run(self, values: Feeds, seconds: float | None) -> dict[str, Any]:
        start = time.monotonic()
        expected = self.source(values, seconds)
        if self.undefined is None:
            self.seconds = max(LEAST_SECONDS, SLOWDOWN * (time.monotonic() - start))
            self.undefined = set(_undefined(expected))
        return expected


def _byte_count(trial: Trial) -> int:
    return sum(array.nbytes for array in flatten([*trial.feeds.values(), *trial.expected.values()]))


def _undefined(outputs: dict[str, Any]) -> Iterator[str]:
    """Kernels differ in what they make of NaN, and in where float16 overflows."""
    for name, value in outputs.items():
        floats = [array for array in flatten(value) if array.dtype.kind == "f"]
        if any(np.isnan(a).any() or (a.itemsize == 2 and np.isinf(a).any()) for a in floats):
            yield name
