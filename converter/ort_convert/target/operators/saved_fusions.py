"""Which releases can replay a saved fusion. One that cannot refuses the whole file."""

from collections.abc import Iterator, Sequence

from ort_convert.graph.model import (
    Attribute,
    Graph,
    Kind,
    Node,
    Operation,
    OrtGraph,
    SavedOptimization,
)
from ort_convert.target.operators.catalogue import operator_version
from ort_convert.target.operators.releases import ALL_RELEASES, NO_RELEASES, Releases, releases_from

QDQ, CONV_ACTIVATION = "QDQSelectorActionTransformer", "ConvActivationFusion"
FROM_THE_START = "drop dropDQ dropSplitQDQ 1DQ 2DQ *DQ Conv Gemm MatMul Where"
# Found by loading a record of each action in every wheel. A release skips the records of an
# optimiser that it does not run at load.
ACTIONS = {
    QDQ: {
        **dict.fromkeys(FROM_THE_START.split(), ALL_RELEASES),
        "drop_no_int16_support": releases_from("1.17"),
        "drop_no_int16_support_and_positive_scale": releases_from("1.19"),
        "DQMatMulToMatMulNBits": releases_from("1.19"),
        "1DQ_CPU": releases_from("1.24"),
        "1DQ_CPU_Softmax": releases_from("1.32"),
        "DQMatMulToMatMulNBits_A16": releases_from("1.32"),
    },
    CONV_ACTIVATION: {"ConvAct": ALL_RELEASES, "ConvAddRelu": ALL_RELEASES - releases_from("1.20")},
    "MatMulNBitsFusion": {"FuseBias": ALL_RELEASES},
}
# The runtime saves these without the node that they make, and then fails on that at load.
SAVED_WITHOUT_RESULT = {"MatMul", "dropSplitQDQ"}


def saved_fusions(graph: Graph) -> Sequence[SavedOptimization]:
    return graph.saved_optimizations if isinstance(graph, OrtGraph) else ()


def needs_full_build(record: SavedOptimization) -> bool:
    """Replaying counts each of a variadic node's inputs apart, which only a full build repairs."""
    return record.optimizer == QDQ and bool(record.selection.has_variadic_input)


def replayed_convolutions(graph: Graph) -> Iterator[tuple[SavedOptimization, Node, Operation]]:
    """Each Conv that a saved fusion gives an activation, and the FusedConv that it becomes."""
    records = [record for record in saved_fusions(graph) if record.optimizer == CONV_ACTIVATION]
    nodes = {n.number: n for n in graph.nodes} if records and isinstance(graph, OrtGraph) else {}
    for record in records:
        members = list(filter(None, map(nodes.get, record.node_indices)))
        if len(members) > 1:
            conv, activation = members[0], members[-1].operation.op_type
            attributes = [
                *conv.operation.attributes,
                Attribute("activation", Kind.STRING, activation),
            ]
            yield record, conv, Operation("FusedConv", attributes, "com.microsoft", 1)


def replaying_releases(record: SavedOptimization) -> Releases:
    if record.optimizer not in ACTIONS:
        return ALL_RELEASES
    if record.action in SAVED_WITHOUT_RESULT and not record.produced:
        return NO_RELEASES
    releases = ACTIONS[record.optimizer].get(record.action, NO_RELEASES)
    for identifier in record.produced:
        releases &= _releases_with_kernel(identifier)
    return releases


def _releases_with_kernel(identifier: str) -> Releases:
    domain, _, rest = identifier.partition(":")
    name, _, version = rest.rpartition(":")
    releases = NO_RELEASES
    if version.isascii() and version.isdigit() and len(version) < 10:
        for kernel in operator_version(domain, name, int(version)).kernels:
            releases |= kernel.releases
    return releases
