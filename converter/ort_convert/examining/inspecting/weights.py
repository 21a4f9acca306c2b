"""Tensors as numpy arrays: views of a mapped file where the bytes allow, else decoded."""

import mmap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from ort_convert.errors import ConvertError, InvalidModelError, quote
from ort_convert.formats.onnx.arrays import Array, elements_of
from ort_convert.graph.elements import STRING
from ort_convert.graph.model import Graph, SparseTensor, Tensor
from ort_convert.graph.streams.payloads import FileRange, Payload, read_all
from ort_convert.graph.streams.source import SideFile, Source
from ort_convert.graph.walk import all_graphs
from ort_convert.passes.lifting.sparse import linear_indices
from ort_convert.target.checks.tensors import check_payload, constant_tensor


def mapped(path: Path) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class Weights(Mapping[str, Array]):
    """The constants of a model by name. Arrays are made on access, and keep their file mapped."""

    def __init__(self, graph: Graph, source: Source, data: mmap.mmap) -> None:
        self._maps: dict[Source | SideFile, mmap.mmap] = {source: data}
        self._tensors: dict[str, Tensor | SparseTensor] = {}
        numbers: dict[str, int] = {}
        for inner in all_graphs(graph):
            found: dict[str, Tensor | SparseTensor] = {t.name: t for t in inner.initializers}
            found |= {sparse.name: sparse for sparse in inner.sparse_initializers}
            found |= _constant_nodes(inner)
            for name, tensor in found.items():
                key = name
                while key in self._tensors:  # Sibling subgraphs may use one name.
                    numbers[name] = numbers.get(name, 1) + 1
                    key = f"{name}#{numbers[name]}"
                self._tensors[key] = tensor

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Array:
        tensor = self._tensors[name]
        try:
            array = self._dense(tensor) if isinstance(tensor, Tensor) else self._sparse(tensor)
        except ConvertError as error:
            raise error.within(f"tensor {quote(name)}") from None
        except (ValueError, MemoryError) as error:
            raise InvalidModelError(
                f"numpy cannot hold it: {error}", f"tensor {quote(name)}"
            ) from None
        array.flags.writeable = False
        return array

    def _dense(self, tensor: Tensor) -> Array:
        check_payload(tensor)
        if tensor.element == STRING:
            return np.array(tensor.strings, object).reshape(tensor.dims)
        flat = elements_of(self._bytes(tensor.payload), tensor.element, tensor.element_count)
        return flat.reshape(tensor.dims)

    def _sparse(self, sparse: SparseTensor) -> Array:
        values = self._dense(sparse.values).reshape(-1)
        positions = linear_indices(sparse)
        dense = np.zeros(sparse.dims, values.dtype)
        dense.reshape(-1)[positions] = values
        return dense

    def _bytes(self, payload: Payload) -> memoryview | bytes:
        if not isinstance(payload, FileRange) or not payload.length:
            return read_all(payload)
        file = payload.file
        if isinstance(file, SideFile) and file not in self._maps:
            self._maps[file] = mapped(file.path)
        return memoryview(self._maps[file])[payload.offset : payload.offset + payload.length]


def _constant_nodes(graph: Graph) -> dict[str, Tensor | SparseTensor]:
    """Constant nodes are initializers in an ORT file, and both formats should show the same."""
    found = {}
    for node in graph.nodes:
        if node.operation.label == "Constant" and len(node.outputs) == 1:
            with suppress(ConvertError):
                found[node.outputs[0]] = constant_tensor(node.operation)
    return found
