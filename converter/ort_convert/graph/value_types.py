"""Types of values: immutable and hashable, so equal ones share their work and their tables."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from ort_convert.graph.elements import ELEMENT_NUMBERS, element_name

Dimension = int | str | None  # Fixed, symbolic or unknown.
Shape = tuple[Dimension, ...] | None  # None for an unknown rank.


class TensorType(NamedTuple):
    element: int
    shape: Shape = None
    denotation: str = ""
    dim_denotations: tuple[str, ...] = ()


class SequenceType(NamedTuple):
    item: "ValueType"
    denotation: str = ""


class MapType(NamedTuple):
    key: int
    value: "ValueType"
    denotation: str = ""


class UnstorableType(NamedTuple):
    """An optional, sparse or opaque type. The format has no table for these."""

    name: str


ValueType = TensorType | SequenceType | MapType | UnstorableType


class Sizing(NamedTuple):
    """The input sizes that the user has fixed."""

    dims: Mapping[str, int] = {}
    shapes: Mapping[str, Sequence[int]] = {}
    is_shared: bool = False  # Whether several models share it, so that each may lack some names.

    def __bool__(self) -> bool:
        return bool(self.dims or self.shapes)


NO_SIZING = Sizing()


@lru_cache(4096)
def type_name(value_type: ValueType) -> str:
    """Spell a type as the runtime's kernels do: `seq(tensor(float))`."""
    if isinstance(value_type, TensorType):
        return f"tensor({element_name(value_type.element)})"
    if isinstance(value_type, SequenceType):
        return f"seq({type_name(value_type.item)})"
    if isinstance(value_type, MapType):
        return f"map({element_name(value_type.key)},{type_name(value_type.value)})"
    return value_type.name


def describe_type(value_type: ValueType) -> str:
    return type_name(value_type) + describe_shape(shape_of(value_type))


def describe_shape(shape: Shape) -> str:
    if shape is None:
        return ""
    return f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def parse_type(name: str) -> ValueType:
    kind, _, inner = name[:-1].partition("(")
    if kind == "tensor":
        return TensorType(ELEMENT_NUMBERS.get(inner, 0))
    if kind == "seq":
        return SequenceType(parse_type(inner))
    if kind == "map":
        key, _, value = inner.partition(",")
        return MapType(ELEMENT_NUMBERS.get(key, 0), parse_type(value))
    return UnstorableType(name)


def innermost(value_type: ValueType) -> TensorType | UnstorableType:
    while isinstance(value_type, SequenceType | MapType):
        value_type = value_type.item if isinstance(value_type, SequenceType) else value_type.value
    return value_type


def element_types(value_type: ValueType) -> list[int]:
    """The element type of the innermost tensor, after those of any map keys around it."""
    if isinstance(value_type, MapType):
        return [value_type.key, *element_types(value_type.value)]
    if isinstance(value_type, SequenceType):
        return element_types(value_type.item)
    return [value_type.element] if isinstance(value_type, TensorType) else []


def shape_of(value_type: ValueType | None) -> Shape:
    return value_type.shape if isinstance(value_type, TensorType) else None


def with_shape(value_type: ValueType, shape: Shape) -> ValueType:
    """A tensor of the same elements and another shape. Containers lose their items' shapes."""
    if isinstance(value_type, TensorType):
        return TensorType(value_type.element, shape)
    return parse_type(type_name(value_type))


def either(left: ValueType, right: ValueType) -> ValueType:
    """The type that says only what holds for both."""
    if left == right:
        return left
    first, second = shape_of(left), shape_of(right)
    if first is None or second is None or len(first) != len(second):
        return with_shape(left, None)
    pairs = zip(first, second, strict=True)
    return with_shape(left, tuple(a if a == b else None for a, b in pairs))


def shapes_conflict(left: ValueType, right: ValueType) -> bool:
    left, right = innermost(left), innermost(right)
    first, second = shape_of(left), shape_of(right)
    if first is None or second is None:
        return False
    return len(first) != len(second) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(first, second, strict=True)
    )


def types_agree(left: ValueType, right: ValueType) -> bool:
    return type_name(left) == type_name(right) and not shapes_conflict(left, right)


def refined(known: ValueType, claimed: ValueType | None) -> ValueType:
    """Fill the gaps in a known shape from a claim, unless the claim contradicts it."""
    first, second = shape_of(known), shape_of(claimed)
    if claimed is None or second is None or shapes_conflict(known, claimed):
        return known
    if first is None:
        return with_shape(known, second)
    pairs = zip(first, second, strict=True)
    return with_shape(known, tuple(b if a is None else a for a, b in pairs))
