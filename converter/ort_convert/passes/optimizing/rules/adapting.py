"""Write what a provider or a reduced build refuses in operators that it takes."""

from contextlib import suppress

from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.backends import Backend
from ort_convert.passes.optimizing.matching import is_in_group
from ort_convert.passes.optimizing.rule import Rewriter, Stage, rule
from ort_convert.passes.optimizing.spellings import SPELLINGS
from ort_convert.passes.rewriting.links import FEW_INPUTS
from ort_convert.passes.rewriting.reasons import NotExpressibleError
from ort_convert.target.operators.multiply_adds import RULES as COUNTED

MOST_NEIGHBOURS = 16


@rule(*SPELLINGS, stage=Stage.ADAPT)
def spell_for_the_build(g: Rewriter, node: Node) -> bool:
    """An operator that `--build-config` lacks  →  an equivalent in kernels that it has."""
    build = g.policy.build
    return build is not None and not build.takes(g, [node]) and _respell(g, node, [build])


@rule(*SPELLINGS, stage=Stage.ADAPT)
def spell_layer_for_the_provider(g: Rewriter, node: Node) -> bool:
    """A Conv or a product that `--provider` refuses  →  the same in a shape that it takes."""
    return node.operation.label in COUNTED and _respell(g, node, _refusing(g, node))


@rule(*SPELLINGS, stage=Stage.ADAPT)
def spell_for_the_provider(g: Rewriter, node: Node) -> bool:
    """Another node that `--provider` refuses, beside one that it takes  →  an equivalent.

    With no such neighbour, the equivalent would be a partition of its own.
    """
    graph, backends = g.graph, _refusing(g, node)
    if not backends or node.operation.label in COUNTED:
        return False
    readers = graph.consumers(node.outputs[0])[:MOST_NEIGHBOURS]
    makers = filter(None, map(graph.producer, node.inputs[:MOST_NEIGHBOURS]))
    neighbours = [*makers, *readers]
    # Judging a wide node for each of its values would take quadratic time, so it counts as taken.
    is_beside = any(len(n.inputs) + len(n.outputs) > FEW_INPUTS for n in neighbours)
    return (is_beside or bool(backends[0].takes(g, neighbours))) and _respell(g, node, backends)


def _refusing(g: Rewriter, node: Node) -> list[Backend]:
    """The provider and the build, if the provider refuses the node. A QDQ group stays whole."""
    if not g.target.provider or is_in_group(g.graph, node):
        return []
    provider = g.policy.providers[0]
    return [] if provider.takes(g, [node]) else [provider, *filter(None, [g.policy.build])]


def _respell(g: Rewriter, node: Node, backends: list[Backend]) -> bool:
    for write, is_exact in SPELLINGS[node.operation.label] if backends else ():
        with suppress(NotExpressibleError):
            written = write(g, node, node.inputs[0])
            results = [written] if isinstance(written, str) else written
            added = g.unfolded(g.drafted_for(set(results)))
            if all(len(backend.takes(g, added)) == len(added) for backend in backends):
                g.is_exact, g.is_required = is_exact, True  # The backends have agreed already.
                return g.replace(*results)
    return False
