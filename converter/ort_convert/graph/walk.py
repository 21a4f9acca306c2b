"""Walks over graphs that every layer needs: nesting, captured values, order and names."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

from ort_convert.errors import (
    InvalidModelError,
    Reporter,
    attribute_place,
    item_place,
    join_places,
    quote,
)
from ort_convert.graph.model import (
    Attribute,
    Graph,
    Kind,
    Node,
    OnnxGraph,
    Operation,
    SparseTensor,
    Tensor,
)

G = TypeVar("G", bound=Graph)


def node_place(graph_place: str, node: Node) -> str:
    return join_places(graph_place, item_place("graph.node", node.index, node.name))


def subgraph_place(graph_place: str, node: Node, attribute: Attribute) -> str:
    return join_places(node_place(graph_place, node), attribute_place(attribute.name))


def initializer_place(graph_place: str, graph: Graph, index: int) -> str:
    """The index counts the dense initializers, then the sparse ones."""
    if index < len(graph.initializers):
        item = item_place("graph.initializer", index, graph.initializers[index].name)
    else:
        index -= len(graph.initializers)
        item = item_place("graph.sparse_initializer", index, graph.sparse_initializers[index].name)
    return join_places(graph_place, item)


def placed_graphs(graph: G, place: str = "", depth: int = 0) -> Iterator[tuple[G, str, int]]:
    """A graph and all inside it, each with its place and its depth."""
    yield graph, place, depth
    for node in [node for node in graph.nodes if node.operation.subgraphs]:
        for attribute in node.operation.subgraphs:
            inner = subgraph_place(place, node, attribute)
            yield from placed_graphs(attribute.value, inner, depth + 1)


def all_graphs(graph: G) -> list[G]:
    """As `placed_graphs`, without the cost of spelling out each place."""
    graphs = [graph]
    for node in [node for node in graph.nodes if node.operation.subgraphs]:
        for attribute in node.operation.subgraphs:
            graphs += all_graphs(attribute.value)
    return graphs


def all_nodes(graph: Graph) -> list[Node]:
    return [node for inner in all_graphs(graph) for node in inner.nodes]


def all_operations(graph: Graph) -> list[Operation]:
    """Each distinct operation at any depth, in order of first use."""
    return list(dict.fromkeys(node.operation for node in all_nodes(graph)))


def attribute_tensors(operation: Operation) -> Iterator[Tensor]:
    for attribute in operation.attributes:
        value = attribute.value
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, SparseTensor):
            yield from (value.values, value.indices)
        elif attribute.kind == Kind.TENSORS and value:
            yield from value


def own_tensors(graph: Graph) -> Iterator[Tensor]:
    """The tensors of one graph, without its subgraphs: initializers, then attributes."""
    yield from graph.initializers
    for sparse in graph.sparse_initializers:
        yield from (sparse.values, sparse.indices)
    for operation in dict.fromkeys(node.operation for node in graph.nodes):
        yield from attribute_tensors(operation)


def defined_names(graph: Graph) -> set[str]:
    produced = (name for node in graph.nodes for name in node.outputs)
    return {*graph.inputs, *graph.constant_names, *produced}


def needed_names(graph: Graph) -> set[str]:
    """The graph's inputs and outputs, and all that its nodes read."""
    return {*graph.inputs, *graph.outputs}.union(*map(names_read, graph.nodes))


def outer_names(graph: Graph) -> list[str]:
    """The values that a graph reads, at any depth, without defining them. Sorted."""
    read = set(graph.outputs).union(*map(names_read, graph.nodes))
    return sorted(read - defined_names(graph) - {""})


def captured_names(operation: Operation) -> list[str]:
    """The outer values that an operation's subgraphs read. Sorted."""
    return sorted({name for a in operation.subgraphs for name in outer_names(a.value)})


def names_read(node: Node) -> Sequence[str]:
    if node.operation.subgraphs:
        return [*node.inputs, *captured_names(node.operation)]
    return node.inputs


def sorted_nodes(graph: Graph, outer: Collection[str], place: str, report: Reporter) -> list[Node]:
    """The nodes in an order that can run, as close to the given one as possible.

    Reports values that are undefined or defined twice, and cycles, whose nodes are left out.
    """
    known = {"", *outer, *graph.inputs, *graph.constant_names}
    for node in graph.nodes:
        if not known.issuperset(names_read(node)):
            return _sort(graph, outer, place, report)
        for name in node.outputs:
            if name in known and name:
                return _sort(graph, outer, place, report)
            known.add(name)
    _check_outputs(graph, known, place, report)
    return graph.nodes


def _sort(graph: Graph, outer: Collection[str], place: str, report: Reporter) -> list[Node]:
    nodes = graph.nodes
    given = {*graph.inputs, *graph.constant_names}
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in given or name in producers:
                cause = f"{quote(name)} is defined twice. Give each value its own name."
                report(InvalidModelError(cause, node_place(place, node)))
            else:
                producers[name] = position
    known = {"", *outer, *given, *producers}
    consumers: dict[int, list[int]] = defaultdict(list)
    waiting = [0] * len(nodes)
    for position, node in enumerate(nodes):
        for name in dict.fromkeys(names_read(node)):
            if name in producers:
                consumers[producers[name]].append(position)
                waiting[position] += 1
            elif name not in known:
                cause = f"reads {quote(name)}, which nothing defines. Export the model again."
                report(InvalidModelError(cause, node_place(place, node)))
    ready = [position for position, count in enumerate(waiting) if not count]
    order = []
    while ready:
        position = heapq.heappop(ready)
        order.append(nodes[position])
        for consumer in consumers[position]:
            waiting[consumer] -= 1
            if not waiting[consumer]:
                heapq.heappush(ready, consumer)
    if len(order) < len(nodes):
        cause = "is part of a cycle: it depends on its own output. Use a Loop node to iterate."
        report(InvalidModelError(cause, node_place(place, _on_cycle(nodes, waiting, producers))))
    _check_outputs(graph, known, place, report)
    return order


def _on_cycle(nodes: list[Node], waiting: list[int], producers: dict[str, int]) -> Node:
    """A node on a cycle: follow the nodes that still wait backwards, until one repeats."""
    position = next(position for position, count in enumerate(waiting) if count)
    seen = set()
    while position not in seen:
        seen.add(position)
        sources = (producers[name] for name in names_read(nodes[position]) if name in producers)
        position = next(source for source in sources if waiting[source])
    return nodes[position]


def _check_outputs(graph: Graph, known: set[str], place: str, report: Reporter) -> None:
    for index, name in enumerate(graph.outputs):
        if not name or name not in known:
            where = join_places(place, item_place("graph.output", index, name))
            report(InvalidModelError("nothing defines this value. Export the model again.", where))


def map_subgraphs(operation: Operation, change: Callable[[Attribute], Graph]) -> Operation:
    """The operation with each of its graphs replaced."""
    if not operation.subgraphs:
        return operation
    return operation.with_attributes(
        [
            Attribute(a.name, a.kind, change(a)) if a in operation.subgraphs else a
            for a in operation.attributes
        ]
    )


def renamed(
    graph: Graph,
    rename: Callable[[str], str],
    change: Callable[[Operation], Operation] = lambda operation: operation,
) -> Graph:
    """A copy with every value renamed and every operation changed, subgraphs included."""
    nodes = []
    for node in graph.nodes:
        operation = map_subgraphs(node.operation, lambda a: renamed(a.value, rename, change))
        inputs, outputs = list(map(rename, node.inputs)), list(map(rename, node.outputs))
        nodes.append(Node(change(operation), inputs, outputs, node.name, node.index))
    copy = (OnnxGraph if isinstance(graph, OnnxGraph) else Graph)(
        nodes,
        list(map(rename, graph.inputs)),
        list(map(rename, graph.outputs)),
        {rename(name): value_type for name, value_type in graph.types.items()},
        [tensor._replace(name=rename(tensor.name)) for tensor in graph.initializers],
        [renamed_sparse(sparse, rename(sparse.name)) for sparse in graph.sparse_initializers],
        graph.name,
    )
    copy.integers = {rename(name): found for name, found in graph.integers.items()}
    copy.inner_types = {rename(name): found for name, found in graph.inner_types.items()}
    if isinstance(graph, OnnxGraph) and isinstance(copy, OnnxGraph):
        copy.annotations = [a for a in graph.annotations if rename(a.name) == a.name]
    return copy


def renamed_sparse(sparse: SparseTensor, name: str) -> SparseTensor:
    return sparse._replace(values=sparse.values._replace(name=name))


class FreshNames:
    """Makes names that nothing in a graph uses. It gathers the used ones at its first call."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._taken: set[str] | None = None
        self._counts: dict[str, int] = defaultdict(int)

    def __call__(self, stem: str) -> str:
        if self._taken is None:
            self._taken = {""}.union(*map(defined_names, all_graphs(self._graph)))
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def make_node_names_unique(nodes: list[Node]) -> None:
    """The runtime refuses a graph in which two nodes share a name; nameless nodes are fine."""
    seen = set()
    for node in nodes:
        if node.name in seen:
            node.name = ""
        seen.add(node.name)
