"""The faults of the runtime's own operators, and of the nodes that only our rules write."""

from itertools import zip_longest

from ort_convert.graph.elements import UINT8
from ort_convert.graph.streams.payloads import chunks_of
from ort_convert.graph.value_types import Dimension
from ort_convert.target.faults.fault import KernelFault, refused_before, wrong_before
from ort_convert.target.operators.releases import releases_before, releases_between, releases_from
from ort_convert.target.operators.typed_node import TypedNode

# This attribute marks a layer norm that a rule has fused. onnx and the runtime skip such a name.
STABLE_VARIANCE = "__stable_variance"
GATHER = "ms.GatherBlockQuantized"


def _has_packed_zero_points(node: TypedNode) -> bool:
    return node.element(0) == UINT8 and node.has(3)


def _has_odd_zero_points(node: TypedNode) -> bool:
    blocks = node.size(2, -1)
    is_odd = not isinstance(blocks, int) or blocks % 2 == 1
    return _has_packed_zero_points(node) and node.get("bits", 4) == 4 and is_odd


def _activates_groups(node: TypedNode) -> bool:
    """With ARM's SME, only the first group is activated, unless each group has one filter."""
    groups, filters = node.get("group", 1), node.size(1, 0)
    widths = [node.size(1, axis) for axis in (2, 3, 4)]
    is_narrow = any(isinstance(width, int) and width < 3 for width in widths[:2])
    is_other_rank = filters is not None and (widths[1] is None or widths[2] is not None)
    is_spared = groups in (1, filters) or is_narrow or is_other_rank
    return bool(node.get("activation")) and not is_spared


def _looks_signed(node: TypedNode) -> bool:
    """With ARM's SME, weights whose zero points are all 0 are read as int8."""
    zeros = node.constant(3)
    is_zero = not any(map(any, chunks_of(zeros.payload))) if zeros else not node.has(3)
    return node.element(1) == UINT8 and is_zero


def _rounds_whole_rows(node: TypedNode) -> bool:
    """KleidiAI's kernel gives each row of the input one scale, and the others give each block."""
    has_whole_blocks = node.get("K", 0) % max(32, node.get("block_size", 0)) == 0
    rounds_input = node.get("accuracy_level") == 4 and node.get("bits", 4) == 4
    return rounds_input and has_whole_blocks and not node.has(3)


def _broadcasts_to_empty(node: TypedNode) -> bool:
    """A product fails where an empty stack of matrices meets a single matrix.

    The kernel also takes a stack of transposed matrices without rows for a single one.
    """
    left, right = node.shape(0) or (), node.shape(1) or ()
    is_flattened = set(right[:-2]) <= {1} and len(left) >= len(right) and not node.get("transA")
    if min(len(left), len(right)) < 2 or is_flattened:
        return False

    def may_be_zero(size: Dimension) -> bool:
        return not (isinstance(size, int) and size)

    has_no_rows = bool(node.get("transB")) and may_be_zero(right[-2])
    return any(
        (a == 1 != b and (may_be_zero(b) or has_no_rows)) or (b == 1 and may_be_zero(a))
        for a, b in zip_longest(left[-3::-1], right[-3::-1], fillvalue=1)
    )


RUNTIME_FAULTS = (
    KernelFault(
        "MatMul ms.FusedMatMul",
        "where it broadcasts to a size that may be 0",
        releases_before("1.32"),
        _broadcasts_to_empty,
        binds_only_rules=True,
    ),
    wrong_before(
        "1.27",
        "LayerNormalization",
        "under a large mean as exactly as the nodes that it stands for",
        lambda node: node.get(STABLE_VARIANCE),
    ),
    KernelFault(
        "ms.DynamicQuantizeMatMul",
        "with uint8 weights at zero point 0",
        releases_from("1.24"),
        _looks_signed,
        is_silent=True,
        is_on_arm=True,
    ),
    refused_before(
        "1.30",
        "ms.FusedConv",
        "with the activation HardSwish",
        lambda node: node.get("activation") == "HardSwish",
    ),
    KernelFault(
        "ms.FusedConv",
        "with groups and an activation",
        releases_between("1.23", "1.26"),
        _activates_groups,
        is_silent=True,
        is_on_arm=True,
    ),
    refused_before("1.22", GATHER, "on bytes", lambda node: node.element(0) == UINT8),
    refused_before("1.23", GATHER, "on bytes with zero points", _has_packed_zero_points),
    KernelFault(
        GATHER,
        "with an odd count of four-bit zero points in a row",
        releases_between("1.23", "1.26"),
        _has_odd_zero_points,
        is_silent=True,
    ),
    refused_before("1.27", GATHER, "with 2 bits", lambda node: node.get("bits") == 2),
    refused_before("1.23", GATHER, "with 8 bits", lambda node: node.get("bits") == 8),
    refused_before("1.24", "ms.MatMulNBits", "with 2 bits", lambda node: node.get("bits") == 2),
    refused_before("1.23", "ms.MatMulNBits", "with 8 bits", lambda node: node.get("bits") == 8),
    wrong_before("1.16", "ms.MultiHeadAttention", "without a bias", lambda node: not node.has(3)),
    refused_before("1.19", "ms.MatMulNBits", "with a bias", lambda node: node.has(5)),
    KernelFault(
        "ms.MatMulNBits",
        "block by block without zero points",
        releases_from("1.22"),
        _rounds_whole_rows,
        is_silent=True,
        is_on_arm=True,
        binds_only_rules=True,
    ),
)
