"""Decide what becomes of a node: its full operation and output types, or a body to inline."""

from collections.abc import Sequence
from typing import NamedTuple

from ort_convert.errors import (
    InvalidModelError,
    UnsupportedModelError,
    attribute_place,
    printable,
    quote,
)
from ort_convert.formats.ort.graphs import payload_field
from ort_convert.graph.model import FALLBACK_OPSET, Function, Graph, Model, OnnxModel, Operation
from ort_convert.graph.value_types import ValueType, shape_of
from ort_convert.graph.walk import FreshNames, attribute_tensors
from ort_convert.passes.lowering.functions import fits_opsets, operator_body, runtime_inlines
from ort_convert.target.checks.tensors import check_tensor
from ort_convert.target.faults.standard_operators import broadcasts
from ort_convert.target.operators.catalogue import (
    RUNTIME_DOMAINS,
    Schema,
    check_onnx_knows,
    find_schema,
    newest_opset,
    releases_with_kernel,
)
from ort_convert.target.operators.contents import Integers
from ort_convert.target.operators.inference import stand_in_node
from ort_convert.target.operators.signatures import (
    HALF,
    UNTYPED,
    Signature,
    as_stored,
    kernel_releases,
    resolver_entry,
    schema_faults,
    type_names,
)
from ort_convert.target.operators.typed_node import TypedNode
from ort_convert.target.shapes.engine import ShapeInference
from ort_convert.target.shapes.symbols import without_symbols
from ort_convert.target.target import Target

CUSTOM_VERSION = 1  # A minimal build registers every custom kernel at this version.


class NodePlan(NamedTuple):
    operation: Operation
    outputs: Sequence[ValueType | None] = ()
    body: Function | None = None
    integers: Integers | None = None  # The contents of the first output.
    has_gaps: bool = False  # Whether each node needs symbols of its own for some sizes.


class NodePlanner:
    """The state that all graphs of one model share while they are lowered."""

    def __init__(self, model: OnnxModel, target: Target) -> None:
        self.model = model
        self.target = target
        self.fresh_name = FreshNames(model.graph)
        self.shapes = ShapeInference(model.opsets, target.release, model.ir_version)
        self.plans: dict[tuple[object, ...], NodePlan] = self.shapes.new_cache()
        self.inlined_nodes = self.inlined_calls = 0
        self.warnings: list[str] = []
        self.opsets = dict(model.opsets)
        self._used_domains = {""}
        self._completed: dict[Operation, Operation] = {}
        self._signatures: dict[tuple[Operation, Signature], Operation] = {}

    def opset(self, domain: str) -> int:
        if domain not in self.opsets:
            # The runtime assumes the same version, so such models exist.
            is_known = domain in RUNTIME_DOMAINS
            version = newest_opset(domain, self.target.release) if is_known else 1
            self.opsets[domain] = version
            self.warnings.append(
                f"The model imports no opset for {quote(domain or 'ai.onnx')}: {version} is used."
            )
        if self.opsets[domain] < 1 and domain in RUNTIME_DOMAINS:
            raise InvalidModelError(
                f"opset {self.opsets[domain]} does not exist. Export the model again."
            )
        check_onnx_knows(domain, self.opsets[domain])
        return self.opsets[domain]

    def used_opsets(self) -> dict[str, int]:
        # Layout passes on the device need the default domain, used or not.
        opsets = {"": FALLBACK_OPSET} | self.opsets
        return {domain: opsets[domain] for domain in sorted(self._used_domains)}

    def schema(self, operation: Operation) -> Schema | None:
        domain = operation.domain
        if domain not in self.opsets and domain not in RUNTIME_DOMAINS:
            return None
        return find_schema(domain, operation.op_type, self.opset(domain), self.target.release)

    def plan(self, node: TypedNode) -> NodePlan:
        """The types of outputs that a subgraph decides are left open."""
        schema = self.schema(node.operation)
        if schema is None:
            return self._plan_without_schema(node)
        inputs = type_names(node.inputs)
        key = (node.operation, Signature(inputs, tuple(name and UNTYPED for name in node.outputs)))
        if key not in self._signatures:
            self._signatures[key] = self._complete(schema, *key)
        operation = node.operation = self._signatures[key]
        types, integers = self.shapes.derive(schema, node)
        if body := self._body_to_inline(schema, node, Signature(inputs, type_names(types))):
            return NodePlan(operation, body=body)
        self._used_domains.add(operation.domain)
        has_gaps = any(None in (shape_of(found) or ()) for found in types)
        return NodePlan(operation, types, None, integers[0], has_gaps)

    def _body_to_inline(
        self, schema: Schema, node: TypedNode, signature: Signature
    ) -> Function | None:
        """A node is inlined if the operator has a function body, and no kernel for the node."""
        standard, operation, entry = schema.standard, node.operation, resolver_entry(schema)
        if standard and not (standard.has_function or standard.has_context_dependent_function):
            return None
        if self.target.allow_unsupported:
            # Another provider may well have a kernel for the types that the CPU lacks.
            releases = releases_with_kernel(operation)
        else:
            releases = kernel_releases(operation, signature, entry)
        opset = self.opset(schema.domain)
        body = None if releases & self.target.release else operator_body(schema, node, opset)
        if not (body and fits_opsets(body, self.opsets)):
            return None
        # Where casts to float32 can serve too, the choice follows the runtime's.
        widened = kernel_releases(operation, signature.widened(), entry)
        if HALF in signature.inputs and widened & self.target.release:
            is_inlined = runtime_inlines(schema, body, opset) and not _flattens_gain(node)
            return body if is_inlined else None
        return body

    def _complete(self, schema: Schema, operation: Operation, signature: Signature) -> Operation:
        if operation not in self._completed:
            _check_attributes(operation)
            self._completed[operation] = as_stored(operation, schema)
        if faults := "; ".join(schema_faults(schema, self._completed[operation], signature)):
            newest = find_schema(schema.domain, schema.name, schema.since_version) or schema
            if any(schema_faults(newest, operation, signature)):
                raise InvalidModelError(
                    f"{operation.label} (version {schema.since_version}) {faults}. Fix the node, "
                    "or export the model again."
                )
            # Only the targeted release is too old for the node, which `check_support` will say.
            return as_stored(operation, newest)
        return self._completed[operation]

    def _plan_without_schema(self, node: TypedNode) -> NodePlan:
        operation, domain = node.operation, node.operation.domain
        if function := self.model.functions.get((domain, operation.op_type, operation.overload)):
            return NodePlan(operation, body=function)
        _check_attributes(operation)
        self.opset(domain)
        self._used_domains.add(domain)
        custom = Operation(operation.op_type, operation.attributes, domain, CUSTOM_VERSION)
        node.operation = custom
        if self.target.custom_output_types and not operation.subgraphs:
            learnt = iter(self.target.custom_output_types(self._probe(node)))
            found = [without_symbols(next(learnt)) if name else None for name in node.outputs]
            return NodePlan(custom, found, has_gaps=True)
        if not self.target.allow_unsupported and not self.target.custom_output_types:
            raise UnsupportedModelError(
                f"ONNX Runtime has no operator {printable(operation.label)} in opset "
                f"{self.opset(domain)}. If your app registers it, name its library with "
                "--custom-op-library, or pass --allow-unsupported."
            )
        return NodePlan(custom, [None] * len(node.outputs))

    def _probe(self, typed: TypedNode) -> Model:
        """Make a model of one custom node, which its library can load to tell the output types."""
        node = stand_in_node(typed)
        types = {x: without_symbols(t) for x, t in zip(node.inputs, typed.inputs, strict=True) if t}
        graph = Graph([node], list(types), list(filter(None, node.outputs)), types, name="probe")
        return Model(graph, self.used_opsets(), ir_version=8)


def _flattens_gain(node: TypedNode) -> bool:
    """The body of a layer norm reads its gain and bias flat, which is wrong if they broadcast."""
    is_norm = node.operation.label == "LayerNormalization"
    return is_norm and (broadcasts(node, 1) or broadcasts(node, 2))


def _check_attributes(operation: Operation) -> None:
    for attribute in operation.attributes:
        try:
            payload_field(attribute.kind)
            if not attribute.name:
                raise InvalidModelError("it has no name. Export the model again.")
            if attribute.value is None or attribute.reference:
                raise InvalidModelError("it has no value. Export the model again.")
        except (InvalidModelError, UnsupportedModelError) as error:
            if attribute.name == "type" and operation.label == "Optional":
                raise UnsupportedModelError(
                    "the ORT format has no optional types. Export the model without them."
                ) from None
            raise error.within(attribute_place(attribute.name)) from None
    for tensor in attribute_tensors(operation):
        check_tensor(tensor)
