"""One node as a shape rule sees it.

If a rule asks for something that is not known, LookupError ends it and the shapes stay unknown. An
index or a count that does not fit ends it too, so rules need not check their node.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import DOUBLE, FLOAT
from ort_convert.graph.streams.payloads import read_all
from ort_convert.graph.value_types import Dimension, Shape, shape_of
from ort_convert.target.operators.contents import MAX_INTEGERS, Integers
from ort_convert.target.operators.releases import Releases, releases_from
from ort_convert.target.operators.typed_node import TypedNode
from ort_convert.target.shapes.assumptions import NO_ENDS, AssumingType, ShapeEnds
from ort_convert.target.shapes.dims import Dims, fixed
from ort_convert.target.shapes.sizes import SizeAlgebra

# A rule returns the first output's shape, or a list with one shape for each output.
ShapeRule = Callable[["SymbolicNode"], Shape | list[Shape]]
NOT_KNOWN = (LookupError, ValueError, ArithmeticError)


class SymbolicNode(TypedNode):
    def __init__(self, node: TypedNode, sizes: SizeAlgebra, release: Releases) -> None:
        super().__init__(node.operation, node.inputs, node.outputs, node.constants, node.integers)
        self.sizes = sizes
        self._release = release

    def may_run_before(self, version: str) -> bool:
        """A file is for the targeted release, and for all later ones."""
        return bool(self._release - releases_from(version))

    def get(self, attribute: str, default: Any = 0) -> Any:
        return self.operation.get(attribute, default)

    def flag(self, attribute: str, default: int = 0) -> bool:
        """Kernels differ on whether other numbers than 1 are true."""
        return {0: False, 1: True}[self.get(attribute, default)]

    def broadcast(self, first: Dims, *others: Dims) -> Dims:
        for other in others:
            if other and other != first:
                missing = len(other) - len(first)
                padded = (1,) * missing + first, (1,) * -missing + other
                first = tuple(map(self.sizes.broadcast, *padded))
        return first

    def has_rank(self, index: int) -> bool:
        return shape_of(self.inputs[index]) is not None

    def ends(self, index: int) -> ShapeEnds:
        found = self.inputs[index]
        if (shape := shape_of(found)) is not None:
            return ShapeEnds(shape, shape)
        return found.ends if isinstance(found, AssumingType) else NO_ENDS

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
        """The value of an integer input that has one element, whatever its rank."""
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
        """Read a list that was an attribute in old opsets and is an input now. It may be empty."""
        return self.values(index) if self.has(index) else self.ints(attribute)

    def known_list(self, attribute: str, index: int) -> Sequence[int] | None:
        """Read such a list, or return None unless all its entries are fixed numbers."""
        try:
            return fixed(self.listed(attribute, index))
        except LookupError:
            return None

    def floats(self, index: int) -> tuple[float, ...]:
        tensor = self.constants[index]
        if tensor is None or tensor.element not in (FLOAT, DOUBLE):
            raise LookupError
        return tuple(np.frombuffer(read_all(tensor.payload), dtype_of(tensor.element)).tolist())
