"""Run float16 nodes that have no CPU kernel in float32, exactly as the runtime would.

The steps follow its InsertCastTransformer, because which casts cancel changes the results.
"""

from functools import cache

from ort_convert.graph.elements import FLOAT, FLOAT16
from ort_convert.graph.model import Attribute, Graph, Kind, Node, Operation
from ort_convert.graph.value_types import TensorType, shape_of
from ort_convert.graph.walk import consumers_of
from ort_convert.lowering.cancel import cancel_casts
from ort_convert.lowering.plans import Planner
from ort_convert.operators.signatures import signature_of


def insert_float16_casts(graph: Graph, planner: Planner) -> None:
    if planner.target.allow_unsupported:
        return
    halves = {
        name
        for name, found in graph.types.items()
        if found[0] == FLOAT16 and isinstance(found, TensorType)
    }
    if halves:
        marked = _nodes_to_widen(graph, halves, planner)
        cancel_casts(graph, _widen(graph, halves, marked, planner) if marked else [])


def _nodes_to_widen(graph: Graph, halves: set[str], planner: Planner) -> set[Node]:
    has_kernel = cache(planner.has_kernel)
    marked, able = set(), []
    for node in graph.nodes:
        operation = node.operation
        schema = planner.schema(operation)
        if halves.isdisjoint(node.inputs) or operation.subgraphs or not schema:
            continue
        signature = signature_of(node, graph.types)
        if has_kernel(operation, signature.widened()):
            if has_kernel(operation, signature):
                able.append((node, schema))
            else:
                marked.add(node)
    # A float16 kernel between widened nodes would cost two casts, so that node is widened too.
    producers = {name: node for node in graph.nodes for name in node.outputs if name}
    consumers, outputs = consumers_of(graph), set(graph.outputs)
    for node, schema in able:
        # Of a variadic parameter, the runtime looks at the first value only.
        read = halves.intersection(node.inputs[: len(schema.inputs)])
        made = halves.intersection(node.outputs[: len(schema.outputs)])
        neighbours = [producers[name] for name in read if name in producers]
        neighbours += [consumer for name in made for consumer in consumers[name]]
        is_inner = any(name in producers for name in node.inputs) and outputs.isdisjoint(
            node.outputs
        )
        if made and is_inner and marked.issuperset(neighbours):
            marked.add(node)
    return marked


def _widen(graph: Graph, halves: set[str], marked: set[Node], planner: Planner) -> list[Node]:
    """Put casts around the marked nodes, and return those casts."""
    up, down = (
        planner.standard(Operation("Cast", [Attribute("to", Kind.INT, element)]))
        for element in (FLOAT, FLOAT16)
    )

    def wide_value(name: str) -> str:
        wide = planner.fresh_name(f"{name}/float32")
        graph.types[wide] = TensorType(FLOAT, shape_of(graph.types[name]))
        return wide

    read_as: dict[str, str] = {}
    nodes: list[Node] = []
    inserted: list[Node] = []
    for node in graph.nodes:
        before, after = [], []
        if node in marked:
            for name in dict.fromkeys(node.inputs):
                if name in halves and name not in read_as:
                    read_as[name] = wide_value(name)
                    before.append(Node(up, [name], [read_as[name]], index=node.index))
            made_as = {name: wide_value(name) for name in node.outputs if name in halves}
            after = [Node(down, [wide], [name], index=node.index) for name, wide in made_as.items()]
            node.inputs = [read_as.get(name, name) for name in node.inputs]
            node.outputs = [made_as.get(name, name) for name in node.outputs]
            node.operation = _with_wide_dtype(node.operation)
        nodes += [*before, node, *after]
        inserted += before + after
    graph.nodes = nodes
    return inserted


def _with_wide_dtype(operation: Operation) -> Operation:
    name = "to" if operation.label == "Cast" else "dtype"
    if operation.get(name) != FLOAT16:
        return operation
    wide = Attribute(name, Kind.INT, FLOAT)
    return operation.with_attributes([wide if a.name == name else a for a in operation.attributes])
