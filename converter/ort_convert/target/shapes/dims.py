"""Operations on a shape of known rank. Each raises LookupError where it has no answer."""

from collections.abc import Sequence
from typing import cast

from ort_convert.graph.value_types import Dimension

Dims = tuple[Dimension, ...]
EXACT_IN_FLOAT = 2**24  # Some kernels compute sizes in float32.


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


def inserted(shape: Dims, axis: int, size: Dimension) -> Dims:
    axis = axis_in(axis, len(shape) + 1)
    return (*shape[:axis], size, *shape[axis:])
