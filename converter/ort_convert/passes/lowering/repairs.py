"""Mend what keeps the model of an ORT file from loading, where its meaning stays."""

from collections import Counter
from functools import cache

from ort_convert.errors import printable
from ort_convert.graph.model import Model, Operation, OrtModel
from ort_convert.graph.walk import all_graphs, all_operations
from ort_convert.target.checks.wiring import custom_keys, schema_of
from ort_convert.target.faults import faults_of
from ort_convert.target.operators.catalogue import find_schema, newest_opset
from ort_convert.target.operators.releases import OLDEST_RELEASE
from ort_convert.target.operators.saved_fusions import (
    needs_full_build,
    replayed_convolutions,
    replaying_releases,
)
from ort_convert.target.operators.signatures import as_stored
from ort_convert.target.operators.typed_node import TypedNode
from ort_convert.target.target import Target

HIGHEST_COMMON_OPSET = newest_opset("", OLDEST_RELEASE)
# A later version of these means something else by the same inputs and default attributes.
REDEFINED = {"DFT", "GroupNormalization", "Hardmax", "LogSoftmax", "RoiAlign", "Softmax"}


def match_versions_to_opsets(model: Model) -> None:
    """Give a node that is too new for its opset the version that a full build looks up."""

    @cache
    def matched(operation: Operation) -> Operation:
        opset = model.opsets.get(operation.domain, 0)
        stated, due = schema_of(operation), find_schema(operation.domain, operation.op_type, opset)
        if not (stated and due and due.since_version < operation.since_version):
            return operation
        if operation.op_type in REDEFINED:
            return operation
        later = {a.name: a.value for a in stated.defaults if a.name not in due.attributes}
        kept = [a for a in operation.attributes if a.name not in later or later[a.name] != a.value]
        return Operation(operation.op_type, kept, operation.domain, due.since_version)

    for graph in all_graphs(model.graph):
        for node in graph.nodes:
            node.operation = matched(node.operation)


def needs_renewal(model: OrtModel, target: Target) -> bool:
    """Whether converting the source again would let more builds or releases load the model."""
    graphs = all_graphs(model.graph)
    if any(needs_full_build(record) for graph in graphs for record in graph.saved_optimizations):
        return True
    for operation in all_operations(model.graph):
        schema = schema_of(operation, target.release)
        if schema is None:
            if not all(key in model.resolver for key in custom_keys(operation, model.opsets)):
                return True
        elif not {*operation.attributes} <= {*as_stored(operation, schema).attributes}:
            return True
    return unused_opset_is_high(model)


def unused_opset_is_high(model: Model) -> bool:
    is_high = model.opsets.get("", 0) > HIGHEST_COMMON_OPSET
    return is_high and all(operation.domain for operation in all_operations(model.graph))


def lower_unused_opset(model: Model) -> None:
    """Layout passes need the default domain imported. Unused, it must keep no release out."""
    if unused_opset_is_high(model):
        model.opsets[""] = HIGHEST_COMMON_OPSET


def drop_unreplayable_fusions(model: OrtModel, target: Target) -> list[str]:
    """Return the warnings. The nodes of a dropped fusion run as they are."""
    dropped: Counter[tuple[str, str]] = Counter()
    for graph in all_graphs(model.graph):
        faulty = {
            record
            for record, conv, fused in replayed_convolutions(graph)
            for fault in faults_of(TypedNode(fused, conv.inputs, graph.types.get), target.platform)
            if fault.releases & target.release
        }
        kept = []
        for record in graph.saved_optimizations:
            releases = replaying_releases(record)
            if not releases:
                dropped[record.action, "the runtime fails to replay it"] += 1
            elif needs_full_build(record):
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
