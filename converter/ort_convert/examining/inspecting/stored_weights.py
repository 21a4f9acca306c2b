"""The tensors that take room in a file, and the operator that each of them serves."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass

from ort_convert.formats.onnx.numbers import Varints
from ort_convert.graph.elements import STRING
from ort_convert.graph.model import TEXT_ERRORS, Graph, Node, Tensor
from ort_convert.graph.streams.payloads import FileRange, length_of
from ort_convert.graph.walk import attribute_tensors
from ort_convert.target.operators.traits import Trait, op_types_with

PREPARING = op_types_with(Trait.PREPARES_WEIGHTS)
MOST_PREPARING = 4  # A weight is followed through so many nodes such as DequantizeLinear.


@dataclass(frozen=True)
class TensorSize:
    name: str
    type: str
    shape: tuple[int, ...]
    byte_count: int


def stored_weights(graphs: list[Graph]) -> list[tuple[Tensor, str]]:
    """Each tensor with the operator of its first reader. Tensors that share bytes count once."""
    anywhere = _first_readers([node for graph in graphs for node in graph.nodes])
    found = []
    for graph in graphs:
        readers = ChainMap(_first_readers(graph.nodes), anywhere)  # Subgraphs may share names.
        found += [(tensor, _served(tensor.name, readers)) for tensor in graph.initializers]
        for sparse in graph.sparse_initializers:
            found += [(t, _served(sparse.name, readers)) for t in (sparse.values, sparse.indices)]
        for node in graph.nodes:
            name, op_type = node.outputs[0] if node.outputs else "", node.operation.op_type
            for tensor in attribute_tensors(node.operation):
                served = _served(name, readers) if op_type == "Constant" else op_type
                found.append((tensor._replace(name=tensor.name or name), served))
    first: dict[object, tuple[Tensor, str]] = {}
    for at, each in enumerate(found):
        first.setdefault(each[0].payload if isinstance(each[0].payload, FileRange) else at, each)
    return list(first.values())


def stored_size(tensor: Tensor) -> int:
    if tensor.element == STRING:
        return sum(len(text.encode("utf-8", TEXT_ERRORS)) for text in tensor.strings)
    payload = tensor.payload
    return payload.encoded.length if isinstance(payload, Varints) else length_of(payload)


def _first_readers(nodes: list[Node]) -> dict[str, Node]:
    return {name: node for node in reversed(nodes) for name in node.inputs}


def _served(name: str, readers: Mapping[str, Node]) -> str:
    reader = readers.get(name)
    for _ in range(MOST_PREPARING):
        if reader and reader.operation.op_type in PREPARING and reader.outputs:
            reader = readers.get(reader.outputs[0], reader)
    return reader.operation.op_type if reader else "(no reader)"
