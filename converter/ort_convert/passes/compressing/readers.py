"""Write a weight's reader anew, for its rounded form."""

from collections.abc import Iterator

from ort_convert.graph.elements import FLOAT, UINT8
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.compressing.rounding import Rounded, paired
from ort_convert.passes.compressing.uses import Use
from ort_convert.passes.optimizing.matching import fixed, input_at
from ort_convert.passes.optimizing.quantized.blocks import INT8_PRODUCTS, MATMUL
from ort_convert.passes.optimizing.rule import Rewriter
from ort_convert.passes.optimizing.weights import derived, tiles

LEAST_RANGE = 1e-30  # Keeps the range of a row of zeros positive.


def expanded(g: Rewriter, use: Use, codes: Tensor, scales: Tensor | None) -> str:
    """The whole weight in float, for a reader that stays. The scales broadcast to the codes."""
    stored, element = g.tensor(codes), g.element(use.node.inputs[use.position])
    if scales is None:
        return g.cast(stored, element)
    axes = [axis for axis, size in enumerate(scales.dims) if size != 1]
    if len(axes) == 1 and g.opset >= 13:
        row = g.tensor(scales._replace(dims=(scales.element_count,)))
        y = g.either(
            lambda: g.DequantizeLinear(stored, row, axis=axes[0]),
            lambda: g.Mul(g.cast(stored, FLOAT), g.tensor(scales)),
        )
    else:
        y = g.Mul(g.cast(stored, FLOAT), g.tensor(scales))
    return g.cast(y, element)


def looked_up(g: Rewriter, use: Use, table: Rounded, by_columns: Tensor | None = None) -> str:
    """Only the rows that are asked for are restored."""
    indices = use.node.inputs[1]

    def picked(tensor: Tensor, *dims: int) -> str:
        return g.cast(
            g.Gather(g.tensor(tensor._replace(dims=(tensor.dims[0], *dims))), indices), FLOAT
        )

    if table.scales and table.zeros:
        blocks, block = table.codes.dims[1], 2 * table.codes.dims[2]
        pairs = picked(table.codes, blocks, block // 2, 1)
        high = g.Floor(g.times(pairs, 1 / 16))
        codes = g.Concat(g.Sub(pairs, g.times(high, 16)), high, axis=_last_axis(g, pairs))
        zeros, scales = (picked(part, blocks, 1, 1) for part in (table.zeros, table.scales))
        shape = g.Concat(g.Shape(indices), g.ints(blocks * block), axis=0)
        rows = g.Reshape(g.Mul(g.Sub(codes, zeros), scales), shape)
        if use.tensor.dims[1] % block:
            rows = g.slice(rows, _last_axis(g, rows), 0, use.tensor.dims[1])
    elif by_columns:
        rows = g.cast(g.gather_columns(g.tensor(by_columns), indices), FLOAT)
    else:
        rows = picked(table.codes, table.codes.dims[1])
    if table.scales and not table.zeros:
        rows = g.Mul(rows, picked(table.scales, 1))
    return g.cast(rows, g.element(use.node.outputs[0]))


def _last_axis(g: Rewriter, x: str) -> int:
    """Old opsets do not count from the back."""
    return -1 if g.opset >= 11 else g.rank(x) - 1


def times_bytes(g: Rewriter, use: Use, by_columns: Tensor, scales: Tensor) -> str:
    """The kernel rounds its input with one scale, so all rows first get the same range."""
    x = g.cast(use.node.inputs[0], FLOAT)
    weights, shape = (g.tensor(by_columns), g.tensor(scales)), g.shape(x)
    if shape is not None and set(fixed(shape[:-1]) or [0] * len(shape[:-1])) <= {1}:
        return _finished(g, use, g.ms.DynamicQuantizeMatMul(x, *weights))
    largest = g.with_axes("ReduceMax", g.Abs(x), [_last_axis(g, x)])
    if shape is None:  # Many releases leave the last axis of an empty input as it is.
        largest = g.slice(largest, -1, 0, 1)
    ranges = g.Add(largest, g.constant(LEAST_RANGE))
    return _finished(g, use, g.Mul(g.ms.DynamicQuantizeMatMul(g.Div(x, ranges), *weights), ranges))


def times_halves(g: Rewriter, use: Use, strips: list[Tensor]) -> str:
    """Each strip of columns is widened and multiplied while it is in the cache."""
    x = g.cast(use.node.inputs[0], FLOAT)
    parts = [g.MatMul(x, g.cast(g.tensor(strip), FLOAT)) for strip in strips]
    return _finished(g, use, g.Concat(*parts, axis=_last_axis(g, parts[0])))


def packed_zeros(zeros: Tensor) -> Tensor:
    def pairs() -> Iterator[Array]:
        return (paired(tile) for _, tile in tiles(zeros))

    return derived(UINT8, (zeros.dims[0] * -(-zeros.dims[1] // 2),), [zeros], pairs)


def times_nibbles(g: Rewriter, use: Use, codes: Tensor, scales: Tensor, zeros: Tensor) -> str:
    depth = use.tensor.dims[not use.is_by_column]
    weights = map(g.tensor, (codes, scales._replace(dims=(scales.element_count,)), zeros))
    attributes = {"K": depth, "N": codes.dims[0], "bits": 4, "block_size": 2 * codes.dims[2]}
    inputs = [g.cast(use.node.inputs[0], FLOAT), *weights]
    return _finished(
        g, use, *g.emit(MATMUL, inputs, attributes | {"accuracy_level": INT8_PRODUCTS})
    )


def _finished(g: Rewriter, use: Use, product: str) -> str:
    """With what a Gemm, or a fused product, does beside multiplying."""
    node, get = use.node, use.node.operation.get
    y = g.times(g.cast(product, g.element(node.outputs[0])), get("alpha", 1))
    if input_at(node, 2) and get("beta"):
        y = g.Add(y, g.times(node.inputs[2], get("beta")))
    if activation := get("activation"):
        (y,) = g.emit(activation, [y], {x: get(f"activation_{x}") for x in ("alpha", "beta")})
    return y
