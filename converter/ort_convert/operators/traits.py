"""What kind of thing each operator does. One that is not listed has no trait, so nothing is
assumed of it."""

from enum import Flag, auto


class Trait(Flag):
    SMOOTH = auto()  # A small change in any float input is a small change in the outputs.
    SMOOTH_IN_DATA = auto()  # The same, of the first input only.
    # If one input has noise in its last bits, so has the output. Not so where it can saturate.
    SPREADS_NOISE = auto()
    WEIGHS = auto()  # It sums products with weights.
    NEVER_NEGATIVE = auto()


_SPREADS = Trait.SMOOTH | Trait.SPREADS_NOISE
_ROWS = (
    (
        _SPREADS | Trait.WEIGHS,
        "Conv ConvTranspose Einsum GRU Gemm LSTM MatMul RNN ms.Attention ms.DynamicQuantizeLSTM "
        "ms.DynamicQuantizeMatMul ms.FusedMatMul ms.MatMulIntegerToFloat ms.MatMulNBits ms.QGemm",
    ),
    (Trait.SMOOTH | Trait.WEIGHS, "ms.FusedConv ms.FusedGemm"),
    (
        _SPREADS,
        "Add Attention AveragePool BatchNormalization Cos CumSum DFT DepthToSpace Div Dropout Elu "
        "Expand Flatten Gather GatherElements GatherND Gelu GlobalAveragePool GlobalMaxPool "
        "GroupNormalization Identity InstanceNormalization LRN LayerNormalization LeakyRelu "
        "LogSoftmax LpNormalization Mean Mish Mul Neg PRelu RMSNormalization Reciprocal ReduceMax "
        "ReduceMean ReduceMin ReduceSum Reshape RotaryEmbedding STFT SimplifiedLayerNormalization "
        "Sin Slice SpaceToDepth Split Squeeze Sub Sum Tile Transpose Unsqueeze ms.BiasGelu "
        "ms.EmbedLayerNormalization ms.FastGelu ms.GatherBlockQuantized ms.Gelu "
        "ms.GroupQueryAttention ms.MultiHeadAttention ms.QuickGelu ms.RotaryEmbedding "
        "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization",
    ),
    (_SPREADS | Trait.NEVER_NEGATIVE, "Abs Exp ReduceL1 ReduceL2 ReduceSumSquare Softplus"),
    (Trait.SMOOTH | Trait.NEVER_NEGATIVE, "HardSigmoid Relu Sigmoid Softmax"),
    (
        Trait.SMOOTH,
        "Atan Celu Clip Concat ConcatFromSequence DequantizeLinear Erf HardSwish If IsInf IsNaN "
        "Loop Max Min Pad ReduceProd Scan ScatterElements ScatterND Selu SequenceAt "
        "SequenceConstruct SequenceErase SequenceInsert SequenceLength Shape Size Softsign "
        "SplitToSequence Tanh Trilu Where ms.DequantizeLinear",
    ),
    (Trait.SMOOTH_IN_DATA | Trait.SPREADS_NOISE, "GridSample Resize RoiAlign Upsample"),
    (Trait.SPREADS_NOISE, "Cast Log MaxPool Pow Sqrt"),  # Smooth or not by their operands.
)
TRAITS = {
    name.replace("ms.", "com.microsoft."): traits for traits, row in _ROWS for name in row.split()
}


def has(label: str, trait: Trait) -> bool:
    return label in TRAITS and trait in TRAITS[label]
