"""What a main graph computes from what."""

from collections.abc import Callable, Collection, Iterable

from ort_convert.examining.verifying.steering import draws
from ort_convert.graph.model import Graph, Node
from ort_convert.graph.walk import all_graphs, names_read, sorted_nodes

WIDENED = "/float32"  # Our suffix for a float16 value that is computed in float32.


class Flow:
    """The nodes that depend on the inputs or on chance, in running order."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.varying = set(graph.inputs) - set(graph.constant_names)
        for node in sorted_nodes(graph, (), "", lambda problem: None):
            if any(map(draws, with_inner(node))) or not self.varying.isdisjoint(names_read(node)):
                self.nodes.append(node)
                self.varying.update(filter(None, node.outputs))
        self.makers = {name: node for node in self.nodes for name in node.outputs if name}
        self._places = {node: place for place, node in enumerate(self.nodes)}

    def part_before(self, names: Iterable[str], ends: Collection[str] = ()) -> list[Node]:
        """The nodes that compute these values from those among `ends`."""
        found: set[Node] = set()
        pending = list(names)
        while pending:
            node = self.makers.get(pending.pop())
            if node and node not in found:
                found.add(node)
                if node.operation.label not in ("Shape", "Size"):
                    pending += (name for name in names_read(node) if name not in ends)
        return sorted(found, key=self._places.__getitem__)

    def values_after(self, is_start: Callable[[Node], bool]) -> set[str]:
        """All that such nodes make, and all that is computed from it."""
        found: set[str] = set()
        for node in self.nodes:
            if any(map(is_start, with_inner(node))) or not found.isdisjoint(names_read(node)):
                found.update(filter(None, node.outputs))
        return found


def with_inner(node: Node) -> list[Node]:
    """A node, and those of its subgraphs at any depth."""
    graphs = (graph for body in node.operation.subgraphs for graph in all_graphs(body.value))
    return [node, *(inner for graph in graphs for inner in graph.nodes)]


def name_of(node: Node) -> str:
    return node.name or node.outputs[0].removesuffix(WIDENED)
