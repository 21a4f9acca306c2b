"""Keep the channels of quantised images last, as the integer kernels work on them.

A convolution gets a Transpose on either side. The one behind it sinks through the nodes that
follow, until it meets the one before the next convolution.
"""

from collections.abc import Sequence

from ort_convert.graph.model import Node
from ort_convert.passes.optimizing.matching import (
    input_at,
    ints,
    known_ints,
    permutation,
    pool_room,
    to_first,
    to_last,
)
from ort_convert.passes.optimizing.quantized.pairs import moves_data
from ort_convert.passes.optimizing.quantized.quantization import BYTES, MS, dequantized, quantized
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.weights import array_of, transposed
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.target.operators.traits import QUANTIZE

CONVS = ("QLinearConv", MS + "QLinearConv")
POOLS = (MS + "QLinearAveragePool", MS + "QLinearGlobalAveragePool")
# Per operator that treats all axes alike, its inputs that hold data.
DATA_INPUTS = {
    **dict.fromkeys((MS + "QLinearAdd", MS + "QLinearMul"), slice(0, 4, 3)),
    **dict.fromkeys((MS + "QLinearSigmoid", MS + "QLinearLeakyRelu", "Clip", "Split"), slice(1)),
    MS + "QLinearConcat": slice(2, None, 3),
    "Concat": slice(None),
}
UNARY = ("Clip", "Elu", "HardSigmoid", "HardSwish", "Relu", "Tanh", MS + "Gelu", MS + "QuickGelu")


def _untransposed(graph: Editor, name: str) -> str:
    """The channels-last bytes that this value was transposed from. Empty if there are none."""
    node, rank = graph.producer(name, "Transpose"), graph.rank(name) or 0
    if node is None or rank < 3 or graph.element(name) not in BYTES:
        return ""
    return node.inputs[0] if list(permutation(graph, node) or ()) == to_first(rank) else ""


def _last(g: Rewriter, name: str, rank: int) -> str:
    if g.rank(name) == rank and (found := _untransposed(g.graph, name)):
        return found
    if g.shape(name) in ((), (1,)):
        return name
    if tensor := g.graph.constant(name):
        dims = (1,) * (rank - len(tensor.dims)) + tensor.dims
        return g.tensor(transposed(tensor._replace(dims=dims), to_last(rank)))
    g.require(g.rank(name) == rank, "an input has another rank")
    return g.Transpose(name, perm=to_last(rank))


def _replace_with_first(g: Rewriter, results: Sequence[str], rank: int) -> bool:
    return g.replace(*(g.Transpose(result, perm=to_first(rank)) for result in results))


def _may_be_empty(g: Rewriter, pool: Node) -> bool:
    """Whether the pool's result may be empty. The channels-last kernel divides by its size."""
    axes = pool_room(g.graph, pool, ints(pool, "pads"), pool.inputs[0])
    has_own_pads = pool.operation.get("auto_pad") in ("NOTSET", "VALID")
    return has_own_pads and any(room + stride <= 0 for room, stride in axes)


@rule(*CONVS, *POOLS, "MaxPool", stage=Stage.LAY_OUT, level=CPU, exact=True)
def put_channels_last(g: Rewriter, node: Node) -> bool:
    """QLinearConv(x)  →  Transpose(QLinearConv(Transpose(x))), channels last; also pools."""
    graph, label, (x, *others) = g.graph, node.operation.label, node.inputs
    if node.operation.get("channels_last") or len(node.outputs) > 1:
        return False
    if label not in CONVS and not _untransposed(graph, x):
        return False
    rank = g.rank(x)
    if label == MS + "QLinearAveragePool" and _may_be_empty(g, node):
        return False
    if label == "MaxPool":
        y = g.again(node, _last(g, x, rank), label=MS + "NhwcMaxPool", storage_order=None)
    else:
        label = MS + node.operation.op_type
        y = g.again(node, _last(g, x, rank), *others, label=label, channels_last=1)
    return _replace_with_first(g, [y], rank)


@rule(*DATA_INPUTS, stage=Stage.LAY_OUT, level=CPU, exact=True)
def sink_channel_transpose(g: Rewriter, node: Node) -> bool:
    """QLinearAdd(Transpose(a), Transpose(b))  →  Transpose(QLinearAdd(a, b)), and the like."""
    graph, inputs, data = g.graph, list(node.inputs), DATA_INPUTS[node.operation.label]
    turned = [name for name in inputs[data] if _untransposed(graph, name)]
    others = [x for x in inputs[data] if not (_untransposed(graph, x) or graph.constant(x))]
    if len(others) > len(turned) or not turned:
        return False
    rank = g.rank(node.outputs[0])
    # At rank 3 both Transposes are alike, so one put before another input would sink in turn.
    if any(g.rank(name) != rank for name in turned) or (others and rank == 3):
        return False
    inputs[data] = [_last(g, name, rank) for name in inputs[data]]
    axis = node.operation.get("axis")
    results = g.emit_like(node, *inputs, axis=None if axis is None else to_first(rank)[axis])
    return _replace_with_first(g, results, rank)


@rule(*QUANTIZE, stage=Stage.LAY_OUT, level=CPU, exact=True)
def sink_transpose_through_float(g: Rewriter, node: Node) -> bool:
    """Q(f(DQ(Transpose(x))))  →  Transpose(Q(f(DQ(x)))), where f is an activation or absent."""
    graph, name = g.graph, node.inputs[0]
    activation = graph.sole_producer(name, *UNARY)
    found = dequantized(graph, activation.inputs[0] if activation else name)
    source = found and _untransposed(graph, found.value)
    if not (found and source and quantized(graph, name)):
        return False
    y = g.again(found.node, source, *found.node.inputs[1:])
    if activation:
        y = g.again(activation, y, *activation.inputs[1:])
    return _replace_with_first(g, [g.again(node, y, *node.inputs[1:])], g.rank(source))


@rule("Pad", stage=Stage.LAY_OUT, level=CPU, exact=True)
def pad_channels_last(g: Rewriter, node: Node) -> bool:
    """Pad(Transpose(x))  →  Transpose(Pad(x)), for 8-bit x with its channels last."""
    source, pads = _untransposed(g.graph, node.inputs[0]), known_ints(g.graph, input_at(node, 1))
    if not (source and pads) or input_at(node, 3) or len(pads) != 2 * g.rank(source):
        return False
    rank = g.rank(source)
    turned = g.ints(*(pads[side + axis] for side in (0, rank) for axis in to_last(rank)))
    return _replace_with_first(g, [g.again(node, source, turned, input_at(node, 2))], rank)


@rule("Resize", stage=Stage.LAY_OUT, level=CPU, exact=True)
def resize_channels_last(g: Rewriter, node: Node) -> bool:
    """Resize(Transpose(x))  →  Transpose(Resize(x)), for 8-bit x and the mode `nearest`."""
    graph, operation, x = g.graph, node.operation, node.inputs[0]
    index = 3 if input_at(node, 3) else 1 if operation.since_version < 11 else 2
    source, per_axis = _untransposed(graph, x), graph.constant(input_at(node, index))
    if not (source and per_axis and moves_data(node)) or operation.get("axes"):
        return False
    rank, inputs = g.rank(x), [source, *node.inputs[1:]]
    if per_axis.dims != (rank,):
        return False
    inputs[index] = g.constant(array_of(per_axis)[to_last(rank)], per_axis.element)
    return _replace_with_first(g, [g.again(node, *inputs)], rank)
