"""What the kernels of a minimal build leave out, and the form in which they do take it."""

import numpy as np

from ort_convert.graph.elements import DOUBLE, FLOAT
from ort_convert.graph.model import Attribute, Kind, Node, Operation
from ort_convert.graph.streams.payloads import read_all

TREES = {"ai.onnx.ml.TreeEnsembleClassifier", "ai.onnx.ml.TreeEnsembleRegressor"}
MISSING = {
    "ai.onnx.ml.TreeEnsemble": "has no TreeEnsemble. Export for opset 3 of ai.onnx.ml",
    "com.microsoft.MatMulFpQ4": "has no MatMulFpQ4. Quantise to MatMulNBits",
}
OPERATORS = {*TREES, *MISSING, "BatchNormalization"}
AS_TENSOR = "_as_tensor"
UNREAD = "nodes_hitrates_as_tensor"  # No kernel reads this attribute.


def with_tensors_as_lists(operation: Operation) -> Operation:
    """A minimal build reads a tree's float lists only. A full one widens them as it needs."""
    if operation.label not in TREES:
        return operation
    attributes = {attribute.name: attribute for attribute in operation.attributes}
    for attribute in operation.attributes:
        name = attribute.name.removesuffix(AS_TENSOR)
        if name != attribute.name and not operation.get(name) and (data := _floats(attribute)):
            del attributes[attribute.name]
            attributes[name] = Attribute(name, Kind.FLOATS, data)
    if attributes.keys() == {attribute.name for attribute in operation.attributes}:
        return operation
    return operation.with_attributes(list(attributes.values()))


def _floats(attribute: Attribute) -> bytes:
    """Return a vector as float32, or no bytes if that would lose something."""
    tensor = attribute.value
    if attribute.kind != Kind.TENSOR or tensor.element not in (FLOAT, DOUBLE):
        return b""
    values = np.frombuffer(read_all(tensor.payload), "<f4" if tensor.element == FLOAT else "<f8")
    with np.errstate(all="ignore"):
        narrow = values.astype("<f4")
    is_exact = len(tensor.dims) == 1 and np.array_equal(narrow, values, equal_nan=True)
    return narrow.tobytes() if is_exact else b""


def full_build_reason(node: Node) -> str | None:
    """Say how a minimal build fails on a node that a full one runs, and give the remedy."""
    operation, label = node.operation, node.operation.label
    if label in TREES:
        for attribute in operation.attributes:
            name = attribute.name
            if attribute.kind == Kind.TENSOR and name != UNREAD and attribute.value.element_count:
                return f"ignores {name}. Export the model in float32"
    if label == "BatchNormalization":
        is_old = operation.since_version < 14
        if len(node.outputs) > 1 if is_old else operation.get("training_mode") == 1:
            return "has no training mode of BatchNormalization. Export the model for inference"
    return MISSING.get(label)
