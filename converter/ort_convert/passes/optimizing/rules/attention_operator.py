"""Spell out ONNX's Attention operator, for a target on which other kernels do better."""

import numpy as np

from ort_convert.graph.elements import BOOL, FLOAT
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import input_at
from ort_convert.passes.optimizing.planes import Planes, by_size
from ort_convert.passes.optimizing.rule import CPU, GPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.rules.attention import BY_HEADS
from ort_convert.passes.rewriting.reasons import Cause
from ort_convert.target.operators.typed_node import fixed_sizes

LOWEST = float(np.finfo(np.float32).min)


@rule("Attention", stage=Stage.RECOGNIZE, level=GPU)
def spell_out_attention(g: Rewriter, node: Node) -> bool:
    """Attention(q, k, v, mask)  →  Softmax(q @ kᵀ + mask) @ v, with zeros for a hidden row."""
    q, k, v, mask = _operands(g, node)
    repeats = _repeats(g, q, v)

    def product(left: str, right: str) -> str:
        """The heads of a group share their keys and values."""
        if repeats == 1:
            return g.MatMul(left, right)
        rows, groups = _length(g, q), _size(g, v, 1)
        joined = g.Concat(g.ints(0, groups), g.Mul(rows, g.ints(repeats)), g.ints(0), axis=0)
        y = g.MatMul(g.Reshape(left, joined), right)
        return g.Reshape(y, g.Concat(g.ints(0, groups * repeats), rows, g.ints(0), axis=0))

    scores = product(_scaled(g, node, q), g.Transpose(k, perm=[0, 1, 3, 2]))
    y = product(g.Softmax(g.plus(scores, mask), axis=-1), v)
    return g.replace(_finished(g, node, y, mask), k, v)


@rule("Attention", stage=Stage.LAY_OUT, level=CPU)
def split_attention_by_heads(g: Rewriter, node: Node) -> bool:
    """Attention(q, k, v, mask)  →  its steps for one head at a time, where the input is long."""
    if any(node.inputs[4:]) or any(node.outputs[1:]):
        return False

    def in_planes() -> list[str]:
        q, k, v, mask = _operands(g, node)
        planes, repeats = Planes(g), _repeats(g, q, v)
        for x, count in ((_scaled(g, node, q), 1), (k, repeats), (v, repeats), (mask, 1)):
            if x:
                planes.add(x, count)
        planes.broadcast()

        def write(each: list[str]) -> list[str]:
            scores = g.plus(g.ms.FusedMatMul(*each[:2], transB=1), each[3] if mask else "")
            return [g.MatMul(g.Softmax(scores, axis=1), each[2])]

        return [_finished(g, node, planes.each(write)[0], mask)]

    operands = list(filter(None, node.inputs))
    return g.replace(*by_size(g, operands, lambda: [g.again(node, *node.inputs)], in_planes))


def _operands(g: Rewriter, node: Node) -> tuple[str, str, str, str]:
    """Queries, keys and values by heads, and what is added to the scores or ""."""
    graph, get = g.graph, node.operation.get
    q, k, v, mask, past_k, past_v, lengths = (input_at(node, n) for n in range(7))
    is_plain = not (lengths or get("softcap") or any(node.outputs[3:])) and g.element(q) == FLOAT
    is_plain &= get("left_window_size", -1) == get("right_window_size", -1) == -1
    g.require(is_plain and g.element(v) == FLOAT, "it has a cap, a window, lengths or another type")
    if g.rank(q) == 3:
        counts = get("q_num_heads"), get("kv_num_heads"), get("kv_num_heads")
        q, k, v = (_by_heads(g, x, count) for x, count in zip((q, k, v), counts, strict=True))
    if past_k:
        # The kernel hides nothing from a single query, however many keys are new.
        is_stepwise = (g.shape(q) or ())[2] == (g.shape(k) or ())[2] is not None
        g.require(is_stepwise or not get("is_causal"), "it may have fewer queries than new keys")
        k, v = g.Concat(past_k, k, axis=2), g.Concat(past_v, v, axis=2)
    if mask and node.operation.since_version >= 24:  # It hides the keys that the mask lacks.
        is_whole = graph.size(mask, -1) == (g.shape(k) or ())[2] is not None
        g.require(is_whole, "the mask may be shorter than the keys", Cause.OPEN_SIZE)
    if mask and g.element(mask) == BOOL:
        mask = g.Where(mask, g.constant(0), g.constant(-np.inf))
    if get("is_causal"):
        future = g.Expand(g.constant(-np.inf), g.Concat(_length(g, q), _length(g, k), axis=0))
        start = g.Add(_length(g, past_k), g.ints(1)) if past_k else g.ints(1)
        mask = g.plus(g.Trilu(future, g.Squeeze(start)), mask)
    return q, k, v, mask


def _repeats(g: Rewriter, q: str, v: str) -> int:
    is_alike = (g.shape(q) or ())[1] == (g.shape(v) or ())[1] is not None
    return 1 if is_alike else _size(g, q, 1) // _size(g, v, 1)


def _scaled(g: Rewriter, node: Node, q: str) -> str:
    return g.times(q, node.operation.get("scale") or _size(g, q, 3) ** -0.5)


def _finished(g: Rewriter, node: Node, y: str, mask: str) -> str:
    if input_at(node, 3):
        is_seen = g.Greater(g.with_axes("ReduceMax", mask, [-1]), g.constant(LOWEST))
        y = g.Where(is_seen, y, g.constant(0))
    if g.rank(node.inputs[0]) == 4:
        return y
    width = node.operation.get("q_num_heads") * _size(g, y, 3)
    return g.reshape(g.Transpose(y, perm=BY_HEADS), 0, 0, width)


def _by_heads(g: Rewriter, x: str, count: int) -> str:
    return g.Transpose(g.reshape(x, 0, 0, count, _size(g, x, 2) // count), perm=BY_HEADS)


def _size(g: Rewriter, x: str, axis: int) -> int:
    (size,) = fixed_sizes((g.shape(x) or ())[axis : axis + 1]) or [0]
    return g.require(size or None, "the count or the size of its heads is open", Cause.OPEN_SIZE)


def _length(g: Rewriter, x: str) -> str:
    return g.Shape(x, start=2, end=3)
