"""The emitter of the lifting rules: standard operators only, and a record of what a rule read."""

from typing import Any

import numpy as np

from ort_convert.formats.onnx.numbers import unpack_ints
from ort_convert.graph.elements import DOUBLE, FLOAT, INT64
from ort_convert.graph.model import Attribute, Node, Tensor
from ort_convert.graph.streams.payloads import read_all
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.emitter import Emitter, NotExpressibleError
from ort_convert.target.operators.catalogue import Schema
from ort_convert.target.operators.misfits import sizes_differ
from ort_convert.target.operators.signatures import Signature


class Lifter(Emitter):
    def __init__(self, graph: Editor, node: Node) -> None:
        super().__init__(graph, node)
        self.considered: set[str] = set()  # The node's attributes that the rule has looked at.

    def admit(self, node: Node, schema: Schema, signature: Signature) -> None:
        self.require(schema.standard, f"opset {self.opset} has no {node.operation.op_type}")

    def require(self, condition: object, reason: str) -> None:
        """Give up unless the condition holds. The reason ends up in the user's message."""
        if not condition:
            raise NotExpressibleError(reason)

    # ---- The node that is being rewritten ----

    def attribute(self, name: str, default: Any = None) -> Any:
        self.considered.add(name)
        return self.node.operation.get(name, default)

    def attributes(self, *names: str) -> dict[str, Attribute]:
        """Return those of the named attributes that the node has, to pass to a new node."""
        self.considered.update(names)
        return {a.name: a for a in self.node.operation.attributes if a.name in names}

    def ignore(self, *names: str) -> None:
        """These attributes do not change the result, whatever their values."""
        self.considered.update(names)

    def wants(self, output: int) -> bool:
        return output < len(self.node.outputs) and bool(self.node.outputs[output])

    def output_element(self) -> int:
        return self.element(self.node.outputs[0])

    # ---- What kernels do ----

    def widen(self, x: str) -> str:
        """Kernels compute in float32 what they are given in half precision."""
        return x and self.cast(x, DOUBLE if self.element(x) == DOUBLE else FLOAT)

    def within(self, operand: str, x: str) -> str:
        """Keep an operand from broadcasting `x` to a larger shape, since no kernel does that."""
        inner, outer = self.shape(operand) if operand else None, self.shape(x)
        if inner is None or outer is None:
            return operand
        surplus = max(0, len(inner) - len(outer))
        room = [*[1] * surplus, *outer][len(outer) + surplus - len(inner) :]
        pairs = zip(inner, room, strict=True)
        fits = not any(limit == 1 and sizes_differ(size, 1) for size, limit in pairs)
        self.require(fits, "one of its inputs is larger than its result")
        return self.with_axes("Squeeze", operand, range(surplus)) if surplus else operand

    def choose(self, condition: str, value: float, otherwise: str) -> str:
        return self.Where(condition, self.like(value, otherwise), otherwise)

    def size(self, x: str, axis: int) -> str:
        """One dimension of a value, as a vector of one element."""
        return self.slice(self.Shape(x), 0, axis, axis + 1)

    def joined(self, *sizes: str) -> str:
        """Join sizes into one vector: a constant if they all are, so that inference reads it."""
        if not all(name in self.constants for name in sizes):
            return self.Concat(*sizes, axis=0)
        return self.ints(*unpack_ints(b"".join(read_all(self.constants[n].payload) for n in sizes)))

    def count_up(self, size: str) -> str:
        """Count 0, 1, 2 and so on, up to a size that `Lifter.size` gave."""
        if self.opset < 11:
            one = Tensor("", FLOAT, (1,), np.ones(1, "<f4").tobytes())
            return self.reshape(self.NonZero(self.ConstantOfShape(size, value=one)), -1)
        start, step = self.constant(0, INT64), self.constant(1, INT64)
        return self.Range(start, self.with_axes("Squeeze", size, [0]), step)
