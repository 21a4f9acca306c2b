"""One node as a rule sees it.

Whatever a rule asks for and is not known raises LookupError, and leaves the node to onnx. So does
an index or a count that does not fit: rules need not check their node.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, cast

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Operation, Tensor
from ort_convert.graph.value_types import Dimension, Shape, TensorType, shape_of
from ort_convert.onnx_format.numbers import unpack_floats, unpack_ints
from ort_convert.operators.inference import Types
from ort_convert.operators.shapes.known import MAX_INTEGERS, Integers
from ort_convert.operators.shapes.sizes import Sizes
from ort_convert.streams.payloads import read_all

Dims = tuple[Dimension, ...]
Rule = Callable[["Site"], Shape | list[Shape]]  # The first output's shape, or a list for several.
DISPUTED = -1  # A size for which onnx's answer is not to be trusted either.
NOT_KNOWN = (LookupError, ValueError, ArithmeticError)


class Site:
    def __init__(
        self,
        sizes: Sizes,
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
        self._constants = constants
        self._integers = integers

    def get(self, attribute: str, default: Any = 0) -> Any:
        return self.operation.get(attribute, default)

    def ints(self, attribute: str) -> tuple[int, ...]:
        return unpack_ints(self.operation.get(attribute, b""))

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def element(self, index: int) -> int:
        found = self.inputs[index]
        return found.element if isinstance(found, TensorType) else 0

    def shape(self, index: int, rank: int | None = None) -> Dims:
        """Give `rank` if the operator takes no other."""
        shape = shape_of(self.inputs[index])
        if shape is None and rank is not None:
            return (None,) * rank
        if shape is None:
            raise LookupError
        return shape

    def values(self, index: int) -> Integers:
        """The flat contents of a small integer input, with None for each that is not known."""
        if index < len(self._integers) and (known := self._integers[index]) is not None:
            return known
        count = prod(fixed(self.shape(index)))
        if count > MAX_INTEGERS:
            raise LookupError
        return (None,) * count

    def listed(self, attribute: str, index: int) -> Integers:
        """A list that was an attribute in old opsets and is an input now. Empty if omitted."""
        return self.values(index) if self.has(index) else self.ints(attribute)

    def floats(self, index: int) -> tuple[float, ...]:
        tensor = self._constants[index]
        if tensor is None or tensor.element != FLOAT:
            raise LookupError
        return unpack_floats(read_all(tensor.payload))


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


def broadcast(sizes: Sizes, first: Dims, *others: Dims) -> Dims:
    for other in others:
        if other and other != first:
            missing = len(other) - len(first)
            first = tuple(map(sizes.broadcast, (1,) * missing + first, (1,) * -missing + other))
    return first


def for_each(names: str, rule: Any, domain: str = "") -> dict[str, Any]:
    """Rows of a table of rules, for the operators in a text that blanks separate."""
    return {f"{domain}.{name}" if domain else name: rule for name in names.split()}
