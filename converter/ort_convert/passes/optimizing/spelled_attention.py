"""Find attention by what it computes: a product, steps on each score, a Softmax and a product."""

from collections.abc import Iterator
from typing import NamedTuple

from ort_convert.graph.elements import INT64
from ort_convert.graph.model import Node
from ort_convert.graph.walk import names_read
from ort_convert.passes.optimizing.matching import input_at
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import NoMatchError, NotExpressibleError
from ort_convert.target.operators.typed_node import fixed_sizes

PRODUCTS = ("MatMul", "com.microsoft.FusedMatMul")
# These treat each plane of the last two axes by itself, and broadcast along the others.
STEPS = (
    "Add",
    "Cast",
    "Clip",
    "Div",
    "Expand",
    "IsNaN",
    "Max",
    "Min",
    "Mul",
    "Sub",
    "Tanh",
    "Where",
)
QUANTIZING = ("QuantizeLinear", "DequantizeLinear", "com.microsoft.QLinearAdd")
MOST_STEPS, MOST_NODES = 8, 48


class Product(NamedTuple):
    node: Node
    left: str
    right: str
    last: Node  # The node that gives the result.
    repeats: int = 1  # So many heads of `left` share each head of `right`.


class Attention(NamedTuple):
    scores: Product
    steps: list[Node]  # What happens to the scores, with the Softmax.
    mixing: Product
    nodes: list[Node]  # All of these and their arithmetic on sizes, in an order that can run.
    returned: list[str]  # The weights, where the graph returns them too.


def find_attention(graph: Editor, softmax: Node) -> Attention:
    rank = graph.rank(softmax.inputs[0]) or 0
    if rank > 2 and softmax.operation.get("axis") in (-1, rank - 1):
        for scores in _products_before(graph, softmax.inputs[0], MOST_STEPS):
            return _following(graph, scores, softmax)
    raise NoMatchError("no product makes the scores")


def keeps_planes(graph: Editor, node: Node) -> bool:
    """Whether it is a Reshape that leaves the last two axes as they are, unless one is empty."""
    last = (graph.shape(input_at(node, 0)) or (None,))[-2:]
    if node.operation.label != "Reshape" or None in last or (graph.rank(node.outputs[0]) or 0) < 3:
        return False
    shape, target = graph.shape(node.outputs[0]) or (), graph.integers(input_at(node, 1))
    added = (target or (None,) * len(shape))[(graph.rank(node.inputs[0]) or 0) - 2 : -2]
    # A 0 for an added axis would copy a size of the plane.
    return last in (shape[-2:], (target or ())[-2:]) and {0, None}.isdisjoint(added)


def _products_before(graph: Editor, name: str, steps: int) -> Iterator[Product]:
    if (node := graph.producer(name)) is None or not steps:
        return
    inner = graph.producer(node.inputs[0]) if node.operation.label == "Reshape" else node
    if inner and (product := _product(graph, inner)) and product.last is node:
        yield product
    elif node.operation.label == "QLinearMatMul" and not graph.constant(node.inputs[3]):
        raise NotExpressibleError("its scores are quantised, and only floats go head by head")
    elif node.operation.label in (*STEPS, *QUANTIZING) or keeps_planes(graph, node):
        for each in node.inputs:
            yield from _products_before(graph, each, steps - 1)


def _product(graph: Editor, node: Node) -> Product | None:
    get, names = node.operation.get, node.inputs
    if node.operation.label not in PRODUCTS or get("transBatchA") or get("transBatchB"):
        return None
    if get("transA") or any(graph.constant(x) or (graph.rank(x) or 0) < 3 for x in names):
        return None
    first, last = (
        graph.producer(names[0], "Reshape"),
        graph.sole_consumer(node.outputs[0], "Reshape"),
    )
    if first and last:
        ends = first.inputs[0], *names, node.outputs[0], last.outputs[0]
        if repeats := _repeats(*(graph.shape(name) or () for name in ends)):
            return Product(node, ends[0], names[1], last, repeats)
    return Product(node, names[0], names[1], node)


def _repeats(*shapes: tuple[int | str | None, ...]) -> int:
    """How many heads had their rows joined for a product, and parted again behind it."""
    left, joined, right, product, parted = shapes
    if set(map(len, shapes)) != {4} or None in (left[0], left[3], product[3]):
        return 0
    heads, groups = fixed_sizes((left[1], joined[1])) or (0, 1)
    kept = (left[0], left[3], product[0], product[3], left[0], heads, groups)
    found = (joined[0], joined[3], parted[0], parted[3], product[0], parted[1], right[1])
    return heads // groups if kept == found and 0 < groups < heads and not heads % groups else 0


def _following(graph: Editor, scores: Product, softmax: Node) -> Attention:
    """Follow the scores to the product that weighs the values."""
    inside, mixing = dict.fromkeys([scores.node, scores.last]), None
    pending, returned = list(scores.last.outputs), []
    for name in pending:
        returned += [name] * graph.is_output(name)
        for node in (node for node in graph.consumers(name) if node not in inside):
            inner = (
                graph.sole_consumer(node.outputs[0]) if node.operation.label == "Reshape" else node
            )
            product = inner and _product(graph, inner)
            if product and product.left == name and not mixing:
                inside |= dict.fromkeys([node, product.node, product.last])
                mixing = product
            elif len(inside) > MOST_NODES or len(node.outputs) > 1 or node.operation.subgraphs:
                raise NotExpressibleError("its scores serve more than one product")
            elif not (node.operation.label == "Reshape" and node.inputs[0] not in pending):
                inside[node] = None
                pending += node.outputs
    if not mixing or softmax not in inside:
        raise NoMatchError("no product reads the weights")
    nodes = list(dict.fromkeys(_in_order(graph, [mixing.last.outputs[0], *returned], set(inside))))
    joining = graph.producer(mixing.node.inputs[0]) if mixing.repeats > 1 else None
    ends = scores.node, scores.last, joining, mixing.node, mixing.last
    steps = [node for node in nodes if node not in ends and not _is_sizing(graph, node)]
    for node in steps:
        is_step = node.operation.label in (*STEPS, "Shape") or keeps_planes(graph, node)
        if node.operation.label == "Expand":  # Only the Shape of a plane fits a plane.
            is_step = graph.producer(node.inputs[1], "Shape") in steps
        if not (is_step or node is softmax):
            raise NotExpressibleError(f"a {node.operation.op_type} reads its scores")
    made = (name for node in nodes if node is not mixing.last for name in node.outputs)
    if mixing.right in pending or any({*graph.consumers(name)} - {*nodes} for name in made):
        raise NotExpressibleError("another node reads its scores")
    if _needs(graph, nodes[nodes.index(mixing.last) + 1 :], mixing.last):
        raise NotExpressibleError("the weights that it returns depend on its result")
    return Attention(scores, steps, mixing, nodes, returned)


def _needs(graph: Editor, nodes: list[Node], earlier: Node) -> bool:
    seen = set(nodes)
    for node in nodes:
        found = {*filter(None, map(graph.producer, names_read(node)))} - seen
        seen |= found
        nodes += found
    return earlier in seen


def _in_order(graph: Editor, names: list[str], left: set[Node]) -> Iterator[Node]:
    for node in map(graph.producer, names):
        if node and node in left:
            left.remove(node)
            yield from _in_order(graph, list(node.inputs), left)
            yield node


def _is_sizing(graph: Editor, node: Node) -> bool:
    """A Shape that only Expand reads is no arithmetic: it serves each plane as it is."""
    readers = {reader.operation.label for reader in graph.consumers(node.outputs[0])}
    is_whole = not node.operation.get("start") and node.operation.get("end") is None
    is_step = node.operation.label == "Shape" and readers == {"Expand"} and is_whole
    return graph.element(node.outputs[0]) == INT64 and not is_step
