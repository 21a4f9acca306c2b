"""Lift one graph: order its nodes, name it, and keep its names apart from outer ones."""

from collections.abc import Collection

from ort_convert.errors import raise_error
from ort_convert.formats.ort.reader import damaged
from ort_convert.graph.model import Attribute, Graph, Node, OrtGraph
from ort_convert.graph.walk import (
    FreshNames,
    defined_names,
    map_subgraphs,
    outer_names,
    renamed,
    sorted_nodes,
    subgraph_place,
)
from ort_convert.passes.lifting.sparse import lift_sparse


def in_number_order(graph: OrtGraph) -> Graph:
    """The runtime's numbers are all that is left of the order of the source's nodes."""
    nodes = []
    for stored in sorted(graph.nodes, key=lambda node: node.number):
        operation = map_subgraphs(stored.operation, lambda a: in_number_order(a.value))
        nodes.append(
            node := Node(operation, stored.inputs, stored.outputs, stored.name, stored.index)
        )
        node.doc_string = stored.doc_string
    return Graph(
        nodes,
        graph.inputs,
        graph.outputs,
        graph.types,
        graph.initializers,
        graph.sparse_initializers,
    )


class GraphLifter:
    def __init__(self, opset: int, fresh_name: FreshNames) -> None:
        self._opset = opset
        self._fresh_name = fresh_name

    def lift(
        self, source: Graph, name: str, place: str = "", outer: tuple[Collection[str], ...] = ()
    ) -> Graph:
        """`outer` holds the names that each enclosing graph defines."""
        defined = defined_names(source) - {""}
        # The runtime's inserted casts can repeat a name of an enclosing graph.
        # Inputs and initializers may hide outer names, and some kernels go by their names.
        produced = defined - {*source.inputs, *(tensor.name for tensor in source.initializers)}
        if clashes := sorted(n for n in produced if any(n in names for names in outer)):
            fresh = {clash: self._fresh_name(clash) for clash in clashes}
            source = renamed(source, lambda value: fresh.get(value, value))
            defined = defined_names(source)
        captured = [n for n in outer_names(source) if any(n in names for names in outer)]
        if not outer and not all(value in source.types for value in source.inputs + source.outputs):
            raise damaged("an input or output of the model has no type")

        graph = Graph(inputs=source.inputs, outputs=source.outputs, name=name)
        graph.initializers = sorted(
            {t.name: t for t in source.initializers}.values(), key=lambda t: t.name
        )
        for sparse in sorted(source.sparse_initializers, key=lambda sparse: sparse.name):
            lift_sparse(sparse, graph, self._opset)
        for node in sorted_nodes(source, captured, place, raise_error):

            def lift_inner(attribute: Attribute, node: Node = node) -> Graph:
                inner_place = subgraph_place(place, node, attribute)
                return self.lift(attribute.value, attribute.name, inner_place, (*outer, defined))

            operation = map_subgraphs(node.operation, lift_inner)
            lifted = Node(operation, node.inputs, node.outputs, node.name, node.index)
            lifted.doc_string = node.doc_string
            graph.nodes.append(lifted)
        graph.types = dict(source.types)
        return graph
