"""Put the casts around float16 nodes in a form that the runtime can optimise once more.

A file holds the casts as the runtime's last pass left them, and its optimiser mishandles those.
"""

from collections.abc import Callable

from ort_convert.graph import walk
from ort_convert.graph.elements import FLOAT16
from ort_convert.graph.model import Graph, Node
from ort_convert.graph.walk import FreshNames

RUNTIME_PREFIX = "InsertedPrecisionFreeCast_"


def settle_casts(root: Graph) -> None:
    fresh_name = FreshNames(root)
    graphs = walk.all_graphs(root)
    # The runtime gives these names without looking whether a value has them already.
    inner = set().union(*map(walk.defined_names, graphs)) - {*root.inputs, *root.outputs}
    taken = sorted(name for name in inner if name.startswith(RUNTIME_PREFIX))
    if names := {n: fresh_name(n.replace(RUNTIME_PREFIX, "") + "/float32") for n in taken}:
        for graph in graphs:
            _rename(graph, names)
    if len(graphs) > 1:
        _cast_where_read(root, {}, fresh_name)


def _rename(graph: Graph, names: dict[str, str]) -> None:
    """Rename values in place, in this graph but not in its subgraphs."""
    holders: list[Graph | Node] = [graph, *graph.nodes]
    for holder in holders:
        holder.inputs = [names.get(name, name) for name in holder.inputs]
        holder.outputs = [names.get(name, name) for name in holder.outputs]
    graph.types = {names.get(name, name): found for name, found in graph.types.items()}
    graph.initializers = [t._replace(name=names.get(t.name, t.name)) for t in graph.initializers]


def _cast_where_read(
    graph: Graph, outer: dict[str, Node], fresh_name: Callable[[str], str]
) -> None:
    """Let each subgraph cast to float16 for itself. `outer` has such casts by their results.

    Once the runtime has dropped a node such as Dropout from between two casts, it cancels them,
    and forgets the subgraphs that read the second one.
    """
    defined = walk.defined_names(graph)
    outer = {name: cast for name, cast in outer.items() if defined.isdisjoint((name, *cast.inputs))}
    names: dict[str, str] = {}
    copies: list[Node] = []
    for name in [*(name for node in graph.nodes for name in node.inputs), *graph.outputs]:
        chain = []
        while name in outer and name not in names:
            names[name] = fresh_name(name)
            chain.append(Node(outer[name].operation, outer[name].inputs, [name]))
            (name,) = outer[name].inputs
        copies += reversed(chain)

    made = {name for node in graph.nodes for name in node.outputs}
    captured = {name for node in graph.nodes for name in walk.captured_names(node.operation)}
    own = {
        node.outputs[0]: Node(node.operation, node.inputs, node.outputs)
        for node in graph.nodes
        if _is_cast_to_half(node) and (node.inputs[0] in made or node.inputs[0] in outer)
    }
    for node in graph.nodes:
        for attribute in node.operation.subgraphs:
            _cast_where_read(attribute.value, outer | own, fresh_name)
    graph.nodes = copies + graph.nodes
    _rename(graph, names)
    unread = (captured & own.keys()) - walk.needed_names(graph)
    graph.nodes = [node for node in graph.nodes if unread.isdisjoint(node.outputs)]


def _is_cast_to_half(node: Node) -> bool:
    is_cast = node.operation.label == "Cast" and len(node.inputs) == len(node.outputs) == 1
    return is_cast and node.operation.get("to") == FLOAT16
