"""Make up a model's inputs: seeded values in several styles, and shapes to try them at."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ort_convert.errors import ConvertError, quote
from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import ELEMENTS, STRING
from ort_convert.graph.model import Graph
from ort_convert.graph.value_types import SequenceType, TensorType, ValueType, shape_of
from ort_convert.running.session import Values

Sizes = Mapping[str, int]  # The sizes of open dimensions, by their names.
InputShapes = dict[str, tuple[int, ...]]
MANY_ELEMENTS, FEW_ELEMENTS = 1 << 22, 1 << 15
# Lengths for models that refuse short inputs, and how large an input may be at each. The longest
# are for plain audio: attention over so many steps would not fit in memory.
LONG = {224: MANY_ELEMENTS, 256: MANY_ELEMENTS, 1024: 1 << 20}
LONG_FOR_SIGNALS = {3000: 1 << 18, 16000: 1 << 15, 64000: 1 << 17}
MOST_MASKS = 8  # So many inputs are tried as a decoder's mask.


class InputStyle(NamedTuple):
    label: str
    floats: tuple[float, float]
    integers: tuple[int, int]  # Both ends are included.
    true_share: float
    open_size: int
    most_elements: int = FEW_ELEMENTS  # Most styles keep an input small, to save time.


# Nearly every model takes the safe style. 1 is valid as an index, a length and a mask, and it
# broadcasts. The floats are positive, since an input may be a scale or the argument of a root.
SAFE = InputStyle("safe", (0.5, 1), (1, 1), 1, 1)
BOLD = (
    InputStyle("signed", (-2, 2), (0, 1), 0, 2, MANY_ELEMENTS),
    InputStyle("large", (-20, 20), (-128, 127), 0.5, 4),
    InputStyle("small", (-0.02, 0.02), (0, 4), 0.5, 5),
    InputStyle("positive", (0, 255), (0, 255), 0.5, 6),
    InputStyle("unit", (0, 1), (1, 9), 1, 4),
)
LENGTHS = InputStyle("lengths", (-2, 2), (0, 9), 0.5, 4, MANY_ELEMENTS)


def missing_inputs(graph: Graph, given: Collection[str] = ()) -> list[str]:
    """The inputs that are not given, and have no default."""
    present = {*graph.constant_names, *given}
    return [name for name in graph.inputs if name not in present]


def completed(graph: Graph, given: Values) -> Values:
    """The given inputs, and safe values for the missing ones."""
    shapes = ShapeGuesser(graph, given).smallest().shapes
    return given | {name: make_up(graph, name, SAFE, shape) for name, shape in shapes.items()}


def is_called_mask(name: str) -> bool:
    return "mask" in name.lower()


def number_kind(kind: ValueType | None) -> str:
    """numpy's letter for a tensor's numbers, such as "f" for floats. "O" if it holds none."""
    if isinstance(kind, TensorType) and kind.element in ELEMENTS.keys() - {STRING}:
        return dtype_of(kind.element).kind
    return "O"


def make_up(
    graph: Graph, name: str, style: InputStyle, shape: Sequence[int], is_mask: bool = False
) -> Any:
    random = np.random.default_rng([graph.inputs.index(name), *style.label.encode()])

    def value_of(kind: ValueType | None) -> Any:
        if isinstance(kind, SequenceType):
            return [value_of(kind.item) for _ in range(2)]
        if not (isinstance(kind, TensorType) and kind.element in ELEMENTS):
            raise ConvertError(f"No value of the type of {quote(name)} can be made up.")
        if kind.element == STRING:
            return np.full(shape, "text" if style is SAFE else f"Some {style.label} text", object)
        dtype = dtype_of(kind.element)
        if (is_mask or is_called_mask(name)) and len(shape) > 1 and style is not SAFE:
            # Fused attention knows only 0 and 1, and every row needs something to attend to.
            kept = random.random(shape) < 0.6
            kept[..., :1] = True
            return kept.astype(dtype)
        if dtype.kind == "b":
            return np.asarray(random.random(shape) < style.true_share)
        if dtype.kind in "iu":
            low, high = style.integers
            low, high = max(low, np.iinfo(dtype).min), min(high, np.iinfo(dtype).max)
            return np.asarray(random.integers(low, high, shape, endpoint=True)).astype(dtype)
        return np.asarray(random.uniform(*style.floats, shape)).astype(dtype)

    return value_of(graph.types.get(name))


class ShapeGuess(NamedTuple):
    shapes: InputShapes
    idea: Hashable = None  # Guesses that differ only in their sizes have the same idea.
    masks: tuple[str, ...] = ()  # The inputs that this guess takes for masks.


class ShapeGuesser:
    """Guesses at the shapes of the missing inputs, in the order in which to try them."""

    def __init__(self, graph: Graph, given: Values) -> None:
        self.names = missing_inputs(graph, given)
        self.given = {n: tuple(x.shape) for n, x in given.items() if hasattr(x, "shape")}
        self.known = {  # The sizes that the given inputs settle.
            dim: size
            for name, shape in self.given.items()
            for dim, size in zip(shape_of(graph.types.get(name)) or (), shape, strict=False)
            if isinstance(dim, str)
        }
        self.dims = {n: _dimensions(graph.types.get(n)) for n in (*self.names, *self.given)}
        places = [
            (name, axis, dim)
            for name in self.names
            for axis, dim in enumerate(self.dims[name])
            if isinstance(dim, str)
        ]
        self.axes = {dim: axis for _, axis, dim in places}
        self.batch = {dim for name, axis, dim in places if not axis and len(self.dims[name]) > 1}
        self.floating = {
            dim for name, _, dim in places if number_kind(graph.types.get(name)) == "f"
        }
        # A cache has more axes than the tokens, their embeddings and their masks.
        least_rank = 4 if any(len(dims) > 3 for dims in self.dims.values()) else 3
        deep = {name: dims for name, dims in self.dims.items() if len(dims) >= least_rank}
        self.caches = {name: dims for name, dims in deep.items() if not _ends_open(dims)} or deep

    def smallest(self) -> ShapeGuess:
        return ShapeGuess(self._shapes({}))

    def usual(self, style: InputStyle) -> list[ShapeGuess]:
        """Sizes that tell the axes apart, equal sizes, and sizes that can be halved often."""
        choices = [
            {dim: style.open_size + n % 3 for n, dim in enumerate(self.axes)},
            dict.fromkeys(self.axes, style.open_size),
            {dim: 32 if axis else 1 for dim, axis in self.axes.items()},
        ]
        guesses = (ShapeGuess(self._shapes(sizes)) for sizes in choices)
        return [guess for guess in guesses if self._is_small(guess, style.most_elements)]

    def for_decoders(self, style: InputStyle) -> Iterator[ShapeGuess]:
        """A decoder's mask spans its cache and the new tokens. Some take one token at a time."""
        if not self.caches:
            return
        size = style.open_size
        in_cache = {dim for name in self.caches for dim in self.dims[name]}
        steps_and_pasts = [(size + 1, size + 2), (size, size), (1, size + 1)]
        for number, ((step, past), batch) in enumerate(product(steps_and_pasts, (size, 1))):
            sizes = {dim: past if dim in in_cache else step for dim in self.axes}
            sizes |= dict.fromkeys(self.batch, batch)
            for guess in (*self._with_totals(sizes), ShapeGuess(self._shapes(sizes))):
                if self._is_small(guess, MANY_ELEMENTS):
                    yield guess._replace(idea=(number, guess.idea))

    def _with_totals(self, sizes: Sizes) -> Iterator[ShapeGuess]:
        """Each way to make the last axis of some input the sum of a cache's and another input's."""
        shapes = self._shapes(sizes) | self.given
        pasts = _one_axis_per_size(self._lengths(self.caches, shapes))
        for masks in self._possible_masks()[:MOST_MASKS] if pasts else ():
            others = [name for name in self.dims if name not in masks and name not in self.caches]
            steps = _one_axis_per_size(self._lengths(others, shapes)) or {None: 1}
            for (cache, past), (tokens, step) in product(pasts.items(), steps.items()):
                idea, mask = (masks, cache, tokens), masks[0]
                if mask in self.names and _ends_open(self.dims[mask]):
                    spanning = {name: (*shapes[name][:-1], past + step) for name in masks}
                    yield ShapeGuess(self._shapes(sizes) | spanning, idea, masks)
                elif (rest := shapes[mask][-1] - step) > 0:  # A fixed mask sets the cache's size.
                    dims = (dim for name in self.caches for dim in self.dims[name])
                    open_pasts = {
                        d: rest for d in dims if isinstance(d, str) and d not in self.batch
                    }
                    yield ShapeGuess(self._shapes({**sizes, **open_pasts}), idea, masks)

    def _possible_masks(self) -> list[tuple[str, ...]]:
        """Each input alone, the likeliest first, and then the groups that share a last axis."""
        ends = {
            name: dims[-1]
            for name, dims in self.dims.items()
            if dims and name not in self.caches and self.given.get(name) != ()
        }
        sharers = Counter(ends.values())
        ranked = sorted(ends, key=lambda name: (not is_called_mask(name), sharers[ends[name]]))
        groups = [tuple(n for n in self.names if ends.get(n) == end) for end in sharers]
        return [*((name,) for name in ranked), *(group for group in groups if len(group) > 1)]

    def _lengths(self, names: Iterable[str], shapes: InputShapes) -> Iterator[tuple[Hashable, int]]:
        """The axes that may count tokens, with their sizes: an input's open ones, or else all."""
        for name in names:
            pairs = zip(self.dims[name], shapes[name], strict=False)
            axes = [(axis, d, size) for axis, (d, size) in enumerate(pairs) if d not in self.batch]
            for axis, _, size in reversed([a for a in axes if isinstance(a[1], str)] or axes):
                yield (name, axis), size

    def long(self, style: InputStyle) -> Iterator[ShapeGuess]:
        """Guesses for a model whose windows need hundreds of steps, the shortest first."""
        growing = (self.axes.keys() - self.batch or self.batch) - self.known.keys()
        is_signal = not self.floating.isdisjoint(growing)
        for length, most in (LONG | LONG_FOR_SIGNALS if is_signal else LONG).items():
            # The shortest length that passes may make one frame, so later styles take a multiple.
            sizes, longer = [(length, most)], length * style.open_size
            if is_signal and style.open_size > 2:
                sizes.insert(0, (longer, max(FEW_ELEMENTS, longer)))
            for size, limit in sizes:
                guess = ShapeGuess(self._shapes(dict.fromkeys(growing, size)), length)
                if self._is_small(guess, limit):
                    yield guess

    def _shapes(self, sizes: Sizes) -> InputShapes:
        sizes = {**sizes, **self.known}
        return {
            name: tuple(
                dim if isinstance(dim, int) else sizes.get(dim, 1) for dim in self.dims[name]
            )
            for name in self.names
        }

    def _is_small(self, guess: ShapeGuess, most: int) -> bool:
        smallest = self._shapes({})
        return all(prod(s) <= most or s == smallest[name] for name, s in guess.shapes.items())


def _dimensions(kind: ValueType | None) -> list[int | str]:
    """An open dimension without a name is called after its axis, so that all inputs agree on it."""
    shape = shape_of(kind.item if isinstance(kind, SequenceType) else kind)
    dims = [None] if shape is None else shape
    return [f"axis {axis}" if dim is None else dim for axis, dim in enumerate(dims)]


def _ends_open(dims: list[int | str]) -> bool:
    return isinstance(dims[-1], str)


def _one_axis_per_size(lengths: Iterator[tuple[Hashable, int]]) -> dict[Hashable, int]:
    places: dict[int, Hashable] = {}
    for place, size in lengths:
        places.setdefault(size, place)
    return {place: size for size, place in places.items()}
