"""Types of which the runtime assumes more than is proved, such as an input that is declared scalar.

No rewrite may rely on an assumption. But the runtime checks every node against it at load, and some
kernels need a stored shape, proved or not. So inference carries it along beside the proved type.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ort_convert.graph.model import Graph
from ort_convert.graph.value_types import (
    Dimension,
    SequenceType,
    Shape,
    TensorType,
    ValueType,
    either,
    shape_of,
    with_shape,
)
from ort_convert.target.shapes.symbols import without_symbols


class ShapeEnds(NamedTuple):
    """The proved sizes at both ends of a shape of unknown rank. The two may overlap."""

    first: tuple[Dimension, ...] = ()
    last: tuple[Dimension, ...] = ()


NO_ENDS = ShapeEnds()


class AssumingType(TensorType):
    """Outside inference this passes for the proved type. `drop_assumptions` removes it."""

    assumed: Shape = None
    ends = NO_ENDS

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AssumingType) and (*self, vars(self)) == (*other, vars(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((*self, self.assumed, self.ends))


def assuming(known: ValueType, seen: ValueType | None, ends: ShapeEnds = NO_ENDS) -> ValueType:
    """Attach to a proved type what the runtime takes it for."""
    if isinstance(known, SequenceType) and isinstance(seen, SequenceType):
        return SequenceType(assuming(known.item, seen.item))
    if not isinstance(known, TensorType):
        return known
    shape = shape_of(seen and without_symbols(seen))
    if ends == NO_ENDS and shape in (None, shape_of(without_symbols(known))):
        return proved(known)
    result = AssumingType(known.element, known.shape)
    result.assumed, result.ends = shape, ends
    return result


def has_assumption(value_type: ValueType | None) -> bool:
    if isinstance(value_type, SequenceType):
        return has_assumption(value_type.item)
    return isinstance(value_type, AssumingType)


def proved(value_type: ValueType) -> ValueType:
    if isinstance(value_type, SequenceType):
        return value_type._replace(item=proved(value_type.item))
    return TensorType(*value_type) if isinstance(value_type, AssumingType) else value_type


def assumed(value_type: ValueType) -> ValueType:
    if isinstance(value_type, SequenceType):
        return SequenceType(assumed(value_type.item))
    if isinstance(value_type, AssumingType) and value_type.assumed is not None:
        return TensorType(value_type.element, value_type.assumed)
    return proved(value_type)


def only_assumed(value_type: ValueType) -> ValueType:
    return assuming(with_shape(value_type, None), value_type)


def one_of(left: ValueType, right: ValueType) -> ValueType:
    """The type of a value that is either of the two, with what the runtime assumes of both."""
    if left == right:
        return left
    return assuming(either(proved(left), proved(right)), either(assumed(left), assumed(right)))


def drop_assumptions(graphs: Iterable[Graph]) -> None:
    for graph in graphs:
        for types in (graph.types, graph.inner_types):
            if any(map(has_assumption, set(types.values()))):  # Most graphs have none.
                types.update({name: proved(found) for name, found in types.items()})
