"""Follow the sizes at the ends of a shape whose rank is unknown, until an operator demands a rank.

An image times a scalar input is such a value, and the Conv that reads it gets its sizes back.
"""

from collections.abc import Callable

from ort_convert.graph.model import MAX_RANK
from ort_convert.target.shapes.arithmetic import RULES as ARITHMETIC_RULES
from ort_convert.target.shapes.arithmetic import elementwise, like_input
from ort_convert.target.shapes.assumptions import ShapeEnds
from ort_convert.target.shapes.reductions import RULES as REDUCTIONS
from ort_convert.target.shapes.symbolic_node import (
    SymbolicNode,
    axis_in,
    broadcast,
    fixed,
    for_each,
)


def _like_input(node: SymbolicNode) -> ShapeEnds:
    return node.ends(0)


def _elementwise(node: SymbolicNode) -> ShapeEnds:
    lasts = [node.ends(index).last for index in range(len(node.inputs))]
    length = max(map(len, lasts))
    shapes = [
        last if node.has_rank(index) else (None,) * (length - len(last)) + last
        for index, last in enumerate(lasts)
    ]
    wide = [index for index, last in enumerate(lasts) if last or not node.has_rank(index)]
    return ShapeEnds(
        node.ends(wide[0]).first if len(wide) == 1 else (), broadcast(node.sizes, *shapes)
    )


def _reduction(node: SymbolicNode) -> ShapeEnds:
    """The axes before and after the reduced ones stay, whatever a release does with those."""
    shape = node.shape(0)
    listed = node.known_list("axes", 1) or [node.get("axis", None)]
    axes = [axis_in(axis, len(shape)) for axis in fixed(listed)]
    return ShapeEnds(shape[: min(axes)], shape[max(axes) + 1 :])


def _matmul(node: SymbolicNode) -> ShapeEnds:
    left, right = node.ends(0).last, node.ends(1).last
    if len(right) < 2:
        raise LookupError
    is_matrix = node.has_rank(1) and len(right) == 2
    return ShapeEnds(last=(*left[0 if is_matrix else -2 : -1], right[-1]))


def _unsqueeze(node: SymbolicNode) -> ShapeEnds:
    (first, last), axes = node.ends(0), node.listed("axes", 1)
    if len(first) + len(last) > MAX_RANK:
        raise LookupError
    if axes == (0,):
        return ShapeEnds((1, *first), last)
    return ShapeEnds(first, (*last, 1)) if axes == (-1,) else ShapeEnds()


RULES: dict[str, Callable[[SymbolicNode], ShapeEnds]] = {
    **{label: _like_input for label, rule in ARITHMETIC_RULES.items() if rule is like_input},
    **{label: _elementwise for label, rule in ARITHMETIC_RULES.items() if rule is elementwise},
    **for_each("BatchNormalization Dropout LayerNormalization", _like_input),
    **dict.fromkeys(REDUCTIONS, _reduction),
    "MatMul": _matmul,
    "Unsqueeze": _unsqueeze,
}
