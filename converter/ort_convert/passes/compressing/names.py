"""What the user calls a weight: its names in the source, and those of the nodes that read it."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from ort_convert.graph.model import Model
from ort_convert.graph.streams.origins import Derived, Held
from ort_convert.graph.streams.payloads import Payload, length_of
from ort_convert.graph.walk import all_graphs
from ort_convert.passes.optimizing.sharing import share_payloads


class SourceNames(NamedTuple):
    weights: list[str]
    layers: list[str]  # A node with no name goes by its output.
    modules: list[str]  # The paths of the PyTorch modules around those nodes, outermost first.

    def weight(self, otherwise: str) -> str:
        return self.weights[0] if self.weights else otherwise

    @property
    def readers(self) -> tuple[str, ...]:
        """The layers, and the innermost module around them."""
        return (*self.layers, *self.modules[-1:])


class Names:
    """The names of each weight, noted before the optimiser renames anything."""

    def __init__(self, model: Model) -> None:
        share_payloads(model.graph)
        self._known: dict[Payload, SourceNames] = defaultdict(lambda: SourceNames([], [], []))
        self._filters: set[Payload] = set()
        made_of: dict[str, Payload] = {}
        for graph in all_graphs(model.graph):
            for tensor in graph.initializers:
                made_of[tensor.name] = tensor.payload
                self._known[tensor.payload].weights.append(tensor.name)
            for node in graph.nodes:
                read = [made_of[name] for name in node.inputs if name in made_of]
                # The last scope is the node itself.
                scopes = re.findall("'([^', ]+)'", model.scopes.get(node.outputs[0], ""))[:-1]
                for payload in read:
                    self._known[payload].layers.append(node.name or node.outputs[0])
                    self._known[payload].modules.extend(scopes)
                self._filters.update(read if node.operation.op_type.endswith("Conv") else ())
                if read and all(name in made_of for name in node.inputs if name):
                    made_of |= dict.fromkeys(node.outputs, max(read, key=length_of))

    def of(self, payload: Payload) -> SourceNames:
        """The names of the weights that the payload was made from, the largest first."""
        sources = sorted(
            dict.fromkeys(made_from(payload, self._known)), key=length_of, reverse=True
        )
        found = [self._known[source] for source in sources]
        return SourceNames(
            *(list(dict.fromkeys(x for known in found for x in known[at])) for at in range(3))
        )

    def was_filter(self, payload: Payload) -> bool:
        """Whether a convolution reads it in the source, whatever reads it now."""
        return not self._filters.isdisjoint(made_from(payload, self._known))

    def is_among(self, payload: Payload, names: set[str]) -> bool:
        return not all(map(names.isdisjoint, self.of(payload)))

    def matching(self, pattern: str) -> set[str]:
        """The names that the pattern matches as a whole, or else the names that contain it."""
        names = {name for known in self._known.values() for part in known for name in part}
        if pattern in names:
            return {pattern}
        return _matches(names, pattern) or _matches(names, f"*{pattern}*")


def _matches(names: Iterable[str], pattern: str) -> set[str]:
    return {name for name in names if fnmatchcase(name, pattern)}


def made_from(payload: Payload, known: Container[Payload]) -> Iterator[Payload]:
    """The nearest known payloads from which the optimiser has made this one."""
    if payload in known:
        yield payload
    elif isinstance(payload, Derived | Held):
        for source in payload.sources:
            yield from made_from(source, known)
