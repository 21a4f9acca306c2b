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
from ort_convert.target.shapes.known import Integers, integers_of
from ort_convert.target.shapes.layout import shape_slice, slice_ranges
from ort_convert.target.shapes.site import Site, fixed, for_each
from ort_convert.target.shapes.sizes import LARGEST_SIZE, Sizes

IntegerRule = Callable[[Site, Sequence[int]], Iterable[Dimension]]
Binary = Callable[[Sizes, Dimension, Dimension], Dimension]
EXACT_IN_DOUBLE = 2**53  # Some kernels compute with integers in float64.


def _array(site: Site, index: int) -> Any:
    return np.array(site.values(index), object).reshape(fixed(site.shape(index)))


def _flat(array: Any) -> list[Dimension]:
    return list(np.asarray(array, object).flat)


def _spread(site: Site, index: int, shape: Sequence[int]) -> Sequence[Dimension]:
    values, count = site.values(index), prod(shape)
    if len(values) in (1, count):
        return values * count if len(values) == 1 else values
    return _flat(np.broadcast_to(_array(site, index), shape))


def _shape(site: Site, _: Sequence[int]) -> Integers:
    shape = shape_slice(site)
    for size in shape:
        site.sizes.learn(size, 0)
    return shape


def _gather(site: Site, _: Sequence[int]) -> Iterable[Dimension]:
    indices = fixed(site.values(1))
    if len(site.shape(0)) == 1:
        values = site.values(0)
        return [values[index] for index in indices]
    return _flat(_array(site, 0).take(indices, site.get("axis")))


def _slice(site: Site, _: Sequence[int]) -> Iterable[Dimension]:
    array = _array(site, 0)
    for axis, *bounds in slice_ranges(site):
        start, end, step = fixed(bounds)
        if step < 0 and end >= LARGEST_SIZE:
            raise LookupError  # The kernel and the standard disagree.
        size = array.shape[axis]
        array = array.take(range(size)[max(start, -size) : end : step], axis)
    return _flat(array)


def _concat(site: Site, shape: Sequence[int]) -> Iterable[Dimension]:
    indices = range(len(site.inputs))
    if len(shape) == 1:
        return [value for index in indices for value in site.values(index)]
    return _flat(np.concatenate([_array(site, index) for index in indices], site.get("axis")))


def _cast(site: Site, _: Sequence[int]) -> Iterable[Dimension]:
    if site.get("to") != BOOL:
        return site.values(0)
    return [_negated(_equal(site.sizes, value, 0)) for value in site.values(0)]


def _range(site: Site, shape: Sequence[int]) -> Iterable[Dimension]:
    (start,), (step,) = site.values(0), fixed(site.values(2))
    return [site.sizes.add(start, index * step) for index in range(shape[0])]


def _filled(site: Site, shape: Sequence[int]) -> Iterable[Dimension]:
    return (integers_of(site.get("value", None)) or ()) * prod(shape)


def _reduced(combine: Callable[[Sizes, Integers], Dimension]) -> IntegerRule:
    """Only a reduction to one number gives as many as the output holds."""

    def rule(site: Site, _: Sequence[int]) -> Iterable[Dimension]:
        values = site.values(0)
        numbers = [abs(value) for value in values if isinstance(value, int)]
        is_exact = max(sum(numbers), prod(numbers)) < EXACT_IN_DOUBLE
        return [combine(site.sizes, values) if is_exact else None]

    return rule


def _extreme(choose: Binary) -> Binary:
    """From 1.21 to 1.31, the kernel misjudges two numbers whose upper 32 bits are equal."""

    def combine(sizes: Sizes, left: Dimension, right: Dimension) -> Dimension:
        wide = [abs(n) for n in (left, right) if isinstance(n, int) and abs(n) > LARGEST_SIZE]
        is_safe = len(wide) < 2 and all(number > 2**32 for number in wide)
        return choose(sizes, left, right) if is_safe else None

    return combine


def _where(site: Site, shape: Sequence[int]) -> Iterable[Dimension]:
    rows = zip(*(_spread(site, index, shape) for index in range(3)), strict=True)
    return [
        (yes if chosen else no) if isinstance(chosen, int) or yes == no else None
        for chosen, yes, no in rows
    ]


def _pairwise(combine: Binary) -> IntegerRule:
    def rule(site: Site, shape: Sequence[int]) -> Iterable[Dimension]:
        if site.get("broadcast"):
            raise LookupError  # Before opset 7, inputs were aligned in another way.
        rows = zip(*(_spread(site, i, shape) for i in range(len(site.inputs))), strict=True)
        return [reduce(lambda a, b: combine(site.sizes, a, b), row) for row in rows]

    return rule


def _divide(sizes: Sizes, left: Dimension, right: Dimension) -> Dimension:
    """Div rounds towards 0."""
    if isinstance(left, int) and isinstance(right, int):
        return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
    is_natural = sizes.lowest(left) >= 0 and sizes.lowest(right) >= 0
    return sizes.floor_divide(left, right) if is_natural else None


def _modulo(site: Site, shape: Sequence[int]) -> Iterable[Dimension]:
    divide = _divide if site.get("fmod") else Sizes.floor_divide

    def rest(sizes: Sizes, left: Dimension, right: Dimension) -> Dimension:
        if site.get("fmod") and isinstance(left, int) and abs(left) >= EXACT_IN_DOUBLE:
            return None
        return sizes.subtract(left, sizes.multiply(divide(sizes, left, right), right))

    return _pairwise(rest)(site, shape)


def _less(sizes: Sizes, left: Dimension, right: Dimension) -> Dimension:
    if sizes.is_at_most(right, left):
        return 0
    return 1 if sizes.is_at_most(sizes.add(left, 1), right) else None


def _equal(sizes: Sizes, left: Dimension, right: Dimension) -> Dimension:
    if left == right:
        return None if left is None else 1
    return 0 if _less(sizes, right, left) or _less(sizes, left, right) else None


def _negated(truth: Dimension) -> Dimension:
    return int(not truth) if isinstance(truth, int) else None


def _both(_: Sizes, left: Dimension, right: Dimension) -> Dimension:
    return 0 if left == 0 or right == 0 else left and right


RULES: dict[str, IntegerRule] = {
    **for_each("Flatten Identity Reshape Squeeze Unsqueeze", lambda site, _: site.values(0)),
    "Abs": lambda site, _: [
        site.sizes.maximum(value, site.sizes.multiply(value, -1)) for value in site.values(0)
    ],
    "Add": _pairwise(Sizes.add),
    "And": _pairwise(_both),
    "Cast": _cast,
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "Div": _pairwise(_divide),
    "Equal": _pairwise(_equal),
    "Expand": lambda site, shape: _spread(site, 0, shape),
    "Gather": _gather,
    "Greater": _pairwise(lambda sizes, a, b: _less(sizes, b, a)),
    "GreaterOrEqual": _pairwise(lambda sizes, a, b: _negated(_less(sizes, a, b))),
    "Less": _pairwise(_less),
    "LessOrEqual": _pairwise(lambda sizes, a, b: _negated(_less(sizes, b, a))),
    "Max": _pairwise(_extreme(Sizes.maximum)),
    "Min": _pairwise(_extreme(Sizes.minimum)),
    "Mod": _modulo,
    "Mul": _pairwise(Sizes.multiply),
    "Neg": lambda site, _: [site.sizes.multiply(value, -1) for value in site.values(0)],
    "Not": lambda site, _: map(_negated, site.values(0)),
    "Or": _pairwise(lambda sizes, a, b: _negated(_both(sizes, _negated(a), _negated(b)))),
    "Range": _range,
    "ReduceProd": _reduced(Sizes.product),
    "ReduceSum": _reduced(Sizes.sum),
    "Shape": _shape,
    "Size": lambda site, _: [site.sizes.product(site.shape(0))],
    "Slice": _slice,
    "Sub": _pairwise(Sizes.subtract),
    "Transpose": lambda site, _: _flat(_array(site, 0).transpose(site.ints("perm") or None)),
    "Where": _where,
}
