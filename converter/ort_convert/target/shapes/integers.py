"""Follow the contents of small integer tensors, from which graphs compute their shapes.

A rule gets its node and the shape of the output, which is fixed and small, and gives the flat
contents.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from ort_convert.graph.elements import BOOL
from ort_convert.graph.value_types import Dimension
from ort_convert.target.operators.contents import Integers, integers_of
from ort_convert.target.shapes.dims import fixed
from ort_convert.target.shapes.layout import shape_slice, slice_ranges
from ort_convert.target.shapes.sizes import LARGEST_SIZE, SizeAlgebra
from ort_convert.target.shapes.symbolic_node import SymbolicNode

IntegerRule = Callable[[SymbolicNode, Sequence[int]], Iterable[Dimension]]
Binary = Callable[[SizeAlgebra, Dimension, Dimension], Dimension]
EXACT_IN_DOUBLE = 2**53  # Some kernels compute with integers in float64.


def _array(node: SymbolicNode, index: int) -> Any:
    return np.array(node.values(index), object).reshape(fixed(node.shape(index)))


def _flat(array: Any) -> list[Dimension]:
    return list(np.asarray(array, object).flat)


def _spread(node: SymbolicNode, index: int, shape: Sequence[int]) -> Sequence[Dimension]:
    values, count = node.values(index), prod(shape)
    if len(values) in (1, count):
        return values * count if len(values) == 1 else values
    return _flat(np.broadcast_to(_array(node, index), shape))


def _shape(node: SymbolicNode, _: Sequence[int]) -> Integers:
    shape = shape_slice(node)
    for size in shape:
        node.sizes.learn(size, 0)
    return shape


def _gather(node: SymbolicNode, _: Sequence[int]) -> Iterable[Dimension]:
    indices = fixed(node.values(1))
    if len(node.shape(0)) == 1:
        values = node.values(0)
        return [values[index] for index in indices]
    return _flat(_array(node, 0).take(indices, node.get("axis")))


def _slice(node: SymbolicNode, _: Sequence[int]) -> Iterable[Dimension]:
    array = _array(node, 0)
    for axis, *bounds in slice_ranges(node):
        start, end, step = fixed(bounds)
        if step < 0 and end >= LARGEST_SIZE:
            raise LookupError  # The kernel and the standard disagree.
        size = array.shape[axis]
        array = array.take(range(size)[max(start, -size) : end : step], axis)
    return _flat(array)


def _concat(node: SymbolicNode, shape: Sequence[int]) -> Iterable[Dimension]:
    indices = range(len(node.inputs))
    if len(shape) == 1:
        return [value for index in indices for value in node.values(index)]
    return _flat(np.concatenate([_array(node, index) for index in indices], node.get("axis")))


def _cast(node: SymbolicNode, _: Sequence[int]) -> Iterable[Dimension]:
    if node.get("to") != BOOL:
        return node.values(0)
    return [_negated(_equal(node.sizes, value, 0)) for value in node.values(0)]


def _range(node: SymbolicNode, shape: Sequence[int]) -> Iterable[Dimension]:
    (start,), (step,) = node.values(0), fixed(node.values(2))
    return [node.sizes.add(start, index * step) for index in range(shape[0])]


def _filled(node: SymbolicNode, shape: Sequence[int]) -> Iterable[Dimension]:
    return (integers_of(node.get("value", None)) or ()) * prod(shape)


def _reduced(combine: Callable[[SizeAlgebra, Integers], Dimension]) -> IntegerRule:
    """Only a reduction to one number is followed: for any other, the count will not fit."""

    def rule(node: SymbolicNode, _: Sequence[int]) -> Iterable[Dimension]:
        values = node.values(0)
        numbers = [abs(value) for value in values if isinstance(value, int)]
        is_exact = max(sum(numbers), prod(numbers)) < EXACT_IN_DOUBLE
        return [combine(node.sizes, values) if is_exact else None]

    return rule


def _extreme(choose: Binary) -> Binary:
    """From 1.21 to 1.31, the kernel misjudges two numbers whose upper 32 bits are equal."""

    def combine(sizes: SizeAlgebra, left: Dimension, right: Dimension) -> Dimension:
        wide = [abs(n) for n in (left, right) if isinstance(n, int) and abs(n) > LARGEST_SIZE]
        is_safe = len(wide) < 2 and all(number > 2**32 for number in wide)
        return choose(sizes, left, right) if is_safe else None

    return combine


def _where(node: SymbolicNode, shape: Sequence[int]) -> Iterable[Dimension]:
    rows = zip(*(_spread(node, index, shape) for index in range(3)), strict=True)
    return [
        (yes if chosen else no) if isinstance(chosen, int) or yes == no else None
        for chosen, yes, no in rows
    ]


def _pairwise(combine: Binary) -> IntegerRule:
    def rule(node: SymbolicNode, shape: Sequence[int]) -> Iterable[Dimension]:
        if node.get("broadcast"):
            raise LookupError  # Before opset 7, inputs were aligned in another way.
        rows = zip(*(_spread(node, i, shape) for i in range(len(node.inputs))), strict=True)
        return [reduce(lambda a, b: combine(node.sizes, a, b), row) for row in rows]

    return rule


def _divide(sizes: SizeAlgebra, left: Dimension, right: Dimension) -> Dimension:
    """Div rounds towards 0."""
    if isinstance(left, int) and isinstance(right, int):
        return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
    is_natural = sizes.lowest(left) >= 0 and sizes.lowest(right) >= 0
    return sizes.floor_divide(left, right) if is_natural else None


def _modulo(node: SymbolicNode, shape: Sequence[int]) -> Iterable[Dimension]:
    divide = _divide if node.get("fmod") else SizeAlgebra.floor_divide

    def rest(sizes: SizeAlgebra, left: Dimension, right: Dimension) -> Dimension:
        if node.get("fmod") and isinstance(left, int) and abs(left) >= EXACT_IN_DOUBLE:
            return None
        return sizes.subtract(left, sizes.multiply(divide(sizes, left, right), right))

    return _pairwise(rest)(node, shape)


def _less(sizes: SizeAlgebra, left: Dimension, right: Dimension) -> Dimension:
    if sizes.is_at_most(right, left):
        return 0
    return 1 if sizes.is_at_most(sizes.add(left, 1), right) else None


def _equal(sizes: SizeAlgebra, left: Dimension, right: Dimension) -> Dimension:
    if left == right:
        return None if left is None else 1
    return 0 if _less(sizes, right, left) or _less(sizes, left, right) else None


def _negated(truth: Dimension) -> Dimension:
    return int(not truth) if isinstance(truth, int) else None


def _both(_: SizeAlgebra, left: Dimension, right: Dimension) -> Dimension:
    return 0 if left == 0 or right == 0 else left and right


RULES: dict[str, IntegerRule] = {
    "Flatten Identity Reshape Squeeze Unsqueeze": lambda node, _: node.values(0),
    "Abs": lambda node, _: [
        node.sizes.maximum(value, node.sizes.multiply(value, -1)) for value in node.values(0)
    ],
    "Add": _pairwise(SizeAlgebra.add),
    "And": _pairwise(_both),
    "Cast": _cast,
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "Div": _pairwise(_divide),
    "Equal": _pairwise(_equal),
    "Expand": lambda node, shape: _spread(node, 0, shape),
    "Gather": _gather,
    "Greater": _pairwise(lambda sizes, a, b: _less(sizes, b, a)),
    "GreaterOrEqual": _pairwise(lambda sizes, a, b: _negated(_less(sizes, a, b))),
    "Less": _pairwise(_less),
    "LessOrEqual": _pairwise(lambda sizes, a, b: _negated(_less(sizes, b, a))),
    "Max": _pairwise(_extreme(SizeAlgebra.maximum)),
    "Min": _pairwise(_extreme(SizeAlgebra.minimum)),
    "Mod": _modulo,
    "Mul": _pairwise(SizeAlgebra.multiply),
    "Neg": lambda node, _: [node.sizes.multiply(value, -1) for value in node.values(0)],
    "Not": lambda node, _: map(_negated, node.values(0)),
    "Or": _pairwise(lambda sizes, a, b: _negated(_both(sizes, _negated(a), _negated(b)))),
    "Range": _range,
    "ReduceProd": _reduced(SizeAlgebra.product),
    "ReduceSum": _reduced(SizeAlgebra.sum),
    "Shape": _shape,
    "Size": lambda node, _: [node.sizes.product(node.shape(0))],
    "Slice": _slice,
    "Sub": _pairwise(SizeAlgebra.subtract),
    "Transpose": lambda node, _: _flat(_array(node, 0).transpose(node.ints("perm") or None)),
    "Where": _where,
}
