"""Sum up what a provider takes of a model, and why it leaves the rest."""

from ort_convert.graph.model import Model, Node
from ort_convert.graph.walk import all_nodes
from ort_convert.results import Partition, ProviderEstimate, Refusal
from ort_convert.target.facts import Provider
from ort_convert.target.operators.multiply_adds import count_work
from ort_convert.target.operators.releases import Releases
from ort_convert.target.providers.placement import Placement, conditions_of, place
from ort_convert.target.providers.remedies import NONE, CauseTree, RemedyFinder, flags_for
from ort_convert.target.providers.values import GraphValues


def estimate(model: Model, provider: Provider, release: Releases) -> ProviderEstimate:
    """The model must be as an ORT file holds it."""
    values = GraphValues(model)
    placement = place(values, conditions_of(provider, release))
    work = count_work(model.graph).by_node
    partitions = tuple(
        Partition(len(nodes), sum(work.get(node, 0) for node in nodes))
        for nodes in placement.partitions
    )
    total = sum(work.values())
    return ProviderEstimate(
        name=provider.name,
        node_count=len(all_nodes(model.graph)),
        supported_node_count=sum(part.node_count for part in partitions),
        multiply_add_share=sum(p.multiply_adds for p in partitions) / total if total else None,
        partitions=partitions,
        refusals=_refusals(placement, RemedyFinder(values), work),
    )


def partition_numbers(model: Model, provider: Provider, release: Releases) -> dict[Node, int]:
    """Map each node that the provider takes to the number of its partition, from 1."""
    partitions = place(GraphValues(model), conditions_of(provider, release)).partitions
    return {node: number for number, nodes in enumerate(partitions, 1) for node in nodes}


def _refusals(
    placement: Placement, remedies: RemedyFinder, work: dict[Node, int]
) -> tuple[Refusal, ...]:
    """Group the refused nodes by their operator, their reason, and whether flags would help."""
    groups: dict[tuple[str, str, str, bool], dict[Node, CauseTree]] = {}
    for node, reason in placement.reasons.items():
        found, text = remedies.of(reason), reason.text
        if reason.kind == "shape" and found is None:
            text += " that depends on the data"
        op_type = placement.leaders.get(node, node).operation.op_type
        key = (op_type, reason.kind, text, found not in (None, NONE))
        groups.setdefault(key, {})[node] = found or NONE
    refusals = (
        Refusal(
            *key[:3],
            remedy=" ".join(flags_for(nodes.values())) or None,
            node_count=len(nodes),
            multiply_adds=sum(work.get(node, 0) for node in nodes),
            first_node=next(node.name or next(iter(node.outputs), "") for node in nodes),
        )
        for key, nodes in groups.items()
    )
    return tuple(
        sorted(refusals, key=lambda r: (-r.multiply_adds, -r.node_count, r.op_type, r.reason))
    )
