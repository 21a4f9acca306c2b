"""The window functions that audio models build from a constant length."""

from typing import Any

import numpy as np

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.evaluating.forms import Dims, Evaluate, expect

COSINE_TERMS = {
    "BlackmanWindow": (0.42, -0.5, 0.08),
    "HammingWindow": (25 / 46, -21 / 46),
    "HannWindow": (0.5, -0.5),
}


def _window(node: Node, dims: Dims, size: Array) -> Any:
    period = dims[0] - (not node.operation.get("periodic"))
    expect(period > 0 and node.operation.get("output_datatype") == FLOAT)
    angles = 2 * np.pi / period * np.arange(dims[0])
    return sum(a * np.cos(k * angles) for k, a in enumerate(COSINE_TERMS[node.operation.label]))


WINDOWS: dict[str, Evaluate] = dict.fromkeys(COSINE_TERMS, _window)
