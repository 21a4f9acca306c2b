"""Multiply floats by a matrix of bytes without rounding them, and without widening the matrix.

Each row is cut into digits. For signed weights they have seven bits, lest x86 saturate.
"""

from math import prod

import numpy as np

from ort_convert.graph.elements import FLOAT, INT8, INT64, UINT8
from ort_convert.graph.model import Node, Tensor
from ort_convert.optimizing.matching import DEQUANTIZE, fixed
from ort_convert.optimizing.quantized.matrices import Matrix, turned
from ort_convert.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.optimizing.weights import cast
from ort_convert.rewriting.reasons import Cause, NotExpressibleError

# By the weights' type: the digits, and the largest. They have the 24 bits of float32, or more.
DIGITS = {UINT8: (3, 127), INT8: (4, 63)}
FEW_ROWS = 8  # For more, widening the matrix once is faster than a product for each digit.
LEAST_RANGE = 1e-28  # Keeps the step of a row of zeros positive.
MOST_DEPTH = 1 << 15  # Of sums that fit 32 bits.
BY_COLUMNS = "read by columns"
PASSING = (*DEQUANTIZE, "Cast", "Transpose")


def product_by_digits(g: Rewriter, x: str, matrix: Matrix) -> str:
    count, depth = matrix.rows.dims
    rows = fixed((g.shape(x) or (None, None))[:-1])
    if depth > MOST_DEPTH or _has_many_rows(g, x):
        raise NotExpressibleError("for so many rows, the product in float is faster")
    if _stays_by_rows(g, matrix):
        raise NotExpressibleError("the weights would be stored twice", Cause.FILE_SIZE)
    by_columns = turned(g, matrix.rows)
    scales = matrix.scales if matrix.scales.element == FLOAT else cast(matrix.scales, FLOAT)
    dims = () if scales.element_count == 1 else (count,)
    weights, scale = g.tensor(by_columns), g.tensor(scales._replace(dims=dims))
    zero = g.tensor(matrix.zeros._replace(dims=dims)) if matrix.zeros else ""

    def in_integers() -> str:
        places, largest = DIGITS[by_columns.element]
        digits, steps = _digits(g, x, places, largest)
        middle = g.constant(largest + 1, UINT8)
        codes = g.QuantizeLinear(digits, g.constant(1), middle)
        sums = g.ms.MatMulIntegerToFloat(codes, weights, g.constant(1), scale, middle, zero)
        return g.with_axes("ReduceSum", g.Mul(sums, steps), [0], keepdims=0)

    def in_float() -> str:
        return g.MatMul(x, g.DequantizeLinear(weights, scale, zero, axis=1))

    if rows is None:
        is_short = g.Less(g.Size(x), g.constant(FEW_ROWS * depth + 1, INT64))
        y = g.branch(is_short, in_integers, in_float)
    else:
        y = in_integers()
    g.run.memo[BY_COLUMNS, matrix.rows.payload, matrix.rows.type] = by_columns
    return y


def _has_many_rows(g: Rewriter, x: str) -> bool:
    return prod(fixed((g.shape(x) or (None, None))[:-1]) or ()) > FEW_ROWS


def _stays_by_rows(g: Rewriter, matrix: Matrix) -> bool:
    """Whether the weights lie by rows, and have a reader that cannot follow them to columns."""
    graph, name = g.graph, g.node.inputs[1]
    while step := graph.producer(name, *PASSING):
        name = step.inputs[0]
    stored = graph.constant(name)
    if not stored or stored.payload is not matrix.rows.payload:
        return False
    key = ("needed by rows", graph, name)  # An unrolled loop asks once for each step.
    if key not in g.run.memo:
        g.run.memo[key] = _is_needed_by_rows(g, name)
    return bool(g.run.memo[key])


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
    return is_lookup or bool(operation.subgraphs)  # Merged decoders repeat both in each branch.


def _digits(g: Rewriter, x: str, places: int, largest_digit: int) -> tuple[str, str]:
    """The digits, stacked, and what a unit of each is worth."""
    x, last, base = g.with_axes("Unsqueeze", x, [0]), [g.rank(x)], 2 * largest_digit
    # The difference is 0 or NaN, which must reach the result, and which bytes cannot hold.
    largest = g.Add(
        g.with_axes("ReduceMax", g.Abs(x), last), g.with_axes("ReduceSum", g.Sub(x, x), last)
    )
    step = g.times(g.Add(largest, g.constant(LEAST_RANGE)), 1 / largest_digit)
    digits = [g.Div(x, step)]
    for _ in range(places - 1):
        whole = g.Round(digits[-1])
        digits[-1:] = whole, g.times(g.Sub(digits[-1], whole), base)
    worth = g.constant(np.reshape([base**-n for n in range(places)], (-1, *[1] * last[0])))
    return g.Concat(*digits, axis=0), g.Mul(step, worth)


def gather_rows(g: Rewriter, matrix: Matrix, indices: str) -> str:
    """Rows of a table with a scale for each or for all, in float32."""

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
    by_columns = table and g.run.memo.get((BY_COLUMNS, table.payload, table.type))
    if not by_columns or node.operation.get("axis") not in (0, -2):
        return False
    return g.replace(g.gather_columns(g.tensor(by_columns), node.inputs[1]))
