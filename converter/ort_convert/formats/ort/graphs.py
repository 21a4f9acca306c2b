"""Attributes, nodes and graphs. They share a module because each can hold the others."""

import struct
from collections.abc import Sequence
from typing import Any

from ort_convert.errors import UnsupportedModelError
from ort_convert.formats.ort.builder import Builder, Ref
from ort_convert.formats.ort.optimizations import load_optimizations, save_optimizations
from ort_convert.formats.ort.reader import Table, required
from ort_convert.formats.ort.tensors import (
    load_sparse_tensor,
    load_tensor,
    save_sparse_tensor,
    save_tensor,
    save_tensors,
)
from ort_convert.formats.ort.types import load_value_info, save_value_infos
from ort_convert.graph.model import (
    Attribute,
    Edge,
    Kind,
    Operation,
    OrtGraph,
    OrtNode,
    canonical_domain,
    kind_name,
)

# The field that holds each kind of attribute. The format has none for the other kinds.
PAYLOAD_FIELDS = {
    Kind.FLOAT: "f",
    Kind.INT: "i",
    Kind.STRING: "s",
    Kind.TENSOR: "t",
    Kind.GRAPH: "g",
    Kind.FLOATS: "floats",
    Kind.INTS: "ints",
    Kind.STRINGS: "strings",
    Kind.TENSORS: "tensors",
}
LIST_WIDTHS = {Kind.FLOATS: 4, Kind.INTS: 8}
EDGE_WORDS = len(Edge._fields)


def payload_field(kind: int) -> str:
    if kind not in PAYLOAD_FIELDS:
        raise UnsupportedModelError(
            f"the ORT format has no attributes of kind {kind_name(kind)}. Export the model "
            "without this operator."
        )
    return PAYLOAD_FIELDS[kind]


def save_attribute(builder: Builder, attribute: Attribute) -> Ref:
    kind, value = attribute.kind, attribute.value
    field = payload_field(kind)
    if kind == Kind.STRING:
        value = builder.string(value)
    elif kind == Kind.TENSOR:
        value = save_tensor(builder, value)
    elif kind == Kind.GRAPH:
        value = save_graph(builder, value)
    elif kind in LIST_WIDTHS:
        value = builder.array(value, LIST_WIDTHS[kind])
    elif kind == Kind.STRINGS:
        value = builder.vector(builder.strings(value))
    elif kind == Kind.TENSORS:
        value = builder.vector(save_tensors(builder, value))
    return builder.table(
        "Attribute",
        name=builder.string(attribute.name),
        doc_string=builder.optional_string(attribute.doc_string),
        type=kind,
        **{field: value},
    )


def load_attribute(table: Table) -> Attribute:
    name = required(table.text("name"), "name of the attribute")
    doc_string = table.text("doc_string") or ""
    kind = table.scalar("type")
    field = payload_field(kind)
    value: Any
    if kind == Kind.STRING:
        value = table.text(field, is_data=True)
    elif kind == Kind.TENSOR:
        value = table.child(field, "Tensor", load_tensor)
    elif kind == Kind.GRAPH:
        value = table.child(field, "Graph", load_graph)
    elif kind in LIST_WIDTHS:
        value = table.array(field, LIST_WIDTHS[kind], is_data=True)
    elif kind == Kind.STRINGS:
        value = table.texts(field, is_data=True)
    elif kind == Kind.TENSORS:
        value = table.children(field, "Tensor", load_tensor, "tensors")
    else:
        value = table.scalar(field)
    required(value, f"payload `{field}` of the {kind_name(kind)} attribute")
    attribute = Attribute(name, kind, value, doc_string)
    if not isinstance(value, int | float | str | bytes):
        return attribute
    # Share equal attributes, as the ONNX reader does. -0.0 equals 0.0, so go by the bits.
    key = (name, kind, doc_string, struct.pack("<f", value) if kind == Kind.FLOAT else value)
    shared: Attribute = table.reader.interned.setdefault(key, attribute)
    return shared


def _save_attributes(builder: Builder, operation: Operation) -> Ref:
    return builder.vector(builder.shared(save_attribute, operation.attributes))


def _save_counts(builder: Builder, counts: tuple[int, ...]) -> Ref:
    return builder.struct_vectors([counts], 1)[0]


def save_nodes(builder: Builder, nodes: Sequence[OrtNode]) -> Sequence[Ref]:
    operations = [node.operation for node in nodes]
    return builder.tables(
        "Node",
        len(nodes),
        name=builder.strings([node.name for node in nodes]),
        doc_string=builder.optional_strings([node.doc_string for node in nodes]),
        domain=builder.strings([operation.domain for operation in operations]),
        since_version=[operation.since_version for operation in operations],
        index=[node.number for node in nodes],
        op_type=builder.strings([operation.op_type for operation in operations]),
        inputs=builder.string_vectors([node.inputs for node in nodes]),
        outputs=builder.string_vectors([node.outputs for node in nodes]),
        attributes=builder.shared(_save_attributes, operations),
        input_arg_counts=builder.shared(_save_counts, [node.input_arg_counts for node in nodes]),
        implicit_inputs=builder.string_vectors([node.implicit_inputs for node in nodes]),
    )


def load_node(table: Table) -> OrtNode:
    op_type = required(table.text("op_type"), "operator of the node")
    domain = canonical_domain(table.text("domain") or "")
    since_version = table.scalar("since_version")
    attributes = table.children("attributes", "Attribute", load_attribute, "attribute") or []
    key = (op_type, domain, since_version, *attributes)
    if key not in table.reader.interned:
        table.reader.interned[key] = Operation(op_type, attributes, domain, since_version)
    node = OrtNode(
        table.reader.interned[key],
        required(table.texts("inputs"), "inputs of the node"),
        required(table.texts("outputs"), "outputs of the node"),
        table.text("name") or "",
        number=table.scalar("index"),
    )
    node.doc_string = table.text("doc_string") or ""
    counts = table.numbers("input_arg_counts", "i")
    node.input_arg_counts = required(counts, "input argument counts of the node")
    node.implicit_inputs = required(table.texts("implicit_inputs"), "implicit inputs of the node")
    return node


def _save_edges(builder: Builder, graph: OrtGraph) -> Sequence[Ref]:
    incoming, outgoing = graph.input_edges, graph.output_edges
    numbers = [node.number for node in graph.nodes]
    return builder.tables(
        "NodeEdge",
        len(numbers),
        node_index=numbers,
        input_edges=builder.struct_vectors([incoming.get(n, ()) for n in numbers], EDGE_WORDS),
        output_edges=builder.struct_vectors([outgoing.get(n, ()) for n in numbers], EDGE_WORDS),
    )


def _load_edges(table: Table) -> tuple[int, Sequence[int], Sequence[int]]:
    return (
        table.scalar("node_index"),
        table.numbers("input_edges", "i", EDGE_WORDS) or (),
        table.numbers("output_edges", "i", EDGE_WORDS) or (),
    )


def save_graph(builder: Builder, graph: OrtGraph) -> Ref:
    values = list(save_value_infos(builder, graph.types))
    if graph.has_empty_name:
        values.append(builder.table("ValueInfo", name=builder.string("")))
    sparse = [save_sparse_tensor(builder, tensor) for tensor in graph.sparse_initializers]
    return builder.table(
        "Graph",
        initializers=builder.vector(save_tensors(builder, graph.initializers)),
        node_args=builder.vector(values),
        nodes=builder.vector(save_nodes(builder, graph.nodes)),
        max_node_index=graph.max_node_index,
        node_edges=builder.vector(_save_edges(builder, graph)),
        inputs=builder.vector(builder.strings(graph.inputs)),
        outputs=builder.vector(builder.strings(graph.outputs)),
        sparse_initializers=builder.vector(sparse) if sparse else None,
        runtime_optimizations=save_optimizations(builder, graph.saved_optimizations),
    )


def load_graph(table: Table) -> OrtGraph:
    initializers = table.children("initializers", "Tensor", load_tensor, "graph.initializer")
    values = table.children("node_args", "ValueInfo", load_value_info, "graph.node_args") or []
    sparse = table.children(
        "sparse_initializers", "SparseTensor", load_sparse_tensor, "graph.sparse_initializer"
    )
    graph = OrtGraph(
        nodes=table.children("nodes", "Node", load_node, "graph.node") or [],
        inputs=table.texts("inputs") or [],
        outputs=table.texts("outputs") or [],
        types={name: value_type for name, value_type in values if value_type},
        initializers=initializers or [],
        sparse_initializers=sparse or [],
    )
    for index, node in enumerate(graph.nodes):
        node.index = index
    graph.has_empty_name = any(not name for name, _ in values)
    graph.max_node_index = table.scalar("max_node_index")
    for number, incoming, outgoing in table.children("node_edges", "NodeEdge", _load_edges) or []:
        graph.input_edges.setdefault(number, []).extend(incoming)
        graph.output_edges.setdefault(number, []).extend(outgoing)
    saved = table.child("runtime_optimizations", "RuntimeOptimizations", load_optimizations)
    graph.saved_optimizations = saved or []
    return graph
