"""Operators on constants, with the same result on every host.

Only data movement and elementwise IEEE arithmetic run in a value's own type. Sums and
transcendental functions, whose last bit depends on the CPU, go through float64.
"""

from collections.abc import Sequence

import numpy as np

from ort_convert.graph.model import Node
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.evaluating.elementwise import ELEMENTWISE
from ort_convert.passes.optimizing.evaluating.forms import Dims, Evaluate
from ort_convert.passes.optimizing.evaluating.movement import MOVEMENT
from ort_convert.passes.optimizing.evaluating.resizing import resize
from ort_convert.passes.optimizing.evaluating.sums import SUMS

EVALUATORS: dict[str, Evaluate] = (
    ELEMENTWISE | MOVEMENT | SUMS | dict.fromkeys(("Resize", "Upsample"), resize)
)
EXACT_INTEGERS = 2**24
SUMS_OF_PRODUCTS = ("CumSum", "MatMul", "ReduceProd", "ReduceSum", "Sum")


def only_moves(node: Node) -> bool:
    """Whether the node computes no new float."""
    label = node.operation.label
    return label in MOVEMENT or label == "Where" or node.operation.get("mode") == "nearest"


def is_like_kernel(node: Node, dims: Dims, inputs: Sequence[Array | None]) -> bool:
    """Whether every kernel gives the very floats that `EVALUATORS` does."""
    label = node.operation.label
    if label in ("ReduceMax", "ReduceMin"):
        return True
    if label == "Pow":  # Pow errs by under one step, so it finds any result that float32 holds.
        exact = np.asarray(EVALUATORS[label](node, dims, *inputs))
        return bool((exact == exact.astype(np.float32)).all())
    if label not in SUMS_OF_PRODUCTS:
        return False
    data = [x for x in inputs if x is not None and x.dtype.kind == "f"]
    sizes = (abs(x) if x is not None and x.dtype.kind == "f" else x for x in inputs)
    largest = EVALUATORS[label](node, dims, *sizes)
    return all((x == np.rint(x)).all() for x in data) and bool((largest <= EXACT_INTEGERS).all())
