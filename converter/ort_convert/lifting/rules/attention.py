"""Multi-head self-attention with packed weights."""

import numpy as np

from ort_convert.elements import FLOAT, INT64
from ort_convert.lifting.emitter import Emitter, NotExpressibleError
from ort_convert.lifting.rules.quantized import matmul_integer_to_float
from ort_convert.wire.numbers import unpack_ints

DEFAULT_MASK_VALUE = -10000.0


def attention(
    g: Emitter, x: str, weights: str, bias: str, mask: str, past: str, score_bias: str, _length: str
) -> list[str]:
    return _attend(g, g.plus(g.MatMul(x, weights), bias), weights, mask, past, score_bias)


def quantized_attention(
    g: Emitter,
    x: str,
    weights: str,
    bias: str,
    x_scale: str,
    weights_scale: str,
    mask: str,
    x_zero: str,
    weights_zero: str,
    past: str,
) -> list[str]:
    packed = matmul_integer_to_float(
        g, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias
    )
    return _attend(g, packed, weights, mask, past, "")


def _attend(
    g: Emitter, packed: str, weights: str, mask: str, past: str, score_bias: str
) -> list[str]:
    for name in ("do_rotary", "past_present_share_buffer"):
        if g.attribute(name):
            raise NotExpressibleError(f"there is no rule for its attribute {name}")
    heads, sizes = g.attribute("num_heads"), _hidden_sizes(g, weights)
    if len(sizes) != 3 or heads <= 0 or min(sizes) < heads:
        raise NotExpressibleError("its hidden sizes do not fit its heads")

    def by_head(start: int, size: int) -> str:
        part = g.reshape(g.slice(packed, 2, start, start + size), 0, 0, heads, size // heads)
        return g.Transpose(part, perm=[0, 2, 1, 3])

    query, key, value = map(by_head, (0, sizes[0], sizes[0] + sizes[1]), sizes)
    if past:
        key = g.Concat(g.Gather(past, g.constant(0, INT64)), key, axis=2)
        value = g.Concat(g.Gather(past, g.constant(1, INT64)), value, axis=2)
    scale = g.attribute("scale") or (sizes[0] // heads) ** -0.5
    scores = g.times(g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2])), scale)
    scores = _masked(g, g.plus(scores, score_bias), mask, g.size(query, 2), g.size(key, 2))
    context = g.Transpose(g.MatMul(g.Softmax(scores, axis=3), value), perm=[0, 2, 1, 3])
    present = ""
    if g.wants(1):
        present = g.Concat(*(g.with_axes("Unsqueeze", x, [0]) for x in (key, value)), axis=0)
    return [g.reshape(context, 0, 0, sizes[2]), present]


def _hidden_sizes(g: Emitter, weights: str) -> tuple[int, ...]:
    if sizes := unpack_ints(g.attribute("qkv_hidden_sizes", b"")):
        return sizes
    width = (g.shape(weights) or [None])[-1]
    if not isinstance(width, int):
        raise NotExpressibleError("the file does not give the shape of its weights")
    return (width // 3,) * 3


def _masked(g: Emitter, scores: str, mask: str, queries: str, keys: str) -> str:
    if mask:
        penalty = g.attribute("mask_filter_value", DEFAULT_MASK_VALUE)
        hidden = g.cast(g.Not(_visible(g, mask, scores, keys)), g.element(scores))
        scores = g.Add(scores, g.times(hidden, penalty))
    if g.attribute("unidirectional"):
        # The queries are the last of the keys, behind those of the past.
        position = g.reshape(g.Add(g.count_up(queries), g.Sub(keys, queries)), -1, 1)
        lowest = np.finfo(np.float32 if g.element(scores) == FLOAT else np.float16).min
        scores = g.Where(g.Greater(g.count_up(keys), position), g.like(lowest, scores), scores)
    return scores


def _visible(g: Emitter, mask: str, scores: str, keys: str) -> str:
    """Which keys may be seen, in a shape that broadcasts over the scores."""
    rank = g.rank(mask)
    if rank in (2, 3):
        axes = [1, 2] if rank == 2 else [1]
        return g.with_axes("Unsqueeze", g.Greater(g.cast(mask, FLOAT), g.constant(0)), axes)
    if rank != 1:
        raise NotExpressibleError(f"there is no rule for a mask of rank {rank}")
    # One end per sequence, which a start per sequence may follow. Absent starts read as zeros.
    batch = g.size(scores, 0)
    bounds, rows = g.cast(g.Concat(mask, g.times(mask, 0), axis=0), INT64), g.count_up(batch)
    ends, starts = (
        g.reshape(g.Gather(bounds, at), -1, 1, 1, 1) for at in (rows, g.Add(rows, batch))
    )
    position = g.count_up(keys)
    return g.And(g.Less(position, ends), g.Not(g.Less(position, starts)))
