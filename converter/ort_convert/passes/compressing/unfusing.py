"""Spell out the operators whose weights no integer product can reach inside them."""

from collections.abc import Callable
from contextlib import suppress

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node
from ort_convert.passes.compressing.uses import LEAST_MULTIPLIED
from ort_convert.passes.lifting.rewrite import lift_node
from ort_convert.passes.optimizing.matching import input_at
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.emitter import Emitter, NotExpressibleError

MOST_STEPS = 4  # Over more steps, a recurrent kernel repays expanding its weights.
LEAST_CELL = 1 << 17  # A layer with fewer weights expands them faster than its nodes would run.
PLAIN_ATTRIBUTES = {"direction": "forward", "input_forget": 0, "layout": 0}


def unfuse(draft: Draft, spells_steps: bool) -> None:
    root = Editor(draft)
    for graph in root.walk():
        for node in graph.nodes():
            with suppress(NotExpressibleError):
                if _hides_weights(graph, node):
                    lift_node(graph, node)
                elif spells_steps and _is_streaming(graph, node):
                    _spell_steps(Emitter(graph, node), node)
    root.finish()


def _hides_weights(graph: Editor, node: Node) -> bool:
    if node.operation.label == "com.microsoft.Attention":
        weights = graph.constant(node.inputs[1])
        return weights is not None and weights.element_count >= LEAST_MULTIPLIED
    return node.operation.label == "com.microsoft.EmbedLayerNormalization"


def _is_streaming(graph: Editor, node: Node) -> bool:
    """Whether the node is a plain and large LSTM or GRU that takes a few steps in each run."""
    if node.operation.label not in ("LSTM", "GRU") or graph.element(node.inputs[0]) != FLOAT:
        return False
    others = ("hidden_size", "linear_before_reset")
    attributes = (a for a in node.operation.attributes if a.name not in others)
    is_plain = all(PLAIN_ATTRIBUTES.get(a.name) == a.value for a in attributes)
    weights = [graph.constant(name) for name in node.inputs[1:3]]
    return (
        is_plain
        and not (input_at(node, 4) or input_at(node, 7))
        and bool(input_at(node, 5))
        and graph.size(node.inputs[0], 0) in range(1, MOST_STEPS + 1)
        and all(weights)
        and sum(tensor.element_count for tensor in weights if tensor) >= LEAST_CELL
    )


def _spell_steps(g: Emitter, node: Node) -> None:
    """Each step's values keep their first axis of size 1, which the states have too."""
    x, h, cell = node.inputs[0], node.inputs[5], input_at(node, 6)
    size, steps = node.operation.get("hidden_size"), int(g.graph.size(x, 0) or 0)
    w, r = (g.with_axes("Squeeze", name, [0]) for name in node.inputs[1:3])
    is_lstm = node.operation.label == "LSTM"
    count = size * (3 + is_lstm)
    biases = g.reshape(node.inputs[3], -1) if input_at(node, 3) else g.constant([0] * 2 * count)
    first, second = g.slice(biases, 0, 0, count), g.slice(biases, 0, count)

    def part(name: str, start: int, end: int, axis: int = 2) -> str:
        return g.slice(name, axis, start * size, end * size)

    def layer(matrix: str, bias: str) -> Callable[[str], str]:
        turned = g.Transpose(matrix, perm=[1, 0])
        return lambda rows: g.Add(g.MatMul(rows, turned), bias)

    both = layer(g.Concat(w, r, axis=1), g.Add(first, second))
    of_input, of_state = layer(w, first), layer(r, second)
    gates_of_state = layer(part(r, 0, 2, 0), part(second, 0, 2, 0))
    news_of_state = layer(part(r, 2, 3, 0), part(second, 2, 3, 0))
    results = []
    for step in range(steps):
        now = g.slice(x, 0, step, step + 1)
        if is_lstm:
            sums = both(g.Concat(now, h, axis=2))
            gates = g.Sigmoid(sums)
            added = g.Mul(part(gates, 0, 1), g.Tanh(part(sums, 3, 4)))
            cell = g.Add(g.Mul(part(gates, 2, 3), cell), added) if cell else added
            h = g.Mul(part(gates, 1, 2), g.Tanh(cell))
        else:
            is_late = node.operation.get("linear_before_reset")
            sums, kept = of_input(now), of_state(h) if is_late else gates_of_state(h)
            gates = g.Sigmoid(g.Add(part(sums, 0, 2), part(kept, 0, 2)))
            reset = part(gates, 1, 2)
            recalled = g.Mul(reset, part(kept, 2, 3)) if is_late else news_of_state(g.Mul(reset, h))
            news = g.Tanh(g.Add(part(sums, 2, 3), recalled))
            h = g.Add(news, g.Mul(part(gates, 0, 1), g.Sub(h, news)))
        results.append(h)
    g.replace(g.with_axes("Unsqueeze", g.Concat(*results, axis=0), [1]), h, cell)
