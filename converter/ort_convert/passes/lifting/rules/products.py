"""Matrix products of eight-bit integers, scaled afterwards."""

from collections.abc import Sequence

from ort_convert.graph.elements import FLOAT
from ort_convert.passes.lifting.emitter import Lifter
from ort_convert.passes.lifting.rules.quantized import to_integer
from ort_convert.passes.rewriting.emitter import NotExpressibleError


def scaled(g: Lifter, product: str, scales: Sequence[str], bias: str) -> str:
    """Scale a product and add its bias in float32, since the sums would overflow float16."""
    y = g.cast(product, FLOAT)
    if scales:
        factors = [g.widen(g.within(scale, y)) for scale in scales]
        y = g.Mul(y, g.Mul(*factors) if len(factors) > 1 else factors[0])
        if g.shape(product) is None and any(len(g.shape(x) or ()) > 1 for x in factors):
            y = g.Reshape(y, g.Shape(product))  # A scale adds no axes.
    if bias and len(g.shape(bias) or ()) != 1:
        bias = g.reshape(bias, -1)  # The kernel reads one row, whatever its rank.
    return g.plus(y, g.widen(g.within(bias, y)))


def matmul_integer_to_float(
    g: Lifter, a: str, b: str, a_scale: str, b_scale: str, a_zero: str, b_zero: str, bias: str
) -> str:
    if bias and _are_swapped(g, a_scale, b_scale):
        a_scale, b_scale = b_scale, a_scale
    return _finish(g, g.MatMulInteger(a, b, a_zero, b_zero), b, a_scale, b_scale, bias)


def dynamic_quantize_matmul(g: Lifter, a: str, b: str, b_scale: str, b_zero: str, bias: str) -> str:
    a, a_scale, a_zero = g.emit("DynamicQuantizeLinear", [a], {}, count=3)
    return _finish(g, g.MatMulInteger(a, b, a_zero, b_zero), b, a_scale, b_scale, bias)


def _finish(g: Lifter, product: str, b: str, a_scale: str, b_scale: str, bias: str) -> str:
    """The kernel applies one scale for A, and one for B or each of its columns, before the bias.

    Scales of any other shape come last, and so they scale the bias too.
    """
    is_early = [not bias or _is_single(g, a_scale), not bias or _is_per_column(g, b_scale, b)]
    scales = list(zip((a_scale, b_scale), is_early, strict=True))
    y = scaled(g, product, [scale for scale, early in scales if early], bias)
    y = scaled(g, y, [scale for scale, early in scales if not early], "")
    return g.cast(y, g.output_element())


def _are_swapped(g: Lifter, a_scale: str, b_scale: str) -> bool:
    """A fusion may hand over the scales in either order, and the kernel tells by their shapes."""
    if not _is_single(g, a_scale):
        return g.rank(a_scale) == 1 or _size(g, a_scale, -1) != 1
    return g.rank(b_scale) > 1 and _size(g, b_scale, -2) != 1


def _is_single(g: Lifter, scale: str) -> bool:
    return g.rank(scale) == 0 or (g.rank(scale) == 1 and _size(g, scale, 0) == 1)


def _is_per_column(g: Lifter, scale: str, b: str) -> bool:
    rank = g.rank(scale)
    if rank < 2:
        return rank == 0 or g.rank(b) == 2 or _is_single(g, scale)
    return rank == g.rank(b) and all(
        _size(g, scale, axis) == (1 if axis == rank - 2 else _size(g, b, axis))
        for axis in range(rank)
    )


def _size(g: Lifter, x: str, axis: int) -> int:
    size = (g.shape(x) or ())[axis]
    if not isinstance(size, int):
        raise NotExpressibleError("its bias depends on sizes that the file does not give")
    return size


def gemm(
    g: Lifter,
    a: str,
    a_scale: str,
    a_zero: str,
    b: str,
    b_scale: str,
    b_zero: str,
    c: str,
    y_scale: str,
    y_zero: str,
) -> str:
    g.require(bool(y_scale) == bool(y_zero), "it has only one of y_scale and y_zero_point")
    a, b = (
        g.Transpose(x, perm=[1, 0]) if g.attribute(flag) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    product = g.plus(g.MatMulInteger(a, b, a_zero, b_zero), c)
    y = scaled(g, product, [g.times(a_scale, g.attribute("alpha")), b_scale], "")
    return to_integer(g, y, y_scale, y_zero) if y_scale else y
