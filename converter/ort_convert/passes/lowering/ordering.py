"""List the nodes so that the runtime holds little memory at once."""

from functools import partial

from ort_convert.graph.model import Graph, Node
from ort_convert.graph.value_types import shape_of
from ort_convert.graph.walk import all_graphs, names_read
from ort_convert.target.execution import Sources, buffers, held_bytes, running_order, sources_of
from ort_convert.target.shapes.symbols import without_symbols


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
            is_constant = not deepest and constants.issuperset(names_read(node))
            constants.update(node.outputs if is_constant else ())
            depths[node] = 0 if is_constant else deepest + 1
        given = sorted(graph.nodes, key=lambda node: depths[node] > 0)
        by_depth = sorted(graph.nodes, key=depths.__getitem__)
        graph.nodes = min(given, by_depth, key=partial(_held, graph, sources))


def unname_token_sizes(root: Graph) -> None:
    """The runtime keeps a buffer for the next value of the same stored shape, layers later.

    A transformer would then hold the buffers of attention and of its wide layers all at once.
    """
    for graph in all_graphs(root):
        ends = {*graph.inputs, *graph.outputs}
        for name, found in graph.types.items():
            if name not in ends and isinstance((shape_of(found) or (None,))[-1], int):
                graph.types[name] = without_symbols(found)


def _held(graph: Graph, sources: Sources, nodes: list[Node]) -> tuple[int, int]:
    """The peak, and then the sum over all steps: with open sizes, the peak may lie elsewhere."""
    spans = buffers(running_order(nodes, sources), graph.outputs, graph.types)
    held = held_bytes(spans, graph.types, len(nodes))
    return max(held, default=0), sum(held)
