"""Seeded inputs to run a model on: a set that nearly every model takes, and bolder ones."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ort_convert.errors import ConvertError, quote
from ort_convert.formats.onnx.dtypes import dtype_of
from ort_convert.graph.elements import ELEMENTS, STRING
from ort_convert.graph.model import Graph
from ort_convert.graph.value_types import SequenceType, TensorType, ValueType, shape_of, type_name

Feeds = dict[str, Any]
Sizes = Mapping[str, int]
MANY_ELEMENTS, FEW_ELEMENTS = 1 << 22, 1 << 15


class Recipe(NamedTuple):
    label: str
    floats: tuple[float, float]
    integers: tuple[int, int]  # Both ends included.
    truth: float  # The share of booleans that are true.
    size: int  # Of symbolic dimensions.
    most_elements: int = FEW_ELEMENTS  # How large an input may grow. Mostly few, to save time.


# 1 is valid as an index, a length and a mask, and broadcasts with any size. The floats are
# positive, since an input may well be a scale, a rate or the argument of a root.
SAFE = Recipe("safe", (0.5, 1), (1, 1), 1, 1)
BOLD = (
    Recipe("signed", (-2, 2), (0, 1), 0, 2, MANY_ELEMENTS),
    Recipe("large", (-20, 20), (-128, 127), 0.5, 4),
    Recipe("small", (-0.02, 0.02), (0, 4), 0.5, 5),
    Recipe("positive", (0, 255), (0, 255), 0.5, 6),
    Recipe("unit", (0, 1), (1, 9), 1, 4),
)
LENGTHS = Recipe("lengths", (-2, 2), (0, 9), 0.5, 4, MANY_ELEMENTS)


def make_feeds(graph: Graph, given: Mapping[str, Any], dims: Mapping[str, int]) -> Feeds:
    """The given inputs, and safe values for all the others that have no default."""
    sizes = known_sizes(graph, given, dims)
    values = dict(given)
    for name in missing_inputs(graph, given):
        dims_of_input = dimensions(graph.types.get(name))
        shape = [d if isinstance(d, int) else sizes.get(d, SAFE.size) for d in dims_of_input]
        values[name] = invent(graph, name, SAFE, shape)
    return values


def missing_inputs(graph: Graph, given: Mapping[str, Any]) -> list[str]:
    present = {*graph.constant_names, *given}
    return [name for name in graph.inputs if name not in present]


def known_sizes(graph: Graph, given: Mapping[str, Any], dims: Mapping[str, int]) -> Sizes:
    symbols = {dim for name in graph.inputs for dim in shape_of(graph.types.get(name)) or ()}
    for kind, unknown in (
        ("input", given.keys() - {*graph.inputs}),
        ("dimension", dims.keys() - symbols),
    ):
        for name in sorted(unknown):
            raise ConvertError(
                f"the model has no {kind} {quote(name)}. `inspect` lists its inputs."
            )
    sizes: dict[Any, int] = {}
    for name, value in given.items():
        shape = shape_of(graph.types.get(name)) or ()
        sizes.update(zip(shape, getattr(value, "shape", ()), strict=False))
    return {**{dim: size for dim, size in sizes.items() if isinstance(dim, str)}, **dims}


def is_called_mask(name: str) -> bool:
    return "mask" in name.lower()


def can_invent(kind: ValueType | None) -> bool:
    if isinstance(kind, SequenceType):
        return can_invent(kind.item)
    return isinstance(kind, TensorType) and kind.element in ELEMENTS


def invent(
    graph: Graph, name: str, recipe: Recipe, shape: Sequence[int], is_mask: bool = False
) -> Any:
    kind = graph.types.get(name)
    if not can_invent(kind):
        spelled = type_name(kind) if kind else "unknown"
        raise ConvertError(f"no value of type {spelled} can be made up for {quote(name)}.")
    random = np.random.default_rng([graph.inputs.index(name), *recipe.label.encode()])
    return _value(kind, recipe, shape, is_mask or is_called_mask(name), random)


def _value(
    kind: ValueType | None,
    recipe: Recipe,
    shape: Sequence[int],
    is_mask: bool,
    random: np.random.Generator,
) -> Any:
    if isinstance(kind, SequenceType):
        return [_value(kind.item, recipe, shape, is_mask, random) for _ in range(2)]
    assert isinstance(kind, TensorType)
    if kind.element == STRING:
        return np.full(shape, "text" if recipe is SAFE else f"Some {recipe.label} text", object)
    dtype = dtype_of(kind.element)
    if is_mask and len(shape) > 1 and recipe is not SAFE:
        # Fused attention knows only 0 and 1, and a row with nothing to attend to has no meaning.
        kept = random.random(shape) < 0.6
        kept[..., :1] = True
        return kept.astype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < recipe.truth)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        low, high = recipe.integers
        low, high = max(low, limits.min), min(high, limits.max)
        return np.asarray(random.integers(low, high, shape, endpoint=True)).astype(dtype)
    return np.asarray(random.uniform(*recipe.floats, shape)).astype(dtype)


def dimensions(kind: ValueType | None) -> list[int | str]:
    """Those without a name are called after their axis, so that all inputs agree on them."""
    shape = shape_of(kind.item if isinstance(kind, SequenceType) else kind)
    dims = [None] if shape is None else shape
    return [f"axis {axis}" if dim is None else dim for axis, dim in enumerate(dims)]


def number_kind(kind: ValueType | None) -> str:
    """As numpy has it: "f" for floats, "i" and "u" for integers. "O" for all but numbers."""
    if isinstance(kind, TensorType) and can_invent(kind) and kind.element != STRING:
        return dtype_of(kind.element).kind
    return "O"
