"""Nodes that WebGPU takes, and then computes wrongly or fails on."""

from collections.abc import Callable, Mapping
from math import gcd, prod
from struct import unpack
from typing import NamedTuple

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.payloads import read_all
from ort_convert.graph.value_types import ValueType
from ort_convert.target.operators.contents import integers_of
from ort_convert.target.operators.typed_node import TypedNode, fixed_sizes

FIRST_SOFTMAX_OF_ONE_AXIS, VECTOR = 13, 4  # A shader reads up to so many floats at once.


class Fault(NamedTuple):
    label: str
    effect: str
    applies: Callable[[TypedNode], object]
    is_silent: bool = False  # Otherwise the runtime reports an error.


def _wraps_cropped(node: TypedNode) -> bool:
    pads = fixed_sizes(integers_of(node.constant(1))) or [0]
    return node.get("mode") == "wrap" and min(pads) < 0 < max(pads)


def _resizes_second_axis(node: TypedNode) -> bool:
    """The kernel interpolates along the last two of four axes, as channels-last images are not."""
    if node.get("mode", "nearest") == "nearest" or node.rank(0) != 4 or not node.result:
        return False
    before, after = node.size(0, 1), node.result[1]
    if isinstance(before, int) and isinstance(after, int):
        return before != after
    scales = node.constant(2 if node.operation.since_version > 10 else 1)
    if not scales or (scales.element, scales.dims) != (FLOAT, (4,)) or node.get("axes"):
        return False
    return bool(unpack("<4f", read_all(scales.payload))[1] != 1)


def _splits_vectors(node: TypedNode) -> bool:
    """An old Softmax joins axes, and the kernel takes its vectors' width from the joined ones."""
    sizes = fixed_sizes((node.shape(0) or ())[node.get("axis", 1) :])
    is_old = node.operation.since_version < FIRST_SOFTMAX_OF_ONE_AXIS
    return bool(is_old and sizes and sizes[-1] % gcd(prod(sizes), VECTOR))


FAULTS = (
    Fault("com.microsoft.FusedConv", "ignores the residual input", lambda n: n.has(3), True),
    Fault(
        "com.microsoft.MultiHeadAttention",
        "is wrong on software drivers, and untried on others",
        lambda _: True,
        True,
    ),
    Fault("MatMul", "crashes on rows of no elements", lambda node: node.size(0, -1) == 0, True),
    Fault("Pad", "wraps around what negative pads remove", _wraps_cropped, True),
    Fault("Resize", "does not interpolate along axis 1", _resizes_second_axis, True),
    Fault("Resize", "has no antialias", lambda node: node.get("antialias")),
    Fault("BatchNormalization", "has no training mode", lambda node: node.get("training_mode")),
    Fault("Conv", "has no groups in 3D", lambda n: n.rank(0) == 5 and n.get("group", 1) > 1),
    Fault("MaxPool", "gives no indices", lambda n: any(n.outputs[1:]) or n.get("storage_order")),
    *(
        Fault(label, "takes no empty input", lambda node: 0 in (node.shape(0) or ()))
        for label in ("ReduceMax", "ReduceMin")
    ),
    Fault("Softmax", "cannot join these axes, as opsets before 13 do", _splits_vectors),
)


def faults_of(
    node: Node, types: Mapping[str, ValueType], constants: Mapping[str, Tensor]
) -> list[Fault]:
    if not (known := [fault for fault in FAULTS if fault.label == node.operation.label]):
        return []
    typed = TypedNode.of(node.operation, node.inputs, types.get, constants.get, node.outputs)
    return [fault for fault in known if fault.applies(typed)]
