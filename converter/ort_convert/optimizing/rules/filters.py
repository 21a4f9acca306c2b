"""Convolutions whose kernels spend their time on something else than multiplying."""

from math import prod

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node
from ort_convert.optimizing.matching import fixed, input_at, ints
from ort_convert.optimizing.rule import CPU, Rewriter, Stage, rule

PHASES = 8
FEW_CHANNELS = 8
LONG_FILTER = 32  # In strides. The phases then add less than a quarter to the multiplications.
LONG_SIGNAL = 1 << 10  # The outputs per channel that pay for the nodes around the convolution.


@rule("Conv", "com.microsoft.FusedConv", stage=Stage.LAY_OUT, level=CPU)
def split_long_filter_into_phases(g: Rewriter, node: Node) -> bool:
    """Conv(x, a long filter)  →  Conv(x, 8 shifted copies of it) at 8 times the stride.

    The kernel copies a window for each output, which few output channels do not repay.

    With shifted copies of the filter as channels, one window serves eight neighbouring outputs.
    """
    graph, operation, (x, name) = g.graph, node.operation, node.inputs[:2]
    weights, sizes = graph.constant(name), fixed((g.shape(node.outputs[0]) or ())[1:])
    if not (weights and sizes) or weights.element != FLOAT or input_at(node, 3):
        return False
    rank = len(weights.dims) - 2
    strides, pads = (
        list(ints(node, "strides") or [1] * rank),
        list(ints(node, "pads") or [0, 0] * rank),
    )
    is_plain = operation.get("group") == 1 and set(ints(node, "dilations")) <= {1}
    if (
        not is_plain
        or operation.get("auto_pad") not in ("NOTSET", "VALID")
        or len(sizes) != rank + 1
    ):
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
    changes = {"strides": strides, "pads": pads, "auto_pad": "NOTSET", "kernel_shape": None}
    y = g.emit(
        operation.label,
        [x, _shifted_copies(g, name, stride), bias],
        {a.name: a for a in operation.attributes} | changes,
    )[0]
    y = g.Transpose(g.reshape(y, 0, PHASES, channels * prod(rows) * steps), perm=[0, 2, 1])
    y = g.reshape(y, 0, channels, *rows, steps * PHASES)
    return g.replace(y if width % PHASES == 0 else g.slice(y, rank + 1, 0, width))


def _shifted_copies(g: Rewriter, weights: str, stride: int) -> str:
    """They are made at each run, in no time, where storing them would bloat the file."""
    spare, others = (PHASES - 1) * stride, [0] * (g.rank(weights) - 1)
    copies = []
    for before in range(0, spare + 1, stride):
        pads = [*others, before, *others, spare - before]
        copies.append(g.Pad(weights, pads=pads) if g.opset < 11 else g.Pad(weights, g.ints(*pads)))
    return g.Concat(*copies, axis=0)
