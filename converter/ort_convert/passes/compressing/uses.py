"""Find the float weights of a model, and what each of their readers does with them."""

from collections.abc import Iterator
from enum import Enum, auto
from math import prod
from typing import NamedTuple

from ort_convert.graph.elements import FLOAT, FLOAT16
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.payloads import Payload
from ort_convert.passes.optimizing.failing_branches import editable
from ort_convert.passes.optimizing.weights import cast, transposed
from ort_convert.passes.optimizing.windows import CONVS
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.noise import home
from ort_convert.target.operators.traits import Trait, has

LEAST_WEIGHTS = 2048  # Fewer weights do not pay for the nodes that restore them.
PRODUCTS = ("MatMul", "Gemm", "com.microsoft.FusedMatMul", "com.microsoft.FusedGemm")
# The inputs of other operators whose rows are summed with an input.
MATRICES = {"Einsum": (0, 1), "Transpose": (0,), **dict.fromkeys(("GRU", "LSTM", "RNN"), (1, 2))}
MATRICES |= dict.fromkeys(PRODUCTS, (0, 1))
DIVISORS = (("Div", 1), ("Reciprocal", 0))  # In a divisor, the smallest numbers count most.
QUANTIZED = ("Quantize", "quantize", "Integer", "NBits", "Bnb4", "QGemm", "QLinear", "QAttention")


class Role(Enum):
    PRODUCT = auto()  # The right factor of a plain matrix product.
    TABLE = auto()  # Gather takes its rows.
    FILTER = auto()
    MATRIX = auto()
    OTHER = auto()  # A small change in the weight is a small change in the result.
    SCALES = auto()  # The tensor belongs to weights that are quantised already.
    EXACT = auto()  # The weight's reader may jump, or is not known.


class WeightUse(NamedTuple):
    graph: Editor
    node: Node
    position: int
    tensor: Tensor
    role: Role
    is_turned: bool = False  # Whether the node is a Gather, and `tensor` the transposed table.

    @property
    def is_by_column(self) -> bool:
        """Whether an output has a column of the weights, and not a row."""
        if self.role is Role.PRODUCT:
            return not self.node.operation.get("transB")
        return self.is_turned

    @property
    def in_float(self) -> Tensor:
        return self.tensor if self.tensor.element == FLOAT else cast(self.tensor, FLOAT)

    @property
    def row_length(self) -> int:
        """The weights that one output sums."""
        dims = self.tensor.dims
        return prod(dims[1:]) if self.role is Role.FILTER else dims[0 if self.is_by_column else -1]

    @property
    def by_rows(self) -> Tensor:
        """The weights as a float32 matrix with a row for each output."""
        tensor = transposed(self.in_float, (1, 0)) if self.is_by_column else self.in_float
        return tensor._replace(dims=(tensor.element_count // self.row_length, self.row_length))


def uses_by_weight(root: Editor) -> dict[Payload, list[WeightUse]]:
    found: dict[Payload, list[WeightUse]] = {}
    free = set(editable(root))
    for graph in root.walk():
        for use in _uses(graph):
            is_fixed = graph not in free
            found.setdefault(use.tensor.payload, []).append(
                use._replace(role=Role.EXACT) if is_fixed else use
            )
    return found


def has_cache(root: Editor) -> bool:
    """Whether keys or values of earlier tokens come in, to be extended."""
    inputs = {name for name in root.graph.inputs if root.rank(name) == 4}
    return any(
        "Attention" in node.operation.label
        or (node.operation.label == "Concat" and node.operation.get("axis") in (2, -2))
        for graph in root.walk()
        for name in inputs
        for node in graph.consumers(name)
    )


def _uses(graph: Editor) -> Iterator[WeightUse]:
    for node in graph.nodes():
        if node.operation.label == "Cast" and _behind_cast(graph, node.outputs[0]):
            continue
        for position, name in enumerate(node.inputs):
            tensor = graph.constant(name) or _behind_cast(graph, name)
            if (
                tensor
                and tensor.element in (FLOAT, FLOAT16)
                and tensor.element_count >= LEAST_WEIGHTS
            ):
                owner = home(graph, name)[0]
                role = Role.EXACT if owner.is_output(name) else _role(graph, node, position, tensor)
                yield WeightUse(graph, node, position, tensor, role)


def _behind_cast(graph: Editor, name: str) -> Tensor | None:
    """Float16 weights that the optimiser has not widened."""
    owner = home(graph, name)[0]
    cast = owner.producer(name, "Cast")
    tensor = cast and owner.constant(cast.inputs[0])
    return tensor if tensor and (tensor.element, owner.element(name)) == (FLOAT16, FLOAT) else None


def _role(graph: Editor, node: Node, position: int, tensor: Tensor) -> Role:
    operation, rank = node.operation, len(tensor.dims)
    label = operation.label
    if any(part in label for part in QUANTIZED):
        return Role.SCALES
    if label == "Gather" and rank > 1 and operation.get("axis") in (0, -rank):
        return Role.TABLE if rank == 2 else Role.OTHER
    is_plain = not any(map(operation.get, ("transA", "transBatchA", "transBatchB")))
    is_single = node.inputs.count(node.inputs[position]) == 1 and not graph.constant(node.inputs[0])
    if label in PRODUCTS and (position, rank) == (1, 2) and is_plain and is_single:
        return Role.PRODUCT
    if label in (*CONVS, "ConvTranspose") and position == 1:
        return Role.FILTER
    if position in MATRICES.get(label, ()) and rank > 1:
        return Role.MATRIX
    if (label, position) in DIVISORS:
        return Role.EXACT
    is_smooth = has(label, Trait.SMOOTH) or (has(label, Trait.SMOOTH_IN_DATA) and not position)
    return Role.OTHER if is_smooth else Role.EXACT
