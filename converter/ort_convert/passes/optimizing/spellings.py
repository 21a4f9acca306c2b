"""Other ways to write an operator, for a provider or a build that lacks the usual one."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing import matching
from ort_convert.passes.optimizing.layers import cancels
from ort_convert.passes.optimizing.rule import Rewriter
from ort_convert.passes.optimizing.rules.activations import bounds
from ort_convert.passes.optimizing.rules.layout import reshaped
from ort_convert.passes.optimizing.weights import transposed
from ort_convert.passes.rewriting.reasons import NoMatchError
from ort_convert.target.operators.typed_node import fixed_sizes

# A spelling takes the rewriter, the node and its first input, and returns the results.
Write = Callable[..., str | Sequence[str]]


class Equivalent(NamedTuple):
    write: Write
    is_exact: bool


SPELLINGS: dict[str, list[Equivalent]] = {}


def spells(labels: str, exact: bool = True) -> Callable[[Write], Write]:
    def register(write: Write) -> Write:
        for label in labels.split():
            SPELLINGS.setdefault(label, []).append(Equivalent(write, exact))
        return write

    return register


def _given(holds: object) -> None:
    if not holds:
        raise NoMatchError("this spelling does not fit")


def _sizes(g: Rewriter, name: str) -> list[int]:
    sizes = fixed_sizes(g.shape(name))
    _given(sizes is not None and 0 not in sizes)
    return sizes or []


def _number(g: Rewriter, value: float, x: str) -> str:
    _given(g.element(x) in matching.FLOATS)
    return g.checked_like(value, x)


def _times(g: Rewriter, x: str, factor: float) -> str:
    return x if factor == 1 else g.Mul(x, _number(g, factor, x))


def _variadic(g: Rewriter, label: str, left: str, right: str) -> str:
    """Max, Min and Sum broadcast only from opset 8, which inference does not check."""
    shape = g.shape(left)
    _given(g.opset >= 8 or (shape is not None and None not in shape and shape == g.shape(right)))
    return g.emit(label, [left, right], {})[0]


# ---- Shapes ----


@spells("Flatten Squeeze Unsqueeze Identity")
def _by_reshape(g: Rewriter, node: Node, x: str) -> str:
    shape = g.shape(node.outputs[0])
    return g.reshape(x, *_sizes(g, x)) if shape == g.shape(x) else reshaped(g, x, shape)


@spells("Split")
def _by_slices(g: Rewriter, node: Node, x: str) -> list[str]:
    axis, start, parts = node.operation.get("axis") % g.rank(x), 0, []
    for size in (g.graph.size(name, axis) for name in node.outputs):
        _given(isinstance(size, int))
        parts.append(g.slice(x, axis, start, start := start + int(size or 0)))
    return parts


@spells("Gather")
def _by_one_slice(g: Rewriter, node: Node, x: str) -> str:
    axis = node.operation.get("axis") % g.rank(x)
    indices = matching.known_ints(g.graph, node.inputs[1]) or []
    size = _sizes(g, x)[axis]
    _given(len(indices) == 1 and -size <= indices[0] < size)
    part = g.slice(x, axis, indices[0] % size, indices[0] % size + 1)
    return reshaped(g, part, g.shape(node.outputs[0]))


@spells("Concat")
def _as_channels(g: Rewriter, node: Node, x: str) -> str:
    axis, sizes = node.operation.get("axis") % g.rank(x), _sizes(g, node.outputs[0])
    before, after = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
    parts = [g.reshape(part, before, _sizes(g, part)[axis], after, 1) for part in node.inputs]
    return g.reshape(g.Concat(*parts, axis=1), *sizes)


@spells("Pad")
def _with_value(g: Rewriter, node: Node, x: str) -> str:
    _given(len(node.inputs) == 2 and node.operation.get("mode") == "constant")
    return g.again(node, *node.inputs, _number(g, 0, x))


# ---- Layers ----


@spells("Conv AveragePool MaxPool", exact=False)
def _as_image(g: Rewriter, node: Node, x: str) -> str:
    """One spatial axis becomes the width of an image that is one high."""
    _given(g.rank(x) == 3 and len(node.outputs) == 1)
    changes: dict[str, Any] = {
        name: [1, *given]
        for name in ("kernel_shape", "strides", "dilations")
        if (given := matching.ints(node, name))
    }
    if pads := matching.ints(node, "pads"):
        changes["pads"] = [0, pads[0], 0, pads[-1]]

    def flat(name: str) -> str:
        *front, width = _sizes(g, name)
        if tensor := g.graph.constant(name):
            return g.tensor(tensor._replace(dims=(*front, 1, width)))
        return g.reshape(name, *front, 1, width)

    y = g.again(node, *map(flat, node.inputs[:2]), *node.inputs[2:], **changes)
    return g.reshape(y, *_sizes(g, node.outputs[0]))


@spells("MatMul", exact=False)
def _by_rows(g: Rewriter, node: Node, x: str) -> str:
    _given(g.rank(node.inputs[1]) == 2 and g.rank(x) != 2)
    y = g.MatMul(_as_rows(g, x), node.inputs[1])
    return g.reshape(y, *_sizes(g, node.outputs[0]))


def _as_rows(g: Rewriter, x: str) -> str:
    *front, depth = _sizes(g, x)
    return x if len(front) == 1 else g.reshape(x, math.prod(front), depth)


@spells("MatMul", exact=False)
def _by_gemm(g: Rewriter, node: Node, x: str) -> str:
    _given(g.rank(node.inputs[1]) == 2 and all(_sizes(g, node.inputs[1])))
    zero = _number(g, 0, x) if g.opset < 11 else ""
    if g.rank(x) == 2:
        return g.Gemm(x, node.inputs[1], zero)
    return g.reshape(g.Gemm(_as_rows(g, x), node.inputs[1], zero), *_sizes(g, node.outputs[0]))


@spells("Gemm", exact=False)
def _by_matmul(g: Rewriter, node: Node, x: str) -> str:
    get, (_, weights) = node.operation.get, node.inputs[:2]
    _given(g.element(x) in matching.FLOATS)
    if get("transB") and (tensor := g.graph.constant(weights)):
        weights = g.tensor(transposed(tensor, (1, 0)))
    elif get("transB"):
        weights = g.Transpose(weights, perm=[1, 0])
    rows = g.Transpose(x, perm=[1, 0]) if get("transA") else x
    y, bias = _times(g, g.MatMul(rows, weights), get("alpha")), matching.input_at(node, 2)
    return g.Add(y, _times(g, bias, get("beta"))) if bias and get("beta") else y


@spells("AveragePool")
def _without_counting_pads(g: Rewriter, node: Node, x: str) -> str:
    get, pads = node.operation.get, matching.ints(node, "pads")
    _given(get("count_include_pad") and not get("ceil_mode") and get("auto_pad") == "NOTSET")
    if any(pads):
        _sizes(g, x)
        x = g.pad(x, [0, 0, *pads[: len(pads) // 2], 0, 0, *pads[len(pads) // 2 :]])
    return g.again(node, x, pads=None, count_include_pad=0)


@spells("GlobalAveragePool", exact=False)
def _by_mean(g: Rewriter, node: Node, x: str) -> str:
    _given(g.rank(x) > 2)
    return g.with_axes("ReduceMean", x, range(2, g.rank(x)))


@spells("ReduceMean", exact=False)
def _by_pool(g: Rewriter, node: Node, x: str) -> str:
    _given(g.rank(x) in (3, 4, 5))  # The kernel pools three axes at most.
    axes = sorted(axis % g.rank(x) for axis in matching.ints_given(g.graph, node, "axes", 1) or ())
    _given(axes == [*range(2, len(_sizes(g, x)))] and node.operation.get("keepdims"))
    return g.GlobalAveragePool(x)


@spells("LayerNormalization InstanceNormalization", exact=False)
def _by_moments(g: Rewriter, node: Node, x: str) -> str:
    rank, (gain, bias) = g.rank(x), (node.inputs[1], matching.input_at(node, 2))
    _given(len(node.outputs) == 1 and g.element(x) == FLOAT)  # The kernels widen float16.
    axes = range(rank)[node.operation.get("axis", 2) :]
    if node.operation.label == "InstanceNormalization":
        gain, bias = (g.reshape(name, -1, *[1] * (rank - 2)) for name in (gain, bias))
    else:
        _given(all(_lies_along(g, name, x, len(axes)) for name in (gain, bias) if name))
    centred = g.Sub(x, g.with_axes("ReduceMean", x, axes))
    variance = g.with_axes("ReduceMean", g.Mul(centred, centred), axes)
    spread = g.Sqrt(g.Add(variance, g.constant(node.operation.get("epsilon"))))
    return g.plus(g.Mul(g.Div(centred, spread), gain), bias)


def _lies_along(g: Rewriter, name: str, x: str, count: int) -> bool:
    """Whether a gain or bias broadcasts along x's last axes. Old kernels take any shape, flat."""
    shape = g.shape(name)
    if shape is None or len(shape) > g.rank(x) or any(size != 1 for size in shape[:-count]):
        return False
    return count == 1 or matching.broadcasts_into(shape, g.shape(x))


@spells("BatchNormalization", exact=False)
def _by_scale_and_shift(g: Rewriter, node: Node, x: str) -> str:
    step = matching.affine(g.graph, node)
    if step is None or cancels(step.shift):
        raise NoMatchError("its parameters are not constant, or cancel")
    scale, shift = (g.checked_like(part, x) for part in (step.scale, step.shift))
    return g.Add(g.Mul(x, scale), shift)


# ---- Element by element ----


@spells("Relu")
def _by_clip(g: Rewriter, node: Node, x: str) -> str:
    _given(g.element(x) in matching.FLOATS)
    return g.clip(x, 0, math.inf)


@spells("Relu Clip")
def _by_extremes(g: Rewriter, node: Node, x: str) -> str:
    found = bounds(g.graph, node)
    if found is None:
        raise NoMatchError("its bounds are not constant")
    for label, bound in zip(("Max", "Min"), found[1:], strict=True):
        if math.isfinite(bound):
            x = _variadic(g, label, x, _number(g, bound, x))
    return x


@spells("HardSigmoid", exact=False)
def _by_relu6(g: Rewriter, node: Node, x: str) -> str:
    alpha, beta = (6 * node.operation.get(name) for name in ("alpha", "beta"))
    return _times(g, g.clip(g.Add(_times(g, x, alpha), _number(g, beta, x)), 0, 6), 1 / 6)


@spells("LeakyRelu")
def _by_larger(g: Rewriter, node: Node, x: str) -> str:
    _given(0 < node.operation.get("alpha") <= 1)
    return g.emit("Max", [x, _times(g, x, node.operation.get("alpha"))], {})[0]


@spells("Gelu", exact=False)
def _by_erf(g: Rewriter, node: Node, x: str) -> str:
    _given(node.operation.get("approximate") == "none" and g.element(x) == FLOAT)
    return g.Mul(g.times(x, 0.5), g.Add(g.Erf(g.times(x, math.sqrt(0.5))), g.constant(1)))


@spells("Neg")
def _by_product(g: Rewriter, node: Node, x: str) -> str:
    return g.Mul(x, _number(g, -1, x))


@spells("Abs")
def _by_larger_sign(g: Rewriter, node: Node, x: str) -> str:
    return g.emit("Max", [x, g.Mul(x, _number(g, -1, x))], {})[0]


@spells("Sub")
def _by_sum(g: Rewriter, node: Node, x: str) -> str:
    right, minus = node.inputs[1], _number(g, -1, x)
    found = matching.values(g.graph, right)
    return g.Add(x, g.Mul(right, minus) if found is None else g.like(-found, x))


@spells("Div", exact=False)
def _by_inverse(g: Rewriter, node: Node, x: str) -> str:
    step = matching.affine(g.graph, node)
    if step is None:
        raise NoMatchError("the divisor is not constant")
    return g.Mul(x, g.checked_like(step.scale, x))


@spells("Reciprocal", exact=False)
def _by_division(g: Rewriter, node: Node, x: str) -> str:
    return g.Div(_number(g, 1, x), x)


@spells("Sum", exact=False)
def _by_additions(g: Rewriter, node: Node, x: str) -> str:
    return reduce(g.Add, node.inputs)


@spells("Add")
def _by_sum_of_two(g: Rewriter, node: Node, x: str) -> str:
    return _variadic(g, "Sum", *node.inputs)
