"""Shape inference for one model: for a node at a time, or again for a whole graph."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from ort_convert.errors import ConvertError, Reporter, raise_error
from ort_convert.graph.model import (
    FIRST_IR_WITH_FREE_INITIALIZERS,
    Attribute,
    Graph,
    Node,
    Operation,
)
from ort_convert.graph.value_types import Dimension, TensorType, ValueType, shape_of
from ort_convert.graph.walk import all_graphs, outer_names
from ort_convert.target.operators.catalogue import Schema, find_schema
from ort_convert.target.operators.contents import KnownContents, integers_of
from ort_convert.target.operators.inference import READS_CONSTANTS
from ort_convert.target.operators.releases import Releases
from ort_convert.target.operators.typed_node import TypedNode, Types
from ort_convert.target.shapes.assumptions import assumed, drop_assumptions, only_assumed, proved
from ort_convert.target.shapes.control_flow import UntypedError, resolve_subgraphs
from ort_convert.target.shapes.nodes import (
    Constants,
    Contents,
    Inferred,
    NodeInference,
    contents_read,
)
from ort_convert.target.shapes.symbols import with_claim, without_symbols


class ShapeInference(NodeInference):
    def __init__(
        self,
        opsets: Mapping[str, int],
        release: Releases,
        ir_version: int = FIRST_IR_WITH_FREE_INITIALIZERS,
    ) -> None:
        super().__init__(release)
        self._opsets = opsets
        self._ir_version = ir_version
        self._input_symbols: dict[tuple[str, int], str] = {}
        self._taken: set[str] = set()
        self._results: dict[tuple[object, ...], Inferred] = self.new_cache()
        self._drafted: dict[tuple[object, ...], Inferred] = self.new_cache()

    def is_positive(self, dim: Dimension) -> bool:
        return self.sizes.lowest(dim) > 0

    def input_type(self, name: str, declared: ValueType) -> ValueType:
        """The runtime checks an input's shape, but not a scalar's rank or a sequence's items.

        Each open size gets a symbol of its own, since exporters give one name to several.
        """
        if not isinstance(declared, TensorType) or not declared.shape:
            return only_assumed(declared)
        shape = list(declared.shape)
        for axis, size in enumerate(shape):
            if not isinstance(size, int):
                if (name, axis) not in self._input_symbols:
                    symbol = size if size and size not in self._taken else self.sizes.fresh()
                    self._input_symbols[name, axis] = symbol
                    self._taken.add(symbol)
                shape[axis] = self._input_symbols[name, axis]
        return TensorType(declared.element, tuple(shape))

    def infer(
        self,
        operation: Operation,
        inputs: Types,
        constants: Constants,
        integers: Contents,
        outputs: Sequence[str],
    ) -> Inferred:
        """Infer a node that has its defaults and no subgraphs. Raise if its inputs do not fit."""
        schema = self._schema(operation)
        if schema is None:
            return Inferred([None] * len(outputs), [None] * len(outputs))
        rows = list(zip_longest(inputs, constants, integers))
        integers = [integers_of(tensor) if known is None else known for _, tensor, known in rows]
        constants = [row[1] for row in rows] if operation.op_type in READS_CONSTANTS else ()
        key = (operation, tuple(map(bool, outputs)), *inputs, *constants, *integers)
        if key not in self._drafted:
            kept = len(self.sizes.learnt)
            node = TypedNode(operation, inputs, outputs, constants, integers)
            try:
                self._drafted[key] = self.derive(schema, node)
            finally:
                self.sizes.forget(kept)  # The node may be meant for a branch, or never be used.
        types, found = self._drafted[key]
        return Inferred([given and self.named(proved(given)) for given in types], found)

    def refresh(self, graph: Graph) -> dict[str, ValueType]:
        """Infer a sorted main graph and its subgraphs again. Its interface keeps its types.

        Return the types of its outputs, for inputs that are as declared.
        """
        is_free = self._ir_version >= FIRST_IR_WITH_FREE_INITIALIZERS
        constants = set() if is_free else set(graph.constant_names)
        fed = [name for name in graph.inputs if name not in constants]
        given = {name: self.input_type(name, graph.types[name]) for name in fed}
        results: dict[Graph, Graph] = {}
        root = self._infer_graph(graph, given, KnownContents({}), results, raise_error, 0)
        outputs = {name: root.types[name] for name in graph.outputs if name in root.types}
        for name in (*graph.inputs, *graph.outputs):
            if name in graph.types:
                root.inner_types.setdefault(name, root.types.get(name, graph.types[name]))
                root.types[name] = graph.types[name]
        drop_assumptions(results.values())
        for old, new in results.items():
            old.types, old.inner_types, old.integers = new.types, new.inner_types, new.integers
        return {name: with_claim(proved(t), assumed(t)) for name, t in outputs.items()}

    def _schema(self, operation: Operation) -> Schema | None:
        opset = operation.since_version or self._opsets.get(operation.domain, 1)
        return find_schema(operation.domain, operation.op_type, opset, self._release)

    def _infer_graph(
        self,
        graph: Graph,
        given: dict[str, ValueType],
        known: KnownContents,
        results: dict[Graph, Graph],
        report: Reporter,
        depth: int,
    ) -> Graph:
        """A Loop body is tried under several assumptions. The last try stays in `results`."""
        result = results[graph] = Graph(inputs=graph.inputs, outputs=graph.outputs, types=given)
        result.integers = known.computed
        types = result.types
        for tensor in graph.initializers:
            if tensor.name not in types:
                types[tensor.name], known.constants[tensor.name] = tensor.type, tensor
        for sparse in graph.sparse_initializers:
            types.setdefault(sparse.name, sparse.type)

        def resolve(attribute: Attribute, fed: dict[str, ValueType], report: Reporter) -> Graph:
            captured, inner = outer_names(attribute.value), KnownContents({})
            inner.inherit(known, captured)
            given = {name: types[name] for name in captured if name in types}
            given |= {name: self.named(found) for name, found in fed.items()}
            with self.conditionally():
                return self._infer_graph(attribute.value, given, inner, results, report, depth + 1)

        for node in graph.nodes:
            found: Types = [None] * len(node.outputs)
            try:
                inputs = [types[name] if name else None for name in node.inputs]
                if node.operation.subgraphs:
                    first = known.integers(node.inputs[0]) if node.inputs else None
                    _, found = resolve_subgraphs(
                        node.operation, inputs, first, found, resolve, report, depth
                    )
                else:
                    found = self._infer_node(node, inputs, known)
            except (ConvertError, UntypedError, KeyError):
                # The node and its subgraphs keep the types that they had.
                for inner in all_graphs(Graph([node])):
                    results.pop(inner, None)
            for name, new in zip(node.outputs, found, strict=True):
                old = graph.inner_types.get(name) or graph.types.get(name)
                if old and shape_of(new) is None and isinstance(old, TensorType):
                    new = new if old.shape is None and new else without_symbols(old)
                if name and (kept := new or old):
                    types[name] = self.named(kept)
        return result

    def _infer_node(self, node: Node, inputs: Types, known: KnownContents) -> Types:
        operation, outputs = node.operation, node.outputs
        constants, integers = contents_read(known, node)
        key = (operation, tuple(map(bool, outputs)), constants, integers, *inputs)
        if (inferred := self._results.get(key)) is None:
            if (schema := self._schema(operation)) is None:
                raise UntypedError
            typed = TypedNode(operation, inputs, outputs, constants, integers)
            inferred = self._results[key] = self.derive(schema, typed)
        if outputs and inferred.integers[0] is not None:
            known.computed[outputs[0]] = inferred.integers[0]
        return inferred.types
