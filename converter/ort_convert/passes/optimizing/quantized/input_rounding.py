"""The products whose float input may be rounded to bytes, though only their weights are quantised.

The model does not ask for that. We do it only where the runtime's own optimiser does, which is
what a user of the `.onnx` file has had all along.
"""

from ort_convert.graph.elements import FLOAT, INT4, UINT4
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import input_at
from ort_convert.passes.optimizing.quantized.matrices import BLOCK_SIZES
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.target.checks.support import releases_to_keep
from ort_convert.target.operators.releases import NO_RELEASES, Releases, releases_from
from ort_convert.target.operators.traits import QUANTIZE
from ort_convert.target.operators.typed_node import fixed_sizes
from ort_convert.target.target import Target

FIRST_ROUNDING = "1.19"  # From this release, a float32 MatMul with four-bit blocks is rounded.
FIRST_ROUNDING_MORE = "1.25"  # From this release, the other quantised products are too.


def rounded_products(draft: Draft, target: Target) -> set[Node]:
    """The products of the exported graph whose input every targeted release rounds."""
    nodes = draft.model.graph.nodes
    if not any(node.operation.label == "DequantizeLinear" for node in nodes):
        return set()
    graph, releases = Editor(draft), releases_to_keep(draft.model, target)
    products = (node for node in nodes if node.operation.label in ("MatMul", "Gemm"))
    return {n for n in products if not releases - _rounding(graph, n) and _is_plain(graph, n)}


def _rounding(graph: Editor, product: Node) -> Releases:
    """The releases that make a MatMulNBits of a product with such weights."""
    name = product.inputs[1]
    while identity := graph.sole_producer(name, "Identity"):
        name = identity.inputs[0]
    source = graph.sole_producer(name, "DequantizeLinear")
    if source is None or any(graph.use_count(x) > 1 for x in source.inputs[:2]):
        return NO_RELEASES
    if input_at(source, 2) and graph.shape(source.inputs[2]) != graph.shape(source.inputs[1]):
        return NO_RELEASES
    (codes, scales), get = source.inputs[:2], source.operation.get
    if get("block_size"):
        if get("block_size") not in BLOCK_SIZES or get("axis") != 0:
            return NO_RELEASES
        is_four_bits = graph.element(codes) in (INT4, UINT4)
        if is_four_bits and product.operation.label == "MatMul" and graph.element(name) == FLOAT:
            return releases_from(FIRST_ROUNDING)
    elif graph.rank(scales) and (get("axis") != 1 or graph.size(scales, 0) != graph.size(codes, 1)):
        return NO_RELEASES
    return releases_from(FIRST_ROUNDING_MORE)


def _is_plain(graph: Editor, product: Node) -> bool:
    operation, y = product.operation, product.outputs[0]
    readers = {reader.operation.label for reader in graph.consumers(y)}
    is_passed_on = any(
        reader.operation.label == "Cast" and graph.element(reader.outputs[0]) == graph.element(y)
        for reader in graph.consumers(y)
    )
    if is_passed_on or readers.intersection((*QUANTIZE, "Relu", "Clip", "Identity", "Dropout")):
        return False
    if operation.label == "MatMul":  # The runtime makes MatMul and Add a Gemm, and leaves that.
        return "Add" not in readers or (graph.rank(y) != 2 and fixed_sizes(graph.shape(y)) is None)
    bias = input_at(product, 2)
    is_vector = not bias or (graph.rank(bias) == 1 and graph.constant(bias) is not None)
    return is_vector and not operation.get("transB")
