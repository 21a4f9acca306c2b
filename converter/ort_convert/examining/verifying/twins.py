"""The values that the source and the converted file both compute, on one set of inputs."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ort_convert.examining.verifying.feeds import Feeds
from ort_convert.examining.verifying.flow import WIDENED
from ort_convert.examining.verifying.inner import Inner
from ort_convert.examining.verifying.running import forms
from ort_convert.examining.verifying.steering import draws
from ort_convert.formats.onnx.arrays import Array
from ort_convert.graph.elements import FLOAT16, INT8, INT16, UINT8, UINT16
from ort_convert.graph.model import Node
from ort_convert.graph.walk import names_read
from ort_convert.passes.lifting.casts import RUNTIME_PREFIX

Values = dict[str, Any]
CODES = (INT8, UINT8, INT16, UINT16)
JUMPING = ("Ceil", "Floor", "Hardmax", "Round", "Sign")  # They choose, though they give floats.
LOOKED_AT = 512  # So many elements tell quantised tensors apart.
MOST_DISTANCE = 0.5  # Between quantised twins, as a share of their spread.


class Twins:
    """All mappings but `in_source` go by the names in the converted file.

    With `is_exact`, `source` and `converted` are the exact forms of `inexact_source` and `stored`.
    """

    def __init__(self, source: Inner, converted: Inner, feeds: Feeds, is_exact: bool) -> None:
        self.inexact_source, self.stored = source.along(feeds), converted.along(feeds)
        source, converted = (m.exact if is_exact else m for m in (self.inexact_source, self.stored))
        self.source, self.converted, self.feeds = source, converted, feeds
        self.random = source.flow.values_after(draws)
        known = {_our_name(name): name for name in source.tensors}
        named = {n: known[_our_name(n)] for n in converted.tensors if _our_name(n) in known}
        renamed = [name for name in _codes(converted) if name not in named]
        codes = _codes(source) if renamed else []
        self.in_source = source.values(feeds, [*named.values(), *codes])
        self.drawn = {
            name: self.in_source[own]
            for name, own in named.items()
            if draws(source.flow.makers[own]) and draws(converted.flow.makers[name])
        }
        # What the converted file computes by itself, given the source's random numbers.
        self.free = converted.values(feeds, [*named, *renamed], self.drawn)
        self.origins = {
            name: own
            for name, own in named.items()
            if forms([self.free[name]]) == forms([self.in_source[own]])
        }
        self.origins |= {name: name for name in source.graph.outputs if name in self.free}
        self.expected = {name: self.in_source[own] for name, own in self.origins.items()}
        self._match_codes(renamed, codes)
        self.ends = set(self.origins.values())
        self.cuts = [name for name in converted.tensors if name in self.origins]

    def forget_smooth_values(self) -> None:
        """Keep of `free` only the outputs and the choices, which take far less memory."""
        kept = {*self.converted.graph.outputs, *self.choices()}
        self.free = {name: value for name, value in self.free.items() if name in kept}

    def choices(self) -> dict[str, Node]:
        """The twins that change by jumps, each with the source's node that makes it."""
        makers = {name: self.source.flow.makers.get(self.origins[name]) for name in self.cuts}
        return {
            name: node
            for name, node in makers.items()
            if node and name not in self.drawn
            if self.expected[name].dtype.kind != "f" or node.operation.label in JUMPING
        }

    def source_part(self, name: str) -> list[Node]:
        """The source's nodes that compute a value from the nearest ones that have twins."""
        return self.source.flow.part_before([self.origins[name]], self.ends)

    def read_for(self, name: str) -> set[str]:
        """All that the converted file's part reads to compute a value."""
        part = self.converted.flow.part_before([name], self.origins)
        return {value for node in part for value in names_read(node)}

    def leading_to(self, output: str) -> list[str]:
        """The twins that an output is computed from, in running order, and the output itself."""
        made = (name for node in self.converted.flow.part_before([output]) for name in node.outputs)
        return [*filter(self.origins.__contains__, made), output]

    def is_half(self, node: Node) -> bool:
        """Whether a node of the source gives float16, which kernels may keep wider or not."""
        tensors = self.source.tensors
        return any(x.endswith(WIDENED) or tensors.get(x) == FLOAT16 for x in node.outputs)

    def by_parts(self, passed_on: Mapping[str, Array] = {}) -> Values:
        """What each part of the converted file gives on the source's values, or on `passed_on`."""
        fed = {name: passed_on.get(name, self.expected[name]) for name in self.cuts}
        return self.converted.values(self.feeds, self.cuts, fed)

    def _match_codes(self, renamed: list[str], codes: list[str]) -> None:
        """Optimisers rename quantised values, as they change their sign or move their channels."""
        by_shape = defaultdict(list)
        for own in codes:
            for array in _layouts(self.in_source[own]):
                by_shape[array.shape].append((own, array, _glimpse(array)))
        for name in renamed:
            value = self.free[name]
            if candidates := by_shape[value.shape]:
                seen = _glimpse(value)
                own, array, glimpse = min(candidates, key=lambda each: abs(each[2] - seen).sum())
                if abs(glimpse - seen).mean() <= MOST_DISTANCE * glimpse.std():
                    shift = np.iinfo(value.dtype).min - np.iinfo(array.dtype).min
                    moved = array.astype(np.int32) + shift
                    self.expected[name] = np.asarray(moved, value.dtype, "C")
                    self.origins[name] = own


def _our_name(name: str) -> str:
    is_theirs = name.startswith(RUNTIME_PREFIX)
    return name.removeprefix(RUNTIME_PREFIX) + WIDENED if is_theirs else name


def _codes(model: Inner) -> list[str]:
    return [name for name, element in model.tensors.items() if element in CODES]


def _layouts(array: Array) -> list[Array]:
    """As it is, and with its channels last. Empty arrays cannot be told apart."""
    layouts = [array, np.moveaxis(array, 1, -1)] if array.ndim > 2 else [array]
    return layouts if array.size else []


def _glimpse(array: Array) -> Array:
    """Some elements, counted from their type's lowest, so that signed and unsigned agree."""
    places = np.random.default_rng(0).integers(array.size, size=LOOKED_AT)
    return np.asarray(array.flat[places], np.int32) - np.iinfo(array.dtype).min
