"""What a provider can see of the main graph's values: types, constants, makers and readers."""

from ort_convert.formats.onnx.arrays import elements_of
from ort_convert.graph.elements import STRING
from ort_convert.graph.model import FIRST_IR_WITH_FREE_INITIALIZERS, Model, Node
from ort_convert.graph.streams.payloads import read_all
from ort_convert.graph.value_types import Shape, ValueType, shape_of
from ort_convert.graph.walk import names_read
from ort_convert.target.checks.tensors import check_payload
from ort_convert.target.operators.typed_node import element_of

MOST_ELEMENTS = 1 << 16  # Conditions read bounds, axes and zero points, never weights.


class GraphValues:
    def __init__(self, model: Model) -> None:
        graph = self.graph = model.graph
        self.outputs = set(graph.outputs)
        self.constants = set(graph.constant_names)
        if model.ir_version >= FIRST_IR_WITH_FREE_INITIALIZERS:
            self.constants -= set(graph.inputs)
        self._tensors = {t.name: t for t in graph.initializers if t.name in self.constants}
        self.makers = {name: node for node in graph.nodes for name in node.outputs if name}
        self.readers: dict[str, list[Node]] = {}  # A node that reads twice is listed twice.
        for node in graph.nodes:
            for name in filter(None, names_read(node)):
                self.readers.setdefault(name, []).append(node)

    def type(self, name: str) -> ValueType | None:
        tensor = self._tensors.get(name)
        return tensor.type if tensor else self.graph.types.get(name)

    def shape(self, name: str) -> Shape:
        return shape_of(self.type(name))

    def element(self, name: str) -> int:
        return element_of(self.type(name))

    def numbers(self, name: str) -> list[float] | None:
        """The contents of a small constant."""
        tensor = self._tensors.get(name)
        if tensor is None or tensor.element == STRING or tensor.element_count > MOST_ELEMENTS:
            return None
        check_payload(tensor)
        array = elements_of(read_all(tensor.payload), tensor.element, tensor.element_count)
        return list(array.tolist())
