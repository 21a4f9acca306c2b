"""Operators on constants, with the same result on every host.

Only data movement and elementwise IEEE arithmetic run in a value's own type. Sums and
transcendental functions, whose last bit depends on the CPU, go through float64.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ort_convert.graph.model import Node
from ort_convert.optimizing.matching import ints
from ort_convert.optimizing.weights import array_of
from ort_convert.streams.tiles import Array

# Gets the node, its output's shape and its inputs. Raises one of FAILURES to leave the node alone.
Evaluate = Callable[..., Any]
FAILURES = (ArithmeticError, IndexError, TypeError, ValueError)
Dims = tuple[int, ...]


def _plain(function: Callable[..., Any]) -> Evaluate:
    return lambda node, dims, *inputs: function(*inputs)


def _widened(function: Callable[..., Any]) -> Evaluate:
    def evaluate(node: Node, dims: Dims, *inputs: Array) -> Any:
        if inputs[0].dtype not in (np.float32, np.float16):
            raise TypeError
        return function(*(x.astype(np.float64) for x in inputs))

    return evaluate


def _divide(left: Array, right: Array) -> Any:
    if not right.all():
        raise ZeroDivisionError
    if left.dtype.kind == "f":
        return left / right
    return (left - np.fmod(left, right)) // right  # Towards zero.


def _modulo(node: Node, dims: Dims, left: Array, right: Array) -> Any:
    if not right.all() or left.dtype.kind == "f" or (abs(left.astype(float)) >= 2**53).any():
        raise ValueError  # The kernel takes some integers through float64.
    return np.fmod(left, right) if node.operation.get("fmod") else np.mod(left, right)


def _slice(node: Node, dims: Dims, x: Array, *given: Array | None) -> Any:
    listed = [ints(node, name) for name in ("starts", "ends", "axes")]
    starts, ends, axes, steps = (
        *([() if part is None else part.tolist() for part in given] or listed),
        *((), ()),
    )[:4]
    index = [slice(None)] * x.ndim
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        index[axes[at] if axes else at] = slice(start, end, steps[at] if steps else 1)
    return x[tuple(index)]


def _filled(node: Node, dims: Dims, shape: Array) -> Any:
    value = node.operation.get("value")
    return np.broadcast_to(array_of(value).reshape(()) if value else 0, dims)


def _range(node: Node, dims: Dims, start: Array, limit: Array, step: Array) -> Any:
    first, stride = start.item(), step.item()
    is_whole = first == int(first) and stride == int(stride)
    if not is_whole or abs(first) + abs(stride) * dims[0] > 2**24:
        raise ValueError  # The kernel adds step by step, and rounds each time.
    if max(0, np.ceil((limit.item() - first) / stride)) != dims[0]:
        raise ValueError  # onnx counts in the type of the bounds, the kernel in float64.
    return int(first) + int(stride) * np.arange(dims[0], dtype=np.int64)


def _reduction(function: Callable[..., Any]) -> Evaluate:
    def evaluate(node: Node, dims: Dims, x: Array, given: Array | None = None) -> Any:
        axes = ints(node, "axes") if given is None else tuple(given.tolist())
        if not x.size or x.dtype == np.float64 or node.operation.get("noop_with_empty_axes"):
            raise ValueError
        wide = x.astype(np.float64)
        result = function(wide, axis=axes or None)
        is_exact = function in (np.sum, np.prod) and abs(wide).max() < 2**31
        if x.dtype.kind != "f" and not (is_exact and abs(result).max() < 2**31):
            raise ValueError
        return result.reshape(dims)

    return evaluate


def _extreme(wins: Callable[[Array, Array], Any]) -> Evaluate:
    """Of 0.0 and -0.0, numpy's maximum and minimum return one or the other, by the CPU."""
    return _plain(lambda *parts: reduce(lambda a, b: np.where(wins(a, b) | (a != a), a, b), parts))


def _triangle(node: Node, dims: Dims, x: Array, diagonal: Array | None = None) -> Any:
    keep = np.triu if node.operation.get("upper") else np.tril
    reach = max(x.shape)
    return keep(x, 0 if diagonal is None else max(-reach, min(diagonal.item(), reach)))


def _gather(node: Node, dims: Dims, x: Array, indices: Array) -> Any:
    return np.take(x, indices, node.operation.get("axis"))


EVALUATORS: dict[str, Evaluate] = {
    "Abs": _plain(np.abs),
    "Add": _plain(np.add),
    "And": _plain(np.logical_and),
    "Ceil": _plain(np.ceil),
    "Concat": lambda node, dims, *parts: np.concatenate(parts, node.operation.get("axis", 1)),
    "ConstantOfShape": _filled,
    "Cos": _widened(np.cos),
    "Div": _plain(_divide),
    "Equal": _plain(np.equal),
    "Exp": _widened(np.exp),
    "Expand": lambda node, dims, x, shape: np.broadcast_to(x, dims),
    "Floor": _plain(np.floor),
    "Gather": _gather,
    "Greater": _plain(np.greater),
    "GreaterOrEqual": _plain(np.greater_equal),
    "Less": _plain(np.less),
    "LessOrEqual": _plain(np.less_equal),
    "Log": _widened(np.log),
    "MatMul": _widened(np.matmul),
    "Max": _extreme(np.greater),
    "Min": _extreme(np.less),
    "Mod": _modulo,
    "Mul": _plain(np.multiply),
    "Neg": _plain(np.negative),
    "Not": _plain(np.logical_not),
    "Or": _plain(np.logical_or),
    "Pow": _widened(np.power),
    "Range": _range,
    "Reciprocal": _widened(np.reciprocal),
    "ReduceL2": _reduction(lambda x, axis: np.sqrt(np.sum(x * x, axis))),
    "ReduceMean": _reduction(np.mean),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Sigmoid": _widened(lambda x: 1 / (1 + np.exp(-x))),
    "Sin": _widened(np.sin),
    "Slice": _slice,
    "Sqrt": _plain(np.sqrt),
    "Sub": _plain(np.subtract),
    "Tanh": _widened(np.tanh),
    "Tile": lambda node, dims, x, repeats: np.tile(x, repeats),
    "Trilu": _triangle,
    "Where": _plain(np.where),
}
# IEEE arithmetic has one answer for these.
CORRECTLY_ROUNDED = {
    "Abs",
    "Add",
    "Ceil",
    "Div",
    "Floor",
    "Max",
    "Min",
    "Mul",
    "Neg",
    "Sqrt",
    "Sub",
}
EXACT_INTEGERS = 2**24


def is_like_kernel(node: Node, dims: Dims, inputs: Sequence[Array]) -> bool:
    """Whether every kernel gives the very floats that `EVALUATORS` does."""
    label = node.operation.label
    if label in CORRECTLY_ROUNDED or label == "Range":
        return True
    exact = np.asarray(EVALUATORS[label](node, dims, *inputs))
    if label == "Pow":  # It errs by under one step, so a result that float32 holds comes out.
        return bool((exact == exact.astype(np.float32)).all())
    if label not in ("MatMul", "ReduceSum", "ReduceProd"):
        return False
    data = [x for x in inputs if x.dtype.kind == "f"]
    largest = EVALUATORS[label](node, dims, *(abs(x) if x.dtype.kind == "f" else x for x in inputs))
    return all((x == np.rint(x)).all() for x in data) and bool((largest <= EXACT_INTEGERS).all())
