"""Small questions that many rules ask of a graph."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ort_convert.formats.onnx.numbers import unpack_ints
from ort_convert.graph.elements import FLOAT, FLOAT16
from ort_convert.graph.model import Node
from ort_convert.graph.streams.tiles import Array
from ort_convert.graph.value_types import Shape
from ort_convert.passes.optimizing.weights import array_of
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.target.operators import traits
from ort_convert.target.operators.traits import Trait
from ort_convert.target.operators.typed_node import fixed_sizes

FLOATS = (FLOAT, FLOAT16)  # Attributes are float32, so they cannot hold the constants of float64.
RESHAPES = traits.labels_with(Trait.RESHAPES)
RANDOM = traits.op_types_with(Trait.RANDOM | Trait.RANDOM_IN_TRAINING)
AFFINE = ("Mul", "Add", "Sub", "Div", "Neg")
MOST_VALUES = 1 << 16  # A rule reads a constant whole only up to so many elements.


class Affine(NamedTuple):
    """`x * scale + shift`, in float64, with constants that do not broadcast x to a larger shape."""

    x: str
    scale: Array
    shift: Array


class Line(NamedTuple):
    """`x * scale + shift` with single numbers."""

    x: str
    scale: float
    shift: float


Scaling = TypeVar("Scaling", Affine, Line)


def composed(first: Scaling, second: Scaling) -> Scaling:
    shift = first.shift * second.scale + second.shift
    return first._replace(scale=first.scale * second.scale, shift=shift)


def input_at(node: Node, index: int) -> str:
    return node.inputs[index] if index < len(node.inputs) else ""


def other_input(node: Node, name: str) -> str:
    return node.inputs[1] if node.inputs[0] == name else node.inputs[0]


def ints(node: Node, name: str) -> tuple[int, ...]:
    return tuple(unpack_ints(node.operation.get(name, b"")))


def known_ints(graph: Editor, name: str) -> list[int] | None:
    return fixed_sizes(graph.integers(name))


def ints_given(graph: Editor, node: Node, name: str, index: int) -> list[int] | None:
    """Integers that are an attribute in old opsets and an input now: [] if absent, None if open."""
    if input_at(node, index):
        return known_ints(graph, node.inputs[index])
    return list(ints(node, name))


def values(graph: Editor, name: str) -> Array | None:
    """The numbers of a float constant in float64, unless it is too large to read whole."""
    tensor = graph.constant(name)
    if tensor is None or tensor.element not in FLOATS or tensor.element_count > MOST_VALUES:
        return None
    return array_of(tensor).astype(np.float64)


def scalar(graph: Editor, name: str) -> float | None:
    """The one number of a constant, whatever its rank."""
    tensor = graph.constant(name)
    if tensor is None or tensor.element_count != 1 or tensor.strings:
        return None
    return float(array_of(tensor).real.item())


def same_shape(graph: Editor, left: str, right: str) -> bool:
    shape = graph.shape(left)
    return shape is not None and None not in shape and shape == graph.shape(right)


def broadcasts_into(small: Shape, large: Shape) -> bool:
    if small == ():
        return True
    if small is None or large is None or len(small) > len(large):
        return False
    pairs = zip(reversed(small), reversed(large), strict=False)
    return all(size == 1 or (size is not None and size == room) for size, room in pairs)


def exponent(graph: Editor, power: Node) -> float | None:
    base, name = power.inputs
    return scalar(graph, name) if broadcasts_into(graph.shape(name), graph.shape(base)) else None


def is_close(value: float, wanted: float) -> bool:
    """Whether two numbers are equal but for a few roundings to float32."""
    return abs(value - wanted) <= 3e-7 * abs(wanted)


def affine(graph: Editor, node: Node | None) -> Affine | None:
    """The scale and shift that a node applies to its one input that is not constant."""
    if node is None or graph.element(node.outputs[0]) not in FLOATS:
        return None
    label, one, zero = node.operation.label, np.ones(()), np.zeros(())
    if label == "Neg":
        return Affine(node.inputs[0], -one, zero)
    if label == "BatchNormalization":
        return _batch_norm(graph, node)
    if label not in AFFINE or node.operation.since_version < 7:  # Older ones broadcast by `axis`.
        return None
    is_first = graph.constant(node.inputs[1]) is None
    x, name = reversed(node.inputs) if is_first else node.inputs
    constant = values(graph, name)
    if constant is None or not broadcasts_into(constant.shape, graph.shape(x)):
        return None
    if label == "Div" and is_first:
        return None
    if label == "Sub":
        found = Affine(x, -one, constant) if is_first else Affine(x, one, -constant)
    elif label == "Add":
        found = Affine(x, one, constant)
    else:
        found = Affine(x, constant if label == "Mul" else 1 / constant, zero)
    return found if _is_finite(found) and np.isfinite(constant).all() else None


def affine_after(graph: Editor, node: Node, *labels: str) -> tuple[Node, Affine] | None:
    """The operator whose result only this node reads, and the node's scale and shift."""
    if not any(graph.producer(name, *labels) for name in node.inputs):
        return None
    step = affine(graph, node)
    source = step and graph.sole_producer(step.x, *labels)
    return (source, step) if step and source else None


def _is_finite(found: Affine) -> bool:
    return bool(np.isfinite(found.scale).all() and np.isfinite(found.shift).all())


def _batch_norm(graph: Editor, node: Node) -> Affine | None:
    operation, x = node.operation, node.inputs[0]
    given = [found for name in node.inputs[1:] if (found := values(graph, name)) is not None]
    rank = graph.rank(x) or 0
    if len(node.outputs) > 1 or operation.get("training_mode") or not operation.get("spatial", 1):
        return None
    if len(given) != 4 or rank < 2 or {found.shape for found in given} != {(graph.size(x, 1),)}:
        return None
    gain, bias, mean, variance = (found.reshape(-1, *[1] * (rank - 2)) for found in given)
    scale = gain / np.sqrt(variance + operation.get("epsilon"))
    step = Affine(x, scale, bias - mean * scale)
    return step if _is_finite(step) else None


def line(graph: Editor, node: Node | None) -> Line | None:
    found = affine(graph, node)
    if found is None or found.scale.size != 1 or found.shift.size != 1:
        return None
    return Line(found.x, found.scale.item(), found.shift.item())


def pool_room(graph: Editor, pool: Node, pads: Sequence[int], x: str) -> Iterator[tuple[int, int]]:
    """For each axis, how far padded x surely reaches beyond one window, and the stride."""
    window = ints(pool, "kernel_shape")
    strides = ints(pool, "strides") or [1] * len(window)
    for axis, (width, stride) in enumerate(zip(window, strides, strict=False)):
        size = graph.size(x, axis + 2)
        least = size if isinstance(size, int) else 1
        yield least + sum(pads[axis :: len(window)]) - width, stride


def permutation(graph: Editor, transpose: Node) -> Sequence[int] | None:
    rank = graph.rank(transpose.inputs[0])
    order = ints(transpose, "perm") or (None if rank is None else range(rank)[::-1])
    return order if order is not None and sorted(order) == list(range(len(order))) else None


def to_last(rank: int) -> list[int]:
    """The permutation that puts the channels last."""
    return [0, *range(2, rank), 1]


def to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def swapped(graph: Editor, name: str) -> str:
    """If the value is x with its last two axes transposed, and has one reader: x. Else ''."""
    transpose = graph.sole_producer(name, "Transpose")
    order = list((transpose and permutation(graph, transpose)) or ())
    if transpose and len(order) > 1 and [*order[:-2], order[-1], order[-2]] == sorted(order):
        return transpose.inputs[0]
    return ""


def is_in_group(graph: Editor, node: Node) -> bool:
    """Whether the node reads a dequantised value, and its result is quantised again."""
    return any(graph.producer(name, *traits.DEQUANTIZE) for name in node.inputs) and any(
        graph.sole_consumer(name, *traits.QUANTIZE) for name in node.outputs
    )
