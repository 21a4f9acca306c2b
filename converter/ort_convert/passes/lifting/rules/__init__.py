"""The runtime's own operators, in standard ones.

A rule gets an emitter and the node's inputs, with "" for those omitted, and returns its outputs.
It follows the CPU kernel where that departs from the schema's text. What it does not cover is
refused: an input beyond its parameters, an output that it does not return, and an attribute that
it never asked for and that is not at its default.
"""

from collections.abc import Callable, Sequence

from ort_convert.passes.lifting.rules import (
    activations,
    attention,
    blocks,
    layers,
    legacy,
    norms,
    products,
    quantized,
)

Rule = Callable[..., str | Sequence[str]]

_DEFAULT_DOMAIN: dict[str, Rule] = {
    "Affine": legacy.affine,
    "Crop": legacy.crop,
    "ImageScaler": legacy.image_scaler,
    "LayerNormalization": norms.layer_norm,
    "MeanVarianceNormalization": legacy.mean_variance_norm,
    "MemcpyFromHost": lambda g, x: x,
    "MemcpyToHost": lambda g, x: x,
    "ParametricSoftplus": legacy.parametric_softplus,
    "STFT": legacy.stft_of_rank_two,
    "Scale": lambda g, x: g.times(x, g.attribute("scale")),
    "ScaledTanh": legacy.scaled_tanh,
    "SimplifiedLayerNormalization": norms.simplified_layer_norm,
    "ThresholdedRelu": legacy.thresholded_relu,
}
_MICROSOFT: dict[str, Rule] = {
    "Attention": attention.attention,
    "BiasGelu": lambda g, x, bias: activations.gelu(g, g.Add(x, bias)),
    "DequantizeLinear": quantized.dequantize_linear,
    "DynamicQuantizeMatMul": products.dynamic_quantize_matmul,
    "EmbedLayerNormalization": norms.embed_layer_norm,
    "FastGelu": activations.fast_gelu,
    "FusedConv": layers.fused_conv,
    "FusedGemm": layers.fused_gemm,
    "FusedMatMul": layers.fused_matmul,
    "GatherBlockQuantized": blocks.gather,
    "Gelu": activations.gelu,
    "MatMulIntegerToFloat": products.matmul_integer_to_float,
    "MatMulNBits": blocks.matmul,
    "MultiHeadAttention": attention.multi_head_attention,
    "NhwcConv": layers.nhwc_conv,
    "NhwcFusedConv": layers.nhwc_fused_conv,
    "NhwcMaxPool": layers.nhwc_max_pool,
    "QAttention": attention.quantized_attention,
    "QGemm": products.gemm,
    "QLinearAdd": quantized.binary("Add"),
    "QLinearAveragePool": quantized.pool(quantized.average_pool),
    "QLinearConcat": quantized.concat,
    "QLinearConv": quantized.conv,
    "QLinearGlobalAveragePool": quantized.pool(lambda g, x: g.GlobalAveragePool(x)),
    "QLinearLeakyRelu": quantized.unary(lambda g, x: g.LeakyRelu(x, **g.attributes("alpha"))),
    "QLinearMul": quantized.binary("Mul"),
    "QLinearReduceMean": quantized.unary(quantized.reduce_mean),
    "QLinearSigmoid": quantized.unary(lambda g, x: g.Sigmoid(x)),
    "QLinearSoftmax": quantized.softmax,
    "QLinearWhere": quantized.where,
    "QuantizeLinear": quantized.quantize_linear,
    "QuickGelu": activations.quick_gelu,
    "SkipLayerNormalization": norms.skip_layer_norm,
    "SkipSimplifiedLayerNormalization": norms.skip_simplified_layer_norm,
    "TransposeMatMul": layers.fused_matmul,
}
# Standard operators with the channels of their first input and output last.
_CHANNELS_LAST = (
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace", "LRN"),
    *("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "GridSample", "InstanceNormalization"),
    *("LpPool", "MaxPool", "QLinearConv", "SpaceToDepth"),
)

RULES: dict[str, Rule] = {
    **_DEFAULT_DOMAIN,
    **{f"com.microsoft.{name}": rule for name, rule in _MICROSOFT.items()},
    **{f"com.ms.internal.nhwc.{name}": layers.channels_last for name in _CHANNELS_LAST},
}
