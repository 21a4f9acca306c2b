"""Keep a rewrite from taking nodes away from a provider, or out of a reduced build's reach."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

from ort_convert.graph.model import Graph, Node
from ort_convert.graph.walk import names_read
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.emitter import Emitter
from ort_convert.passes.rewriting.reasons import Cause, NotExpressibleError
from ort_convert.target.operators.multiply_adds import RULES as COUNTED
from ort_convert.target.operators.releases import Releases
from ort_convert.target.target import PROVIDERS, Build, Target

MOST_FOLLOWED = 256  # Nodes that go with those that a rule replaces.


class Taker(NamedTuple):
    name: str
    takes: Callable[[Emitter, Sequence[Node]], Collection[Node]]
    cause: Cause
    is_named: bool = True  # If not, the file is for whichever provider the app has.


def providers_of(target: Target, is_for_any: bool) -> list[Taker]:
    names = [target.provider] if target.provider else PROVIDERS * is_for_any
    return [_provider(name, target.release, bool(target.provider)) for name in names]


@cache
def _provider(name: str, release: Releases, is_named: bool) -> Taker:
    from ort_convert.target.providers.asking import taken_of
    from ort_convert.target.providers.placement import provider_named

    provider = provider_named(name, release)

    def takes(g: Emitter, nodes: Sequence[Node]) -> Collection[Node]:
        listed = [node for node in nodes if node.operation.label in provider.operators]
        if g.graph.outer or not listed:
            return ()
        makers = {x: maker for n in listed for x in n.inputs if (maker := g.graph.producer(x))}
        return taken_of(excerpt(g, listed), makers, provider)

    return Taker(name, takes, Cause.PROVIDER, is_named)


def build_of(build: Build) -> Taker:
    def takes(g: Emitter, nodes: Sequence[Node]) -> Collection[Node]:
        graph = excerpt(g, nodes)
        return [node for node in nodes if build.has(node, graph)]

    return Taker("the build", takes, Cause.BUILD)


def excerpt(g: Emitter, nodes: Sequence[Node]) -> Graph:
    """Nodes of the graph or of a draft, with the types and constants that they see."""
    names = dict.fromkeys(x for node in nodes for x in (*node.inputs, *node.outputs) if x)
    types = {name: found for name in names if (found := g.type_of(name))}
    return Graph(nodes, types=types, initializers=list(filter(None, map(g.constant_of, names))))


def check_exchange(g: Emitter, taker: Taker, gone: Sequence[Node], added: Sequence[Node]) -> None:
    """Raise if what is added is refused where what goes was taken."""
    taken = taker.takes(g, added)
    if taker.cause is Cause.PROVIDER:  # A node on constants lies between no two others.
        added = [n for n in added if not all(map(g.constant_of, filter(None, n.inputs)))]
    refused = next((node for node in added if node not in taken), None)
    if refused is None or not (lost := taker.takes(g, gone)):
        return
    # Where a part was refused before, a partition ends there anyway, and a kernel is missing.
    is_mixed = len(lost) < len(gone)
    has_work = any(node.operation.label in COUNTED for node in lost)
    if not (is_mixed and (taker.cause is Cause.BUILD or not (taker.is_named or has_work))):
        raise refusal(taker, refused)


def refusal(taker: Taker, node: Node) -> NotExpressibleError:
    cause = taker.cause if taker.is_named else Cause.LEVEL
    return NotExpressibleError(f"{taker.name} would not take the {node.operation.op_type}", cause)


def going(graph: Editor, replaced: Collection[str], read: Collection[str]) -> list[Node]:
    """The makers of the replaced values, and the nodes that only served those."""
    gone = dict.fromkeys(filter(None, map(graph.producer, replaced)))
    pending = [name for node in gone for name in names_read(node)]
    while pending and len(gone) < MOST_FOLLOWED:
        node = graph.producer(pending.pop())
        if (
            node
            and node not in gone
            and not any(_stays(graph, x, gone, read) for x in node.outputs)
        ):
            gone[node] = None
            pending += names_read(node)
    return list(gone)


def _stays(graph: Editor, name: str, gone: Collection[Node], read: Collection[str]) -> bool:
    if name in read or graph.is_output(name) or graph.use_count(name) > len(gone):
        return True
    return any(reader not in gone for reader in graph.consumers(name))
