"""The producer and the consumers of each value, kept current while nodes come and go."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ort_convert.graph.model import Graph, Node, Operation, Tensor
from ort_convert.graph.value_types import ValueType

FEW_INPUTS = 64  # A node with more inputs needs care, to avoid quadratic time.

if TYPE_CHECKING:
    from typing import Self


class Links:
    """An index for changing a graph. The graph's own lists are current only after `finish`.

    A node counts as a consumer of the values that its subgraphs capture.
    """

    def __init__(self, graph: Graph, outer: Self | None = None, owner: Node | None = None) -> None:
        self.graph = graph
        self.types = graph.types
        self.outer: Self | None = outer
        self.owner = owner
        self.initializers = {tensor.name: tensor for tensor in graph.initializers}
        self.touched: list[Node] = []  # Nodes whose surroundings changed, for a worklist.
        self.removed: list[int] = []  # The source indices of the nodes that were removed.
        self._given = {*graph.inputs, *(sparse.name for sparse in graph.sparse_initializers)}
        self._outputs = set(graph.outputs)
        self._producers = {name: node for node in graph.nodes for name in node.outputs if name}
        self._consumers: dict[str, dict[Node, int]] = {}
        self._captured: dict[str, None] = {}
        self._places: dict[Node, tuple[list[str], dict[str, list[int]]]] = {}
        self._inner: dict[Node, list[Any]] = {}  # The editors of each node's subgraphs.
        self._head = Node(Operation(""), (), ())  # A sentinel that closes the ring of nodes.
        ring = [self._head, *graph.nodes]
        self._next = dict(zip(ring, [*graph.nodes, self._head], strict=True))
        self._previous = {after: before for before, after in self._next.items()}
        for node in graph.nodes:
            self._link(node)

    # ---- Questions ----

    def __contains__(self, node: Node) -> bool:
        return node in self._next

    def nodes(self) -> list[Node]:
        nodes, node = [], self._next[self._head]
        while node is not self._head:
            nodes.append(node)
            node = self._next[node]
        return nodes

    def subgraphs(self, node: Node) -> list[Self]:
        return self._inner.get(node, [])

    def walk(self) -> Iterator[Self]:
        """This graph, then those inside it."""
        yield self
        for editors in list(self._inner.values()):
            for editor in editors:
                yield from editor.walk()

    def type(self, name: str) -> ValueType | None:
        """The value's inferred type, also where `types` has to keep the declared one."""
        found = self.graph.inner_types.get(name) or self.types.get(name)
        return found or (self.outer.type(name) if self.outer else None)

    def defines(self, name: str) -> bool:
        return name in self._producers or name in self.initializers or name in self._given

    def producer(self, name: str, *labels: str) -> Node | None:
        """The node of this graph that makes the value, if it is one of these operators."""
        node = self._producers.get(name)
        return node if node and (not labels or node.operation.label in labels) else None

    def consumers(self, name: str) -> list[Node]:
        return list(self._consumers.get(name, ()))

    def is_output(self, name: str) -> bool:
        return name in self._outputs

    def use_count(self, name: str) -> int:
        """How many nodes read the value, plus one if the graph returns it."""
        return len(self._consumers.get(name, ())) + (name in self._outputs)

    def is_captured(self, name: str) -> bool:
        return next(self._capturing(name), None) is not None

    # ---- Changes ----

    def insert(self, node: Node, before: Node) -> None:
        previous = self._previous[before]
        self._next[previous] = self._previous[before] = node
        self._previous[node], self._next[node] = previous, before
        self._producers.update((name, node) for name in node.outputs if name)
        self._link(node)
        self.touched.append(node)

    def following(self, node: Node) -> Node:
        """The next node, which `insert` takes to put something behind this one."""
        return self._next[node]

    def remove(self, node: Node) -> None:
        """Take a node out. The caller must define anew any of its outputs that are still read."""
        previous, following = self._previous.pop(node), self._next.pop(node)
        self._next[previous], self._previous[following] = following, previous
        self.removed.append(node.index)
        self._unread(node, node.inputs)
        for inner in self._inner.pop(node, ()):
            self._unread(node, inner.captures())
        for name in node.outputs:
            if self._producers.get(name) is node:
                del self._producers[name]

    def set_inputs(self, node: Node, inputs: Sequence[str]) -> None:
        self._read(node, inputs)
        self._unread(node, node.inputs)
        node.inputs = inputs
        self.touched.append(node)

    def set_outputs(self, node: Node, outputs: Sequence[str]) -> None:
        for name in node.outputs:
            self._producers.pop(name, None)
        self._producers.update((name, node) for name in outputs if name)
        node.outputs = outputs

    def add_initializer(self, tensor: Tensor) -> None:
        self.initializers[tensor.name] = tensor
        if not self.is_output(tensor.name):  # An output keeps its declaration.
            self.types[tensor.name] = tensor.type

    def can_redirect(self, old: str, new: str) -> bool:
        """Whether no subgraph that reads `old` has a value of its own named `new`."""
        inner = self._capturing(old)
        return all(not graph.defines(new) and graph.can_redirect(old, new) for graph in inner)

    def redirect(self, old: str, new: str) -> None:
        """Make every node, at any depth, read `new` in place of `old`."""
        for inner in list(self._capturing(old)):
            inner.redirect(old, new)
        for node in self.consumers(old):
            count = self._rename_input(node, old, new)
            self._read(node, [new] * count)
            self._unread(node, [old] * count)
            self.touched.append(node)

    def captures(self) -> list[str]:
        return list(self._captured)

    def finish(self) -> None:
        """Write nodes, initializers and types back, here and in subgraphs."""
        for editor in self.walk():
            graph, read = editor.graph, editor._consumers
            graph.nodes, graph.initializers = editor.nodes(), list(editor.initializers.values())
            for name in [n for n in graph.types if n not in read and not editor.defines(n)]:
                del graph.types[name]

    # ---- Bookkeeping ----

    def _open(self, owner: Node) -> list[Self]:
        raise NotImplementedError

    def _link(self, node: Node) -> None:
        self._read(node, node.inputs)
        if node.operation.subgraphs:
            self._inner[node] = self._open(node)

    def _rename_input(self, node: Node, old: str, new: str) -> int:
        """Return how many inputs changed. An index keeps this fast on a long Concat."""
        inputs, places = self._places.get(node, ([], {}))
        if inputs is not node.inputs:
            node.inputs = inputs = list(node.inputs)
            places = {}
            for place, name in enumerate(inputs):
                places.setdefault(name, []).append(place)
            if len(inputs) > FEW_INPUTS:
                self._places[node] = inputs, places
        moved = places.pop(old, [])
        for place in moved:
            inputs[place] = new
        places.setdefault(new, []).extend(moved)
        return len(moved)

    def _capturing(self, name: str) -> Iterator[Self]:
        for node in self._consumers.get(name, ()) if self._inner else ():
            for inner in self._inner.get(node, ()):
                if name in inner._captured:
                    yield inner

    def _read(self, node: Node, names: Iterable[str]) -> None:
        for name in filter(None, names):
            readers = self._consumers.get(name)
            if readers is None:
                readers = self._consumers[name] = {}
                if self.outer and self.owner and not self.defines(name):
                    self._captured[name] = None
                    self.outer._read(self.owner, [name])
                    if found := self.outer.type(name):
                        self.types.setdefault(name, found)
            readers[node] = readers.get(node, 0) + 1

    def _unread(self, node: Node, names: Iterable[str]) -> None:
        for name in filter(None, names):
            readers = self._consumers[name]
            readers[node] -= 1
            if readers[node]:
                continue
            del readers[node]
            if len(readers) < 2:  # The value may be free to fuse now, or dead.
                self.touched += readers
                if name in self._producers:
                    self.touched.append(self._producers[name])
            if not readers:
                del self._consumers[name]
                if self.outer and self.owner and name in self._captured:
                    del self._captured[name]
                    self.outer._unread(self.owner, [name])
