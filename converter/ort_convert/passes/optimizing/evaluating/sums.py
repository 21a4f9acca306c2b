"""Operators that add up terms: reductions, products, norms and the window functions of audio."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.evaluating.forms import Dims, Evaluate, expect, wide, widened
from ort_convert.passes.optimizing.matching import ints

EXACT_SUMS = 2**31  # Kernels take some integers through floats.
MOST_PRODUCTS = 1 << 30
COSINE_TERMS = {
    "BlackmanWindow": (0.42, -0.5, 0.08),
    "HammingWindow": (25 / 46, -21 / 46),
    "HannWindow": (0.5, -0.5),
}


class Reduction(NamedTuple):
    combine: np.ufunc
    before: Callable[[Array], Array] = lambda x: x
    after: Callable[[Array, int], Array] = lambda total, count: total


REDUCTIONS = {
    "ReduceL1": Reduction(np.add, np.abs),
    "ReduceL2": Reduction(np.add, np.square, lambda total, count: np.sqrt(total)),
    "ReduceLogSum": Reduction(np.add, after=lambda total, count: np.log(total)),
    # Adding 0.0 settles which of two zeros wins.
    "ReduceMax": Reduction(np.maximum, after=lambda total, count: total + 0.0),
    "ReduceMean": Reduction(np.add, after=lambda total, count: total / count),
    "ReduceMin": Reduction(np.minimum, after=lambda total, count: total + 0.0),
    "ReduceProd": Reduction(np.multiply),
    "ReduceSum": Reduction(np.add),
    "ReduceSumSquare": Reduction(np.add, np.square),
}
OF_INTEGERS = ("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum")


def reduced_axes(node: Node, rank: int, given: Array | None = None) -> tuple[int, ...]:
    axes = ints(node, "axes") if given is None else tuple(given.tolist())
    expect(axes or not node.operation.get("noop_with_empty_axes"))
    return axes or tuple(range(rank))


def _reduce(node: Node, dims: Dims, x: Array, given: Array | None = None) -> Any:
    label, is_float = node.operation.label, x.dtype.kind == "f"
    expect(x.size and (is_float or label in OF_INTEGERS))
    combine, before, after = REDUCTIONS[label]
    numbers = wide(x) if is_float else x.astype(np.float64)
    total = combine.reduce(before(numbers), reduced_axes(node, x.ndim, given))
    expect(is_float or max(abs(numbers).max(), abs(total).max()) < EXACT_SUMS)
    return np.reshape(after(total, x.size // prod(dims)), dims)


def _running_sum(node: Node, dims: Dims, x: Array, given: Array) -> Any:
    axis, is_reverse = given.item(), node.operation.get("reverse")
    numbers = wide(x) if x.dtype in (np.float16, np.float32) else x
    sums = np.cumsum(np.flip(numbers, axis) if is_reverse else numbers, axis, numbers.dtype)
    if node.operation.get("exclusive"):
        sums = np.roll(sums, 1, axis)
        np.moveaxis(sums, axis, 0)[:1] = 0
    return np.flip(sums, axis) if is_reverse else sums


def _product(left: Array, right: Array) -> Any:
    batches = prod(np.broadcast_shapes(left.shape[:-2], right.shape[:-2]))
    columns = right.shape[-1] if right.ndim > 1 else 1
    expect(batches * prod(left.shape[-2:]) * columns <= MOST_PRODUCTS)
    return left @ right


def _gemm(node: Node, dims: Dims, a: Array, b: Array, c: Array | None = None) -> Any:
    get = node.operation.get
    expect(a.size)
    product = _product(wide(a.T if get("transA") else a), wide(b.T if get("transB") else b))
    return get("alpha") * product + (0 if c is None else get("beta") * wide(c))


def _einsum(node: Node, dims: Dims, *parts: Array) -> Any:
    equation = node.operation.get("equation").replace(" ", "")
    sizes: dict[str, int] = {}
    for letters, part in zip(equation.partition("->")[0].split(","), parts, strict=True):
        before, _, after = letters.partition("...")
        named = (*part.shape[: len(before)], *part.shape[part.ndim - len(after) :])
        sizes |= {k: max(n, sizes.get(k, 0)) for k, n in zip(before + after, named, strict=True)}
    has_dots = "..." in equation
    expect(prod(sizes.values()) * (prod(dims) if has_dots else 1) <= MOST_PRODUCTS)
    expect("->" in equation or equation.islower())  # Libraries sort capitals differently.
    return np.einsum(equation, *map(wide, parts))


def _log_softmax(node: Node, dims: Dims, x: Array) -> Any:
    axis = node.operation.get("axis")
    if node.operation.since_version < 13:  # An old Softmax spans all axes from `axis` on.
        x, axis = x.reshape(prod(x.shape[:axis]), -1), 1
    shifted = wide(x) - x.max(axis, keepdims=True)
    return (shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))).reshape(dims)


def _unit_length(x: Array, axis: int, p: int) -> Any:
    total = (x * x if p == 2 else abs(x)).sum(axis, keepdims=True)
    return x / (total**0.5 if p == 2 else total)


def _layer_norm(node: Node, dims: Dims, x: Array, gain: Array, bias: Array | None = None) -> Any:
    axes = tuple(range(x.ndim)[node.operation.get("axis") :])
    numbers = wide(x)
    if node.operation.label == "LayerNormalization":
        numbers = numbers - numbers.mean(axes, keepdims=True)
    spread = np.sqrt((numbers * numbers).mean(axes, keepdims=True) + node.operation.get("epsilon"))
    expect(all(p is None or p.shape == x.shape[axes[0] :] for p in (gain, bias)))
    return numbers / spread * wide(gain) + (0 if bias is None else wide(bias))


def _batch_norm(node: Node, dims: Dims, x: Array, *given: Array) -> Any:
    get = node.operation.get
    expect(get("spatial", 1) and x.ndim > 1 and x.size)
    gain, bias, *moments = (wide(p).reshape(-1, *[1] * (x.ndim - 2)) for p in given)
    if not moments or get("training_mode"):
        axes = (*[0] * len(moments[:1]), *range(2, x.ndim))  # An instance norm spans no batch.
        moments = [moment(wide(x), axes, keepdims=True) for moment in (np.mean, np.var)]
    else:
        expect(len(node.outputs) == 1)  # In old opsets, more outputs mean training.
    return (wide(x) - moments[0]) / np.sqrt(moments[1] + get("epsilon")) * gain + bias


def _convolve(node: Node, dims: Dims, x: Array, weights: Array, bias: Array | None = None) -> Any:
    groups, rank = node.operation.get("group"), x.ndim - 2
    strides, dilations = (ints(node, name) or (1,) * rank for name in ("strides", "dilations"))
    pads = np.reshape(ints(node, "pads") or (0, 0) * rank, (2, rank)).T
    expect(node.operation.get("auto_pad") == "NOTSET" and pads.sum() <= sum(dims))
    expect(x.size and prod(dims) * prod(weights.shape[1:]) <= MOST_PRODUCTS)
    padded = np.pad(wide(x), [(0, 0), (0, 0), *pads])
    filters = wide(weights).reshape(groups, -1, *weights.shape[1:])
    total = np.zeros((dims[0], groups, dims[1] // groups, prod(dims[2:])))
    for tap in np.ndindex(weights.shape[2:]):
        steps = zip(tap, dilations, strides, dims[2:], strict=True)
        runs = [slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in steps]
        seen = padded[(slice(None), slice(None), *runs)]
        total += filters[(..., *tap)] @ seen.reshape(dims[0], groups, weights.shape[1], -1)
    return total.reshape(dims) + (0 if bias is None else wide(bias).reshape(-1, *[1] * rank))


def _cosine_sum(node: Node, dims: Dims, size: Array) -> Any:
    period = dims[0] - (not node.operation.get("periodic"))
    expect(period > 0 and node.operation.get("output_datatype") == FLOAT)
    angles = 2 * np.pi / period * np.arange(dims[0])
    return sum(a * np.cos(k * angles) for k, a in enumerate(COSINE_TERMS[node.operation.label]))


SUMS: dict[str, Evaluate] = {
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(COSINE_TERMS, _cosine_sum),
    "BatchNormalization": _batch_norm,
    "Conv": _convolve,
    "CumSum": _running_sum,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "GlobalAveragePool": widened(lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True)),
    "InstanceNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _log_softmax,
    "LpNormalization": widened(_unit_length, "axis", "p"),
    "MatMul": widened(_product),
    "RMSNormalization": _layer_norm,
    "Softmax": lambda node, dims, x: np.exp(_log_softmax(node, dims, x)),
}
