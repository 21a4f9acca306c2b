"""Derive what a minimal build trusts blindly, and a full build would repair without a word."""

from ort_convert.graph.elements import FIRST_FLOAT8
from ort_convert.graph.model import FALLBACK_OPSET, Edges, Graph, Model, Node, Operation, Resolver
from ort_convert.graph.value_types import TensorType, innermost
from ort_convert.graph.walk import all_graphs, captured_names
from ort_convert.operators.catalogue import NEWEST_RELEASE, Schema, find_schema
from ort_convert.operators.signatures import TypeArguments, resolver_entry
from ort_convert.ort_format.models import FLOAT8_VERSION, OLDEST_MOBILE_VERSION

SPARE_PARAMETERS = 8  # A custom operator may declare optional ones that no node uses.
MOST_CUSTOM_VERSIONS = 32
RUNTIME_DOMAIN, NHWC_DOMAIN = "com.microsoft", "com.ms.internal.nhwc"


def wire(model: Model, release: int = NEWEST_RELEASE) -> None:
    """Fill in edges, implicit inputs, argument counts, the resolver, imports and format version.

    Nodes keep their indices.
    """
    counts: dict[tuple[Operation, int], tuple[int, ...]] = {}
    derived: Resolver = {}
    elements = {0}
    for graph in all_graphs(model.graph):
        for node in graph.nodes:
            operation = node.operation
            if operation.subgraphs:
                node.implicit_inputs = captured_names(operation)
            key = (operation, len(node.inputs))
            if key not in counts:
                schema = schema_of(operation, release)
                counts[key] = input_arg_counts(schema, node)
                entry = resolver_entry(schema) if schema else _custom_entry(node)
                for name in [operation.identifier] if schema else custom_keys(operation, model):
                    derived[name] = derived.get(name, {}) | entry
            node.input_arg_counts = counts[key]
        graph.names_nothing = any("" in node.inputs or "" in node.outputs for node in graph.nodes)
        last_index = max([node.index for node in graph.nodes], default=-1)
        graph.max_node_index = max(graph.max_node_index, last_index + 1)
        graph.input_edges, graph.output_edges = derive_edges(graph)
        tensors = map(innermost, set(graph.types.values()))
        elements.update(tensor.element for tensor in tensors if isinstance(tensor, TensorType))
    # Stored entries also serve saved optimisations, and constraints that we do not know.
    stored = model.resolver
    model.resolver = stored | {key: stored.get(key, {}) | entry for key, entry in derived.items()}
    model.format_version = OLDEST_MOBILE_VERSION if max(elements) < FIRST_FLOAT8 else FLOAT8_VERSION
    # At load, layout passes move nodes such as QLinearConv to these, and need them imported.
    layout_opsets = {RUNTIME_DOMAIN: 1, NHWC_DOMAIN: model.opsets.get("", FALLBACK_OPSET)}
    model.opsets = dict(sorted((layout_opsets | model.opsets).items()))


def schema_of(operation: Operation, release: int = NEWEST_RELEASE) -> Schema | None:
    return find_schema(operation.domain, operation.op_type, operation.since_version, release)


def input_arg_counts(schema: Schema | None, node: Node) -> tuple[int, ...]:
    if schema:
        return schema.input_arg_counts(len(node.inputs))
    return node.input_arg_counts or (1,) * len(node.inputs)


def derive_edges(graph: Graph) -> tuple[Edges, Edges]:
    producers: dict[str, tuple[int, int, list[int]]] = {}
    incoming: Edges = {}
    outgoing: Edges = {}
    for node in graph.nodes:
        ends = outgoing[node.index] = []
        for slot, name in enumerate(node.outputs):
            producers[name] = (node.index, slot, ends)
    producers.pop("", None)
    for node in graph.nodes:
        ends = incoming[node.index] = []
        # Implicit inputs take the slots behind the explicit ones.
        names = [*node.inputs, *node.implicit_inputs] if node.implicit_inputs else node.inputs
        for slot, name in enumerate(names):
            if name in producers:
                producer, output_slot, producer_ends = producers[name]
                ends += (producer, output_slot, slot)
                producer_ends += (node.index, output_slot, slot)
    return incoming, outgoing


def custom_keys(operation: Operation, model: Model) -> list[str]:
    """A full build goes by the start version in the library, which may be any up to the opset."""
    opset = model.opsets.get(operation.domain, 1)
    versions = {*range(1, min(opset, MOST_CUSTOM_VERSIONS) + 1), opset, operation.since_version}
    return [f"{operation.domain}:{operation.op_type}:{version}" for version in sorted(versions)]


def _custom_entry(node: Node) -> TypeArguments:
    """A full build asks a custom operator for Input0 and Output0, a minimal one for T0."""
    entry: TypeArguments = {}
    for index in range(max(len(node.inputs), len(node.outputs)) + SPARE_PARAMETERS):
        entry |= {f"Input{index}": [(0, index)], f"Output{index}": [(1, index)], f"T{index}": []}
    return entry
