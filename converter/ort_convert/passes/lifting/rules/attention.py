"""Multi-head attention, with its projections or without."""

from itertools import pairwise

import numpy as np

from ort_convert.formats.onnx.numbers import unpack_ints
from ort_convert.graph.elements import FLOAT, INT64
from ort_convert.passes.lifting.emitter import Lifter
from ort_convert.passes.lifting.rules.products import scaled
from ort_convert.passes.rewriting.emitter import INT64_MAX, NotExpressibleError

DEFAULT_MASK_VALUE = -10000.0


def attention(
    g: Lifter, x: str, weights: str, bias: str, mask: str, past: str, score_bias: str
) -> list[str]:
    return _self_attention(g, g.plus(g.MatMul(x, weights), bias), weights, mask, past, score_bias)


def quantized_attention(
    g: Lifter,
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
    product = g.MatMulInteger(x, weights, x_zero, weights_zero)
    packed = g.cast(scaled(g, product, [x_scale, weights_scale], bias), g.output_element())
    return _self_attention(g, packed, weights, mask, past, "")


def _self_attention(
    g: Lifter, packed: str, weights: str, mask: str, past: str, score_bias: str
) -> list[str]:
    for name in ("do_rotary", "past_present_share_buffer"):
        g.require(not g.attribute(name), f'there is no rule for its attribute "{name}"')
    g.ignore("rotary_embedding_dim")  # Only do_rotary reads it.
    sizes = _hidden_sizes(g, weights)
    starts = (0, sizes[0], sizes[0] + sizes[1])
    query, key, value = (
        _by_head(g, g.slice(packed, 2, start, start + size), size)
        for start, size in zip(starts, sizes, strict=True)
    )
    if past:
        key = g.Concat(g.Gather(past, g.constant(0, INT64)), key, axis=2)
        value = g.Concat(g.Gather(past, g.constant(1, INT64)), value, axis=2)
    if mask and g.rank(mask) == 2 and _width(g, mask) in (1, None):
        # The kernel drops a mask of one column.
        mask = g.choose(g.Equal(g.size(mask, 1), g.ints(1)), 1, mask)
    past_length = g.size(past, 3) if past else ""
    y = _attend(g, query, key, value, mask, score_bias, past_length)
    present = ""
    if g.wants(1):
        present = g.Concat(*(g.with_axes("Unsqueeze", x, [0]) for x in (key, value)), axis=0)
    return [y, present]


def _hidden_sizes(g: Lifter, weights: str) -> tuple[int, ...]:
    if sizes := unpack_ints(g.attribute("qkv_hidden_sizes", b"")):
        if len(sizes) != 3 or not all(0 < size < 2**31 for size in sizes):
            raise NotExpressibleError("its hidden sizes are malformed")
        return sizes
    width = _width(g, weights)
    if width is None:
        raise NotExpressibleError("the file does not give the shape of its weights")
    return (width // 3,) * 3


def multi_head_attention(
    g: Lifter,
    query: str,
    key: str,
    value: str,
    bias: str,
    mask: str,
    score_bias: str,
    past_key: str,
    past_value: str,
) -> list[str]:
    g.require(key and value, "there is no rule for a packed key and value")
    is_split = g.rank(key if g.shape(key) else value) == 4
    has_cache = g.wants(1) and g.wants(2) and not is_split
    if bool(past_key) != bool(past_value) or (past_key and not has_cache):
        raise NotExpressibleError("its past needs a key and value of rank 3, and both presents")
    # The kernel takes a key and value that are split by head to have their bias already.
    parts = [query] if is_split else [query, key, value]
    biases = _split_bias(g, bias, query) if bias else ("", "", "")
    split = [_by_head(g, g.plus(x, b), _width(g, x)) for x, b in zip(parts, biases, strict=False)]
    query, key, value = (*split, key, value)[:3]
    if past_key:
        key, value = g.Concat(past_key, key, axis=2), g.Concat(past_value, value, axis=2)
    past_length = g.size(past_key, 2) if past_key else ""
    y = _attend(g, query, key, value, mask, score_bias, past_length)
    return [y, key, value] if has_cache else [y]


def _split_bias(g: Lifter, bias: str, query: str) -> list[str]:
    """Query and key have one width, and the value has the rest."""
    if width := _width(g, query):
        return [g.slice(bias, 0, *bounds) for bounds in pairwise([0, width, 2 * width, INT64_MAX])]
    size = g.size(query, 2)
    bounds = [g.ints(0), size, g.Add(size, size), g.Shape(bias)]
    return [g.Slice(bias, start, end) for start, end in pairwise(bounds)]


def _width(g: Lifter, x: str) -> int | None:
    width = (g.shape(x) or [None])[-1]
    return width if isinstance(width, int) else None


def _by_head(g: Lifter, x: str, width: int | None) -> str:
    heads = g.attribute("num_heads")
    fits = heads > 0 and width != 0 and (width or 0) % heads == 0
    g.require(fits, "its hidden sizes do not fit its heads")
    # A size of -1 would fail on an empty batch.
    features = g.ints(width // heads) if width else g.Div(g.size(x, 2), g.ints(heads))
    return g.Transpose(_regrouped(g, x, g.ints(heads), features), perm=[0, 2, 1, 3])


def _regrouped(g: Lifter, x: str, *sizes: str) -> str:
    """Keep batch and position, and give the other axes these sizes."""
    return g.Reshape(x, g.joined(g.ints(0, 0), *sizes))


def _attend(
    g: Lifter, query: str, key: str, value: str, mask: str, score_bias: str, past_length: str
) -> str:
    """The query, the key and the value have the axes batch, head, position and feature."""
    scores = g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2]))
    features = _width(g, query)
    if scale := g.attribute("scale") or (features and features**-0.5):
        scores = g.times(scores, scale)
    else:
        scores = g.Div(scores, g.Sqrt(g.cast(g.size(query, 3), g.element(scores))))
    penalties = _penalties(g, query, key, mask, past_length)
    scores = g.plus(scores, g.plus(score_bias, penalties) if score_bias else penalties)
    context = g.Transpose(g.MatMul(g.Softmax(scores, axis=3), value), perm=[0, 2, 1, 3])
    count, features = g.attribute("num_heads"), _width(g, value)
    width = g.ints(count * features) if features else g.times(g.size(value, 3), count)
    return _regrouped(g, context, width)


def _penalties(g: Lifter, query: str, key: str, mask: str, past_length: str) -> str:
    """What the mask and causality add to the scores. It may be infinite, so no Mul applies it."""
    penalty = g.attribute("mask_filter_value", DEFAULT_MASK_VALUE)
    is_causal = g.attribute("unidirectional") == 1
    if not (mask or is_causal):
        return ""
    penalties, keys = g.like(0, query), g.size(key, 2)
    if mask:
        penalties = g.choose(_hidden(g, mask, g.size(query, 0), keys), penalty, penalties)
    if is_causal:
        queries = g.size(query, 2)
        rows = g.reshape(g.count_up(queries), -1, 1)
        is_ahead = g.Greater(g.count_up(keys), g.plus(rows, past_length))
        # The last query sees every key, even where there are more keys than queries.
        is_ahead = g.And(is_ahead, g.Less(rows, g.Sub(queries, g.ints(1))))
        lowest = np.finfo(np.float32 if g.element(penalties) == FLOAT else np.float16).min
        penalties = g.choose(is_ahead, float(lowest), penalties)
    return penalties


def _hidden(g: Lifter, mask: str, batch: str, keys: str) -> str:
    """Which keys the mask hides, in a shape that broadcasts over the scores."""
    rank = g.rank(mask)
    if rank in (2, 3):
        hidden = g.Less(mask, g.like(1, mask))
        return g.with_axes("Unsqueeze", hidden, [1, 2] if rank == 2 else [1])
    g.require(rank == 1, f"there is no rule for a mask of rank {rank}")
    # The mask has an end for each sequence. If it is twice that long, the starts follow.
    mask, rows = g.cast(mask, INT64), g.count_up(batch)
    has_starts = g.cast(g.Equal(g.Shape(mask), g.Add(batch, batch)), INT64)
    starts = g.Mul(g.Gather(mask, g.Add(rows, g.Mul(batch, has_starts))), has_starts)
    starts, ends = (g.reshape(bound, -1, 1, 1, 1) for bound in (starts, g.Gather(mask, rows)))
    position = g.count_up(keys)
    return g.Or(g.Less(position, starts), g.Not(g.Less(position, ends)))
