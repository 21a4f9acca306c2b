"""The execution graph as Graphviz DOT: nodes in running order, subgraphs as clusters."""

from collections import ChainMap
from collections.abc import Mapping
from itertools import count

from ort_convert.errors import printable
from ort_convert.graph.model import Graph, Node
from ort_convert.graph.value_types import ValueType, describe_type
from ort_convert.graph.walk import outer_names, sorted_nodes

LONGEST_LINE = 120
COLOURS = ("lightblue", "palegreen", "gold", "plum", "lightsalmon", "aquamarine", "pink", "tan")


def to_dot(graph: Graph, partitions: Mapping[Node, int] | None = None) -> str:
    """A node that has the number of a partition is coloured by it."""
    drawing = _Drawing(partitions or {})
    drawing.add(graph, ChainMap(), "  ")
    return "\n".join(
        ["digraph model {", "  node [shape=box];", *drawing.lines, *drawing.edges, "}"]
    )


def _label(*lines: str) -> str:
    """Graphviz reads backslash sequences and HTML entities even in a quoted string."""
    shown = (printable(line[:LONGEST_LINE]) for line in lines if line)
    escaped = (s.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for s in shown)
    return 'label="' + "\\n".join(escaped) + '"'


class _Drawing:
    """Identifiers are our own numbers, so names from the model appear in labels only."""

    def __init__(self, partitions: Mapping[Node, int]) -> None:
        self._partitions = partitions
        self.lines: list[str] = []
        self.edges: list[str] = []  # Edges come last: one inside a cluster pulls its ends in.
        self._numbers = count()

    def add(self, graph: Graph, outer: ChainMap[str, str], indent: str) -> list[str]:
        """Draw a graph, and return the identifiers of its outputs."""
        constants = set(graph.constant_names)
        producers = outer.new_child(dict.fromkeys(constants, ""))
        for name in graph.inputs:
            if name not in constants:
                producers[name] = self._add_port(indent, "input", name, graph.types.get(name))
        ordered = sorted_nodes(graph, outer_names(graph), "", lambda problem: None)
        on_cycle = set(graph.nodes).difference(ordered)
        drawn = []
        for node in ordered + [node for node in graph.nodes if node in on_cycle]:
            results = []
            for attribute in node.operation.subgraphs:
                self.lines.append(f"{indent}subgraph cluster_{next(self._numbers)} {{")
                self.lines.append(
                    f"{indent}  {_label(node.name or node.operation.label, attribute.name)};"
                )
                results += self.add(attribute.value, producers, indent + "  ")
                self.lines.append(f"{indent}}}")
            identifier = f"node_{next(self._numbers)}"
            self.lines.append(f"{indent}{identifier} [{self._attributes(node)}];")
            self.edges += [f"  {result} -> {identifier} [style=dashed];" for result in results]
            producers.update(dict.fromkeys(filter(None, node.outputs), identifier))
            drawn += [(name, identifier) for name in dict.fromkeys(node.inputs)]
        outputs = [
            self._add_port(indent, "output", name, graph.types.get(name)) for name in graph.outputs
        ]
        for name, reader in [*drawn, *zip(graph.outputs, outputs, strict=True)]:
            if producers.get(name):
                self.edges.append(f"  {producers[name]} -> {reader} [{_label(name)}];")
        return outputs

    def _attributes(self, node: Node) -> str:
        if (number := self._partitions.get(node)) is None:
            return _label(node.operation.label, node.name)
        label = _label(node.operation.label, node.name, f"partition {number}")
        return f"{label}, style=filled, fillcolor={COLOURS[(number - 1) % len(COLOURS)]}"

    def _add_port(self, indent: str, role: str, name: str, value_type: ValueType | None) -> str:
        identifier = f"{role}_{next(self._numbers)}"
        label = _label(name, describe_type(value_type) if value_type else "")
        self.lines.append(f"{indent}{identifier} [shape=ellipse, {label}];")
        return identifier
