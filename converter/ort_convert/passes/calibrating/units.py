"""Find the nodes of a main graph that could compute in integers, and how they treat channels."""

from collections.abc import Iterator
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node
from ort_convert.passes.optimizing import matching
from ort_convert.passes.optimizing.quantized.pairs import moves_data
from ort_convert.passes.optimizing.rules.activations import bounds
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.target.operators.typed_node import fixed_sizes


class Kind(Enum):
    LAYER = auto()  # It has weights, which take in any scale of a channel on either side.
    GATE = auto()  # Its result lies between 0 and 1.
    SUM = auto()
    SHIFT = auto()  # It adds a constant to each channel.
    PRODUCT = auto()  # Its first input passes, scaled by the second.
    FILTER = auto()  # It computes each channel from the same channel, at any scale.
    JOIN = auto()  # It concatenates channels.
    MOVE = auto()  # It keeps the bytes, and so rounds nothing.


class Unit(NamedTuple):
    """One integer kernel. Its values have their channels on axis 1."""

    kind: Kind
    node: Node
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    clip: Node | None = None  # A Relu behind the node, which the range of the bytes replaces.
    ceiling: float = inf  # The upper bound of `clip`.
    gain: float = 1  # The factor of a move.
    shifts: tuple[float, ...] = ()  # What a shift adds: one number, or one for each channel.
    first_channel: int = 0  # The channel at which a move's first output starts.

    @property
    def values(self) -> tuple[str, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def nodes(self) -> list[Node]:
        return [self.node, *filter(None, [self.clip])]


def find_units(graph: Editor, takes_products: bool) -> list[Unit]:
    """The units that a chain of other units links to a layer, in their running order."""
    units, clips = [], set()
    for node in graph.nodes():
        unit = None if node in clips else _unit(graph, node, takes_products)
        if unit and all(_is_image(graph, name) for name in unit.values):
            units.append(unit := _with_clip(graph, unit))
            clips.add(unit.clip)
    linked = {x for u in units if u.kind is Kind.LAYER for x in u.values}
    for unit in [*units, *reversed(units), *units]:
        if not linked.isdisjoint(unit.values):
            linked.update(unit.values)
    return [unit for unit in units if unit.inputs[0] in linked]


def channels(graph: Editor, name: str) -> int:
    count = graph.size(name, 1)
    return count if isinstance(count, int) else 0


def _is_image(graph: Editor, name: str) -> bool:
    is_live = name not in graph.initializers and graph.use_count(name) > 0
    return is_live and graph.element(name) == FLOAT and channels(graph, name) > 0


def _with_clip(graph: Editor, unit: Unit) -> Unit:
    clip = graph.sole_consumer(unit.outputs[0])
    found = bounds(graph, clip)
    if unit.kind in (Kind.MOVE, Kind.GATE) or not (clip and found and found[1] == 0):
        return unit
    return unit._replace(outputs=(clip.outputs[0],), clip=clip, ceiling=found[2])


def _unit(graph: Editor, node: Node, takes_products: bool) -> Unit | None:
    label, get, x = node.operation.label, node.operation.get, matching.input_at(node, 0)
    unit = Unit(Kind.MOVE, node, (x,), tuple(node.outputs))
    if label == "Conv" or (label == "Gemm" and takes_products):
        return unit._replace(kind=Kind.LAYER) if _is_plain_layer(graph, node) else None
    if label == "Sigmoid" or (label == "HardSigmoid" and get("alpha") > 0 <= get("beta") <= 1):
        return unit._replace(kind=Kind.GATE)
    if (step := matching.line(graph, node)) and step.scale > 0 and not step.shift:
        return unit._replace(inputs=(step.x,), gain=step.scale)
    if (shift := matching.affine(graph, node)) and (shift.scale == 1).all():
        dims = (1,) * ((graph.rank(shift.x) or 0) - shift.shift.ndim) + shift.shift.shape
        unit = unit._replace(kind=Kind.SHIFT, inputs=(shift.x,), shifts=tuple(shift.shift.flat))
        return unit if dims[1:2] == (shift.shift.size,) else None
    if label in ("Add", "Mul", "Concat") and len(set(map(graph.rank, node.inputs))) == 1:
        return _joining(graph, unit._replace(inputs=tuple(node.inputs)))
    if label in ("AveragePool", "LeakyRelu") or is_global_mean(graph, node):
        # The integer kernel of a mean must know how many bytes it sums.
        is_bounded = not is_global_mean(graph, node) or fixed_sizes((graph.shape(x) or ())[2:])
        return unit._replace(kind=Kind.FILTER) if is_bounded else None
    starts = list(_moved_channels(graph, node))
    return unit._replace(first_channel=starts[0]) if starts and moves_data(node) else None


def _is_plain_layer(graph: Editor, node: Node) -> bool:
    get, weights = node.operation.get, graph.constant(node.inputs[1])
    if not (weights and weights.element_count and len(weights.dims) == graph.rank(node.inputs[0])):
        return False
    bias = graph.constant(matching.input_at(node, 2))
    has_vector = bias and bias.dims == (channels(graph, node.outputs[0]),)
    is_scaled = get("transA") or get("alpha", 1) != 1 or get("beta", 1) != 1
    return bool(has_vector or not matching.input_at(node, 2)) and not is_scaled


def _joining(graph: Editor, unit: Unit) -> Unit | None:
    label, count = unit.node.operation.label, channels(graph, unit.outputs[0])
    if label == "Concat":
        is_by_channel = unit.node.operation.get("axis") % (graph.rank(unit.inputs[0]) or 1) == 1
        return unit._replace(kind=Kind.JOIN) if is_by_channel else None
    if label == "Add":
        is_alike = all(channels(graph, x) == count for x in unit.inputs)
        return unit._replace(kind=Kind.SUM) if is_alike else None

    def is_factor(name: str) -> bool:
        return channels(graph, name) < count or bool(graph.producer(name, "Sigmoid", "HardSigmoid"))

    return unit._replace(kind=Kind.PRODUCT, inputs=tuple(sorted(unit.inputs, key=is_factor)))


def is_global_mean(graph: Editor, node: Node) -> bool:
    if node.operation.label != "ReduceMean":
        return node.operation.label == "GlobalAveragePool"
    rank, axes = graph.rank(node.inputs[0]) or 0, matching.ints_given(graph, node, "axes", 1)
    return rank > 2 and sorted(axis % rank for axis in axes or ()) == [*range(2, rank)]


def _moved_channels(graph: Editor, node: Node) -> Iterator[int]:
    """The first channel that the node keeps, if it keeps a run of whole channels."""
    label, x = node.operation.label, matching.input_at(node, 0)
    before, after = graph.shape(x) or (), graph.shape(node.outputs[0]) or ()
    if len(before) < 2 or len(after) < 2:
        return
    keeps_count = before[1] == after[1]
    if label == "Split" and node.operation.get("axis") % len(before) == 1:
        yield 0
    elif label == "Slice" and matching.known_ints(graph, matching.input_at(node, 3)) == [1]:
        starts, steps = (matching.known_ints(graph, matching.input_at(node, n)) for n in (1, 4))
        if starts and starts[0] >= 0 and (steps == [1] or not matching.input_at(node, 4)):
            yield starts[0]
    elif label in ("Flatten", "Reshape", "Squeeze") and {*before[2:], *after[2:]} <= {1}:
        yield from [0] * keeps_count
    elif label == "Pad" and node.operation.get("mode") == "constant" and len(node.inputs) in (2, 3):
        pads, is_zero = matching.known_ints(graph, node.inputs[1]), not matching.input_at(node, 2)
        is_zero = is_zero or matching.scalar(graph, node.inputs[2]) == 0
        yield from [0] * bool(pads and is_zero and not any(pads[1 :: len(before)]))
    elif label == "Resize" or (label == "MaxPool" and {*matching.ints(node, "dilations")} <= {1}):
        yield from [0] * keeps_count
