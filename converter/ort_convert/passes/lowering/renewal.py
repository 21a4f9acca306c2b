"""Put the model of any ORT file into the one form and order that we write."""

from ort_convert.errors import Reporter, raise_error
from ort_convert.graph.model import Operation, OrtModel
from ort_convert.graph.walk import all_graphs, defined_names, names_read
from ort_convert.passes.lowering.repairs import (
    drop_unreplayable_fusions,
    lower_unused_opset,
    match_versions_to_opsets,
)
from ort_convert.target.checks.stored import check_graph
from ort_convert.target.checks.wiring import schema_of
from ort_convert.target.operators.signatures import as_stored
from ort_convert.target.target import Target


def renew(source: OrtModel, target: Target, report: Reporter = raise_error) -> list[str]:
    """Work in place, and return the warnings. Node numbers stay, for saved optimisations."""
    match_versions_to_opsets(source)
    check_graph(source, report)
    warnings = drop_unreplayable_fusions(source, target)
    completed: dict[Operation, Operation] = {}
    for graph in all_graphs(source.graph):
        named = defined_names(graph).union(*map(names_read, graph.nodes))
        graph.types = {name: graph.types[name] for name in sorted(named & graph.types.keys())}
        graph.initializers.sort(key=lambda tensor: tensor.name)
        graph.sparse_initializers.sort(key=lambda sparse: sparse.name)
        graph.nodes.sort(key=lambda node: node.number)
        for node in graph.nodes:
            if node.operation not in completed:
                completed[node.operation] = _completed(node.operation, target)
            node.operation = completed[node.operation]
    # The runtime lists every domain that it knows, at versions that older releases refuse.
    used = {"", *(operation.domain for operation in completed)}
    used.update(identifier.partition(":")[0] for identifier in source.resolver)
    source.opsets = {d: version for d, version in sorted(source.opsets.items()) if d in used}
    source.metadata.sort()
    lower_unused_opset(source)
    return warnings


def _completed(operation: Operation, target: Target) -> Operation:
    schema = schema_of(operation, target.release)
    if schema:
        operation = as_stored(operation, schema)
    return operation.with_attributes(sorted(operation.attributes, key=lambda a: a.name))
