"""Derive what a minimal build trusts blindly, and a full build would repair without a word."""

from itertools import count

from ort_convert.formats.ort.models import FLOAT8_VERSION, OLDEST_MOBILE_VERSION
from ort_convert.graph.elements import FIRST_FLOAT8
from ort_convert.graph.model import (
    FALLBACK_OPSET,
    Argument,
    Attribute,
    Edges,
    Graph,
    Model,
    Node,
    Operation,
    OrtGraph,
    OrtModel,
    OrtNode,
    Resolver,
    TypeArguments,
)
from ort_convert.graph.value_types import innermost
from ort_convert.graph.walk import all_graphs, captured_names
from ort_convert.target.operators.catalogue import Schema, find_schema
from ort_convert.target.operators.releases import NEWEST_RELEASE, Releases
from ort_convert.target.operators.signatures import resolver_entry
from ort_convert.target.operators.typed_node import element_of

SPARE_PARAMETERS = 8  # A custom operator may declare optional ones that no node uses.
MOST_CUSTOM_VERSIONS = 32
RUNTIME_DOMAIN, NHWC_DOMAIN = "com.microsoft", "com.ms.internal.nhwc"


def wire(model: Model, release: Releases = NEWEST_RELEASE) -> OrtModel:
    """A copy with edges, implicit inputs, argument counts, a resolver, imports and a version.

    A node that has a number keeps it, since saved fusions go by it. The others get the next free
    ones, in their order.
    """
    # At load, layout passes move nodes such as QLinearConv to these domains, if they are imported.
    layout_opsets = {RUNTIME_DOMAIN: 1, NHWC_DOMAIN: model.opsets.get("", FALLBACK_OPSET)}
    wiring = _Wiring(dict(sorted((layout_opsets | model.opsets).items())), release)
    wired = OrtModel(wiring.graph(model.graph), wiring.opsets, model.ir_version)
    wired.describe_as(model)
    # Stored entries also serve saved optimisations, and constraints that we do not know.
    stored = model.resolver if isinstance(model, OrtModel) else {}
    wired.resolver = stored | {k: stored.get(k, {}) | entry for k, entry in wiring.resolver.items()}
    has_float8 = any(e >= FIRST_FLOAT8 for e in elements_in(model))
    wired.format_version = FLOAT8_VERSION if has_float8 else OLDEST_MOBILE_VERSION
    return wired


class _Wiring:
    """Wires the graphs of one model, and gathers its kernel type resolver."""

    def __init__(self, opsets: dict[str, int], release: Releases) -> None:
        self.opsets = opsets
        self.release = release
        self.resolver: Resolver = {}

        self._counts: dict[tuple[Operation, int], tuple[int, ...]] = {}
        # What the source shares stays shared, and so is written once.
        self._operations: dict[Operation, Operation] = {}
        self._attributes: dict[Attribute, Attribute] = {}

    def graph(self, source: Graph) -> OrtGraph:
        constants = source.initializers, source.sparse_initializers
        graph = OrtGraph((), source.inputs, source.outputs, dict(source.types), *constants)
        free = max([n.number + 1 for n in source.nodes if isinstance(n, OrtNode)], default=0)
        if isinstance(source, OrtGraph):
            free = max(free, source.max_node_index)
            graph.saved_optimizations = list(source.saved_optimizations)
        numbers = count(free)
        graph.nodes = [
            self._node(node, node.number if isinstance(node, OrtNode) else next(numbers))
            for node in source.nodes
        ]
        graph.max_node_index = next(numbers)
        graph.has_empty_name = any("" in node.inputs or "" in node.outputs for node in graph.nodes)
        graph.input_edges, graph.output_edges = derive_edges(graph)

        return graph

    def _node(self, source: Node, number: int) -> OrtNode:
        operation, inputs = source.operation, source.inputs
        node = OrtNode(operation, inputs, source.outputs, source.name, source.index, number=number)
        node.doc_string = source.doc_string
        key = (operation, len(inputs))
        if key not in self._counts:
            self._counts[key] = self._register(source)
        node.input_arg_counts = self._counts[key]
        if operation.subgraphs:
            node.operation = self._with_wired_graphs(operation)
            node.implicit_inputs = captured_names(operation)
        return node

    def _register(self, node: Node) -> tuple[int, ...]:
        """Enter the node's operator in the resolver, and return its argument counts."""
        operation = node.operation
        schema = schema_of(operation, self.release)
        entry = resolver_entry(schema) if schema else _custom_entry(node)
        for key in [operation.identifier] if schema else _custom_keys(operation, self.opsets):
            self.resolver[key] = self.resolver.get(key, {}) | entry
        if schema:
            return schema.input_arg_counts(len(node.inputs))
        stored = node.input_arg_counts if isinstance(node, OrtNode) else ()
        return stored or (1,) * len(node.inputs)

    def _with_wired_graphs(self, operation: Operation) -> Operation:
        if operation not in self._operations:
            for a in operation.subgraphs:
                if a not in self._attributes:
                    wired = self.graph(a.value)
                    self._attributes[a] = Attribute(a.name, a.kind, wired, a.doc_string)
            attributes = [self._attributes.get(a, a) for a in operation.attributes]
            self._operations[operation] = operation.with_attributes(attributes)
        return self._operations[operation]


def elements_in(model: Model) -> set[int]:
    types = {found for graph in all_graphs(model.graph) for found in graph.types.values()}
    return {element_of(innermost(found)) for found in types} - {0}


def schema_of(operation: Operation, release: Releases = NEWEST_RELEASE) -> Schema | None:
    return find_schema(operation.domain, operation.op_type, operation.since_version, release)


def derive_edges(graph: OrtGraph) -> tuple[Edges, Edges]:
    producers: dict[str, tuple[int, int, list[int]]] = {}
    incoming: Edges = {}
    outgoing: Edges = {}
    for node in graph.nodes:
        ends = outgoing[node.number] = []
        for slot, name in enumerate(node.outputs):
            producers[name] = (node.number, slot, ends)
    producers.pop("", None)
    for node in graph.nodes:
        ends = incoming[node.number] = []
        # Implicit inputs take the slots behind the explicit ones.
        names = [*node.inputs, *node.implicit_inputs] if node.implicit_inputs else node.inputs
        for slot, name in enumerate(names):
            if name in producers:
                producer, output_slot, producer_ends = producers[name]
                ends += (producer, output_slot, slot)
                producer_ends += (node.number, output_slot, slot)
    return incoming, outgoing


def _custom_keys(operation: Operation, opsets: dict[str, int]) -> list[str]:
    """A full build goes by the start version in the library, which may be any up to the opset."""
    opset = opsets.get(operation.domain, 1)
    versions = {*range(1, min(opset, MOST_CUSTOM_VERSIONS) + 1), opset, operation.since_version}
    return [f"{operation.domain}:{operation.op_type}:{version}" for version in sorted(versions)]


def _custom_entry(node: Node) -> TypeArguments:
    """A full build asks a custom operator for Input0 and Output0, a minimal one for T0."""
    entry: TypeArguments = {}
    for index in range(max(len(node.inputs), len(node.outputs)) + SPARE_PARAMETERS):
        entry |= {
            f"Input{index}": [Argument(is_output=0, position=index)],
            f"Output{index}": [Argument(is_output=1, position=index)],
            f"T{index}": [],
        }
    return entry
