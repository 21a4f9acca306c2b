"""The sets of inputs to run a model on: the user's samples, or made-up ones that it takes."""

import math
import time
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ort_convert.errors import ConvertError, UnsupportedModelError, naming
from ort_convert.graph.model import Graph, Model
from ort_convert.graph.value_types import refined, shape_of
from ort_convert.running import dataflow, made_up
from ort_convert.running.made_up import BOLD, LENGTHS, SAFE, InputStyle, ShapeGuess
from ort_convert.running.measures import flatten
from ort_convert.running.samples import Sample, Samples
from ort_convert.running.session import Session, Values, report_stage
from ort_convert.target.shapes.symbols import without_symbols

# A loop may never end on made-up values, so a run gets at most SLOWDOWN times the first one's time.
LEAST_SECONDS, SLOWDOWN = 10.0, 100
MOST_BYTES = 1 << 28  # A larger first set stays the only one, since all are held at once.
MOST_DECODER_GUESSES = 100
MOST_LENGTHS = 6  # So many values are tried for each input that may hold lengths.
SHORT = 16  # The greatest length for an input that may as well be a size or a number of repeats.


class InputSet(NamedTuple):
    label: str
    feeds: Values
    expected: Values  # The outputs of the model that the set was made for.
    seconds: float = math.inf  # When to give up on a run.


def run_within(session: Session, feeds: Values, seconds: float) -> Values:
    deadline = time.monotonic() + seconds
    return session.run(feeds, lambda: time.monotonic() > deadline)


def narrow_inputs(source: Graph, converted: Graph) -> None:
    """Give the source's inputs the sizes that the converted file has fixed."""
    for name in source.inputs:
        declared, stored = source.types.get(name), converted.types.get(name)
        if declared and stored and shape_of(stored) != shape_of(declared):
            fixed = refined(without_symbols(declared), without_symbols(stored))
            source.types[name] = refined(fixed, declared)


class InputSets:
    """Many samples are one set each. Around a single sample, or none, several sets are made up."""

    def __init__(self, model: Model, samples: Samples, session: Session) -> None:
        self._graph, self._session = model.graph, session
        self._later = samples.all[1:]
        self.given = samples.all[0].read() if samples.all else {}
        self.made_up = made_up.missing_inputs(model.graph, self.given)
        self.held: list[InputSet] = []  # All made-up sets, or the first sample's.
        self.varied: set[str] = set()  # The made-up inputs that have had other than safe values.
        self.refusal = ""  # Why there is no set, if there is none.
        if not samples.all:
            of_folder = f"{samples.path} holds no .npz file or test_data_set_*."
            self.refusal = of_folder if samples.path else "The iterable holds no samples."
        elif not samples.is_single:
            self.held.append(self._of_sample(samples.all[0], self.given))
        elif samples.path is not None and not self.given and self.made_up:
            self.refusal = f"{samples.path} holds no arrays."
        else:
            search = _InputSearch(model, self.given, session)
            self.held, self.varied, self.refusal = list(search), search.varied, search.refusal
        self.labels = [each.label for each in self.held] + [each.label for each in self._later]

    def __iter__(self) -> Iterator[InputSet]:
        yield from self.held
        for sample in self._later:
            yield self._of_sample(sample, sample.read())

    def _of_sample(self, sample: Sample, given: Values) -> InputSet:
        with naming(sample.place):
            feeds = made_up.completed(self._graph, given)
            return InputSet(sample.label, feeds, self._session.run(feeds))


class _InputSearch:
    """Finds inputs that a model takes by running it: the safe set, and some of each bold style."""

    def __init__(self, model: Model, given: Values, session: Session) -> None:
        self.graph, self.given, self.session = model.graph, given, session
        self.guesser = made_up.ShapeGuesser(self.graph, given)
        self.names = self.guesser.names
        self.steering = dataflow.steering_values(model)
        self.dividing = dataflow.dividing_values(model)
        # Fused attention indexes its cache by these values, so they always stay safe.
        self.pinned = dataflow.values_reaching(model, dataflow.CACHE_LENGTH_OPERANDS)
        self.known_lengths = dataflow.values_reaching(model, dataflow.LENGTH_OPERANDS)
        self.lengths = list(filter(self._may_be_lengths, self.names))
        self.seconds, self.refusal = LEAST_SECONDS, ""
        self.undefined: set[str] | None = None  # The outputs that have NaN even in the first set.
        self.varied: set[str] = set()
        self.taken: list[ShapeGuess] = []  # The guesses that the model has run on.
        self.only_usual = False  # Whether all the unusual guesses have failed.

    def __iter__(self) -> Iterator[InputSet]:
        report_stage("finding inputs", 0)
        first, label = None, SAFE.label if self.names else "given"
        try:
            values = made_up.completed(self.graph, self.given)
            yield (first := InputSet(label, values, self._run(values, math.inf)))
        except UnsupportedModelError as error:
            self.refusal = error.cause
        except ConvertError as error:  # No style can make up a value of some input's type.
            self.refusal = error.cause
            return
        styles = [*BOLD, *[LENGTHS] * bool(self.lengths)] if self.names else []
        for done, style in enumerate(styles, 1):
            held = [*first.feeds.values(), *first.expected.values()] if first else []
            if sum(array.nbytes for array in flatten(held)) > MOST_BYTES:
                break
            report_stage("finding inputs", done / (len(styles) + 1))
            if found := self._lengths_set() if style is LENGTHS else self._bold_set(style):
                first = first or found
                yield found

    def _bold_set(self, style: InputStyle) -> InputSet | None:
        """If the model refuses the style, find shapes that it takes, then vary fewer inputs."""
        first = next(self._guesses(style))
        if found := self._attempt(style, self._values(style, first)):
            self.taken.append(first)
            self.varied.update(set(self.names) - self.pinned)
            return found
        if not (settled := self._settle_shapes(style)):
            return None
        guess, safe = settled
        bold = self._values(style, guess)
        found = self._vary(style, safe, bold, self.names, is_refused=guess == first)
        return None if found is safe and guess == self.guesser.smallest() else found

    def _lengths_set(self) -> InputSet | None:
        """Let each input that may hold lengths reach the end of an axis, as chance seldom does."""
        if not (settled := self._settle_shapes(LENGTHS)):
            return None
        guess, found = settled
        reaching = []
        for name in self.lengths:
            values = self._full_lengths(name, guess)
            attempts = (self._attempt(LENGTHS, found.feeds | {name: value}) for value in values)
            if longer := next(filter(None, attempts), None):
                found = longer
                reaching.append(name)
        if not reaching:
            return None
        self.varied.update(reaching)
        others = [name for name in self.names if name not in reaching]
        return self._vary(LENGTHS, found, self._values(LENGTHS, guess), others, is_refused=False)

    def _guesses(self, style: InputStyle) -> Iterator[ShapeGuess]:
        good: set[Hashable] = {guess.idea for guess in self.taken}
        unusual: list[ShapeGuess] = []
        if not self.only_usual:
            decoders = islice(self.guesser.for_decoders(style), MOST_DECODER_GUESSES)
            unusual = [*decoders, *self.guesser.long(style)]
            unusual.sort(key=lambda guess: guess.idea not in good)
        # Some decoders take a mask that is too short, and then ignore their cache.
        if all(guess.masks for guess in self.taken):
            yield from filter(self._spans_a_cache, unusual)
        yield from self.guesser.usual(style) or [self.guesser.smallest()]
        yield from unusual
        self.only_usual = not any(guess.idea in good for guess in unusual)
        yield self.guesser.smallest()
        yield from self.taken[:1]

    def _spans_a_cache(self, guess: ShapeGuess) -> bool:
        dims = self.guesser.dims
        return any(len(dims[name]) > 3 for name in self.guesser.caches) and any(
            len(dims[name]) == 2 and (made_up.is_called_mask(name) or name in self.pinned)
            for name in guess.masks[:1]
        )

    def _settle_shapes(self, style: InputStyle) -> tuple[ShapeGuess, InputSet] | None:
        """The first shapes at which the model takes safe values, if need be with full lengths."""
        tried = []
        for guess in self._guesses(style):
            if guess.shapes in tried:
                continue
            tried.append(guess.shapes)
            values = self._values(SAFE, guess)
            full = {n: v for n in self.lengths for v in islice(self._full_lengths(n, guess), 1)}
            for attempt in (values, values | full) if full else (values,):
                if found := self._attempt(style, attempt):
                    self.taken.append(guess)
                    return guess, found
        return None

    def _vary(
        self, style: InputStyle, base: InputSet, bold: Values, names: list[str], is_refused: bool
    ) -> InputSet:
        """Give those inputs their bold values. If the model refuses, try each half of them."""
        values = base.feeds | {name: bold[name] for name in names}
        if names and not is_refused and (found := self._attempt(style, values)):
            self.varied.update(set(names) - self.pinned)
            return found
        middle = len(names) // 2
        for half in (names[:middle], names[middle:]) if middle else ():
            base = self._vary(style, base, bold, half, is_refused=False)
        return base

    def _values(self, style: InputStyle, guess: ShapeGuess) -> Values:
        values = dict(self.given)
        for name, shape in guess.shapes.items():
            own = SAFE if name in self.pinned else style
            if own is not SAFE and name in self.steering:
                own = style._replace(floats=SAFE.floats, integers=(1, 3))
            values[name] = made_up.make_up(self.graph, name, own, shape, name in guess.masks)
            for array in flatten(values[name]) if name in self.dividing else ():
                if array.dtype.kind in "iu":
                    array[array == 0] = 1
        return values

    def _may_be_lengths(self, name: str) -> bool:
        kind = self.graph.types.get(name)
        numbers = "iuf" if name in self.known_lengths else "iu"
        is_list = all(dim == 1 for dim in (shape_of(kind) or ())[1:])
        return is_list and made_up.number_kind(kind) in numbers and name not in self.pinned

    def _full_lengths(self, name: str, guess: ShapeGuess) -> Iterator[Any]:
        """Values that count down from the size of an axis of another input, the longest first."""
        shapes = guess.shapes | self.guesser.given
        sizes = {size for other in shapes.keys() - {name} for size in shapes[other] if size > 1}
        is_per_row = not self.guesser.batch.isdisjoint(self.guesser.dims[name])
        if name in self.steering and not is_per_row and name not in self.known_lengths:
            sizes = {size for size in sizes if size <= SHORT}
        safe = made_up.make_up(self.graph, name, SAFE, guess.shapes[name])
        if safe.dtype.kind != "f":
            sizes = {size for size in sizes if size <= np.iinfo(safe.dtype).max}
        for size in sorted(sizes, reverse=True)[:MOST_LENGTHS]:
            falling = size - np.arange(safe.size).reshape(safe.shape) % size
            yield np.asarray(falling).astype(safe.dtype)

    def _attempt(self, style: InputStyle, values: Values) -> InputSet | None:
        try:
            expected = self._run(values, self.seconds)
        except UnsupportedModelError:
            return None
        is_defined = _undefined(expected).issubset(self.undefined or ())
        return InputSet(style.label, values, expected, self.seconds) if is_defined else None

    def _run(self, values: Values, seconds: float) -> Values:
        start = time.monotonic()
        expected = run_within(self.session, values, seconds)
        if self.undefined is None:
            self.seconds = max(LEAST_SECONDS, SLOWDOWN * (time.monotonic() - start))
            self.undefined = _undefined(expected)
        return expected


def _undefined(outputs: Values) -> set[str]:
    """The outputs with NaN or an overflow of float16, on which kernels need not agree."""
    floats = ((n, a) for n, value in outputs.items() for a in flatten(value) if a.dtype.kind == "f")
    return {n for n, a in floats if np.isnan(a).any() or (a.itemsize == 2 and np.isinf(a).any())}
