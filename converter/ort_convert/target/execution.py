"""The order in which the runtime runs a graph's nodes, and the buffers that it holds meanwhile."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from math import prod

from ort_convert.graph.elements import ELEMENTS
from ort_convert.graph.model import Node
from ort_convert.graph.value_types import TensorType, ValueType
from ort_convert.graph.walk import names_read
from ort_convert.target.operators.labels import by_label

VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# The input that a kernel overwrites, if nothing reads it later.
OVERWRITTEN = by_label(
    {
        "BatchNormalization Cast Clip Elu HardSigmoid LeakyRelu LogSoftmax Relu Sigmoid Softmax "
        "Softplus Tanh Trilu": 0,
        "ms.FusedConv": 3,
    }
)
Sources = Mapping[Node, Sequence[Node]]  # For each node, the nodes whose results it reads.


def sources_of(nodes: Sequence[Node]) -> Sources:
    producers = {name: node for node in nodes for name in node.outputs if name}
    return {node: [producers[x] for x in names_read(node) if x in producers] for node in nodes}


def running_order(nodes: Sequence[Node], sources: Sources) -> list[Node]:
    """GraphViewer searches depth first from the leaves, and takes the last-listed node first."""
    place = {node: number for number, node in enumerate(nodes)}
    inner = set().union(*sources.values())
    stack, entered = [node for node in nodes if node not in inner], set()
    order: dict[Node, None] = {}
    while stack:
        if (node := stack[-1]) in entered:
            order[stack.pop()] = None
        else:
            entered.add(node)
            stack += sorted(sources[node], key=place.__getitem__)
    return list(order)


def buffers(
    order: Sequence[Node], outputs: Sequence[str], stored: Mapping[str, ValueType]
) -> Iterator[tuple[list[str], list[str]]]:
    """For each node, the buffers that are allocated before it and those that are freed after it.

    A buffer goes by the name of its first value. The runtime's planner hands a dead buffer to the
    next value of the same stored shape, and holds it until then.
    """
    ends = {name: step for step, node in enumerate(order) for name in names_read(node)}
    ends |= dict.fromkeys(outputs, len(order))
    owners: dict[str, str] = {}
    lasts: dict[str, int] = {}
    allocated, dying = defaultdict(list), defaultdict(list)
    dead: dict[object, list[str]] = defaultdict(list)
    for step, node in enumerate(order):
        label = node.operation.label
        x = "".join(node.inputs[OVERWRITTEN.get(label, 0) :][:1])
        for name in filter(None, node.outputs):
            end, form = ends.get(name, step), _form(stored.get(name))
            is_inner, owner = end < len(order), owners.get(x, "")
            is_spent = label in OVERWRITTEN and lasts.get(owner) == step
            if is_inner and (label in VIEWS or (is_spent and form and form == _form(stored[x]))):
                owners[name] = owner  # A view of an input or a weight has no buffer.
            elif is_inner and end > step and form and dead[form]:
                owner = owners[name] = dead[form].pop()
            else:
                owner = owners[name] = name
                allocated[step].append(name)
            if owner and end > lasts.get(owner, -1):
                lasts[owner] = end
                dying[end].append(owner)
        for owner in dying[step]:
            if lasts[owner] == step:
                dead[_form(stored.get(owner))].append(owner)
    for step in range(len(order)):
        yield allocated[step], [owner for owner in dying[step] if lasts[owner] == step]


def _form(found: ValueType | None) -> object:
    """What two values must have in common to share a buffer, or None if this one shares none."""
    if isinstance(found, TensorType) and found.shape and None not in found.shape:
        return ELEMENTS[found.element].bits, found.shape
    return None


@lru_cache(4096)
def byte_count(found: ValueType | None, open_size: int) -> int:
    if not isinstance(found, TensorType):
        return 0
    sizes = (n if isinstance(n, int) else open_size for n in found.shape or ())
    return prod(sizes) * ELEMENTS[found.element].bits // 8
