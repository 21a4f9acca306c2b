"""One node as a rule sees it.

Whatever a rule asks for and is not known raises LookupError, and leaves the shapes unknown. So does
an index or a count that does not fit: rules need not check their node.
"""

from collections.abc import Callable, Sequence
from copy import copy
from math import prod
from typing import Any, cast

import numpy as np

from ort_convert.formats.onnx.dtypes import dtype_of
from ort_convert.formats.onnx.numbers import unpack_ints
from ort_convert.graph.elements import DOUBLE, FLOAT
from ort_convert.graph.model import Operation, Tensor
from ort_convert.graph.streams.payloads import read_all
from ort_convert.graph.value_types import Dimension, Shape, TensorType, shape_of
from ort_convert.target.operators.inference import Types
from ort_convert.target.operators.releases import Releases, releases_from
from ort_convert.target.shapes.assumptions import ShapeEnds, ends_of
from ort_convert.target.shapes.contents import MAX_INTEGERS, Integers
from ort_convert.target.shapes.sizes import SizeAlgebra

Dims = tuple[Dimension, ...]
Rule = Callable[
    ["SymbolicNode"], Shape | list[Shape]
]  # The first output's shape, or a list for several.
EXACT_IN_FLOAT = 2**24  # Some kernels compute sizes in float32.
NOT_KNOWN = (LookupError, ValueError, ArithmeticError)


class SymbolicNode:
    def __init__(
        self,
        sizes: SizeAlgebra,
        release: Releases,
        operation: Operation,
        inputs: Types,
        constants: Sequence[Tensor | None],
        integers: Sequence[Integers | None],
        output_count: int,
    ) -> None:
        self.sizes = sizes
        self.operation = operation
        self.inputs = inputs
        self.output_count = output_count
        self._release = release
        self.constants = constants
        self.integers = integers

    def with_inputs(self, inputs: Types) -> "SymbolicNode":
        other = copy(self)
        other.inputs = inputs
        return other

    def may_run_before(self, version: str) -> bool:
        """A file is for the targeted release, and for all later ones."""
        return bool(self._release - releases_from(version))

    def get(self, attribute: str, default: Any = 0) -> Any:
        return self.operation.get(attribute, default)

    def flag(self, attribute: str, default: int = 0) -> bool:
        """Kernels differ on whether other numbers than 1 are true."""
        return {0: False, 1: True}[self.get(attribute, default)]

    def ints(self, attribute: str) -> tuple[int, ...]:
        return unpack_ints(self.operation.get(attribute, b""))

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def element(self, index: int) -> int:
        found = self.inputs[index]
        return found.element if isinstance(found, TensorType) else 0

    def has_rank(self, index: int) -> bool:
        return shape_of(self.inputs[index]) is not None

    def ends(self, index: int) -> ShapeEnds:
        return ends_of(self.inputs[index])

    def shape(self, index: int, rank: int | None = None) -> Dims:
        """Give `rank` if the kernel takes no other."""
        shape = shape_of(self.inputs[index])
        if shape is None and rank is not None:
            first, last = self.ends(index)
            return (*first, *((None,) * rank + last)[len(first) + len(last) :])[:rank]
        if shape is None or rank not in (None, len(shape)):
            raise LookupError
        return shape

    def number(self, index: int) -> Dimension:
        """An integer input of one element, in whatever rank."""
        known = self.integers[index] if index < len(self.integers) else None
        return known[0] if known and len(known) == 1 else None

    def values(self, index: int) -> Integers:
        """The flat contents of a small integer input, with None for each that is not known."""
        if index < len(self.integers) and (known := self.integers[index]) is not None:
            return known
        count = prod(fixed(self.shape(index)))
        if count > MAX_INTEGERS:
            raise LookupError
        return (None,) * count

    def listed(self, attribute: str, index: int) -> Integers:
        """A list that was an attribute in old opsets and is an input now. Empty if omitted."""
        return self.values(index) if self.has(index) else self.ints(attribute)

    def known_list(self, attribute: str, index: int) -> Sequence[int] | None:
        """The same, or None unless it is all numbers."""
        try:
            return fixed(self.listed(attribute, index))
        except LookupError:
            return None

    def floats(self, index: int) -> tuple[float, ...]:
        tensor = self.constants[index]
        if tensor is None or tensor.element not in (FLOAT, DOUBLE):
            raise LookupError
        return tuple(np.frombuffer(read_all(tensor.payload), dtype_of(tensor.element)).tolist())


def fixed(values: Sequence[Dimension]) -> Sequence[int]:
    for value in values:
        if not isinstance(value, int):
            raise LookupError
    return cast("Sequence[int]", values)


def axis_in(axis: int, rank: int) -> int:
    return range(rank)[axis]


def replaced(shape: Dims, axis: int, *sizes: Dimension) -> Dims:
    axis = axis_in(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast(sizes: SizeAlgebra, first: Dims, *others: Dims) -> Dims:
    for other in others:
        if other and other != first:
            missing = len(other) - len(first)
            first = tuple(map(sizes.broadcast, (1,) * missing + first, (1,) * -missing + other))
    return first


def for_each(names: str, rule: Any, domain: str = "") -> dict[str, Any]:
    """Rows of a table of rules, for the operators in a text that blanks separate."""
    return {f"{domain}.{name}" if domain else name: rule for name in names.split()}
