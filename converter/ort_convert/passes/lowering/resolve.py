"""Walk each graph once in running order: lift constants, inline functions and type every value.

Shapes come from the inputs and from inference alone. Those in value_info are often wrong, and the
runtime's memory planner would trust them.
"""

from collections.abc import Sequence
from functools import cached_property

from ort_convert.errors import (
    ConvertError,
    InvalidModelError,
    LimitError,
    Reporter,
    UnsupportedModelError,
    item_place,
    join_places,
    quote,
    raise_error,
)
from ort_convert.formats.onnx.protos import declared_types
from ort_convert.graph import walk
from ort_convert.graph.elements import ELEMENTS
from ort_convert.graph.model import (
    FIRST_IR_WITH_FREE_INITIALIZERS,
    MAX_RANK,
    Attribute,
    Function,
    Graph,
    Node,
    Operation,
)
from ort_convert.graph.value_types import (
    UnstorableType,
    ValueType,
    element_types,
    innermost,
    refined,
    shape_of,
    type_name,
    types_agree,
    with_shape,
)
from ort_convert.passes.lowering.constants import ConstantCollector
from ort_convert.passes.lowering.expansion import MAX_CALL_DEPTH, check_counts
from ort_convert.passes.lowering.functions import IDENTITY, inline
from ort_convert.passes.lowering.plans import NodePlanner
from ort_convert.passes.lowering.sizing import contradiction
from ort_convert.target.checks.limits import MAX_NESTING
from ort_convert.target.operators.contents import KnownContents
from ort_convert.target.operators.inference import MISFIT
from ort_convert.target.operators.typed_node import TypedNode, Types
from ort_convert.target.shapes.assumptions import assumed, drop_assumptions
from ort_convert.target.shapes.control_flow import UntypedError, resolve_subgraphs
from ort_convert.target.shapes.nodes import contents_read
from ort_convert.target.shapes.symbols import declared_symbols, with_symbols, without_symbols


def resolve_graph(source: Graph, planner: NodePlanner, report: Reporter, is_sized: bool) -> Graph:
    planner.shapes.sizes.reserved |= declared_symbols(source)
    try:
        return _resolve_main(source, planner, raise_error, is_sized)
    except ConvertError as error:
        if is_sized and MISFIT in error.cause and " › " not in error.place:
            report(contradiction(error.cause.partition(". Fix")[0], error.place))
        # Computed shapes can show that a node cannot run, as in a branch that is never taken. The
        # runtime would see that in our file and refuse it, though it loads the source.
        planner.shapes.give_up_rules()
        planner.inlined_nodes = planner.inlined_calls = 0
    return _resolve_main(source, planner, report, is_sized)


def _resolve_main(source: Graph, planner: NodePlanner, report: Reporter, is_sized: bool) -> Graph:
    scope = GraphResolver(source, planner, report)
    for index, name in enumerate(source.inputs):
        declared = source.types.get(name)
        try:
            if declared is None and name not in source.constant_names:
                raise InvalidModelError("the input has no type. Export the model again.")
            if name in scope.types or not name:
                raise InvalidModelError("the name is empty or defined twice. Rename the input.")
            if declared:
                scope.types[name] = planner.shapes.input_type(name, storable(declared))
        except ConvertError as error:
            report(error.within(item_place("graph.input", index, name)))
    graph = scope.resolve()
    for name in graph.inputs:
        if name in graph.types and name in source.types:
            graph.inner_types[name], graph.types[name] = graph.types[name], source.types[name]
    for name in set(graph.outputs) - {*graph.inputs, *graph.constant_names}:
        # Apps read the declared outputs, and the runtime never plans memory from them.
        if inferred := graph.types.get(name):
            declared = source.types.get(name)
            if not (declared and types_agree(declared, inferred)):
                declared = with_symbols(inferred, planner.shapes.sizes.reserved)
            elif is_sized:
                declared = refined(without_symbols(assumed(inferred)), declared)
            graph.inner_types[name], graph.types[name] = inferred, declared
    drop_assumptions(walk.all_graphs(graph))
    return graph


def storable(value_type: ValueType) -> ValueType:
    if isinstance(inner := innermost(value_type), UnstorableType):
        raise UnsupportedModelError(
            f"the ORT format has no {inner.name.partition('(')[0]} types, such as {inner.name}. "
            "Export the model with plain tensors."
        )
    if (rank := len(shape_of(inner) or ())) > MAX_RANK:
        raise LimitError(
            f"a value has {rank:,} dimensions, and the limit is {MAX_RANK}. Reshape it to fewer."
        )
    if not ELEMENTS.keys() >= {*element_types(value_type)}:
        raise InvalidModelError(f"{type_name(value_type)} is no type of ONNX. Export it again.")
    return value_type


class GraphResolver:
    """One graph while it is being resolved."""

    def __init__(
        self,
        source: Graph,
        planner: NodePlanner,
        report: Reporter,
        place: str = "",
        outer: "GraphResolver | None" = None,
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
        self.known = KnownContents(self.result.integers)
        self.constants = ConstantCollector(source, self.result, self.known, planner.target.repacks)

    @cached_property
    def declared(self) -> dict[str, ValueType]:
        return declared_types(self.source)

    @cached_property
    def defined(self) -> set[str]:
        return walk.defined_names(self.source)

    def resolve(self) -> Graph:
        nodes = walk.sorted_nodes(self.source, self.captured, self.place, self.report)
        self._add_initializers()
        self._add_nodes(nodes, 0)
        self._finish_outputs()
        return self.result

    def _add_initializers(self) -> None:
        """An initializer that can also be fed is no constant, and keeps the input's type."""
        ir_version, types = self.planner.model.ir_version, self.types
        fed = {name: types[name] for name in self.source.constant_names if name in types}
        types |= {name: assumed(found) for name, found in fed.items()}  # The data must fit this.
        self.constants.add_initializers(ir_version, self.place, self.report)
        for name, found in fed.items():
            if self.outer or ir_version >= FIRST_IR_WITH_FREE_INITIALIZERS:
                types[name] = found
                self.known.constants.pop(name, None)

    def _add_nodes(self, nodes: list[Node], call_depth: int) -> None:
        for node in nodes:
            operation = node.operation
            try:
                if operation.op_type == "Constant" and not operation.domain:
                    self.constants.add_node(node)
                else:
                    self._add_node(node, call_depth)
            except UntypedError:
                self._type_as_declared(node)  # An earlier problem was reported, and is the cause.
            except ConvertError as error:
                # A call reports the errors of its body, and a subgraph's errors have their place.
                if call_depth or error.place.startswith("graph."):
                    raise
                self.report(error.within(walk.node_place(self.place, node)))
                self._type_as_declared(node)

    def _add_node(self, node: Node, call_depth: int) -> None:
        types, operation, outputs = self.types, node.operation, node.outputs
        try:
            inputs = [types[name] if name else None for name in node.inputs]
        except KeyError:
            raise UntypedError from None
        constants, integers = contents_read(self.known, node)
        present = tuple(map(bool, outputs)) if "" in outputs else len(outputs)
        key = (operation, present, constants, integers, *inputs)
        plan = self.planner.plans.get(key)
        if plan is None:
            plan = self.planner.plan(TypedNode(operation, inputs, outputs, constants, integers))
            for found in filter(None, plan.outputs):
                storable(found)
                storable(assumed(found))
            self.planner.plans[key] = plan
        operation, output_types, body, values, has_gaps = plan
        if body:
            call = Node(operation, node.inputs, outputs, node.name, node.index)
            self._inline(call, body, call_depth)
            return
        if operation.subgraphs:
            operation, output_types = self._with_subgraphs(node, operation, inputs, output_types)
        if has_gaps or operation.subgraphs:
            output_types = [found and self.planner.shapes.named(found) for found in output_types]
        if values is not None:
            self.known.computed[outputs[0]] = values
        for name, output_type in zip(outputs, output_types, strict=True):
            if name:
                types[name] = output_type or self._declared_output(name, operation)
        self.result.nodes.append(Node(operation, node.inputs, outputs, node.name, node.index))

    def _declared_output(self, name: str, operation: Operation) -> ValueType:
        if name not in self.declared:
            raise UnsupportedModelError(
                f"the type of {quote(name)}, an output of {operation.label}, is not known. State "
                "it in value_info, or name the operator's library with --custom-op-library."
            )
        return with_shape(storable(self.declared[name]), None)

    def _type_as_declared(self, node: Node) -> None:
        for name in node.outputs:
            declared = self.declared.get(name)
            if declared and not isinstance(innermost(declared), UnstorableType):
                self.types[name] = with_shape(declared, None)

    def _inline(self, call: Node, function: Function, call_depth: int) -> None:
        planner = self.planner
        planner.inlined_calls += 1
        if call_depth > MAX_CALL_DEPTH:
            raise InvalidModelError(
                f"the function {quote(function.label)} calls itself, or calls nest more than "
                f"{MAX_CALL_DEPTH} deep. Use a Loop node to iterate."
            )
        # Operators' own bodies, and graphs that are passed to a function, were not counted ahead.
        check_counts(planner.inlined_nodes, planner.inlined_calls, "at least ")
        planner.opsets = function.opsets | planner.opsets
        nodes = inline(call, function, planner.fresh_name)
        # The body takes the place of a call, which was counted if another body had brought it.
        planner.inlined_nodes += len(walk.all_nodes(Graph(nodes))) - bool(call_depth)
        self._add_nodes(nodes, call_depth + 1)

    def _with_subgraphs(
        self, node: Node, operation: Operation, inputs: Types, outputs: Types
    ) -> tuple[Operation, Types]:
        if self.depth >= MAX_NESTING:
            raise UnsupportedModelError(
                f"subgraphs are nested more than {MAX_NESTING} deep, beyond what the runtime "
                "loads. Flatten the model's control flow."
            )

        shapes = self.planner.shapes

        def resolve(attribute: Attribute, given: dict[str, ValueType], report: Reporter) -> Graph:
            place = walk.subgraph_place(self.place, node, attribute)
            source = self._unshadowed(attribute.value, place, report)
            inner = GraphResolver(source, self.planner, report, place, self)
            visible = (self.types, self.defined, self.captured)
            inner.captured = [
                x for x in walk.outer_names(source) if any(x in names for names in visible)
            ]
            inner.types |= {name: self.types[name] for name in inner.captured if name in self.types}
            inner.types |= {name: shapes.named(storable(found)) for name, found in given.items()}
            inner.known.inherit(self.known, inner.captured)
            with shapes.conditionally():
                return inner.resolve()

        first = self.known.integers(node.inputs[0]) if node.inputs else None
        return resolve_subgraphs(
            operation, inputs, first, outputs, resolve, self.report, self.depth
        )

    def _unshadowed(self, graph: Graph, place: str, report: Reporter) -> Graph:
        """Rename node outputs that an enclosing graph defines too: the runtime refuses those.

        ONNX allows it where the outer value comes later, but sorting and lifting move values.
        """
        clashes: dict[str, str] = {}
        for node in graph.nodes:
            for name in filter(None, node.outputs):
                scope: GraphResolver | None = self
                while scope and name not in scope.defined:
                    scope = scope.outer
                if scope and name in scope.types and node.operation.label != "Constant":
                    cause = f"{quote(name)} is defined twice: in an enclosing graph too. Rename it."
                    report(InvalidModelError(cause, walk.node_place(place, node)))
                if scope:
                    clashes[name] = self.planner.fresh_name(name)
        return walk.renamed(graph, lambda name: clashes.get(name, name)) if clashes else graph

    def _finish_outputs(self) -> None:
        outputs, captured = self.result.outputs, set(self.captured)
        sparse_names = {sparse.name for sparse in self.result.sparse_initializers}
        for index, name in enumerate(outputs):
            # A sparse constant may be declared sparse: the runtime returns it so in any case.
            declared = None if name in sparse_names else self.source.types.get(name)
            if (inferred := self.types.get(name)) is None:
                continue
            try:
                if declared and type_name(storable(declared)) != type_name(inferred):
                    raise InvalidModelError(
                        f"it is declared as {type_name(declared)}, but is {type_name(inferred)}. "
                        "Correct the declaration."
                    )
                if name in captured:
                    # Returned directly, an outer value would come out as zeros.
                    outputs[index] = self.planner.fresh_name(name)
                    self._add_node(Node(IDENTITY, [name], [outputs[index]]), 0)
            except ConvertError as error:
                place = join_places(self.place, item_place("graph.output", index, name))
                self.report(error.within(place))
