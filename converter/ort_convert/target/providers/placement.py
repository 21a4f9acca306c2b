"""Decide, for each node of a typed model, on its partition or the reason why it has none."""

import json
from collections.abc import Callable, Container
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ort_convert.graph.model import Node
from ort_convert.graph.walk import all_graphs
from ort_convert.target.operators.releases import NEWEST_RELEASE, Releases
from ort_convert.target.providers import coreml, nnapi
from ort_convert.target.providers.history import has_reached, operators_at
from ort_convert.target.providers.partitions import partition
from ort_convert.target.providers.site import Check, Reason, RefusedError, Site
from ort_convert.target.providers.units import Unit, quantized_units, single_units
from ort_convert.target.providers.values import Values


class Provider(NamedTuple):
    operators: frozenset[str]
    check: Check = lambda site: None
    units: Callable[[Values], list[Unit]] = single_units
    needed_nearby: Callable[[Values, Unit], list[str]] = lambda values, unit: []
    left_to_the_cpu: Callable[[Values], set[Node]] = lambda values: set()
    fault_of_partition: Callable[[Values, list[Node]], str] = lambda values, nodes: ""
    takes_float16: bool = False
    release: Releases = NEWEST_RELEASE


class Placement(NamedTuple):
    partitions: list[list[Node]]
    reasons: dict[Node, Reason]
    leaders: dict[Node, Node]  # For each node of the main graph, the main node of its unit.


@cache
def listed() -> dict[str, Any]:
    """The wheel's operators for each provider, and its release."""
    return dict(json.loads(Path(__file__).with_name("operators.json").read_bytes()))


def provider_named(name: str, release: Releases = NEWEST_RELEASE) -> Provider:
    if name in ("coreml", "coreml-neuralnetwork"):
        is_program = name == "coreml"
        unlisted = coreml.UNLISTED_IN_PROGRAMS if is_program else coreml.UNLISTED_IN_NETWORKS
        found = Provider(
            _operators(name, unlisted, release),
            coreml.check_program if is_program else coreml.check_network,
            takes_float16=is_program,
            release=release,
        )
        if has_reached(release, "1.27"):
            return found._replace(fault_of_partition=coreml.fault_of_partition)
        return found
    if name == "nnapi":
        return Provider(
            _operators(name, nnapi.UNLISTED, release),
            nnapi.check,
            quantized_units,
            nnapi.needed_nearby,
            nnapi.left_to_the_cpu,
            nnapi.fault_of_partition,
            release=release,
        )
    raise ValueError(f"provider is 'coreml', 'coreml-neuralnetwork', 'nnapi' or None, not {name!r}")


def place(values: Values, provider: Provider) -> Placement:
    units, left = provider.units(values), provider.left_to_the_cpu(values)
    verdicts = {unit: judge(Site(unit, values, provider.release), provider) for unit in units}

    def takes(unit: Unit, made: Container[str]) -> bool:
        if verdicts[unit]:
            return False
        if unit.node in left:
            verdicts[unit] = Reason("condition", "it comes after a NonMaxSuppression")
        elif not all(name in made for name in provider.needed_nearby(values, unit)):
            verdicts[unit] = Reason("condition", "its uint8 input must be made in its partition")
        return not verdicts[unit]

    partitions = []
    for members in partition(units, takes):
        nodes = [node for unit in members for node in unit.nodes]
        if fault := provider.fault_of_partition(values, nodes):
            for unit in members:
                verdicts[unit] = Reason("condition", fault, unit.output.name)
        else:
            partitions.append(nodes)
    reasons = {node: reason for unit, reason in verdicts.items() if reason for node in unit.nodes}
    for graph in all_graphs(values.graph)[1:]:
        reasons |= dict.fromkeys(graph.nodes, Reason("condition", "it is in a subgraph"))
    return Placement(partitions, reasons, {n: unit.node for unit in units for n in unit.nodes})


def _operators(name: str, unlisted: tuple[str, ...], release: Releases) -> frozenset[str]:
    return operators_at(release, name, frozenset([*listed()[name], *unlisted]))


def judge(site: Site, provider: Provider) -> Reason | None:
    if site.operation.label not in provider.operators:
        return Reason("operator", "the provider lacks the operator")
    try:
        provider.check(site)
    except RefusedError as refusal:
        return refusal.reason
    except (ArithmeticError, LookupError, TypeError, ValueError):
        # Nothing has proved that the shapes in an ORT file fit its nodes.
        return Reason("condition", "its inputs do not fit the operator")
    return None
