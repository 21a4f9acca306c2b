"""Shape rules for operators that compute: element by element, by matrices and by reduction."""

from ort_convert.graph.value_types import Dimension, Shape
from ort_convert.operators.shapes.site import (
    Dims,
    Rule,
    Site,
    axis_in,
    broadcast,
    fixed,
    for_each,
    replaced,
)
from ort_convert.operators.shapes.sizes import MisfitError


def like_input(site: Site) -> Shape:
    return site.shape(0)


def elementwise(site: Site) -> Shape:
    if site.get("broadcast", None) is not None:
        return site.shape(0)  # Before opset 7, only the second input was broadcast.
    return broadcast(site.sizes, *map(site.shape, range(len(site.inputs))))


def matrix_product(site: Site, left: Dims, right: Dims) -> Dims:
    inner = (left[-1], right[-2] if len(right) > 1 else right[0])
    if inner[0] != inner[1] and all(isinstance(size, int) for size in inner):
        raise MisfitError(f"cannot multiply {inner[0]} columns by {inner[1]} rows")
    columns = right[-1:] if len(right) > 1 else ()
    return (*broadcast(site.sizes, left[:-2], right[:-2]), *left[-2:-1], *columns)


def matmul(site: Site, second: int = 1) -> Shape:
    return matrix_product(site, site.shape(0), site.shape(second))


def gemm(site: Site, second: int = 1) -> Shape:
    rows = site.shape(0, rank=2)[1 if site.get("transA") else 0]
    return rows, site.shape(second, rank=2)[0 if site.get("transB") else 1]


def layer_normalization(site: Site) -> list[Shape]:
    shape = site.shape(0)
    axis = axis_in(site.get("axis", -1), len(shape))
    statistics = shape[:axis] + (1,) * (len(shape) - axis)
    return [shape, statistics, statistics]


def recurrent(site: Site) -> list[Shape]:
    directions = 2 if site.get("direction") == "bidirectional" else 1
    first, second, _ = site.shape(0, rank=3)
    hidden = site.get("hidden_size", None)
    if site.get("layout"):
        return [(first, second, directions, hidden), *[(first, directions, hidden)] * 2]
    return [(first, directions, second, hidden), *[(directions, second, hidden)] * 2]


def reduction(site: Site) -> Shape:
    shape, listed = site.shape(0), fixed(site.listed("axes", 1))
    if not listed and site.get("noop_with_empty_axes"):
        return shape
    axes = {axis_in(axis, len(shape)) for axis in listed or range(len(shape))}
    if site.get("keepdims"):
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _top_k(site: Site) -> list[Shape]:
    (count,) = site.values(1) if site.has(1) else (site.get("k"),)
    return [replaced(site.shape(0), site.get("axis"), count)] * 2


def _einsum(site: Site) -> Shape:
    """The kernel broadcasts a letter's sizes, where onnx takes the first."""
    terms, arrow, result = site.get("equation").replace(" ", "").replace("...", ".").partition("->")
    letters: dict[str, Dimension] = {}
    batch: Dims = ()
    for index, term in enumerate(terms.split(",")):
        shape = site.shape(index)
        if "." in term:
            start = term.index(".")
            end = start + len(shape) - len(term) + 1
            batch = broadcast(site.sizes, batch, shape[start:end])
            shape = shape[:start] + shape[end:]
        for letter, size in zip(term.replace(".", ""), shape, strict=True):
            letters[letter] = site.sizes.broadcast(letters.get(letter, 1), size)
    if not arrow:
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
        "CumSum DequantizeLinear GroupNormalization InstanceNormalization LogSoftmax "
        "MeanVarianceNormalization QuantizeLinear Softmax",
        like_input,
    ),
    **for_each(
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
        "ReduceSum ReduceSumSquare",
        reduction,
    ),
    **for_each("GRU LSTM RNN", recurrent),
    **for_each("MatMul MatMulInteger", matmul),
    "DynamicQuantizeLinear": lambda site: [site.shape(0), (), ()],
    "Einsum": _einsum,
    "Gemm": gemm,
    "LayerNormalization": layer_normalization,
    "PRelu": elementwise,
    "QLinearMatMul": lambda site: matmul(site, second=3),
    "TopK": _top_k,
}
