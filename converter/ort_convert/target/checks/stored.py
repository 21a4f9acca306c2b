"""Check the graphs of an ORT file, which come typed and with their operator versions chosen."""

from collections import Counter
from collections.abc import Collection, Iterator

from ort_convert.errors import ConvertError, InvalidModelError, Reporter, join_places, quote
from ort_convert.graph.model import Node, OrtGraph, OrtModel, SparseTensor, Tensor
from ort_convert.graph.walk import (
    attribute_tensors,
    defined_names,
    initializer_place,
    node_place,
    outer_names,
    sorted_nodes,
    subgraph_place,
)
from ort_convert.target.checks.tensors import check_tensor
from ort_convert.target.operators.catalogue import find_schema
from ort_convert.target.operators.signatures import schema_faults, signature_of

REMEDY = "Convert the model again from its ONNX source."


def check_graph(model: OrtModel, report: Reporter) -> None:
    _check(model, model.graph, "", (), report)


def _check(
    model: OrtModel, graph: OrtGraph, place: str, outer: Collection[str], report: Reporter
) -> None:
    sorted_nodes(graph, outer, place, report)
    for fault in _graph_faults(graph, outer):
        report(InvalidModelError(f"{fault}. {REMEDY}", join_places(place, "graph")))
    initializers: list[Tensor | SparseTensor] = [*graph.initializers, *graph.sparse_initializers]
    for index, initializer in enumerate(initializers):
        try:
            check_tensor(initializer)
        except ConvertError as error:
            report(error.within(initializer_place(place, graph, index)))
    defined = defined_names(graph)
    for node in graph.nodes:
        try:
            for tensor in attribute_tensors(node.operation):
                check_tensor(tensor)
        except ConvertError as error:
            report(error.within(node_place(place, node)))
        for fault in _node_faults(node, graph, model):
            report(InvalidModelError(f"{fault}. {REMEDY}", node_place(place, node)))
        for attribute in node.operation.subgraphs:
            visible = {n for n in outer_names(attribute.value) if n in defined or n in outer}
            _check(model, attribute.value, subgraph_place(place, node, attribute), visible, report)


def _graph_faults(graph: OrtGraph, outer: Collection[str]) -> Iterator[str]:
    for number, count in Counter(node.number for node in graph.nodes).items():
        if count > 1:
            yield f"{count} nodes have the index {number}"
        if number >= 2**31:
            yield f"the node index {number} is out of range"
    for name in dict.fromkeys([*graph.inputs, *graph.outputs]):
        if name not in graph.types:
            yield f"node_args has no entry for {quote(name)}"
    for name in graph.outputs:
        if name in outer:
            yield f"the outer value {quote(name)} is returned without an Identity, and gives zeros"


def _node_faults(node: Node, graph: OrtGraph, model: OrtModel) -> Iterator[str]:
    operation = node.operation
    untyped = [name for name in (*node.inputs, *node.outputs) if name and name not in graph.types]
    for name in dict.fromkeys(untyped):
        yield f"node_args has no entry for {quote(name)}"
    if operation.label == "Constant":
        yield "Constant has no kernel, and must be an initializer"
    if operation.domain not in model.opsets:
        yield f"the domain {quote(operation.domain)} is not imported"
        return
    schema = find_schema(operation.domain, operation.op_type, model.opsets[operation.domain])
    if schema is None:
        return
    if schema.since_version != operation.since_version:
        yield f"since_version should be {schema.since_version}, not {operation.since_version}"
    elif not untyped:
        for fault in schema_faults(schema, operation, signature_of(node, graph.types)):
            yield f"{operation.label} (version {schema.since_version}) {fault}"
