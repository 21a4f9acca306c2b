"""A convolution whose sizes are known, for the rules that compute it another way."""

from typing import NamedTuple

from ort_convert.formats.onnx.numbers import unpack_floats
from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node, Tensor
from ort_convert.passes.optimizing.matching import input_at, ints
from ort_convert.passes.optimizing.rule import Rewriter
from ort_convert.passes.rewriting.reasons import NoMatchError
from ort_convert.target.operators.typed_node import fixed_sizes

FUSED_CONV = "com.microsoft.FusedConv"
CONVS = ("Conv", FUSED_CONV)
PARAMETER_COUNTS = {"Clip": 2, "HardSigmoid": 2, "LeakyRelu": 1}
PLAIN_ACTIVATIONS = ("", "HardSwish", "Relu", "Sigmoid", "Tanh")


class Window(NamedTuple):
    weights: Tensor
    groups: int
    before: list[int]  # The spatial sizes of the input.
    after: list[int]
    strides: list[int]
    pads: list[int]

    @property
    def taps(self) -> tuple[int, ...]:
        return self.weights.dims[2:]

    @property
    def padded(self) -> list[int]:
        rank = len(self.before)
        return [size + sum(self.pads[axis::rank]) for axis, size in enumerate(self.before)]

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weights.dims[:2] == (self.groups, 1)


def window_of(g: Rewriter, conv: Node) -> Window:
    graph, operation = g.graph, conv.operation
    weights = graph.constant(conv.inputs[1])
    before, after = (
        fixed_sizes((graph.shape(x) or ())[2:]) for x in (conv.inputs[0], conv.outputs[0])
    )
    if not (weights and before and after) or weights.element != FLOAT:
        raise NoMatchError("the sizes or the weights are not known")
    rank, groups = len(before), operation.get("group")
    strides, pads = ints(conv, "strides") or (1,) * rank, ints(conv, "pads") or (0, 0) * rank
    is_plain = set(ints(conv, "dilations")) <= {1} and operation.get("auto_pad") == "NOTSET"
    channels = graph.size(conv.inputs[0], 1)
    fits = len(weights.dims) == rank + 2 and channels == weights.dims[1] * groups
    if not (is_plain and fits) or 0 in (*before, *after, *weights.dims) or min(pads) < 0:
        raise NoMatchError("the window is unusual")
    window = Window(weights, groups, before, after, list(strides), list(pads))
    if not _adds_up(window) or ints(conv, "kernel_shape") not in ((), window.taps):
        raise NoMatchError("the kernel would refuse the window")
    return window


def _adds_up(window: Window) -> bool:
    rank = len(window.before)
    if [len(window.after), len(window.strides), len(window.pads)] != [rank, rank, 2 * rank]:
        return False
    axes = zip(window.padded, window.taps, window.strides, window.after, strict=True)
    return all(step > 0 and (size - taps) // step + 1 == count for size, taps, step, count in axes)


def activated(g: Rewriter, conv: Node, y: str) -> str:
    """Apply a FusedConv's activation to y, as separate nodes."""
    name = conv.operation.get("activation") or ""
    numbers = unpack_floats(conv.operation.get("activation_params", b""))
    if name not in PLAIN_ACTIVATIONS and PARAMETER_COUNTS.get(name) != len(numbers):
        raise NoMatchError("the kernel would refuse the activation")
    if name == "Clip":
        return g.clip(y, *numbers)
    if name == "HardSwish":
        return g.Mul(y, g.HardSigmoid(y, alpha=1 / 6, beta=0.5))
    return g.emit(name, [y], dict(zip(("alpha", "beta"), numbers, strict=False)))[0] if name else y


def finished(g: Rewriter, conv: Node, y: str) -> str:
    """Add a FusedConv's residual to y, and apply its activation."""
    return activated(g, conv, g.plus(y, input_at(conv, 3)))
