"""Lift one graph: order its nodes, name it, and keep its names apart from outer ones."""

from collections.abc import Collection

from ort_convert.errors import raise_error
from ort_convert.formats.ort.reader import damaged
from ort_convert.graph.model import Attribute, Graph, Node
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


def lift_graph(
    source: Graph,
    name: str,
    opset: int,
    fresh_name: FreshNames,
    place: str = "",
    outer: tuple[Collection[str], ...] = (),
) -> Graph:
    """`outer` holds the names that each enclosing graph defines."""
    defined = defined_names(source) - {""}
    # The runtime's inserted casts can repeat a name of an enclosing graph.
    # Inputs and initializers may hide outer names, and some kernels look them up by name.
    produced = defined - {*source.inputs, *(tensor.name for tensor in source.initializers)}
    clashes = sorted(value for value in produced if any(value in names for names in outer))
    if fresh := {clash: fresh_name(clash) for clash in clashes}:
        source = renamed(source, lambda value: fresh.get(value, value))
        defined = defined_names(source)
    captured = [value for value in outer_names(source) if any(value in names for names in outer)]
    if not place and not all(value in source.types for value in source.inputs + source.outputs):
        raise damaged("an input or output of the model has no type")

    graph = Graph((), source.inputs, source.outputs, dict(source.types), name=name)
    by_name = {tensor.name: tensor for tensor in source.initializers}
    graph.initializers = [by_name[key] for key in sorted(by_name)]
    for sparse in sorted(source.sparse_initializers, key=lambda sparse: sparse.name):
        lift_sparse(sparse, graph, opset)
    for node in sorted_nodes(source, captured, place, raise_error):

        def lift_inner(inner: Attribute, node: Node = node) -> Graph:
            inner_place, visible = subgraph_place(place, node, inner), (*outer, defined)
            return lift_graph(inner.value, inner.name, opset, fresh_name, inner_place, visible)

        operation = map_subgraphs(node.operation, lift_inner)
        lifted = Node(operation, node.inputs, node.outputs, node.name, node.index)
        lifted.doc_string = node.doc_string
        graph.nodes.append(lifted)
    return graph
