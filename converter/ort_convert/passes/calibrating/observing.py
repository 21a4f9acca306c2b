"""Sum up what the samples show of each value's channels."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ort_convert.graph.streams.tiles import Array
from ort_convert.running.inner_values import InnerValues
from ort_convert.running.samples import Sample

PLACES = 8192  # So many of a channel's numbers are looked at, in all samples together.
GROWTH = 1.4  # From either end inwards, each run of a channel's sorted numbers is so much longer.
TELLING_VALUES = 12


class Tails(NamedTuple):
    """Each channel's numbers in one half of the samples, as means of runs of sorted numbers."""

    ends: Array  # For the top and the negated bottom, each channel's runs, the outermost first.
    masses: Array  # The share of the numbers in each run.
    active: Array  # Each channel's share of numbers that are not 0, and so have a rounding error.


class Seen(NamedTuple):
    halves: list[Tails]
    mean: Array  # Of each channel.
    variance: Array
    size: float  # The elements in a sample.

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(half.ends).all() for half in self.halves)


def by_channel(value: Array) -> Array:
    return np.moveaxis(value, 1, 0).reshape(value.shape[1], -1)


def unlike_halves(model: InnerValues, samples: Sequence[Sample], names: list[str]) -> list[int]:
    """0 or 1 for each sample, so that the halves differ as an app's inputs may from both."""
    if not names:
        return [int(2 * number >= len(samples)) for number in range(len(samples))]
    telling, rows = names[:: -(-len(names) // TELLING_VALUES)], []
    for sample in samples:
        feeds = sample.read()
        found = feeds | model.run(feeds, [name for name in telling if name not in feeds])
        rows.append(np.concatenate([by_channel(found[x]).max(1, initial=0) for x in telling]))
    traits = np.nan_to_num(np.array(rows, np.float64), posinf=0)
    traits = (traits - traits.mean(0)) / np.maximum(traits.std(0), 1e-30)
    places = np.linalg.svd(traits, full_matrices=False)[0][:, 0]
    return [int(2 * rank >= len(samples)) for rank in places.argsort().argsort()]


def observe(values: Iterable[Array], halves: list[int]) -> Seen:
    parts: list[list[Array]] = [[], []]
    extremes: list[list[Array]] = [[], []]
    random, most, size = np.random.default_rng(0), -(-PLACES // len(halves)), 0.0
    for half, value in zip(halves, values, strict=True):
        size += value.size / len(halves)
        rows = by_channel(value) if value.size else np.zeros((value.shape[1], 1), np.float32)
        extremes[half] += [rows.min(1, keepdims=True), rows.max(1, keepdims=True)]
        if rows.shape[1] > most:
            rows = rows.take(np.sort(random.integers(rows.shape[1], size=most)), 1)
        parts[half].append(rows)
    sides = [np.concatenate(part, 1) for part in parts]
    both, found = np.concatenate(sides, 1), []
    # The places that are drawn miss most extremes, which are rare but cost much when clipped.
    missed = 2 * max(0, 1 - most * len(both) / max(size, 1)) * len(both) / max(size, 1)
    for side, ends in zip(sides, extremes, strict=True):
        (rare, masses), (common, shares) = _runs(np.concatenate(ends, 1)), _runs(side)
        runs, masses = np.concatenate([rare, common], 2), np.concatenate([masses * missed, shares])
        found.append(Tails(runs, masses, np.count_nonzero(side, 1) / side.shape[1]))
    return Seen(found, both.mean(1), both.var(1), size)


def _runs(rows: Array) -> tuple[Array, Array]:
    rows, count = np.sort(rows), rows.shape[1]
    starts = np.unique((GROWTH ** np.arange(np.log(count + 1) / np.log(GROWTH))).astype(int)) - 1
    lengths = np.diff(starts, append=count)
    sums = [np.add.reduceat(rows[:, ::-1], starts, 1), -np.add.reduceat(rows, starts, 1)]
    return np.maximum(np.stack(sums) / lengths, 0), lengths / count
