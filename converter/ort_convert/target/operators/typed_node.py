"""A node as fault tables, shape rules and providers see it: with types and constants, not names."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ort_convert.graph.model import Graph, Operation, Tensor
from ort_convert.graph.streams.payloads import length_of
from ort_convert.graph.value_types import (
    Dimension,
    Shape,
    TensorType,
    UnstorableType,
    ValueType,
    shape_of,
)
from ort_convert.target.operators.contents import Integers

Types = Sequence[ValueType | None]  # None stands for an omitted value.
N = TypeVar("N", bound="TypedNode")
UNKNOWN_TYPE = UnstorableType("unknown")


class TypedNode:
    """Inputs are asked for by their position. An omitted one has no type, shape or contents."""

    result: Shape = None  # The shape of the first output, where the graph has it already.

    def __init__(
        self,
        operation: Operation,
        inputs: Types,
        outputs: Sequence[str] = (),
        constants: Sequence[Tensor | None] = (),
        integers: Sequence[Integers | None] = (),
    ) -> None:
        self.operation = operation
        self.inputs = inputs
        self.outputs = outputs
        self.constants = constants
        self.integers = integers

    @classmethod
    def of(
        cls: type[N],
        operation: Operation,
        inputs: Sequence[str],
        type_of: Callable[[str], ValueType | None],
        constant_of: Callable[[str], Tensor | None] | None = None,
        outputs: Sequence[str] = (),
    ) -> N:
        """Look a node's values up by their names."""
        types = [(type_of(name) or UNKNOWN_TYPE) if name else None for name in inputs]
        node = cls(operation, types, outputs, list(map(constant_of, inputs)) if constant_of else ())
        node.result = shape_of(type_of(outputs[0])) if outputs else None
        return node

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.operation.get(attribute, default)

    def ints(self, attribute: str) -> tuple[int, ...]:
        """An attribute of another kind counts as absent, since a file may break its schema."""
        data = self.operation.get(attribute)
        return struct.unpack_from(f"<{len(data) // 8}q", data) if isinstance(data, bytes) else ()

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def element(self, index: int = 0) -> int:
        return element_of(self.inputs[index]) if index < len(self.inputs) else 0

    def shape(self, index: int) -> Shape:
        return shape_of(self.inputs[index]) if index < len(self.inputs) else None

    def rank(self, index: int) -> int | None:
        shape = self.shape(index)
        return None if shape is None else len(shape)

    def size(self, index: int, axis: int) -> Dimension:
        shape = self.shape(index)
        return shape[axis] if shape and -len(shape) <= axis < len(shape) else None

    def constant(self, index: int) -> Tensor | None:
        tensor = self.constants[index] if index < len(self.constants) else None
        return tensor if tensor and length_of(tensor.payload) == tensor.expected_length else None


def element_of(value_type: ValueType | None) -> int:
    """Return 0 for a value that is no tensor."""
    return value_type.element if isinstance(value_type, TensorType) else 0


def fixed_sizes(shape: Sequence[Dimension] | None) -> list[int] | None:
    """Return None unless the rank and every size are known."""
    sizes = [size for size in shape or () if isinstance(size, int)]
    return sizes if shape is not None and len(sizes) == len(shape) else None


def known_types(graph: Graph) -> dict[str, ValueType]:
    """Give each value the type that inference has proved, or else the declared one."""
    return graph.types | {x: t for x, t in graph.inner_types.items() if shape_of(t) is not None}
