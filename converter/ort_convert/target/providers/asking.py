"""Ask a provider about single nodes, while their graph is being rewritten."""

from collections.abc import Mapping

from ort_convert.graph.model import FIRST_IR_WITH_FREE_INITIALIZERS, Graph, Model, Node
from ort_convert.target.providers.conditions import OfferedNode, ProviderConditions
from ort_convert.target.providers.placement import judge
from ort_convert.target.providers.units import single_units
from ort_convert.target.providers.values import GraphValues


def taken_of(
    excerpt: Graph, makers: Mapping[str, Node], conditions: ProviderConditions
) -> set[Node]:
    """Of an excerpt's nodes, those that meet the conditions. `makers` make its inputs."""
    values = GraphValues(Model(excerpt, {}, FIRST_IR_WITH_FREE_INITIALIZERS))
    values.makers |= makers
    units = single_units(values)
    return {
        u.node for u in units if not judge(OfferedNode(u, values, conditions.release), conditions)
    }
