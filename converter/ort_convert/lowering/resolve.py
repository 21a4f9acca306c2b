"""Walk each graph once in running order: lift constants, inline functions and type every value.

Shapes come from the inputs and from inference alone. Those in value_info are often wrong, and the
runtime's memory planner would trust them.
"""

from collections.abc import Sequence
from functools import cached_property

from ort_convert.errors import (
    ConvertError,
    InvalidModelError,
    Reporter,
    UnsupportedModelError,
    item_place,
    join_places,
    quote,
)
from ort_convert.lowering.control_flow import UntypedError, resolve_subgraphs
from ort_convert.lowering.functions import IDENTITY, inline
from ort_convert.lowering.limits import MAX_NESTING, MAX_NODES
from ort_convert.lowering.plans import Planner
from ort_convert.lowering.tensors import check_any_tensor, constant_tensor
from ort_convert.model import Attribute, Function, Graph, Node, Operation, SparseTensor, Tensor
from ort_convert.operators.inference import READS_CONSTANTS, SMALL_CONSTANT, Types
from ort_convert.payloads import length_of, read_all
from ort_convert.value_types import (
    TensorType,
    UnstorableType,
    ValueType,
    innermost,
    shapes_conflict,
    type_name,
    with_shape,
)
from ort_convert.walk import (
    defined_names,
    initializer_place,
    names_read,
    node_place,
    outer_names,
    renamed,
    renamed_sparse,
    sorted_nodes,
    subgraph_place,
)
from ort_convert.wire.protos import declared_types

MAX_CALL_DEPTH = 64
FIRST_IR_WITH_DEFAULT_INPUTS = 4  # From here on, a feed can replace an initializer.


def resolve_graph(source: Graph, planner: Planner, report: Reporter) -> Graph:
    scope = Scope(source, planner, report)
    for index, name in enumerate(source.inputs):
        declared = source.types.get(name)
        try:
            if declared is None and name not in source.constant_names:
                raise InvalidModelError("the input has no type. Export the model again.")
            if name in scope.types or not name:
                raise InvalidModelError("the name is empty or defined twice. Rename the input.")
            if declared:
                scope.types[name] = storable(declared)
        except ConvertError as error:
            report(error.within(item_place("graph.input", index, name)))
    graph = scope.resolve()
    for name in set(graph.outputs) - {*graph.inputs, *graph.constant_names}:
        # Callers go by the declared outputs, and the runtime never plans memory from them.
        declared, inferred = source.types.get(name), graph.types.get(name)
        if declared and inferred and _agrees(declared, inferred):
            graph.types[name] = declared
    return graph


def storable(value_type: ValueType) -> ValueType:
    if isinstance(inner := innermost(value_type), UnstorableType):
        raise UnsupportedModelError(
            f"the ORT format has no {inner.name.partition('(')[0]} types, such as {inner.name}. "
            "Export the model with plain tensors."
        )
    return value_type


def _agrees(declared: ValueType, inferred: ValueType) -> bool:
    return type_name(declared) == type_name(inferred) and not shapes_conflict(declared, inferred)


class Scope:
    """One graph while it is being resolved."""

    def __init__(
        self,
        source: Graph,
        planner: Planner,
        report: Reporter,
        place: str = "",
        outer: "Scope | None" = None,
    ) -> None:
        self.source = source
        self.planner = planner
        self.report = report
        self.place = place
        self.outer = outer
        self.depth: int = outer.depth + 1 if outer else 0
        self.result = Graph(inputs=source.inputs, outputs=source.outputs)
        self.types = self.result.types
        self.captured: Sequence[str] = ()
        self._constants: dict[str, Tensor] = {}
        self._constant_nodes: dict[Operation, tuple[Tensor | SparseTensor, TensorType]] = {}

    @cached_property
    def declared(self) -> dict[str, ValueType]:
        return declared_types(self.source)

    @cached_property
    def defined(self) -> set[str]:
        return defined_names(self.source)

    def resolve(self) -> Graph:
        nodes = sorted_nodes(self.source, self.captured, self.place, self.report)
        self._add_initializers()
        self._add_nodes(nodes, 0)
        self._finish_outputs()
        return self.result

    def _add_initializers(self) -> None:
        source = self.source
        tensors: list[Tensor | SparseTensor] = [*source.initializers, *source.sparse_initializers]
        # Of several with one name, the runtime takes the last.
        for name, index in {tensor.name: index for index, tensor in enumerate(tensors)}.items():
            try:
                self._add_initializer(tensors[index])
            except ConvertError as error:
                # One that the format cannot hold may stay behind, if nothing needs it.
                if isinstance(error, InvalidModelError) or name in self._needed:
                    self.report(error.within(initializer_place(self.place, source, index)))
                    self.types.setdefault(name, tensors[index].type)

    @cached_property
    def _needed(self) -> set[str]:
        source = self.source
        return {*source.inputs, *source.outputs}.union(*map(names_read, source.nodes))

    def _add_initializer(self, tensor: Tensor | SparseTensor) -> None:
        name = tensor.name
        if not name:
            raise InvalidModelError("the initializer has no name. Export the model again.")
        check_any_tensor(tensor)
        if isinstance(tensor, SparseTensor):
            self.result.sparse_initializers.append(tensor)
        else:
            self.result.initializers.append(
                tensor._replace(doc_string="") if tensor.doc_string else tensor
            )
        fed_as = self.types.get(name)
        if fed_as and not _agrees(fed_as, tensor.type):
            raise InvalidModelError(
                "its type or shape contradicts the input of the same name. Export the model again."
            )
        self.types[name] = fed_as or tensor.type
        is_constant = not fed_as or self.planner.model.ir_version < FIRST_IR_WITH_DEFAULT_INPUTS
        if is_constant and isinstance(tensor, Tensor):
            self._constants[name] = tensor

    def _add_nodes(self, nodes: list[Node], call_depth: int) -> None:
        for node in nodes:
            operation = node.operation
            try:
                if operation.op_type == "Constant" and not operation.domain:
                    self._add_constant(node)
                else:
                    self._add_node(node, call_depth)
            except UntypedError:
                self._type_as_declared(node)  # An earlier problem, reported already, hides this.
            except ConvertError as error:
                if call_depth:
                    raise
                self.report(error.within(node_place(self.place, node)))
                self._type_as_declared(node)

    def _add_constant(self, node: Node) -> None:
        if len(node.outputs) != 1 or node.inputs or not node.outputs[0]:
            raise InvalidModelError("Constant takes no input and one output. Export it again.")
        known = self._constant_nodes.get(node.operation)
        if known is None:
            value = constant_tensor(node.operation)
            try:
                check_any_tensor(value)
            except UnsupportedModelError:
                if node.outputs[0] in self.defined and node.outputs[0] not in self._needed:
                    return
                raise
            known = self._constant_nodes[node.operation] = (value, value.type)
        name = node.outputs[0]
        value, self.types[name] = known
        if isinstance(value, SparseTensor):
            self.result.sparse_initializers.append(renamed_sparse(value, name))
        else:
            self.result.initializers.append(Tensor(name, *value[1:5]))
            self._constants[name] = value

    def _add_node(self, node: Node, call_depth: int) -> None:
        types, operation, outputs = self.types, node.operation, node.outputs
        try:
            inputs = [types[name] if name else None for name in node.inputs]
        except KeyError:
            raise UntypedError from None
        reads = operation.op_type in READS_CONSTANTS
        constants = list(map(self._small_constant, node.inputs)) if reads else ()
        present = tuple(map(bool, outputs)) if "" in outputs else len(outputs)
        key = (operation, present, *inputs, *constants)
        plan = self.planner.plans.get(key)
        if plan is None:
            plan = self.planner.plan(operation, inputs, constants, outputs)
            for found in filter(None, plan.outputs):
                storable(found)
            self.planner.plans[key] = plan
        operation, output_types, body = plan
        if body:
            self._inline(
                Node(operation, node.inputs, outputs, node.name, node.index), body, call_depth
            )
            return
        if operation.subgraphs:
            operation, output_types = self._with_subgraphs(node, operation, inputs, output_types)
        for name, output_type in zip(outputs, output_types, strict=True):
            if name:
                types[name] = output_type or self._declared_output(name, operation)
        self.result.nodes.append(Node(operation, node.inputs, outputs, node.name, node.index))

    def _small_constant(self, name: str) -> Tensor | None:
        """A constant that inference may read, in a form that is equal for equal values."""
        tensor = self._constants.get(name)
        if tensor is None or (not tensor.name and isinstance(tensor.payload, bytes)):
            return tensor
        if length_of(tensor.payload) > SMALL_CONSTANT or tensor.strings:
            return None
        small = Tensor("", tensor.element, tensor.dims, read_all(tensor.payload))
        self._constants[name] = small
        return small

    def _declared_output(self, name: str, operation: Operation) -> ValueType:
        if name not in self.declared:
            raise UnsupportedModelError(
                f"the type of {quote(name)}, an output of {operation.label}, is not known. State "
                "it in value_info, or name the operator's library with --custom-op-library."
            )
        return with_shape(storable(self.declared[name]), None)

    def _type_as_declared(self, node: Node) -> None:
        for name in node.outputs:
            if name in self.declared and not isinstance(
                innermost(self.declared[name]), UnstorableType
            ):
                self.types[name] = with_shape(self.declared[name], None)

    def _inline(self, call: Node, function: Function, call_depth: int) -> None:
        planner = self.planner
        planner.inlined_nodes += len(function.body.nodes) + 1
        if call_depth > MAX_CALL_DEPTH:
            raise InvalidModelError(
                f"the function {quote(function.label)} calls itself, or calls nest more than "
                f"{MAX_CALL_DEPTH} deep. Use a Loop node to iterate."
            )
        if planner.inlined_nodes > MAX_NODES:
            raise UnsupportedModelError(
                f"the functions expand to more than {MAX_NODES:,} nodes, beyond what the runtime "
                "loads. Split the model."
            )
        planner.import_opsets(function)
        self._add_nodes(inline(call, function, planner.fresh_name), call_depth + 1)

    def _with_subgraphs(
        self, node: Node, operation: Operation, inputs: Types, outputs: Types
    ) -> tuple[Operation, Types]:
        if self.depth >= MAX_NESTING:
            raise UnsupportedModelError(
                f"subgraphs are nested more than {MAX_NESTING} deep, beyond what the runtime "
                "loads. Flatten the model's control flow."
            )

        def resolve(attribute: Attribute, given: dict[str, ValueType], report: Reporter) -> Graph:
            place = subgraph_place(self.place, node, attribute)
            source = self._unshadowed(attribute.value, place, report)
            inner = Scope(source, self.planner, report, place, self)
            inner.captured = [name for name in outer_names(source) if self._has(name)]
            inner.types |= {name: self.types[name] for name in inner.captured if name in self.types}
            inner.types |= {name: storable(found) for name, found in given.items()}
            inner._constants = {
                n: self._constants[n] for n in inner.captured if n in self._constants
            }
            return inner.resolve()

        return resolve_subgraphs(operation, inputs, outputs, resolve, self.report, self.depth)

    def _has(self, name: str) -> bool:
        return name in self.types or name in self.defined or name in self.captured

    def _unshadowed(self, graph: Graph, place: str, report: Reporter) -> Graph:
        """Rename node outputs that an enclosing graph defines too: the runtime refuses those.

        ONNX allows it where the outer value comes later, but sorting and lifting move values.
        """
        clashes: dict[str, str] = {}
        for node in graph.nodes:
            for name in filter(None, node.outputs):
                scope: Scope | None = self
                while scope and name not in scope.defined:
                    scope = scope.outer
                if scope and name in scope.types and node.operation.label != "Constant":
                    cause = f"{quote(name)} is defined twice: in an enclosing graph too. Rename it."
                    report(InvalidModelError(cause, node_place(place, node)))
                if scope:
                    clashes[name] = self.planner.fresh_name(name)
        return renamed(graph, lambda name: clashes.get(name, name)) if clashes else graph

    def _finish_outputs(self) -> None:
        outputs = self.result.outputs
        for index, name in enumerate(outputs):
            declared, inferred = self.source.types.get(name), self.types.get(name)
            if inferred is None:
                continue
            try:
                # A sparse constant may be declared sparse: the runtime returns it so in any case.
                is_sparse = any(name == sparse.name for sparse in self.result.sparse_initializers)
                if (
                    declared
                    and not is_sparse
                    and type_name(storable(declared)) != type_name(inferred)
                ):
                    raise InvalidModelError(
                        f"it is declared as {type_name(declared)}, but is {type_name(inferred)}. "
                        "Correct the declaration."
                    )
                if name in self.captured:
                    # Returned directly, an outer value would come out as zeros.
                    outputs[index] = self.planner.fresh_name(name)
                    self._add_node(Node(IDENTITY, [name], [outputs[index]]), 0)
            except ConvertError as error:
                place = join_places(self.place, item_place("graph.output", index, name))
                self.report(error.within(place))
