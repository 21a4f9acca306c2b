"""What a model does not use stays in the file, unless it would keep the file from loading."""

from ort_convert.graph.elements import element_name
from ort_convert.graph.model import Graph, Model
from ort_convert.graph.walk import all_operations, needed_names
from ort_convert.target.operators.catalogue import newest_opset, releases_with_element
from ort_convert.target.operators.releases import OLDEST_RELEASE
from ort_convert.target.target import Target


def drop_unloadable_constants(graph: Graph, target: Target) -> None:
    tensors = [*graph.initializers, *(sparse.values for sparse in graph.sparse_initializers)]
    elements = {tensor.element for tensor in tensors}
    lacking = {e for e in elements if not releases_with_element(element_name(e)) & target.release}
    if target.allow_unsupported or not lacking:
        return
    dropped = {t.name for t in tensors if t.element in lacking} - needed_names(graph)
    graph.initializers = [t for t in graph.initializers if t.name not in dropped]
    graph.sparse_initializers = [s for s in graph.sparse_initializers if s.name not in dropped]
    graph.types = {name: found for name, found in graph.types.items() if name not in dropped}


def lower_unused_opset(model: Model) -> None:
    """The runtime needs the standard opset imported even if unused. Name one that all have."""
    highest = newest_opset("", OLDEST_RELEASE)
    if model.opsets.get("", 0) > highest and all(op.domain for op in all_operations(model.graph)):
        model.opsets[""] = highest
