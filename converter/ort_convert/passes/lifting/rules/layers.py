"""Fused convolutions and matrix products, and layers that keep their channels last."""

from collections.abc import Callable

from ort_convert.formats.onnx.numbers import unpack_floats
from ort_convert.graph.elements import FLOAT
from ort_convert.passes.lifting.emitter import Lifter
from ort_convert.passes.lifting.rules.activations import activate
from ort_convert.passes.rewriting.emitter import NotExpressibleError

WINDOW = ("auto_pad", "kernel_shape", "pads", "strides")
CONV = (*WINDOW, "dilations", "group")


def fused_conv(g: Lifter, x: str, weights: str, bias: str, addend: str) -> str:
    return _finish_conv(g, g.Conv(x, weights, bias, **g.attributes(*CONV)), addend)


def _finish_conv(g: Lifter, y: str, addend: str) -> str:
    return activate(g, g.plus(y, addend), unpack_floats(g.attribute("activation_params", b"")))


def fused_gemm(g: Lifter, a: str, b: str, c: str) -> str:
    if not c and g.opset < 11:
        c = g.like(0, a)
    y = g.Gemm(a, b, c, **g.attributes("alpha", "beta", "transA", "transB"))
    g.ignore("activation_beta", "activation_gamma")  # An activation reads one of them at most.
    second = "activation_gamma" if g.attribute("activation") == "Selu" else "activation_beta"
    return activate(g, y, [g.attribute("activation_alpha"), g.attribute(second)])


def fused_matmul(g: Lifter, a: str, b: str) -> str:
    a, b = (
        _transposed(g, x, g.attribute(f"trans{side}"), g.attribute(f"transBatch{side}"))
        for x, side in ((a, "A"), (b, "B"))
    )
    return g.times(g.MatMul(a, b), g.attribute("alpha"))


def _transposed(g: Lifter, x: str, swaps_matrix: int, moves_batch: int | None) -> str:
    if not (swaps_matrix or moves_batch):
        return x
    if g.shape(x) is None and not moves_batch:
        return _swap_last_axes(g, x)
    order = list(range(g.rank(x)))
    if moves_batch:
        order = [*order[1:-1], 0, order[-1]]
    if swaps_matrix:
        order[-2:] = reversed(order[-2:])
    return g.Transpose(x, perm=order) if len(order) > 1 else x


def _swap_last_axes(g: Lifter, x: str) -> str:
    """Transpose needs the rank, so fold all leading axes into one, and unfold them after."""
    shape = g.Shape(x)
    batch = g.slice(shape, 0, 0, -2)
    rows, columns = g.slice(shape, 0, -2, -1), g.slice(shape, 0, -1)
    # A vector has no rows: it is folded as one row, and comes back as it was.
    matrix = g.slice(g.Concat(g.ints(1), shape, axis=0), 0, -2)
    folded = g.Reshape(x, g.Concat(g.ints(-1), matrix, axis=0))
    return g.Reshape(g.Transpose(folded, perm=[0, 2, 1]), g.Concat(batch, columns, rows, axis=0))


def with_channels_first(g: Lifter, x: str, layer: Callable[[str], str], *alike: str) -> str:
    """Run a layer on a value whose channels are last. If its rank is unknown, `alike` tell it."""
    window = g.attribute("kernel_shape")
    known = next((value for value in (*alike, g.node.outputs[0]) if g.shape(value)), x)
    rank = 2 + len(window) // 8 if window else g.rank(x if g.shape(x) else known)
    y = layer(g.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)]))
    return g.Transpose(y, perm=[0, *range(2, rank), 1])


def nhwc_conv(g: Lifter, x: str, weights: str, bias: str) -> str:
    """Unlike in NhwcFusedConv, the weights have their channels last too."""
    rank = g.rank(weights)
    weights = g.Transpose(weights, perm=[0, rank - 1, *range(1, rank - 1)])
    return nhwc_fused_conv(g, x, weights, bias, "")


def nhwc_fused_conv(g: Lifter, x: str, weights: str, bias: str, addend: str) -> str:
    attributes = g.attributes(*CONV)
    y = with_channels_first(g, x, lambda x: g.Conv(x, weights, bias, **attributes), weights)
    return _finish_conv(g, y, addend)


def nhwc_max_pool(g: Lifter, x: str) -> str:
    attributes = g.attributes(*WINDOW, "dilations", "ceil_mode")
    pooled = x if g.opset >= 12 else g.cast(x, FLOAT)  # Older MaxPool takes no integers.
    y = with_channels_first(g, pooled, lambda x: g.MaxPool(x, **attributes))
    return g.cast(y, g.element(x))


def channels_last(g: Lifter, x: str, *others: str) -> str:
    operation = g.node.operation
    if operation.op_type == "GridSample" and (operation.since_version >= 20) != (g.opset >= 20):
        raise NotExpressibleError(f"its modes have other names in opset {g.opset}")
    names = [a.name for a in operation.attributes if not a.name.startswith("activation")]

    def layer(x: str) -> str:
        return g.emit(operation.op_type, [x, *others], g.attributes(*names))[0]

    return _finish_conv(g, with_channels_first(g, x, layer), "")
