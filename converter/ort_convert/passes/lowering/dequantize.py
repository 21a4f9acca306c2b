"""Give each consumer of a DequantizeLinear its own copy, as the runtime always does.

Accelerators run a node quantised only when it forms a group with DequantizeLinear nodes of its own.
"""

from ort_convert.graph.model import Node
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.target.operators.traits import DEQUANTIZE


def unshare_dequantize_nodes(graph: Editor) -> None:
    nodes = graph.nodes()
    values = [node.outputs[0] for node in nodes if node.operation.label in DEQUANTIZE]
    taken = {name for name in values if graph.is_output(name) or graph.is_captured(name)}
    for node in nodes if values else ():
        inputs = list(node.inputs)
        for slot, name in enumerate(inputs):
            original = graph.producer(name, *DEQUANTIZE)
            if original and name in taken:
                found = graph.type(name) or graph.types[name]
                inputs[slot] = copy = graph.fresh_value(f"{name}/copy", found)
                twin = Node(original.operation, original.inputs, [copy], copy, original.index)
                graph.insert(twin, before=node)
            taken.add(name)
        if inputs != list(node.inputs):
            graph.set_inputs(node, inputs)
