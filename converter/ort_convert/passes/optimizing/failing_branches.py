"""Notice where folding would keep a file from loading, and what to leave alone so that it loads.

The runtime checks every node against the sizes and constants that it sees, even in a branch that
never runs. Folding lets it see more.
"""

from collections.abc import Container, Iterator

from ort_convert.errors import InvalidModelError
from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.model import Graph, Node
from ort_convert.graph.walk import names_read
from ort_convert.passes.optimizing.matching import MOST_VALUES
from ort_convert.passes.optimizing.weights import array_of, is_plain
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.emitter import OWN_BRANCH

# Only these operators' subgraphs may change. BeamSearch and others rely on names and shapes.
CONTROL_FLOW = ("If", "Loop", "Scan")


def editable(graph: Editor) -> list[Editor]:
    owners = (node for node in graph.nodes() if node.operation.label in CONTROL_FLOW)
    inner = (editable(editor) for node in owners for editor in graph.subgraphs(node))
    return [graph, *(editor for editors in inner for editor in editors)]


def failing_nodes(root: Editor) -> dict[int, Node]:
    """The nodes in subgraphs that cannot run on the inputs that they now have.

    Each key is the source index of the main graph's node that holds the failing one.
    """
    return {
        owner.index: node
        for owner in root.nodes()
        if owner.operation.label in CONTROL_FLOW
        for subgraph in root.subgraphs(owner)
        for graph in editable(subgraph)
        if graph.graph.name != OWN_BRANCH  # A rule's nodes were checked as it drafted them.
        for node in graph.nodes()
        if not _fits(graph, node)
    }


def values_to_freeze(graph: Graph, owners: Container[int]) -> Iterator[set[str]]:
    """Values to leave alone, so that the owners' subgraphs see no more than in the source.

    The first set has the sizes and constants upstream. The second has all that is upstream.
    """
    held = [node for node in graph.nodes if node.index in owners and node.operation.subgraphs]
    results = {name for node in held for name in node.outputs}
    upstream = set(results)
    for node in reversed(graph.nodes):
        if not upstream.isdisjoint(node.outputs):
            upstream.update(names_read(node))
    data = set(graph.inputs) - set(graph.constant_names)
    for node in graph.nodes:
        if node.operation.label not in ("Shape", "Size") and not data.isdisjoint(names_read(node)):
            data.update(node.outputs)
    yield (results | (upstream - data)) - {""}
    yield upstream - {""}


def _fits(graph: Editor, node: Node) -> bool:
    types = [graph.type(name) if name else None for name in node.inputs]
    is_typed = all(found or not name for name, found in zip(node.inputs, types, strict=True))
    if node.operation.subgraphs or not is_typed:
        return True
    constants = list(map(graph.constant, node.inputs))
    try:
        graph.draft.infer(node.operation, types, constants, (), node.outputs)
    except InvalidModelError:
        return False
    divisor = constants[1] if node.operation.label in ("Div", "Mod") else None
    if divisor is None or not is_plain(divisor.element) or divisor.element_count > MOST_VALUES:
        return True
    return dtype_of(divisor.element).kind == "f" or bool(array_of(divisor).all())
