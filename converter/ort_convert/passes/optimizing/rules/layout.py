"""Move less data: Reshapes, Transposes and Slices."""

from collections.abc import Sequence

from ort_convert.graph.model import Node
from ort_convert.graph.value_types import Shape
from ort_convert.passes.optimizing.matching import (
    RESHAPES,
    input_at,
    ints_given,
    is_in_group,
    known_ints,
    permutation,
)
from ort_convert.passes.optimizing.rule import Rewriter, Stage, rule
from ort_convert.passes.optimizing.weights import is_plain, transposed
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause, NoMatchError, NotExpressibleError
from ort_convert.target.operators.traits import Trait, labels_with

ELEMENTWISE = labels_with(Trait.ELEMENTWISE)
MOST_NODES_CROSSED = 12
MOST_SLICES = 64


def reshaped(g: Rewriter, x: str, shape: Shape) -> str:
    """Draft a Reshape with a constant target that is right for every input, empty ones too."""
    before = g.shape(x)
    if shape is None or None in shape:
        raise NotExpressibleError("the shape of the result is not known", Cause.OPEN_SIZE)
    g.require(0 not in shape, "the result is empty")
    if shape == before:
        return x
    target = [
        size if isinstance(size, int) else 0 if (before or ())[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(shape)
    ]
    others = [size for size, entry in zip(shape, target, strict=True) if entry != -1]
    if -1 in target and (target.count(-1) > 1 or not all(map(g.graph.is_positive, others))):
        raise NotExpressibleError("no constant shape can stand for the open sizes", Cause.OPEN_SIZE)
    return g.reshape(x, *target)


@rule("Reshape", stage=Stage.SIMPLIFY, exact=True)
def fix_reshape_target(g: Rewriter, node: Node) -> bool:
    """Reshape(x, a computed shape)  →  Reshape(x, a constant shape)."""
    if len(node.inputs) < 2 or g.graph.constant(node.inputs[1]):
        return False
    return g.replace(reshaped(g, node.inputs[0], g.shape(node.outputs[0])))


@rule(*RESHAPES, stage=Stage.SIMPLIFY, exact=True)
def merge_reshapes(g: Rewriter, node: Node) -> bool:
    """Reshape(Reshape(x))  →  Reshape(x), and likewise for Squeeze, Unsqueeze and Flatten."""
    first = g.graph.producer(node.inputs[0], *RESHAPES)
    if first is None:
        return False
    target = g.graph.integers(input_at(node, 1)) if node.operation.label == "Reshape" else None
    # A target with no 0 copies no size from its input, so it suits the earlier value too.
    if target and all(size == -1 or g.graph.is_positive(size) for size in target):
        return g.replace(g.again(node, first.inputs[0], node.inputs[1]))
    return g.replace(reshaped(g, first.inputs[0], g.shape(node.outputs[0])))


@rule("Transpose", stage=Stage.SIMPLIFY, exact=True)
def merge_transposes(g: Rewriter, node: Node) -> bool:
    """Transpose(Transpose(x))  →  Transpose(x)."""
    first = g.graph.producer(node.inputs[0], "Transpose")
    inner, outer = first and permutation(g.graph, first), permutation(g.graph, node)
    if not (first and inner and outer) or len(inner) != len(outer):
        return False
    return g.replace(g.Transpose(first.inputs[0], perm=[inner[axis] for axis in outer]))


@rule("Transpose", stage=Stage.FOLD, exact=True)
def transpose_to_reshape(g: Rewriter, node: Node) -> bool:
    """Transpose(x)  →  Reshape(x), where only axes of size 1 change places."""
    shape, order = g.shape(node.inputs[0]), permutation(g.graph, node)
    if shape is None or order is None or len(shape) != len(order):
        return False
    moved = [axis for axis in order if shape[axis] != 1]
    if moved != sorted(moved):
        return False
    return g.replace(reshaped(g, node.inputs[0], g.shape(node.outputs[0])))


@rule("Transpose", stage=Stage.FOLD, exact=True)
def cancel_transposes(g: Rewriter, node: Node) -> bool:
    """Transpose(f(Transpose(x)))  →  f(x), for elementwise f and opposite Transposes.

    All inputs of the elementwise nodes must have been transposed the other way, or be constant.
    """
    graph, order = g.graph, permutation(g.graph, node)
    if not order or not graph.producer(node.inputs[0], *ELEMENTWISE):
        return False
    crossed: dict[Node, str] = {}
    result = _turned(g, node.inputs[0], order, crossed)
    readers = {reader for inner in crossed for reader in graph.consumers(inner.outputs[0])}
    has_output = any(graph.is_output(inner.outputs[0]) for inner in crossed)
    is_private = readers <= {node, *crossed} and not has_output
    g.require(is_private, "a value between the Transposes is also used elsewhere", Cause.READERS)
    return g.replace(result)


def _turned(g: Rewriter, name: str, order: Sequence[int], crossed: dict[Node, str]) -> str:
    """The value as if transposed, without a Transpose."""
    graph = g.graph
    if not name or graph.shape(name) in ((), (1,)):
        return name
    if tensor := graph.constant(name):
        dims = (1,) * (len(order) - len(tensor.dims)) + tensor.dims
        is_shared = g.is_shared(name, tensor) or name not in graph.initializers
        if not is_plain(tensor.element) or (is_shared and tensor.element_count > max(dims)):
            raise NoMatchError("the constant would be stored twice")
        return g.tensor(transposed(tensor._replace(dims=dims), order))
    node = graph.producer(name, "Transpose", *ELEMENTWISE)
    if node is None or graph.rank(name) != len(order) or len(crossed) > MOST_NODES_CROSSED:
        raise NoMatchError("an input would need a Transpose")
    if node.operation.label == "Transpose":
        inner = permutation(graph, node) or ()
        if [inner[axis] for axis in order if inner] != sorted(order):
            raise NoMatchError("the Transposes do not cancel")
        return node.inputs[0]
    if graph.use_count(name) > MOST_NODES_CROSSED:
        raise NoMatchError("other nodes read the value")
    if node not in crossed:
        crossed[node] = ""
        crossed[node] = g.again(node, *(_turned(g, x, order, crossed) for x in node.inputs))
    return crossed[node]


@rule("Slice", stage=Stage.FUSE, exact=True)
def slices_to_split(g: Rewriter, node: Node) -> bool:
    """Slice(x), Slice(x), ...  →  Split(x), where the slices cover one axis end to end."""
    graph, x = g.graph, node.inputs[0]
    span = _span(graph, node)
    if span is None or not 1 < graph.use_count(x) <= MOST_SLICES:
        return False
    axis, start, _ = span
    spans = {n: _span(graph, n) for n in graph.consumers(x) if x in n.inputs[:1]}
    by_start = {s[1]: (n, s[2]) for n, s in spans.items() if s and s[0] == axis}
    parts, sizes, at = [], [], 0
    while at in by_start and start == 0:
        part, end = by_start[at]
        parts.append(part.outputs[0])
        sizes.append(end - at)
        at = end
    if len(parts) < 2 or at != graph.size(x, axis):
        return False
    return g.commit(dict(zip(parts, g.split(x, axis, sizes), strict=True)))


def _span(graph: Editor, node: Node) -> tuple[int, int, int] | None:
    """The axis, start and end of a Slice that takes one run of a fixed axis."""
    if node.operation.label != "Slice" or is_in_group(graph, node):
        return None
    given = [ints_given(graph, node, *at) for at in (("starts", 1), ("ends", 2), ("axes", 3))]
    starts, ends, axes = given
    steps = known_ints(graph, node.inputs[4]) if input_at(node, 4) else [1]
    if not starts or not ends or axes is None or len(starts) != 1 or steps != [1]:
        return None
    axis, rank = (axes or [0])[0], graph.rank(node.inputs[0])
    size = graph.size(node.inputs[0], axis)
    if not rank or not isinstance(size, int):
        return None
    start, end, _ = slice(starts[0], ends[0]).indices(size)
    return (axis % rank, start, end) if start < end else None
