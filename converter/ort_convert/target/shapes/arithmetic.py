"""Shape rules for operators that compute: element by element, by matrices and by reduction."""

from ort_convert.graph.value_types import Dimension, Shape, shape_of
from ort_convert.target.shapes.sizes import MisfitError
from ort_convert.target.shapes.symbolic_node import (
    Dims,
    Rule,
    SymbolicNode,
    axis_in,
    broadcast,
    for_each,
    replaced,
)


def like_input(node: SymbolicNode) -> Shape:
    return node.shape(0)


def elementwise(node: SymbolicNode) -> Shape:
    if node.get("broadcast", None) is not None:
        return node.shape(0)  # Before opset 7, only the second input was broadcast.
    return broadcast(node.sizes, *map(node.shape, range(len(node.inputs))))


def matrix_product(
    node: SymbolicNode, left: Dims, right: Dims, is_transposed: bool = False
) -> Dims:
    inner = (left[-1], right[-2] if len(right) > 1 else right[0])
    if inner[0] != inner[1] and all(isinstance(size, int) for size in inner):
        raise MisfitError(f"cannot multiply {inner[0]} columns by {inner[1]} rows")
    columns = right[-1:] if len(right) > 1 else ()
    batch = broadcast(node.sizes, left[:-2], right[:-2])
    rows = max(map(node.sizes.lowest, columns if is_transposed else inner), default=1)
    if rows < 1 and len(left) >= len(right) and node.may_run_before("1.32"):
        # Where the right matrices have no rows, the kernel takes them for a single one.
        pairs = zip(batch, left[:-2], strict=True)
        batch = tuple(both if both == own else None for both, own in pairs)
    return (*batch, *left[-2:-1], *columns)


def matmul(node: SymbolicNode, second: int = 1) -> Shape:
    return matrix_product(node, node.shape(0), node.shape(second))


def gemm(node: SymbolicNode, second: int = 1) -> Shape:
    """The kernel also takes a vector for either matrix."""

    def size(index: int, axis: int) -> Dimension:
        shape = node.ends(index).last
        return shape[axis] if len(shape) == 2 else None

    return size(0, 1 if node.get("transA") else 0), size(second, 0 if node.get("transB") else 1)


def layer_normalization(node: SymbolicNode) -> list[Shape]:
    shape = node.shape(0)
    axis = axis_in(node.get("axis", -1), len(shape))
    statistics = shape[:axis] + (1,) * (len(shape) - axis)
    return [shape, statistics, statistics]


def recurrent(node: SymbolicNode) -> list[Shape]:
    directions = 2 if node.get("direction") == "bidirectional" else 1
    first, second, _ = node.shape(0, rank=3)
    hidden = node.get("hidden_size", None)
    if node.flag("layout"):
        return [(first, second, directions, hidden), *[(first, directions, hidden)] * 2]
    return [(first, directions, second, hidden), *[(directions, second, hidden)] * 2]


def _batch_normalization(node: SymbolicNode) -> list[Shape]:
    return [node.shape(0), *[shape_of(node.inputs[3])] * 2]


def _mean_variance_normalization(node: SymbolicNode) -> Shape:
    shape = node.shape(0)
    return None if len(shape) != 4 and node.may_run_before("1.16") else shape


def _top_k(node: SymbolicNode) -> list[Shape]:
    count = node.number(1) if node.has(1) else node.get("k")
    return [replaced(node.shape(0), node.get("axis"), count)] * 2


def _einsum(node: SymbolicNode) -> Shape:
    """The kernel broadcasts a letter's sizes, where onnx takes the first."""
    terms, arrow, result = node.get("equation").replace(" ", "").replace("...", ".").partition("->")
    letters: dict[str, Dimension] = {}
    batch: Dims = ()
    for index, term in enumerate(terms.split(",")):
        shape = node.shape(index)
        if "." in term:
            start = term.index(".")
            end = start + len(shape) - len(term) + 1
            batch = broadcast(node.sizes, batch, shape[start:end])
            shape = shape[:start] + shape[end:]
        for letter, size in zip(term.replace(".", ""), shape, strict=True):
            letters[letter] = node.sizes.broadcast(letters.get(letter, 1), size)
    if not arrow:
        if terms not in (terms.lower(), terms.upper()):
            raise LookupError  # The kernel has an alphabet of its own.
        result = "." + "".join(sorted(letter for letter in letters if terms.count(letter) == 1))
    return tuple(size for c in result for size in (batch if c == "." else (letters[c],)))


# onnx can find no fault in the shapes of a node for which one of these rules gives an answer.
ELEMENTWISE: dict[str, Rule] = {
    **for_each(
        "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Elu "
        "Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not "
        "Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh "
        "ThresholdedRelu",
        like_input,
    ),
    **for_each(
        "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less "
        "LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor",
        elementwise,
    ),
}
RULES: dict[str, Rule] = {
    **ELEMENTWISE,
    **for_each(
        "BitCast CumProd CumSum DequantizeLinear EyeLike GroupNormalization Hardmax "
        "InstanceNormalization LRN LogSoftmax LpNormalization OptionalGetElement QuantizeLinear "
        "RMSNormalization RandomNormalLike RandomUniformLike ReverseSequence RotaryEmbedding "
        "Scatter ScatterElements ScatterND Shrink Softmax TensorScatter Trilu",
        like_input,
    ),
    **for_each("GRU LSTM RNN", recurrent),
    **for_each("MatMul MatMulInteger", matmul),
    "BatchNormalization": _batch_normalization,
    "Dropout": lambda node: [node.shape(0)] * 2,
    "DynamicQuantizeLinear": lambda node: [shape_of(node.inputs[0]), (), ()],
    "Einsum": _einsum,
    "Gemm": gemm,
    "LayerNormalization": layer_normalization,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "PRelu": elementwise,
    "QLinearMatMul": lambda node: matmul(node, second=3),
    "TopK": _top_k,
}
