"""Shape rules for sequences. The shape of a sequence is what holds for every one of its items."""

from functools import reduce

from ort_convert.graph.value_types import SequenceType, Shape, either, shape_of
from ort_convert.target.shapes.dims import Dims, fixed, inserted, replaced
from ort_convert.target.shapes.symbolic_node import ShapeRule, SymbolicNode


def _shared_by_items(node: SymbolicNode, count: int) -> Dims:
    """The shape that the first `count` inputs share. Each is a sequence or a tensor."""
    items = (t.item if isinstance(t, SequenceType) else t for t in node.inputs[:count] if t)
    shape = shape_of(reduce(either, items))
    if shape is None:
        raise LookupError
    return shape


def _split(node: SymbolicNode) -> Shape:
    """Unlike the standard, the kernel heeds `keepdims` also beside one length for all parts."""
    shape, axis, keeps_axis = node.shape(0), node.get("axis"), node.flag("keepdims")
    if not node.has(1):
        return replaced(shape, axis, 1) if keeps_axis else replaced(shape, axis)
    if not keeps_axis and not (node.shape(1) and node.sizes.is_filled(node.shape(1))):
        raise LookupError
    try:
        lengths = {*fixed(node.values(1))}
        if not node.shape(1):
            lengths |= {fixed([shape[axis]])[0] % max(lengths)} - {0}
    except LookupError:
        lengths = set()
    return replaced(shape, axis, max(lengths) if len(lengths) == 1 else None)


def _concat(node: SymbolicNode) -> Shape:
    shape, axis = _shared_by_items(node, 1), node.get("axis")
    return inserted(shape, axis, None) if node.flag("new_axis") else replaced(shape, axis, None)


RULES: dict[str, ShapeRule] = {
    "ConcatFromSequence": _concat,
    "SequenceAt SequenceErase": lambda node: _shared_by_items(node, 1),
    "SequenceConstruct": lambda node: _shared_by_items(node, len(node.inputs)),
    "SequenceInsert": lambda node: _shared_by_items(node, 2),
    "SequenceLength": lambda _: (),
    "SplitToSequence": _split,
}
