"""Kernels that run another operator's code, and so fail on a type that the build took from it.

A build compiles the lender's code whether it lists the lender or not, with all types unless the
config limits them. So a loan never adds an operator, only a type to a list that is there.

These are all the callers of code that `ORT_OP_KERNEL_ARG_ENABLED_TYPE_LIST` limits, but for
com.microsoft's Pad: it takes only float, and Pad always keeps int32, which is as wide. Every call
counts, although Transpose has short cuts for some permutations that need no type.
"""

from collections.abc import Callable, Iterator
from collections.abc import Set as AbstractSet
from typing import NamedTuple

from ort_convert.graph.model import Graph, Node
from ort_convert.target.builds.kernel_types import (
    ALWAYS_KEPT,
    INPUT_0,
    MICROSOFT,
    OUTPUT_0,
    STANDARD,
    cpp_type,
)
from ort_convert.target.builds.operator_config import Operator, OperatorConfig, Position, TypeName
from ort_convert.target.operators.typed_node import TypedNode, Types

FIRST_WITH_ONE_AXIS = 13  # An older Softmax flattens all axes from `axis` on.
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
    only_copies: bool = True  # If so, one type serves for all of its width.


TRANSPOSE, CONCAT, SLICE = (
    Lender(Operator(STANDARD, name), INPUT_0) for name in ("Transpose", "Concat", "Slice")
)
MULTINOMIAL = Lender(Operator(STANDARD, "Multinomial"), OUTPUT_0, only_copies=False)


class Loan(NamedTuple):
    lender: Lender
    type: str | None  # An unknown type is None, and needs all types.
    borrower: Operator

    def is_served_by(self, listed: AbstractSet[TypeName] | None) -> bool:
        """`listed` has the lender's types in a config, or is None if that sets no limit."""
        if listed is None:
            return True
        operator, position, only_copies = self.lender
        alike = next((names for names in _SAME_WIDTH if self.type in names), set())
        serving = alike if only_copies else {self.type}
        return not serving.isdisjoint({*listed, *ALWAYS_KEPT.get((operator, position), ())})


def _first_output(node: TypedNode, outputs: Types) -> Types:
    return outputs[:1]


def _over_inner_axis(node: TypedNode, outputs: Types) -> Types:
    is_last = node.get("axis", -1) in (-1, (node.rank(0) or 0) - 1)
    return [] if is_last else node.inputs[:1]


def _quantized_over_inner_axis(node: TypedNode, outputs: Types) -> Types:
    opset = node.get("opset")
    flattens = isinstance(opset, int) and opset < FIRST_WITH_ONE_AXIS
    return [] if flattens else _over_inner_axis(node, outputs)


def _normalized_over_inner_axes(node: TypedNode, outputs: Types) -> Types:
    default = (0, 1, 2, 3) if node.get("across_channels") == 1 else (0, 2, 3)
    if rank := node.rank(0):
        axes = {axis % rank for axis in node.ints("axes") or default if -rank <= axis < rank}
        if axes == set(range(rank - len(axes), rank)):
            return []
    return node.inputs[:1]


def _scanned_along_inner_axes(node: TypedNode, outputs: Types) -> Types:
    # The scanned values come last, on both sides.
    pairs = (
        *zip(node.inputs[::-1], node.ints("scan_input_axes")[::-1], strict=False),
        *zip(outputs[::-1], node.ints("scan_output_axes")[::-1], strict=False),
    )
    return [found for found, axis in pairs if axis]


class _Borrowing(NamedTuple):
    lender: Lender
    # This picks the values that the lender's code gets: by default, the first input.
    passed: Callable[[TypedNode, Types], Types] = lambda node, _: node.inputs[:1]
    types: tuple[str | None, ...] = (None,)  # The types that the borrower's kernels can pass.
    since_version: int = 1


_SOFTMAX = _Borrowing(TRANSPOSE, _over_inner_axis, ("float", "double"), FIRST_WITH_ONE_AXIS)
BORROWERS = {
    Operator(STANDARD, "Softmax"): _SOFTMAX,
    Operator(STANDARD, "LogSoftmax"): _SOFTMAX,
    Operator(STANDARD, "Hardmax"): _SOFTMAX._replace(types=("float",)),
    Operator(STANDARD, "Einsum"): _Borrowing(TRANSPOSE, types=("float", "double")),
    Operator(STANDARD, "MeanVarianceNormalization"): _Borrowing(
        TRANSPOSE, _normalized_over_inner_axes, ("float",)
    ),
    Operator(STANDARD, "Scan"): _Borrowing(TRANSPOSE, _scanned_along_inner_axes, since_version=9),
    Operator(MICROSOFT, "QLinearSoftmax"): _Borrowing(
        TRANSPOSE, _quantized_over_inner_axis, ("uint8_t",)
    ),
    Operator(STANDARD, "ConcatFromSequence"): _Borrowing(CONCAT, _first_output),
    Operator(STANDARD, "DynamicSlice"): _Borrowing(SLICE),
    Operator(MICROSOFT, "Sampling"): _Borrowing(MULTINOMIAL, _first_output, ("int32_t",)),
}


def loans_of_node(operator: Operator, node: Node, graph: Graph) -> frozenset[Loan]:
    borrowing = BORROWERS.get(operator)
    if borrowing is None or node.operation.since_version < borrowing.since_version:
        return frozenset()
    typed = TypedNode.of(node.operation, node.inputs, graph.types.get)
    types = map(cpp_type, borrowing.passed(typed, list(map(graph.types.get, node.outputs))))
    return frozenset(Loan(borrowing.lender, _lent_as(name), operator) for name in types)


def loans_of_config(config: OperatorConfig) -> Iterator[Loan]:
    """Assume every loan from an operator that the config omits, since it tells no node's axes."""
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
