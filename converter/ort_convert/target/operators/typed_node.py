"""A node together with the types and the constants of its inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ort_convert.formats.onnx.numbers import unpack_ints
from ort_convert.graph.model import Graph, Operation, Tensor
from ort_convert.graph.streams.payloads import length_of
from ort_convert.graph.value_types import Dimension, Shape, TensorType, ValueType, shape_of
from ort_convert.target.shapes.contents import integers_of


class TypedNode(NamedTuple):
    """A node, with what the faults depend on."""

    operation: Operation
    inputs: Sequence[str]
    type_of: Callable[[str], ValueType | None]
    constant_of: Callable[[str], Tensor | None] = lambda _: None
    outputs: Sequence[str] = ()

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.operation.get(attribute, default)

    def ints(self, attribute: str) -> Sequence[int]:
        return unpack_ints(self.operation.get(attribute, b""))

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and bool(self.inputs[index])

    def element(self, index: int) -> int:
        found = self.type_of(self.inputs[index]) if self.has(index) else None
        return found.element if isinstance(found, TensorType) else 0

    def shape(self, index: int) -> Shape:
        return shape_of(self.type_of(self.inputs[index])) if self.has(index) else None

    def rank(self, index: int) -> int | None:
        shape = self.shape(index)
        return None if shape is None else len(shape)

    def size(self, index: int, axis: int) -> Dimension:
        shape = self.shape(index)
        return shape[axis] if shape and -len(shape) <= axis < len(shape) else None

    def constant(self, index: int) -> Tensor | None:
        tensor = self.constant_of(self.inputs[index]) if self.has(index) else None
        return tensor if tensor and length_of(tensor.payload) == tensor.expected_length else None

    def integers(self, index: int) -> Sequence[int]:
        """The contents of a small constant."""
        return [n for n in integers_of(self.constant(index)) or () if isinstance(n, int)]


def known_types(graph: Graph) -> dict[str, ValueType]:
    """What inference has proved of each value, or else what the model declares."""
    return graph.types | {x: t for x, t in graph.inner_types.items() if shape_of(t) is not None}
