"""Write the nodes that replace others, in any domain and whatever the model's opset."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ort_convert.errors import InvalidModelError
from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.formats.onnx.numbers import pack_floats, pack_ints
from ort_convert.graph.elements import FLOAT, INT64
from ort_convert.graph.model import Attribute, Graph, Kind, Node, Operation, Tensor
from ort_convert.graph.value_types import Dimension, Shape, TensorType, ValueType
from ort_convert.graph.walk import names_read
from ort_convert.passes.rewriting.draft import operation_key
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.operators import RuntimeOperators, StandardOperators
from ort_convert.passes.rewriting.reasons import Cause, NoMatchError, NotExpressibleError
from ort_convert.target.operators.catalogue import Schema, find_schema, newest_opset
from ort_convert.target.operators.releases import NEWEST_RELEASE
from ort_convert.target.operators.signatures import (
    UNTYPED,
    Signature,
    as_stored,
    schema_faults,
    type_names,
)
from ort_convert.target.operators.traits import Trait, has
from ort_convert.target.shapes.nodes import READS_INTEGERS

__all__ = ["INT64_MAX", "Emitter", "NotExpressibleError", "attribute", "is_default"]

INT64_MAX = 2**63 - 1
OWN_BRANCH = "ort_convert.branch"  # The name of each subgraph that a rewrite makes.


class Emitter(StandardOperators):
    """`g.Add(x, y)` and `g.ms.Gelu(x)` draft a node, check it, and return its output's name.

    The graph changes only in `replace` or `commit`.
    """

    def __init__(self, graph: Editor, node: Node) -> None:
        self.graph = graph
        self.node = node
        self.opset = graph.draft.model.opsets[""]
        self.fresh_name = graph.draft.fresh_name
        self.constants: dict[str, Tensor] = {}
        self._nodes: list[Node] = []
        self._types: dict[str, ValueType] = {}
        self._integers: dict[str, tuple[Dimension, ...]] = {}
        self._stem = next(filter(None, node.outputs), "")[-200:]

    @property
    def ms(self) -> RuntimeOperators:
        return RuntimeOperators(self)

    def emit(
        self, label: str, inputs: Sequence[str], attributes: Mapping[str, Any], count: int = 1
    ) -> list[str]:
        """Omitted inputs are "", and attributes that are None are left out."""
        draft, inputs = self.graph.draft, list(inputs)
        while inputs and not inputs[-1]:
            inputs.pop()
        types = [self._type(name) if name else None for name in inputs]
        signature = Signature(type_names(types), (UNTYPED,) * count)
        given = [attribute(name, value) for name, value in attributes.items() if value is not None]
        domain, _, op_type = label.rpartition(".")
        schema, operation = self._checked(Operation(op_type, given, domain), signature)
        outputs = [self.fresh_name(f"{self._stem}/{op_type}") for _ in range(count)]
        read = inputs if op_type in READS_INTEGERS else ()
        constants = list(map(self.constant_of, read))
        integers = [self._integers.get(name) or self.graph.integers(name) for name in read]
        try:
            inferred = draft.infer(operation, types, constants, integers, outputs)
        except InvalidModelError as error:
            raise NotExpressibleError(error.cause.partition(". Fix")[0]) from None
        node = Node(operation, inputs, outputs, index=self.node.index)
        self._types |= {name: t for name, t in zip(outputs, inferred.types, strict=True) if t}
        self.admit(node, schema, Signature(signature.inputs, type_names(inferred.types)))
        if inferred.integers[0] is not None:
            self._integers[outputs[0]] = inferred.integers[0]
        self._nodes.append(node)
        return outputs

    def branch(self, condition: str, first: Callable[[], str], second: Callable[[], str]) -> str:
        """Draft an If. Each function drafts the nodes of one branch, and returns its result."""
        return self.branches(condition, lambda: [first()], lambda: [second()])[0]

    def branches(self, condition: str, *writes: Callable[[], Sequence[str]]) -> list[str]:
        """Like `branch`, for several results. They have the types of the second branch."""
        bodies = [self._body([], write) for write in writes]
        names = ("then_branch", "else_branch")
        attributes = [Attribute(name, Kind.GRAPH, x) for name, x in zip(names, bodies, strict=True)]
        return self._around("If", attributes, [condition], [*map(self._type, bodies[1].outputs)])

    def scan(self, scanned: Sequence[str], write: Callable[..., Sequence[str]]) -> list[str]:
        """Draft a Scan along the first axes. The function drafts one turn, from its slices."""
        slices = [self.fresh_name(f"{self._stem}/slice") for _ in scanned]
        for name, whole in zip(slices, map(self._type, scanned), strict=True):
            self._types[name] = TensorType(whole.element, (whole.shape or ())[1:])
        body = self._body(slices, lambda: write(*slices))
        turns = (self.shape(scanned[0]) or ())[:1]
        results = map(self._type, body.outputs)
        types = [TensorType(x.element, x.shape and (*turns, *x.shape)) for x in results]
        attributes = [
            Attribute("body", Kind.GRAPH, body),
            attribute("num_scan_inputs", len(slices)),
        ]
        return self._around("Scan", attributes, scanned, types)

    def _body(self, inputs: list[str], write: Callable[[], Sequence[str]]) -> Graph:
        start = len(self._nodes)
        results = write()
        nodes, self._nodes[start:] = self.drafted_for({*results}, start), []
        types = {x: self._types[x] for x in (*inputs, *(x for n in nodes for x in n.outputs))}
        return Graph(nodes, inputs, results, types, name=OWN_BRANCH)

    def _around(
        self,
        label: str,
        attributes: list[Attribute],
        inputs: Sequence[str],
        types: list[TensorType],
    ) -> list[str]:
        schema = self.graph.draft.schema(label)
        assert schema
        outputs = [self.fresh_name(f"{self._stem}/{label}") for _ in types]
        self._types |= dict(zip(outputs, types, strict=True))
        operation = as_stored(Operation(label, attributes), schema)
        node = Node(operation, list(inputs), outputs, index=self.node.index)
        signature = Signature(type_names([*map(self._type, inputs)]), type_names(types))
        self.admit(node, schema, signature)
        self._nodes.append(node)
        return outputs

    def _checked(self, bare: Operation, signature: Signature) -> tuple[Schema, Operation]:
        draft, op_type, domain = self.graph.draft, bare.op_type, bare.domain
        key = (operation_key(bare), signature)
        if key in draft.checked:
            return draft.checked[key]
        schema = draft.schema(op_type, domain)
        if schema is None:
            raise NotExpressibleError(f"opset {self.opset} has no {op_type}", Cause.OPSET)
        if "broadcast" in schema.attributes:
            reason = f"{op_type} does not broadcast in opset {self.opset}"
            raise NotExpressibleError(reason, Cause.OPSET)
        # An attribute that the opset lacks, such as ceil_mode, is no loss at its default.
        newest = find_schema(domain, op_type, newest_opset(domain, NEWEST_RELEASE)) or schema
        kept = [
            a for a in bare.attributes if a.name in schema.attributes or not is_default(a, newest)
        ]
        operation = draft.complete(bare.with_attributes(kept))
        for fault in schema_faults(schema, operation, signature):
            raise NotExpressibleError(f"in opset {self.opset}, {op_type} {fault}")
        return draft.checked.setdefault(key, (schema, operation))

    def admit(self, node: Node, schema: Schema, signature: Signature) -> None:
        """Raise for an operator that the user of this emitter may not write."""

    def replace(self, *results: str) -> bool:
        """Let these values stand for the node's first outputs. Any others must be unread."""
        return self.commit(dict(zip(self.node.outputs, results, strict=False)))

    def commit(self, results: Mapping[str, str]) -> bool:
        """Let each result stand for the old value of that name. Unneeded drafts are dropped."""
        graph = self.graph
        results = {old: new for old, new in results.items() if old and new}
        names: dict[str, str] = {}
        for old, new in results.items():
            if new in self._types:
                names.setdefault(new, old)
        needed = self._adopt(set(results.values()), names)
        aliases = {old: names.get(new, new) for old, new in results.items()}
        graph.splice(needed, aliases, self.node)
        return True

    def feed(self, position: int, value: str) -> None:
        """Keep the node, and give it a drafted value as its input at this position."""
        for node in self._adopt({value}, {}):
            self.graph.insert(node, self.node)
        inputs = list(self.node.inputs)
        inputs[position] = value
        self.graph.set_inputs(self.node, inputs)

    def drafted_for(self, read: set[str], start: int = 0) -> list[Node]:
        """The drafted nodes that make these values, in order. Their inputs are added to `read`."""
        needed = []
        for node in reversed(self._nodes[start:]):
            if not read.isdisjoint(node.outputs):
                needed.append(node)
                read.update(names_read(node))
        return needed[::-1]

    def _adopt(self, read: set[str], names: Mapping[str, str]) -> list[Node]:
        """The nodes that make these values, renamed. The graph gets their types and constants."""
        graph, needed = self.graph, self.drafted_for(read)
        for node in needed:
            for name in node.outputs:
                if name not in names:
                    graph.types[name] = self._types[name]
                    if name in self._integers:
                        graph.graph.integers[name] = self._integers[name]
            node.inputs = [names.get(name, name) for name in node.inputs]
            node.outputs = [names.get(name, name) for name in node.outputs]
            # A profile shows names, so a layer keeps its own.
            if self.node.outputs[0] in node.outputs or has(node.operation.label, Trait.WEIGHS):
                node.name = node.name or self.node.name
        for name, tensor in self.constants.items():
            if name in read:
                graph.add_initializer(tensor._replace(name=names.get(name, name)))
        return needed

    # ---- Values ----

    def element(self, name: str) -> int:
        return self._type(name).element

    def shape(self, name: str) -> Shape:
        return self._type(name).shape

    def rank(self, name: str) -> int:
        shape = self.shape(name)
        if shape is None:
            raise NotExpressibleError(
                "the file does not give the rank of its input", Cause.OPEN_SIZE
            )
        return len(shape)

    def type_of(self, name: str) -> ValueType | None:
        return self._types.get(name) or self.graph.type(name)

    def constant_of(self, name: str) -> Tensor | None:
        return self.constants.get(name) or self.graph.constant(name)

    def tensor(self, tensor: Tensor) -> str:
        name = self.fresh_name(f"{self._stem}/constant")
        self.constants[name], self._types[name] = tensor._replace(name=name), tensor.type
        return name

    def constant(self, value: Any, element: int = FLOAT) -> str:
        with np.errstate(all="ignore"):
            array = np.asarray(value).astype(dtype_of(element))
        return self.tensor(Tensor("", element, array.shape, array.tobytes()))

    def like(self, value: Any, other: str) -> str:
        return self.constant(value, self.element(other))

    def ints(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64), INT64)

    # ---- Operators that have an optional operand, or whose form changed with the opset ----

    def cast(self, x: str, element: int) -> str:
        return x if self.element(x) == element else self.Cast(x, to=element)

    def plus(self, x: str, addend: str) -> str:
        return self.Add(x, addend) if addend else x

    def times(self, x: str, factor: float) -> str:
        return x if factor == 1 else self.Mul(x, self.like(factor, x))

    def reshape(self, x: str, *shape: int) -> str:
        return self.Reshape(x, self.ints(*shape))

    def with_axes(self, op_type: str, x: str, axes: Sequence[int], **attributes: int) -> str:
        """Draft a reduction, Squeeze or Unsqueeze, whose axes old opsets take as an attribute."""
        if op_type.startswith("Reduce") and (shape := self.shape(x)):
            # On an empty input, many releases ignore an axis that counts from the back.
            axes = [axis % len(shape) for axis in axes]
        schema = find_schema("", op_type, self.opset)
        if schema and "axes" in schema.attributes:
            return self.emit(op_type, [x], {"axes": list(axes), **attributes})[0]
        return self.emit(op_type, [x, self.ints(*axes)], attributes)[0]

    def pad(self, x: str, pads: list[int]) -> str:
        return self.Pad(x, pads=pads) if self.opset < 11 else self.Pad(x, self.ints(*pads))

    def gather_columns(self, matrix: str, indices: str) -> str:
        """Draft a Gather of the matrix's columns, as if they were the rows of a table."""
        if (shape := self.shape(indices)) is not None:
            columns = self.Gather(matrix, indices, axis=1)
            order = [*range(1, len(shape) + 1), 0]
            return self.Transpose(columns, perm=order) if shape else columns
        # Reversing all axes needs no rank, and no `allowzero`, which old opsets lack.
        return self.Transpose(self.Gather(matrix, self.Transpose(indices), axis=1))

    def slice(self, x: str, axis: int, start: int, end: int = INT64_MAX) -> str:
        if self.opset < 10:
            return self.Slice(x, starts=[start], ends=[end], axes=[axis])
        return self.Slice(x, self.ints(start), self.ints(end), self.ints(axis))

    def split(self, x: str, axis: int, sizes: Sequence[int]) -> list[str]:
        if self.opset < 13:
            return self.emit("Split", [x], {"axis": axis, "split": list(sizes)}, len(sizes))
        return self.emit("Split", [x, self.ints(*sizes)], {"axis": axis}, len(sizes))

    def clip(self, x: str, low: float, high: float) -> str:
        if self.opset < 11:
            return self.Clip(x, min=float(min(low, high)), max=float(high))
        return self.Clip(x, self.like(low, x), self.like(high, x))

    def _type(self, name: str) -> TensorType:
        found = self.type_of(name)
        if not isinstance(found, TensorType):
            raise NoMatchError("the file does not give the tensor type of its values")
        return found


def is_default(attribute: Attribute, schema: Schema) -> bool:
    return any((a.name, a.value) == (attribute.name, attribute.value) for a in schema.defaults)


def attribute(name: str, value: Any) -> Attribute:
    if isinstance(value, Attribute):
        return value if value.name == name else Attribute(name, value.kind, value.value)
    if isinstance(value, list):
        if value and isinstance(value[0], float):
            return Attribute(name, Kind.FLOATS, pack_floats(value))
        return Attribute(name, Kind.INTS, pack_ints(value))
    if isinstance(value, float):
        return Attribute(name, Kind.FLOAT, float(np.float32(value)))
    kinds = {int: Kind.INT, str: Kind.STRING, Tensor: Kind.TENSOR}
    return Attribute(name, kinds[type(value)], value)
