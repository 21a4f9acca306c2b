"""Store equal constants once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable

from ort_convert.graph.elements import FLOAT16
from ort_convert.graph.model import Graph, Tensor
from ort_convert.graph.streams.payloads import Payload, Stream, head_of, read_all
from ort_convert.graph.walk import all_graphs
from ort_convert.passes.rewriting.editor import Editor

SMALL = 256  # A constant of up to so many bytes is read into memory.
HEAD = 256  # So many first bytes tell most weights apart.


def share_payloads(root: Graph) -> set[Payload]:
    """Give equal bytes one payload, which the file holds once. Return the shared payloads."""
    graphs = all_graphs(root)
    payloads = dict.fromkeys(tensor.payload for graph in graphs for tensor in graph.initializers)
    streams = [payload for payload in payloads if isinstance(payload, Stream)]
    groups = [[stream for stream in streams if stream.length > SMALL]]
    for tell_apart in (lambda stream: stream.length, lambda stream: head_of(stream, HEAD), _digest):
        groups = [part for group in groups for part in _split(group, tell_apart) if len(part) > 1]
    first: dict[Payload, Payload] = {other: group[0] for group in groups for other in group[1:]}
    # Rules read scales, axes and the like over and over.
    first |= {stream: read_all(stream) for stream in streams if stream.length <= SMALL}
    for graph in graphs:
        graph.initializers = [
            t._replace(payload=first.get(t.payload, t.payload)) for t in graph.initializers
        ]
    uses = Counter(tensor.payload for graph in graphs for tensor in graph.initializers)
    return {payload for payload, count in uses.items() if count > 1}


def widened_size(root: Graph) -> int:
    """The bytes of the constants, if float16 became float32."""
    tensors = (tensor for graph in all_graphs(root) for tensor in graph.initializers)
    sizes = {t.payload: t.expected_length * (2 if t.element == FLOAT16 else 1) for t in tensors}
    return sum(sizes.values())


def share_names(graph: Editor) -> None:
    """Let one initializer serve for all that equal it."""
    first: dict[Hashable, str] = {}
    for name in list(graph.initializers):
        tensor = graph.constant(name)
        if tensor and graph.use_count(name) and not graph.is_output(name):
            kept = first.setdefault(identity(tensor), name)
            if kept != name and graph.can_redirect(name, kept):
                graph.redirect(name, kept)


def identity(tensor: Tensor) -> Hashable:
    return tensor.element, tensor.dims, tensor.payload, tensor.strings


def _split(streams: list[Stream], key: Callable[[Stream], Hashable]) -> Iterable[list[Stream]]:
    parts = defaultdict(list)
    for stream in streams:
        parts[key(stream)].append(stream)
    return parts.values()


def _digest(stream: Stream) -> bytes:
    import hashlib

    digest = hashlib.sha256()
    for chunk in stream.chunks():
        digest.update(chunk)
    return digest.digest()
