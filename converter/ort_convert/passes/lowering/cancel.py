"""Cancel casts between float types where the runtime would, after it has inserted its own."""

from ort_convert.graph.elements import BFLOAT16, BOOL, DOUBLE, ELEMENTS, FLOAT, FLOAT16
from ort_convert.graph.model import Node
from ort_convert.passes.rewriting.editor import Editor

FLOATS = {FLOAT16, FLOAT, DOUBLE}
INTEGERS = {BOOL, *(n for n, e in ELEMENTS.items() if "int" in e.name and e.bits >= 8)}


def cancel_casts(graph: Editor, inserted: list[Node]) -> None:
    """The order of visits decides which pairs meet: the model's casts first, then ours."""
    ours = set(inserted)
    own = [node for node in graph.nodes() if _is_cast(node) and node not in ours]
    for cast in sorted(own, key=lambda node: node.index) + inserted:
        if cast in graph:
            _cancel_followers(graph, cast, ours)


def _is_cast(node: Node) -> bool:
    return node.operation.label == "Cast"


def _cancel_followers(graph: Editor, cast: Node, inserted: set[Node]) -> None:
    (source,), (middle,) = cast.inputs, cast.outputs
    before, between = graph.element(source), graph.element(middle)
    if not {before, between} <= FLOATS:
        return
    followers = list(filter(_is_cast, graph.consumers(middle)))
    rounds = ELEMENTS[between].bits < ELEMENTS[before].bits and cast not in inserted
    if rounds and any(
        _shows_rounding(between, graph.element(node.outputs[0]), node in inserted)
        for node in followers
    ):
        return
    feeds_casts_only = 0 < len(followers) == graph.use_count(middle)
    for follower in followers:
        (result,) = follower.outputs
        if graph.element(result) != before or graph.is_output(result):
            continue
        if graph.is_captured(result):
            graph.set_inputs(follower, [source])  # The runtime leaves a no-op cast here too.
        else:
            graph.redirect(result, source)
            graph.remove(follower)
    if feeds_casts_only:
        kept = graph.consumers(middle)
        if not (rounds and any(graph.element(node.outputs[0]) == BOOL for node in kept)):
            graph.redirect(middle, source)
            graph.remove(cast)


def _shows_rounding(between: int, after: int, is_inserted: bool) -> bool:
    """Whether one of the model's casts leads to a type that holds more than `between`."""
    if after in INTEGERS:
        return ELEMENTS[after].bits >= ELEMENTS[between].bits
    if after not in FLOATS:
        return after != BFLOAT16 or between == FLOAT16
    return ELEMENTS[after].bits > ELEMENTS[between].bits and not is_inserted
