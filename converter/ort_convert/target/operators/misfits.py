"""Inputs that the runtime's inference refuses for its own operators, or that crash onnx's."""

from ort_convert.graph.value_types import Dimension
from ort_convert.target.operators.labels import by_label
from ort_convert.target.operators.typed_node import TypedNode
from ort_convert.target.operators.windows import WEIGHTS_AT


def crashing_input(node: TypedNode) -> str:
    """An older onnx reads beyond the end of a shape if these two ranks differ."""
    if index := WEIGHTS_AT.get(node.operation.op_type):
        x, weights = node.rank(0), node.rank(index)
        if None not in (x, weights) and x != weights:
            return f"its input has rank {x}, and its weights rank {weights}"
    return ""


def _attention(node: TypedNode) -> str:
    if node.rank(0) not in (None, 3):
        return f"needs an input of rank 3, not {node.rank(0)}"
    width, heads = _matrix_size(node, 1, -1), node.get("num_heads")
    for size in node.ints("qkv_hidden_sizes") or ([width // 3] if isinstance(width, int) else []):
        if heads <= 0 or size % heads:
            return f"cannot split a hidden size of {size} into {heads} heads"
    return ""


def _matmul(node: TypedNode) -> str:
    if node.get("transBatchA") or node.get("transBatchB"):
        return ""
    columns = _matrix_size(node, 0, -2 if node.get("transA") else -1)
    return product_misfit(columns, _matrix_size(node, 1, -1 if node.get("transB") else -2))


def product_misfit(columns: Dimension, rows: Dimension) -> str:
    return (
        f"cannot multiply {columns} columns by {rows} rows" if sizes_differ(columns, rows) else ""
    )


def sizes_differ(left: Dimension, right: Dimension) -> bool:
    return isinstance(left, int) and isinstance(right, int) and left != right


def _matrix_size(node: TypedNode, index: int, axis: int) -> Dimension:
    return None if node.rank(index) == 1 else node.size(index, axis)


# Each check gets a node that fits its schema, and returns what is wrong with it, or "".
RUNTIME_CHECKS = by_label(
    {
        "ms.Attention ms.QAttention": _attention,
        "ms.DynamicQuantizeMatMul ms.FusedMatMul ms.MatMulIntegerToFloat": _matmul,
        "ms.MatMulNBits": lambda node: product_misfit(_matrix_size(node, 0, -1), node.get("K")),
        "ms.TransposeMatMul": _matmul,
    }
)
