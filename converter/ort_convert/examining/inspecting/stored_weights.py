"""The tensors that take room in a file, and the operator that each of them serves."""

from typing import NamedTuple

from ort_convert.formats.onnx.numbers import Varints
from ort_convert.graph.elements import STRING
from ort_convert.graph.model import TEXT_ERRORS, Graph, Node, Tensor
from ort_convert.graph.streams.payloads import FileRange, length_of
from ort_convert.graph.walk import attribute_tensors
from ort_convert.target.operators.traits import Trait, op_types_with

UNREAD = "(no reader)"
PREPARING = op_types_with(Trait.PREPARES_WEIGHTS)
MOST_PREPARING = 4


class Stored(NamedTuple):
    tensor: Tensor
    op_type: str


def stored_weights(graphs: list[Graph]) -> list[Stored]:
    """Tensors that share their bytes count once, and a tensor counts for its first reader."""
    anywhere = _first_readers([node for graph in graphs for node in graph.nodes])
    found: list[Stored] = []
    for graph in graphs:
        readers = _Readers(graph, anywhere)
        found += [Stored(tensor, readers.served(tensor.name)) for tensor in graph.initializers]
        for sparse in graph.sparse_initializers:
            served = readers.served(sparse.name)
            found += [Stored(sparse.values, served), Stored(sparse.indices, served)]
        for node in graph.nodes:
            name, op_type = node.outputs[0] if node.outputs else "", node.operation.op_type
            for tensor in attribute_tensors(node.operation):
                served = readers.served(name) if op_type == "Constant" else op_type
                found.append(Stored(tensor._replace(name=tensor.name or name), served))
    shared: dict[object, Stored] = {
        s.tensor.payload: s for s in reversed(found) if isinstance(s.tensor.payload, FileRange)
    }
    return [s for s in found if shared.get(s.tensor.payload, s) is s]


def stored_size(tensor: Tensor) -> int:
    if tensor.element == STRING:
        return sum(len(text.encode("utf-8", TEXT_ERRORS)) for text in tensor.strings)
    payload = tensor.payload
    return payload.encoded.length if isinstance(payload, Varints) else length_of(payload)


def _first_readers(nodes: list[Node]) -> dict[str, Node]:
    return {name: node for node in reversed(nodes) for name in node.inputs}


class _Readers:
    def __init__(self, graph: Graph, anywhere: dict[str, Node]) -> None:
        self._own = _first_readers(graph.nodes)  # Sibling subgraphs may use one name.
        self._anywhere = anywhere

    def served(self, name: str) -> str:
        op_type = UNREAD
        for _ in range(MOST_PREPARING + 1):
            reader = self._own.get(name) or self._anywhere.get(name)
            if reader is None:
                break
            op_type = reader.operation.op_type
            if op_type not in PREPARING or not reader.outputs:
                break
            name = reader.outputs[0]
        return op_type
