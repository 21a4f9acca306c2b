"""Sparse initializers, which the runtime treats as dense values and onnx's inference does not."""

from collections.abc import Iterator
from functools import partial
from math import prod

import numpy as np

from ort_convert.graph.elements import ELEMENTS, INT64
from ort_convert.graph.model import Attribute, Graph, Kind, Node, Operation, SparseTensor, Tensor
from ort_convert.graph.streams.payloads import CHUNK_SIZE, Computed, read_all
from ort_convert.target.checks.tensors import check_sparse_indices
from ort_convert.target.operators.contents import SMALL_CONSTANT

FIRST_OPSET_WITH_SPARSE_CONSTANTS = 11
MAX_DENSE_LENGTH = 1 << 28


def linear_indices(sparse: SparseTensor) -> np.ndarray:
    """The position of each value in the flattened tensor."""
    check_sparse_indices(sparse)
    indices, dims = sparse.indices, sparse.dims
    element = ELEMENTS[indices.element]
    found = np.frombuffer(read_all(indices.payload), f"<i{element.bits // 8}").astype("<i8")
    if len(indices.dims) == 2:
        strides = np.array([prod(dims[axis + 1 :]) % 2**63 for axis in range(len(dims))], "<i8")
        found = found.reshape(indices.dims) @ strides
    return found


def lift_sparse(sparse: SparseTensor, graph: Graph, opset: int) -> None:
    """Add the tensor to a graph that has no other nodes yet."""
    values, positions = sparse.values, linear_indices(sparse)
    dense = Tensor(sparse.name, values.element, sparse.dims)
    width = ELEMENTS[values.element].bits // 8
    # ONNX has no sparse form for a scalar or an empty tensor, and inference reads no sparse sizes.
    is_small = bool(width) and dense.expected_length <= SMALL_CONSTANT
    can_be_node = opset >= FIRST_OPSET_WITH_SPARSE_CONSTANTS and sparse.name not in graph.inputs
    if can_be_node and not is_small:
        wide = _canonical(sparse, positions)
        constant = Operation("Constant", [Attribute("sparse_value", Kind.SPARSE_TENSOR, wide)])
        graph.nodes.append(Node(constant, [], [sparse.name]))
    elif width and dense.expected_length <= MAX_DENSE_LENGTH:
        rows = np.frombuffer(read_all(values.payload), np.uint8).reshape(-1, width)
        chunks = partial(_dense, rows, positions, dense.element_count)
        payload = Computed(dense.expected_length, chunks)
        stored = read_all(payload) if is_small else payload
        graph.initializers.append(dense._replace(payload=stored))
    else:
        graph.sparse_initializers.append(_canonical(sparse, positions))


def _dense(rows: np.ndarray, positions: np.ndarray, count: int) -> Iterator[bytes]:
    order = np.argsort(positions, kind="stable")
    ascending, step = positions[order], CHUNK_SIZE // rows.shape[1]
    for start in range(0, count, step):
        elements = np.zeros((min(step, count - start), rows.shape[1]), np.uint8)
        inside = slice(*np.searchsorted(ascending, [start, start + step]))
        elements[ascending[inside] - start] = rows[order[inside]]
        yield elements.tobytes()


def _canonical(sparse: SparseTensor, positions: np.ndarray) -> SparseTensor:
    """ONNX needs int64 indices that ascend. The runtime narrows them, and takes any order."""
    values = sparse.values._replace(dims=positions.shape)
    if (np.diff(positions) <= 0).any():
        # Of several values for one position, the last counts.
        rows = np.frombuffer(read_all(values.payload), np.uint8).reshape(len(positions), -1)
        positions, last = np.unique(positions[::-1], return_index=True)
        values = values._replace(dims=positions.shape, payload=rows[::-1][last].tobytes())
    indices = Tensor("", INT64, positions.shape, positions.tobytes())
    return SparseTensor(values, indices, sparse.dims)
