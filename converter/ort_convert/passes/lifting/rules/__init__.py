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
from ort_convert.target.operators.labels import by_label, labels_in

Rule = Callable[..., str | Sequence[str]]

_ROWS: dict[str, Rule] = {
    "Affine": legacy.affine,
    "Crop": legacy.crop,
    "ImageScaler": legacy.image_scaler,
    "LayerNormalization": norms.layer_norm,
    "MeanVarianceNormalization": legacy.mean_variance_norm,
    "MemcpyFromHost MemcpyToHost": lambda g, x: x,
    "ParametricSoftplus": lambda g, x: legacy.scaled(g, g.Softplus, x),
    "STFT": legacy.stft_of_rank_two,
    "Scale": lambda g, x: g.times(x, g.attribute("scale")),
    "ScaledTanh": lambda g, x: legacy.scaled(g, g.Tanh, x),
    "SimplifiedLayerNormalization": norms.simplified_layer_norm,
    "ThresholdedRelu": lambda g, x: activations.thresholded(g, x, g.attribute("alpha", 1.0)),
    "ms.Attention": attention.attention,
    "ms.BiasGelu": lambda g, x, bias: activations.gelu(g, g.Add(x, bias)),
    "ms.DequantizeLinear": quantized.dequantize_linear,
    "ms.DynamicQuantizeMatMul": products.dynamic_quantize_matmul,
    "ms.EmbedLayerNormalization": norms.embed_layer_norm,
    "ms.FastGelu": activations.fast_gelu,
    "ms.FusedConv": layers.fused_conv,
    "ms.FusedGemm": layers.fused_gemm,
    "ms.FusedMatMul ms.TransposeMatMul": layers.fused_matmul,
    "ms.GatherBlockQuantized": blocks.gather,
    "ms.Gelu": activations.gelu,
    "ms.MatMulIntegerToFloat": products.matmul_integer_to_float,
    "ms.MatMulNBits": blocks.matmul,
    "ms.MultiHeadAttention": attention.multi_head_attention,
    "ms.NhwcConv": layers.nhwc_conv,
    "ms.NhwcFusedConv": layers.nhwc_fused_conv,
    "ms.NhwcMaxPool": layers.nhwc_max_pool,
    "ms.QAttention": attention.quantized_attention,
    "ms.QGemm": products.gemm,
    "ms.QLinearAdd": quantized.in_float(lambda g, a, b: g.Add(a, b)),
    "ms.QLinearAveragePool": quantized.pool(quantized.average_pool),
    "ms.QLinearConcat": quantized.concat,
    "ms.QLinearConv": quantized.conv,
    "ms.QLinearGlobalAveragePool": quantized.pool(lambda g, x: g.GlobalAveragePool(x)),
    "ms.QLinearLeakyRelu": quantized.in_float(lambda g, x: g.LeakyRelu(x, **g.attributes("alpha"))),
    "ms.QLinearMul": quantized.in_float(lambda g, a, b: g.Mul(a, b)),
    "ms.QLinearReduceMean": quantized.in_float(quantized.reduce_mean),
    "ms.QLinearSigmoid": quantized.in_float(lambda g, x: g.Sigmoid(x)),
    "ms.QLinearSoftmax": quantized.softmax,
    "ms.QLinearWhere": quantized.where,
    "ms.QuantizeLinear": quantized.quantize_linear,
    "ms.QuickGelu": activations.quick_gelu,
    "ms.SkipLayerNormalization": norms.skip_layer_norm,
    "ms.SkipSimplifiedLayerNormalization": norms.skip_simplified_layer_norm,
}
# The domain nhwc has these standard operators, with the channels of the data last.
_CHANNELS_LAST = labels_in(
    "AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool "
    "GlobalMaxPool GridSample InstanceNormalization LRN LpPool MaxPool QLinearConv SpaceToDepth"
)
RULES = by_label(_ROWS)
RULES |= {f"com.ms.internal.nhwc.{name}": layers.channels_last for name in _CHANNELS_LAST}
