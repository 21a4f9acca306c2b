"""A model without the two losses of its integer kernels, so that its parts can be held exactly.

MatMulNBits may round its input to eight bits. And x86 without VNNI adds pairs of unsigned times
signed bytes in 16 bits, where they can saturate.
"""

import numpy as np

from ort_convert.graph.elements import INT8, UINT8
from ort_convert.graph.model import Graph, Node, Tensor
from ort_convert.graph.streams.payloads import read_all
from ort_convert.graph.value_types import TensorType
from ort_convert.graph.walk import all_graphs, renamed
from ort_convert.passes.optimizing.quantized.saturation import KERNELS

EIGHT_BITS = 4  # As an `accuracy_level`.
UNSIGNED = "ort_convert/unsigned/"


def rounds_input(node: Node) -> bool:
    operation = node.operation
    return operation.op_type == "MatMulNBits" and operation.get("accuracy_level") == EIGHT_BITS


def weight_count(node: Node) -> int:
    """Of a MatMulNBits, and 0 of any other node."""
    return int(node.operation.get("K", 0) * node.operation.get("N", 0))


def is_integer_product(node: Node) -> bool:
    return node.operation.label in KERNELS


def made_exact(original: Graph) -> Graph:
    root = renamed(original, str)
    graphs = all_graphs(root)
    signed = {t.name: t for graph in graphs for t in graph.initializers if t.element == INT8}
    signed[""] = Tensor("", INT8, (), b"\0")  # An absent zero point.
    types = {name: kind for graph in graphs for name, kind in graph.types.items()}
    unsigned: dict[str, Tensor] = {}
    for node in (node for graph in graphs for node in graph.nodes):
        if rounds_input(node):
            kept = [a for a in node.operation.attributes if a.name != "accuracy_level"]
            node.operation = node.operation.with_attributes(kept)
        elif pairs := KERNELS.get(node.operation.label):
            places = [*pairs, *pairs.values()]
            inputs = [*node.inputs, *[""] * (max(places) + 1 - len(node.inputs))]
            is_signed = getattr(types.get(inputs[0]), "element", None) == INT8
            if not is_signed and all(inputs[at] in signed for at in places):
                for at in places:
                    tensor = _unsigned(signed[inputs[at]])
                    inputs[at], unsigned[tensor.name] = tensor.name, tensor
                node.inputs = inputs
    root.initializers += unsigned.values()
    root.types |= {name: TensorType(UINT8, tensor.dims) for name, tensor in unsigned.items()}
    return root


def _unsigned(tensor: Tensor) -> Tensor:
    raised = np.frombuffer(read_all(tensor.payload), np.uint8) ^ 0x80
    return Tensor(UNSIGNED + tensor.name, UINT8, tensor.dims, raised.tobytes())
