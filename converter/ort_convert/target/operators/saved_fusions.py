"""Which releases can replay a saved fusion. A release that cannot refuses the whole file."""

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
from ort_convert.target.operators.catalogue import releases_with_kernel
from ort_convert.target.operators.releases import (
    ALL_RELEASES,
    NO_RELEASES,
    Releases,
    releases_before,
    releases_from,
)

QDQ, CONV_ACTIVATION = "QDQSelectorActionTransformer", "ConvActivationFusion"
FROM_THE_START = "drop dropDQ dropSplitQDQ 1DQ 2DQ *DQ Conv Gemm MatMul Where"
# This table was found by loading a record of each action in every wheel. A release skips the
# records of an optimiser that it does not run at load.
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
    CONV_ACTIVATION: {"ConvAct": ALL_RELEASES, "ConvAddRelu": releases_before("1.20")},
    "MatMulNBitsFusion": {"FuseBias": ALL_RELEASES},
}
# The runtime saves these actions without the node that they make, and then fails on that at load.
SAVED_WITHOUT_RESULT = {"MatMul", "dropSplitQDQ"}


def saved_fusions(graph: Graph) -> Sequence[SavedOptimization]:
    return graph.saved_optimizations if isinstance(graph, OrtGraph) else ()


def needs_full_build(record: SavedOptimization) -> bool:
    """Replaying counts each of a variadic node's inputs apart, which only a full build repairs."""
    return record.optimizer == QDQ and bool(record.selection.has_variadic_input)


def fused_nodes(graph: Graph) -> Iterator[tuple[SavedOptimization, list[Node]]]:
    """Give each saved fusion with the nodes that it selects."""
    if isinstance(graph, OrtGraph) and graph.saved_optimizations:
        nodes = {node.number: node for node in graph.nodes}
        for record in graph.saved_optimizations:
            yield record, [nodes[number] for number in record.node_indices if number in nodes]


def replayed_convolutions(graph: Graph) -> Iterator[tuple[SavedOptimization, Node, Operation]]:
    """Give each Conv to which a saved fusion adds an activation, and the FusedConv it becomes."""
    for record, members in fused_nodes(graph):
        if record.optimizer == CONV_ACTIVATION and len(members) > 1:
            conv = members[0]
            activation = Attribute("activation", Kind.STRING, members[-1].operation.op_type)
            attributes = [*conv.operation.attributes, activation]
            yield record, conv, Operation("FusedConv", attributes, "com.microsoft", 1)


def replaying_releases(record: SavedOptimization) -> Releases:
    if record.optimizer not in ACTIONS:
        return ALL_RELEASES
    if record.action in SAVED_WITHOUT_RESULT and not record.produced:
        return NO_RELEASES
    releases = ACTIONS[record.optimizer].get(record.action, NO_RELEASES)
    for made in map(produced_operation, record.produced):
        releases &= releases_with_kernel(made) if made else NO_RELEASES
    return releases


def produced_operation(identifier: str) -> Operation | None:
    """Read the `domain:name:version` of a node that a record makes. None means it is malformed."""
    domain, _, rest = identifier.partition(":")
    name, _, version = rest.rpartition(":")
    is_number = version.isascii() and version.isdigit() and len(version) < 10
    return Operation(name, (), domain, int(version)) if is_number else None
