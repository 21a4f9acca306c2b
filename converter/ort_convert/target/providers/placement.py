"""Give each node of a typed model its partition, or the reason why it has none."""

from collections.abc import Container, Mapping
from copy import copy
from functools import cache
from pkgutil import resolve_name
from typing import NamedTuple

from ort_convert.graph.model import FIRST_IR_WITH_FREE_INITIALIZERS, Graph, Model, Node
from ort_convert.graph.walk import all_graphs
from ort_convert.target.facts import Provider
from ort_convert.target.operators.releases import NEWEST_RELEASE, Releases
from ort_convert.target.providers.conditions import (
    OfferedNode,
    ProviderConditions,
    RefusalReason,
    RefusedError,
)
from ort_convert.target.providers.partitions import partition
from ort_convert.target.providers.units import NodeUnit, single_units
from ort_convert.target.providers.values import GraphValues


class Placement(NamedTuple):
    partitions: list[list[Node]]
    reasons: dict[Node, RefusalReason]
    leaders: dict[Node, Node]  # Maps each node of the main graph to the main node of its unit.


@cache
def conditions_of(provider: Provider, release: Releases = NEWEST_RELEASE) -> ProviderConditions:
    found: ProviderConditions = resolve_name(f"{__package__}.{provider.conditions}")(release)
    return found


def place(values: GraphValues, conditions: ProviderConditions) -> Placement:
    units, left = conditions.units(values), conditions.left_to_the_cpu(values)
    verdicts = {unit: _judge(unit, values, conditions) for unit in units}

    def takes(unit: NodeUnit, made: Container[str]) -> bool:
        if verdicts[unit]:
            return False
        if unit.node in left:
            verdicts[unit] = RefusalReason("it comes after a NonMaxSuppression")
        elif not all(name in made for name in conditions.needed_nearby(values, unit)):
            verdicts[unit] = RefusalReason("its uint8 input must be made in its partition")
        return not verdicts[unit]

    partitions = []
    for members in partition(units, takes):
        nodes = [node for unit in members for node in unit.nodes]
        if fault := conditions.fault_of_partition(values, nodes):
            for unit in members:
                verdicts[unit] = RefusalReason(fault, unit.output.name)
        else:
            partitions.append(nodes)
    reasons = {node: reason for unit, reason in verdicts.items() if reason for node in unit.nodes}
    for graph in all_graphs(values.graph)[1:]:
        inner = copy(graph)
        inner.types = values.graph.types | graph.types
        taken = taken_of(inner, {}, conditions) if conditions.enters_subgraphs else set()
        partitions += [[node for node in graph.nodes if node in taken]] * bool(taken)
        text = "it has no kernel" if conditions.enters_subgraphs else "it is in a subgraph"
        reasons |= {node: RefusalReason(text) for node in graph.nodes if node not in taken}
    return Placement(partitions, reasons, {n: unit.node for unit in units for n in unit.nodes})


def taken_of(
    excerpt: Graph, makers: Mapping[str, Node], conditions: ProviderConditions
) -> set[Node]:
    """Judge single nodes while their graph is being rewritten. `makers` make their inputs."""
    values = GraphValues(Model(excerpt, {}, FIRST_IR_WITH_FREE_INITIALIZERS))
    values.makers |= makers
    return {unit.node for unit in single_units(values) if not _judge(unit, values, conditions)}


def _judge(
    unit: NodeUnit, values: GraphValues, conditions: ProviderConditions
) -> RefusalReason | None:
    if unit.node.operation.label not in conditions.operators:
        return RefusalReason("the provider lacks the operator", kind="operator")
    try:
        conditions.check(OfferedNode(unit, values, conditions.release))
    except RefusedError as refusal:
        return RefusalReason(*refusal.args)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        # Nothing has proved that the shapes in an ORT file fit its nodes.
        return RefusalReason("its inputs do not fit the operator")
    return None
