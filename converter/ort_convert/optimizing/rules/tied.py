"""Let a product read tied weights as they lie, where folding their Transpose would copy them."""

from ort_convert.graph.model import Node
from ort_convert.optimizing.matching import FLOATS, permutation
from ort_convert.optimizing.rule import Rewriter, Stage, rule
from ort_convert.optimizing.weights import HELD


@rule("Transpose", stage=Stage.SIMPLIFY)
def read_tied_weights_transposed(g: Rewriter, node: Node) -> bool:
    """MatMul(x, Transpose(w))  →  Gemm or FusedMatMul(x, w, transB=1), for large tied w."""
    graph, (name,), (turned,) = g.graph, node.inputs, node.outputs
    weights = graph.constant(name)
    if weights is None or weights.element not in FLOATS or weights.expected_length <= HELD:
        return False
    is_tied = graph.use_count(name) > 1 or name not in graph.initializers
    if not (is_tied or weights.payload in g.run.tied) or graph.is_output(turned):
        return False
    if list(permutation(graph, node) or ()) != [1, 0]:
        return False
    results = {}
    for reader in graph.consumers(turned):
        if reader.operation.label != "MatMul" or reader.inputs[0] == turned:
            return False
        results[reader.outputs[0]] = _product(g, reader.inputs[0], name, weights.dims[0])
    return bool(results) and g.commit(results)


def _product(g: Rewriter, x: str, weights: str, columns: int) -> str:
    if g.is_for_cpu and g.rank(x) > 1:
        return g.ms.FusedMatMul(x, weights, transB=1)
    if g.rank(x) == 2:
        return g.Gemm(x, weights, transB=1)
    product = g.Gemm(g.Flatten(x, axis=g.rank(x) - 1), weights, transB=1)
    shape = g.Concat(g.slice(g.Shape(x), 0, 0, -1), g.ints(columns), axis=0)
    return g.Reshape(product, shape, allowzero=1)
