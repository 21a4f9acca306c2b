"""Where a release has a kernel for a node, and yet fails on it or computes it wrongly.

No schema tells these. The rules, `oldest_runtime` and `validate` all read this one table.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from ort_convert.graph.elements import UINT8
from ort_convert.graph.model import Operation, Tensor
from ort_convert.graph.value_types import Dimension, Shape, TensorType, ValueType, shape_of
from ort_convert.onnx_format.numbers import unpack_ints
from ort_convert.operators.releases import (
    Releases,
    releases_before,
    releases_between,
    releases_from,
)
from ort_convert.streams.payloads import chunks_of

MS = "com.microsoft."
# Marks a layer norm that stands for a spelled-out one. onnx and the runtime skip such a name.
STABLE_VARIANCE = "__stable_variance"


class Use(NamedTuple):
    """A node, with what the faults depend on."""

    operation: Operation
    inputs: Sequence[str]
    type_of: Callable[[str], ValueType | None]
    constant_of: Callable[[str], Tensor | None] = lambda _: None

    def get(self, attribute: str, default: object = None) -> object:
        return self.operation.get(attribute, default)

    def ints(self, attribute: str) -> Sequence[int]:
        return unpack_ints(self.operation.get(attribute, b""))

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and bool(self.inputs[index])

    def element(self, index: int) -> int:
        found = self.type_of(self.inputs[index]) if self.has(index) else None
        return found.element if isinstance(found, TensorType) else 0

    def shape(self, index: int) -> Shape:
        return shape_of(self.type_of(self.inputs[index])) if self.has(index) else None

    def size(self, index: int, axis: int) -> Dimension:
        shape = self.shape(index)
        return shape[axis] if shape and -len(shape) <= axis < len(shape) else None

    def constant(self, index: int) -> Tensor | None:
        return self.constant_of(self.inputs[index]) if self.has(index) else None


class Fault(NamedTuple):
    label: str
    condition: str  # It follows "cannot compute OPERATOR".
    releases: Releases  # Those that have the fault.
    applies: Callable[[Use], object]
    is_silent: bool = False  # Whether the file loads and runs, to a wrong result.
    platform: str | None = None  # Where only some of its processors are affected.
    # For a rounding that the operator allows, or an input that the app may never give.
    binds_only_rules: bool = False


def _miscounts_padding(use: Use) -> bool:
    """The kernel ends its windows by the wrong entry of `pads`, on all axes but the last."""
    window = use.ints("kernel_shape")
    rank = len(window)
    if use.operation.since_version < 19 or not use.get("count_include_pad") or rank < 2:
        return False
    strides, dilations = (use.ints(name) or (1,) * rank for name in ("strides", "dilations"))
    sizes = [use.size(0, axis + 2) for axis in range(rank)]
    pads = _pads(use, sizes, strides)
    if pads is None or (len(pads), len(strides)) != (2 * rank, rank):
        return True
    for axis, size in enumerate(sizes[:-1]):
        taken, meant = pads[2 * axis + 1], pads[rank + axis]
        if use.get("ceil_mode") or max(dilations) > 1:
            overhang = max(taken, meant)
        elif isinstance(size, int) and strides[axis] > 0:
            overhang = meant - (size + pads[axis] + meant - window[axis]) % strides[axis]
        else:
            overhang = meant
        if min(overhang, taken) != min(overhang, meant):
            return True
    return False


def _pads(use: Use, sizes: Sequence[Dimension], strides: Sequence[int]) -> Sequence[int] | None:
    """None where they follow from sizes that are not known."""
    mode, window = use.get("auto_pad"), use.ints("kernel_shape")
    if mode not in ("SAME_UPPER", "SAME_LOWER"):
        return (mode != "VALID" and use.ints("pads")) or (0,) * 2 * len(window)
    totals = []
    for size, width, stride in zip(sizes, window, strides, strict=False):
        if stride < 1 or (stride > 1 and not isinstance(size, int)):
            return None
        totals.append(max(0, width - 1 - ((size - 1) % stride if isinstance(size, int) else 0)))
    smaller, larger = [n // 2 for n in totals], [n - n // 2 for n in totals]
    return smaller + larger if mode == "SAME_UPPER" else larger + smaller


def _has_packed_zero_points(use: Use) -> bool:
    return use.element(0) == UINT8 and use.has(3)


def _has_odd_zero_points(use: Use) -> bool:
    blocks = use.size(2, -1)
    is_odd = not isinstance(blocks, int) or blocks % 2 == 1
    return _has_packed_zero_points(use) and use.get("bits", 4) == 4 and is_odd


def _activates_groups(use: Use) -> bool:
    """With SME, the activation reaches the first group only. One filter a group is spared."""
    groups, filters = use.get("group", 1), use.size(1, 0)
    widths = [use.size(1, axis) for axis in (2, 3, 4)]
    is_narrow = any(isinstance(width, int) and width < 3 for width in widths[:2])
    is_other_rank = filters is not None and (widths[1] is None or widths[2] is not None)
    is_spared = groups in (1, filters) or is_narrow or is_other_rank
    return bool(use.get("activation")) and not is_spared


def _looks_signed(use: Use) -> bool:
    """With SME, weights whose zero points are all 0 are read as int8."""
    zeros = use.constant(3)
    is_zero = not any(map(any, chunks_of(zeros.payload))) if zeros else not use.has(3)
    return use.element(1) == UINT8 and is_zero


def _rounds_whole_rows(use: Use) -> bool:
    """KleidiAI's kernel gives each row of the input one scale, and the others give each block."""
    get = use.operation.get
    has_whole_blocks = get("K", 0) % max(32, get("block_size", 0)) == 0
    return (
        get("accuracy_level") == 4 and get("bits", 4) == 4 and has_whole_blocks and not use.has(3)
    )


def _groups_queries(use: Use) -> bool:
    queries, keys = use.size(0, 1), use.size(1, 1)
    if use.get("kv_num_heads"):
        queries, keys = (use.operation.get(f"{kind}_num_heads") for kind in ("q", "kv"))
    return isinstance(queries, int) and isinstance(keys, int) and queries > keys > 1


def _broadcasts_to_empty(use: Use) -> bool:
    """An empty stack fails beside a single matrix. Empty transposed ones count as a single one."""
    left, right = use.shape(0) or (), use.shape(1) or ()
    is_flattened = set(right[:-2]) <= {1} and len(left) >= len(right) and not use.get("transA")
    if min(len(left), len(right)) < 2 or is_flattened:
        return False

    def may_be_zero(size: Dimension) -> bool:
        return not (isinstance(size, int) and size)

    has_no_rows = bool(use.get("transB")) and may_be_zero(right[-2])
    return any(
        (a == 1 != b and (may_be_zero(b) or has_no_rows)) or (b == 1 and may_be_zero(a))
        for a, b in zip_longest(left[-3::-1], right[-3::-1], fillvalue=1)
    )


FAULTS = (
    *(
        Fault(
            label,
            "where it broadcasts to a size that may be 0",
            releases_before("1.32"),
            _broadcasts_to_empty,
            binds_only_rules=True,
        )
        for label in ("MatMul", MS + "FusedMatMul")
    ),
    Fault(
        "Attention",
        "with fewer heads of keys than of queries",
        releases_before("1.24"),
        _groups_queries,
        is_silent=True,
    ),
    Fault(
        "AveragePool",
        "with count_include_pad and uneven pads",
        releases_between("1.21", "1.24"),
        _miscounts_padding,
        is_silent=True,
    ),
    Fault(
        "DFT",
        "with both inverse and onesided",
        releases_before("1.27"),
        lambda use: use.get("inverse") and use.get("onesided"),
    ),
    *(
        Fault(label, "in blocks", releases_before("1.19"), lambda use: use.get("block_size"))
        for label in ("DequantizeLinear", "QuantizeLinear")
    ),
    Fault(
        "LayerNormalization",
        "under a large mean as exactly as the nodes that it stands for",
        releases_before("1.27"),
        lambda use: use.get(STABLE_VARIANCE),
        is_silent=True,
    ),
    Fault(
        MS + "DynamicQuantizeMatMul",
        "with uint8 weights at zero point 0",
        releases_from("1.24"),
        _looks_signed,
        is_silent=True,
        platform="arm",
    ),
    Fault(
        MS + "FusedConv",
        "with the activation HardSwish",
        releases_before("1.30"),
        lambda use: use.get("activation") == "HardSwish",
    ),
    Fault(
        MS + "FusedConv",
        "with groups and an activation",
        releases_between("1.23", "1.26"),
        _activates_groups,
        is_silent=True,
        platform="arm",
    ),
    Fault(
        MS + "GatherBlockQuantized",
        "on bytes",
        releases_before("1.22"),
        lambda use: use.element(0) == UINT8,
    ),
    Fault(
        MS + "GatherBlockQuantized",
        "on bytes with zero points",
        releases_before("1.23"),
        _has_packed_zero_points,
    ),
    Fault(
        MS + "GatherBlockQuantized",
        "with an odd count of four-bit zero points in a row",
        releases_between("1.23", "1.26"),
        _has_odd_zero_points,
        is_silent=True,
    ),
    *(
        Fault(
            MS + op_type,
            f"with {bits} bits",
            releases_before(first),
            lambda use, bits=bits: use.get("bits") == bits,  # type: ignore[misc]
        )
        for op_type, bits, first in (
            ("GatherBlockQuantized", 2, "1.27"),
            ("GatherBlockQuantized", 8, "1.23"),
            ("MatMulNBits", 2, "1.24"),
            ("MatMulNBits", 8, "1.23"),
        )
    ),
    Fault(
        MS + "MultiHeadAttention",
        "without a bias",
        releases_before("1.16"),
        lambda use: not use.has(3),
        is_silent=True,
    ),
    Fault(MS + "MatMulNBits", "with a bias", releases_before("1.19"), lambda use: use.has(5)),
    Fault(
        MS + "MatMulNBits",
        "block by block without zero points",
        releases_from("1.22"),
        _rounds_whole_rows,
        is_silent=True,
        platform="arm",
        binds_only_rules=True,
    ),
)
LABELS_WITH_FAULTS = frozenset(fault.label for fault in FAULTS)


def faults_of(use: Use, platform: str | None) -> list[Fault]:
    """With no platform named, a file may come to run on any."""
    label = use.operation.label
    return [
        fault
        for fault in (FAULTS if label in LABELS_WITH_FAULTS else ())
        if fault.label == label
        and (not platform or fault.platform in (None, platform))
        and fault.applies(use)
    ]
