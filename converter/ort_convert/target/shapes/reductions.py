"""Shape rules for reductions. Releases differ in what they make of an empty input."""

from collections.abc import Sequence

from ort_convert.graph.value_types import Dimension, Shape
from ort_convert.target.operators.traits import REDUCTIONS
from ort_convert.target.shapes.dims import axis_in
from ort_convert.target.shapes.symbolic_node import ShapeRule, SymbolicNode


def _reduction(node: SymbolicNode) -> Shape:
    shape, listed = node.shape(0), node.known_list("axes", 1)
    if listed is None:
        return (None,) * len(shape) if node.flag("keepdims") else None
    if listed or not node.flag("noop_with_empty_axes"):
        return _reduced(node, listed or range(len(shape)))
    # Old kernels reduce all axes in spite of the attribute: always, or if there are no elements.
    is_ignored = node.may_run_before("1.17") and node.operation.op_type != "ReduceSum"
    if is_ignored or (node.may_run_before("1.30") and not node.sizes.is_filled(shape)):
        return tuple(_one_or(node, size) for size in shape) if node.flag("keepdims") else None
    return shape


def _reduced(node: SymbolicNode, listed: Sequence[int]) -> Shape:
    shape = node.shape(0)
    axes = {axis_in(axis, len(shape)) for axis in listed}
    # Of an empty input, the releases from 1.17 to 1.31 leave out the axes that count from the end.
    is_skipping = node.may_run_before("1.32") and not node.sizes.is_filled(shape)
    skipped = axes - {*listed} if is_skipping else set()
    if not node.flag("keepdims"):
        return None if skipped else tuple(n for axis, n in enumerate(shape) if axis not in axes)
    result = list(shape)
    for axis in axes:
        keeps_zero = node.may_run_before("1.17") and node.sizes.lowest(shape[axis]) < 1
        result[axis] = _one_or(node, shape[axis]) if keeps_zero or axis in skipped else 1
    return tuple(result)


def _one_or(node: SymbolicNode, size: Dimension) -> Dimension:
    """The symbol is the same for nodes that reduce one shape alike, as a norm's two means do."""
    axes = tuple(node.known_list("axes", 1) or ())
    return node.sizes.one_or(size, node.operation, node.shape(0), axes)


RULES: dict[str, ShapeRule] = {
    "ArgMax ArgMin": lambda node: _reduced(node, [node.get("axis")]),
    REDUCTIONS: _reduction,
}
