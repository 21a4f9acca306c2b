"""The order in which the runtime runs a graph's nodes, and the buffers that it holds meanwhile."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod

from ort_convert.graph.elements import ELEMENTS
from ort_convert.graph.model import Node
from ort_convert.graph.value_types import TensorType, ValueType
from ort_convert.graph.walk import names_read

OPEN_SIZE = 64  # A size that is not known counts as this.
VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# These kernels overwrite their first input if nothing reads it later, and FusedConv its fourth.
IN_PLACE = ("Clip", "FusedConv", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Softmax", "Tanh")
Sources = Mapping[Node, Sequence[Node]]  # For each node, the nodes whose results it reads.
Spans = dict[str, tuple[int, int]]  # The first and the last step that hold each buffer.


def sources_of(nodes: Sequence[Node]) -> Sources:
    producers = {name: node for node in nodes for name in node.outputs if name}
    return {node: [producers[x] for x in names_read(node) if x in producers] for node in nodes}


def running_order(nodes: Sequence[Node], sources: Sources) -> list[Node]:
    """GraphViewer searches depth first from the leaves, and takes the last-listed node first."""
    place, inner = {node: n for n, node in enumerate(nodes)}, set().union(*sources.values())
    stack, entered = [node for node in nodes if node not in inner], set()
    order: dict[Node, None] = {}
    while stack:
        if (node := stack[-1]) in entered:
            order[stack.pop()] = None
        else:
            entered.add(node)
            stack += sorted(sources[node], key=place.__getitem__)
    return list(order)


def buffers(order: list[Node], outputs: list[str], stored: Mapping[str, ValueType]) -> Spans:
    """A buffer goes by the name of its first value. The runtime's planner hands a dead buffer to
    the next value of the same stored shape, and holds it until then."""
    ends = {name: step for step, node in enumerate(order) for name in names_read(node)}
    ends |= dict.fromkeys(outputs, len(order))
    owners: dict[str, str] = {}
    spans: Spans = {"": (0, len(order))}  # The nameless buffer stands for inputs and weights.
    dying = defaultdict(list)
    dead: dict[object, list[str]] = defaultdict(list)
    for step, node in enumerate(order):
        op_type = node.operation.op_type
        x = "".join(node.inputs[3:4] if op_type == "FusedConv" else node.inputs[:1])
        for name in filter(None, node.outputs):
            end, form, owner = ends.get(name, step), _form(stored.get(name)), owners.get(x, "")
            is_spent = op_type in IN_PLACE and form and spans[owner][1] == step
            if end == len(order) or not (op_type in VIEWS or is_spent):
                owner = dead[form].pop() if form and dead[form] and end < len(order) else name
            owners[name], (first, last) = owner, spans.get(owner, (step, -1))
            if end > last:
                spans[owner] = first, end
                dying[end].append(owner)
        for owner in dying.pop(step, ()):
            if spans[owner][1] == step:
                dead[_form(stored.get(owner))].append(owner)
    return spans


def held_bytes(spans: Spans, types: Mapping[str, ValueType], steps: int) -> list[int]:
    changes = [0] * (steps + 2)
    for name, (first, last) in spans.items():
        changes[first] += (count := byte_count(types.get(name)))
        changes[last + 1] -= count
    return list(accumulate(changes[:steps]))


def _form(found: ValueType | None) -> object:
    """What two values must have in common to share a buffer, or None if this one shares none."""
    if isinstance(found, TensorType) and found.shape and None not in found.shape:
        return ELEMENTS[found.element].bits, found.shape
    return None


@lru_cache(4096)
def byte_count(found: ValueType | None) -> int:
    if not isinstance(found, TensorType):
        return 0
    sizes = (n if isinstance(n, int) else OPEN_SIZE for n in found.shape or ())
    return prod(sizes) * ELEMENTS[found.element].bits // 8
