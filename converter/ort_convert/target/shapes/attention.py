"""The shape rule for the standard's Attention, whose inference in onnx takes open sizes for 0."""

from ort_convert.graph.value_types import Shape
from ort_convert.target.shapes.dims import Dims
from ort_convert.target.shapes.symbolic_node import ShapeRule, SymbolicNode


def _by_heads(node: SymbolicNode, index: int, rank: int, attribute: str) -> Dims:
    shape = node.shape(index, rank)
    if rank == 4:
        return shape
    batch, length, width = shape
    return batch, node.get(attribute), length, node.sizes.floor_divide(width, node.get(attribute))


def _attention(node: SymbolicNode) -> list[Shape]:
    sizes, rank = node.sizes, max(len(node.shape(i)) for i in range(3) if node.has_rank(i))
    batch, heads, length, width = _by_heads(node, 0, rank, "q_num_heads")
    _, shared, total, _ = _by_heads(node, 1, rank, "kv_num_heads")
    *_, value_width = _by_heads(node, 2, rank, "kv_num_heads")
    if node.has(4):
        total = sizes.add(node.shape(4, rank=4)[2], total)
    joined = (batch, length, sizes.multiply(heads, value_width))
    return [
        (batch, heads, length, value_width) if rank == 4 else joined,
        (batch, shared, total, width),
        (batch, shared, total, value_width),
        (batch, heads, length, total),
    ]


RULES: dict[str, ShapeRule] = {"Attention": _attention}
