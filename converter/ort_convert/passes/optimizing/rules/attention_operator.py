"""Spell out ONNX's Attention operator, for a target on which other kernels do better."""

import numpy as np

from ort_convert.graph.elements import BOOL, FLOAT
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import fixed, input_at
from ort_convert.passes.optimizing.rule import GPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.rules.attention import BY_HEADS
from ort_convert.passes.rewriting.reasons import Cause

LOWEST = float(np.finfo(np.float32).min)


@rule("Attention", stage=Stage.RECOGNIZE, level=GPU)
def spell_out_attention(g: Rewriter, node: Node) -> bool:
    """Attention(q, k, v, mask)  →  Softmax(q @ kᵀ + mask) @ v, with zeros for a hidden row."""
    graph, get = g.graph, node.operation.get
    q, k, v, mask, past_k, past_v, lengths = (input_at(node, n) for n in range(7))
    is_plain = not (lengths or get("softcap") or any(node.outputs[3:])) and g.element(q) == FLOAT
    is_plain &= get("left_window_size", -1) == get("right_window_size", -1) == -1
    g.require(is_plain and g.element(v) == FLOAT, "it has a cap, a window, lengths or another type")
    if is_flat := g.rank(q) == 3:
        counts = get("q_num_heads"), get("kv_num_heads"), get("kv_num_heads")
        q, k, v = (_by_heads(g, x, count) for x, count in zip((q, k, v), counts, strict=True))
    if past_k:
        k, v = g.Concat(past_k, k, axis=2), g.Concat(past_v, v, axis=2)
    width, value_width = (_size(g, x, 3) for x in (q, v))
    is_grouped = not (g.shape(q) or ())[1] == (g.shape(v) or ())[1] is not None
    if mask and node.operation.since_version >= 24:  # It hides the keys that the mask lacks.
        is_whole = graph.size(mask, -1) == (g.shape(k) or ())[2] is not None
        g.require(is_whole, "the mask may be shorter than the keys", Cause.OPEN_SIZE)
    if mask:
        is_flags = g.element(mask) == BOOL
        mask = g.Where(mask, g.constant(0), g.constant(LOWEST)) if is_flags else mask
    has_mask = bool(mask)
    if get("is_causal"):
        future = g.Expand(g.constant(LOWEST), g.Concat(_length(g, q), _length(g, k), axis=0))
        start = g.Add(_length(g, past_k), g.ints(1)) if past_k else g.ints(1)
        future = g.Trilu(future, g.Squeeze(start))
        mask = g.Where(g.Less(future, g.constant(0)), future, mask) if mask else future

    def product(left: str, right: str) -> str:
        """The heads of a group share their keys and values."""
        if not is_grouped:
            return g.MatMul(left, right)
        heads, groups, rows = _size(g, q, 1), _size(g, v, 1), _length(g, q)
        together = g.Concat(
            g.ints(0, groups), g.Mul(rows, g.ints(heads // groups)), g.ints(0), axis=0
        )
        y = g.MatMul(g.Reshape(left, together), right)
        return g.Reshape(y, g.Concat(g.ints(0, heads), rows, g.ints(0), axis=0))

    scores = product(g.times(q, get("scale") or width**-0.5), g.Transpose(k, perm=[0, 1, 3, 2]))
    y = product(g.Softmax(g.plus(scores, mask), axis=-1), v)
    if has_mask:
        is_seen = g.Greater(g.with_axes("ReduceMax", mask, [-1]), g.constant(LOWEST))
        y = g.Where(is_seen, y, g.constant(0))
    if is_flat:
        y = g.reshape(g.Transpose(y, perm=BY_HEADS), 0, 0, _size(g, q, 1) * value_width)
    return g.replace(y, k, v)


def _by_heads(g: Rewriter, x: str, count: int) -> str:
    return g.Transpose(g.reshape(x, 0, 0, count, _size(g, x, 2) // count), perm=BY_HEADS)


def _size(g: Rewriter, x: str, axis: int) -> int:
    sizes = fixed((g.shape(x) or ())[axis : axis + 1]) or None
    return g.require(sizes, "the count or the size of its heads is open", Cause.OPEN_SIZE)[0]


def _length(g: Rewriter, x: str) -> str:
    return g.Shape(x, start=2, end=3)
