"""Put the branch that an If always takes in its place."""

from ort_convert.errors import raise_error
from ort_convert.graph.model import Node
from ort_convert.graph.walk import all_graphs, defined_names, renamed, sorted_nodes
from ort_convert.passes.optimizing.load_checks import loads_with_constant
from ort_convert.passes.optimizing.matching import scalar
from ort_convert.passes.optimizing.rule import Rewriter, Stage, rule


@rule("If", stage=Stage.SIMPLIFY, exact=True)
def inline_constant_branch(g: Rewriter, node: Node) -> bool:
    """If(a constant)  →  the nodes of the branch that it takes."""
    graph, condition = g.graph, scalar(g.graph, node.inputs[0])
    if condition is None or not all(graph.element(name) for name in node.outputs if name):
        return False
    chosen = node.operation.get("then_branch" if condition else "else_branch")
    (editor,) = (inner for inner in graph.subgraphs(node) if inner.graph is chosen)
    if chosen.sparse_initializers or chosen.inputs:
        return False
    returned = zip(node.outputs, map(editor.constant, chosen.outputs), strict=True)
    if not all(loads_with_constant(g, name, tensor) for name, tensor in returned if tensor):
        return False
    editor.finish()
    names = {name: graph.draft.fresh_name(name) for name in sorted(defined_names(chosen) - {""})}
    if any(not names.keys().isdisjoint(inner.inputs) for inner in all_graphs(chosen)):
        return False  # A kernel may rely on the name of a subgraph's input.
    chosen.nodes = sorted_nodes(chosen, editor.captures(), "", raise_error)
    branch = renamed(chosen, lambda name: names.get(name, name))
    graph.types |= {name: branch.types[name] for name in names.values() if name in branch.types}
    for tensor in branch.initializers:
        graph.add_initializer(tensor)
    for inner_node in branch.nodes:
        inner_node.index = node.index
    results = {old: new for old, new in zip(node.outputs, branch.outputs, strict=True) if old}
    g.rounding.follow(graph, list(results), list(names.values()))
    graph.splice(branch.nodes, results, node)
    g.graph.draft.shapes_are_stale = True
    return True
