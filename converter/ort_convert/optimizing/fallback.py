"""Notice where folding would keep a file from loading, and keep a copy to go back to.

The runtime checks every node against the sizes and constants that it sees, even in a branch that
never runs. Folding lets it see more.
"""

from collections.abc import Mapping

from ort_convert.errors import InvalidModelError
from ort_convert.graph.model import Graph, Node
from ort_convert.graph.walk import all_graphs, renamed
from ort_convert.onnx_format.dtypes import dtype_of
from ort_convert.optimizing.matching import MOST_VALUES
from ort_convert.optimizing.weights import array_of, is_plain
from ort_convert.rewriting.editor import Editor


def copied(graph: Graph, names: Mapping[str, str]) -> Graph:
    """With the proved types, lest rules take the sizes that a Loop body declares for proved."""
    copy = renamed(graph, lambda name: names.get(name, name))
    for old, new in zip(all_graphs(graph), all_graphs(copy), strict=True):
        new.inner_types = {names.get(name, name): found for name, found in old.inner_types.items()}
    return copy


def misfit(graph: Editor) -> Node | None:
    """A node that its inputs show to be unable to run."""
    return next((node for node in graph.nodes() if not _fits(graph, node)), None)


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
