"""Layer normalisations."""

from ort_convert.elements import DOUBLE, FLOAT, INT32
from ort_convert.lifting.emitter import Emitter

DEFAULT_EPSILON = 1e-12  # Of the fused forms.


def normalize(
    g: Emitter, x: str, scale: str, bias: str, axis: int = -1, is_centred: bool = True
) -> tuple[str, str, str]:
    """Return the result, the mean and the inverse deviation. Statistics are at least float32."""
    axes = list(range(axis if axis < 0 else axis - g.rank(x), 0))
    x, mean = g.cast(x, DOUBLE if g.element(x) == DOUBLE else FLOAT), ""
    if is_centred:
        mean = g.with_axes("ReduceMean", x, axes)
        x = g.Sub(x, mean)
    variance = g.with_axes("ReduceMean", g.Mul(x, x), axes)
    epsilon = g.like(g.attribute("epsilon", DEFAULT_EPSILON), x)
    inverse = g.Reciprocal(g.Sqrt(g.Add(variance, epsilon)))
    return g.plus(g.Mul(g.cast(g.Mul(x, inverse), g.element(scale)), scale), bias), mean, inverse


def _statistic(g: Emitter, value: str, output: int) -> str:
    return g.cast(value, g.element(g.node.outputs[output])) if value and g.wants(output) else ""


def layer_norm(g: Emitter, x: str, scale: str, bias: str) -> list[str]:
    y, mean, inverse = normalize(g, x, scale, bias, g.attribute("axis"))
    return [y, _statistic(g, mean, 1), _statistic(g, inverse, 2)]


def simplified_layer_norm(g: Emitter, x: str, scale: str) -> list[str]:
    y, _, inverse = normalize(g, x, scale, "", g.attribute("axis"), is_centred=False)
    return [y, _statistic(g, inverse, 1)]


def _last_axis_norm(g: Emitter, x: str, scale: str, bias: str) -> str:
    if g.opset >= 17:
        return g.LayerNormalization(x, scale, bias, epsilon=g.attribute("epsilon", DEFAULT_EPSILON))
    return normalize(g, x, scale, bias)[0]


def skip_layer_norm(g: Emitter, x: str, skip: str, gamma: str, beta: str, bias: str) -> list[str]:
    total = g.plus(g.Add(x, skip), bias)
    if not (g.wants(1) or g.wants(2)):
        return [_last_axis_norm(g, total, gamma, beta), "", "", total]
    y, mean, inverse = normalize(g, total, gamma, beta)
    return [y, _statistic(g, mean, 1), _statistic(g, inverse, 2), total]


def skip_simplified_layer_norm(g: Emitter, x: str, skip: str, gamma: str, bias: str) -> list[str]:
    total = g.plus(g.Add(x, skip), bias)
    y, _, inverse = normalize(g, total, gamma, "", is_centred=False)
    mean = g.times(inverse, 0) if g.wants(1) else ""
    return [y, _statistic(g, mean, 1), _statistic(g, inverse, 2), total]


def embed_layer_norm(
    g: Emitter,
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
    position_ids = position_ids or g.count_up(g.size(ids, 1))
    total = g.Add(g.Gather(words, ids), g.Gather(positions, position_ids))
    if segment_ids and segments:
        total = g.Add(total, g.Gather(segments, segment_ids))
    lengths = ""
    if g.wants(1):
        kept = g.cast(g.Equal(mask, g.like(1, mask)), INT32) if mask else g.times(ids, 0)
        lengths = g.with_axes("ReduceSum", kept, [1], keepdims=0)
    return [_last_axis_norm(g, total, gamma, beta), lengths, total]
