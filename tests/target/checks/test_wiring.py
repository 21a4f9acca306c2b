"""Wiring is a pure function, and gives the same however often it is done."""

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import (
    Attribute,
    Graph,
    Kind,
    Model,
    Node,
    Operation,
    SavedOptimization,
    Selection,
)
from ort_convert.graph.value_types import TensorType
from ort_convert.graph.walk import all_graphs
from ort_convert.target.checks.wiring import wire
from ort_convert.target.checks.wiring_faults import wiring_faults
from tests.support import rebuilt, tables

NEG = Operation("Neg", since_version=13)


def branching():
    def branch(name):
        return Attribute(name, Kind.GRAPH, Graph([Node(NEG, ["n"], [name])], outputs=[name]))

    choose = Operation("If", [branch("then_branch"), branch("else_branch")], since_version=16)
    nodes = [
        Node(NEG, ["x"], ["n"], index=9),
        Node(choose, ["c"], ["i"], index=9),
        Node(Operation("Op", domain="local", since_version=2), ["i", ""], ["y"], index=3),
    ]
    graph = Graph(nodes, ["x", "c"], ["y"], {"x": TensorType(FLOAT, (2,))})
    return Model(graph, {"": 17, "local": 2}, 8)


def test_plain_nodes_are_numbered_in_order_and_the_source_stays_plain():
    source = branching()
    wired = wire(source)
    assert [(node.number, node.index) for node in wired.graph.nodes] == [(0, 9), (1, 9), (2, 3)]
    assert wired.graph.nodes[1].implicit_inputs == ["n"]
    assert list(wiring_faults(wired)) == []
    assert source.opsets == {"": 17, "local": 2}
    assert {type(node) for graph in all_graphs(source.graph) for node in graph.nodes} == {Node}


def test_wiring_twice_gives_what_wiring_once_does():
    source = branching()
    once = rebuilt(wire(source))
    assert rebuilt(wire(source)) == rebuilt(wire(wire(source))) == once
    assert rebuilt(wire(tables(once))) == once


def test_numbers_and_saved_fusions_stay_and_a_new_node_gets_a_free_number():
    stored = wire(branching())
    stored.graph.nodes[0].number, stored.graph.max_node_index = 5, 8
    record = SavedOptimization("Optimizer", (5,), "act", Selection(0, 0, 0, 0, 0, 0), ())
    stored.graph.saved_optimizations = [record]
    stored.graph.nodes.insert(1, Node(NEG, ["n"], ["m"]))
    wired = wire(stored)
    assert [node.number for node in wired.graph.nodes] == [5, 8, 1, 2]
    assert (wired.graph.max_node_index, wired.graph.saved_optimizations) == (9, [record])
    assert list(wiring_faults(wired)) == []
    assert rebuilt(wire(wired)) == rebuilt(wired)
