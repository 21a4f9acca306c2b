"""Which values reach an operator that jumps, such as Floor, a comparison or an index.

At such an operator, the last bit of an input can decide the result. Every operator counts as
jumping unless it is known to be smooth.
"""

from collections.abc import Container, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import BFLOAT16
from ort_convert.graph.model import Node
from ort_convert.graph.streams.payloads import read_all
from ort_convert.graph.value_types import TensorType, innermost
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.noise import REALS, Value, branch_results, home, is_round
from ort_convert.target.operators.traits import Trait, has

MOST_FOLLOWED = 6  # Nodes looked through to prove a sign.
MOST_READ = 1 << 16  # Bytes of a constant that is read whole.


def jumping_values(root: Editor) -> list[Value]:
    """The floats that a jumping operator reads directly."""
    return [
        (graph, name)
        for graph in root.walk()
        for node in graph.nodes()
        if not has(node.operation.label, Trait.SMOOTH)
        for name in _jumping_inputs(graph, node)
        if _is_real(graph, name)
    ]


def upstream(values: Sequence[Value], stops: Container[Value] = ()) -> set[Value]:
    """These values, and the floats that they are computed from, short of `stops`."""
    found: set[Value] = set()
    opened: set[Node] = set()
    pending = list(values)
    while pending:
        value = graph, name = home(*pending.pop())
        if value in found or value in stops or not _is_real(graph, name):
            continue
        found.add(value)
        node = graph.producer(name)
        if node and node.operation.label == "If":
            pending += branch_results(graph, node, name)
            continue
        if graph.outer and name in graph.graph.inputs:
            graph, node = graph.outer, graph.owner
        if node and node not in opened:
            opened.add(node)
            pending += _sources(graph, node)
    return found


def _sources(graph: Editor, node: Node) -> Iterator[Value]:
    """A node's inputs and its subgraphs' results, since a loop may feed any result back."""
    yield from ((graph, name) for name in node.inputs)
    for body in graph.subgraphs(node):
        yield from ((body, name) for name in body.graph.outputs)


def _is_real(graph: Editor, name: str) -> bool:
    found = graph.type(name) if name else None
    tensor = found and innermost(found)
    return isinstance(tensor, TensorType) and tensor.element in (*REALS, BFLOAT16)


def _jumping_inputs(graph: Editor, node: Node) -> Sequence[str]:
    label, inputs = node.operation.label, node.inputs
    if has(label, Trait.SMOOTH_IN_DATA):
        return inputs[1:]
    if label == "Cast":
        is_smooth = _is_real(graph, node.outputs[0])
    elif label == "MaxPool":
        is_smooth = not any(node.outputs[1:])  # The second output has indices.
    elif label in ("Sqrt", "Log"):  # A last bit below 0 makes NaN.
        is_smooth = _is_never_negative(graph, inputs[0])
    elif label == "Pow":
        power = _numbers(graph, inputs[1])
        is_whole = power is not None and bool((power == np.rint(power)).all())
        is_smooth = is_whole or _is_never_negative(graph, inputs[0])
    elif node.operation.op_type == "QuantizeLinear":  # Only a round scale makes exact ties.
        scale = graph.constant(inputs[1])
        is_smooth = scale is not None and not is_round(scale)
    else:
        is_smooth = label == "DynamicQuantizeLinear"
    captured = (name for inner in graph.subgraphs(node) for name in inner.captures())
    return () if is_smooth else [*inputs, *captured]


def _numbers(graph: Editor, name: str) -> NDArray[np.float64] | None:
    cast = graph.producer(name, "Cast")
    tensor = graph.constant(cast.inputs[0] if cast else name)
    if tensor is None or tensor.strings or tensor.expected_length > MOST_READ:
        return None
    return np.frombuffer(read_all(tensor.payload), dtype_of(tensor.element)).astype(np.float64)


def _is_never_negative(graph: Editor, name: str, steps: int = MOST_FOLLOWED) -> bool:
    if (numbers := _numbers(graph, name)) is not None:
        return bool((numbers >= 0).all())
    node = graph.producer(name)
    if node is None or not steps:
        return False
    label, inputs = node.operation.label, node.inputs
    if has(label, Trait.NEVER_NEGATIVE) or (label == "Mul" and inputs[0] == inputs[1]):
        return True
    if label == "Pow":
        power = _numbers(graph, inputs[1])
        return power is not None and not (power % 2).any()
    if label in ("Clip", "Max"):
        floors = inputs[1:2] if label == "Clip" else inputs[:2]
        return any(x and _is_never_negative(graph, x, steps - 1) for x in floors)
    data = [x for x in inputs if _is_real(graph, x)]
    keeps_sign = has(label, Trait.KEEPS_SIGN) and bool(data)
    return keeps_sign and all(_is_never_negative(graph, x, steps - 1) for x in data)
