"""The faults of the kernels of standard operators, other than those that have a window."""

from itertools import zip_longest

import numpy as np

from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import BFLOAT16, BOOL, DOUBLE, FIRST_FLOAT8, FLOAT16
from ort_convert.graph.model import MAX_RANK
from ort_convert.graph.streams.payloads import read_all
from ort_convert.graph.value_types import Dimension
from ort_convert.target.faults.fault import (
    FOR_SOME_INPUTS,
    KernelFault,
    always_refused,
    refused_before,
    wrong_before,
)
from ort_convert.target.operators.contents import integers_of
from ort_convert.target.operators.misfits import sizes_differ
from ort_convert.target.operators.releases import releases_between, releases_from
from ort_convert.target.operators.traits import REDUCTIONS
from ort_convert.target.operators.typed_node import TypedNode, fixed_sizes

NORMS = "LayerNormalization RMSNormalization SimplifiedLayerNormalization"
RECURRENT = "GRU LSTM RNN"
FROM_SOURCE = "Convert the ONNX source, with --shape for inputs that have none"
IN_FLOAT = "Cast to float around it"
MOST_READ = 1 << 20  # A constant mask with more elements is not read.


def _numbers(node: TypedNode, index: int) -> list[int]:
    return fixed_sizes(integers_of(node.constant(index))) or []


def _is_many(node: TypedNode, index: int) -> bool:
    return any(sizes_differ(size, 1) for size in node.shape(index) or ())


def _may_group(node: TypedNode) -> bool:
    """Whether Attention may have fewer heads of keys than of queries."""
    if node.get("kv_num_heads"):
        return bool(node.get("kv_num_heads") != node.get("q_num_heads"))
    return node.size(0, 1) != 1 and (node.size(0, 1) is None or node.size(0, 1) != node.size(1, 1))


def _groups_per_head(node: TypedNode) -> bool:
    has_heads = node.has(3) and node.rank(3) not in (1, 2) and node.size(3, -3) != 1
    return has_heads or (node.element(0) == FLOAT16 and node.rank(0) != 4)


def broadcasts_mask(node: TypedNode) -> object:
    """The kernel wants a row of the mask for each query."""
    queries = node.size(0, -2)
    if node.rank(3) in (0, 1) or node.size(3, -2) != 1:
        return node.rank(3) in (0, 1)
    return queries != 1 and (isinstance(queries, int) or FOR_SOME_INPUTS)


def _orders_steps_wrongly(node: TypedNode) -> bool:
    """Older kernels cap the scores after the mask, and number the scores' stages otherwise."""
    is_masked = node.has(3) or node.has(6) or node.get("is_causal")
    return bool(node.get("softcap") and is_masked) or any(node.outputs[3:])


def _may_hide_row(node: TypedNode) -> object:
    """Newer kernels give zeros for a query whose keys all have the lowest number, or False."""
    mask = node.constant(3)
    if mask and mask.dims and 0 < mask.element_count <= MOST_READ and not node.get("is_causal"):
        flat = np.frombuffer(read_all(mask.payload), dtype_of(mask.element))
        rows = flat.reshape(-1, mask.dims[-1])
        lowest = np.finfo(rows.dtype).min if rows.dtype.kind == "f" else 0
        return (rows.max(-1) <= lowest).any()
    return node.has(3) and FOR_SOME_INPUTS


def mask_lacks(node: TypedNode) -> int:
    """How many more keys there are than the mask has columns, if that is known."""
    keys, past = node.size(1, -2), node.size(4, -2) if node.has(4) else 0
    columns = node.size(3, -1)
    if isinstance(keys, int) and isinstance(past, int) and isinstance(columns, int):
        return keys + past - columns
    return 0


def normalised(node: TypedNode) -> tuple[Dimension, ...]:
    """The sizes that a norm averages over. If their count is not known, there may be any."""
    shape, axis = node.shape(0), node.get("axis", -1)
    return shape[axis:] if shape else (None,) * (min(-axis, MAX_RANK) if axis < 0 else MAX_RANK)


def broadcasts(node: TypedNode, index: int) -> bool:
    """Whether a gain or a bias may have another shape than the normalised axes."""
    shape, sizes = node.shape(index), normalised(node)
    if shape is None:
        return False
    pairs = zip_longest(shape[::-1], sizes[::-1], fillvalue=1)
    return any(own != size and 1 in (own, size) for own, size in pairs)


def misfits(node: TypedNode, index: int) -> bool:
    """Older kernels take a gain or a bias of any shape that has the right count of elements."""
    pairs = zip((node.shape(index) or ())[::-1], normalised(node)[::-1], strict=False)
    return any(own != 1 and sizes_differ(own, size) for own, size in pairs)


def _is_unusual_lrn(node: TypedNode) -> bool:
    is_positive = min(node.get("alpha", 1), node.get("beta", 1)) > 0
    return node.rank(0) not in (None, 4) or node.get("size", 1) % 2 == 0 or not is_positive


def _lacks_alpha(node: TypedNode) -> bool:
    has_default = {"Elu", "HardSigmoid", "LeakyRelu", "ThresholdedRelu"}
    is_given = node.get("activation_alpha") and node.get("activation_beta")
    return not (is_given or has_default.isdisjoint(node.get("activations", ())))


def _padded_axes(node: TypedNode, mode: str) -> list[tuple[Dimension, int, int]]:
    """The size and the two pads of each axis, if the Pad has this mode and its pads are known."""
    pads = (node.ints("pads") or _numbers(node, 1)) if node.get("mode") == mode else ()
    axes = _numbers(node, 3) if node.has(3) else range(len(pads) // 2)
    sizes = [node.size(0, axis) for axis in axes]
    return list(zip(sizes, pads, pads[len(pads) // 2 :], strict=False))


def _pads_beyond(node: TypedNode, mode: str, spare: int) -> bool:
    """Whether a pad in this mode is larger than its axis less `spare` cells."""
    axes = _padded_axes(node, mode)
    return any(isinstance(size, int) and max(pads) > max(0, size - spare) for size, *pads in axes)


def _refills_axis(node: TypedNode) -> object:
    """Older kernels leave the result unwritten if no cell of the input is left to copy."""
    axes = _padded_axes(node, "constant")
    cuts = [(size, -min(pads)) for size, *pads in axes if min(pads) < 0 < max(pads)]
    is_sure = any(isinstance(size, int) and 0 < size <= cut for size, cut in cuts)
    return is_sure or (any(not isinstance(size, int) for size, _ in cuts) and FOR_SOME_INPUTS)


def _scatters_other_type(node: TypedNode) -> bool:
    element, reduction = node.element(0), node.get("reduction", "none")
    if reduction not in ("min", "max"):
        return reduction != "none" and element in (FLOAT16, BFLOAT16)
    return element in (BFLOAT16, BOOL) or (element, node.operation.label) == (FLOAT16, "ScatterND")


def _has_several_zero_points(node: TypedNode) -> bool:
    zeros = node.constant(5)
    return _is_many(node, 5) and (not zeros or len({*read_all(zeros.payload)}) > 1)


def _inverts_one_side(node: TypedNode) -> bool:
    return bool(node.get("inverse") and node.get("onesided"))


def _may_cut_spectrum(node: TypedNode) -> bool:
    bins = node.size(0, (*_numbers(node, 2), node.get("axis", -2))[0])
    return node.has(1) and [length // 2 + 1 for length in _numbers(node, 1)] != [bins]


def _is_noop(node: TypedNode) -> bool:
    return bool(node.get("noop_with_empty_axes")) and (not node.has(1) or node.size(1, 0) == 0)


STANDARD_FAULTS = (
    always_refused(
        "Attention",
        "with a mask that lacks a column for each key",
        mask_lacks,
        "Expand or pad the mask",
    ),
    always_refused(
        "Attention",
        "with a scale of 0 or less",
        lambda node: node.get("scale", 1) <= 0,
        "Scale the queries with a Mul",
    ),
    always_refused(
        "Attention", "with a mask that lacks a row for each query", broadcasts_mask, FROM_SOURCE
    ),
    always_refused(
        "Cast",
        "with saturate=0 to a type that is no float8",
        lambda node: node.get("saturate") == 0 and node.get("to") < FIRST_FLOAT8,
        FROM_SOURCE,
    ),
    always_refused(
        "ConvInteger",
        "with a zero point for each filter",
        lambda node: _is_many(node, 3),
        "Quantise the weights per tensor",
    ),
    always_refused("GRU LSTM", "on doubles", lambda node: node.element(0) == DOUBLE, IN_FLOAT),
    always_refused(
        RECURRENT,
        "with layout=1 or without hidden_size",
        lambda node: node.get("layout") or not node.get("hidden_size"),
        FROM_SOURCE,
    ),
    always_refused(
        "LRN",
        "unless it has four dimensions, an odd size, and alpha and beta above 0",
        _is_unusual_lrn,
        FROM_SOURCE,
    ),
    always_refused(
        "MatMulInteger QLinearMatMul",
        "with a zero point for each row",
        lambda node: _is_many(node, 2),
        "Quantise the left operand per tensor",
    ),
    always_refused(
        "Pad",
        "where it reflects more cells than the axis has",
        lambda node: _pads_beyond(node, "reflect", 1),
        "Pad in smaller steps",
    ),
    always_refused(
        "ScatterElements ScatterND",
        "with this reduction on this type",
        _scatters_other_type,
        IN_FLOAT,
    ),
    always_refused(
        "Einsum",
        "with capitals and no result",
        lambda node: "->" not in (text := node.get("equation", "")) and text != text.lower(),
        'Write out the result after "->"',
    ),
    wrong_before(
        "1.24",
        "Attention",
        "with fewer heads of keys than of queries",
        lambda node: _may_group(node) and (node.rank(0) != 4 or node.size(1, 1) != 1),
    ),
    wrong_before(
        "1.25",
        "Attention",
        "with grouped heads, and a mask for each or float16 in three dimensions",
        lambda node: _may_group(node) and _groups_per_head(node),
    ),
    wrong_before("1.25", "Attention", "with nonpad_kv_seqlen", lambda node: node.has(6)),
    wrong_before(
        "1.27",
        "Attention",
        "with softcap and a mask, or with its scores as an output",
        _orders_steps_wrongly,
    ),
    wrong_before("1.28", "Attention", "with a mask that hides a whole row", _may_hide_row),
    wrong_before(
        "1.28",
        "Attention",
        "with is_causal, for one query or with nonpad_kv_seqlen",
        lambda node: (
            node.get("is_causal")
            and (node.has(6) or (node.size(0, -2) == 1 != node.size(1, -2) and not node.has(4)))
        ),
    ),
    wrong_before(
        "1.16", "GRU LSTM", "with Softplus", lambda node: "Softplus" in node.get("activations", ())
    ),
    wrong_before("1.21", "BatchNormalization", "on a vector", lambda node: node.rank(0) == 1),
    KernelFault(
        "Clip",
        "on float16 with an open bound",
        releases_between("1.19", "1.19"),
        lambda node: (
            node.element(0) == FLOAT16
            and node.operation.since_version > 11
            and not (node.has(1) and node.has(2))
        ),
        is_silent=True,
    ),
    wrong_before("1.27", "DFT", "with both inverse and onesided", _inverts_one_side),
    wrong_before("1.27", "DFT", "in two dimensions", lambda node: node.rank(0) == 2),
    wrong_before(
        "1.29",
        "DFT",
        "with inverse, onesided and a dft_length that may not fit",
        lambda node: _inverts_one_side(node) and _may_cut_spectrum(node),
    ),
    refused_before(
        "1.19", "DequantizeLinear QuantizeLinear", "in blocks", lambda node: node.get("block_size")
    ),
    wrong_before(
        "1.31",
        "DequantizeLinear",
        "to another type than its scale's",
        lambda node: node.get("output_dtype", 0) not in (0, node.element(1)),
    ),
    wrong_before(
        "1.32",
        "QuantizeLinear",
        "with a scale of another type",
        lambda node: node.operation.since_version >= 23 and node.element(0) != node.element(1),
    ),
    wrong_before(
        "1.30",
        "QuantizeLinear",
        "on float16, which it rounds towards 0",
        lambda node: node.element(0) == FLOAT16 and not node.get("block_size"),
    ),
    wrong_before(
        "1.24",
        NORMS,
        "with a gain or bias that broadcasts",
        lambda node: broadcasts(node, 1) or broadcasts(node, 2),
    ),
    KernelFault(
        NORMS,
        "with a gain or bias of another shape",
        releases_from("1.24"),
        lambda node: misfits(node, 1) or misfits(node, 2),
        FROM_SOURCE,
    ),
    KernelFault(
        NORMS,
        "over one element",
        releases_between("1.21", "1.23"),
        lambda node: {*normalised(node)} == {1},
        is_silent=True,
    ),
    wrong_before(
        "1.16",
        "MeanVarianceNormalization",
        "except on images, with or without their channels",
        lambda node: node.rank(0) != 4 or node.ints("axes") not in ((), (0, 2, 3), (0, 1, 2, 3)),
    ),
    wrong_before("1.24", "Pad", "where it crops a whole axis and pads it again", _refills_axis),
    wrong_before(
        "1.31",
        "Pad",
        "where it wraps more cells than the axis has",
        lambda node: _pads_beyond(node, "wrap", 0),
    ),
    wrong_before(
        "1.27",
        "QLinearConv ms.QLinearConv",
        "with zero points that differ between filters",
        _has_several_zero_points,
    ),
    wrong_before(
        "1.24",
        REDUCTIONS,
        "with noop_with_empty_axes and no axes",
        lambda node: _is_noop(node) and not (node.has(1) and node.operation.label == "ReduceSum"),
    ),
    wrong_before(
        "1.17",
        REDUCTIONS,
        "with an empty name for its axes",
        lambda node: None in node.inputs,
    ),
    wrong_before("1.29", "RNN", "with the default alpha or beta of an activation", _lacks_alpha),
    wrong_before(
        "1.24",
        "RotaryEmbedding",
        "in part without num_heads",
        lambda node: node.get("rotary_embedding_dim") and not node.get("num_heads"),
    ),
    wrong_before(
        "1.18",
        "ScatterElements",
        "with a reduction on float16",
        lambda node: node.element(0) == FLOAT16 and node.get("reduction", "none") != "none",
    ),
    wrong_before(
        "1.31",
        "STFT",
        "on a complex signal",
        lambda node: node.rank(0) != 2 and node.size(0, -1) != 1 and not node.get("onesided"),
    ),
)
