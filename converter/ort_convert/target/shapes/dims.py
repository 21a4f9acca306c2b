"""Operations on a shape of known rank. Each raises LookupError where it has no answer."""

from collections.abc import Sequence

from ort_convert.graph.value_types import Dimension
from ort_convert.target.operators.typed_node import fixed_sizes

Dims = tuple[Dimension, ...]
EXACT_IN_FLOAT = 2**24  # Some kernels compute sizes in float32.


def fixed(values: Sequence[Dimension]) -> Sequence[int]:
    if (sizes := fixed_sizes(values)) is None:
        raise LookupError
    return sizes


def axis_in(axis: int, rank: int) -> int:
    return range(rank)[axis]


def replaced(shape: Dims, axis: int, *sizes: Dimension) -> Dims:
    axis = axis_in(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def inserted(shape: Dims, axis: int, size: Dimension) -> Dims:
    axis = axis_in(axis, len(shape) + 1)
    return (*shape[:axis], size, *shape[axis:])
