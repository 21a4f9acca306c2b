"""How much folding may add to a file."""

from ort_convert.graph.elements import FLOAT, FLOAT16
from ort_convert.graph.model import Node, Tensor
from ort_convert.passes.optimizing.context import origin
from ort_convert.passes.optimizing.evaluating import EVALUATORS
from ort_convert.passes.optimizing.matching import MOST_VALUES, RESHAPES
from ort_convert.passes.optimizing.rule import Rewriter
from ort_convert.passes.optimizing.weights import HELD, is_plain
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause, NotExpressibleError
from ort_convert.target.operators.typed_node import fixed_sizes

FOLDABLE = (*EVALUATORS, *RESHAPES, "Cast", "Transpose")
FREE_GROWTH = 512  # Any fold may add so many bytes, about what the removed node took.
MOST_GROWTH = 1 << 16  # All larger folds together may add so many bytes.
GROWTH_SHARE = 8  # Folds that save real work may add one part in so many to the weights.
FILLING = ("ConstantOfShape", "Expand", "Tile")  # These operators take next to no time to run.
MOST_FORESEEN = 64  # The search for later folds stops at so many nodes.


def readers_of(graph: Editor, name: str) -> int:
    """Count the value's readers in this graph, and in outer ones up to that which defines it."""
    further = readers_of(graph.outer, name) - 1 if graph.outer and not graph.defines(name) else 0
    return graph.use_count(name) + further


def growth_by(g: Rewriter, node: Node, result: Tensor) -> tuple[int, list[Node]]:
    """The bytes that a fold adds, and the later folds counted in them. Raises if too many."""
    graph, label = g.graph, node.operation.label
    widens = (label, graph.element(node.inputs[0]), result.element) == ("Cast", FLOAT16, FLOAT)
    is_vector = result.element_count == max(result.dims, default=1) <= MOST_VALUES
    is_slight = is_vector or result.expected_length <= HELD
    if label == "Transpose" or (widens and (g.policy.widens_weights or is_slight)):
        return 0, []  # Unfolded, these nodes would cost more than the products that they feed.
    g.require(not widens, "the weights stay float16", Cause.STORAGE)
    if node in g.budget.paid or result.expected_length - _freed(g, [node]) <= FREE_GROWTH:
        return 0, []
    results = _foreseen(graph, node, result)
    kept = (t for n, t in results.items() if not _folds_away(graph, n.outputs[0], results))
    size = sum(tensor.expected_length for tensor in kept) - FREE_GROWTH
    growth, most = (size - _freed(g, list(results), shares) for shares in (True, False))
    only_fills = all(n.operation.label in (*FILLING, *RESHAPES, "Cast") for n in results)
    is_by_rule = origin(node) not in g.tags.exported  # Rules expand weights at each run on purpose.
    room = 0 if is_by_rule else MOST_GROWTH - g.budget.growth
    if growth <= max(0, room):
        return max(0, growth), list(results)
    if only_fills or is_by_rule or most > room + g.budget.weight_bytes // GROWTH_SHARE:
        cause = Cause.STORAGE if only_fills or is_by_rule else Cause.FILE_SIZE
        raise NotExpressibleError("the result is much larger than its inputs", cause)
    return most, list(results)


def _freed(g: Rewriter, nodes: list[Node], counts_shares: bool = True) -> int:
    """The input bytes that folding frees. A shared input counts in part, or else not at all."""
    given = ((name, g.graph.constant(name)) for node in nodes for name in set(node.inputs))
    return sum(
        tensor.expected_length // readers
        for name, tensor in given
        if tensor and tensor.payload not in g.tags.tied
        if (readers := readers_of(g.graph, name)) == 1 or counts_shares
    )


def _folds_away(graph: Editor, name: str, folded: dict[Node, Tensor]) -> bool:
    is_local = graph.use_count(name) <= MOST_FORESEEN and not graph.is_output(name)
    return is_local and all(reader in folded for reader in graph.consumers(name))


def _foreseen(graph: Editor, node: Node, result: Tensor) -> dict[Node, Tensor]:
    """The results of this fold and those after it, since a large value may soon shrink again."""
    results, pending = {node: result}, [node]
    while pending:
        name = pending.pop().outputs[0]
        for reader in graph.consumers(name) if graph.use_count(name) <= MOST_FORESEEN else ():
            found = _result(graph, reader)
            is_new = reader not in results and len(results) < MOST_FORESEEN
            if found and is_new and _will_be_constant(graph, reader, results):
                results[reader] = found
                pending.append(reader)
    return results


def _result(graph: Editor, node: Node) -> Tensor | None:
    if node.operation.label not in FOLDABLE or len(node.outputs) != 1:
        return None
    element, dims = graph.element(node.outputs[0]), fixed_sizes(graph.shape(node.outputs[0]))
    is_known = dims is not None and is_plain(element)
    return Tensor("", element, tuple(dims or ())) if is_known else None


def _will_be_constant(graph: Editor, node: Node, folded: dict[Node, Tensor]) -> bool:
    pending = list(node.inputs[: MOST_FORESEEN + 1])
    for _ in range(MOST_FORESEEN):
        if not pending:
            return True
        name = pending.pop()
        source = graph.producer(name)
        if name and not graph.constant(name) and source not in folded:
            if source is None or not _result(graph, source):
                return False
            pending += source.inputs
    return False
