"""Give a convolution its padding, its residual and its activation."""

from typing import Any

from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import (
    input_at,
    ints,
    ints_given,
    other_input,
    pool_room,
    same_shape,
    scalar,
)
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.rules.activations import bounds, hard_swish_of
from ort_convert.passes.optimizing.windows import CONVS, FUSED_CONV
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause, NotExpressibleError
from ort_convert.target.operators.traits import DEQUANTIZE

# The attributes of each activation, in the order of `activation_params`.
PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "HardSwish"), ()),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}


@rule("Conv", "AveragePool", "MaxPool", stage=Stage.FOLD)
def fold_pad_into_window(g: Rewriter, node: Node) -> bool:
    """Conv(Pad(x))  →  Conv(x) with more padding, for a Pad of zeros; likewise for pools."""
    graph, operation = g.graph, node.operation
    pad = graph.producer(node.inputs[0], "Pad")
    added = pad and g.match(lambda view: _zeros_added(view, pad))
    if not (pad and added) or operation.get("auto_pad") not in ("NOTSET", "VALID"):
        return False
    own = ints(node, "pads") if operation.get("auto_pad") == "NOTSET" else ()
    if len(own) not in (0, len(added)):
        return False
    g.require_readers(node.inputs[0])
    is_filled = _is_never_empty(g, pad.inputs[0], added)
    g.require(is_filled, "a padded axis may be empty, which only Pad accepts", Cause.OPEN_SIZE)
    pads = [new + old for new, old in zip(added, own or [0] * len(added), strict=True)]
    changes: dict[str, Any] = {"pads": pads, "auto_pad": "NOTSET"}
    fits = operation.label == "Conv" or _pool_takes(graph, node, pad.inputs[0], pads)
    g.require(fits, "the pool's own padding would not act like these zeros")
    if operation.label == "AveragePool":
        if any(own) and not operation.get("count_include_pad"):
            raise NotExpressibleError("the pool counts these zeros, but not its own padding")
        changes["count_include_pad"] = 1
    return g.replace(g.again(node, pad.inputs[0], *node.inputs[1:], **changes))


def _pool_takes(graph: Editor, pool: Node, x: str, pads: list[int]) -> bool:
    operation, window = pool.operation, ints(pool, "kernel_shape") * 2
    if operation.get("ceil_mode") or set(ints(pool, "dilations")) - {1} or len(pool.outputs) > 1:
        return False
    if len(window) != len(pads) or any(n >= size for n, size in zip(pads, window, strict=True)):
        return False
    if operation.label == "AveragePool":
        # With a stride, the kernel also averages a window that overhangs the padded axis.
        return all(room >= 0 or stride <= 1 for room, stride in pool_room(graph, pool, pads, x))
    clipped = bounds(graph, graph.producer(x))  # MaxPool ignores its own padding, but not zeros.
    return clipped is not None and clipped[1] >= 0


def _is_never_empty(g: Rewriter, x: str, added: list[int]) -> bool:
    """Whether each padded axis has a size. Pad accepts an empty axis, and these kernels do not."""
    sizes = (g.shape(x) or ())[2:]
    if 2 * len(sizes) != len(added):
        return False
    grown = [before + after for before, after in zip(added, added[len(sizes) :], strict=False)]
    return all(g.graph.is_positive(size) or not by for size, by in zip(sizes, grown, strict=True))


def _zeros_added(graph: Editor, pad: Node) -> list[int] | None:
    """The pads of the spatial axes, if a Pad does nothing but add zeros there."""
    pads = ints_given(graph, pad, "pads", 1)
    value = scalar(graph, pad.inputs[2]) if input_at(pad, 2) else pad.operation.get("value", 0)
    if not pads or value != 0 or pad.operation.get("mode") != "constant" or input_at(pad, 3):
        return None
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if min(pads) < 0 or any(before[:2] + after[:2]):
        return None
    return before[2:] + after[2:]


def _open_conv(graph: Editor, name: str) -> Node | None:
    """The Conv that makes this value, if it has no activation yet and is in no QDQ group."""
    conv = graph.producer(name, *CONVS)
    if conv is None or conv.operation.get("activation"):
        return None
    return None if all(graph.producer(x, *DEQUANTIZE) for x in conv.inputs[:2]) else conv


@rule("Add", stage=Stage.FUSE, level=CPU)
def fuse_residual_into_conv(g: Rewriter, node: Node) -> bool:
    """Conv(x, w, b) + z  →  FusedConv(x, w, b, z), where z has the shape of the result."""
    graph = g.graph
    convs = {x: c for x in node.inputs if (c := _open_conv(graph, x)) and not input_at(c, 3)}
    if not convs or node.inputs[0] == node.inputs[1] or _broadcasts(graph, *node.inputs):
        return False
    is_alike = same_shape(graph, *node.inputs)
    g.require(is_alike, "the two terms are not known to have the same shape", Cause.OPEN_SIZE)
    name = min(convs, key=graph.use_count)
    g.require_readers(name)
    conv = convs[name]
    inputs = (*conv.inputs[:2], input_at(conv, 2), other_input(node, name))
    return g.replace(g.again(conv, *inputs, label=FUSED_CONV))


def _broadcasts(graph: Editor, left: str, right: str) -> bool:
    """Whether the shapes are meant to differ, as those of a bias and an image are."""
    first, second = graph.shape(left), graph.shape(right)
    if first is None or second is None:
        return False
    pairs = zip(first, second, strict=False)
    return len(first) != len(second) or any((a == 1) != (b == 1) for a, b in pairs)


@rule(*PARAMETERS, "Clip", "Mul", stage=Stage.FUSE, level=CPU, exact=True, gpu=True)
def fuse_activation_into_conv(g: Rewriter, node: Node) -> bool:
    """Relu(Conv(x, w))  →  FusedConv(x, w), and likewise for Clip and other activations."""
    graph, name, x, readers = g.graph, node.operation.label, node.inputs[0], 1
    if name == "Mul":
        name, x, readers = "HardSwish", hard_swish_of(graph, node), 2
    conv = _open_conv(graph, x)
    if conv is None:
        return False
    product = graph.sole_consumer(node.outputs[0], "Mul") if name == "HardSigmoid" else None
    if product and hard_swish_of(graph, product):
        return False  # The whole hard-swish is fused when the rule reaches the Mul.
    g.require_readers(x, readers)
    if name == "Clip":
        clipped = g.match(lambda view: bounds(view, node))
        if clipped is None:
            return False
        parameters = [float(bound) for bound in clipped[1:]]
    else:
        parameters = list(map(node.operation.get, PARAMETERS[name]))
    if name.startswith("Hard"):  # The fused kernel may multiply and add in one step.
        g.check_rounding(node.outputs[0])
    changes = {"activation": name, "activation_params": parameters or None}
    return g.replace(g.again(conv, *conv.inputs, label=FUSED_CONV, **changes))
