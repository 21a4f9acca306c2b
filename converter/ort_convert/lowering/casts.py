"""Run float16 nodes that have no CPU kernel in float32, exactly as the runtime would.

The steps follow its InsertCastTransformer, because which casts cancel changes the results.
"""

from collections import defaultdict
from functools import cache

from ort_convert.elements import DOUBLE, FLOAT, FLOAT16
from ort_convert.lowering.plans import Planner
from ort_convert.model import Attribute, Graph, Kind, Node, Operation
from ort_convert.operators.signatures import Signature, signature_of
from ort_convert.value_types import TensorType, shape_of
from ort_convert.walk import captured_names, names_read

LOSSLESS_CASTS = {(FLOAT16, FLOAT), (FLOAT16, DOUBLE), (FLOAT, DOUBLE)}


def insert_float16_casts(graph: Graph, planner: Planner) -> None:
    if planner.target.allow_unsupported:
        return
    halves = {
        name
        for name, found in graph.types.items()
        if found[0] == FLOAT16 and isinstance(found, TensorType)
    }
    if halves and (marked := _nodes_to_widen(graph, halves, planner)):
        _cancel_casts(graph, _widen(graph, halves, marked, planner))


def _consumers(graph: Graph) -> dict[str, list[Node]]:
    consumers = defaultdict(list)
    for node in graph.nodes:
        for name in dict.fromkeys(names_read(node)):
            consumers[name].append(node)
    return consumers


def _widened(signature: Signature) -> Signature:
    inputs, outputs = (
        tuple("tensor(float)" if name == "tensor(float16)" else name for name in side)
        for side in signature
    )
    return Signature(inputs, outputs)


def _nodes_to_widen(graph: Graph, halves: set[str], planner: Planner) -> set[Node]:
    has_kernel = cache(planner.has_kernel)
    marked, able = set(), []
    for node in graph.nodes:
        operation = node.operation
        if halves.isdisjoint(node.inputs) or operation.subgraphs or not planner.schema(operation):
            continue
        signature = signature_of(node, graph.types)
        if has_kernel(operation, _widened(signature)):
            if has_kernel(operation, signature):
                able.append(node)
            else:
                marked.add(node)
    # A float16 kernel between widened nodes would cost two casts, so that node is widened too.
    producers = {name: node for node in graph.nodes for name in node.outputs if name}
    consumers, outputs = _consumers(graph), set(graph.outputs)
    for node in able:
        made = halves.intersection(node.outputs)
        neighbours = [
            producers[name] for name in halves.intersection(node.inputs) if name in producers
        ]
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


def _cancel_casts(graph: Graph, inserted: list[Node]) -> None:
    """Bypass a cast's inverse where the first cast loses nothing or is one of ours."""
    ours = set(inserted)
    own = [node for node in graph.nodes if node.operation.label == "Cast" and node not in ours]
    consumers, outputs = _consumers(graph), set(graph.outputs)
    captured = set[str]().union(*(captured_names(node.operation) for node in graph.nodes))
    dropped: set[Node] = set()

    def element(name: str) -> object:
        return graph.types[name][0]

    def redirect(consumer: Node, old: str, new: str) -> None:
        consumer.inputs = [new if name == old else name for name in consumer.inputs]
        consumers[old].remove(consumer)
        if consumer not in consumers[new]:
            consumers[new].append(consumer)

    def drop(node: Node) -> None:
        dropped.add(node)
        consumers[node.inputs[0]].remove(node)

    for cast in own + inserted:
        source, middle = cast.inputs[0], cast.outputs[0]
        if cast in dropped or not (
            cast in ours or (element(source), element(middle)) in LOSSLESS_CASTS
        ):
            continue
        inverses = [
            follower
            for follower in consumers[middle]
            if follower.operation.label == "Cast"
            and element(follower.outputs[0]) == element(source)
        ]
        feeds_only_inverses = 0 < len(inverses) == len(consumers[middle]) and middle not in outputs
        for inverse in inverses:
            result = inverse.outputs[0]
            if result not in outputs and result not in captured:
                for consumer in list(consumers[result]):
                    redirect(consumer, result, source)
                drop(inverse)
            elif feeds_only_inverses or result not in outputs:
                redirect(inverse, middle, source)  # The name must stay, so a no-op cast does.
        if feeds_only_inverses:
            drop(cast)
    graph.nodes = [node for node in graph.nodes if node not in dropped]
    for node in dropped:
        del graph.types[node.outputs[0]]
