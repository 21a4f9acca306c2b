"""Warn when optimising has made a file larger, and name the weights that did it."""

from collections import Counter
from collections.abc import Iterable

from ort_convert.errors import quote
from ort_convert.formats.storage.onnx_file import OnnxFile
from ort_convert.graph.model import Graph, Model, Tensor
from ort_convert.graph.streams.payloads import Payload, length_of
from ort_convert.graph.walk import all_graphs, own_tensors

TOLERATED_SHARE = 0.1
LEAST_GROWTH = 1024  # Fewer bytes than this are a few shapes and scales in a tiny model.
MOST_NAMED = 5


def growth_warnings(
    source: OnnxFile, source_size: int, result: Model, result_size: int, remedy: str
) -> list[str]:
    """`source_size` leaves out the side files, and `result_size` the supplement."""
    source_size += sum(file.path.stat().st_size for file in source.source_map.external)
    tolerated = source_size * TOLERATED_SHARE
    if result_size <= source_size + tolerated:
        return []
    bodies = [function.body for function in source.model.functions.values()]
    before, after = _stored([source.model.graph, *bodies]), _stored([result.graph])
    growth = sum(map(_length, after)) - sum(map(_length, before))
    if growth < max(LEAST_GROWTH, tolerated / 2):  # Mostly the tables grew.
        return []
    grown = sorted(_without_match(after, before), key=_length, reverse=True)
    named = [f"{quote(t.name)} ({_length(t):,} bytes)" for t in grown[:MOST_NAMED]]
    others = f" and {len(grown) - MOST_NAMED:,} more" * (len(grown) > MOST_NAMED)
    return [
        f"Optimising made the model {result_size / source_size - 1:.0%} larger than its source. "
        f"These weights are new or larger: {', '.join(named)}{others}. If size matters more than "
        f"speed, try {remedy}."
    ]


def _length(tensor: Tensor) -> int:
    return length_of(tensor.payload)


def _stored(roots: Iterable[Graph]) -> list[Tensor]:
    """One tensor for each payload, since tensors that share one take its room once."""
    found: dict[Payload, Tensor] = {}
    for graph in (graph for root in roots for graph in all_graphs(root)):
        for tensor in own_tensors(graph):
            found.setdefault(tensor.payload, tensor)
    return list(found.values())


def _without_match(after: list[Tensor], before: list[Tensor]) -> list[Tensor]:
    """The new weights, less those that took the place of an old one of the same size."""
    spare = Counter(map(_length, before))
    known = {(tensor.name, _length(tensor)) for tensor in before}
    unmatched = []
    for tensor in sorted(after, key=lambda t: (t.name, _length(t)) not in known):
        spare[_length(tensor)] -= 1
        if spare[_length(tensor)] < 0:
            unmatched.append(tensor)
    return unmatched
