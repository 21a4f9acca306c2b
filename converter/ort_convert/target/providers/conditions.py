"""The terms in which a provider's conditions are written."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ort_convert.graph.elements import element_name
from ort_convert.graph.model import Node
from ort_convert.graph.value_types import Dimension
from ort_convert.target.operators.releases import Releases
from ort_convert.target.operators.typed_node import UNKNOWN_TYPE, TypedNode
from ort_convert.target.providers.history import has_reached, newest_opset
from ort_convert.target.providers.units import NodeUnit, Port, single_units
from ort_convert.target.providers.values import GraphValues


class RefusalReason(NamedTuple):
    text: str
    value: str = ""  # The value whose shape is open, or that is not a constant.
    kind: str = "condition"  # The other kinds are "operator" and "shape".


class RefusedError(Exception):
    """A provider refuses a node. The arguments are the fields of a `RefusalReason`."""


def need(holds: object, text: str) -> None:
    if not holds:
        raise RefusedError(text)


def _either(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


class OfferedNode(TypedNode):
    """A unit that is offered to a provider. A method raises `RefusedError` if a demand fails."""

    def __init__(self, unit: NodeUnit, values: GraphValues, release: Releases) -> None:
        types = [(values.type(x) or UNKNOWN_TYPE) if x else None for x, _, _ in unit.inputs]
        super().__init__(unit.node.operation, types, unit.node.outputs)
        self.unit = unit
        self.values = values
        self.release = release
        self.op_type = self.operation.op_type
        self.slots = [slot for slot, found in enumerate(types) if found]

    def since(self, version: str) -> bool:
        return has_reached(self.release, version)

    def port(self, slot: int) -> Port:
        return self.unit.inputs[slot] if slot < len(self.unit.inputs) else Port()

    def get(self, attribute: str, default: Any = None) -> Any:
        """An attribute of another kind than the default counts as absent."""
        value = self.operation.get(attribute)
        return value if default is None or isinstance(value, type(default)) else default

    def shape(self, slot: int = 0) -> tuple[Dimension, ...]:
        if (shape := super().shape(slot)) is None:
            raise RefusedError("an input has an unknown rank", self.port(slot).name, "shape")
        return shape

    def fixed(self, slot: int = 0, axes: slice = slice(None)) -> list[int]:
        shape = self.shape(slot)[axes]
        sizes = [size for size in shape if isinstance(size, int) and size >= 0]
        if len(sizes) != len(shape):
            raise RefusedError("an input has an open size", self.port(slot).name, "shape")
        return sizes

    def numbers(self, slot: int, role: str) -> list[float]:
        self.need_constant(role, slot)
        return self.values.numbers(self.port(slot).name) or []

    def need_constant(self, role: str, *slots: int) -> None:
        """An input that is left out passes."""
        for slot in slots:
            if self.has(slot) and self.port(slot).name not in self.values.constants:
                raise RefusedError(f"its {role} must be constant", self.port(slot).name)

    def need_rank(self, lowest: int, highest: int, slot: int = 0) -> None:
        rank = len(self.shape(slot))
        wanted = f"{lowest} to {highest}" if lowest < highest else lowest
        need(lowest <= rank <= highest, f"input {slot} must have rank {wanted}, not {rank}")

    def need_type(self, elements: Collection[int], slot: int = 0) -> None:
        found = self.element(slot)
        if found not in elements:
            actual = element_name(found) if found else "a container"
            wanted = _either(map(element_name, elements))
            raise RefusedError(f"input {slot} must be {wanted}, not {actual}")

    def need_attribute(self, attribute: str, default: object, *allowed: object) -> None:
        """If no allowed values are given, only the default is allowed."""
        choices = allowed or (default,)
        need(self.get(attribute, default) in choices, f"{attribute} must be {_either(choices)}")

    def need_one_output(self) -> None:
        need(len(self.outputs) == 1, "it must have one output")

    def need_version(self, oldest: Mapping[str, int]) -> None:
        version = oldest.get(self.op_type, 0)
        need(self.operation.since_version >= version, f"it must be of opset {version} or later")
        newest = newest_opset(self.release)
        need(self.operation.since_version <= newest, f"it must be of opset {newest} or earlier")


Check = Callable[[OfferedNode], object]


class ProviderConditions(NamedTuple):
    """What one provider takes in one release."""

    release: Releases
    operators: frozenset[str]
    check: Check
    units: Callable[[GraphValues], list[NodeUnit]] = single_units
    needed_nearby: Callable[[GraphValues, NodeUnit], list[str]] = lambda values, unit: []
    left_to_the_cpu: Callable[[GraphValues], set[Node]] = lambda values: set()
    fault_of_partition: Callable[[GraphValues, list[Node]], str] = lambda values, nodes: ""
    enters_subgraphs: bool = False
