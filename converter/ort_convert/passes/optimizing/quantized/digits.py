"""Multiply floats by a matrix of bytes without rounding them, and without widening the matrix.

Each input row is cut into digits. For signed weights a digit has seven bits, or x86 would saturate.
"""

from math import prod

import numpy as np

from ort_convert.graph.elements import FLOAT, INT8, UINT8
from ort_convert.graph.model import Node, Tensor
from ort_convert.passes.optimizing.quantized.matrices import Matrix, turned
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.weights import array_of, cast, tiles
from ort_convert.passes.rewriting.reasons import Cause, NotExpressibleError
from ort_convert.target.operators.traits import DEQUANTIZE
from ort_convert.target.operators.typed_node import fixed_sizes

# Per weight type: the count of digits, and the largest digit. Together they hold 24 bits or more.
DIGITS = {UINT8: (3, 127), INT8: (4, 63)}
FEW_ROWS = 8  # For more rows, widening the matrix once is faster than a product for each digit.
# The digits count from a row's largest value. They serve a row only if most of its values lie
# within this factor of that one. Any other row is multiplied in float.
MOST_SPREAD, RESOLVED_SHARE = 2.0**10, 0.75
LEAST_RANGE = 1e-28  # This keeps the step of a row of tiny values positive.
MOST_DEPTH = 1 << 15  # A sum of up to so many products fits 32 bits.
PASSING = (*DEQUANTIZE, "Cast", "Transpose")


def product_by_digits(g: Rewriter, x: str, matrix: Matrix) -> str:
    count, depth = matrix.rows.dims
    if depth > MOST_DEPTH or _has_many_rows(g, x):
        raise NotExpressibleError("for so many rows, the product in float is faster")
    is_dense = _are_mostly_nonzero(matrix)
    g.require(is_dense, "an output may read only the small inputs", Cause.ROUNDING)
    g.require(not _stays_by_rows(g, matrix), "the weights would be stored twice", Cause.FILE_SIZE)
    by_columns = turned(g, matrix.rows)
    scales = matrix.scales if matrix.scales.element == FLOAT else cast(matrix.scales, FLOAT)
    dims = () if scales.element_count == 1 else (count,)
    weights, scale = g.tensor(by_columns), g.tensor(scales._replace(dims=dims))
    zero = g.tensor(matrix.zeros._replace(dims=dims)) if matrix.zeros else ""

    def in_integers() -> str:
        places, top = DIGITS[by_columns.element]
        digits, steps = _digits(g, x, ranges, places, top)
        middle = g.constant(top + 1, UINT8)
        codes = g.QuantizeLinear(digits, g.constant(1), middle)
        sums = g.ms.MatMulIntegerToFloat(codes, weights, g.constant(1), scale, middle, zero)
        return g.with_axes("ReduceSum", g.Mul(sums, steps), [0], keepdims=0)

    def in_float() -> str:
        return g.MatMul(x, g.DequantizeLinear(weights, scale, zero, axis=1))

    sizes, last = g.Abs(x), [g.rank(x) - 1]
    # x - x carries a NaN or an infinity into the row's range, since bytes cannot hold one.
    largest = g.with_axes("ReduceMax", sizes, last)
    largest = g.Add(largest, g.with_axes("ReduceSum", g.Sub(x, x), last))
    ranges = g.Add(largest, g.constant(LEAST_RANGE))
    is_resolved = g.cast(g.Greater(g.times(sizes, MOST_SPREAD), ranges), FLOAT)
    is_lossy = g.Less(g.with_axes("ReduceMean", is_resolved, last), g.constant(RESOLVED_SHARE))
    # A row that would lose its small values counts as too many rows.
    cost = g.Add(g.times(g.cast(is_lossy, FLOAT), FEW_ROWS), g.constant(1))
    total = g.with_axes("ReduceSum", cost, range(g.rank(x)), keepdims=0)
    y = g.branch(g.Less(total, g.constant(FEW_ROWS + 0.5)), in_integers, in_float)
    g.tags.by_columns[matrix.rows.payload, matrix.rows.type] = by_columns
    return y


def _are_mostly_nonzero(matrix: Matrix) -> bool:
    """Whether each output weighs half of the inputs, and so some of those that are resolved."""
    count, depth = matrix.rows.dims
    zeros = np.broadcast_to(array_of(matrix.zeros) if matrix.zeros else 0, (count, 1))
    terms = (np.count_nonzero(tile != zeros[rows], 1) for (rows, _), tile in tiles(matrix.rows))
    return all(((2 * found >= depth) | (found == 0)).all() for found in terms)


def _has_many_rows(g: Rewriter, x: str) -> bool:
    return prod(fixed_sizes((g.shape(x) or (None, None))[:-1]) or ()) > FEW_ROWS


def _stays_by_rows(g: Rewriter, matrix: Matrix) -> bool:
    """Whether the weights lie by rows, and have a reader that cannot follow them to columns."""
    graph, name = g.graph, g.node.inputs[1]
    while step := graph.producer(name, *PASSING):
        name = step.inputs[0]
    stored = graph.constant(name)
    if not stored or stored.payload is not matrix.rows.payload:
        return False
    key = ("needed by rows", graph, name)  # An unrolled loop asks once for each step.
    return g.cache.result(key, lambda: _is_needed_by_rows(g, name))


def _is_needed_by_rows(g: Rewriter, weights: str) -> bool:
    graph, pending = g.graph, [weights]
    while pending:
        name = pending.pop()
        if graph.is_output(name):
            return True
        for reader in graph.consumers(name):
            if reader.operation.label in PASSING:
                pending += reader.outputs
            elif not _can_follow(g, reader, name):
                return True
    return False


def _can_follow(g: Rewriter, reader: Node, name: str) -> bool:
    operation = reader.operation
    if operation.label in ("MatMul", "Gemm"):
        return reader.inputs[0] != name and not _has_many_rows(g, reader.inputs[0])
    is_lookup = operation.label == "Gather" and operation.get("axis") in (0, -2)
    return is_lookup or bool(operation.subgraphs)  # A merged decoder has both uses in each branch.


def _digits(g: Rewriter, x: str, largest: str, places: int, top: int) -> tuple[str, str]:
    """The digits, each up to `top`, stacked; and what a unit of each is worth."""
    x, base = g.with_axes("Unsqueeze", x, [0]), 2 * top
    step = g.times(largest, 1 / top)
    digits = [g.Div(x, step)]
    for _ in range(places - 1):
        whole = g.Round(digits[-1])
        digits[-1:] = whole, g.times(g.Sub(digits[-1], whole), base)
    worth = g.constant(np.reshape([base**-n for n in range(places)], (-1, *[1] * (g.rank(x) - 1))))
    return g.Concat(*digits, axis=0), g.Mul(step, worth)


def gather_rows(g: Rewriter, matrix: Matrix, indices: str) -> str:
    """Look up rows in float32, from a table with one scale for each row or one for all."""

    def beside(tensor: Tensor) -> str:
        if tensor.element_count == 1:
            return g.cast(g.tensor(tensor._replace(dims=())), FLOAT)
        return g.cast(g.Gather(g.tensor(tensor), indices), FLOAT)

    rows = g.cast(g.Gather(g.tensor(matrix.rows), indices), FLOAT)
    return g.Mul(g.Sub(rows, beside(matrix.zeros)) if matrix.zeros else rows, beside(matrix.scales))


@rule("Gather", stage=Stage.FUSE, level=CPU, exact=True)
def gather_tied_columns(g: Rewriter, node: Node) -> bool:
    """Gather(a table that a product stores transposed, i)  →  its columns i, from that copy."""
    table = g.graph.constant(node.inputs[0])
    by_columns = table and g.tags.by_columns.get((table.payload, table.type))
    if not by_columns or node.operation.get("axis") not in (0, -2):
        return False
    return g.replace(g.gather_columns(g.tensor(by_columns), node.inputs[1]))
