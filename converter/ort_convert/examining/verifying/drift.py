"""Judge what the parts' rounding adds up to. Sound parts prove little if it changes the result."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from ort_convert.errors import quote
from ort_convert.examining.verifying.accuracy import MASKED, sums_of
from ort_convert.examining.verifying.exact import is_integer_product, rounds_input, weight_count
from ort_convert.examining.verifying.flow import name_of, with_inner
from ort_convert.examining.verifying.limits import (
    FLOAT_DRIFT,
    HALF_DRIFT,
    LEAST_SLICE,
    QUANTISED_DRIFT,
    excess,
    quantises,
)
from ort_convert.examining.verifying.running import flatten, forms
from ort_convert.examining.verifying.twins import Twins
from ort_convert.examining.verifying.verdicts import DIFFERENT, Finding, Verdict, unsure
from ort_convert.formats.onnx.arrays import Array
from ort_convert.graph.value_types import shape_of
from ort_convert.graph.walk import all_graphs

MOST_RATIO = 100  # Times its limit, for any one element of an output that is not quantised.
OVERFLOW = "the file's 8-bit products overflow on this CPU, which lacks VNNI"


class Drift:
    def __init__(
        self,
        twins: Twins,
        steps: Mapping[str, float],
        rounded_by_default: Callable[[], Collection[int]],
    ) -> None:
        self.twins, self.steps, self.rounded_by_default = twins, steps, rounded_by_default
        self._quantised = twins.source.flow.values_after(quantises)
        self._halves = twins.source.flow.values_after(twins.is_half)
        self._rounded = twins.stored.flow.values_after(rounds_input)

    def findings(self, output: str, expected: Any, actual: Any) -> Iterator[Finding]:
        """Given what the source and the converted file themselves return."""
        twins = self.twins
        if output in twins.random:
            actual = twins.free[output]
        elif not self._is_faithful(output, expected):
            yield DIFFERENT
        elif output not in self._rounded and excess(twins.free[output], actual).ratio > 1:
            overflows = output in twins.stored.flow.values_after(is_integer_product)
            yield unsure(OVERFLOW) if overflows else DIFFERENT
        for name in twins.leading_to(output):
            if name in self._faults:
                yield self._faults[name]
        if output not in twins.drawn and self._is_far(output, twins.expected[output], actual):
            yield unsure("the model magnifies rounding")

    def _is_far(self, output: str, expected: Any, actual: Any) -> bool:
        left, right, most = flatten(expected), flatten(actual), self._most(output)
        if forms(left) != forms(right):
            return True
        ratio = excess(expected, actual, self.steps.get(output, 0), most == HALF_DRIFT).ratio
        if ratio <= 1 or not any(array.dtype.kind == "f" for array in left):
            return False
        if most == QUANTISED_DRIFT:
            return sums_of(left, right).relative_error > most
        # An offset that all elements share would hide the error.
        if len(left) == 1:
            middle = _middle(left[0])
            left, right = ([side[0].astype(float) - middle] for side in (left, right))
        return ratio > MOST_RATIO or sums_of(left, right).relative_error > most

    def explanation(self, output: str, expected: Any) -> str:
        """Why an output has passed, though it differs."""
        if output in self.twins.random:
            return "The model draws random numbers. The file was judged on those of the source."
        if output in self._rounded:
            return "The file rounds the inputs of some products, as the runtime does by default."
        if excess(expected, self.twins.expected[output]).ratio > 1:
            return "The source's 8-bit products overflow on this CPU. The file's are right."
        return "Rounding adds up in this model. On the source's values, each part agrees."

    def _is_faithful(self, output: str, expected: Any) -> bool:
        """The inner values are those of the source as we read it, so it must give its outputs."""
        twins = self.twins
        return (
            excess(expected, twins.expected[output]).ratio <= 1
            or excess(expected, twins.inexact_source.values(twins.feeds, ())[output]).ratio <= 1
        )

    def _most(self, name: str) -> float:
        origin = self.twins.origins[name]
        if name in self._rounded or origin in self._quantised:
            return QUANTISED_DRIFT
        return HALF_DRIFT if origin in self._halves else FLOAT_DRIFT

    @cached_property
    def _faults(self) -> dict[str, Finding]:
        found = {
            name: unsure(f"rounding changes the choices of {quote(name_of(node))}")
            for name, node in self.twins.choices().items()
            if self._tips(name)
        }
        for name in self.twins.origins:
            if products := self._rounded_unasked(name):
                cause = f"the file rounds the input of {products}, where the runtime is exact"
                found[name] = Finding(Verdict.DIFFERENT, cause)
        return found

    def _tips(self, name: str) -> bool:
        """Whether more of a node's choices change than chance explains, as they do on ties."""
        expected, free = self.twins.expected[name], self.twins.free[name]
        if self._most(name) == QUANTISED_DRIFT or expected.shape != free.shape:
            return False
        changed = np.sum((expected != free) & ~np.isnan(expected))
        return bool(changed > self._most(name) * free.size)

    def _rounded_unasked(self, name: str) -> str:
        """The products of a part whose input only the converted file rounds."""
        twins = self.twins
        part = twins.stored.flow.part_before([name], twins.origins) if name in self._rounded else []
        if not any(rounds_input(inner) for node in part for inner in with_inner(node)):
            return ""
        types = {n: t for graph in all_graphs(twins.source.graph) for n, t in graph.types.items()}
        sizes = {
            name_of(node): weight_count(node) or prod(_sizes(shape_of(types.get(node.inputs[1]))))
            for outer in twins.source_part(name)
            for node in with_inner(outer)
            if node.operation.op_type.startswith(("MatMul", "Gemm"))
        }
        is_asked = not set(sizes.values()).isdisjoint(self.rounded_by_default())
        return "" if is_asked else ", ".join(map(quote, sizes or [name]))


def _middle(array: Array) -> float:
    """The median, if that is no mask."""
    finite = array[abs(array) < MASKED]
    return float(np.median(finite)) if finite.size >= LEAST_SLICE else 0


def _sizes(shape: Collection[object] | None) -> list[int]:
    return [size if isinstance(size, int) else 0 for size in shape or ()]
