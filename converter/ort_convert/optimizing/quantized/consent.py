"""The products whose float input may be rounded to bytes, though only their weights are quantised.

The model does not ask for that. We do it only where the runtime's own optimiser does, which is
what a user of the `.onnx` file has had all along.
"""

from ort_convert.graph.model import Node
from ort_convert.optimizing.matching import DEQUANTIZE, QUANTIZE, fixed, input_at
from ort_convert.rewriting.draft import Draft
from ort_convert.rewriting.editor import Editor


def rounded_products(draft: Draft) -> set[Node]:
    """It goes by the graph as it was exported, so it comes before any rewrite."""
    nodes = draft.model.graph.nodes
    if not any(node.operation.label in DEQUANTIZE for node in nodes):
        return set()
    graph = Editor(draft)
    products = (node for node in nodes if node.operation.label in ("MatMul", "Gemm"))
    return {node for node in products if _has_own_weights(graph, node) and _is_plain(graph, node)}


def _has_own_weights(graph: Editor, product: Node) -> bool:
    name = product.inputs[1]
    while identity := graph.sole_producer(name, "Identity"):
        name = identity.inputs[0]
    dequantize = graph.sole_producer(name, *DEQUANTIZE)
    return dequantize is not None and graph.use_count(dequantize.inputs[0]) == 1


def _is_plain(graph: Editor, product: Node) -> bool:
    operation, y = product.operation, product.outputs[0]
    readers = {reader.operation.label for reader in graph.consumers(y)}
    if readers.intersection(QUANTIZE):
        return False
    if operation.label == "MatMul":  # The runtime makes some a Gemm first, and then leaves them.
        return "Add" not in readers or (graph.rank(y) != 2 and fixed(graph.shape(y)) is None)
    bias = input_at(product, 2)
    is_vector = not bias or (graph.rank(bias) == 1 and graph.constant(bias) is not None)
    return is_vector and not operation.get("transB")
