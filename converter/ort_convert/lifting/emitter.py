"""What a rewrite rule writes standard nodes with, whatever the model's opset."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from ort_convert.errors import InvalidModelError
from ort_convert.graph.elements import DOUBLE, FLOAT, INT64
from ort_convert.graph.model import Attribute, Kind, Node, Operation, Tensor
from ort_convert.graph.value_types import TensorType, ValueType, shape_of
from ort_convert.onnx_format.numbers import pack_ints, unpack_ints
from ort_convert.operators.catalogue import Schema, find_schema, newest_opset
from ort_convert.operators.inference import infer_outputs
from ort_convert.operators.releases import NEWEST_RELEASE
from ort_convert.operators.signatures import UNTYPED, Signature, schema_faults, type_names
from ort_convert.streams.payloads import read_all

INT64_MAX = 2**63 - 1


class NotExpressibleError(Exception):
    """Standard operators of the model's opset cannot say what this node does."""


class Emitter:
    """`g.Add(x, y)` adds a node, checked against its schema, and returns its output's name."""

    def __init__(
        self, node: Node, types: dict[str, ValueType], opset: int, fresh_name: Callable[[str], str]
    ) -> None:
        self.node = node
        self.opset = opset
        self.nodes: list[Node] = []
        self.constants: dict[str, Tensor] = {}
        self.considered: set[str] = set()  # The node's attributes that the rule has looked at.
        self._types = {name: types[name] for name in (*node.inputs, *node.outputs) if name in types}
        self._fresh_name = fresh_name
        self._stem = node.outputs[0][-200:]

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        return lambda *inputs, **attributes: self.emit(op_type, inputs, attributes)[0]

    def emit(
        self, op_type: str, inputs: Sequence[str], attributes: dict[str, Any], count: int = 1
    ) -> list[str]:
        """Omitted inputs are "", and attributes that are None are left out."""
        inputs = list(inputs)
        while inputs and not inputs[-1]:
            inputs.pop()
        schema = find_schema("", op_type, self.opset)
        if schema is None or schema.standard is None:
            raise NotExpressibleError(f"opset {self.opset} has no {op_type}")
        if "broadcast" in schema.attributes:
            raise NotExpressibleError(f"{op_type} does not broadcast in opset {self.opset}")
        given = [_attribute(name, value) for name, value in attributes.items() if value is not None]
        # An attribute that the opset lacks, such as ceil_mode, is no loss at its default.
        newest = find_schema("", op_type, newest_opset("", NEWEST_RELEASE)) or schema
        kept = [a for a in given if a.name in schema.attributes or not is_default(a, newest)]
        operation = Operation(op_type, kept)
        outputs = [self._fresh_name(f"{self._stem}/{op_type}") for _ in range(count)]
        types = [self._type(name) if name else None for name in inputs]
        signature = Signature(type_names(types), (UNTYPED,) * count)
        for fault in schema_faults(schema, operation, signature):
            raise NotExpressibleError(f"in opset {self.opset}, {op_type} {fault}")
        try:
            constants = list(map(self.constants.get, inputs))
            inferred = infer_outputs(schema, operation, types, constants, outputs)
        except InvalidModelError as error:
            raise NotExpressibleError(error.cause.partition(". Fix")[0]) from None
        self._types |= {name: t for name, t in zip(outputs, inferred, strict=True) if t}
        self.nodes.append(Node(operation, inputs, outputs))
        return outputs

    # ---- The node that is being rewritten ----

    def attribute(self, name: str, default: Any = None) -> Any:
        self.considered.add(name)
        return self.node.operation.get(name, default)

    def attributes(self, *names: str) -> dict[str, Attribute]:
        """Those of the named attributes that the node has, to hand on."""
        self.considered.update(names)
        return {a.name: a for a in self.node.operation.attributes if a.name in names}

    def ignore(self, *names: str) -> None:
        """These attributes do not change the result, whatever their values."""
        self.considered.update(names)

    def wants(self, output: int) -> bool:
        return output < len(self.node.outputs) and bool(self.node.outputs[output])

    def output_element(self) -> int:
        return self.element(self.node.outputs[0])

    # ---- Values ----

    def element(self, name: str) -> int:
        return self._type(name).element

    def shape(self, name: str) -> Sequence[int | str | None] | None:
        return shape_of(self._type(name))

    def rank(self, name: str) -> int:
        shape = self.shape(name)
        if shape is None:
            raise NotExpressibleError("the file does not give the rank of its input")
        return len(shape)

    def constant(self, value: Any, element: int = FLOAT) -> str:
        name = self._fresh_name(f"{self._stem}/constant")
        with np.errstate(all="ignore"):
            array = np.asarray(value).astype(onnx.helper.tensor_dtype_to_np_dtype(element))
        self.constants[name] = Tensor(name, element, array.shape, array.tobytes())
        self._types[name] = TensorType(element, array.shape)
        return name

    def like(self, value: Any, other: str) -> str:
        return self.constant(value, self.element(other))

    def ints(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64), INT64)

    # ---- Operators that have an optional operand, or whose form changed with the opset ----

    def cast(self, x: str, element: int) -> str:
        return x if self.element(x) == element else self.Cast(x, to=element)

    def widen(self, x: str) -> str:
        """Kernels compute in float32 what they are given in half precision."""
        return x and self.cast(x, DOUBLE if self.element(x) == DOUBLE else FLOAT)

    def plus(self, x: str, addend: str) -> str:
        return self.Add(x, addend) if addend else x

    def times(self, x: str, factor: float) -> str:
        return x if factor == 1 else self.Mul(x, self.like(factor, x))

    def reshape(self, x: str, *shape: int) -> str:
        return self.Reshape(x, self.ints(*shape))

    def with_axes(self, op_type: str, x: str, axes: Sequence[int], **attributes: int) -> str:
        """A reduction, Squeeze or Unsqueeze: their axes moved from an attribute to an input."""
        schema = find_schema("", op_type, self.opset)
        if schema and "axes" in schema.attributes:
            return self.emit(op_type, [x], {"axes": list(axes), **attributes})[0]
        return self.emit(op_type, [x, self.ints(*axes)], attributes)[0]

    def slice(self, x: str, axis: int, start: int, end: int = INT64_MAX) -> str:
        if self.opset < 10:
            return self.Slice(x, starts=[start], ends=[end], axes=[axis])
        return self.Slice(x, self.ints(start), self.ints(end), self.ints(axis))

    def clip(self, x: str, low: float, high: float) -> str:
        if self.opset < 11:
            return self.Clip(x, min=float(min(low, high)), max=float(high))
        return self.Clip(x, self.like(low, x), self.like(high, x))

    def within(self, operand: str, x: str) -> str:
        """An operand that must not broadcast `x` to a larger shape, since no kernel does that."""
        inner, outer = self.shape(operand) if operand else None, self.shape(x)
        if inner is None or outer is None:
            return operand
        surplus = max(0, len(inner) - len(outer))
        room = [*[1] * surplus, *outer][len(outer) + surplus - len(inner) :]
        if any(
            limit == 1 and isinstance(n, int) and n != 1
            for n, limit in zip(inner, room, strict=True)
        ):
            raise NotExpressibleError("one of its inputs is larger than its result")
        return self.with_axes("Squeeze", operand, range(surplus)) if surplus else operand

    def choose(self, condition: str, value: float, otherwise: str) -> str:
        return self.Where(condition, self.like(value, otherwise), otherwise)

    def size(self, x: str, axis: int) -> str:
        """One dimension of a value, as a vector of one element."""
        return self.slice(self.Shape(x), 0, axis, axis + 1)

    def joined(self, *sizes: str) -> str:
        """One vector of sizes: a constant if all are, so that inference can read it."""
        if not all(name in self.constants for name in sizes):
            return self.Concat(*sizes, axis=0)
        return self.ints(*unpack_ints(b"".join(read_all(self.constants[n].payload) for n in sizes)))

    def count_up(self, size: str) -> str:
        """0, 1, 2 and so on, for a size from `size`."""
        if self.opset < 11:
            one = Tensor("", FLOAT, (1,), np.ones(1, "<f4").tobytes())
            return self.reshape(self.NonZero(self.ConstantOfShape(size, value=one)), -1)
        start, step = self.constant(0, INT64), self.constant(1, INT64)
        return self.Range(start, self.with_axes("Squeeze", size, [0]), step)

    def _type(self, name: str) -> TensorType:
        found = self._types.get(name)
        if not isinstance(found, TensorType):
            raise NotExpressibleError("the file does not give the tensor type of its values")
        return found


def is_default(attribute: Attribute, schema: Schema) -> bool:
    return any((a.name, a.value) == (attribute.name, attribute.value) for a in schema.defaults)


def _attribute(name: str, value: Any) -> Attribute:
    if isinstance(value, Attribute):
        return Attribute(name, value.kind, value.value)
    if isinstance(value, list):
        return Attribute(name, Kind.INTS, pack_ints(value))
    kinds = {int: Kind.INT, float: Kind.FLOAT, str: Kind.STRING, Tensor: Kind.TENSOR}
    return Attribute(name, kinds[type(value)], value)
