"""Give a matrix product its bias, its Transposes, its scale and its quantisation."""

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import (
    FLOATS,
    broadcasts_into,
    input_at,
    line,
    other_input,
    swapped,
)
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.rules.scales import MOST_MOVED
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause, NoMatchError, NotExpressibleError
from ort_convert.target.operators.traits import DEQUANTIZE
from ort_convert.target.operators.typed_node import fixed_sizes

FUSED_MATMUL = "com.microsoft.FusedMatMul"
TO_FLOAT = "com.microsoft.MatMulIntegerToFloat"
DYNAMIC = "com.microsoft.DynamicQuantizeMatMul"
BIAS_INPUT = {TO_FLOAT: 6, DYNAMIC: 4}
SINGLE = ((), (1,))


def _is_quantized(graph: Editor, product: Node) -> bool:
    return any(graph.producer(name, *DEQUANTIZE) for name in product.inputs)


def _is_matrix(graph: Editor, name: str) -> bool:
    """Whether the value is a matrix of known sizes. On an empty one, kernels skip the bias."""
    sizes = fixed_sizes(graph.shape(name)) or []
    return len(sizes) == 2 and all(sizes)


@rule("Add", stage=Stage.FOLD)
def matmul_to_gemm(g: Rewriter, node: Node) -> bool:
    """MatMul(a, b) + c  →  Gemm(a, b, c), where a and b have two axes."""
    for name, bias in (node.inputs, node.inputs[::-1]):
        if product := g.graph.producer(name, "MatMul"):
            try:
                _check_gemm(g, product, bias)
            except NotExpressibleError as error:
                g.give_up(error)  # The other term may be a product too.
            else:
                return g.replace(g.Gemm(*product.inputs, bias))
    return False


def _check_gemm(g: Rewriter, product: Node, bias: str) -> None:
    graph, name = g.graph, product.outputs[0]
    ranks = set(map(graph.rank, product.inputs))
    is_plain = graph.element(name) in FLOATS and not _is_quantized(graph, product)
    if name == bias or not is_plain or ranks - {2, None} or (graph.rank(bias) or 0) > 2:
        raise NoMatchError("it is no product of float matrices with a bias")
    g.require_readers(name)
    g.require(ranks == {2}, "the rank of a factor is not known", Cause.OPEN_SIZE)
    shapes = graph.shape(bias), graph.shape(name)
    cause = Cause.OPEN_SIZE if None in map(fixed_sizes, shapes) else Cause.OTHER
    g.require(broadcasts_into(*shapes), "the bias may have a larger shape than the product", cause)
    # Old kernels leave the bias out where there is nothing to sum.
    g.require_depth((product.inputs[1], 0))


@rule("Gemm", stage=Stage.FOLD)
def fold_transpose_into_gemm(g: Rewriter, node: Node) -> bool:
    """Gemm(Transpose(a), b)  →  Gemm(a, b, transA=1), and likewise for b."""
    return _fold_transposes(g, node, "Gemm")


@rule("MatMul", FUSED_MATMUL, stage=Stage.FUSE, level=CPU)
def fuse_transpose_into_matmul(g: Rewriter, node: Node) -> bool:
    """MatMul(a, Transpose(b))  →  FusedMatMul(a, b, transB=1), and likewise for a."""
    if node.operation.get("transBatchA") or node.operation.get("transBatchB"):
        return False
    is_plain = all((g.graph.rank(name) or 0) > 1 for name in node.inputs)
    return is_plain and _fold_transposes(g, node, FUSED_MATMUL)


def _fold_transposes(g: Rewriter, node: Node, label: str) -> bool:
    inputs, flags = list(node.inputs), {}
    for index, flag in enumerate(("transA", "transB")):
        if source := swapped(g.graph, inputs[index]):
            inputs[index], flags[flag] = source, int(not node.operation.get(flag))
    return bool(flags) and g.replace(g.again(node, *inputs, label=label, **flags))


@rule("Mul", "Div", "MatMul", FUSED_MATMUL, stage=Stage.FUSE, level=CPU)
def fuse_scale_into_matmul(g: Rewriter, node: Node) -> bool:
    """MatMul(a, b) * s or MatMul(a * s, b)  →  FusedMatMul(a, b, alpha=s), for one number s."""
    graph = g.graph
    if step := line(graph, node):
        product, factor = graph.sole_producer(step.x, "MatMul", FUSED_MATMUL), step.scale
        inputs = list(product.inputs) if product else []
    elif node.operation.label in ("Mul", "Div"):
        return False
    else:
        product, factor, inputs = node, 1.0, list(node.inputs)
        for index, name in enumerate(node.inputs):
            if step := line(graph, graph.sole_producer(name, "Mul", "Div")):
                inputs[index], factor = step.x, factor * step.scale
    if product is None or factor == 1 or _is_quantized(graph, product):
        return False
    alpha = factor * product.operation.get("alpha", 1)
    if not 1 / MOST_MOVED <= abs(alpha) <= MOST_MOVED:
        return False
    return g.replace(g.again(product, *inputs, label=FUSED_MATMUL, alpha=alpha))


@rule("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", stage=Stage.FUSE, level=CPU)
def fuse_activation_into_gemm(g: Rewriter, node: Node) -> bool:
    """Relu(Gemm(a, b))  →  FusedGemm(a, b), and likewise for Sigmoid and other activations."""
    gemm = g.graph.producer(node.inputs[0], "Gemm")
    if gemm is None or _is_quantized(g.graph, gemm):
        return False
    g.require_readers(node.inputs[0])
    g.require_depth((gemm.inputs[1], gemm.operation.get("transB")))
    attributes = {f"activation_{a.name}": a for a in node.operation.attributes}
    label, name = "com.microsoft.FusedGemm", node.operation.op_type
    return g.replace(g.again(gemm, *gemm.inputs, label=label, activation=name, **attributes))


@rule("MatMulInteger", stage=Stage.RECOGNIZE, level=CPU, gpu=True)
def fuse_scales_into_integer_matmul(g: Rewriter, node: Node) -> bool:
    """Cast(MatMulInteger(a, b)) * (s * t)  →  MatMulIntegerToFloat(a, b, s, t)."""
    graph, (a, b) = g.graph, node.inputs[:2]
    cast = graph.sole_consumer(node.outputs[0], "Cast")
    scaling = cast and graph.sole_consumer(cast.outputs[0], "Mul")
    both = cast and scaling and graph.producer(other_input(scaling, cast.outputs[0]), "Mul")
    if not (scaling and both and _is_matrix(graph, b)) or graph.element(both.outputs[0]) != FLOAT:
        return False
    a_zero, b_zero = input_at(node, 2), input_at(node, 3)
    per_column = (*SINGLE, (graph.size(b, 1),))
    if (a_zero and g.shape(a_zero) not in SINGLE) or (b_zero and g.shape(b_zero) not in per_column):
        return False
    orders = both.inputs, both.inputs[::-1]
    for a_scale, b_scale in sorted(orders, key=lambda scales: not graph.constant(scales[1])):
        if g.shape(a_scale) in SINGLE and g.shape(b_scale) in per_column:
            y = g.ms.MatMulIntegerToFloat(a, b, a_scale, b_scale, a_zero, b_zero)
            return g.commit({scaling.outputs[0]: y})
    return False


@rule("Add", stage=Stage.RECOGNIZE, level=CPU, gpu=True)
def fuse_bias_into_integer_matmul(g: Rewriter, node: Node) -> bool:
    """MatMulIntegerToFloat(a, b) + bias  →  MatMulIntegerToFloat(a, b, bias)."""
    graph = g.graph
    for name, bias in (node.inputs, node.inputs[::-1]):
        product = graph.sole_producer(name, *BIAS_INPUT)
        if product is None or input_at(product, BIAS_INPUT[product.operation.label]):
            continue
        at, columns = BIAS_INPUT[product.operation.label], graph.size(product.inputs[1], 1)
        # The kernel applies scales of other shapes after the bias.
        *a_scale, b_scale = map(graph.shape, product.inputs[2 : 4 if at == 6 else 3])
        is_plain = b_scale in (*SINGLE, (columns,)) and all(shape in SINGLE for shape in a_scale)
        fits = graph.shape(bias) == (columns,) and name != bias
        if is_plain and fits and _is_matrix(graph, product.inputs[1]):
            return g.replace(g.again(product, *(input_at(product, n) for n in range(at)), bias))
    return False


@rule(TO_FLOAT, stage=Stage.FUSE, level=CPU, exact=True, gpu=True)
def fuse_dynamic_quantization(g: Rewriter, node: Node) -> bool:
    """MatMulIntegerToFloat(DynamicQuantizeLinear(x), w)  →  DynamicQuantizeMatMul(x, w).

    The product must be the only reader, since products of one input share its quantisation.
    """
    graph = g.graph
    a, b, a_scale, b_scale, a_zero, b_zero, bias = (input_at(node, n) for n in range(7))
    quantize = graph.producer(a, "DynamicQuantizeLinear")
    if not (quantize and _is_matrix(graph, b)) or list(quantize.outputs) != [a, a_scale, a_zero]:
        return False
    if any(graph.sole_consumer(name) is not node for name in quantize.outputs):
        return False
    if g.shape(b_scale) not in (*SINGLE, (graph.size(b, 1),)):
        return False
    return g.replace(g.ms.DynamicQuantizeMatMul(quantize.inputs[0], b, b_scale, b_zero, bias))
