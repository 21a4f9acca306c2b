"""Cancel casts between float types where the runtime would, after it has inserted its own."""

from ort_convert.graph.elements import (
    BFLOAT16,
    BOOL,
    DOUBLE,
    ELEMENTS,
    FLOAT,
    FLOAT16,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
)
from ort_convert.graph.model import Graph, Node
from ort_convert.graph.value_types import TensorType
from ort_convert.graph.walk import captured_names, consumers_of

FLOATS = {FLOAT16, FLOAT, DOUBLE}
INTEGERS = {BOOL, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64}


def cancel_casts(graph: Graph, inserted: list[Node]) -> None:
    """The order of visits decides which pairs meet: the model's casts first, then ours."""
    canceller = _Canceller(graph, set(inserted))
    own = [node for node in graph.nodes if _is_cast(node) and node not in canceller.inserted]
    for cast in sorted(own, key=lambda node: node.index) + inserted:
        canceller.visit(cast)
    graph.nodes = [node for node in graph.nodes if node not in canceller.dropped]
    for node in canceller.dropped:
        del graph.types[node.outputs[0]]


def _is_cast(node: Node) -> bool:
    return node.operation.label == "Cast"


class _Canceller:
    def __init__(self, graph: Graph, inserted: set[Node]) -> None:
        self.inserted = inserted
        self.dropped: set[Node] = set()
        self._types = graph.types
        self._consumers = consumers_of(graph)
        self._outputs = set(graph.outputs)
        self._captured = {name for node in graph.nodes for name in captured_names(node.operation)}

    def visit(self, cast: Node) -> None:
        (source,), (middle,) = cast.inputs, cast.outputs
        before, between = self._element(source), self._element(middle)
        if cast in self.dropped or not {before, between} <= FLOATS:
            return
        followers = list(filter(_is_cast, self._consumers[middle]))
        rounds = ELEMENTS[between].bits < ELEMENTS[before].bits and cast not in self.inserted
        if rounds and any(self._shows_rounding(follower, between) for follower in followers):
            return
        feeds_casts_only = 0 < len(followers) == len(self._consumers[middle])
        for follower in followers:
            (result,) = follower.outputs
            if self._element(result) != before or result in self._outputs:
                continue
            if result in self._captured:
                # A subgraph reads the name, so a no-op cast stays.
                self._redirect(follower, middle, source)
            else:
                for consumer in list(self._consumers[result]):
                    self._redirect(consumer, result, source)
                self._drop(follower)
        if feeds_casts_only and middle not in self._outputs:
            kept = list(self._consumers[middle])
            if not (rounds and any(self._element(node.outputs[0]) == BOOL for node in kept)):
                for follower in kept:
                    self._redirect(follower, middle, source)
                self._drop(cast)

    def _shows_rounding(self, follower: Node, between: int) -> bool:
        """Whether one of the model's casts leads to a type that holds more than `between`."""
        after = self._element(follower.outputs[0])
        if after in INTEGERS:
            return ELEMENTS[after].bits >= ELEMENTS[between].bits
        if after not in FLOATS:
            return after != BFLOAT16 or between == FLOAT16
        return ELEMENTS[after].bits > ELEMENTS[between].bits and follower not in self.inserted

    def _element(self, name: str) -> int:
        found = self._types[name]
        return found.element if isinstance(found, TensorType) else 0

    def _redirect(self, consumer: Node, old: str, new: str) -> None:
        consumer.inputs = [new if name == old else name for name in consumer.inputs]
        self._consumers[old].remove(consumer)
        if consumer not in self._consumers[new]:
            self._consumers[new].append(consumer)

    def _drop(self, node: Node) -> None:
        self.dropped.add(node)
        self._consumers[node.inputs[0]].remove(node)
