"""Run float16 nodes that have no CPU kernel in float32, exactly as the runtime would.

The steps follow its InsertCastTransformer, because which casts cancel changes the results.
"""

from collections.abc import Callable, Container

from ort_convert.graph.elements import FLOAT, FLOAT16
from ort_convert.graph.model import Attribute, Kind, Node, Operation
from ort_convert.graph.value_types import TensorType
from ort_convert.passes.lowering.cancel import cancel_casts
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.target.operators.signatures import signature_of

StaysWide = Callable[[Editor, str], bool]


def insert_float16_casts(
    graph: Editor, stays_wide: StaysWide | None = None, spared: Container[Node] = ()
) -> None:
    """Cast around the float16 nodes that have no kernel. A provider runs the `spared` ones.

    Where `stays_wide` says that a value's rounding does not matter, a value that is in float32
    already is not narrowed again for a float16 kernel.
    """
    if halves := {name for name in graph.types if graph.element(name) == FLOAT16}:
        plain = _nodes_to_widen(graph, halves, lambda *_: False, spared)
        wide = _nodes_to_widen(graph, halves, stays_wide, spared) if stays_wide else plain
        marked = plain | {node for node in wide if _can_stay_wide(graph, node)}
        cancel_casts(graph, _widen(graph, halves, marked) if marked else [])


def _nodes_to_widen(
    graph: Editor, halves: set[str], stays_wide: StaysWide, spared: Container[Node]
) -> set[Node]:
    draft, marked, able = graph.draft, set(), []
    for node in graph.nodes():
        operation = node.operation
        if halves.isdisjoint(node.inputs) or operation.subgraphs or node in spared:
            continue
        schema = draft.schema(operation.op_type, operation.domain)
        signature = signature_of(node, graph.types)
        if schema and draft.has_kernel(operation, signature.widened()):
            if draft.has_kernel(operation, signature):
                able.append((node, schema))
            else:
                marked.add(node)

    # A float16 kernel between widened nodes would cost two casts, so that node is widened too.
    for node, schema in able:
        # Of a variadic parameter, the runtime looks at the first value only.
        read = halves.intersection(node.inputs[: len(schema.inputs)])
        made = halves.intersection(node.outputs[: len(schema.outputs)])
        neighbours = list(filter(None, map(graph.producer, read)))
        neighbours += [consumer for name in made for consumer in graph.consumers(name)]
        is_inner = any(map(graph.producer, node.inputs))
        is_inner = is_inner and not any(map(graph.is_output, node.outputs))
        follows = not marked.isdisjoint(map(graph.producer, read))
        follows = follows and all(stays_wide(graph, name) for name in read)
        # An Identity is how an inlined norm asks for its input rounded.
        follows = follows and node.operation.label != "Identity" and _can_stay_wide(graph, node)
        if follows or (made and is_inner and marked.issuperset(neighbours)):
            marked.add(node)
    return marked


def _can_stay_wide(graph: Editor, node: Node) -> bool:
    """A node cannot if it depends on the bits or the limits of float16, or must give that type."""
    operation = node.operation
    if operation.label == "BitCast" or operation.get("output_dtype") == FLOAT16:
        return False
    if operation.label == "Attention":  # The type's lowest number stands for a hidden key.
        return False
    is_open = sum(map(bool, node.inputs)) < 3  # An absent bound is the type's largest number.
    if operation.label == "Clip" and operation.since_version >= 11 and is_open:
        return False
    return all(graph.element(name) for name in (*node.inputs, *node.outputs) if name)


def _widen(graph: Editor, halves: set[str], marked: set[Node]) -> list[Node]:
    """Put casts around the marked nodes, and return those casts."""
    up, down = (
        graph.draft.complete(Operation("Cast", [Attribute("to", Kind.INT, element)]))
        for element in (FLOAT, FLOAT16)
    )

    def wide_value(name: str) -> str:
        return graph.fresh_value(f"{name}/float32", TensorType(FLOAT, graph.shape(name)))

    read_as: dict[str, str] = {}
    inserted: list[Node] = []
    for node in filter(marked.__contains__, graph.nodes()):
        for name in dict.fromkeys(node.inputs):
            if name in halves and name not in read_as:
                read_as[name] = wide_value(name)
                inserted.append(Node(up, [name], [read_as[name]], index=node.index))
                graph.insert(inserted[-1], before=node)
        made_as = {name: wide_value(name) for name in node.outputs if name in halves}
        graph.set_inputs(node, [read_as.get(name, name) for name in node.inputs])
        graph.set_outputs(node, [made_as.get(name, name) for name in node.outputs])
        node.operation = _with_wide_dtype(node.operation)
        following = graph.following(node)
        for name, wide in made_as.items():
            inserted.append(Node(down, [wide], [name], index=node.index))
            graph.insert(inserted[-1], before=following)
    return inserted


def _with_wide_dtype(operation: Operation) -> Operation:
    name = "to" if operation.label == "Cast" else "dtype"
    if operation.get(name) != FLOAT16:
        return operation
    wide = Attribute(name, Kind.INT, FLOAT)
    return operation.with_attributes([wide if a.name == name else a for a in operation.attributes])
