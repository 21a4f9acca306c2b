"""Shape rules for operators that compute element by element, by matrices or step by step."""

from ort_convert.graph.value_types import Dimension, Shape, shape_of
from ort_convert.target.operators.misfits import product_misfit
from ort_convert.target.shapes.dims import Dims, axis_in, replaced
from ort_convert.target.shapes.sizes import MisfitError
from ort_convert.target.shapes.symbolic_node import ShapeRule, SymbolicNode


def like_input(node: SymbolicNode) -> Shape:
    return node.shape(0)


def elementwise(node: SymbolicNode) -> Shape:
    if node.get("broadcast", None) is not None:
        return node.shape(0)  # Before opset 7, only the second input was broadcast.
    return node.broadcast(*map(node.shape, range(len(node.inputs))))


def matrix_product(
    node: SymbolicNode, left: Dims, right: Dims, is_transposed: bool = False
) -> Dims:
    inner = (left[-1], right[-2] if len(right) > 1 else right[0])
    if misfit := product_misfit(*inner):
        raise MisfitError(misfit)
    columns = right[-1:] if len(right) > 1 else ()
    batch = node.broadcast(left[:-2], right[:-2])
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
            batch = node.broadcast(batch, shape[start:end])
            shape = shape[:start] + shape[end:]
        for letter, size in zip(term.replace(".", ""), shape, strict=True):
            letters[letter] = node.sizes.broadcast(letters.get(letter, 1), size)
    if not arrow:
        if terms not in (terms.lower(), terms.upper()):
            raise LookupError  # The kernel sorts mixed cases otherwise than the standard.
        result = "." + "".join(sorted(letter for letter in letters if terms.count(letter) == 1))
    return tuple(size for c in result for size in (batch if c == "." else (letters[c],)))


def _by_heads(node: SymbolicNode, index: int, rank: int, attribute: str) -> Dims:
    shape = node.shape(index, rank)
    if rank == 4:
        return shape
    batch, length, width = shape
    return batch, node.get(attribute), length, node.sizes.floor_divide(width, node.get(attribute))


def _attention(node: SymbolicNode) -> list[Shape]:
    """onnx's own inference takes the open sizes of this operator for 0."""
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


UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Elu "
    "Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not "
    "Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh "
    "ThresholdedRelu"
)
BROADCASTING = (
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less "
    "LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor"
)
SHAPE_KEEPING = (
    "BitCast CumProd CumSum DequantizeLinear EyeLike GroupNormalization Hardmax "
    "InstanceNormalization LRN LogSoftmax LpNormalization OptionalGetElement QuantizeLinear "
    "RMSNormalization RandomNormalLike RandomUniformLike ReverseSequence RotaryEmbedding "
    "Scatter ScatterElements ScatterND Shrink Softmax TensorScatter Trilu"
)
RULES: dict[str, ShapeRule] = {
    f"{UNARY} {SHAPE_KEEPING}": like_input,
    f"{BROADCASTING} PRelu": elementwise,
    "Attention": _attention,
    "BatchNormalization": lambda node: [node.shape(0), *[shape_of(node.inputs[3])] * 2],
    "Dropout": lambda node: [node.shape(0)] * 2,
    "DynamicQuantizeLinear": lambda node: [shape_of(node.inputs[0]), (), ()],
    "Einsum": _einsum,
    "GRU LSTM RNN": recurrent,
    "Gemm": gemm,
    "LayerNormalization": layer_normalization,
    "MatMul MatMulInteger": matmul,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "QLinearMatMul": lambda node: matmul(node, second=3),
    "TopK": _top_k,
}
