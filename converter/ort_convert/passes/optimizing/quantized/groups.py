"""Turn an operator between DequantizeLinear and QuantizeLinear nodes into its integer kernel."""

from math import prod
from typing import Any

import numpy as np

from ort_convert.graph.elements import INT8, INT32, UINT8
from ort_convert.graph.model import Node
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.matching import input_at, ints, values
from ort_convert.passes.optimizing.quantized.quantization import (
    Quantized,
    dequantized,
    described,
    operands,
    parameters,
    quantized,
)
from ort_convert.passes.optimizing.quantized.saturation import may_saturate
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.weights import array_of, tiles, with_other_sign
from ort_convert.passes.rewriting.reasons import Cause, NoMatchError, NotExpressibleError
from ort_convert.target.operators.traits import DEQUANTIZE, QUANTIZE
from ort_convert.target.operators.typed_node import fixed_sizes

LARGEST_SUM = 2**31 - 1
# The kernels round a sum or a product to 32 bits before they saturate it.
MOST_STEPS = 2.0**22
# From this many elements on, the float kernel and its two conversions beat QLinearSoftmax.
LARGE_SOFTMAX = 1 << 16
# QLinearSoftmax overflows where 1 / scale is over e ** 5 times the count of what it sums.
SOFTMAX_HEADROOM = 148
LARGEST_WINDOW = 1 << 23  # A pool sums its bytes in 32 bits.
FOR_ARM = "; try --optimize cpu, or --target-platform arm"
MIXED_SIGNS = "the group mixes int8 and uint8 activations"


def _inputs(g: Rewriter, *names: str) -> list[Quantized]:
    if not all(g.graph.producer(name, *DEQUANTIZE) for name in names):
        raise NoMatchError("an input is not dequantised")
    return [_bytes(g, name) for name in names]


def _bytes(g: Rewriter, name: str, axis: int | None = None) -> Quantized:
    """The bytes behind a dequantised input, with one scale or one per position on `axis`."""
    if not g.graph.producer(name, *DEQUANTIZE):
        raise NoMatchError("an input is not dequantised")
    found = g.match(lambda graph: dequantized(graph, name, axis))
    scales = "one constant float32 scale" + " in all or per output channel" * (axis is not None)
    return g.require(found, f"the input {name!r} is not quantised to 8 bits with {scales}")


def _output(g: Rewriter, node: Node) -> Quantized:
    name = node.outputs[0]
    if not any(reader.operation.label in QUANTIZE for reader in g.graph.consumers(name)):
        raise NoMatchError("the result is not quantised")
    found = g.match(lambda graph: quantized(graph, name))
    return g.require(found, "the result is not quantised to 8 bits with one constant float32 scale")


def _like(g: Rewriter, found: Quantized, result: Quantized) -> tuple[str, str, str]:
    """The bytes, scale and zero point of an input. A constant gets the result's signedness."""
    constant = g.graph.constant(found.value)
    if found.element == result.element or constant is None:
        return operands(g, found)
    offset = 128 if result.element == UINT8 else -128
    flipped = with_other_sign(constant, result.element)
    zero = g.constant(found.zero + offset, result.element)
    return g.tensor(flipped), parameters(g, found)[0], zero


def _bias(g: Rewriter, x: Quantized, w: Quantized, y: Quantized | None, is_by_row: bool) -> str:
    """The bias as int32, in steps of the scales' product. It may move by part of a result step."""
    graph, name, unit = g.graph, g.node.inputs[2], x.scale * w.scales.astype(np.float64)
    if g.rank(name) != 1 or (len(unit) > 1 and graph.size(name, 0) != len(unit)):
        raise NotExpressibleError("the bias is no vector")
    found = described(graph, graph.producer(name, *DEQUANTIZE))
    stored = found and graph.constant(found.value)
    if found and stored:
        ratios = np.where(abs(found.scales / unit - 1) < 1e-6, 1, found.scales / unit)
        exact = (array_of(stored).astype(np.float64) - found.zeros) * ratios
    else:
        exact = g.require(values(graph, name), "the bias is not constant") / unit
    # A nearly dead channel has a bias that fills 32 bits. The sum of its products needs room too.
    sums = _largest_sums(g, x, w, is_by_row, enough=LARGEST_SUM - abs(exact).max(initial=0))
    steps = np.clip(np.rint(exact), sums - LARGEST_SUM, LARGEST_SUM - sums)
    is_harmless = steps == exact
    if y:
        is_harmless |= abs(steps - exact) * unit <= y.scale / 16
        is_harmless |= (abs(steps) - sums) * unit > 256 * y.scale  # The result saturates anyway.
    g.require(bool(is_harmless.all()), "the bias does not fit 32 bits at the product's scale")
    if found and stored and found.element == INT32 and (steps == array_of(stored)).all():
        return found.value
    return g.constant(steps, INT32)


def _check_product(
    g: Rewriter, x: Quantized, w: Quantized, y: Quantized | None, is_by_row: bool
) -> None:
    """Give up if the kernel is unfit. `is_by_row` means that the weights have a row per output."""
    if g.policy.only_records:
        is_fast = x.element != INT8 or g.target.platform.multiplies_signed_bytes
        g.require(is_fast, "x86 has no fast kernel for signed activations" + FOR_ARM)
        is_safe = not may_saturate(g, g.node, x.value, w.value)
        g.require(is_safe, "x86 without VNNI could saturate its kernel" + FOR_ARM)
    if y and x.scale * w.scales.max() / y.scale > 256:
        raise NotExpressibleError("the result's steps are too fine for the kernel")
    largest = _largest_sums(g, x, w, is_by_row, enough=LARGEST_SUM).max(initial=0)
    if largest > LARGEST_SUM:
        cause = Cause.OPEN_SIZE if np.isinf(largest) else Cause.OTHER
        raise NotExpressibleError("a sum may not fit in 32 bits", cause)


def _largest_sums(g: Rewriter, x: Quantized, w: Quantized, is_by_row: bool, enough: float) -> Array:
    """A bound on each channel's sum. The weights are read only if a rough one is over `enough`."""
    shape, weights = g.shape(w.value) or (), g.graph.constant(w.value)
    sizes = fixed_sizes(shape[1:] if is_by_row else shape[-2:][:1]) if shape else None
    if sizes is None and g.node.operation.label == "MatMul":
        sizes = fixed_sizes((g.graph.size(x.value, -1),))
    bound = np.inf if sizes is None else 255 * 255 * prod(sizes)
    if weights is None or bound <= enough:
        return np.array([bound])
    dims = weights.dims if weights.dims[1:] else (*weights.dims, 1)
    count = dims[0 if is_by_row else -1]
    dims = (count, prod(dims[1:])) if is_by_row else (prod(dims[:-1]), count)
    sums, zeros = np.zeros(count, np.int64), np.broadcast_to(w.zeros, count)
    for region, block in tiles(weights._replace(dims=dims)):
        channels = region[0 if is_by_row else 1]
        steps = (block.T if is_by_row else block).astype(np.int16) - zeros[channels]
        sums[channels] += abs(steps).sum(0, np.int64)
    return sums * max(x.zero - x.limits[0], x.limits[1] - x.zero)


@rule("Conv", stage=Stage.QUANTIZE, level=CPU, exact=True)
def fuse_quantized_conv(g: Rewriter, node: Node) -> bool:
    """Q(Conv(DQ(x), DQ(w)))  →  QLinearConv(x, w)."""
    (x,), w, y = _inputs(g, node.inputs[0]), _bytes(g, node.inputs[1], 0), _output(g, node)
    g.require(not (w.zeros != w.zeros[0]).any(), "the weights' zero points differ by channel")
    g.require(x.element == y.element, MIXED_SIGNS)
    # The integer kernels leave their output unwritten where there is nothing to sum.
    g.require_depth((x.value, 1), (w.value, 1))
    _check_product(g, x, w, y, is_by_row=True)
    bias = input_at(node, 2) and _bias(g, x, w, y, is_by_row=True)
    inputs = (*operands(g, x), *operands(g, w), *parameters(g, y), bias)
    # An old opset lacks the standard operator, and so may a reduced build.
    result = g.either(
        lambda: g.again(node, *inputs, label="QLinearConv"),
        lambda: g.again(node, *inputs, label="com.microsoft.QLinearConv"),
    )
    return g.commit({y.value: result})


@rule("MatMul", stage=Stage.QUANTIZE, level=CPU, exact=True)
def fuse_quantized_matmul(g: Rewriter, node: Node) -> bool:
    """Q(MatMul(DQ(a), DQ(b)))  →  QLinearMatMul(a, b); without the Q, MatMulIntegerToFloat."""
    graph, (a,) = g.graph, _inputs(g, node.inputs[0])
    b = _bytes(g, node.inputs[1], 1 if graph.rank(node.inputs[1]) == 2 else None)
    g.require_depth((node.inputs[0], -1), (node.inputs[1], -2))
    y = quantized(graph, node.outputs[0])
    y = y if y and y.element == a.element else None
    _check_product(g, a, b, y, is_by_row=False)
    if y:
        result = g.QLinearMatMul(*operands(g, a), *operands(g, b), *parameters(g, y))
        return g.commit({y.value: result})
    (a_scale, a_zero), (b_scale, b_zero) = parameters(g, a), parameters(g, b)
    return g.replace(g.ms.MatMulIntegerToFloat(a.value, b.value, a_scale, b_scale, a_zero, b_zero))


@rule("Gemm", stage=Stage.QUANTIZE, level=CPU, exact=True)
def fuse_quantized_gemm(g: Rewriter, node: Node) -> bool:
    """Q(Gemm(DQ(a), DQ(b)))  →  QGemm(a, b), with or without the Q."""
    graph, operation, (a,) = g.graph, node.operation, _inputs(g, node.inputs[0])
    is_turned = int(bool(operation.get("transB")))
    b, y = _bytes(g, node.inputs[1], 1 - is_turned), quantized(graph, node.outputs[0])
    if operation.get("alpha") != 1 or (input_at(node, 2) and operation.get("beta") != 1):
        raise NotExpressibleError("alpha or beta is not 1")
    g.require_depth((node.inputs[0], 0 if operation.get("transA") else 1), (b.value, is_turned))
    y = y if y and y.element == a.element else None
    _check_product(g, a, b, y, is_by_row=bool(is_turned))
    bias = input_at(node, 2) and _bias(g, a, b, y, is_by_row=bool(is_turned))
    inputs = (*operands(g, a), *operands(g, b), bias, *(parameters(g, y) if y else ()))
    result = g.again(node, *inputs, label="com.microsoft.QGemm", beta=None)
    return g.commit({y.value if y else node.outputs[0]: result})


@rule("Add", "Mul", stage=Stage.QUANTIZE, level=CPU, exact=True)
def fuse_quantized_arithmetic(g: Rewriter, node: Node) -> bool:
    """Q(DQ(a) + DQ(b))  →  QLinearAdd(a, b), and likewise QLinearMul."""
    (a, b), y = _inputs(g, *node.inputs), _output(g, node)
    is_sum = node.operation.label == "Add"
    largest = 255 * (a.scale + b.scale if is_sum else 255 * a.scale * b.scale)
    if largest / y.scale > (MOST_STEPS / 16 if is_sum else MOST_STEPS * 256):
        raise NotExpressibleError("the result's steps are too fine for the kernel")
    inputs = (*_like(g, a, y), *_like(g, b, y), *parameters(g, y))
    label = f"com.microsoft.QLinear{node.operation.op_type}"
    return g.commit({y.value: g.again(node, *inputs, label=label)})


@rule("Concat", stage=Stage.QUANTIZE, level=CPU, exact=True)
def fuse_quantized_concat(g: Rewriter, node: Node) -> bool:
    """Q(Concat(DQ(a), DQ(b), ...))  →  QLinearConcat(a, b, ...)."""
    parts, y = _inputs(g, *node.inputs), _output(g, node)
    inputs = [name for part in parts for name in _like(g, part, y)]
    g.require(all(g.element(name) == y.element for name in inputs[::3]), MIXED_SIGNS)
    result = g.again(node, *parameters(g, y), *inputs, label="com.microsoft.QLinearConcat")
    return g.commit({y.value: result})


@rule("Where", stage=Stage.QUANTIZE, level=CPU, exact=True)
def fuse_quantized_where(g: Rewriter, node: Node) -> bool:
    """Q(Where(c, DQ(a), DQ(b)))  →  QLinearWhere(c, a, b)."""
    (a, b), y = _inputs(g, *node.inputs[1:]), _output(g, node)
    inputs = (node.inputs[0], *_like(g, a, y), *_like(g, b, y), *parameters(g, y))
    return g.commit({y.value: g.again(node, *inputs, label="com.microsoft.QLinearWhere")})


def _fuse_unary(g: Rewriter, node: Node, **changes: Any) -> bool:
    (x,), y = _inputs(g, node.inputs[0]), _output(g, node)
    label = f"com.microsoft.QLinear{node.operation.op_type}"
    inputs = (*operands(g, x), *parameters(g, y))
    g.require(x.element == y.element, MIXED_SIGNS)
    return g.commit({y.value: g.emit_like(node, *inputs, label=label, **changes)[0]})


@rule("Sigmoid", "LeakyRelu", stage=Stage.QUANTIZE, level=CPU, exact=True)
def fuse_quantized_activation(g: Rewriter, node: Node) -> bool:
    """Q(Sigmoid(DQ(x)))  →  QLinearSigmoid(x), and likewise QLinearLeakyRelu."""
    return _fuse_unary(g, node)


@rule("AveragePool", "GlobalAveragePool", stage=Stage.QUANTIZE, level=CPU, exact=True)
def fuse_quantized_pool(g: Rewriter, node: Node) -> bool:
    """Q(AveragePool(DQ(x)))  →  QLinearAveragePool(x), and likewise QLinearGlobalAveragePool."""
    (x,), y, operation = _inputs(g, node.inputs[0]), _output(g, node), node.operation
    image, taps = (g.shape(x.value) or ())[2:], ints(node, "kernel_shape")
    window = taps or image
    # The kernel raises an error beyond these ratios of scales.
    if not 2**-8 < x.scale / y.scale < 255 or not 3 <= g.rank(x.value) <= 5:
        raise NotExpressibleError("the kernel does not take this rank, or scales so far apart")
    if not 0 < prod(fixed_sizes(window) or [0]) < LARGEST_WINDOW:
        cause = Cause.OPEN_SIZE if fixed_sizes(window) is None else Cause.OTHER
        raise NotExpressibleError("the sum over the window may not fit in 32 bits", cause)
    if operation.label == "GlobalAveragePool":
        return _fuse_unary(g, node)
    # On a window larger than its image the kernel miscounts, or divides by zero.
    pads = ints(node, "pads") or (0,) * 2 * len(window)
    sides = zip(image, taps, pads, pads[len(window) :], strict=False)
    lowest = g.graph.draft.shapes.sizes.lowest
    if operation.get("auto_pad") in ("NOTSET", "VALID") and any(
        before + max(1, lowest(size)) + after < span for size, span, before, after in sides
    ):
        cause = Cause.OTHER if fixed_sizes(image) else Cause.OPEN_SIZE
        raise NotExpressibleError("the window may be larger than the image", cause)
    # The kernel counts a last window's overhang, and has no dilations.
    if operation.get("ceil_mode") and operation.get("count_include_pad"):
        raise NotExpressibleError("the kernel miscounts with ceil_mode and count_include_pad")
    dilations = ints(node, "dilations")
    if dilations and (max(dilations) > 1 or g.policy.only_records):  # A replay keeps attributes.
        raise NotExpressibleError("the kernel has no dilations")
    return _fuse_unary(g, node, dilations=None)


@rule("Softmax", stage=Stage.QUANTIZE, level=CPU, exact=True)
def fuse_quantized_softmax(g: Rewriter, node: Node) -> bool:
    """Q(Softmax(DQ(x)))  →  QLinearSoftmax(x), for small tensors."""
    (x,), y = _inputs(g, node.inputs[0]), _output(g, node)
    shape, axis = g.shape(x.value) or (), node.operation.get("axis")
    g.require(bool(shape), "the rank of the input is not known", Cause.OPEN_SIZE)
    count = prod(size for size in shape if isinstance(size, int))
    g.require(count < LARGE_SOFTMAX, "at this size the float kernel is faster")
    # QLinearSoftmax gives no empty output.
    g.require(all(map(g.graph.is_positive, shape)), "an axis may be empty", Cause.OPEN_SIZE)
    spanned = shape[axis:] if node.operation.since_version < 13 else [shape[axis]]
    length = prod(size for size in spanned if isinstance(size, int))
    steps = np.floor(np.float32(1) / np.float32(y.scale))
    # Signed results wrap around where they should saturate.
    if steps > SOFTMAX_HEADROOM * length or (y.element == INT8 and y.zero + steps > y.limits[1]):
        raise NotExpressibleError("the kernel would overflow at the result's scale")
    return _fuse_unary(g, node, opset=node.operation.since_version)
