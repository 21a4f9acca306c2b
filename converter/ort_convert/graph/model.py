"""A model in memory, whichever format it came from: the graph, with weights left where they lie.

`Node`, `Graph` and `Model` hold what both formats share, and are what rewrites work on. Their
subclasses add what only one format has.

Text is `str` throughout; bytes that are not UTF-8 travel as surrogate escapes. The classes are
written out, since each `@dataclass` would add half a millisecond to every start.
"""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ort_convert.graph.elements import ELEMENTS
from ort_convert.graph.streams.payloads import Payload
from ort_convert.graph.value_types import Dimension, TensorType, ValueType

if TYPE_CHECKING:
    from onnx import ValueInfoProto

TEXT_ERRORS: Literal["surrogateescape"] = "surrogateescape"
MAX_RANK = 256  # No kernel comes near this. It keeps a damaged shape cheap to multiply out.
FALLBACK_OPSET = 13  # A model that imports no standard opset gets this one. All releases have it.
SHRUNK_TO = "ort_convert.weights"  # The key of the metadata that names the form of --weights.
FIRST_IR_WITH_FREE_INITIALIZERS = 4  # Earlier models list every constant as an input too.


class Kind:
    """Kinds of attribute, numbered as in both formats, and what `Attribute.value` holds."""

    FLOAT = 1  # float
    INT = 2  # int
    STRING = 3  # str
    TENSOR = 4  # Tensor
    GRAPH = 5  # Graph
    FLOATS = 6  # bytes: little-endian float32
    INTS = 7  # bytes: little-endian int64
    STRINGS = 8  # list[str]
    TENSORS = 9  # list[Tensor]
    SPARSE_TENSOR = 11  # SparseTensor, in ONNX only. Other kinds that ORT lacks hold None.


KIND_NAMES = (
    *("UNDEFINED", "FLOAT", "INT", "STRING", "TENSOR", "GRAPH", "FLOATS", "INTS", "STRINGS"),
    *("TENSORS", "GRAPHS", "SPARSE_TENSOR", "SPARSE_TENSORS", "TYPE_PROTO", "TYPE_PROTOS"),
)


def kind_name(kind: int) -> str:
    return KIND_NAMES[kind] if 0 <= kind < len(KIND_NAMES) else str(kind)


class Tensor(NamedTuple):
    name: str
    element: int
    dims: tuple[int, ...]
    payload: Payload = b""  # Laid out as ONNX's raw_data.
    strings: tuple[str, ...] = ()
    doc_string: str = ""

    @property
    def type(self) -> TensorType:
        return TensorType(self.element, self.dims)

    @property
    def element_count(self) -> int:
        return prod(self.dims)

    @property
    def expected_length(self) -> int:
        """The bytes that the shape and the element type call for."""
        bits = ELEMENTS[self.element].bits if self.element in ELEMENTS else 0
        return (self.element_count * bits + 7) // 8


class SparseTensor(NamedTuple):
    values: Tensor
    indices: Tensor
    dims: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.values.name

    @property
    def type(self) -> TensorType:
        return TensorType(self.values.element, self.dims)


class Attribute:
    """Attributes are compared by identity, since readers give one object for equal bytes."""

    __slots__ = ("doc_string", "kind", "name", "reference", "value")

    def __init__(
        self, name: str, kind: int, value: Any, doc_string: str = "", reference: str = ""
    ) -> None:
        self.name = name
        self.kind = kind
        self.value = value
        self.doc_string = doc_string
        self.reference = reference  # In a function body: the caller's attribute to use.


class Operation:
    """What a node computes. Nodes that compute the same share one, and the work done on it."""

    def __init__(
        self,
        op_type: str,
        attributes: Sequence[Attribute] = (),
        domain: str = "",
        since_version: int = 0,
        overload: str = "",
    ) -> None:
        self.op_type = op_type
        self.attributes = attributes
        self.domain = domain
        self.since_version = since_version  # 0 until the schema is looked up.
        self.overload = overload
        self.label = f"{domain}.{op_type}" if domain else op_type
        self.subgraphs = [a for a in attributes if a.kind == Kind.GRAPH and a.value is not None]

    @property
    def identifier(self) -> str:
        """The operator's key in the kernel type resolver."""
        return f"{self.domain}:{self.op_type}:{self.since_version}"

    def get(self, name: str, default: Any = None) -> Any:
        for attribute in self.attributes:
            if attribute.name == name:
                return attribute.value
        return default

    def with_attributes(self, attributes: Sequence[Attribute]) -> "Operation":
        return Operation(self.op_type, attributes, self.domain, self.since_version, self.overload)


class Node:
    __slots__ = ("doc_string", "index", "inputs", "name", "operation", "outputs")

    def __init__(
        self,
        operation: Operation,
        inputs: Sequence[str],
        outputs: Sequence[str],
        name: str = "",
        index: int = 0,
    ) -> None:
        self.operation = operation
        self.inputs = inputs
        self.outputs = outputs
        self.name = name
        self.index = index  # The node's place in the file that it came from, for messages.
        self.doc_string = ""


class Graph:
    def __init__(
        self,
        nodes: Sequence[Node] = (),
        inputs: Sequence[str] = (),
        outputs: Sequence[str] = (),
        types: dict[str, ValueType] | None = None,
        initializers: Sequence[Tensor] = (),
        sparse_initializers: Sequence[SparseTensor] = (),
        name: str = "",
    ) -> None:
        self.nodes = list(nodes)
        self.inputs = list(inputs)
        self.outputs = list(outputs)
        self.types = {} if types is None else types
        self.initializers = list(initializers)
        self.sparse_initializers = list(sparse_initializers)
        # Inference finds the flat contents of the small integer tensors that nodes compute.
        self.integers: dict[str, tuple[Dimension, ...]] = {}
        # For an input or output, `types` has the declared type, and this has the inferred one.
        self.inner_types: dict[str, ValueType] = {}
        self.name = name

    @property
    def constant_names(self) -> list[str]:
        return [t.name for t in self.initializers] + [s.name for s in self.sparse_initializers]


class Model:
    def __init__(self, graph: Graph, opsets: dict[str, int], ir_version: int) -> None:
        self.graph = graph
        self.opsets = opsets
        self.ir_version = ir_version
        self.producer_name = ""
        self.producer_version = ""
        self.domain = ""
        self.model_version = 0
        self.doc_string = ""
        self.graph_doc_string = ""
        self.metadata: list[tuple[str, str]] = []
        self.scopes: dict[str, str] = {}  # By a node's first output, PyTorch's modules around it.

    def with_graph(self, graph: Graph, opsets: dict[str, int]) -> "Model":
        """A model of neither format, with the same description and another graph."""
        model = Model(graph, opsets, self.ir_version)
        model.describe_as(self)
        return model

    def describe_as(self, other: "Model") -> None:
        self.producer_name = other.producer_name
        self.producer_version = other.producer_version
        self.domain = other.domain
        self.model_version = other.model_version
        self.doc_string = other.doc_string
        self.graph_doc_string = other.graph_doc_string
        self.metadata = list(other.metadata)
        self.scopes = other.scopes


class OnnxGraph(Graph):
    """A graph as read from ONNX. `types` has its inputs and outputs; value_info is undecoded."""

    annotations: Sequence["ValueInfoProto"] = ()


class Function(NamedTuple):
    label: str
    body: Graph  # Nodes, inputs and outputs only.
    defaults: Sequence[Attribute]
    opsets: dict[str, int]


FunctionKey = tuple[str, str, str]  # Domain, name, overload.


class OnnxModel(Model):
    graph: OnnxGraph

    def __init__(self, graph: OnnxGraph, opsets: dict[str, int], ir_version: int) -> None:
        super().__init__(graph, opsets, ir_version)
        self.functions: dict[FunctionKey, Function] = {}
        self.training_info_count = 0


class OrtNode(Node):
    __slots__ = ("implicit_inputs", "input_arg_counts", "number")

    def __init__(self, *args: Any, number: int) -> None:
        Node.__init__(self, *args)
        self.number = (
            number  # Edges and saved fusions refer to the node by this. There may be gaps.
        )
        self.input_arg_counts: tuple[int, ...] = ()
        self.implicit_inputs: Sequence[str] = ()


class Edge(NamedTuple):
    far_node: int  # The number of the node at the other end.
    output_slot: int
    input_slot: int


# Each node's edges, by its number. Their fields lie in one flat list, which is cheap to write.
Edges = dict[int, list[int]]


class Selection(NamedTuple):
    """How the nodes of a saved fusion divide into those before its target and those after."""

    num_inputs: int
    num_outputs: int
    has_variadic_input: int
    has_variadic_output: int
    num_variadic_inputs: int
    num_variadic_outputs: int


class SavedOptimization(NamedTuple):
    """A fusion that the runtime recorded, to replay it at load."""

    optimizer: str
    node_indices: tuple[int, ...]  # These are values of `OrtNode.number`.
    action: str
    selection: Selection
    produced: tuple[str, ...]


class OrtGraph(Graph):
    """A graph as an ORT file holds it. Its subgraphs are of this class too."""

    nodes: list[OrtNode]  # type: ignore[assignment]  # Wiring also takes plain nodes put in here.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.has_empty_name = False  # Whether node_args lists "", which omitted values need.
        self.max_node_index = 0  # One beyond the highest number that a node has had.
        self.input_edges: Edges = {}
        self.output_edges: Edges = {}
        self.saved_optimizations: list[SavedOptimization] = []


class Argument(NamedTuple):
    """A formal parameter of an operator."""

    is_output: int
    position: int


TypeArguments = dict[str, list[Argument]]  # Per type constraint, the parameters that use it.
Resolver = dict[str, TypeArguments]  # By `Operation.identifier`.


class OrtModel(Model):
    graph: OrtGraph

    def __init__(self, graph: OrtGraph, opsets: dict[str, int], ir_version: int) -> None:
        super().__init__(graph, opsets, ir_version)
        self.format_version = 0
        self.resolver: Resolver = {}


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain
