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
from ort_convert.target.operators.labels import labels_in
from ort_convert.target.operators.traits import Trait, has, labels_with
from ort_convert.target.operators.typed_node import fixed_sizes

LEAST_WEIGHTS = 2048  # Fewer weights do not pay for the nodes that restore them.
LEAST_MULTIPLIED = 1 << 14  # Fewer weights are expanded sooner than an input is made into bytes.
PRODUCTS = ("MatMul", "Gemm", "com.microsoft.FusedMatMul", "com.microsoft.FusedGemm")
NORMS = labels_in(
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization ms.SkipLayerNormalization "
    "ms.SkipSimplifiedLayerNormalization"
)
MOVING = {x for trait in (Trait.REORDERS, Trait.SELECTS, Trait.REPEATS) for x in labels_with(trait)}
# In these inputs the smallest numbers count most, or a mean may dwarf the signal.
EXACT_INPUTS = {"Div": (1,), "Reciprocal": (0,), "BatchNormalization": (3, 4)}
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
    outputs: range = range(0)  # The weight's axes that count outputs, and so may have scales.
    is_turned: bool = False  # Whether the node is a Gather, and `tensor` the transposed table.

    @property
    def layout(self) -> tuple[int, int, int]:
        """The weights before, along and behind the axes of the outputs."""
        dims, start, stop = self.tensor.dims, self.outputs.start, self.outputs.stop
        return prod(dims[:start]), prod(dims[start:stop]), prod(dims[stop:])

    @property
    def is_by_column(self) -> bool:
        return self.outputs.start > 0

    @property
    def in_float(self) -> Tensor:
        return self.tensor if self.tensor.element == FLOAT else cast(self.tensor, FLOAT)

    @property
    def row_length(self) -> int:
        """The weights that one output sums."""
        return self.layout[0] * self.layout[2]

    @property
    def by_rows(self) -> Tensor:
        """The weights as a float32 matrix with a row for each output."""
        tensor, (before, count, behind) = self.in_float, self.layout
        if before > 1:
            dims = (before, count, behind)[: 2 + (behind > 1)]
            tensor = transposed(tensor._replace(dims=dims), (1, 0, 2)[: len(dims)])
        return tensor._replace(dims=(count, self.row_length))

    @property
    def rows(self) -> int | None:
        """How many rows a product's input has, if that is fixed."""
        sizes = fixed_sizes((self.graph.shape(self.node.inputs[0]) or (None, None))[:-1])
        return None if sizes is None else prod(sizes)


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
                role, outputs = _role(graph, node, position, len(tensor.dims))
                role = Role.EXACT if home(graph, name)[0].is_output(name) else role
                yield WeightUse(graph, node, position, tensor, role, outputs)


def _behind_cast(graph: Editor, name: str) -> Tensor | None:
    """Float16 weights that the optimiser has not widened."""
    owner = home(graph, name)[0]
    cast = owner.producer(name, "Cast")
    tensor = cast and owner.constant(cast.inputs[0])
    return tensor if tensor and (tensor.element, owner.element(name)) == (FLOAT16, FLOAT) else None


def _role(graph: Editor, node: Node, position: int, rank: int) -> tuple[Role, range]:
    operation, label, none = node.operation, node.operation.label, range(0)
    if any(part in label for part in QUANTIZED):
        return Role.SCALES, none
    if label == "Gather" and rank == 2 and operation.get("axis") in (0, -2):
        return Role.TABLE, range(1)
    if outputs := _output_axes(node, position, rank) if rank > 1 else none:
        is_plain = not any(map(operation.get, ("transA", "transBatchA", "transBatchB")))
        x = node.inputs[0]
        is_single = node.inputs.count(node.inputs[position]) == 1 and not graph.constant(x)
        if label in PRODUCTS and (position, rank) == (1, 2) and is_plain and is_single:
            return Role.PRODUCT, outputs
        return Role.FILTER if "Conv" in label else Role.MATRIX, outputs
    is_smooth = has(label, Trait.SMOOTH) or (has(label, Trait.SMOOTH_IN_DATA) and not position)
    is_exact = not is_smooth or position in EXACT_INPUTS.get(label, ())
    return Role.EXACT if is_exact else Role.OTHER, none


def _output_axes(node: Node, position: int, rank: int) -> range:
    """The axes of a layer's weights that it does not sum over. None, where it is no layer."""
    label, get = node.operation.label, node.operation.get
    if label in PRODUCTS and position < 2:
        is_last = bool(position) != bool(get("transB" if position else "transA"))
        return range(rank - 1, rank) if is_last else range(rank - 1)
    if (label, position) in (("com.microsoft.Attention", 1), ("ConvTranspose", 1)):
        return range(1, 2) if get("group", 1) == 1 else range(0)
    if label in CONVS and position == 1:
        return range(1)
    if label == "Transpose" or (label in ("GRU", "LSTM", "RNN") and position in (1, 2)):
        return range(rank - 1)
    if label == "Einsum":
        terms, arrow, result = get("equation").replace(" ", "").partition("->")
        own = terms.split(",")[position]
        kept = [n for n, x in enumerate(own) if (x in result if arrow else terms.count(x) == 1)]
        if len(own) == rank and 0 < len(kept) < rank and kept[-1] - kept[0] < len(kept):
            return range(kept[0], kept[-1] + 1)
    return range(0)
