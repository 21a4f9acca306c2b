"""Fold constant scales and shifts into the weights on either side of them."""

import numpy as np

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.layers import (
    LAYERS,
    cancels,
    takes_shift,
    with_input_affine,
    with_output_affine,
)
from ort_convert.passes.optimizing.matching import (
    AFFINE,
    RESHAPES,
    Affine,
    affine,
    affine_after,
    composed,
    input_at,
    is_in_group,
    line,
    values,
)
from ort_convert.passes.optimizing.rule import Rewriter, Stage, rule
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause, NoMatchError, NotExpressibleError

MOVES = (*RESHAPES, "Transpose")
# Per operator, the inputs that its output is proportional to when all are scaled alike.
SCALED_INPUTS = {
    "com.microsoft.DynamicQuantizeMatMul": (2, 4),
    "com.microsoft.MatMulIntegerToFloat": (3, 6),
}
MOST_STEPS = 8
MOST_SHIFTED = 4  # Rounded weights multiply an input's offset by their error.
MOST_MOVED = 2.0**12  # A larger factor may take the values between out of their type's range.
LEAST_MOVED_IN_FLOAT16 = 2.0**-4


@rule(*AFFINE, "BatchNormalization", stage=Stage.FOLD)
def fold_affine_after_layer(g: Rewriter, node: Node) -> bool:
    """Conv(x, w, b) * s + t  →  Conv(x, w * s, b * s + t), as for a BatchNormalization.

    The layer may also be ConvTranspose, Gemm or MatMul. The constants vary by channel at most.
    """
    graph, found = g.graph, g.match(lambda view: _layer_before(view, node))
    if found is None:
        return False
    layer, step = found
    if layer.operation.label == "MatMul" and node.operation.label == "BatchNormalization":
        product = with_output_affine(g, layer, step.scale, np.zeros(()))
        return g.replace(g.Add(product, g.checked_like(step.shift, step.x)))
    # Take the whole run at once, so that the weights are rounded, and read, only once.
    last = node
    while layer.operation.label != "MatMul" and (after := graph.sole_consumer(last.outputs[0])):
        further = affine(graph, after)
        if further is None or max(further.scale.size, further.shift.size) > 1:
            break
        if cancels(further.shift) or cancels(step.shift):  # The source may round by adding.
            break
        last, step = after, composed(step, further)
    return g.commit({last.outputs[0]: with_output_affine(g, layer, step.scale, step.shift)})


def _layer_before(graph: Editor, node: Node) -> tuple[Node, Affine] | None:
    if not (found := affine_after(graph, node, *LAYERS)):
        return None
    layer, step = found
    if not graph.constant(layer.inputs[1]):
        return None
    needs_bias = node.operation.label != "BatchNormalization" and step.shift.any()
    return None if needs_bias and layer.operation.label == "MatMul" else (layer, step)


@rule("Mul", "Div", "Neg", stage=Stage.FOLD)
def fold_scale_upstream(g: Rewriter, node: Node) -> bool:
    """Reshape(MatMul(x, w) + b) * s  →  Reshape(MatMul(x, w * s) + b * s), for one number s.

    The scale may move back through several Reshapes, biases and products, as in attention.
    """
    step = line(g.graph, node)
    if step is None or not 1 / MOST_MOVED <= abs(step.scale) <= MOST_MOVED:
        return False
    if g.element(step.x) != FLOAT and not LEAST_MOVED_IN_FLOAT16 <= abs(step.scale) <= 1:
        return False
    return g.replace(_absorbing(g, step.x, np.array(step.scale), MOST_STEPS))


@rule("Mul", "Div", stage=Stage.FOLD)
def fold_scale_past_bias(g: Rewriter, node: Node) -> bool:
    """(MatMul(x, w) + b) * s  →  MatMul(x, w * s) + b * s, for a scale s per output."""
    graph = g.graph
    step = affine(graph, node)
    biased = step and affine(graph, graph.sole_producer(step.x, "Add"))
    layer = biased and graph.sole_producer(biased.x, "MatMul")
    if not (step and biased and layer) or step.scale.size == 1 or cancels(biased.shift):
        return False
    product = with_output_affine(g, layer, step.scale, np.zeros(()))
    return g.replace(g.Add(product, g.checked_like(biased.shift * step.scale, step.x)))


def _absorbing(g: Rewriter, name: str, factor: Array, steps: int) -> str:
    """Draft the value times the factor, with no more nodes than make the value now."""
    graph = g.graph
    node = graph.sole_producer(name)
    if node is None or not steps or any(node.inputs.count(x) > 1 for x in node.inputs if x):
        raise NoMatchError("nothing takes the scale")
    label, inputs, step = node.operation.label, list(node.inputs), affine(graph, node)
    if label in LAYERS and graph.constant(inputs[1]):
        return with_output_affine(g, node, factor, np.zeros(()))
    if label in (*MOVES, "RotaryEmbedding") or (label == "Relu" and factor > 0):
        return g.again(node, _absorbing(g, inputs[0], factor, steps - 1), *inputs[1:])
    if step and label in ("Mul", "Div"):
        return g.Mul(step.x, g.checked_like(step.scale * factor, name))
    if step and label == "Add" and not cancels(step.shift):
        inner = _absorbing(g, step.x, factor, steps - 1)
        return g.Add(inner, g.checked_like(step.shift * factor, name))
    for index, operand in enumerate(inputs) if label == "Mul" else ():
        if (found := values(graph, operand)) is not None:
            return g.Mul(inputs[1 - index], g.checked_like(found * factor, name))
    if label in ("MatMul", "Mul"):
        try:
            return g.again(node, _absorbing(g, inputs[0], factor, steps - 1), inputs[1])
        except NotExpressibleError:
            return g.again(node, inputs[0], _absorbing(g, inputs[1], factor, steps - 1))
    if label not in SCALED_INPUTS:
        raise NoMatchError("nothing takes the scale")
    for index in SCALED_INPUTS[label]:
        if input_at(node, index):
            found = g.require(values(graph, inputs[index]), "the scale or the bias is not constant")
            inputs[index] = g.checked_like(found * factor, name)
    return g.again(node, *inputs)


@rule(*LAYERS, stage=Stage.FOLD)
def fold_affine_before_layer(g: Rewriter, node: Node) -> bool:
    """Conv(x * s + t, w, b)  →  Conv(x, w * s, a new bias), and likewise for matrix products."""
    graph = g.graph
    step = affine(graph, graph.sole_producer(node.inputs[0]))
    if step is None or not g.match(lambda view: view.constant(node.inputs[1])):
        return False
    if earlier := affine(graph, graph.sole_producer(step.x, "Mul", "Div")):
        step = composed(earlier, step)
    is_safe = not step.shift.any() or (not cancels(step.shift) and _is_rounded(g, step))
    g.require(is_safe, "the layer would subtract large numbers, and lose precision", Cause.ROUNDING)
    is_even = step.scale.size == 1 and (abs(step.shift) <= MOST_SHIFTED * abs(step.scale)).all()
    g.require(
        bool(is_even) or not g.policy.will_shrink,
        "the weights would then lose more to rounding",
        Cause.ROUNDING,
    )
    if not 1 / MOST_MOVED <= abs(step.scale).max(initial=0) <= MOST_MOVED:
        return False
    if takes_shift(node) or not step.shift.any():
        return g.replace(with_input_affine(g, node, *step))
    # The shift stays outside, where it does not meet the padding. The scale goes in.
    if earlier is None:
        return False
    shifted = g.Add(step.x, g.checked_like(step.shift / step.scale, step.x))
    return g.replace(with_input_affine(g, node, shifted, step.scale, np.zeros(())))


def _is_rounded(g: Rewriter, step: Affine) -> bool:
    """Whether the source has rounded `x * scale` before it shifts it.

    If not, as in `x - mean` on an input, the difference is exact however small it is.
    """
    if not _are_powers_of_two(step.scale).any():
        return True
    x = step.x
    for _ in range(MOST_STEPS):
        if node := g.graph.producer(x, *MOVES, "Relu", "Clip", "MaxPool"):
            x = node.inputs[0]
    return g.rounding.is_irregular(g.graph, x)


def _are_powers_of_two(numbers: Array) -> Array:
    return np.asarray(abs(np.frexp(numbers)[0]) == 0.5)


@rule("Div", stage=Stage.LAY_OUT, exact=True)
def divide_by_multiplying(g: Rewriter, node: Node) -> bool:
    """x / c  →  x * (1 / c), where c is a power of two."""
    step = affine(g.graph, node)
    if step is None or g.element(step.x) != FLOAT or is_in_group(g.graph, node):
        return False
    if not _are_powers_of_two(step.scale).all():
        return False
    return g.replace(g.Mul(step.x, g.checked_like(step.scale, step.x)))
