"""Remove nodes that change nothing, or that repeat others."""

from collections.abc import Callable, Hashable

import numpy as np

from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import BOOL, FLOAT, FLOAT16, INT32, INT64
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.payloads import head_of
from ort_convert.passes.optimizing.load_checks import loads_with_constant
from ort_convert.passes.optimizing.matching import (
    RANDOM,
    RESHAPES,
    broadcasts_into,
    input_at,
    ints_given,
    is_in_group,
    known_ints,
    permutation,
    same_shape,
    scalar,
)
from ort_convert.passes.optimizing.rule import ANY_OPERATOR, Rewriter, Stage, rule
from ort_convert.passes.optimizing.sharing import identity
from ort_convert.passes.optimizing.weights import is_plain, tiles
from ort_convert.passes.rewriting.draft import operation_key
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.emitter import INT64_MAX
from ort_convert.target.operators.traits import DEQUANTIZE

NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "And": 1, "Div": 1, "Pow": 1}
WIDER = {(FLOAT16, FLOAT), (INT32, INT64), (BOOL, INT32), (BOOL, INT64), (BOOL, FLOAT)}


def _keeps_shape(graph: Editor, node: Node) -> bool:
    return same_shape(graph, node.inputs[0], node.outputs[0])


def _slices_all(graph: Editor, node: Node) -> bool:
    if set(ints_given(graph, node, "steps", 4) or ()) - {1}:
        return False
    if input_at(node, 4) and known_ints(graph, node.inputs[4]) is None:
        return False
    starts, ends = ints_given(graph, node, "starts", 1), ints_given(graph, node, "ends", 2)
    is_open = set(starts or [1]) == {0} and set(ends or [0]) == {INT64_MAX}
    return is_open or _keeps_shape(graph, node)


def _is_inference(graph: Editor, node: Node) -> bool:
    is_off = not input_at(node, 2) or scalar(graph, node.inputs[2]) == 0
    return is_off and node.operation.since_version >= 7


def _keeps_order(graph: Editor, node: Node) -> bool:
    order = permutation(graph, node)
    return order is not None and list(order) == sorted(order)


RETURNS_FIRST_INPUT: dict[str, Callable[[Editor, Node], bool]] = {
    **dict.fromkeys((*RESHAPES, "Expand", "Tile"), _keeps_shape),
    **dict.fromkeys(("Concat", "Sum", "Min", "Max"), lambda _, node: len(node.inputs) == 1),
    "Cast": lambda graph, node: graph.element(node.inputs[0]) == graph.element(node.outputs[0]),
    "Dropout": _is_inference,
    "Identity": lambda graph, node: graph.can_merge(node.outputs[0], node.inputs[0]),
    "Pad": lambda graph, node: set(ints_given(graph, node, "pads", 1) or [1]) == {0},
    "Slice": _slices_all,
    "Split": lambda _, node: len(node.outputs) == 1,
    "Transpose": _keeps_order,
}


@rule(*RETURNS_FIRST_INPUT, stage=Stage.SIMPLIFY, exact=True)
def remove_no_op(g: Rewriter, node: Node) -> bool:
    """An Identity, Cast, Reshape, Slice or the like that leaves x as it is  →  x."""
    if any(map(g.graph.use_count, node.outputs[1:])):
        return False
    is_no_op = RETURNS_FIRST_INPUT[node.operation.label](g.graph, node)
    return is_no_op and _pass_on(g, node, node.inputs[0])


def _pass_on(g: Rewriter, node: Node, source: str) -> bool:
    if (tensor := g.graph.constant(source)) and not loads_with_constant(g, node.outputs[0], tensor):
        return False
    if not g.graph.can_merge(node.outputs[0], source):
        source = g.Identity(source)
    return g.replace(source)


@rule(*NEUTRAL, stage=Stage.SIMPLIFY, exact=True)
def remove_neutral_operand(g: Rewriter, node: Node) -> bool:
    """x + 0, x - 0, x * 1, x / 1, Pow(x, 1) or And(x, true)  →  x."""
    graph, label = g.graph, node.operation.label
    orders = [node.inputs, node.inputs[::-1]] if label in ("Add", "Mul", "And") else [node.inputs]
    for x, operand in orders:
        tensor = graph.constant(operand)
        fits = tensor and broadcasts_into(graph.shape(operand), graph.shape(x))
        if tensor and fits and _is_all(tensor, NEUTRAL[label]):
            return _pass_on(g, node, x)
    return False


def _is_all(tensor: Tensor, number: int) -> bool:
    if not is_plain(tensor.element) or not tensor.element_count:
        return False
    dtype = dtype_of(tensor.element)
    # A first look spares reading the whole of a weight.
    if np.frombuffer(head_of(tensor.payload, dtype.itemsize), dtype).item() != number:
        return False
    return all((tile == number).all() for _, tile in tiles(tensor))


@rule("Cast", stage=Stage.SIMPLIFY, exact=True)
def skip_lossless_cast(g: Rewriter, node: Node) -> bool:
    """Cast(Cast(x, a wider type), t)  →  Cast(x, t)."""
    first = g.graph.producer(node.inputs[0], "Cast")
    if first is None:
        return False
    before, between = g.element(first.inputs[0]), g.element(node.inputs[0])
    is_wanted = g.element(node.outputs[0]) in (before, FLOAT, INT32, INT64, BOOL)
    return (before, between) in WIDER and is_wanted and g.replace(g.again(node, first.inputs[0]))


@rule(ANY_OPERATOR, stage=Stage.SHARE, exact=True)
def share_equal_sizes(g: Rewriter, node: Node) -> bool:
    """Two computations of the same size  →  the first of them."""
    graph = g.graph
    known = graph.graph.integers.get(node.outputs[0]) if len(node.outputs) == 1 else None
    if known is None or None in known:
        return False
    return _share(g, node, (graph.type(node.outputs[0]), known))


@rule(ANY_OPERATOR, stage=Stage.SHARE, exact=True)
def share_equal_nodes(g: Rewriter, node: Node) -> bool:
    """Two nodes with the same operator, attributes and inputs  →  the first of them."""
    graph, operation = g.graph, node.operation
    is_pure = operation.op_type not in RANDOM and not operation.subgraphs
    if not is_pure or (operation.domain and operation.label not in DEQUANTIZE):
        return False
    if not graph.draft.schema(operation.op_type, operation.domain) or is_in_group(graph, node):
        return False
    key = g.cache.result(operation, lambda: operation_key(operation))
    inputs = (identity(found) if (found := graph.constant(n)) else n for n in node.inputs)
    return _share(g, node, (key, tuple(map(bool, node.outputs)), *inputs))


def _share(g: Rewriter, node: Node, key: Hashable) -> bool:
    graph = g.graph
    first = g.context.first_of.setdefault((graph, key), node)
    if first not in graph:
        first = g.context.first_of[graph, key] = node
    pairs = zip(node.outputs, first.outputs, strict=True)
    if first is node or not all(graph.can_merge(old, new) for old, new in pairs if old):
        return False
    return g.replace(*first.outputs)
