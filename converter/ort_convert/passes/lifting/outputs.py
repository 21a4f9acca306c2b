"""Find shapes for the model's outputs where the file has none: onnx.checker asks for their rank."""

from collections.abc import Mapping

from ort_convert.graph.model import Graph, Model, Node, Operation
from ort_convert.graph.value_types import TensorType, ValueType, refined
from ort_convert.graph.walk import map_subgraphs
from ort_convert.target.operators.catalogue import find_schema
from ort_convert.target.operators.releases import NEWEST_RELEASE
from ort_convert.target.operators.signatures import UNTYPED, Signature, schema_faults, with_defaults
from ort_convert.target.shapes.engine import ShapeInference
from ort_convert.target.shapes.symbols import declared_symbols, with_symbols


def infer_missing_shapes(model: Model) -> None:
    graph = model.graph
    missing = [name for name in graph.outputs if lacks_rank(graph.types[name])]
    if not missing:
        return
    shapes = ShapeInference(model.opsets, NEWEST_RELEASE, model.ir_version)
    shapes.sizes.reserved = declared_symbols(graph)
    inferred = _completed(graph, model.opsets)
    outputs = shapes.refresh(inferred)
    for name in missing:
        found = with_symbols(outputs.get(name, graph.types[name]), shapes.sizes.reserved)
        graph.types[name] = refined(graph.types[name], found)


def lacks_rank(value_type: ValueType | None) -> bool:
    return isinstance(value_type, TensorType) and value_type.shape is None


def _completed(graph: Graph, opsets: Mapping[str, int]) -> Graph:
    """Copy a graph for inference: with defaults, and without nodes that break their schema."""
    copy = Graph((), graph.inputs, graph.outputs, dict(graph.types), graph.initializers)
    copy.sparse_initializers, nodes = graph.sparse_initializers, copy.nodes
    for node in graph.nodes:
        operation = node.operation
        schema = find_schema(operation.domain, operation.op_type, opsets[operation.domain])
        sides = (tuple(name and UNTYPED for name in side) for side in (node.inputs, node.outputs))
        if schema is None:
            nodes.append(Node(Operation(""), node.inputs, node.outputs))  # Its stored types stay.
        elif not any(schema_faults(schema, operation, Signature(*sides))):
            operation = map_subgraphs(operation, lambda inner: _completed(inner.value, opsets))
            nodes.append(Node(with_defaults(operation, schema), node.inputs, node.outputs))
    return copy
