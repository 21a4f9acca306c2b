"""Follow the sizes at the ends of a shape whose rank is unknown, until an operator demands a rank.

An image times a scalar input is such a value, and the Conv that reads it gets its sizes back.
"""

from collections.abc import Callable

from ort_convert.graph.model import MAX_RANK
from ort_convert.target.operators.labels import by_label
from ort_convert.target.operators.traits import REDUCTIONS
from ort_convert.target.shapes.arithmetic import BROADCASTING, SHAPE_KEEPING, UNARY
from ort_convert.target.shapes.assumptions import ShapeEnds
from ort_convert.target.shapes.dims import axis_in, fixed
from ort_convert.target.shapes.symbolic_node import SymbolicNode


def _elementwise(node: SymbolicNode) -> ShapeEnds:
    lasts = [node.ends(index).last for index in range(len(node.inputs))]
    length = max(map(len, lasts))
    shapes = [
        last if node.has_rank(index) else (None,) * (length - len(last)) + last
        for index, last in enumerate(lasts)
    ]
    wide = [index for index, last in enumerate(lasts) if last or not node.has_rank(index)]
    return ShapeEnds(node.ends(wide[0]).first if len(wide) == 1 else (), node.broadcast(*shapes))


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


RULES: dict[str, Callable[[SymbolicNode], ShapeEnds]] = by_label(
    {
        f"{UNARY} {SHAPE_KEEPING}": lambda node: node.ends(0),
        "BatchNormalization Dropout LayerNormalization": lambda node: node.ends(0),
        f"{BROADCASTING} PRelu": _elementwise,
        f"{REDUCTIONS} ArgMax ArgMin": _reduction,
        "MatMul": _matmul,
        "Unsqueeze": _unsqueeze,
    }
)
