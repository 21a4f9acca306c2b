"""How the result of a folded operator gives its constant inputs back, for the supplement."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import numpy as np

from ort_convert.graph.model import Node, Tensor
from ort_convert.onnx_format.dtypes import dtype_of
from ort_convert.optimizing.evaluation import EVALUATORS
from ort_convert.optimizing.weights import array_of, unscaling
from ort_convert.streams.origins import Action, Origin, Step
from ort_convert.streams.tiles import Array


def ways_back(node: Node, inputs: Sequence[Tensor | None], result: Tensor) -> Sequence[Origin]:
    label, given = node.operation.label, list(filter(None, inputs))
    if not result.element_count:
        return ()
    if label == "Concat":
        return _parts(given, result, node.operation.get("axis", 1))
    if label == "Slice":
        arrays = [array_of(tensor) if tensor else None for tensor in inputs]
        return _stretch(given[0], arrays[0], EVALUATORS[label](node, result.dims, *arrays))
    if label == "Gather" and not node.operation.get("axis"):
        rows = array_of(given[1]).reshape(-1)
        if rows[0] >= 0 and (np.diff(rows) == 1).all():
            return _stretch(given[0], whole := array_of(given[0]), whole[rows[0] : rows[-1] + 1])
    if label in ("Mul", "Div") and dtype_of(result.element).kind == "f":
        weights, factors = given if label == "Div" or given[0].dims == result.dims else given[::-1]
        if weights.dims == result.dims and factors.element_count < weights.element_count:
            exact = array_of(factors).astype(np.float64)
            return unscaling(weights, exact if label == "Mul" else 1 / exact)
    return ()


def _parts(parts: list[Tensor], result: Tensor, axis: int) -> list[Origin]:
    rows = prod(result.dims[:axis])
    lengths = [part.expected_length // rows for part in parts]
    row, starts = sum(lengths), accumulate(lengths, initial=0)
    return [
        Origin(part.payload, (Step(Action.SLICE, (row, start, length)),))
        for part, start, length in zip(parts, starts, lengths, strict=False)
        if length
    ]


def _stretch(source: Tensor, whole: Array | None, view: Array) -> list[Origin]:
    if whole is None or not view.flags.c_contiguous:
        return []
    return [Origin(source.payload, offset=view.ctypes.data - whole.ctypes.data)]
