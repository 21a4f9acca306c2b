"""Shape rules for Fourier transforms."""

from ort_convert.graph.value_types import Dimension, Shape
from ort_convert.target.shapes.dims import EXACT_IN_FLOAT, axis_in, replaced
from ort_convert.target.shapes.symbolic_node import ShapeRule, SymbolicNode


def _bins(node: SymbolicNode, length: Dimension) -> Dimension:
    sizes = node.sizes
    return sizes.add(sizes.floor_divide(length, 2), 1) if node.flag("onesided") else length


def _dft(node: SymbolicNode) -> Shape:
    shape = node.shape(0)
    if len(shape) < 3:
        raise LookupError  # Some releases take two axes for a real signal, and add a third.
    axis = node.number(2) if node.has(2) else node.get("axis", -2)
    if not isinstance(axis, int) or (node.get("inverse") and node.get("onesided")):
        return (None,) * len(shape)
    axis = axis_in(axis, len(shape))
    length = node.number(1) if node.has(1) else shape[axis]
    return replaced((*shape[:-1], 2), axis, _bins(node, length) if axis < len(shape) - 1 else None)


def _stft(node: SymbolicNode) -> Shape:
    batch, length = node.shape(0)[:2] if node.has_rank(0) else (None, None)
    window = (*node.ends(2).first, None)[0] if node.has(2) else node.number(3)
    step, frames = node.number(1), None
    if isinstance(length, int) and length < EXACT_IN_FLOAT and isinstance(step, int) and step > 0:
        room = node.sizes.subtract(length, window)
        frames = node.sizes.add(node.sizes.floor_divide(room, step), 1)
    return batch, frames, _bins(node, window), 2


RULES: dict[str, ShapeRule] = {"DFT": _dft, "STFT": _stft}
