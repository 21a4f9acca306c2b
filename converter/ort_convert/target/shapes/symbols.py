"""The symbols in types: finding them, and taking out those that would claim too much."""

from collections.abc import Container
from functools import lru_cache

from ort_convert.graph.model import Graph
from ort_convert.graph.value_types import (
    MapType,
    SequenceType,
    TensorType,
    ValueType,
    innermost,
    refined,
    shape_of,
)
from ort_convert.graph.walk import all_graphs


def declared_symbols(root: Graph) -> set[str]:
    types = {found for graph in all_graphs(root) for found in graph.types.values()}
    return {d for found in types for d in shape_of(innermost(found)) or () if isinstance(d, str)}


@lru_cache(4096)
def without_symbols(value_type: ValueType) -> ValueType:
    """Keep only the fixed sizes of a type."""
    return with_symbols(value_type, ())


def with_symbols(value_type: ValueType, symbols: Container[str]) -> ValueType:
    if isinstance(value_type, SequenceType):
        return SequenceType(with_symbols(value_type.item, symbols))
    if isinstance(value_type, MapType):
        return MapType(value_type.key, with_symbols(value_type.value, symbols))
    if not isinstance(value_type, TensorType):
        return value_type
    if value_type.shape is None:
        return TensorType(*value_type)
    kept = [d if isinstance(d, int) or d in symbols else None for d in value_type.shape]
    return TensorType(value_type.element, tuple(kept))


def with_claim(known: ValueType, claimed: ValueType | None) -> ValueType:
    """Add a claim's rank and fixed sizes, but not its symbols, unless it contradicts `known`."""
    fixed = refined(without_symbols(known), claimed and without_symbols(claimed))
    return refined(fixed, known) if shape_of(fixed) is not None else known
