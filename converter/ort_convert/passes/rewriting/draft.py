"""A model between its stages: every value is typed, and nothing is wired yet."""

from collections.abc import Callable, Hashable, Sequence

from ort_convert.graph.model import Model, Operation, Tensor
from ort_convert.graph.streams.payloads import length_of, read_all
from ort_convert.graph.walk import renamed
from ort_convert.target.operators import signatures
from ort_convert.target.operators.catalogue import Schema, find_schema
from ort_convert.target.operators.contents import SMALL_CONSTANT
from ort_convert.target.operators.releases import Releases
from ort_convert.target.operators.signatures import Signature
from ort_convert.target.operators.typed_node import Types
from ort_convert.target.shapes.engine import ShapeInference
from ort_convert.target.shapes.nodes import READS_INTEGERS, Contents, Inferred


class Draft:
    """The model, and the names, shapes and kernel look-ups that all its editors share."""

    def __init__(
        self,
        model: Model,
        release: Releases,
        shapes: ShapeInference,
        fresh_name: Callable[[str], str],
    ) -> None:
        self.model = model
        self.release = release
        self.shapes = shapes
        self.fresh_name = fresh_name
        self.warnings: list[str] = []
        self.shapes_are_stale = False  # Whether inferring the shapes again would find more.
        self.checked: dict[Hashable, tuple[Schema, Operation]] = {}  # Drafts that fit their schema.
        self._kernels: dict[tuple[Operation, Signature], Releases] = {}
        self._operations: dict[Hashable, Operation] = {}

    def copy(self) -> "Draft":
        """A draft whose graph can be rewritten apart from this one's."""
        graph = renamed(self.model.graph, lambda name: name)
        model = self.model.with_graph(graph, dict(self.model.opsets))
        copy = Draft(model, self.release, self.shapes, self.fresh_name)
        copy.warnings += self.warnings
        return copy

    def schema(self, op_type: str, domain: str = "") -> Schema | None:
        """A domain that the model does not import yet is the runtime's own, with one version."""
        return find_schema(domain, op_type, self.model.opsets.get(domain, 1), self.release)

    def kernel_releases(self, operation: Operation, signature: Signature) -> Releases:
        key = (operation, signature)
        if key not in self._kernels:
            schema = self.schema(operation.op_type, operation.domain)
            entry = signatures.resolver_entry(schema) if schema else {}
            self._kernels[key] = signatures.kernel_releases(operation, signature, entry)
        return self._kernels[key]

    def has_kernel(self, operation: Operation, signature: Signature) -> bool:
        return bool(self.kernel_releases(operation, signature) & self.release)

    def complete(self, bare: Operation) -> Operation:
        """Add the version and the defaults of the opset. Equal operations become one object."""
        key = operation_key(bare)
        if key not in self._operations:
            schema = self.schema(bare.op_type, bare.domain)
            assert schema is not None
            self._operations[key] = signatures.as_stored(bare, schema)
        return self._operations[key]

    def infer(
        self,
        operation: Operation,
        types: Types,
        constants: Sequence[Tensor | None],
        integers: Contents,
        outputs: Sequence[str],
    ) -> Inferred:
        if operation.op_type not in READS_INTEGERS:
            return self.shapes.infer(operation, types, (), (), outputs)
        return self.shapes.infer(operation, types, list(map(_small, constants)), integers, outputs)


def operation_key(operation: Operation) -> Hashable:
    """A key that is equal for operations that compute the same. `repr` tells 0.0 from -0.0."""
    attributes = (
        (a.name, a.kind, repr(a.value) if isinstance(a.value, float | list) else a.value)
        for a in sorted(operation.attributes, key=lambda a: a.name)
    )
    return (operation.domain, operation.op_type, *attributes)


def _small(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or tensor.strings or length_of(tensor.payload) > SMALL_CONSTANT:
        return None
    return Tensor("", tensor.element, tensor.dims, read_all(tensor.payload))
