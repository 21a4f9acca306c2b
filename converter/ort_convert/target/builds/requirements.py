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
from ort_convert.target.builds.operator_config import (
    Operator,
    OperatorConfig,
    Position,
    TypeName,
    Types,
)
from ort_convert.target.builds.replay import replayed_nodes


class NeededWhen(Enum):
    ALWAYS = auto()
    REPLAYED = auto()
    REPLAYED_WITHOUT_NHWC = auto()


class KernelNeed(NamedTuple):
    """A kernel. A type is None where it is unknown or has no name: then all are needed."""

    operator: Operator
    opset: int
    types: tuple[tuple[Position, TypeName | None], ...]
    when: NeededWhen = NeededWhen.ALWAYS
    loans: frozenset[Loan] = frozenset()


def needs_of(model: Model) -> set[KernelNeed]:
    """Of a model as an ORT file holds it. A saved fusion may or may not be replayed."""
    needs = set()
    for graph in all_graphs(model.graph):
        needs |= {need_of(node, graph, NeededWhen.ALWAYS) for node in graph.nodes}
        needs |= {
            need_of(
                node, graph, NeededWhen.REPLAYED_WITHOUT_NHWC if is_moved else NeededWhen.REPLAYED
            )
            for node, is_moved in replayed_nodes(graph, model.opsets.get("", 0))
        }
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
    """For configs, and the needs of models. One may borrow from a kernel that another limits."""
    configs: list[OperatorConfig] = []
    loans: set[Loan] = set()
    for one in inputs:
        if isinstance(one, OperatorConfig):
            configs.append(one)
            loans.update(loans_of_config(one))
        else:
            configs.append(_config_for(one))
            loans.update(loan for need in one for loan in need.loans)
    merged = _merge(configs)
    grant(merged, loans)
    return merged


def _config_for(needs: set[KernelNeed]) -> OperatorConfig:
    config = OperatorConfig()
    for need in needs:
        config.add(need.operator, {need.opset}, _recorded_types(need))
    return config


def _recorded_types(need: KernelNeed) -> Types | None:
    """None where the official tools have no name for a type, so that the build keeps them all."""
    unwritten = {None, *PACKED_TYPES.values()}
    if need.operator not in RECORDED or any(name in unwritten for _, name in need.types):
        return None
    return {position: {name} for position, name in need.types}


def _merge(configs: list[OperatorConfig]) -> OperatorConfig:
    """A config that keeps all that any of these keeps."""
    merged = OperatorConfig()
    merged.keeps_all_operators = any(config.keeps_all_operators for config in configs)
    for config in configs:
        for operator, opsets in config.opsets.items():
            merged.add(operator, opsets, config.types.get(operator))
    if any(config.global_types is not None for config in configs):
        merged.global_types = _common_limit(configs)
        merged.types.clear()  # The build takes one kind of limit or the other.
    elif merged.keeps_all_operators:
        merged.types.clear()
    return merged


def _common_limit(configs: list[OperatorConfig]) -> set[str] | None:
    allowed: set[str] = set()
    for config in configs:
        if config.global_types is None:
            return None  # It relies on all types of some operators, which a global list would cut.
        allowed |= config.global_types
    return allowed
