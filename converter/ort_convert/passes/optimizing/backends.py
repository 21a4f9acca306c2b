"""Keep a rewrite from taking nodes away from a provider, or out of a reduced build's reach."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ort_convert.graph.elements import INT64
from ort_convert.graph.model import Graph, Node
from ort_convert.graph.value_types import shape_of
from ort_convert.graph.walk import names_read
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.emitter import Emitter
from ort_convert.passes.rewriting.reasons import Cause, NotExpressibleError
from ort_convert.target.facts import Provider
from ort_convert.target.operators.multiply_adds import RULES as COUNTED
from ort_convert.target.operators.typed_node import element_of
from ort_convert.target.target import Build, Target

MOST_FOLLOWED = 256  # The search for the nodes that a rewrite removes stops at so many.


class Backend(NamedTuple):
    """A provider or a reduced build, which runs only some nodes."""

    name: str
    takes: Callable[[Emitter, Sequence[Node]], Collection[Node]]
    cause: Cause  # What `--explain` reports when this backend refuses a node.
    is_strict: bool = False  # Whether it keeps its nodes even beside one that it refuses.


def provider_backend(provider: Provider, target: Target) -> Backend:
    from ort_convert.target.providers.placement import conditions_of, taken_of

    conditions = conditions_of(provider, target.release)

    def takes(g: Emitter, nodes: Sequence[Node]) -> Collection[Node]:
        if provider.is_gpu:  # The CPU's sums on sizes cost a GPU no wait.
            sizes = [n for n in nodes if _is_sizing(g, n)]
            return [*sizes, *taken(g, [node for node in nodes if node not in sizes])]
        return taken(g, nodes)

    def taken(g: Emitter, nodes: Sequence[Node]) -> Collection[Node]:
        listed = [node for node in nodes if node.operation.label in conditions.operators]
        if (g.graph.outer and not conditions.enters_subgraphs) or not listed:
            return ()
        makers = {x: maker for n in listed for x in n.inputs if (maker := g.graph.producer(x))}
        return taken_of(excerpt(g, listed), makers, conditions)

    cause = Cause.PROVIDER if target.provider else Cause.LEVEL
    return Backend(provider.name, takes, cause, bool(target.provider) and not provider.is_gpu)


def _is_sizing(g: Emitter, node: Node) -> bool:
    types = map(g.type_of, filter(None, (*node.inputs, *node.outputs)))
    return all(element_of(x) == INT64 and len(shape_of(x) or ()) < 2 for x in types)


def build_backend(build: Build) -> Backend:
    def takes(g: Emitter, nodes: Sequence[Node]) -> Collection[Node]:
        graph = excerpt(g, nodes)
        return [node for node in nodes if build.has(node, graph)]

    return Backend("the build", takes, Cause.BUILD)


def excerpt(g: Emitter, nodes: Sequence[Node]) -> Graph:
    """A small graph of these nodes, old or drafted, with the types and constants that they see."""
    names = dict.fromkeys(x for node in nodes for x in (*node.inputs, *node.outputs) if x)
    types = {name: found for name in names if (found := g.type_of(name))}
    return Graph(nodes, types=types, initializers=list(filter(None, map(g.constant_of, names))))


def check_exchange(
    g: Emitter, provider: Backend, gone: Sequence[Node], added: Sequence[Node]
) -> None:
    """Raise if the provider refuses an added node, and took one of those that are removed."""
    taken = provider.takes(g, added)
    # A node on constants lies between no two others, so it ends no partition.
    added = [n for n in added if not all(map(g.constant_of, filter(None, n.inputs)))]
    refused = next((node for node in added if node not in taken), None)
    if refused is None or not (lost := provider.takes(g, gone)):
        return
    # Where the provider refused a part before, a partition ends there anyway.
    has_work = any(node.operation.label in COUNTED for node in lost)
    if len(lost) == len(gone) or has_work or provider.is_strict:
        raise refusal(provider, refused)


def refusal(backend: Backend, node: Node) -> NotExpressibleError:
    reason = f"{backend.name} would not take the {node.operation.op_type}"
    return NotExpressibleError(reason, backend.cause)


def removed_nodes(graph: Editor, replaced: Collection[str], read: Collection[str]) -> list[Node]:
    """The producers of the replaced values, and the nodes that only served those producers."""
    gone = dict.fromkeys(filter(None, map(graph.producer, replaced)))
    pending = [name for node in gone for name in names_read(node)]
    while pending and len(gone) < MOST_FOLLOWED:
        node = graph.producer(pending.pop())
        if node is None or node in gone:
            continue
        if not any(_stays(graph, x, gone, read) for x in node.outputs):
            gone[node] = None
            pending += names_read(node)
    return list(gone)


def _stays(graph: Editor, name: str, gone: Collection[Node], read: Collection[str]) -> bool:
    if name in read or graph.is_output(name) or graph.use_count(name) > len(gone):
        return True
    return any(reader not in gone for reader in graph.consumers(name))
