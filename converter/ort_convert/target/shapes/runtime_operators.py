"""Shape rules for ONNX Runtime's own operators, of which onnx knows nothing."""

from ort_convert.graph.elements import UINT8
from ort_convert.graph.value_types import Dimension, Shape, shape_of
from ort_convert.target.shapes.arithmetic import (
    gemm,
    layer_normalization,
    like_input,
    matmul,
    matrix_product,
    recurrent,
)
from ort_convert.target.shapes.dims import Dims, replaced
from ort_convert.target.shapes.layout import concat, count_range, unsqueeze
from ort_convert.target.shapes.symbolic_node import ShapeRule, SymbolicNode
from ort_convert.target.shapes.windows import conv, global_pool, pool


def _fused_matmul(node: SymbolicNode) -> Shape:
    def operand(index: int, letter: str) -> Dims:
        shape = node.shape(index)
        if node.get(f"transBatch{letter}") and len(shape) > 2:
            shape = (*shape[1:-1], shape[0], shape[-1])
        if node.get(f"trans{letter}") and len(shape) > 1:
            shape = (*shape[:-2], shape[-1], shape[-2])
        return shape

    return matrix_product(node, operand(0, "A"), operand(1, "B"), bool(node.get("transB")))


def _bnb4_matmul(node: SymbolicNode) -> Shape:
    return replaced(node.shape(0), -1, node.get("N" if node.flag("transB", 1) else "K"))


def _gather_quantized(node: SymbolicNode) -> Shape:
    shape = replaced(node.shape(0), node.get("gather_axis"), *node.shape(1))
    per_byte = 8 // node.get("bits", 4) if node.element(0) == UINT8 else 1
    return replaced(shape, -1, node.sizes.multiply(shape[-1], per_byte))


def _embedding(node: SymbolicNode) -> list[Shape]:
    batch, length = node.shape(0, rank=2)
    hidden = (batch, length, node.shape(2, rank=2)[1])
    return [hidden, (batch,), hidden]


def _attention(node: SymbolicNode, past: int) -> list[Shape]:
    sizes, heads = node.sizes, node.get("num_heads")
    batch, length, _ = node.shape(0, rank=3)
    widths = node.ints("qkv_hidden_sizes")
    width = widths[2] if widths else sizes.floor_divide(node.shape(1, rank=2)[1], 3)
    total = sizes.add(node.shape(past, rank=5)[3], length) if node.has(past) else length
    if node.get("past_present_share_buffer"):
        total = None
    return [(batch, length, width), (2, batch, heads, total, sizes.floor_divide(width, heads))]


def _multi_head_attention(node: SymbolicNode) -> list[Shape]:
    sizes, heads, query = node.sizes, node.get("num_heads"), node.shape(0)
    batch, length = query[:2]
    if len(query) == 5:  # The query, the key and the value are packed in one input.
        return [(batch, length, sizes.multiply(query[2], query[4]))]
    if not node.has(2):
        return [query if node.has(1) else (batch, length, None)]
    value = shape_of(node.inputs[2]) or ()
    if len(value) != 3:
        return [(batch, length, sizes.multiply(value[1], value[3]) if value else None)]
    total = sizes.add(node.shape(6, rank=4)[2], value[1]) if node.has(6) else value[1]
    caches: list[Shape] = [
        (batch, heads, None if node.has(8) else total, sizes.floor_divide(width, heads))
        for width in (query[2], value[2])
    ]
    return [(batch, length, value[2]), *caches]


def _group_query_attention(node: SymbolicNode) -> list[Shape]:
    sizes, heads, shared = node.sizes, node.get("num_heads"), node.get("kv_num_heads")
    batch, length, width = node.shape(0, rank=3)
    head = sizes.floor_divide(width, heads if node.has(1) else heads + 2 * shared)
    output = (batch, length, width if node.has(1) else sizes.multiply(head, heads))
    past: Dimension = 0
    if node.has(3):
        _, _, past, head = node.shape(3, rank=4)
    total = node.values(6)[0] if shape_of(node.inputs[6]) in ((), (1,)) else None
    return [output, *[(batch, shared, sizes.maximum(past, total), head)] * 2]


def _halved(node: SymbolicNode) -> Shape:
    shape = node.shape(0)
    return replaced(shape, -1, node.sizes.floor_divide(shape[-1], 2))


RULES: dict[str, ShapeRule] = {
    # The runtime adds these to the default domain.
    "Affine MemcpyFromHost MemcpyToHost ParametricSoftplus Scale ScaledTanh": like_input,
    "ImageScaler": lambda node: node.shape(0)[:4],
    "SimplifiedLayerNormalization": layer_normalization,
    # The others are in its own domain.
    "ms.BiasAdd ms.BiasDropout ms.BiasGelu ms.BiasSoftmax ms.FastGelu ms.Gelu": like_input,
    "ms.DequantizeLinear ms.QLinearLeakyRelu ms.QLinearSigmoid ms.QLinearSoftmax": like_input,
    "ms.GroupNorm ms.Inverse ms.LongformerAttention ms.MoE ms.MurmurHash3": like_input,
    "ms.QMoE ms.QuantizeLinear ms.QuickGelu ms.RotaryEmbedding ms.Trilu": like_input,
    "ms.Attention": lambda node: _attention(node, past=4),
    "ms.BiasSplitGelu": _halved,
    "ms.CDist": lambda node: (node.shape(0, rank=2)[0], node.shape(1, rank=2)[0]),
    "ms.DynamicQuantizeLSTM": recurrent,
    "ms.DynamicQuantizeMatMul ms.MatMulInteger16 ms.MatMulIntegerToFloat": matmul,
    "ms.EmbedLayerNormalization ms.QEmbedLayerNormalization": _embedding,
    "ms.ExpandDims": unsqueeze,
    "ms.FusedConv": conv,
    "ms.FusedGemm": gemm,
    "ms.FusedMatMul ms.FusedMatMulActivation ms.TransposeMatMul": _fused_matmul,
    "ms.GatherBlockQuantized": _gather_quantized,
    "ms.GroupQueryAttention": _group_query_attention,
    "ms.MatMulBnb4": _bnb4_matmul,
    "ms.MatMulNBits": lambda node: replaced(node.shape(0), -1, node.get("N")),
    "ms.MultiHeadAttention": _multi_head_attention,
    "ms.NhwcConv ms.NhwcFusedConv": lambda node: conv(node, channels_last=True),
    "ms.NhwcMaxPool": lambda node: pool(node, channels_last=True),
    "ms.QAttention": lambda node: _attention(node, past=8),
    "ms.QGemm": lambda node: gemm(node, second=3),
    "ms.QLinearAdd ms.QLinearMul": lambda node: node.broadcast(*map(node.shape, (0, 3))),
    "ms.QLinearAveragePool": pool,
    "ms.QLinearConcat": lambda node: concat(node, range(2, len(node.inputs), 3)),
    "ms.QLinearConv": lambda node: conv(node, weights=3),
    "ms.QLinearGlobalAveragePool": global_pool,
    "ms.QLinearWhere": lambda node: node.broadcast(*map(node.shape, (0, 1, 4))),
    "ms.Range": count_range,
    "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization": (
        lambda node: [node.shape(0), None, None, node.shape(0)]
    ),
}
