"""List the nodes so that the runtime holds little memory at once."""

from collections.abc import Sequence
from functools import partial

from ort_convert.graph.model import Graph, Node
from ort_convert.graph.walk import all_graphs, names_read
from ort_convert.target.execution import Sources, buffers, byte_count, running_order, sources_of

OPEN_SIZE = 64  # Two orders are compared as if each open size were this.


def order_for_memory(root: Graph) -> None:
    """The runtime computes a node's last-listed input first, and holds it during the others.

    Work on constants is listed first, so it runs just before its reader: one weight is expanded at
    a time. Listing the rest by depth puts short branches off likewise, which mostly holds less.
    """
    graphs = all_graphs(root)
    constants = {""}.union(*(graph.constant_names for graph in graphs))
    for graph in graphs:
        sources = sources_of(graph.nodes)
        depths: dict[Node, int] = {}
        for node in graph.nodes:
            deepest = max(map(depths.__getitem__, sources[node]), default=0)
            if not deepest and constants.issuperset(names_read(node)):
                constants.update(node.outputs)
                depths[node] = 0
            else:
                depths[node] = deepest + 1
        given = sorted(graph.nodes, key=lambda node: depths[node] > 0)
        by_depth = sorted(graph.nodes, key=depths.__getitem__)
        peak = partial(_peak, graph, sources)
        graph.nodes = given if given == by_depth else min(given, by_depth, key=peak)


def _peak(graph: Graph, sources: Sources, nodes: Sequence[Node]) -> int:
    held = peak = 0
    for allocated, freed in buffers(running_order(nodes, sources), graph.outputs, graph.types):
        held += sum(byte_count(graph.types.get(name), OPEN_SIZE) for name in allocated)
        peak = max(peak, held)
        held -= sum(byte_count(graph.types.get(name), OPEN_SIZE) for name in freed)
    return peak
