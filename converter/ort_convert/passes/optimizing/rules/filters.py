"""Rewrite convolutions whose kernels spend more time on copying than on multiplying."""

from math import prod

import numpy as np

from ort_convert.graph.elements import FLOAT, INT32
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import input_at, ints
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.windows import CONVS, window_of
from ort_convert.target.operators.typed_node import fixed_sizes

PHASES = 8
FEW_CHANNELS = 8
LONG_FILTER = 32  # On a filter of so many strides, the phases add under 25% multiplications.
LONG_SIGNAL = 1 << 10  # So many outputs per channel pay for the nodes around the convolution.
WIDE_FILTER, LEAST_SIDE = 5, 14
ROWS_AT_ONCE = (7, 4, 6, 5, 3, 2)  # The fastest count comes first.


@rule(*CONVS, stage=Stage.LAY_OUT, level=CPU, exact=True)
def split_long_filter_into_phases(g: Rewriter, node: Node) -> bool:
    """Conv(x, a long filter)  →  Conv(x, 8 shifted copies of it) at 8 times the stride.

    The kernel copies a window for each output, which few output channels do not repay.
    With shifted copies of the filter as channels, one window serves eight neighbouring outputs.
    """
    graph, operation, (x, name) = g.graph, node.operation, node.inputs[:2]
    weights, sizes = graph.constant(name), fixed_sizes((g.shape(node.outputs[0]) or ())[1:])
    if not (weights and sizes) or weights.element != FLOAT or input_at(node, 3):
        return False
    rank = len(weights.dims) - 2
    strides = list(ints(node, "strides") or [1] * rank)
    pads = list(ints(node, "pads") or [0, 0] * rank)
    is_plain = operation.get("group") == 1 and set(ints(node, "dilations")) <= {1}
    is_plain = is_plain and operation.get("auto_pad") in ("NOTSET", "VALID")
    if not is_plain or len(sizes) != rank + 1:
        return False
    channels, *rows, width = sizes
    stride = strides[-1]
    is_long = weights.dims[-1] >= LONG_FILTER * stride and width >= LONG_FILTER
    if not (is_long and 0 < channels <= FEW_CHANNELS):
        return False
    if prod(sizes[1:]) < LONG_SIGNAL or (operation.get("auto_pad") == "VALID" and any(pads)):
        return False
    steps, bias = -(-width // PHASES), input_at(node, 2)
    pads[-1] += (steps * PHASES - width) * stride
    strides[-1] *= PHASES
    bias = bias and g.Concat(*[bias] * PHASES, axis=0)
    inputs = x, _shifted_copies(g, name, stride), bias
    (phases,) = g.emit_like(
        node, *inputs, strides=strides, pads=pads, auto_pad="NOTSET", kernel_shape=None
    )
    y = g.Transpose(g.reshape(phases, 0, PHASES, channels * prod(rows) * steps), perm=[0, 2, 1])
    y = g.reshape(y, 0, channels, *rows, steps * PHASES)
    return g.replace(y if width % PHASES == 0 else g.slice(y, rank + 1, 0, width))


def _shifted_copies(g: Rewriter, weights: str, stride: int) -> str:
    """Make the filter's copies at each run: that is fast, and storing them would bloat the file."""
    spare, others = (PHASES - 1) * stride, [0] * (g.rank(weights) - 1)
    pads = ([*others, before, *others, spare - before] for before in range(0, spare + 1, stride))
    return g.Concat(*(g.pad(weights, each) for each in pads), axis=0)


@rule(*CONVS, stage=Stage.LAY_OUT, level=CPU, exact=True)
def compute_depthwise_rows_together(g: Rewriter, node: Node) -> bool:
    """A wide depthwise Conv  →  one with shifted copies of each filter, for several rows at once.

    The kernel copies a window for each output, and has one filter to spend it on.
    """
    window = window_of(g, node)
    if not window.is_depthwise or window.strides not in ([1, 1], [2, 2]) or input_at(node, 3):
        return False
    planes, (rows, columns), (down, across) = window.groups, window.after, window.taps
    if min(window.taps) < WIDE_FILTER or min(window.after) < LEAST_SIDE or down > LONG_FILTER:
        return False
    stride = window.strides[0]
    count = next((n for n in (ROWS_AT_ONCE if stride == 1 else (2,)) if rows % n == 0), 0)
    if not count:
        return False
    # The filter repeats with a period one stride longer than a copy, so each copy lies lower.
    height = down + (count - 1) * stride
    period = g.reshape(g.pad(node.inputs[1], [0] * 6 + [count * stride, 0]), planes, 1, -1)
    repeated = g.reshape(g.Tile(period, g.ints(1, count, 1)), planes, -1)
    copies = g.slice(repeated, 1, 0, count * height * across)
    copies = g.reshape(copies, planes * count, 1, height, across)
    owners = g.constant(np.arange(planes).repeat(count), INT32)
    bias = input_at(node, 2) and g.Gather(node.inputs[2], owners)
    strides, taps = [count * stride, stride], [height, across]
    (y,) = g.emit_like(node, node.inputs[0], copies, bias, strides=strides, kernel_shape=taps)
    y = g.reshape(y, 0, planes, count, rows // count, columns)
    return g.replace(g.reshape(g.Transpose(y, perm=[0, 1, 3, 2, 4]), 0, planes, rows, columns))
