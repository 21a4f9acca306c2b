"""How the result of a folded operator gives its constant inputs back, for the supplement."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.origins import Origin
from ort_convert.passes.optimizing.evaluating.movement import slices
from ort_convert.passes.optimizing.weights import array_of, unjoining, unscaling


def ways_back(node: Node, inputs: Sequence[Tensor | None], result: Tensor) -> Sequence[Origin]:
    label, given = node.operation.label, list(filter(None, inputs))
    if not result.element_count:
        return ()
    if label == "Concat":
        return unjoining(given, prod(result.dims[: node.operation.get("axis", 1)]))
    if label == "Slice":
        bounds = (tensor and array_of(tensor) for tensor in inputs[1:])
        return _stretch(given[0], result, slices(node, len(result.dims), *bounds))
    if label == "Gather" and not node.operation.get("axis"):
        rows = array_of(given[1]).reshape(-1)
        if rows[0] >= 0 and (np.diff(rows) == 1).all():
            return _stretch(given[0], result, [slice(rows[0], rows[-1] + 1)])
    if label in ("Mul", "Div") and dtype_of(result.element).kind == "f":
        weights, factors = given if label == "Div" or given[0].dims == result.dims else given[::-1]
        if weights.dims == result.dims and factors.element_count < weights.element_count:
            exact = array_of(factors).astype(np.float64)
            return unscaling(weights, exact if label == "Mul" else 1 / exact)
    return ()


def _stretch(source: Tensor, result: Tensor, index: Sequence[slice]) -> list[Origin]:
    """The result's place in the source, if it is all in one piece there."""
    runs = [range(size)[part] for size, part in zip(source.dims, index, strict=False)]
    strides = [prod(source.dims[axis + 1 :]) for axis in range(len(runs))]
    first, last = (sum(run[at] * n for run, n in zip(runs, strides, strict=True)) for at in (0, -1))
    is_forward = all(run.step > 0 or len(run) == 1 for run in runs)
    if not (runs and is_forward) or last + strides[-1] - first != result.element_count:
        return []
    return [Origin(source.payload, offset=first * dtype_of(source.element).itemsize)]
