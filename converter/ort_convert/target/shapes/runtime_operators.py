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
from ort_convert.target.shapes.layout import concat, count_range, unsqueeze
from ort_convert.target.shapes.site import Dims, Rule, Site, broadcast, for_each, replaced
from ort_convert.target.shapes.windows import conv, global_pool, pool


def _broadcast_of(*indices: int) -> Rule:
    return lambda site: broadcast(site.sizes, *map(site.shape, indices))


def _fused_matmul(site: Site) -> Shape:
    def operand(index: int, letter: str) -> Dims:
        shape = site.shape(index)
        if site.get(f"transBatch{letter}") and len(shape) > 2:
            shape = (*shape[1:-1], shape[0], shape[-1])
        if site.get(f"trans{letter}") and len(shape) > 1:
            shape = (*shape[:-2], shape[-1], shape[-2])
        return shape

    return matrix_product(site, operand(0, "A"), operand(1, "B"), bool(site.get("transB")))


def _bnb4_matmul(site: Site) -> Shape:
    return replaced(site.shape(0), -1, site.get("N" if site.flag("transB", 1) else "K"))


def _gather_quantized(site: Site) -> Shape:
    shape = replaced(site.shape(0), site.get("gather_axis"), *site.shape(1))
    per_byte = 8 // site.get("bits", 4) if site.element(0) == UINT8 else 1
    return replaced(shape, -1, site.sizes.multiply(shape[-1], per_byte))


def _embedding(site: Site) -> list[Shape]:
    batch, length = site.shape(0, rank=2)
    hidden = (batch, length, site.shape(2, rank=2)[1])
    return [hidden, (batch,), hidden]


def _attention(site: Site, past: int) -> list[Shape]:
    sizes, heads = site.sizes, site.get("num_heads")
    batch, length, _ = site.shape(0, rank=3)
    widths = site.ints("qkv_hidden_sizes")
    width = widths[2] if widths else sizes.floor_divide(site.shape(1, rank=2)[1], 3)
    total = sizes.add(site.shape(past, rank=5)[3], length) if site.has(past) else length
    if site.get("past_present_share_buffer"):
        total = None
    return [(batch, length, width), (2, batch, heads, total, sizes.floor_divide(width, heads))]


def _multi_head_attention(site: Site) -> list[Shape]:
    sizes, heads, query = site.sizes, site.get("num_heads"), site.shape(0)
    batch, length = query[:2]
    if len(query) == 5:  # Query, key and value in one.
        return [(batch, length, sizes.multiply(query[2], query[4]))]
    if not site.has(2):
        return [query if site.has(1) else (batch, length, None)]
    value = shape_of(site.inputs[2]) or ()
    if len(value) != 3:
        return [(batch, length, sizes.multiply(value[1], value[3]) if value else None)]
    total = sizes.add(site.shape(6, rank=4)[2], value[1]) if site.has(6) else value[1]
    caches: list[Shape] = [
        (batch, heads, None if site.has(8) else total, sizes.floor_divide(width, heads))
        for width in (query[2], value[2])
    ]
    return [(batch, length, value[2]), *caches]


def _group_query_attention(site: Site) -> list[Shape]:
    sizes, heads, shared = site.sizes, site.get("num_heads"), site.get("kv_num_heads")
    batch, length, width = site.shape(0, rank=3)
    head = sizes.floor_divide(width, heads if site.has(1) else heads + 2 * shared)
    output = (batch, length, width if site.has(1) else sizes.multiply(head, heads))
    past: Dimension = 0
    if site.has(3):
        _, _, past, head = site.shape(3, rank=4)
    total = site.values(6)[0] if shape_of(site.inputs[6]) in ((), (1,)) else None
    return [output, *[(batch, shared, sizes.maximum(past, total), head)] * 2]


def _halved(site: Site) -> Shape:
    shape = site.shape(0)
    return replaced(shape, -1, site.sizes.floor_divide(shape[-1], 2))


MICROSOFT: dict[str, Rule] = {
    "BiasAdd BiasGelu BiasSoftmax FastGelu Gelu GroupNorm Inverse QuickGelu Trilu": like_input,
    "DequantizeLinear QLinearLeakyRelu QLinearSigmoid QLinearSoftmax QuantizeLinear": like_input,
    "BiasDropout LongformerAttention MoE MurmurHash3 QMoE RotaryEmbedding": like_input,
    "Attention": lambda site: _attention(site, past=4),
    "BiasSplitGelu": _halved,
    "CDist": lambda site: (site.shape(0, rank=2)[0], site.shape(1, rank=2)[0]),
    "DynamicQuantizeLSTM": recurrent,
    "DynamicQuantizeMatMul MatMulInteger16 MatMulIntegerToFloat": matmul,
    "EmbedLayerNormalization QEmbedLayerNormalization": _embedding,
    "ExpandDims": unsqueeze,
    "FusedConv": conv,
    "FusedGemm": gemm,
    "FusedMatMul FusedMatMulActivation TransposeMatMul": _fused_matmul,
    "GatherBlockQuantized": _gather_quantized,
    "GroupQueryAttention": _group_query_attention,
    "MatMulBnb4": _bnb4_matmul,
    "MatMulNBits": lambda site: replaced(site.shape(0), -1, site.get("N")),
    "MultiHeadAttention": _multi_head_attention,
    "NhwcConv": lambda site: conv(site, channels_last=True, kernel_axes=slice(1, -1)),
    "NhwcFusedConv": lambda site: conv(site, channels_last=True),
    "NhwcMaxPool": lambda site: pool(site, channels_last=True),
    "QAttention": lambda site: _attention(site, past=8),
    "QGemm": lambda site: gemm(site, second=3),
    "QLinearAdd QLinearMul": _broadcast_of(0, 3),
    "QLinearAveragePool": pool,
    "QLinearConcat": lambda site: concat(site, range(2, len(site.inputs), 3)),
    "QLinearConv": lambda site: conv(site, weights=3),
    "QLinearGlobalAveragePool": global_pool,
    "QLinearWhere": _broadcast_of(0, 1, 4),
    "Range": count_range,
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": (
        lambda site: [site.shape(0), None, None, site.shape(0)]
    ),
}
IN_DEFAULT_DOMAIN: dict[str, Rule] = {
    "Affine ParametricSoftplus Scale ScaledTanh": like_input,
    "ImageScaler": lambda site: site.shape(0)[:4],
    "MemcpyFromHost MemcpyToHost": like_input,
    "SimplifiedLayerNormalization": layer_normalization,
}
RULES: dict[str, Rule] = {
    label: rule
    for domain, table in (("com.microsoft", MICROSOFT), ("", IN_DEFAULT_DOMAIN))
    for names, rule in table.items()
    for label in for_each(names, rule, domain)
}
