"""Keep nodes on a GPU, and give it fewer shaders to dispatch. A Reshape costs it nothing."""

import numpy as np

from ort_convert.graph.elements import BOOL, INT32, INT64, UINT8
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.value_types import TensorType
from ort_convert.passes.optimizing.matching import (
    FLOATS,
    input_at,
    known_ints,
    other_input,
    permutation,
    same_shape,
)
from ort_convert.passes.optimizing.rule import GPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.rules.attention import BY_HEADS
from ort_convert.passes.optimizing.rules.norms import NORMS
from ort_convert.passes.optimizing.rules.tied import unflattened
from ort_convert.passes.optimizing.weights import stacked, transposed
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause, NoMatchError
from ort_convert.target.operators.typed_node import fixed_sizes

COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# These pick their results from their first input, and the wide ones from any input.
SELECTIONS = dict.fromkeys(("Expand", "Gather", "ReduceMax", "ReduceMin", "Reshape", "Squeeze"), 1)
SELECTIONS |= dict.fromkeys(("Tile", "Transpose", "Unsqueeze"), 1)
WIDE_SELECTIONS = ("Concat", "Max", "Min", "Where")
MOST_SIBLINGS, MOST_BETWEEN = 8, 64


@rule("MatMul", stage=Stage.FUSE, level=GPU, exact=True)
def merge_sibling_products(g: Rewriter, node: Node) -> bool:
    """x @ a + s, x @ b + t, x @ c + u  →  Split(x @ Concat(a, b, c) + Concat(s, t, u))."""
    graph, x = g.graph, node.inputs[0]
    readers = graph.consumers(x) if graph.use_count(x) <= MOST_SIBLINGS else []
    layers = [found for reader in readers if (found := _layer(g, reader, x))]
    kinds = {(weights.element, weights.dims[0], bool(bias)) for _, weights, bias in layers}
    if len(layers) < 3 or len(kinds) > 1 or node is not _first(graph, readers, x):
        return False
    joined = transposed(stacked([transposed(weights, (1, 0)) for _, weights, _ in layers]), (1, 0))
    y = g.MatMul(x, g.cast(g.tensor(joined), g.element(x)))
    if biases := [bias for _, _, bias in layers if bias]:
        y = g.Add(y, g.tensor(stacked(biases)))
    parts = g.split(y, g.rank(x) - 1, [weights.dims[1] for _, weights, _ in layers])
    return g.commit({result: part for (result, _, _), part in zip(layers, parts, strict=True)})


def _first(graph: Editor, readers: list[Node], x: str) -> Node | None:
    """The reader of x that runs first. Only there can one node stand for all."""
    node = graph.producer(x)
    for _ in range(MOST_BETWEEN if node else 0):
        if node and (node := graph.following(node)) in readers and node.operation.label == "MatMul":
            return node
    return None


def _layer(g: Rewriter, node: Node, x: str) -> tuple[str, Tensor, Tensor | None] | None:
    """The result, the stored weights and the bias of a product of x."""
    graph, name = g.graph, input_at(node, 1)
    cast = graph.sole_producer(name, "Cast")
    weights = graph.constant(name := cast.inputs[0] if cast else name)
    if node.operation.label != "MatMul" or not weights or node.inputs[0] != x:
        return None
    if len(weights.dims) != 2 or not weights.element_count or g.is_shared(name, weights):
        return None
    add = graph.sole_consumer(node.outputs[0], "Add")
    bias = add and graph.constant(other_input(add, node.outputs[0]))
    if add and bias and bias.dims == weights.dims[1:]:
        return add.outputs[0], weights, bias
    return node.outputs[0], weights, None


@rule("Split", stage=Stage.LAY_OUT, level=GPU, exact=True)
def transpose_before_splitting(g: Rewriter, node: Node) -> bool:
    """Transpose(Reshape(each part of Split(x)))  →  Split(Transpose(Reshape(x))), by heads."""
    graph, x = g.graph, node.inputs[0]
    if graph.rank(x) != 3 or node.operation.get("axis") not in (-1, 2):
        return False
    ends, sizes = [], []
    for part in node.outputs:
        view = graph.sole_consumer(part, "Reshape")
        end = view and graph.sole_consumer(view.outputs[0], "Transpose")
        shape = (view and graph.shape(view.outputs[0])) or ()
        if not end or None in shape or shape[:-2] != (g.shape(x) or ())[:2]:
            return False
        ends.append(end)
        sizes.append(fixed_sizes(shape[2:]) or [0, 0])
    heads, widths = zip(*sizes, strict=True)
    orders = [list(permutation(graph, end) or ()) for end in ends]
    if len(set(widths)) > 1 or not all(heads) or orders.count(BY_HEADS) < 2:
        return False
    whole = g.Transpose(g.reshape(x, 0, 0, sum(heads), widths[0]), perm=BY_HEADS)
    results = {}
    for end, order, part in zip(ends, orders, g.split(whole, 1, heads), strict=True):
        rest = [BY_HEADS[axis] for axis in order]
        results[end.outputs[0]] = part if order == BY_HEADS else g.Transpose(part, perm=rest)
    return g.commit(results)


@rule(*NORMS, stage=Stage.FUSE, level=GPU)
def add_within_norm(g: Rewriter, node: Node) -> bool:
    """Norm(x + bias + z)  →  SkipLayerNormalization(x, z, bias), which can give the sum too."""
    graph, (total, gain), get = g.graph, node.inputs[:2], node.operation.get
    add, shift = graph.producer(total, "Add"), input_at(node, 2)
    if not add or len(node.outputs) > 1 or graph.rank(total) != 3 or get("axis") not in (-1, 2):
        return False
    kind = TensorType(graph.element(total), (graph.size(total, 2),))
    tensors = [graph.constant(name) for name in (gain, shift) if name]
    if not same_shape(graph, *add.inputs) or not all(t and t.type == kind for t in tensors):
        return False
    g.require_depth((total, 2))
    (x, bias), skip = _unbiased(graph, add.inputs[0]), add.inputs[1]
    if not bias:
        (x, bias), skip = _unbiased(graph, add.inputs[1]), add.inputs[0]
    is_centred, is_shared = node.operation.label == "LayerNormalization", graph.use_count(total) > 1
    label = f"com.microsoft.Skip{'' if is_centred else 'Simplified'}LayerNormalization"
    inputs = (x, skip, gain, *[shift] * is_centred, bias)
    y, *others = g.emit(label, inputs, {"epsilon": get("epsilon")}, 4 if is_shared else 1)
    g.node = add  # The new node goes before all that read the sum.
    return g.commit({node.outputs[0]: y} | ({total: others[-1]} if is_shared else {}))


def _unbiased(graph: Editor, name: str) -> tuple[str, str]:
    """The value before a constant was added along its last axis, and that constant or ""."""
    if add := graph.sole_producer(name, "Add"):
        for x, bias in (add.inputs, add.inputs[::-1]):
            if graph.constant(bias) and graph.shape(bias) == (graph.size(x, -1),):
                return x, bias
    return name, ""


@rule("Gelu", "com.microsoft.Gelu", stage=Stage.FUSE, level=GPU)
def add_within_gelu(g: Rewriter, node: Node) -> bool:
    """Gelu(x + bias)  →  BiasGelu(x, bias)."""
    x, bias = _unbiased(g.graph, node.inputs[0])
    if not bias or node.operation.get("approximate", "none") != "none":
        return False
    g.require_depth((bias, 0))
    return g.replace(g.ms.BiasGelu(x, bias))


@rule("Add", stage=Stage.LAY_OUT, level=GPU)
def add_within_product(g: Rewriter, node: Node) -> bool:
    """MatMul(x, w) + c  →  Reshape(Gemm(the rows of x, w, c)), for a bias or a residual c."""
    graph = g.graph
    for name, term in (node.inputs, node.inputs[::-1]):
        product = graph.sole_producer(name, "MatMul")
        sizes = product and fixed_sizes(graph.shape(product.inputs[1]))
        if not (product and sizes) or name == term or graph.element(name) not in FLOATS:
            continue
        (x, weights), is_bias = product.inputs, graph.shape(term) == (sizes[-1],)
        if len(sizes) == 2 and all(sizes) and (is_bias or same_shape(graph, name, term)):
            is_free = g.opset >= 14 or all(fixed_sizes(g.shape(x)) or [0])
            g.require(is_free, "before opset 14, the Reshape needs sizes", Cause.OPEN_SIZE)
            rows, term = (
                g.reshape(x, -1, sizes[0]),
                term if is_bias else g.reshape(term, -1, sizes[1]),
            )
            return g.replace(unflattened(g, g.Gemm(rows, weights, term), x, sizes[1]))
    return False


@rule("LogSoftmax", stage=Stage.FUSE, level=GPU)
def spell_out_log_softmax(g: Rewriter, node: Node) -> bool:
    """LogSoftmax(x)  →  s - ReduceLogSumExp(s), where s = x - ReduceMax(x)."""
    (x,), axis = node.inputs, node.operation.get("axis") % g.rank(node.inputs[0])
    axes = [axis] if node.operation.since_version >= 13 else range(axis, g.rank(x))
    if not g.graph.producer(x):  # The input lies on the CPU.
        return False
    shifted = g.Sub(x, g.with_axes("ReduceMax", x, axes))
    return g.replace(g.Sub(shifted, g.with_axes("ReduceLogSumExp", shifted, axes)))


@rule("Cast", *COMPARISONS, *SELECTIONS, *WIDE_SELECTIONS, stage=Stage.FOLD, level=GPU, exact=True)
def compute_in_int32(g: Rewriter, node: Node) -> bool:
    """f(Cast(x, int64))  →  Cast(f(x in int32), int64), where f selects or compares numbers."""
    graph, label = g.graph, node.operation.label
    data = [x for x in node.inputs[: SELECTIONS.get(label)] if graph.element(x) == INT64]
    if not any(graph.producer(x, "Cast") for x in data):
        return False
    narrow = {x: _in_int32(g, x) for x in data}
    if label.startswith("Reduce"):  # An empty reduction gives the limit of its type.
        is_filled = all(map(graph.is_positive, graph.shape(data[0]) or [None] * g.rank(data[0])))
        g.require(is_filled, "its input may be empty", Cause.OPEN_SIZE)
    inputs = [narrow.get(x, x) for x in node.inputs[: SELECTIONS.get(label)]]
    y = g.again(node, *inputs, *node.inputs[len(inputs) :])
    return g.replace(g.cast(y, g.element(node.outputs[0])))


def _in_int32(g: Rewriter, name: str) -> str:
    cast, numbers = g.graph.producer(name, "Cast"), known_ints(g.graph, name)
    if cast and g.element(cast.inputs[0]) in (BOOL, UINT8, INT32):
        return g.cast(cast.inputs[0], INT32)
    tensor = g.graph.constant(name)
    if tensor and numbers and max(map(abs, numbers)) < 2**31:
        return g.constant(np.reshape(numbers, tensor.dims), INT32)
    raise NoMatchError("the numbers may not fit")
