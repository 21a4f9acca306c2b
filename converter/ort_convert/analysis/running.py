"""Inputs to run a model on, and how far two runs' outputs lie apart."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ort_convert.analysis.arrays import Array, dtype_of, largest_error
from ort_convert.elements import ELEMENTS, STRING
from ort_convert.errors import ConvertError, quote
from ort_convert.findings import OutputComparison
from ort_convert.model import Graph
from ort_convert.value_types import SequenceType, TensorType, ValueType, shape_of, type_name

DEFAULT_SIZE = 1  # It broadcasts with any other size, and is a valid batch or sequence length.
TOLERANCE, HALF_TOLERANCE = 1e-4, 1e-2  # Relative to an output's largest value.
RANDOM_OPERATORS = {
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform"),
    *("RandomUniformLike", "Sampling"),
}


def make_feeds(graph: Graph, given: Mapping[str, Any], dims: Mapping[str, int]) -> dict[str, Any]:
    """The given inputs, and seeded values for all the others that have no default."""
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
    sizes = {dim: size for dim, size in sizes.items() if isinstance(dim, str)} | dict(dims)
    random = np.random.default_rng(0)
    defaults = set(graph.constant_names)
    needed = [name for name in graph.inputs if name not in defaults and name not in given]
    return {
        **given,
        **{name: _invent(name, graph.types.get(name), sizes, random) for name in needed},
    }


def _invent(
    name: str, value_type: ValueType | None, sizes: Mapping[Any, int], random: np.random.Generator
) -> Any:
    if isinstance(value_type, SequenceType):
        return [_invent(name, value_type.item, sizes, random) for _ in range(2)]
    if not isinstance(value_type, TensorType) or value_type.element not in ELEMENTS:
        kind = type_name(value_type) if value_type else "unknown"
        raise ConvertError(f"no value of type {kind} can be made up for {quote(name)}. Pass one.")
    dims = value_type.shape if value_type.shape is not None else [DEFAULT_SIZE]
    shape = [dim if isinstance(dim, int) else sizes.get(dim, DEFAULT_SIZE) for dim in dims]
    if value_type.element == STRING:
        return np.full(shape, "text", object)
    dtype = dtype_of(value_type.element)
    if dtype.kind in "biu":
        return np.ones(shape, dtype)  # Valid as an index, a length and a mask alike.
    # Positive, since an input may well be a scale, a rate or the argument of a root.
    return np.asarray(random.uniform(0.5, 1.0, shape)).astype(dtype)


def compare_outputs(
    expected: Mapping[str, Any], actual: Mapping[str, Any], is_random: bool
) -> list[OutputComparison]:
    """A random model draws other numbers in each file, so only types and shapes must agree."""
    comparisons = []
    for name in dict.fromkeys([*expected, *actual]):
        left, right = (_flatten(side[name]) if name in side else [] for side in (expected, actual))
        forms = [[(array.dtype, array.shape) for array in side] for side in (left, right)]
        if forms[0] != forms[1]:
            comparisons.append(OutputComparison(name, False, None))
            continue
        errors = list(map(_error, left, right))
        largest = max(errors, default=0.0)
        is_close = all(
            error <= _allowance(array) for error, array in zip(errors, left, strict=True)
        )
        finite = largest if math.isfinite(largest) else None
        comparisons.append(OutputComparison(name, is_close or is_random, finite))
    return comparisons


def _flatten(value: Any) -> list[Array]:
    if isinstance(value, dict):
        return [np.array(list(value)), np.array(list(value.values()))]
    if isinstance(value, list):
        return [array for item in value for array in _flatten(item)]
    return [np.asarray(value.values() if hasattr(value, "dense_shape") else value)]


def _error(left: Array, right: Array) -> float:
    if left.dtype.kind in "OUS":
        return 0.0 if np.array_equal(left, right) else math.inf
    return largest_error(left, right)


def _allowance(expected: Array) -> float:
    if expected.dtype.kind not in "fc":
        return 0.0
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1e-3))
    return scale * (HALF_TOLERANCE if expected.dtype.itemsize <= 2 else TOLERANCE)
