"""Turn an ONNX model into the restricted form that the format can hold and the runtime can run."""

from typing import NamedTuple

from ort_convert.checks.limits import fit_limits
from ort_convert.checks.portability import portability_warnings
from ort_convert.checks.stored import check_graph
from ort_convert.checks.support import supporting_releases
from ort_convert.checks.target import Target
from ort_convert.checks.wiring import schema_of, wire
from ort_convert.errors import Reporter, raise_error
from ort_convert.graph.model import Model, Operation
from ort_convert.graph.walk import (
    all_graphs,
    defined_names,
    make_node_names_unique,
    names_read,
)
from ort_convert.lowering.casts import insert_float16_casts
from ort_convert.lowering.dequantize import unshare_dequantize_nodes
from ort_convert.lowering.plans import Planner
from ort_convert.lowering.repairs import (
    drop_unreplayable_fusions,
    lower_unused_opset,
    match_versions_to_opsets,
)
from ort_convert.lowering.resolve import resolve_graph
from ort_convert.lowering.unused import drop_unloadable_constants
from ort_convert.operators.signatures import as_stored

# Each changes one resolved graph in place. The order is the runtime's.
PASSES = (drop_unloadable_constants, unshare_dequantize_nodes, insert_float16_casts)


class Lowered(NamedTuple):
    model: Model
    releases: int  # Those that can run it on the CPU.
    warnings: list[str]


def lower(source: Model, target: Target, report: Reporter = raise_error) -> Lowered:
    """Lower and wire a model, which stays as it is. If `report` returns, so does this."""
    planner = Planner(source, target)
    root = resolve_graph(source.graph, planner, report)
    graphs = all_graphs(root)
    for graph in graphs:
        for lowering_pass in PASSES:
            lowering_pass(graph, planner)
    model = source.with_graph(root, planner.used_opsets())
    lower_unused_opset(model)
    # Nodes still have their source's indices here, for a refusal to point to.
    releases = supporting_releases(model, target, report)
    warnings = planner.warnings + portability_warnings(model)
    for graph in graphs:
        make_node_names_unique(graph.nodes)
        for index, node in enumerate(graph.nodes):
            node.index = index
    wire(model, target.release)
    return Lowered(model, releases, warnings + fit_limits(model, report))


def relower(source: Model, target: Target, report: Reporter = raise_error) -> Lowered:
    """Put a model from any ORT file into one order, wire it afresh and check it, in place.

    Node indices stay, since saved optimisations refer to them.
    """
    match_versions_to_opsets(source)
    check_graph(source, report)
    warnings = drop_unreplayable_fusions(source, target.release)
    completed: dict[Operation, Operation] = {}
    for graph in all_graphs(source.graph):
        named = defined_names(graph).union(*map(names_read, graph.nodes))
        graph.types = {name: graph.types[name] for name in sorted(named & graph.types.keys())}
        graph.initializers.sort(key=lambda tensor: tensor.name)
        graph.sparse_initializers.sort(key=lambda sparse: sparse.name)
        graph.nodes.sort(key=lambda node: node.index)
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
    wire(source, target.release)
    releases = supporting_releases(source, target, report)
    warnings += portability_warnings(source)
    return Lowered(source, releases, warnings + fit_limits(source, report))


def _completed(operation: Operation, target: Target) -> Operation:
    schema = schema_of(operation, target.release)
    if schema:
        operation = as_stored(operation, schema)
    return operation.with_attributes(sorted(operation.attributes, key=lambda a: a.name))
