"""Where the wiring stored in an ORT file differs from what its nodes call for."""

from collections.abc import Iterator

from ort_convert.errors import InvalidModelError, join_places, quote
from ort_convert.formats.ort.models import OLDEST_MOBILE_VERSION
from ort_convert.graph.model import Edge, Edges, OrtGraph, OrtModel, OrtNode, TypeArguments
from ort_convert.graph.walk import captured_names, node_place, placed_graphs
from ort_convert.target.checks.wiring import derive_edges, schema_of
from ort_convert.target.operators.catalogue import operator_version
from ort_convert.target.operators.saved_fusions import needs_full_build

REMEDY = "A minimal build trusts this. Run `to-ort` on the file, with -o, to wire it afresh."


def wiring_faults(model: OrtModel) -> Iterator[InvalidModelError]:
    for graph, place, _ in placed_graphs(model.graph):
        for fault in _graph_faults(graph):
            yield InvalidModelError(f"{fault}. {REMEDY}", join_places(place, "graph"))
        incoming, outgoing = derive_edges(graph)
        for node in graph.nodes:
            faults = [
                *_edge_faults("input", node, graph.input_edges, incoming),
                *_edge_faults("output", node, graph.output_edges, outgoing),
                *_node_faults(node, model),
            ]
            for fault in faults:
                yield InvalidModelError(f"{fault}. {REMEDY}", node_place(place, node))


def _graph_faults(graph: OrtGraph) -> Iterator[str]:
    numbers = {node.number for node in graph.nodes}
    if max(numbers, default=-1) >= graph.max_node_index:
        yield f"max_node_index is {graph.max_node_index}, but a node has the index {max(numbers)}"
    for number in sorted(graph.input_edges.keys() - numbers):
        yield f"there are edges for node {number}, which does not exist"
    omits_values = any("" in (*node.inputs, *node.outputs) for node in graph.nodes)
    if omits_values and not graph.has_empty_name:
        yield "node_args has no entry for the empty name"
    for action in sorted({r.action for r in graph.saved_optimizations if needs_full_build(r)}):
        yield f"replaying the saved fusion {quote(action)} gives a node wrong input_arg_counts"
    for name in graph.constant_names:
        if name not in graph.types:
            yield f"node_args has no entry for the initializer {quote(name)}"


def _edge_faults(side: str, node: OrtNode, stored: Edges, derived: Edges) -> Iterator[str]:
    found, needed = _edges_of(node, stored), _edges_of(node, derived)
    for fault, edges in (("missing", needed - found), ("spurious", found - needed)):
        for edge in sorted(edges):
            yield (
                f"an {side} edge is {fault}: with node {edge.far_node}, from output "
                f"{edge.output_slot} to input {edge.input_slot}"
            )


def _edges_of(node: OrtNode, edges: Edges) -> set[Edge]:
    flat, width = edges.get(node.number, []), len(Edge._fields)
    return {Edge(*flat[at : at + width]) for at in range(0, len(flat), width)}


def _node_faults(node: OrtNode, model: OrtModel) -> Iterator[str]:
    operation, counts = node.operation, node.input_arg_counts
    if sorted(node.implicit_inputs) != (captured := captured_names(operation)):
        yield f"implicit_inputs should be [{', '.join(map(quote, captured))}]"
    schema = schema_of(operation)
    expected = schema.input_arg_counts(len(node.inputs)) if schema else counts
    # Trailing zeros vary with the writer's schema.
    if sum(counts) != len(node.inputs) or _trimmed(counts) != _trimmed(expected):
        yield f"input_arg_counts is {list(counts)}, which is wrong for {len(node.inputs)} inputs"
    has_resolver = model.format_version >= OLDEST_MOBILE_VERSION
    entry = model.resolver.get(operation.identifier)
    if has_resolver and entry is None:
        yield f"the kernel type resolver has no entry for {quote(operation.identifier)}"
    if schema is None:
        return
    # The writer's release may have known an earlier form of the operator.
    forms = operator_version(schema.domain, schema.name, schema.since_version).schemas or [schema]
    given = {attribute.name for attribute in operation.attributes}
    for name in sorted(set.intersection(*({a.name for a in f.defaults} for f in forms)) - given):
        yield f"the default attribute {quote(name)} is missing"
    if entry is not None and not any(_agrees(entry, form.type_arguments) for form in forms):
        yield f"the kernel type resolver's entry for {quote(operation.identifier)} is wrong"


def _agrees(entry: TypeArguments, expected: TypeArguments) -> bool:
    return all(sorted(entry.get(name, ())) == arguments for name, arguments in expected.items())


def _trimmed(counts: tuple[int, ...]) -> tuple[int, ...]:
    length = max((index + 1 for index, count in enumerate(counts) if count), default=0)
    return counts[:length]
