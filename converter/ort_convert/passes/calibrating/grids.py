"""Choose the 256 numbers to which each channel of each value is rounded.

A kernel has one scale for all channels. But a layer can divide each channel of its result by a
share, which the next layer multiplies back in, so that quiet channels use the whole range too.
Channels that meet on the way, as in a sum, must have the same share.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.calibrating.layers import Layer
from ort_convert.passes.calibrating.observing import Seen, Tails
from ort_convert.passes.calibrating.units import Kind, Unit, channels
from ort_convert.passes.rewriting.editor import Editor

TOP = 255
POWERS = (0, 0.25, 0.5, 0.75, 1)  # How far the shares follow the channels' ranges.
MARGINS = 1.12 ** np.arange(-13, 10)  # The ranges to try, as factors of the largest number.
LEAST_GAIN = 0.9  # Shares cost a product beside float nodes, so they must save some error.
QUIET = 0.1  # A quiet channel may wake up, so its range counts as this share of the median.
SIGMOID_REACH = 7  # Beyond this, a sigmoid is within a quarter step of 0 or 1.
LEAST_RANGE = 1e-12
CLIPPING = 0.7  # Clipping a rare number harms the outputs less than its squared error says.
WHOLE_MARGIN = 0.4  # A margin gets this power, since all samples reach further than half do.


class Grid(NamedTuple):
    """A byte stands for `(byte - zero) * scale * share`."""

    scale: float
    zero: int
    shares: Array  # One for each channel, each a whole number of 255ths.

    @property
    def steps(self) -> Array:
        return np.asarray(self.scale * self.shares, np.float32)

    @property
    def is_even(self) -> bool:
        return bool((self.shares == 1).all())

    def rounded(self, value: Array) -> Array:
        steps = self.steps.reshape(-1, *[1] * (value.ndim - 2))
        codes = np.rint(value / steps)
        return np.asarray(codes.clip(-self.zero, TOP - self.zero, out=codes) * steps)


class Families:
    """Which channels must have the same share, and which values keep the bytes of another."""

    def __init__(self, graph: Editor, units: Sequence[Unit], has_plain_gates: bool) -> None:
        names = dict.fromkeys(x for unit in units for x in unit.values)
        ends = np.cumsum([0, *(channels(graph, name) for name in names)])
        own = {name: np.arange(*ends[at : at + 2]) for at, name in enumerate(names)}
        # A value's root is the one whose bytes it keeps. The number is the gain from there.
        self.roots = {name: (name, 1.0) for name in names}
        even, pairs, links = [], [], []
        for unit in units:
            x, outputs = unit.inputs[0], np.concatenate([own[y] for y in unit.outputs])
            tied = unit.inputs[: {Kind.LAYER: 0, Kind.GATE: 0, Kind.PRODUCT: 1}.get(unit.kind)]
            links += [(own[a][0], own[b][0]) for a in tied for b in unit.outputs]
            if unit.kind is Kind.JOIN:
                pairs.append((np.concatenate([own[part] for part in tied]), outputs))
            else:
                pairs += [(own[a][unit.first_channel :][: len(outputs)], outputs) for a in tied]
            if unit.kind is Kind.MOVE:
                root, gain = self.roots[x]
                self.roots |= dict.fromkeys(unit.outputs, (root, gain * unit.gain))
            if unit.kind is Kind.GATE:
                even += [*unit.outputs, *[x] * has_plain_gates]
            even += unit.inputs[1:] * (unit.kind is Kind.PRODUCT)
        ties, kin = _labels(ends[-1], pairs), _labels(ends[-1], links)
        self.ties = {name: ties[own[name]] for name in names}
        self.members: dict[int, list[str]] = defaultdict(list)
        for name in names:
            self.members[kin[own[name][0]]].append(name)
        self.even = {kin[own[name][0]] for name in even}


def _labels(count: int, pairs: Sequence[tuple[Array, Array]]) -> Array:
    """For each number, the least one that a chain of pairs links it to."""
    labels = np.arange(count)
    while True:
        before = labels.copy()
        for left, right in [*pairs, *reversed(pairs)]:
            labels[left] = labels[right] = np.minimum(labels[left], labels[right])
        if (labels == before).all():
            return labels


def choose_grids(
    graph: Editor,
    units: Sequence[Unit],
    layers: Mapping[Unit, Layer],
    families: Families,
    seen: Mapping[str, Seen],
    is_cautious: bool,
) -> dict[str, Grid]:
    """A cautious grid has no shares, and spans all that was seen."""
    reaches, grids = dict(_reaches(graph, units)), {}
    weights = np.zeros(sum(map(len, families.ties.values())))
    for unit, layer in layers.items():
        ties, size = families.ties[unit.inputs[0]], seen[unit.inputs[0]].size
        np.add.at(weights, ties, layer.leverage(seen[unit.outputs[0]]) * size / len(ties))
    for family, members in families.members.items():
        roots = [x for x in members if families.roots[x][0] == x]
        values = [
            _Value(seen[x], families.ties[x], weights, reaches.get(x, (inf, inf))) for x in roots
        ]
        power = 0 if is_cautious or family in families.even else _best_power(values)
        shares = np.ceil(TOP * _ranges(values, [0, 1]) ** power) / TOP
        for value, name in zip(values, roots, strict=True):
            margins = np.ones(2) if is_cautious else value.best(_crossed(values, power))[1]
            grids[name] = value.grid(shares[value.ties], margins)
        for name in members:
            grids.setdefault(name, Grid(0, 0, shares[families.ties[name]]))
    return _fitted_to_units(units, families, grids)


def _fitted_to_units(
    units: Sequence[Unit], families: Families, grids: dict[str, Grid]
) -> dict[str, Grid]:
    for unit in units:
        y = unit.outputs[0]
        if unit.kind is Kind.GATE:
            grids[y] = grids[y]._replace(scale=1 / TOP, zero=0)
        elif unit.kind is Kind.SHIFT:  # On equal steps, a shift rounds nothing anew.
            x, gain = families.roots[unit.inputs[0]]
            scale = max(grids[y].scale, grids[x].scale * gain)
            grids[y] = grids[y]._replace(scale=scale)
            if not any(u.kind is Kind.GATE and x in u.outputs for u in units):
                grids[x] = grids[x]._replace(scale=scale / gain)
    for unit in (unit for unit in units if unit.clip):
        grid = grids[unit.outputs[0]]
        scale = min(grid.scale, unit.ceiling / TOP / grid.shares.max())
        grids[unit.outputs[0]] = grid._replace(scale=scale, zero=0)
    for name, (root, gain) in families.roots.items():
        scale = float(np.float32(grids[root].scale * gain))
        grids[name] = grids[name]._replace(scale=scale, zero=grids[root].zero)
    return grids


def _reaches(graph: Editor, units: Sequence[Unit]) -> Iterator[tuple[str, tuple[float, float]]]:
    """How far above and below 0 the readers of a gate's input can tell its numbers apart."""
    for gate in (unit for unit in units if unit.kind is Kind.GATE):
        (x,), (y,), get = gate.inputs, gate.outputs, gate.node.operation.get
        above, below = (SIGMOID_REACH,) * 2
        if gate.node.operation.label == "HardSigmoid":
            above, below = (1 - get("beta")) / get("alpha"), get("beta") / get("alpha")
        product = graph.sole_consumer(y, "Mul")
        if graph.use_count(x) == 1:
            yield x, (above, below)
        elif graph.use_count(x) == 2 and product and x in product.inputs:
            yield x, (inf, below)


class _Value:
    def __init__(self, seen: Seen, ties: Array, weights: Array, reach: tuple[float, float]) -> None:
        limits = np.reshape(reach, (2, 1, 1))
        self.halves = [half._replace(ends=np.minimum(half.ends, limits)) for half in seen.halves]
        self.ties, self.reach, self.is_plane = ties, np.array(reach), seen.size > len(ties)
        own = weights[ties] + 1e-3 * weights[ties].mean() + 1e-30
        self.weights = own / (own @ seen.variance + 1e-30)

    def extremes(self, halves: Sequence[int]) -> Array:
        """How far each channel has gone above and below 0."""
        return np.asarray(np.max([self.halves[h].ends[..., 0] for h in halves], 0))

    def ranges(self, halves: Sequence[int]) -> Array:
        """The range that each channel needs, with the zero point that suits most of them."""
        above, below = self.extremes(halves)
        spans = (above + below)[above + below > 0]
        least = QUIET * np.median(spans) if spans.size else 1
        zeros = np.linspace(0.002, 0.998, 50)[:, None]
        needed = np.maximum(np.maximum(above / (1 - zeros), below / zeros), least)
        return np.asarray(needed[np.log(needed).sum(1).argmin()])

    def best(self, crossed: list[Array]) -> tuple[float, Array]:
        """The least error on each half with the other's ranges, and the margins that give it."""
        errors = sum(
            self._errors(self.halves[1 - half], self.extremes([half]), shares[self.ties])
            for half, shares in enumerate(crossed)
        )
        margins = MARGINS[[*np.unravel_index(np.argmin(errors), np.shape(errors))]]
        return float(np.min(errors)), np.minimum(margins, margins**WHOLE_MARGIN)

    def _errors(self, tails: Tails, extremes: Array, shares: Array) -> Array:
        """The squared error for each margin above and each below."""
        ends = self._ends(extremes, shares, MARGINS[:, None])
        beyond = np.maximum(tails.ends - ends[:, :, None, None] * shares[:, None], 0)
        clipping = CLIPPING * np.square(beyond) @ tails.masses @ self.weights
        steps = (ends[:, :1] + ends[:, 1]) / TOP
        noise = steps**2 / 12 * (self.weights @ (tails.active * shares**2))
        return np.asarray(noise + clipping[:, :1] + clipping[:, 1])

    def _ends(self, extremes: Array, shares: Array, margins: Array) -> Array:
        ends = (extremes / shares).max(1) * margins
        return np.asarray(np.minimum(ends, self.reach / shares.min()))

    def grid(self, shares: Array, margins: Array) -> Grid:
        above, below = self._ends(self.extremes([0, 1]), shares, margins)
        scale = max(above + below, LEAST_RANGE) / (TOP - bool(below))
        return Grid(float(scale), int(np.ceil(below / scale)), shares)


def _best_power(values: list[_Value]) -> float:
    leading = [value for value in values if value.is_plane] or values

    def error(power: float) -> float:
        crossed = _crossed(values, power)
        return sum(value.best(crossed)[0] for value in leading) * (1 if power else LEAST_GAIN)

    return min(POWERS, key=error)


def _crossed(values: list[_Value], power: float) -> list[Array]:
    return [_ranges(values, [half]) ** power for half in (0, 1)]


def _ranges(values: list[_Value], halves: Sequence[int]) -> Array:
    """The range of each set of tied channels, over the widest. Each value has its own scale."""
    leading = [value for value in values if value.is_plane] or values
    ties, logs = [v.ties for v in leading], [np.log(v.ranges(halves)) for v in leading]
    counts = np.bincount(np.concatenate(ties), minlength=max(v.ties.max() for v in values) + 1)
    mean: Array = np.zeros(len(counts))
    for _ in range(8):
        logs = [own - np.median(own - mean[at]) for own, at in zip(logs, ties, strict=True)]
        sums = np.bincount(np.concatenate(ties), np.concatenate(logs), len(counts))
        mean = sums / np.maximum(counts, 1)
    widest = np.full(len(counts), -inf)
    np.maximum.at(widest, np.concatenate(ties), np.concatenate(logs))
    return np.where(counts, np.maximum(np.exp(widest - widest.max()), 1 / TOP), 1)
