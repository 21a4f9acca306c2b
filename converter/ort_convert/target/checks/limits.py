"""The limits of the runtime's flatbuffer verifier, beyond which it refuses a file."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from ort_convert.errors import Reporter, UnsupportedModelError
from ort_convert.graph.model import Graph, Operation, OrtModel
from ort_convert.graph.streams.payloads import SIZE_LIMIT, length_of
from ort_convert.graph.value_types import MapType, SequenceType, ValueType, shape_of, with_shape
from ort_convert.graph.walk import all_graphs, attribute_tensors, own_tensors

MAX_TABLES = 1_000_000  # A shared table counts each time that the verifier reaches it.
MAX_TABLE_DEPTH = 64
MAX_NESTING = 18
MAX_NODES = MAX_TABLES // 4  # A lifted constant takes four tables, a node five or more.


def fit_limits(model: OrtModel, report: Reporter) -> list[str]:
    """Drop intermediate shapes if only that makes the model fit. Return the warnings."""
    warnings = []
    graphs = all_graphs(model.graph)
    payloads = {tensor.payload for graph in graphs for tensor in own_tensors(graph)}
    if (weights := sum(map(length_of, payloads))) >= SIZE_LIMIT:
        report(too_large(weights))
    if table_count(model) > MAX_TABLES or table_depth(model) > MAX_TABLE_DEPTH:
        for graph in graphs:
            _drop_intermediate_shapes(graph)
        warnings.append("The graph is so large that the shapes of its inner values are left out.")
        for error in verifier_errors(table_count(model), table_depth(model)):
            report(error)
    return warnings


def too_large(size: int, supplement: int = 0) -> UnsupportedModelError:
    remedy = "Shrink it with --weights, split the model, or ship the .onnx file with external data"
    if size - supplement < SIZE_LIMIT:
        remedy = "It fits with --no-supplement"
    return UnsupportedModelError(
        f"the file would have {size:,} bytes or more, and the ORT format ends at 2 GiB. {remedy}."
    )


def verifier_errors(tables: int, depth: int) -> list[UnsupportedModelError]:
    errors = []
    if tables > MAX_TABLES:
        errors.append(
            f"the model takes {tables:,} tables, and the runtime's verifier stops at "
            f"{MAX_TABLES:,}: about 200,000 nodes. Split the model, or roll repeats into a Loop."
        )
    if depth > MAX_TABLE_DEPTH:
        errors.append(
            f"subgraphs and types nest {depth} tables deep, and the runtime's verifier stops at "
            f"{MAX_TABLE_DEPTH}. Flatten the model's control flow."
        )
    return list(map(UnsupportedModelError, errors))


def table_count(model: OrtModel) -> int:
    entries = [c for constraints in model.resolver.values() for c in constraints.values()]
    count = 3 + len(model.opsets) + len(model.metadata) + len(model.resolver)
    count += len(entries) + sum(map(len, entries))
    types: list[ValueType] = []
    operations: list[Operation] = []
    for graph in all_graphs(model.graph):
        count += 1 + graph.has_empty_name + len(graph.initializers)
        count += 3 * len(graph.sparse_initializers)
        types += graph.types.values()
        operations += [node.operation for node in graph.nodes]
    for value_type, uses in Counter(types).items():
        count += uses * (1 + _footprint(value_type).tables)
    for operation, uses in Counter(operations).items():
        count += uses * (2 + len(operation.attributes) + len([*attribute_tensors(operation)]))
    return count


def table_depth(model: OrtModel) -> int:
    # The root, the model, the graph and a value are four tables deep. Each subgraph adds three.
    deepest, depth, graphs = 0, 4, [model.graph]
    while graphs:
        types = {value_type for graph in graphs for value_type in graph.types.values()}
        deepest = max(deepest, depth + max((_footprint(t).depth for t in types), default=0))
        graphs = [a.value for g in graphs for node in g.nodes for a in node.operation.subgraphs]
        depth += 3
    return deepest


class _Footprint(NamedTuple):
    tables: int
    depth: int  # How deep the tables nest.


@lru_cache(4096)
def _footprint(value_type: ValueType) -> _Footprint:
    if isinstance(value_type, SequenceType | MapType):
        inner = value_type.item if isinstance(value_type, SequenceType) else value_type.value
        count, depth = _footprint(inner)
        return _Footprint(count + 2, depth + 2)
    shape = shape_of(value_type)
    if shape is None:
        return _Footprint(tables=2, depth=2)
    known = len(shape) - shape.count(None)
    return _Footprint(tables=3 + len(shape) + known, depth=3 + bool(shape) + bool(known))


def _drop_intermediate_shapes(graph: Graph) -> None:
    ends = {*graph.inputs, *graph.outputs}
    bare = {found: with_shape(found, None) for found in set(graph.types.values())}
    graph.types = {name: t if name in ends else bare[t] for name, t in graph.types.items()}
