"""Recognise normalisations that exporters spell out, and give them their neighbours."""

from contextlib import suppress
from math import prod

import numpy as np

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import (
    AFFINE,
    MOST_VALUES,
    Affine,
    affine_after,
    broadcasts_into,
    input_at,
    values,
)
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.spelled_norms import MEANS, Norm, spelled_norm
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause, NotExpressibleError
from ort_convert.target.faults.runtime_operators import STABLE_VARIANCE
from ort_convert.target.operators.typed_node import fixed_sizes

RMS_NORMS = ("SimplifiedLayerNormalization", "RMSNormalization")
NORMS = ("LayerNormalization", "InstanceNormalization", *RMS_NORMS)
LEAST_TRANSPOSED = 96  # Over fewer channels, the spelled norm is the faster.


@rule(*MEANS, stage=Stage.RECOGNIZE)
def fuse_norm(g: Rewriter, node: Node) -> bool:
    """(x - mean) / Sqrt(variance + ε)  →  a layer norm, or with no mean an RMS norm.

    Its gain and bias are folded in afterwards. For a release whose kernel is inexact under a large
    mean, a layer norm keeps its centring outside. InstanceNormalization is never written: it
    scales before it subtracts the mean, which ruins a constant channel.
    """
    norm = g.match(lambda graph: spelled_norm(graph, node))
    if norm is None:
        return False
    rank, count = g.rank(norm.x), len(norm.axes)
    order = sorted(range(rank), key=lambda axis: axis - rank in norm.axes)
    if order == sorted(order):
        y = _normalized(g, norm.x, count, norm)
    elif count == 1 and g.graph.size(norm.x, norm.axes[0]) in range(LEAST_TRANSPOSED):
        raise NotExpressibleError("over so few channels the separate nodes are faster")
    else:  # The kernels span the last axes.
        y = _normalized(g, g.Transpose(norm.x, perm=order), count, norm)
        y = g.Transpose(y, perm=[order.index(axis) for axis in range(rank)])
    return g.commit({norm.output: g.plus(g.Mul(y, norm.gain) if norm.gain else y, norm.bias)})


def _normalized(g: Rewriter, x: str, count: int, norm: Norm) -> str:
    """Draft the norm of x over its last `count` axes."""
    shape = g.shape(x) or ()
    sizes = g.require(fixed_sizes(shape[-count:]), "a normalised size is open", Cause.OPEN_SIZE)
    g.require(1 < prod(sizes) <= MOST_VALUES, "the norm spans too many values, or only one")
    ones, attributes = g.like(np.ones(sizes), x), {"axis": -count, "epsilon": norm.epsilon}
    if norm.mean:
        # Old kernels take E[x²] - E[x]², which a large mean ruins, and new ones round the mean in
        # another way. So an old release, an exact input or an image gets a separate centring.
        with suppress(NotExpressibleError):
            if count == 1 and g.rounding.is_irregular(g.graph, norm.x):
                return g.LayerNormalization(x, ones, **attributes, **{STABLE_VARIANCE: 1})
        x = g.Sub(x, g.with_axes("ReduceMean", x, range(len(shape) - count, len(shape))))
        if not g.is_for_cpu:
            return g.LayerNormalization(x, ones, **attributes)
    return g.emit(RMS_NORMS[g.opset >= 23 and not g.is_for_cpu], [x, ones], attributes)[0]


@rule(*AFFINE, stage=Stage.RECOGNIZE)
def fold_affine_into_norm(g: Rewriter, node: Node) -> bool:
    """Norm(x, gain, bias) * s + t  →  Norm(x, gain * s, bias * s + t), for constant s and t."""
    graph, found = g.graph, g.match(lambda view: _norm_before(view, node))
    if found is None:
        return False
    norm, step = found
    x, label = norm.inputs[0], norm.operation.label
    gain = values(graph, norm.inputs[1])
    bias = values(graph, norm.inputs[2]) if input_at(norm, 2) else np.zeros(())
    if gain is None or bias is None or (label in RMS_NORMS and step.shift.any()):
        return False
    if label == "InstanceNormalization":
        if bias.any() or step.shift.any():
            return False  # The kernel adds its bias to the scaled mean, which may swallow it.
        dims = (gain.size, *[1] * (g.rank(x) - 2))
    else:
        dims = gain.shape
        if (g.shape(x) or ())[norm.operation.get("axis") :] != dims:
            return False
    padded = (1,) * (g.rank(x) - len(dims)) + dims
    if not all(broadcasts_into(part.shape, padded) for part in (step.scale, step.shift)):
        return False
    if bias.shape not in ((), gain.shape) or g.element(norm.inputs[1]) != g.element(x):
        return False
    shifted = np.broadcast_to(bias, gain.shape).reshape(padded) * step.scale + step.shift
    new_gain = g.checked_like((gain.reshape(padded) * step.scale).reshape(gain.shape), x)
    new_bias = g.checked_like(shifted.reshape(gain.shape), x)
    has_bias = input_at(norm, 2) or step.shift.any()
    return g.replace(g.again(norm, x, new_gain, new_bias if has_bias else ""))


def _norm_before(graph: Editor, node: Node) -> tuple[Node, Affine] | None:
    if not (found := affine_after(graph, node, *NORMS)):
        return None
    norm, step = found
    is_constant = all(graph.constant(name) for name in norm.inputs[1:] if name)
    return found if norm.outputs[0] == step.x and is_constant else None


@rule("LayerNormalization", stage=Stage.LAY_OUT, level=CPU)
def centre_outside_for_the_web(g: Rewriter, node: Node) -> bool:
    """LayerNormalization(x)  →  an RMS norm of x - ReduceMean(x), with `--target-platform web`.

    The web's kernel is not vectorised, and divides once for each element.
    """
    x, gain = node.inputs[:2]
    if not g.target.platform.has_plain_kernels or any(node.outputs[1:]) or g.element(x) != FLOAT:
        return False
    sizes = fixed_sizes(g.shape(x) and (g.shape(x) or ())[node.operation.get("axis") :])
    if not sizes or 0 in sizes or g.shape(gain) != tuple(sizes):
        return False
    axes, first = range(g.rank(x))[-len(sizes) :], x
    for axis in axes:
        first = g.slice(first, axis, 0, 1)
    shifted = g.Sub(x, first)  # A constant row becomes exact zeros, as it does in the kernel.
    centred = g.Sub(shifted, g.with_axes("ReduceMean", shifted, axes))
    attributes = {"axis": -len(sizes), "epsilon": node.operation.get("epsilon")}
    (y,) = g.emit(RMS_NORMS[0], [centred, gain], attributes)
    return g.replace(g.plus(y, input_at(node, 2)))
