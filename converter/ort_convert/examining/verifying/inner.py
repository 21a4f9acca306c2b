"""Run a model for its inner values, and with other values in their place."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import cached_property, lru_cache
from typing import Any

from ort_convert.examining.verifying.exact import made_exact
from ort_convert.examining.verifying.feeds import Feeds
from ort_convert.examining.verifying.flow import Flow
from ort_convert.examining.verifying.running import Run
from ort_convert.graph.elements import BFLOAT16, STRING
from ort_convert.graph.model import Graph, Model, Node, Operation
from ort_convert.graph.value_types import TensorType
from ort_convert.graph.walk import all_graphs, defined_names, make_node_names_unique, renamed
from ort_convert.target.operators.catalogue import find_schema

FED = "ort_convert/fed/"


class Inner:
    """A model whose values all have types. Its latest sessions are kept for the next sample."""

    def __init__(self, model: Model, load: Callable[[Model], Run]) -> None:
        self.model, self._load = model, load
        self.graph, self.flow = model.graph, Flow(model.graph)
        kinds = ((name, self.graph.types.get(name)) for name in self.flow.makers)
        # The element types of the computed values that the runtime can hand over as numbers.
        self.tensors = {
            name: kind.element
            for name, kind in kinds
            if isinstance(kind, TensorType) and kind.element in range(1, BFLOAT16)
            if kind.element != STRING
        }
        self._session = lru_cache(2)(self._new_session)
        self._taking = lru_cache(1)(self._with_branches)

    def values(
        self, feeds: Feeds, names: Iterable[str], fed: Mapping[str, Any] = {}
    ) -> dict[str, Any]:
        """These values and the outputs. A node that reads a value in `fed` gets it from there."""
        run = self._session(tuple(dict.fromkeys([*self.graph.outputs, *names])), tuple(fed))
        return run(feeds | {FED + name: value for name, value in fed.items()}, None)

    def along(self, feeds: Feeds) -> "Inner":
        """The model with each If replaced by the branch that these inputs take."""
        conditions = [node.inputs[0] for node in self.flow.nodes if node.operation.label == "If"]
        if not conditions:
            return self
        found = feeds if feeds.keys() >= set(conditions) else self.values(feeds, conditions)
        return self._taking(frozenset(name for name in conditions if found[name])).along(feeds)

    @cached_property
    def exact(self) -> "Inner":
        return Inner(self._model_of(made_exact(self.graph)), self._load)

    def _model_of(self, graph: Graph) -> Model:
        model = copy(self.model)
        model.graph = graph
        return model

    def _new_session(self, outputs: tuple[str, ...], fed: tuple[str, ...]) -> Run:
        cuts = {name: FED + name for name in fed}
        graph = renamed(self.graph, lambda name: cuts.get(name, name))
        for node, original in zip(graph.nodes, self.graph.nodes, strict=True):
            node.outputs = original.outputs
        graph.inputs += cuts.values()
        graph.outputs = list(outputs)
        graph.types |= self.graph.types
        graph.types |= {cuts[name]: TensorType(self.tensors[name], None) for name in fed}
        make_node_names_unique(graph.nodes)
        for each in all_graphs(graph):
            each.name = each.name or "graph"  # ONNX demands a name.
        return self._load(self._model_of(graph))

    def _with_branches(self, true_conditions: frozenset[str]) -> "Inner":
        graph = renamed(self.graph, str)
        schema = find_schema("", "Identity", self.model.opsets[""])
        assert schema
        identity = Operation("Identity", since_version=schema.since_version)
        for node in [node for node in graph.nodes if node.operation.label == "If"]:
            if self.flow.varying.isdisjoint(node.outputs):
                continue
            name = "then_branch" if node.inputs[0] in true_conditions else "else_branch"
            branch = _apart(node.operation.get(name), defined_names(graph), node.outputs[0])
            ends = zip(branch.outputs, node.outputs, strict=True)
            nodes = branch.nodes + [Node(identity, [x], [y], node.name) for x, y in ends if y]
            for each in nodes:
                each.index = node.index
            at = graph.nodes.index(node)
            graph.nodes[at : at + 1] = nodes
            graph.initializers += branch.initializers
            graph.sparse_initializers += branch.sparse_initializers
            graph.types = branch.types | graph.types
        return Inner(self._model_of(graph), self._load)


def _apart(branch: Graph, taken: set[str], suffix: str) -> Graph:
    """The branches of different If nodes may use the same names."""
    clashing = defined_names(branch) & taken - {""}
    return renamed(branch, lambda name: f"{name}/{suffix}" if name in clashing else name)
