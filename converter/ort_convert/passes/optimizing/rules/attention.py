"""Attention as exporters spell it out: its guard, its copies of keys and values, and its kernel."""

from collections.abc import Sequence

import numpy as np

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import (
    RESHAPES,
    affine,
    input_at,
    permutation,
    scalar,
    swapped,
)
from ort_convert.passes.optimizing.planes import Planes, by_size
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.rules.norms import NORMS
from ort_convert.passes.optimizing.rules.scales import MOST_MOVED
from ort_convert.passes.optimizing.spelled_attention import PRODUCTS, Attention, find_attention
from ort_convert.passes.optimizing.weights import tiles
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause, NoMatchError
from ort_convert.target.operators.traits import Trait, has, labels_with
from ort_convert.target.operators.typed_node import fixed_sizes

MOVES = (*labels_with(Trait.REORDERS), "Expand", "Slice", "Gather")
BY_HEADS, KEYS_BY_HEADS = [0, 2, 1, 3], [0, 2, 3, 1]
MOST_STEPS = 8
LONG_ROWS = 128  # Keys, from which testing a row is cheaper than testing its weights.


@rule("MatMul", stage=Stage.RECOGNIZE, exact=True)
def remove_softmax_guard(g: Rewriter, node: Node) -> bool:
    """Where(IsNaN(p), 0, p) @ v  →  p @ v, in self-attention whose mask leaves each row a key.

    PyTorch writes the guard for rows that are all -inf, but it also hides scores that are NaN. So
    queries, keys and values must be projections of one normalised value. Then a score is NaN only
    where the values are too, and the result is NaN with or without the guard.
    """
    graph = g.graph
    where = graph.sole_producer(node.inputs[0], "Where")
    softmax = where and _guarded(graph, where)
    if not (where and softmax):
        return False
    scores = graph.producer(softmax.inputs[0], "Add")
    terms = scores.inputs if scores else (softmax.inputs[0], "")
    for scaled, mask in (terms, terms[::-1]):
        if product := graph.producer(_unscaled(graph, scaled), *PRODUCTS):
            is_safe = not mask or _is_finite(graph, mask) or _leaves_each_row_one(graph, mask)
            g.require(is_safe, "the mask may hide a whole row")
            x, *others = {_projected(graph, name) for name in (*product.inputs, node.inputs[1])}
            is_bounded = _has_modest_weights(graph, graph.producer(_unscaled(graph, x), *NORMS))
            g.require(is_bounded and not others, "a score may be NaN")
            return g.commit({node.inputs[0]: where.inputs[2]})
    return False


def _unscaled(graph: Editor, name: str) -> str:
    """The value before it was moved, and modestly scaled or shifted by constants."""
    for _ in range(MOST_STEPS):
        node = graph.producer(name)
        step = affine(graph, node)
        if step and max(abs(step.scale).max(), abs(step.shift).max()) <= MOST_MOVED:
            name = step.x
        elif node and (has(node.operation.label, Trait.REORDERS) or _splits_rows(graph, node)):
            name = node.inputs[0]
    return name


def _projected(graph: Editor, name: str) -> str:
    """The input of the layer with constant weights that makes the value, or ""."""
    layer = graph.producer(_unscaled(graph, name), "MatMul", "Gemm")
    return layer.inputs[0] if layer and _has_modest_weights(graph, layer) else ""


def _splits_rows(graph: Editor, node: Node) -> bool:
    last = (graph.rank(node.inputs[0]) or 0) - 1
    return node.operation.label == "Split" and node.operation.get("axis") in (-1, last)


def _has_modest_weights(graph: Editor, layer: Node | None) -> bool:
    return layer is not None and all(
        tensor and all(-MOST_MOVED <= t.min() <= t.max() <= MOST_MOVED for _, t in tiles(tensor))
        for tensor in map(graph.constant, layer.inputs[1:])
    )


def _guarded(graph: Editor, where: Node) -> Node | None:
    """The Softmax over the last axis whose NaNs this turns to 0."""
    condition, zero, weights = where.inputs
    test, softmax = graph.producer(condition, "IsNaN"), graph.producer(weights, "Softmax")
    rank = graph.rank(weights)
    if not (test and softmax and rank) or test.inputs[0] != weights:
        return None
    is_zero = scalar(graph, zero) == 0 and (graph.rank(zero) or 0) <= rank
    is_last = softmax.operation.get("axis") in (-1, rank - 1)
    return softmax if is_zero and is_last and graph.element(weights) == FLOAT else None


def _is_finite(graph: Editor, name: str, steps: int = MOST_STEPS) -> bool:
    if tensor := graph.constant(name):
        return all(np.isfinite(tile).all() for _, tile in tiles(tensor))
    node = graph.producer(name, "Where", *MOVES)
    if node is None or not steps:
        return False
    data = node.inputs[1:] if node.operation.label == "Where" else node.inputs[:1]
    return all(_is_finite(graph, x, steps - 1) for x in data)


def _leaves_each_row_one(graph: Editor, name: str) -> bool:
    """A constant mask with -inf, as a causal one is."""
    tensor = graph.constant(name)
    if tensor is None or not tensor.dims:
        return False
    return all(
        (tile < np.inf).all() and np.isfinite(tile).any(-1).all() for _, tile in tiles(tensor)
    )


@rule("MatMul", stage=Stage.FOLD, level=CPU, exact=True)
def guard_softmax_by_rows(g: Rewriter, node: Node) -> bool:
    """Where(IsNaN(p), 0, p) @ v  →  Where(IsNaN(p @ v), 0, p @ v), which tests fewer values.

    A Softmax makes a row NaN as a whole. A NaN that comes from the values stays.
    """
    graph, values = g.graph, node.inputs[1]
    where = graph.sole_producer(node.inputs[0], "Where")
    if not (where and _guarded(graph, where)) or min(g.rank(x) for x in node.inputs) < 2:
        return False
    weights, keys = where.inputs[2], graph.size(values, -2)
    if values == node.inputs[0] or (isinstance(keys, int) and keys < LONG_ROWS):
        return False
    if graph.producer(values, "Concat", "Reshape"):  # A cache has more values than weights.
        return False
    result, zeros = g.MatMul(weights, values), g.Sub(values, values)
    return g.replace(g.Where(g.IsNaN(result), g.with_axes("ReduceSum", zeros, [-2]), result))


@rule("Reshape", stage=Stage.RECOGNIZE, exact=True)
def transpose_without_reshapes(g: Rewriter, node: Node) -> bool:
    """Reshape(Transpose(Reshape(x)))  →  Transpose(x), where just the last two axes swap."""
    graph = g.graph
    flat = swapped(graph, node.inputs[0])
    first = graph.producer(flat, *RESHAPES)
    before = first and graph.shape(first.inputs[0])
    if not (first and before) or len(before) < 2 or None in before:
        return False
    order = [*range(len(before) - 2), len(before) - 1, len(before) - 2]
    if g.shape(node.outputs[0]) != tuple(before[axis] for axis in order):
        return False
    # A 0 in the target copies another size, but then there are no elements to misplace.
    target = graph.integers(input_at(first, 1)) if first.operation.label == "Reshape" else None
    stated = graph.shape(flat), target
    if not any(sizes and sizes[-2:] == before[-2:] for sizes in stated):
        return False
    return g.replace(g.Transpose(first.inputs[0], perm=order))


def _unrepeated(g: Rewriter, name: str) -> tuple[str, int, int]:
    """Keys or values before each head was repeated; the heads; and how often each was."""
    graph = g.graph
    reshape = graph.producer(name, "Reshape")
    expand = reshape and graph.sole_producer(reshape.inputs[0], "Expand")
    if not expand or graph.use_count(name) > 1:
        raise NoMatchError("no heads are repeated")
    (x, target), grown = expand.inputs, g.shape(expand.outputs[0]) or ()
    counts = fixed_sizes(grown[1:3])
    if len(grown) != 5 or None in grown or not counts or graph.rank(x) != 5 or 0 in counts:
        raise NoMatchError("no heads are repeated")
    heads, repeats = counts
    if graph.size(x, 2) != 1 or g.shape(name) != (grown[0], heads * repeats, *grown[3:]):
        raise NoMatchError("something else is repeated")
    if g.shape(x) != (*grown[:2], 1, *grown[3:]):  # It may broadcast other axes too.
        if g.shape(target) != (5,):
            raise NoMatchError("the target has another rank")
        x = g.Expand(
            x, g.Concat(g.slice(target, 0, 0, 2), g.ints(1), g.slice(target, 0, 3), axis=0)
        )
    return g.with_axes("Squeeze", x, [2]), heads, repeats


@rule("MatMul", stage=Stage.FOLD, level=CPU, gpu=True)
def group_queries(g: Rewriter, node: Node) -> bool:
    """MatMul(q, each head of k repeated)  →  MatMul(the rows of each group of q's heads, k)."""
    graph, (queries, right) = g.graph, node.inputs
    turned = swapped(graph, right)
    shared, heads, repeats = _unrepeated(g, turned or right)
    if graph.rank(queries) != 4 or graph.size(queries, 1) != heads * repeats:
        return False
    rows = g.slice(g.Shape(queries), 0, 2, 3)

    def by_heads(x: str, count: int, length: str) -> str:
        return g.Reshape(x, g.Concat(g.ints(0, count), length, g.ints(0), axis=0))

    grouped = by_heads(queries, heads, g.Mul(rows, g.ints(repeats)))
    product = g.MatMul(grouped, g.Transpose(shared, perm=[0, 1, 3, 2]) if turned else shared)
    return g.replace(by_heads(product, heads * repeats, rows))


@rule("Attention", stage=Stage.FOLD, level=CPU)
def let_attention_group_queries(g: Rewriter, node: Node) -> bool:
    """Attention(q, each head of k and v repeated)  →  Attention(q, k, v)."""
    if any(node.inputs[4:6]) or any(node.outputs[1:]) or node.operation.get("kv_num_heads"):
        return False
    (keys, *counts), (values, *others) = (_unrepeated(g, name) for name in node.inputs[1:3])
    if counts != others or g.graph.size(node.inputs[0], 1) != counts[0] * counts[1]:
        return False
    return g.replace(g.again(node, node.inputs[0], keys, values, *node.inputs[3:]))


@rule("Softmax", stage=Stage.FUSE, level=CPU)
def fuse_attention(g: Rewriter, node: Node) -> bool:
    """Softmax(q @ kᵀ) @ v, by heads and with no mask  →  MultiHeadAttention(q, k, v).

    The kernel works in blocks that fit the cache. With a mask, or on the web, it gains nothing.
    """
    graph = g.graph
    if g.target.platform.has_plain_kernels or not graph.producer(node.inputs[0], *PRODUCTS):
        return False
    scores, steps, mixing, _, returned = find_attention(graph, node)
    end, get = graph.sole_consumer(mixing.node.outputs[0], "Transpose"), scores.node.operation.get
    if not end or list(permutation(graph, end) or ()) != BY_HEADS or returned or steps != [node]:
        return False
    if mixing.node.operation.label != "MatMul":
        return False
    orders = BY_HEADS, BY_HEADS if get("transB") else KEYS_BY_HEADS, BY_HEADS
    given = zip((*scores.node.inputs, mixing.right), orders, strict=True)
    parts = [_before_transpose(graph, name, order) for name, order in given]
    queries, keys, values = (g.shape(name) or () for name in parts)
    sizes = fixed_sizes(queries[2:])
    if not sizes or 0 in sizes or g.element(parts[0]) != FLOAT or not get("alpha", 1) > 0:
        return False
    is_alike = None not in keys and keys == values and keys == (queries[0], keys[1], *sizes)
    g.require(is_alike, "queries, keys and values are not known to match", Cause.OPEN_SIZE)
    is_filled = all(map(graph.draft.shapes.is_positive, (*queries, *keys)))  # Or it may crash.
    g.require(is_filled, "the batch or the sequence may be empty", Cause.OPEN_SIZE)
    width, scale = sizes[0] * sizes[1], float(get("alpha", 1))

    def write(*bias: str) -> str:
        joined = (g.reshape(name, 0, 0, width) for name in parts)
        return g.ms.MultiHeadAttention(*joined, *bias, num_heads=sizes[0], scale=scale)

    # The oldest kernel is right only with a bias.
    y = g.either(write, lambda: write(g.constant(np.zeros(3 * width, np.float32))))
    g.node = end
    return g.replace(g.reshape(y, 0, 0, *sizes))


def _before_transpose(graph: Editor, name: str, order: list[int]) -> str:
    transpose = graph.sole_producer(name, "Transpose")
    if not transpose or list(permutation(graph, transpose) or ()) != order:
        raise NoMatchError("the heads lie otherwise")
    return transpose.inputs[0]


@rule("Softmax", "com.microsoft.QLinearSoftmax", stage=Stage.LAY_OUT, level=CPU, exact=True)
def attend_head_by_head(g: Rewriter, node: Node) -> bool:
    """Softmax(q @ kᵀ + mask) @ v  →  the same for one head at a time, where the input is long.

    The scores of one head stay in the cache, and those of all heads never exist at once.
    """
    found = find_attention(g.graph, node)
    scores, steps, mixing, nodes, returned = found
    made = {name for each in nodes for name in each.outputs}
    read = (
        x for step in steps for x in step.inputs[: 1 if step.operation.label == "Reshape" else None]
    )
    others = [x for x in dict.fromkeys(read) if x and x not in made]
    results, g.node = [mixing.last.outputs[0], *returned], mixing.last

    def whole() -> list[str]:
        names = _repeated(g, nodes, {})
        return [names[name] for name in results]

    operands = scores.left, scores.right, mixing.right, *others
    written = by_size(g, operands, whole, lambda: _in_planes(g, found))
    return g.commit(dict(zip(results, written, strict=True)))


def _repeated(
    g: Rewriter, nodes: Sequence[Node], names: dict[str, str], **changes: int
) -> dict[str, str]:
    """Draft the nodes again, and note the new name of each result."""
    for node in nodes:
        names[node.outputs[0]] = g.again(node, *(names.get(x, x) for x in node.inputs), **changes)
    return names


def _in_planes(g: Rewriter, found: Attention) -> list[str]:
    scores, steps, mixing, nodes, returned = found
    made, planes = {name for node in nodes for name in node.outputs}, Planes(g)
    views = [node for node in steps if node.operation.label == "Reshape"]
    g.require(made.isdisjoint(view.inputs[1] for view in views), "its scores give their own shape")
    # A Reshape that only gives the returned weights their shape is followed last.
    last = [
        view
        for view in views
        if view.outputs[0] in returned and not g.graph.consumers(view.outputs[0])
    ]
    factors = planes.add(scores.left), planes.add(scores.right, scores.repeats)
    places: dict[Node, dict[str, int]] = {}
    current = {*scores.last.outputs}  # The values whose planes lie as `planes` numbers them.
    mixed = "it mixes its scores with their own sizes, or with another view of them"
    for node in (node for node in steps if node not in last):
        g.require(made.intersection(node.inputs) <= current, mixed)
        if node in views:
            planes.reshape(node.inputs[1])
            current.clear()
        else:
            places[node] = {x: planes.add(x) for x in node.inputs if x and x not in made}
        current.add(node.outputs[0])
    weights = [last[0].inputs[0]] if last else returned
    g.require({mixing.left, *weights} <= current, mixed)
    values, leading = planes.add(mixing.right, mixing.repeats), planes.broadcast()
    shapes = {(g.shape(name) or (None,) * 3)[:-2] for name in (*weights, mixing.last.outputs[0])}
    is_alike = not returned or (len(returned) == len(shapes) == 1 and None not in shapes.pop())
    g.require(is_alike, "the weights that it returns may have other heads than its values")
    for view in last:
        planes.reshape(view.inputs[1])

    def write(each: list[str]) -> list[str]:
        names = {scores.last.outputs[0]: g.again(scores.node, *(each[at] for at in factors))}
        for node in steps:
            if node in views:
                names[node.outputs[0]] = names[node.inputs[0]]
            else:
                names |= {x: each[at] for x, at in places[node].items()}
                _repeated(g, [node], names, **{"axis": 1} if node.operation.get("axis") else {})
        y = g.again(mixing.node, names[mixing.left], each[values])
        return [y, *(names[name] for name in returned)]

    y, *others = planes.each(write)
    if last:
        y = g.Reshape(y, g.Concat(leading, g.slice(g.Shape(y), 0, -2), axis=0))
    return [y, *others]
