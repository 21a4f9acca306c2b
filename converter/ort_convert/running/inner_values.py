"""Run a model for its inner values, and with other values in their place."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ort_convert.errors import UnsupportedModelError
from ort_convert.graph.elements import BFLOAT16, STRING
from ort_convert.graph.model import Graph, Model, Node, Operation, OrtModel
from ort_convert.graph.value_types import TensorType
from ort_convert.graph.walk import all_graphs, defined_names, make_node_names_unique, renamed
from ort_convert.running.dataflow import DataFlow, durations
from ort_convert.running.measures import largest_difference
from ort_convert.running.noise import repeatable
from ort_convert.running.session import Session, Values
from ort_convert.target.checks.wiring import wire
from ort_convert.target.operators.catalogue import find_schema

FED = "ort_convert/fed/"  # The prefix of an input that stands in for an inner value.
MOST_TIES = 0.05  # If more durations than this share differ, near ties do not explain it.


class InnerValues:
    """The values of a draft's model or a wired one. The latest sessions serve the next sample."""

    def __init__(self, model: Model, name: str = "the model", **session_options: Any) -> None:
        self.model, self._name, self._options = model, name, session_options
        self.is_on_provider = bool(session_options.get("provider"))
        self.graph, self.flow = model.graph, DataFlow(model.graph)
        kinds = ((name, self.graph.types.get(name)) for name in self.flow.producers)
        # The element types of the computed values that the runtime can hand over as numbers.
        self.tensors = {
            name: kind.element
            for name, kind in kinds
            if isinstance(kind, TensorType) and kind.element in range(1, BFLOAT16)
            if kind.element != STRING
        }
        self._session = lru_cache(2)(self._new_session)
        self._inlined = lru_cache(1)(self._inline_branches)

    def run(self, feeds: Values, names: Iterable[str], fed: Mapping[str, Any] = {}) -> Values:
        """These values and the outputs. A node that reads a value in `fed` gets it from there."""
        session = self._session(tuple(dict.fromkeys([*self.graph.outputs, *names])), tuple(fed))
        return session.run(feeds | {FED + name: value for name, value in fed.items()})

    def session(self) -> Session:
        return self._session(tuple(self.graph.outputs), ())

    @cached_property
    def durations(self) -> list[str]:
        return [name for name in durations(self.model) if name in self.tensors]

    def run_in_step(self, source: "InnerValues", feeds: Values) -> Values:
        """The outputs, with the source's durations if only near ties were rounded the other way.

        One frame more shifts all that follows, and gives it other noise.
        """
        if names := [name for name in self.durations if name in source.durations]:
            theirs = source.run(feeds, names)
            with suppress(UnsupportedModelError):  # Durations of another shape do not fit.
                found = self.run(feeds, names, {name: theirs[name] for name in names})
                if all(_differ_by_ties(theirs[name], found[name]) for name in names):
                    return {name: found[name] for name in self.graph.outputs}
        return self.run(feeds, ())

    def without_ifs(self, feeds: Values) -> "InnerValues":
        """The model with each If replaced by the branch that these inputs take."""
        conditions = [node.inputs[0] for node in self.flow.nodes if node.operation.label == "If"]
        if not conditions or self.is_on_provider:  # There, an If also copies between devices.
            return self
        found = feeds if feeds.keys() >= set(conditions) else self.run(feeds, conditions)
        return self._inlined(frozenset(n for n in conditions if found[n])).without_ifs(feeds)

    def with_graph(self, graph: Graph) -> "InnerValues":
        model = copy(self.model)
        model.graph = graph
        return InnerValues(model, self._name, **self._options)

    def _new_session(self, outputs: tuple[str, ...], fed: tuple[str, ...]) -> Session:
        model, inputs = copy(self.model), {name: FED + name for name in fed}
        model.graph = graph = renamed(self.graph, lambda name: inputs.get(name, name))
        for node, original in zip(graph.nodes, self.graph.nodes, strict=True):
            node.outputs = original.outputs
        graph.inputs += inputs.values()
        graph.outputs = list(outputs)
        graph.types |= self.graph.types
        graph.types |= {inputs[name]: TensorType(self.tensors[name], None) for name in fed}
        make_node_names_unique(graph.nodes)
        for each in all_graphs(graph):
            each.name = each.name or "graph"  # ONNX demands a name.
        runnable = wire(model) if isinstance(model, OrtModel) else model
        return repeatable(runnable, self._name, **self._options)

    def _inline_branches(self, true_conditions: frozenset[str]) -> "InnerValues":
        graph = renamed(self.graph, str)
        schema = find_schema("", "Identity", self.model.opsets[""])
        assert schema
        identity = Operation("Identity", since_version=schema.since_version)
        for node in [node for node in graph.nodes if node.operation.label == "If"]:
            if self.flow.varying.isdisjoint(node.outputs):
                continue
            name = "then_branch" if node.inputs[0] in true_conditions else "else_branch"
            branch = _without_clashes(node.operation.get(name), graph, node.outputs[0])
            ends = zip(branch.outputs, node.outputs, strict=True)
            nodes = branch.nodes + [Node(identity, [x], [y], node.name) for x, y in ends if y]
            for each in nodes:
                each.index = node.index
            at = graph.nodes.index(node)
            graph.nodes[at : at + 1] = nodes
            graph.initializers += branch.initializers
            graph.sparse_initializers += branch.sparse_initializers
            graph.types = branch.types | graph.types
        return self.with_graph(graph)


def _differ_by_ties(expected: Any, actual: Any) -> bool:
    is_near = largest_difference(expected, actual) <= 1
    return is_near and np.sum(expected != actual) <= max(1, MOST_TIES * expected.size)


def _without_clashes(branch: Graph, outer: Graph, suffix: str) -> Graph:
    """The branches of different If nodes may use the same names."""
    clashing = defined_names(branch) & defined_names(outer) - {""}
    return renamed(branch, lambda name: f"{name}/{suffix}" if name in clashing else name)
