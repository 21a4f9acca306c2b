"""What a reduced build must keep for a model, and for several configs together."""

from enum import Enum, auto
from typing import NamedTuple

from ort_convert.graph.model import Graph, Model, Node
from ort_convert.graph.walk import all_graphs
from ort_convert.target.builds.borrowing import Loan, grant, loans_of_config, loans_of_node
from ort_convert.target.builds.kernel_types import (
    AS_FLOAT,
    AS_PAIR,
    PACKED_TYPES,
    RECORDED,
    REGISTERED_AS,
    STANDARD,
    TRIPLE,
    cpp_type,
    limited_by,
)
from ort_convert.target.builds.operator_config import Operator, OperatorConfig, Position, TypeName
from ort_convert.target.builds.replay import replayed_nodes


class NeededWhen(Enum):
    ALWAYS = auto()
    REPLAYED = auto()
    REPLAYED_WITHOUT_NHWC = auto()


class KernelNeed(NamedTuple):
    """A kernel that a build must keep. A type that is unknown or has no name is None: any type."""

    operator: Operator
    opset: int
    types: tuple[tuple[Position, TypeName | None], ...]
    when: NeededWhen = NeededWhen.ALWAYS
    loans: frozenset[Loan] = frozenset()


def needs_of(model: Model) -> set[KernelNeed]:
    """The model must be as an ORT file holds it. A saved fusion may or may not be replayed."""
    needs = set()
    for graph in all_graphs(model.graph):
        needs |= {need_of(node, graph, NeededWhen.ALWAYS) for node in graph.nodes}
        for node, is_moved in replayed_nodes(graph, model.opsets.get("", 0)).items():
            when = NeededWhen.REPLAYED_WITHOUT_NHWC if is_moved else NeededWhen.REPLAYED
            needs.add(need_of(node, graph, when))
    return needs


def need_of(node: Node, graph: Graph, when: NeededWhen) -> KernelNeed:
    operation = node.operation
    operator = Operator(operation.domain or STANDARD, operation.op_type)

    def type_at(side: str, index: int) -> str | None:
        values = node.outputs if side == "outputs" else node.inputs
        name = cpp_type(graph.types.get(values[index])) if index < len(values) else None
        return name and REGISTERED_AS.get(operator, {}).get(name, name)

    types: dict[Position, TypeName | None] = {}
    for position in limited_by(operator, operation.since_version):
        side, index = position
        if position in (AS_FLOAT, AS_PAIR):
            types[position] = index
        elif position == TRIPLE:
            indices, depth, values = (type_at("inputs", at) for at in range(3))
            types[position] = (indices, values, depth) if indices and values and depth else None
        # The first Slice has attributes where later ones have inputs.
        elif when != NeededWhen.ALWAYS or side == "outputs" or int(index) < len(node.inputs):
            types[position] = type_at(side, int(index))
    # Replayed nodes borrow only from Transpose, which keeps all types in a build that replays.
    loans = loans_of_node(operator, node, graph) if when == NeededWhen.ALWAYS else frozenset()
    return KernelNeed(operator, operation.since_version, tuple(types.items()), when, loans)


def config_for_all(inputs: list[OperatorConfig | set[KernelNeed]]) -> OperatorConfig:
    """Merge configs and the needs of models. One may borrow from a kernel that another limits."""
    configs = [one if isinstance(one, OperatorConfig) else _config_for(one) for one in inputs]
    loans: set[Loan] = set()
    for one in inputs:
        if isinstance(one, OperatorConfig):
            loans.update(loans_of_config(one))
        else:
            loans.update(loan for need in one for loan in need.loans)
    merged = _merge(configs)
    grant(merged, loans)
    return merged


def _config_for(needs: set[KernelNeed]) -> OperatorConfig:
    config = OperatorConfig()
    for operator, opset, types, *_ in needs:
        # If the official tools have no name for a type, the build has to keep all types.
        has_names = all(name and name not in PACKED_TYPES.values() for _, name in types)
        limits = {position: {name} for position, name in types}
        config.add(operator, {opset}, limits if has_names and operator in RECORDED else None)
    return config


def _merge(configs: list[OperatorConfig]) -> OperatorConfig:
    """A config that keeps all that any of these keeps."""
    merged = OperatorConfig()
    merged.keeps_all_operators = any(config.keeps_all_operators for config in configs)
    for config in configs:
        for operator, opsets in config.opsets.items():
            merged.add(operator, opsets, config.types.get(operator))
    limits = [config.global_types for config in configs if config.global_types is not None]
    # A config without a global list relies on all types of some operators, which one would cut.
    if limits and len(limits) == len(configs):
        merged.global_types = set().union(*limits)
    if limits or merged.keeps_all_operators:
        merged.types.clear()  # The build takes one kind of limit or the other.
    return merged
