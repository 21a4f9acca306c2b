"""Nodes that WebGPU takes, and then computes wrongly."""

from ort_convert.graph.model import Node
from ort_convert.graph.value_types import ValueType


def fault_of(node: Node, types: dict[str, ValueType]) -> str:
    """What the kernel does, or "" if it is right."""
    label = node.operation.label
    if label == "com.microsoft.FusedConv" and any(node.inputs[3:]):
        return "ignores the residual input"
    if label == "com.microsoft.MultiHeadAttention":
        return "is wrong on software drivers, and untried on others"
    return ""
