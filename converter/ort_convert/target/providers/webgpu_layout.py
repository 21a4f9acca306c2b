"""What goes wrong when WebGPU changes a graph's layout at load.

It puts Transposes around each convolution, and pushes all of the graph's Transposes on through the
nodes behind. Where one comes to rest, its type decides on its device, and nothing copies its input.
"""

from collections.abc import Callable, Collection, Iterator, Mapping

from ort_convert.graph.model import Graph, Node
from ort_convert.target.operators.labels import labels_in
from ort_convert.target.operators.traits import REDUCTIONS, Trait, labels_with

PUSHED_THROUGH = {
    *labels_with(Trait.ELEMENTWISE),
    *labels_in(
        f"{REDUCTIONS} Acos Acosh And ArgMax ArgMin Asin Asinh Atan Atanh BitShift Ceil Celu "
        "Concat Cos Cosh DequantizeLinear Equal Floor Gather Greater GreaterOrEqual Hardmax "
        "Identity IsInf IsNaN Less LessOrEqual LogSoftmax Mean Mod Not Or Pad QuantizeLinear "
        "Reshape Resize Round Selu Shrink Sign Sin Sinh Slice Softmax Softsign Split Squeeze Sum "
        "Tan ThresholdedRelu Tile Transpose Unsqueeze Where Xor"
    ),
}
MIXED_INPUTS = ("Pow", "Where")  # Their other inputs get Transposes too, and have other types.


def stranding_reads(
    graph: Graph,
    on_gpu: Mapping[Node, bool],
    moved: Collection[Node],
    is_transposed_on_gpu: Callable[[str], bool],
) -> Iterator[tuple[Node, int]]:
    """Each input through which a Transpose would get to a value that lies on the other device."""
    producers = {name: node for node in graph.nodes for name in node.outputs}
    constants, reached = set(graph.constant_names), set[str]()
    for node in graph.nodes if moved else ():
        label = node.operation.label
        makers = {at: producers[x] for at, x in enumerate(node.inputs) if x and x in producers}
        near = [at for at, maker in makers.items() if on_gpu[maker] == on_gpu[node]]
        slots = [at for at in near if node.inputs[at] in reached and label in PUSHED_THROUGH]
        starts = node in moved or label == "Transpose"
        values = {*node.outputs, *(node.inputs if label in MIXED_INPUTS else ())} - constants - {""}
        # A Tile's repeats would get a Gather, which lacks its default attribute in an ORT file.
        is_bad_tile = label == "Tile" and node.inputs[1] not in constants
        if slots and not starts:
            if is_bad_tile or any(is_transposed_on_gpu(name) != on_gpu[node] for name in values):
                yield from ((node, at) for at in slots)
                continue
        elif not starts:
            continue
        reached.update(node.outputs)
        # A Transpose behind a DequantizeLinear moves in front of it, onto the bytes.
        for at in near if on_gpu[node] else ():
            is_weight = at > 0 if starts else makers[at].inputs[0] in constants
            if makers[at].operation.label == "DequantizeLinear" and not is_weight:
                yield node, at
