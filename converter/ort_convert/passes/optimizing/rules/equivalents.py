"""Replace an operator or an operand by an equivalent that the kernels run faster."""

from math import prod

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import (
    FLOATS,
    exponent,
    ints_given,
    is_in_group,
    same_shape,
)
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule

WIDE = 256  # With so many elements behind its axis, a Softmax is faster as five nodes.
MOST_CLASSES = 256


@rule("Pow", stage=Stage.LAY_OUT, exact=True)
def multiply_for_power(g: Rewriter, node: Node) -> bool:
    """Pow(x, 2)  →  x * x, and in float32 likewise for the powers 3 and 4."""
    x, power = node.inputs[0], exponent(g.graph, node)
    # Each product rounds, which float16 cannot afford twice.
    powers = (2, 3, 4) if g.element(x) == FLOAT else (2,)
    if power not in powers or g.element(x) not in FLOATS or is_in_group(g.graph, node):
        return False
    if power != 2:
        g.check_rounding(node.outputs[0])
    square = g.Mul(x, x)
    return g.replace(square if power == 2 else g.Mul(square, x if power == 3 else square))


@rule("Add", "Sub", "Mul", "Div", stage=Stage.LAY_OUT, exact=True)
def make_operand_scalar(g: Rewriter, node: Node) -> bool:
    """x * [c]  →  x * c, where the last axis of x has size 1; likewise for +, - and /.

    Against a last axis of size 1, the kernels take a vector of one number element by element.
    """
    graph = g.graph
    for index, (name, x) in enumerate((node.inputs, node.inputs[::-1])):
        operand = graph.constant(name)
        if operand and operand.dims and operand.element_count == 1 and graph.size(x, -1) == 1:
            inputs = [x]
            inputs.insert(index, g.tensor(operand._replace(dims=())))
            return len(operand.dims) <= g.rank(x) and g.replace(g.again(node, *inputs))
    return False


@rule("Softmax", "LogSoftmax", stage=Stage.RECOGNIZE, exact=True)
def remove_flattening_around_softmax(g: Rewriter, node: Node) -> bool:
    """Reshape(Softmax(Flatten(x)))  →  Softmax(x), over the last axis; also LogSoftmax.

    onnx's version converter adds these two nodes, even where the last axis alone is meant.
    """
    graph = g.graph
    flatten = graph.sole_producer(node.inputs[0], "Flatten")
    back = graph.sole_consumer(node.outputs[0], "Reshape")
    if not (flatten and back) or node.operation.get("axis") not in (-1, 1):
        return False
    x, rank = flatten.inputs[0], g.rank(flatten.inputs[0])
    if not rank or flatten.operation.get("axis") not in (-1, rank - 1):
        return False
    # A size of 0 in the target would be copied from the matrix: that fails, or changes the shape.
    if not same_shape(graph, x, back.outputs[0]):
        return False
    return g.commit({back.outputs[0]: g.again(node, x, axis=rank - 1)})


@rule("Softmax", stage=Stage.LAY_OUT, level=CPU)
def spell_out_inner_softmax(g: Rewriter, node: Node) -> bool:
    """Softmax(x) over an inner axis  →  e / ReduceSum(e), where e = Exp(x - ReduceMax(x)).

    The kernel transposes there and back, and is slow on short rows.
    """
    x, axis = node.inputs[0], node.operation.get("axis")
    shape = g.graph.shape(x) or ()
    if node.operation.since_version < 13 or not -len(shape) <= axis < len(shape):
        return False
    count, *inner = shape[axis:]
    is_wide = inner and prod(size if isinstance(size, int) else WIDE for size in inner) >= WIDE
    if not is_wide or count not in range(2, MOST_CLASSES) or g.element(x) != FLOAT:
        return False
    if is_in_group(g.graph, node):
        return False
    axes = [axis % len(shape)]
    powers = g.Exp(g.Sub(x, g.with_axes("ReduceMax", x, axes)))
    return g.replace(g.Div(powers, g.with_axes("ReduceSum", powers, axes)))


@rule("ReduceMean", stage=Stage.LAY_OUT, level=CPU)
def pool_for_the_web(g: Rewriter, node: Node) -> bool:
    """ReduceMean(x) over an image  →  GlobalAveragePool(x), with `--target-platform web`."""
    x, axes = node.inputs[0], ints_given(g.graph, node, "axes", 1)
    if not g.target.platform.has_plain_kernels or g.graph.rank(x) != 4:
        return False
    if any(reader.operation.label == "Sub" for reader in g.graph.consumers(node.outputs[0])):
        return False  # A norm magnifies the last bit of a constant channel's mean.
    is_filled = all(map(g.graph.is_positive, g.shape(x) or ()))
    is_spatial = sorted(axis % 4 for axis in axes or ()) == [2, 3]
    is_pool = is_filled and is_spatial and bool(node.operation.get("keepdims"))
    return is_pool and g.element(x) == FLOAT and g.replace(g.GlobalAveragePool(x))
