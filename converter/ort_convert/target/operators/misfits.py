"""Inputs that the runtime's inference refuses for its own operators, or that crash onnx's."""

from collections.abc import Callable, Iterator, Sequence

from ort_convert.formats.onnx.numbers import unpack_ints
from ort_convert.graph.model import Operation
from ort_convert.graph.value_types import Dimension, Shape, ValueType, shape_of

Check = Callable[[Operation, Sequence[Shape]], Iterator[str]]
WEIGHTS_AT = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "QLinearConv": 3}


def runtime_misfits(operation: Operation, shapes: Sequence[Shape]) -> Iterator[str]:
    """The node fits its schema; a shape is None where it is unknown."""
    if operation.domain == "com.microsoft" and operation.op_type in CHECKS:
        yield from CHECKS[operation.op_type](operation, shapes)


def crashing_input(operation: Operation, inputs: Sequence[ValueType | None]) -> str:
    """What the inference of an older onnx does not check before it reads beyond a shape."""
    if (index := WEIGHTS_AT.get(operation.op_type, len(inputs))) < len(inputs):
        x, weights = shape_of(inputs[0]), shape_of(inputs[index])
        if x is not None and weights is not None and len(x) != len(weights):
            return f"its input has rank {len(x)}, and its weights rank {len(weights)}"
    return ""


def _attention(operation: Operation, shapes: Sequence[Shape]) -> Iterator[str]:
    if shapes[0] is not None and len(shapes[0]) != 3:
        yield f"needs an input of rank 3, not {len(shapes[0])}"
    width = _dimension(shapes[1], -1)
    sizes = unpack_ints(operation.get("qkv_hidden_sizes", b""))
    heads = operation.get("num_heads")
    for size in sizes or ([width // 3] if isinstance(width, int) else []):
        if heads <= 0 or size % heads:
            yield f"cannot split a hidden size of {size} into {heads} heads"


def _matmul(operation: Operation, shapes: Sequence[Shape]) -> Iterator[str]:
    if not (operation.get("transBatchA") or operation.get("transBatchB")):
        left = _dimension(shapes[0], -2 if operation.get("transA") else -1)
        yield from _inner(left, _dimension(shapes[1], -1 if operation.get("transB") else -2))


def _packed_matmul(operation: Operation, shapes: Sequence[Shape]) -> Iterator[str]:
    return _inner(_dimension(shapes[0], -1), operation.get("K"))


def _inner(left: Dimension, right: Dimension) -> Iterator[str]:
    if isinstance(left, int) and isinstance(right, int) and left != right:
        yield f"cannot multiply {left} columns by {right} rows"


def _dimension(shape: Shape, axis: int) -> Dimension:
    return shape[axis] if shape and len(shape) > 1 else None


CHECKS: dict[str, Check] = {
    "Attention": _attention,
    "DynamicQuantizeMatMul": _matmul,
    "FusedMatMul": _matmul,
    "MatMulIntegerToFloat": _matmul,
    "MatMulNBits": _packed_matmul,
    "QAttention": _attention,
    "TransposeMatMul": _matmul,
}
