"""Put the model of any ORT file into the form that we write, without changing what it computes."""

from collections import Counter
from collections.abc import Callable

from ort_convert.errors import printable, raise_error
from ort_convert.graph.model import Operation, OrtModel
from ort_convert.graph.walk import all_graphs, all_nodes, all_operations, defined_names, names_read
from ort_convert.passes.lowering.unused import lower_unused_opset
from ort_convert.target.checks.stored import check_graph
from ort_convert.target.checks.wiring import schema_of
from ort_convert.target.faults import faults_of
from ort_convert.target.operators import saved_fusions
from ort_convert.target.operators.catalogue import find_schema
from ort_convert.target.operators.signatures import as_stored
from ort_convert.target.operators.typed_node import TypedNode
from ort_convert.target.target import Target

# Later versions of these operators compute something else from the same inputs and defaults.
REDEFINED = {"DFT", "GroupNormalization", "Hardmax", "LogSoftmax", "RoiAlign", "Softmax"}


def repair(model: OrtModel, target: Target) -> list[str]:
    """Change the model in place, and return the warnings.

    Nodes keep their numbers, since saved fusions refer to them.
    """
    _change_operations(model, lambda operation: _fitted_to_opset(operation, model.opsets))
    check_graph(model, raise_error)
    warnings = _drop_unreplayable_fusions(model, target)
    _change_operations(model, lambda operation: _with_defaults(operation, target))
    for graph in all_graphs(model.graph):
        named = defined_names(graph).union(*map(names_read, graph.nodes))
        graph.types = {name: graph.types[name] for name in sorted(named & graph.types.keys())}
        graph.initializers.sort(key=lambda tensor: tensor.name)
        graph.sparse_initializers.sort(key=lambda sparse: sparse.name)
        graph.nodes.sort(key=lambda node: node.number)
    # The runtime lists every domain that it knows, at versions that older releases refuse.
    used = {"", *(operation.domain for operation in all_operations(model.graph))}
    used.update(identifier.partition(":")[0] for identifier in model.resolver)
    model.opsets = {d: version for d, version in sorted(model.opsets.items()) if d in used}
    model.metadata.sort()
    lower_unused_opset(model)
    return warnings


def _change_operations(model: OrtModel, change: Callable[[Operation], Operation]) -> None:
    changed = {operation: change(operation) for operation in all_operations(model.graph)}
    for node in all_nodes(model.graph):
        node.operation = changed.get(node.operation, node.operation)


def _fitted_to_opset(operation: Operation, opsets: dict[str, int]) -> Operation:
    """Give an operation that is too new for its opset the version that a full build looks up."""
    stated = schema_of(operation)
    due = find_schema(operation.domain, operation.op_type, opsets.get(operation.domain, 0))
    is_too_new = due is not None and due.since_version < operation.since_version
    if not (stated and due and is_too_new) or operation.op_type in REDEFINED:
        return operation
    later = {a.name: a.value for a in stated.defaults if a.name not in due.attributes}
    kept = [a for a in operation.attributes if a.name not in later or later[a.name] != a.value]
    return Operation(operation.op_type, kept, operation.domain, due.since_version)


def _with_defaults(operation: Operation, target: Target) -> Operation:
    if schema := schema_of(operation, target.release):
        operation = as_stored(operation, schema)
    return operation.with_attributes(sorted(operation.attributes, key=lambda a: a.name))


def _drop_unreplayable_fusions(model: OrtModel, target: Target) -> list[str]:
    """Return the warnings. The nodes of a dropped fusion run as they are."""
    dropped: Counter[tuple[str, str]] = Counter()
    for graph in all_graphs(model.graph):
        faulty = {
            record
            for record, conv, fused in saved_fusions.replayed_convolutions(graph)
            for fault in faults_of(
                TypedNode.of(fused, conv.inputs, graph.types.get), target.platform
            )
            if fault.releases & target.release
        }
        kept = []
        for record in graph.saved_optimizations:
            releases = saved_fusions.replaying_releases(record)
            if not releases:
                dropped[record.action, "the runtime fails to replay it"] += 1
            elif saved_fusions.needs_full_build(record):
                dropped[record.action, "a minimal build fails to run it"] += 1
            elif record in faulty or not releases & target.release:
                dropped[record.action, f"ONNX Runtime {target.release.oldest} lacks it"] += 1
            else:
                kept.append(record)
        graph.saved_optimizations = kept
    return [
        f"The saved fusion {printable(action)} is left out ({count} in all), since {cause}. Its "
        "nodes run unfused."
        for (action, cause), count in dropped.items()
    ]
