"""Layer normalisations."""

from ort_convert.graph.elements import FLOAT, INT32
from ort_convert.graph.model import MAX_RANK
from ort_convert.passes.lifting.emitter import Lifter

DEFAULT_EPSILON = 1e-12  # The default of the runtime's fused norms.


def normalize(
    g: Lifter, x: str, scale: str, bias: str, axis: int = -1, is_centred: bool = True
) -> tuple[str, str, str]:
    """Return the result, the mean and the inverse deviation, all in float32 at least."""
    g.require(axis >= -MAX_RANK, f"its axis is {axis}")
    axes = list(range(axis if axis < 0 else axis - g.rank(x), 0))
    x, mean = g.widen(x), ""
    if is_centred:
        mean = g.with_axes("ReduceMean", x, axes)
        x = g.Sub(x, mean)
    variance = g.with_axes("ReduceMean", g.Mul(x, x), axes)
    epsilon = g.like(g.attribute("epsilon", DEFAULT_EPSILON), x)
    inverse = g.Reciprocal(g.Sqrt(g.Add(variance, epsilon)))
    scale, bias = (value and g.cast(g.within(value, x), g.element(x)) for value in (scale, bias))
    return g.plus(g.Mul(g.Mul(x, inverse), scale), bias), mean, inverse


def _as_outputs(g: Lifter, *values: str) -> list[str]:
    """Cast each value that the node returns to the type of its output."""
    return [
        output and value and g.cast(value, g.element(output))
        for value, output in zip(values, g.node.outputs, strict=False)
    ]


def _ignore_unread(g: Lifter) -> None:
    """The schemas admit any attribute, even a misspelt one, but only axis and epsilon count.

    stash_type sets the type of the statistics that are returned, and no more.
    """
    g.ignore(*{a.name for a in g.node.operation.attributes} - {"axis", "epsilon"})


def layer_norm(g: Lifter, x: str, scale: str, bias: str) -> list[str]:
    _ignore_unread(g)
    return _as_outputs(g, *normalize(g, x, scale, bias, g.attribute("axis")))


def simplified_layer_norm(g: Lifter, x: str, scale: str) -> list[str]:
    _ignore_unread(g)
    y, _, inverse = normalize(g, x, scale, "", g.attribute("axis"), is_centred=False)
    return _as_outputs(g, y, inverse)


def _last_axis_norm(g: Lifter, x: str, scale: str, bias: str) -> str:
    if g.opset < 17 or g.element(x) != FLOAT:  # ONNX's norm has no statistics in float64.
        return normalize(g, x, scale, bias)[0]
    epsilon = g.attribute("epsilon", DEFAULT_EPSILON)
    return g.LayerNormalization(x, g.widen(scale), g.widen(bias), epsilon=epsilon)


def _skip_sum(g: Lifter, x: str, skip: str, bias: str) -> str:
    return g.plus(g.Add(g.widen(x), g.widen(g.within(skip, x))), g.widen(bias))


def skip_layer_norm(g: Lifter, x: str, skip: str, gamma: str, beta: str, bias: str) -> list[str]:
    total = _skip_sum(g, x, skip, bias)
    if g.wants(1) or g.wants(2):
        return _as_outputs(g, *normalize(g, total, gamma, beta), total)
    return _as_outputs(g, _last_axis_norm(g, total, gamma, beta), "", "", total)


def skip_simplified_layer_norm(g: Lifter, x: str, skip: str, gamma: str, bias: str) -> list[str]:
    total = _skip_sum(g, x, skip, bias)
    y, _, inverse = normalize(g, total, gamma, "", is_centred=False)
    mean = g.Expand(g.like(0, inverse), g.Shape(inverse)) if g.wants(1) else ""
    return _as_outputs(g, y, mean, inverse, total)


def embed_layer_norm(
    g: Lifter,
    ids: str,
    segment_ids: str,
    words: str,
    positions: str,
    segments: str,
    gamma: str,
    beta: str,
    mask: str,
    position_ids: str,
) -> list[str]:
    g.ignore("mask_index_type")  # The CPU kernel counts the ones, whatever this says.
    position_ids = position_ids or g.count_up(g.size(ids, 1))
    total = g.Add(g.Gather(words, ids), g.Gather(positions, position_ids))
    if segments:  # Without ids, every token is of the first segment.
        total = g.Add(total, g.Gather(segments, segment_ids or g.like(0, ids)))
    lengths = ""
    if g.wants(1):
        kept = g.cast(g.Equal(mask, g.like(1, mask)), INT32) if mask else g.times(ids, 0)
        lengths = g.with_axes("ReduceSum", kept, [1], keepdims=0)
    return _as_outputs(g, _last_axis_norm(g, g.widen(total), gamma, beta), lengths, total)
