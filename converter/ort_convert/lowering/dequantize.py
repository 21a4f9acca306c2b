"""Give each consumer of a DequantizeLinear its own copy, as the runtime always does.

Accelerators run a node quantised only when it forms a group with DequantizeLinear nodes of its own.
"""

from ort_convert.graph.model import Graph, Node
from ort_convert.graph.walk import captured_names
from ort_convert.lowering.plans import Planner

DEQUANTIZE = {"DequantizeLinear", "com.microsoft.DequantizeLinear"}


def unshare_dequantize_nodes(graph: Graph, planner: Planner) -> None:
    candidates = [node for node in graph.nodes if node.operation.op_type == "DequantizeLinear"]
    producers = {node.outputs[0]: node for node in candidates if node.operation.label in DEQUANTIZE}
    if not producers:
        return
    taken = set(graph.outputs).union(*(captured_names(node.operation) for node in graph.nodes))
    nodes = []
    for node in graph.nodes:
        inputs = list(node.inputs)
        for slot, name in enumerate(inputs):
            if name in producers and name in taken:
                original = producers[name]
                inputs[slot] = copy = planner.fresh_name(f"{name}/copy")
                graph.types[copy] = graph.types[name]
                nodes.append(
                    Node(original.operation, original.inputs, [copy], copy, original.index)
                )
            taken.add(name)
        node.inputs = inputs
        nodes.append(node)
    graph.nodes = nodes
