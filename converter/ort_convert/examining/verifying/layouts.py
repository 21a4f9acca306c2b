"""Sizes for the open dimensions of made-up inputs, in the order in which to try them."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import product
from math import prod
from typing import Any, NamedTuple

from ort_convert.examining.verifying.feeds import (
    FEW_ELEMENTS,
    MANY_ELEMENTS,
    Recipe,
    Sizes,
    dimensions,
    is_called_mask,
    missing_inputs,
    number_kind,
)
from ort_convert.graph.model import Graph

Shapes = dict[str, tuple[int, ...]]
# Lengths for models that refuse short inputs, and how large an input may be at each. The longest
# are for plain audio: attention over so many steps would not fit in memory.
LONG = {224: MANY_ELEMENTS, 256: MANY_ELEMENTS, 1024: 1 << 20}
LONG_FOR_SIGNALS = {3000: 1 << 18, 16000: 1 << 15, 64000: 1 << 17}
MOST_MASKS = 8  # Of the inputs that may be a decoder's mask, so many are tried.


class Layout(NamedTuple):
    shapes: Shapes
    guess: Hashable = None  # Alike for the layouts that one idea gives at different sizes.
    masks: tuple[str, ...] = ()  # The inputs that it takes for masks.


class Layouts:
    def __init__(self, graph: Graph, given: Mapping[str, Any], known: Sizes) -> None:
        self.known = known
        self.names = missing_inputs(graph, given)
        self.given = {
            n: tuple(value.shape) for n, value in given.items() if hasattr(value, "shape")
        }
        self.dims = {n: dimensions(graph.types.get(n)) for n in (*self.names, *self.given)}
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

    def smallest(self) -> Layout:
        return Layout(self._shapes({}))

    def usual(self, recipe: Recipe) -> list[Layout]:
        choices = [
            {dim: recipe.size + n % 3 for n, dim in enumerate(self.axes)},  # Tells the axes apart.
            dict.fromkeys(self.axes, recipe.size),
            {dim: 32 if axis else 1 for dim, axis in self.axes.items()},  # For nets that halve.
        ]
        layouts = (Layout(self._shapes(sizes)) for sizes in choices)
        return [layout for layout in layouts if self._is_light(layout, recipe.most_elements)]

    def for_decoders(self, recipe: Recipe) -> Iterator[Layout]:
        """A decoder's mask spans its cache and the new tokens, of which some take only one."""
        if not self.caches:
            return
        size = recipe.size
        in_cache = {dim for name in self.caches for dim in self.dims[name]}
        steps_and_pasts = [(size + 1, size + 2), (size, size), (1, size + 1)]
        for number, ((step, past), batch) in enumerate(product(steps_and_pasts, (size, 1))):
            sizes = {dim: past if dim in in_cache else step for dim in self.axes}
            sizes |= dict.fromkeys(self.batch, batch)
            for layout in (*self._with_totals(sizes), Layout(self._shapes(sizes))):
                if self._is_light(layout, MANY_ELEMENTS):
                    yield layout._replace(guess=(number, layout.guess))

    def _with_totals(self, sizes: Sizes) -> Iterator[Layout]:
        """Each way to make the last axis of some input the sum of a cache's and another input's."""
        shapes = self._shapes(sizes) | self.given
        pasts = _first_of_each(self._lengths(self.caches, shapes))
        for masks in self._possible_masks()[:MOST_MASKS] if pasts else ():
            others = [name for name in self.dims if name not in masks and name not in self.caches]
            steps = _first_of_each(self._lengths(others, shapes)) or {None: 1}
            for (cache, past), (tokens, step) in product(pasts.items(), steps.items()):
                guess, mask = (masks, cache, tokens), masks[0]
                if mask in self.names and _ends_open(self.dims[mask]):
                    spanning = {name: (*shapes[name][:-1], past + step) for name in masks}
                    yield Layout(self._shapes(sizes) | spanning, guess, masks)
                elif (rest := shapes[mask][-1] - step) > 0:  # The total is set, so the cache gives.
                    dims = (dim for name in self.caches for dim in self.dims[name])
                    open_pasts = {
                        d: rest for d in dims if isinstance(d, str) and d not in self.batch
                    }
                    yield Layout(self._shapes({**sizes, **open_pasts}), guess, masks)

    def _possible_masks(self) -> list[tuple[str, ...]]:
        """Single inputs, the likeliest first, and then the made-up ones that share a last axis."""
        ends = {
            name: dims[-1]
            for name, dims in self.dims.items()
            if dims and name not in self.caches and self.given.get(name) != ()
        }
        sharers = Counter(ends.values())
        ranked = sorted(ends, key=lambda name: (not is_called_mask(name), sharers[ends[name]]))
        groups = [tuple(n for n in self.names if ends.get(n) == end) for end in sharers]
        return [*((name,) for name in ranked), *(group for group in groups if len(group) > 1)]

    def _lengths(self, names: Iterable[str], shapes: Shapes) -> Iterator[tuple[Hashable, int]]:
        """The sizes that may count tokens, by place: an input's open ones, or else all."""
        for name in names:
            pairs = zip(self.dims[name], shapes[name], strict=False)
            axes = [(axis, d, size) for axis, (d, size) in enumerate(pairs) if d not in self.batch]
            for axis, _, size in reversed([a for a in axes if isinstance(a[1], str)] or axes):
                yield (name, axis), size

    def long(self, recipe: Recipe) -> Iterator[Layout]:
        """For a model whose windows need hundreds of samples. The shortest come first."""
        growing = (self.axes.keys() - self.batch or self.batch) - self.known.keys()
        is_signal = not self.floating.isdisjoint(growing)
        for length, most in (LONG | LONG_FOR_SIGNALS if is_signal else LONG).items():
            # What just passes may make a single frame, so the later sets take several times that.
            sizes, longer = [(length, most)], length * recipe.size
            if is_signal and recipe.size > 2:
                sizes.insert(0, (longer, max(FEW_ELEMENTS, longer)))
            for size, limit in sizes:
                layout = Layout(self._shapes(dict.fromkeys(growing, size)), length)
                if self._is_light(layout, limit):
                    yield layout

    def _shapes(self, sizes: Sizes) -> Shapes:
        sizes = {**sizes, **self.known}
        return {
            name: tuple(
                dim if isinstance(dim, int) else sizes.get(dim, 1) for dim in self.dims[name]
            )
            for name in self.names
        }

    def _is_light(self, layout: Layout, most: int) -> bool:
        smallest = self._shapes({})
        return all(prod(s) <= most or s == smallest[name] for name, s in layout.shapes.items())


def _ends_open(dims: list[int | str]) -> bool:
    return isinstance(dims[-1], str)


def _first_of_each(lengths: Iterator[tuple[Hashable, int]]) -> dict[Hashable, int]:
    places: dict[int, Hashable] = {}
    for place, size in lengths:
        places.setdefault(size, place)
    return {place: size for size, place in places.items()}
