"""Kernels that run another operator's code, and so fail on a type that the build took from it.

A build compiles the lender's code whether it lists the lender or not, with all types unless the
config limits them. So a loan never adds an operator, only a type to a list that is there.

These are all the callers of code that `ORT_OP_KERNEL_ARG_ENABLED_TYPE_LIST` limits, but for
com.microsoft's Pad: it takes only float, and Pad always keeps int32, which is as wide. Every call
counts, although Transpose has short cuts for some permutations that need no type.
"""

import struct
from collections.abc import Callable, Iterator
from collections.abc import Set as AbstractSet
from typing import NamedTuple

from ort_convert.graph.model import Graph, Node
from ort_convert.graph.value_types import shape_of
from ort_convert.target.builds.kernel_types import (
    ALWAYS_KEPT,
    INPUT_0,
    MICROSOFT,
    OUTPUT_0,
    STANDARD,
    cpp_type,
)
from ort_convert.target.builds.operator_config import Operator, OperatorConfig, Position, TypeName

FIRST_WITH_ONE_AXIS = 13  # Before, Softmax and its kin flatten the axes from theirs on.
_SAME_WIDTH = (
    {"bool", "int8_t", "uint8_t"},
    {"BFloat16", "MLFloat16", "int16_t", "uint16_t"},
    {"float", "int32_t", "uint32_t"},
    {"double", "int64_t", "uint64_t"},
    {"std::string"},
)


class Lender(NamedTuple):
    operator: Operator
    position: Position
    only_copies: bool = True  # Then one type of a width serves for all.


TRANSPOSE, CONCAT, SLICE = (
    Lender(Operator(STANDARD, name), INPUT_0) for name in ("Transpose", "Concat", "Slice")
)
MULTINOMIAL = Lender(Operator(STANDARD, "Multinomial"), OUTPUT_0, only_copies=False)


class Loan(NamedTuple):
    lender: Lender
    type: str | None  # None where it is unknown: then all are needed.
    borrower: Operator

    def is_served_by(self, listed: AbstractSet[TypeName] | None) -> bool:
        """Given the lender's types in a config, which are None if it sets no limit."""
        if listed is None:
            return True
        operator, position, only_copies = self.lender
        alike = next((names for names in _SAME_WIDTH if self.type in names), set())
        serving = alike if only_copies else {self.type}
        return not serving.isdisjoint({*listed, *ALWAYS_KEPT.get((operator, position), ())})


def _first_input(node: Node, graph: Graph) -> list[str]:
    return list(node.inputs[:1])


def _first_output(node: Node, graph: Graph) -> list[str]:
    return list(node.outputs[:1])


def _over_inner_axis(node: Node, graph: Graph) -> list[str]:
    axis, rank = node.operation.get("axis", -1), _rank(node, graph)
    return [] if axis == -1 or (rank and axis == rank - 1) else _first_input(node, graph)


def _quantized_over_inner_axis(node: Node, graph: Graph) -> list[str]:
    opset = node.operation.get("opset")
    flattens = isinstance(opset, int) and opset < FIRST_WITH_ONE_AXIS
    return [] if flattens else _over_inner_axis(node, graph)


def _normalized_over_inner_axes(node: Node, graph: Graph) -> list[str]:
    default = (0, 1, 2, 3) if node.operation.get("across_channels") == 1 else (0, 2, 3)
    if rank := _rank(node, graph):
        axes = {axis % rank for axis in _ints(node, "axes") or default if -rank <= axis < rank}
        if axes == set(range(rank - len(axes), rank)):
            return []
    return _first_input(node, graph)


def _scanned_along_inner_axes(node: Node, graph: Graph) -> list[str]:
    # The scanned values come last, on both sides.
    pairs = (
        *zip(node.inputs[::-1], _ints(node, "scan_input_axes")[::-1], strict=False),
        *zip(node.outputs[::-1], _ints(node, "scan_output_axes")[::-1], strict=False),
    )
    return [name for name, axis in pairs if axis]


def _rank(node: Node, graph: Graph) -> int | None:
    shape = shape_of(graph.types.get(node.inputs[0])) if node.inputs else None
    return None if shape is None else len(shape)


def _ints(node: Node, attribute: str) -> tuple[int, ...]:
    data = node.operation.get(attribute)
    return struct.unpack_from(f"<{len(data) // 8}q", data) if isinstance(data, bytes) else ()


class _Borrowing(NamedTuple):
    lender: Lender
    values: Callable[[Node, Graph], list[str]]  # Those that a node passes to the lender's code.
    types: tuple[str | None, ...] = (None,)  # All that its kernels can pass.
    since_version: int = 1


_SOFTMAX = _Borrowing(TRANSPOSE, _over_inner_axis, ("float", "double"), FIRST_WITH_ONE_AXIS)
BORROWERS = {
    Operator(STANDARD, "Softmax"): _SOFTMAX,
    Operator(STANDARD, "LogSoftmax"): _SOFTMAX,
    Operator(STANDARD, "Hardmax"): _SOFTMAX._replace(types=("float",)),
    Operator(STANDARD, "Einsum"): _Borrowing(TRANSPOSE, _first_input, ("float", "double")),
    Operator(STANDARD, "MeanVarianceNormalization"): _Borrowing(
        TRANSPOSE, _normalized_over_inner_axes, ("float",)
    ),
    Operator(STANDARD, "Scan"): _Borrowing(TRANSPOSE, _scanned_along_inner_axes, since_version=9),
    Operator(MICROSOFT, "QLinearSoftmax"): _Borrowing(
        TRANSPOSE, _quantized_over_inner_axis, ("uint8_t",)
    ),
    Operator(STANDARD, "ConcatFromSequence"): _Borrowing(CONCAT, _first_output),
    Operator(STANDARD, "DynamicSlice"): _Borrowing(SLICE, _first_input),
    Operator(MICROSOFT, "Sampling"): _Borrowing(MULTINOMIAL, _first_output, ("int32_t",)),
}


def loans_of_node(operator: Operator, node: Node, graph: Graph) -> frozenset[Loan]:
    borrowing = BORROWERS.get(operator)
    if borrowing is None or node.operation.since_version < borrowing.since_version:
        return frozenset()
    types = (cpp_type(graph.types.get(name)) for name in borrowing.values(node, graph))
    return frozenset(Loan(borrowing.lender, _lent_as(name), operator) for name in types)


def loans_of_config(config: OperatorConfig) -> Iterator[Loan]:
    """What its build lends through operators that it does not list. It tells no node's axes."""
    for operator, (lender, _, possible, since_version) in BORROWERS.items():
        opsets = config.opsets.get(operator, ())
        if lender.operator in config.opsets or all(opset < since_version for opset in opsets):
            continue
        types: set[str | None] = {*possible}
        if listed := config.types.get(operator, {}).get(INPUT_0):
            types &= listed
        elif config.global_types is not None:
            types = {*config.global_types} if None in types else types & config.global_types
        yield from (Loan(lender, _lent_as(name), operator) for name in types)


def _lent_as(name: str | None) -> str | None:
    """The lenders' lists ignore float8 and packed types, and move them as bytes."""
    return name if name is None or any(name in names for names in _SAME_WIDTH) else "uint8_t"


def grant(config: OperatorConfig, loans: set[Loan]) -> None:
    """Widen the lenders' types as little as serves these loans."""
    for loan in sorted(loans, key=lambda loan: loan.type or ""):
        operator, position, _ = loan.lender
        listed = config.types.get(operator, {}).get(position)
        if listed is None or loan.is_served_by(listed):
            continue
        if loan.type is None:
            del config.types[operator]
        else:
            listed.add(loan.type)
