"""Count what a model's functions expand to, before any is expanded."""

from collections import Counter

from ort_convert.errors import LimitError
from ort_convert.graph.model import FunctionKey, Graph, OnnxModel
from ort_convert.graph.walk import all_nodes
from ort_convert.target.checks.limits import MAX_NODES

MAX_CALL_DEPTH = 64
MAX_CALLS = 4 * MAX_NODES


def check_expansion(model: OnnxModel) -> None:
    known: dict[FunctionKey, tuple[int, int]] = {}

    def expanded(body: Graph, depth: int) -> tuple[int, int]:
        """Count the nodes that a body becomes, and the calls on the way."""
        operations = Counter(node.operation for node in all_nodes(body))
        nodes = calls = 0
        for operation, uses in operations.items():
            key = (operation.domain, operation.op_type, operation.overload)
            if key in model.functions and key not in known and depth <= MAX_CALL_DEPTH:
                known[key] = (0, 0)  # Inlining refuses a function that calls itself.
                known[key] = expanded(model.functions[key].body, depth + 1)
            inner_nodes, inner_calls = known.get(key, (1, 0))
            nodes += uses * inner_nodes
            calls += uses * (inner_calls + (key in known))
        return nodes, calls

    if model.functions:
        check_counts(*expanded(model.graph, 0))


def check_counts(nodes: int, calls: int, qualifier: str = "") -> None:
    for count, most, noun in ((nodes, MAX_NODES, "nodes"), (calls, MAX_CALLS, "calls")):
        if count > most:
            raise LimitError(
                f"the functions expand to {qualifier}{count:,} {noun}, and the limit is {most:,}. "
                "Split the model, or roll repeats into a Loop."
            )
