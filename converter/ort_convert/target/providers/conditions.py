"""One unit before a provider, and the words in which conditions are written."""

import struct
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

from ort_convert.graph.elements import element_name
from ort_convert.graph.model import Node
from ort_convert.graph.value_types import Dimension
from ort_convert.target.operators.releases import NEWEST_RELEASE, Releases
from ort_convert.target.providers.history import has_reached, newest_opset
from ort_convert.target.providers.units import NodeUnit, Port, single_units
from ort_convert.target.providers.values import GraphValues

T = TypeVar("T", int, float, str)


class RefusalReason(NamedTuple):
    kind: str  # "operator", "condition" or "shape".
    text: str
    value: str = ""  # The value whose shape is open, or that is not a constant.


class RefusedError(Exception):
    def __init__(self, reason: RefusalReason) -> None:
        self.reason = reason


def need(holds: object, text: str) -> None:
    if not holds:
        raise RefusedError(RefusalReason("condition", text))


def _either(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


class OfferedNode:
    """Each method raises `RefusedError` if the unit does not have what it asks for."""

    def __init__(
        self, unit: NodeUnit, values: GraphValues, release: Releases = NEWEST_RELEASE
    ) -> None:
        self.unit = unit
        self.values = values
        self.release = release
        self.operation = unit.node.operation
        self.op_type = self.operation.op_type
        self.slots = [slot for slot, port in enumerate(unit.inputs) if port.name]

    def since(self, version: str) -> bool:
        return has_reached(self.release, version)

    def port(self, slot: int) -> Port:
        return self.unit.inputs[slot] if slot < len(self.unit.inputs) else Port()

    def has(self, slot: int) -> bool:
        return bool(self.port(slot).name)

    def element(self, slot: int = 0) -> int:
        return self.values.element(self.port(slot).name)

    def is_constant(self, slot: int) -> bool:
        return self.port(slot).name in self.values.constants

    def get(self, attribute: str, default: T) -> T:
        value = self.operation.get(attribute)
        return value if isinstance(value, type(default)) else default

    def ints(self, attribute: str) -> tuple[int, ...]:
        data = self.operation.get(attribute)
        return struct.unpack_from(f"<{len(data) // 8}q", data) if isinstance(data, bytes) else ()

    def shape(self, slot: int = 0) -> tuple[Dimension, ...]:
        shape = self.values.shape(name := self.port(slot).name)
        if shape is None:
            raise RefusedError(RefusalReason("shape", "an input has an unknown rank", name))
        return shape

    def fixed(self, slot: int = 0, axes: slice = slice(None)) -> list[int]:
        shape = self.shape(slot)[axes]
        sizes = [size for size in shape if isinstance(size, int) and size >= 0]
        if len(sizes) != len(shape):
            raise RefusedError(
                RefusalReason("shape", "an input has an open size", self.port(slot).name)
            )
        return sizes

    def numbers(self, slot: int, role: str) -> list[float]:
        self.need_constant(role, slot)
        return self.values.numbers(self.port(slot).name) or []

    def need_constant(self, role: str, *slots: int) -> None:
        """An input that is left out passes."""
        for slot in slots:
            if self.has(slot) and not self.is_constant(slot):
                text = f"its {role} must be constant"
                raise RefusedError(RefusalReason("condition", text, self.port(slot).name))

    def need_rank(self, lowest: int, highest: int, slot: int = 0) -> None:
        rank = len(self.shape(slot))
        wanted = f"{lowest} to {highest}" if lowest < highest else lowest
        need(lowest <= rank <= highest, f"input {slot} must have rank {wanted}, not {rank}")

    def need_type(self, elements: Collection[int], slot: int = 0) -> None:
        found = self.element(slot)
        if found not in elements:
            actual = element_name(found) if found else "a container"
            wanted = _either(map(element_name, elements))
            need(False, f"input {slot} must be {wanted}, not {actual}")

    def need_attribute(self, attribute: str, default: T, *allowed: T) -> None:
        """With none named, only the default is allowed."""
        choices = allowed or (default,)
        need(self.get(attribute, default) in choices, f"{attribute} must be {_either(choices)}")

    def need_one_output(self) -> None:
        need(len(self.unit.node.outputs) == 1, "it must have one output")

    def need_version(self, oldest: Mapping[str, int]) -> None:
        version = oldest.get(self.op_type, 0)
        need(self.operation.since_version >= version, f"it must be of opset {version} or later")
        newest = newest_opset(self.release)
        need(self.operation.since_version <= newest, f"it must be of opset {newest} or earlier")


Check = Callable[[OfferedNode], None]


class ProviderConditions(NamedTuple):
    """What one provider takes in one release."""

    release: Releases
    operators: frozenset[str]
    check: Check
    units: Callable[[GraphValues], list[NodeUnit]] = single_units
    needed_nearby: Callable[[GraphValues, NodeUnit], list[str]] = lambda values, unit: []
    left_to_the_cpu: Callable[[GraphValues], set[Node]] = lambda values: set()
    fault_of_partition: Callable[[GraphValues, list[Node]], str] = lambda values, nodes: ""


def by_operator(checks: Mapping[str, Check]) -> dict[str, Check]:
    """From keys that each name several operators."""
    return {name: check for names, check in checks.items() for name in names.split()}
