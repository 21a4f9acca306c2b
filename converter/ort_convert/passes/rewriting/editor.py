"""What a rewrite asks of a graph, and the changes that it makes to one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ort_convert.graph.model import FIRST_IR_WITH_FREE_INITIALIZERS, Graph, Node, Operation, Tensor
from ort_convert.graph.value_types import Dimension, Shape, ValueType, shape_of
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.links import Links
from ort_convert.target.operators.contents import integers_of
from ort_convert.target.operators.typed_node import element_of

if TYPE_CHECKING:
    from typing import Self


class Editor(Links):
    """One graph of a draft: by default the main one, with an editor for each subgraph."""

    def __init__(
        self,
        draft: Draft,
        graph: Graph | None = None,
        outer: Self | None = None,
        owner: Node | None = None,
    ) -> None:
        self.draft = draft
        graph = graph or draft.model.graph
        has_fixed_inputs = not outer and draft.model.ir_version < FIRST_IR_WITH_FREE_INITIALIZERS
        self._overridable = set() if has_fixed_inputs else set(graph.inputs)
        super().__init__(graph, outer, owner)

    # ---- Values ----

    def element(self, name: str) -> int:
        """The value's element type, or 0 if the value is no tensor."""
        return element_of(self.types.get(name))

    def shape(self, name: str) -> Shape:
        """The value's shape, in which two symbols are equal only if the sizes surely are."""
        return shape_of(self.type(name))

    def rank(self, name: str) -> int | None:
        shape = self.shape(name)
        return None if shape is None else len(shape)

    def size(self, name: str, axis: int) -> Dimension:
        shape = self.shape(name)
        return shape[axis] if shape and -len(shape) <= axis < len(shape) else None

    def is_positive(self, size: Dimension) -> bool:
        return self.draft.shapes.is_positive(size)

    def constant(self, name: str) -> Tensor | None:
        """An initializer of this or an enclosing graph, unless the caller can override it."""
        if name in self.initializers:
            return None if name in self._overridable else self.initializers[name]
        return self.outer.constant(name) if self.outer and not self.defines(name) else None

    def integers(self, name: str) -> tuple[Dimension, ...] | None:
        """The flat contents of a small integer tensor, as far as they are known."""
        if tensor := self.constant(name):
            return integers_of(tensor)
        found = self.graph.integers.get(name)
        if found is None and self.outer and not self.defines(name):
            return self.outer.integers(name)
        return found

    # ---- Neighbours ----

    def sole_producer(self, name: str, *labels: str) -> Node | None:
        """The value's producer, if one node reads the value and none its other outputs."""
        node = self.producer(name, *labels)
        if node is None or self.use_count(name) != 1:
            return None
        return None if any(self.use_count(x) for x in node.outputs if x != name) else node

    def sole_consumer(self, name: str, *labels: str) -> Node | None:
        """The one node that reads the value, if the graph does not return it."""
        if self.use_count(name) != 1 or self.is_output(name):
            return None
        (node,) = self.consumers(name)
        return node if not labels or node.operation.label in labels else None

    # ---- Changes ----

    def fresh_value(self, stem: str, value_type: ValueType) -> str:
        name = self.draft.fresh_name(stem)
        self.types[name] = value_type
        return name

    def can_merge(self, old: str, new: str) -> bool:
        """Whether two names of one value can become one name."""
        if not self.is_output(old):
            return self.can_redirect(old, new)
        return bool(self.producer(new)) and not self.is_output(new) and self.can_redirect(new, old)

    def splice(self, nodes: Iterable[Node], results: Mapping[str, str], at: Node) -> None:
        """Put new nodes in, and let their results stand for old values, whose producers go.

        `results` maps each old name to its new value: to itself if a new node has taken that
        name, or to "" if nothing reads it.
        """
        replaced = dict.fromkeys(filter(None, map(self.producer, results)))
        for node in nodes:
            self.insert(node, at)
        aliases = {old: new for old, new in results.items() if new not in ("", old)}
        renamed: dict[str, str] = {}
        for old, new in aliases.items():
            new = renamed.get(new, new)
            if self._merge(old, new, at):
                renamed[new] = old
        for node in replaced:
            self.remove(node)
        for name in results:
            self.touched += self.consumers(name)
        self.drop_dead(name for node in replaced for name in node.inputs)

    def drop_dead(self, names: Iterable[str]) -> None:
        """Remove the producers of these values if nothing reads them, and so on backwards."""
        pending = list(names)
        while pending:
            node = self.producer(pending.pop())
            if node and not any(map(self.use_count, node.outputs)):
                pending += node.inputs
                pending += [name for inner in self.subgraphs(node) for name in inner.captures()]
                self.remove(node)

    def drop_unused_constants(self) -> None:
        graph = self.graph
        dense = [name for name in self.initializers if not self.use_count(name)]
        sparse = [s.name for s in graph.sparse_initializers if not self.use_count(s.name)]
        unused = {*dense, *sparse} - self._overridable
        for name in unused:
            self.initializers.pop(name, None)
        graph.sparse_initializers = [s for s in graph.sparse_initializers if s.name not in unused]
        graph.inputs = [name for name in graph.inputs if name not in unused]
        self._given -= unused

    def _merge(self, old: str, new: str, at: Node) -> bool:
        """Return whether the value has taken the old name, as it must to be an output."""
        if not self.use_count(old):
            return False
        if not self.can_merge(old, new):
            identity = self.draft.complete(Operation("Identity"))
            self.insert(Node(identity, [new], [old], index=at.index), at)
        elif self.is_output(old) and (node := self.producer(new)):
            self.set_outputs(node, [old if name == new else name for name in node.outputs])
            self.redirect(new, old)
            return True
        else:
            self.redirect(old, new)
        return False

    def _open(self, owner: Node) -> list[Self]:
        graphs = (attribute.value for attribute in owner.operation.subgraphs)
        return [self.__class__(self.draft, graph, self, owner) for graph in graphs]
