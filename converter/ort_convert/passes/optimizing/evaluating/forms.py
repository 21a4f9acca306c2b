"""What an evaluator is, and the ways to make one of a numpy function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ort_convert.graph.model import Node
from ort_convert.graph.streams.tiles import Array

# An evaluator takes the node, its output's shape and its inputs. It raises FAILURES to decline.
Evaluate = Callable[..., Any]
FAILURES = (ArithmeticError, IndexError, TypeError, ValueError)
Dims = tuple[int, ...]


def plain(function: Callable[..., Any]) -> Evaluate:
    return lambda node, dims, *inputs: function(*inputs)


def wide(x: Array) -> Array:
    """A narrow float in float64, where the last bit of a library function does not show."""
    if x.dtype not in (np.float32, np.float16):
        raise TypeError
    return x.astype(np.float64)


def widened(function: Callable[..., Any], *attributes: str) -> Evaluate:
    """Make an evaluator of a function that takes the inputs in float64, then these attributes."""

    def evaluate(node: Node, dims: Dims, first: Array, *others: Array) -> Any:
        given = (x.astype(np.float64) for x in others)
        return function(wide(first), *given, *map(node.operation.get, attributes))

    return evaluate


def expect(holds: object) -> None:
    """Decline to fold unless this holds, since the kernel has rules of its own for other cases."""
    if not holds:
        raise ValueError
