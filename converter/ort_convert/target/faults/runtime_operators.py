"""The faults of the runtime's own operators, and of the nodes that only our rules write."""

from itertools import zip_longest

from ort_convert.graph.elements import UINT8
from ort_convert.graph.streams.payloads import chunks_of
from ort_convert.graph.value_types import Dimension
from ort_convert.target.faults.fault import MS, KernelFault
from ort_convert.target.operators.releases import releases_before, releases_between, releases_from
from ort_convert.target.operators.typed_node import TypedNode

# Marks a layer norm that stands for a spelled-out one. onnx and the runtime skip such a name.
STABLE_VARIANCE = "__stable_variance"


def _has_packed_zero_points(node: TypedNode) -> bool:
    return node.element(0) == UINT8 and node.has(3)


def _has_odd_zero_points(node: TypedNode) -> bool:
    blocks = node.size(2, -1)
    is_odd = not isinstance(blocks, int) or blocks % 2 == 1
    return _has_packed_zero_points(node) and node.get("bits", 4) == 4 and is_odd


def _activates_groups(node: TypedNode) -> bool:
    """With SME, the activation reaches the first group only. One filter a group is spared."""
    groups, filters = node.get("group", 1), node.size(1, 0)
    widths = [node.size(1, axis) for axis in (2, 3, 4)]
    is_narrow = any(isinstance(width, int) and width < 3 for width in widths[:2])
    is_other_rank = filters is not None and (widths[1] is None or widths[2] is not None)
    is_spared = groups in (1, filters) or is_narrow or is_other_rank
    return bool(node.get("activation")) and not is_spared


def _looks_signed(node: TypedNode) -> bool:
    """With SME, weights whose zero points are all 0 are read as int8."""
    zeros = node.constant(3)
    is_zero = not any(map(any, chunks_of(zeros.payload))) if zeros else not node.has(3)
    return node.element(1) == UINT8 and is_zero


def _rounds_whole_rows(node: TypedNode) -> bool:
    """KleidiAI's kernel gives each row of the input one scale, and the others give each block."""
    get = node.operation.get
    has_whole_blocks = get("K", 0) % max(32, get("block_size", 0)) == 0
    return (
        get("accuracy_level") == 4 and get("bits", 4) == 4 and has_whole_blocks and not node.has(3)
    )


def _broadcasts_to_empty(node: TypedNode) -> bool:
    """An empty stack fails beside a single matrix. Empty transposed ones count as a single one."""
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
        f"MatMul {MS}FusedMatMul",
        "where it broadcasts to a size that may be 0",
        releases_before("1.32"),
        _broadcasts_to_empty,
        binds_only_rules=True,
    ),
    KernelFault(
        "LayerNormalization",
        "under a large mean as exactly as the nodes that it stands for",
        releases_before("1.27"),
        lambda node: node.get(STABLE_VARIANCE),
        is_silent=True,
    ),
    KernelFault(
        MS + "DynamicQuantizeMatMul",
        "with uint8 weights at zero point 0",
        releases_from("1.24"),
        _looks_signed,
        is_silent=True,
        is_on_arm=True,
    ),
    KernelFault(
        MS + "FusedConv",
        "with the activation HardSwish",
        releases_before("1.30"),
        lambda node: node.get("activation") == "HardSwish",
    ),
    KernelFault(
        MS + "FusedConv",
        "with groups and an activation",
        releases_between("1.23", "1.26"),
        _activates_groups,
        is_silent=True,
        is_on_arm=True,
    ),
    KernelFault(
        MS + "GatherBlockQuantized",
        "on bytes",
        releases_before("1.22"),
        lambda node: node.element(0) == UINT8,
    ),
    KernelFault(
        MS + "GatherBlockQuantized",
        "on bytes with zero points",
        releases_before("1.23"),
        _has_packed_zero_points,
    ),
    KernelFault(
        MS + "GatherBlockQuantized",
        "with an odd count of four-bit zero points in a row",
        releases_between("1.23", "1.26"),
        _has_odd_zero_points,
        is_silent=True,
    ),
    *(
        KernelFault(
            MS + op_type,
            f"with {bits} bits",
            releases_before(first),
            lambda node, bits=bits: node.get("bits") == bits,  # type: ignore[misc]
        )
        for op_type, bits, first in (
            ("GatherBlockQuantized", 2, "1.27"),
            ("GatherBlockQuantized", 8, "1.23"),
            ("MatMulNBits", 2, "1.24"),
            ("MatMulNBits", 8, "1.23"),
        )
    ),
    KernelFault(
        MS + "MultiHeadAttention",
        "without a bias",
        releases_before("1.16"),
        lambda node: not node.has(3),
        is_silent=True,
    ),
    KernelFault(
        MS + "MatMulNBits", "with a bias", releases_before("1.19"), lambda node: node.has(5)
    ),
    KernelFault(
        MS + "MatMulNBits",
        "block by block without zero points",
        releases_from("1.22"),
        _rounds_whole_rows,
        is_silent=True,
        is_on_arm=True,
        binds_only_rules=True,
    ),
)
