"""The nodes that a session makes at load when it replays a file's saved fusions."""

from collections.abc import Iterator

from ort_convert.graph.model import Graph, Node, Operation, SavedOptimization
from ort_convert.graph.value_types import shape_of
from ort_convert.target.operators.catalogue import find_schema
from ort_convert.target.operators.saved_fusions import fused_nodes, produced_operation

CHANNELS_LAST = {"QLinearConv": "QLinearConv", "MaxPool": "NhwcMaxPool"}


def replayed_nodes(graph: Graph, opset: int) -> dict[Node, bool]:
    """Say of each node whether the NHWC pass, which follows at the default level, replaces it.

    A node has only those of its values that can be told from the fused nodes.
    """
    made = [node for saved, nodes in fused_nodes(graph) for node in _made_by(saved, nodes)]
    # The NHWC pass moves each convolution of known rank, and a pooling that directly follows one.
    # How much further it goes depends on its estimate of the cost.
    convs = (node for node in made if node.operation.label == "QLinearConv" and node.inputs)
    moved = {node for node in convs if shape_of(graph.types.get(node.inputs[0])) is not None}
    results = {name for node in moved for name in node.outputs}
    pools = (node for node in made if node.operation.label == "MaxPool")
    moved |= {n for n in pools if results.intersection(n.inputs) and not any(n.outputs[1:])}
    made += [new for node in made if node in moved for new in _with_channels_last(node, opset)]
    return {node: node in moved for node in made}


def _with_channels_last(node: Node, opset: int) -> Iterator[Node]:
    name = CHANNELS_LAST[node.operation.op_type]
    yield Node(Operation(name, (), "com.microsoft", 1), node.inputs, node.outputs)
    if schema := find_schema("", "Transpose", opset):
        yield Node(Operation("Transpose", (), "", schema.since_version), node.inputs, node.outputs)


def _made_by(saved: SavedOptimization, selected: list[Node]) -> Iterator[Node]:
    # A record lists the nodes before its target, the target, and the nodes after it.

    target = next((n for n in selected if n.operation.op_type != "DequantizeLinear"), None)
    inputs, outputs = _quantized_values(target, selected) if target else ([], [])
    if target and not saved.produced and saved.action.startswith("drop"):
        # The target stays, and takes the quantised values themselves.
        yield Node(target.operation, inputs, outputs)
    # A fused node begins with its target's first input; the others move up for the scales.
    known = (inputs[:1], outputs) if len(saved.produced) == 1 else ([], [])
    for operation in filter(None, map(produced_operation, saved.produced)):
        yield Node(operation, *known)


def _quantized_values(target: Node, selected: list[Node]) -> tuple[list[str], list[str]]:
    """The target's inputs and outputs, as they are beyond the selected DQ and Q nodes."""
    before: dict[str, str] = {}
    after: dict[str, str] = {}
    for node in (node for node in selected if node.inputs and node.outputs):
        if node.operation.op_type == "DequantizeLinear":
            before[node.outputs[0]] = node.inputs[0]
        elif node.operation.op_type == "QuantizeLinear":
            after[node.inputs[0]] = node.outputs[0]
    return [before.get(n, n) for n in target.inputs], [after.get(n, n) for n in target.outputs]
