"""The forms that a weight can take, each with the way in which its readers get at it."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

from ort_convert.graph.elements import FLOAT, FLOAT16
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.compressing import readers
from ort_convert.passes.compressing.rounding import (
    LONGEST_ROW,
    Rounded,
    in_steps,
    to_bytes,
    to_halves,
    to_nibbles,
)
from ort_convert.passes.compressing.uses import Role, Use
from ort_convert.passes.optimizing.rule import Rewriter
from ort_convert.passes.optimizing.weights import cast, derived, tiles, transposed
from ort_convert.passes.rewriting.reasons import NoMatchError

BLOCK, FAST_BLOCK = 32, 128
STRIP, MOST_STRIPS = 3 << 15, 32  # So many weights fit a core's cache in float32.
LANES = 16
LARGE_FILTERS = 1 << 14  # Fewer have little to gain from eight bits, and much to lose.
LARGE_TABLE = 1 << 20  # The same, of four bits.
SHORTEST_ROW = 16  # Shorter ones spend much on their scales.


class Written(NamedTuple):
    value: str
    is_result: bool  # Whether it stands for the reader's result, and not for the weight.


class Plan(NamedTuple):
    rounded: Rounded
    write: Callable[[Rewriter, Use], Written]


def _in_float(uses: list[Use]) -> Tensor:
    tensor = uses[0].tensor
    return tensor if tensor.element == FLOAT else cast(tensor, FLOAT)


def _by_rows(uses: list[Use]) -> Tensor:
    """As a matrix with a row for each output."""
    tensor, first = _in_float(uses), uses[0]
    if len({(use.tensor.dims, use.is_by_column) for use in uses}) > 1:
        raise NoMatchError("its readers see it in different shapes")
    if first.is_by_column:
        tensor = transposed(tensor, (1, 0))
    split = 1 if first.role is Role.FILTER else -1
    dims = prod(tensor.dims[:split]), prod(tensor.dims[split:])
    if not SHORTEST_ROW <= dims[1] <= LONGEST_ROW:
        raise NoMatchError("its rows are too short or too long")
    return tensor._replace(dims=dims)


def _by_columns(uses: list[Use], rounded: Rounded) -> Tensor:
    """The codes, with a column for each output."""
    assert rounded.scales
    if uses[0].is_by_column:  # Transposing there and back would take twice the memory.
        return in_steps(_in_float(uses), rounded.scales)
    return transposed(rounded.codes, (1, 0))


def _are_multiplied(uses: list[Use]) -> bool:
    return all(use.role in (Role.PRODUCT, Role.TABLE) for use in uses)


def as_halves(uses: list[Use]) -> Plan:
    rounded = to_halves(_in_float(uses))

    def write(g: Rewriter, use: Use) -> Written:
        codes = rounded.codes._replace(dims=use.tensor.dims)
        if use.role is Role.TABLE:
            table = rounded._replace(codes=codes)
            return Written(readers.looked_up(g, use, table, codes if use.is_turned else None), True)
        return Written(readers.expanded(g, use, codes, None), False)

    return Plan(rounded, write)


def as_strips_of_halves(uses: list[Use]) -> Plan:
    first, tensor = uses[0], _in_float(uses)
    is_plain = all(
        use.is_by_column and not use.is_turned and use.tensor.dims == tensor.dims for use in uses
    )
    if not is_plain or not 2 * STRIP <= tensor.element_count <= MOST_STRIPS * STRIP:
        raise NoMatchError("it is no product's matrix, or of no size that gains")
    rounded, (depth, count) = to_halves(tensor), first.tensor.dims
    width = max(1, STRIP // depth // LANES) * LANES

    def strip(start: int) -> Tensor:
        def produce() -> Iterator[Array]:
            return (
                tile[:, start : start + width] for _, tile in tiles(tensor, MOST_STRIPS * STRIP)
            )

        return derived(FLOAT16, (depth, min(width, count - start)), [tensor], produce)

    if not 1 < -(-count // width) <= 2 * MOST_STRIPS or 4 * count > MOST_STRIPS * STRIP:
        raise NoMatchError("it has too few columns, or too many")
    strips = list(map(strip, range(0, count, width)))
    return Plan(rounded, lambda g, use: Written(readers.times_halves(g, use, strips), True))


def as_expanded_bytes(uses: list[Use]) -> Plan:
    """The readers compute in float."""
    first = uses[0]
    if any(use.role is Role.OTHER for use in uses):
        raise NoMatchError("it is no layer's matrix")
    if first.role is Role.FILTER and first.tensor.element_count < LARGE_FILTERS:
        raise NoMatchError("so small a convolution has little to gain")
    rounded, dims = to_bytes(_by_rows(uses), balances=first.role is Role.FILTER), first.tensor.dims
    assert rounded.scales
    if first.is_by_column:
        codes, spread = _by_columns(uses, rounded), (1, *dims[1:])
    else:
        kept = 1 if first.role is Role.FILTER else len(dims) - 1
        codes, spread = rounded.codes._replace(dims=dims), (*dims[:kept], *[1] * (len(dims) - kept))
    scales = rounded.scales._replace(dims=spread)

    def write(g: Rewriter, use: Use) -> Written:
        if use.role is Role.TABLE:
            return Written(
                readers.looked_up(g, use, rounded, codes if use.is_turned else None), True
            )
        return Written(readers.expanded(g, use, codes, scales), False)

    return Plan(rounded, write)


def as_multiplied_bytes(uses: list[Use], may_saturate: bool) -> Plan:
    """The products compute in integers. A table that they share lies as they want it."""
    if not _are_multiplied(uses) or all(use.role is Role.TABLE for use in uses):
        raise NoMatchError("no integer product reads it")
    rounded = to_bytes(_by_rows(uses), limits_pairs=may_saturate)
    by_columns = _by_columns(uses, rounded)

    def write(g: Rewriter, use: Use) -> Written:
        assert rounded.scales
        if use.role is Role.TABLE:
            return Written(readers.looked_up(g, use, rounded, by_columns), True)
        return Written(readers.times_bytes(g, use, by_columns, rounded.scales), True)

    return Plan(rounded, write)


def as_nibbles(uses: list[Use], is_decoder: bool) -> Plan:
    if not _are_multiplied(uses):
        raise NoMatchError("only products and tables take four bits")
    if len({use.role for use in uses}) > 1:
        raise NoMatchError("a table that also scores the result loses too much in four bits")
    rows, is_table = _by_rows(uses), uses[0].role is Role.TABLE
    if is_table and rows.element_count < LARGE_TABLE:
        raise NoMatchError("so small a table has little to gain")
    # With small blocks, x86 multiplies many rows a third slower than in float. A decoder has few
    # rows, and outliers among its inputs, which the kernel rounds by the same blocks.
    is_fast = not (is_table or is_decoder) and rows.dims[1] >= FAST_BLOCK
    rounded = to_nibbles(rows, FAST_BLOCK if is_fast else BLOCK)
    assert rounded.zeros
    zeros = readers.packed_zeros(rounded.zeros)

    def write(g: Rewriter, use: Use) -> Written:
        assert rounded.scales
        if use.role is Role.TABLE:
            return Written(readers.looked_up(g, use, rounded), True)
        return Written(readers.times_nibbles(g, use, rounded.codes, rounded.scales, zeros), True)

    return Plan(rounded, write)
