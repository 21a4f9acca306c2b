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
    KEEPS_SIGN = auto()  # It is never negative if none of its float inputs is.
    # Kernels differ in its last bits. Not said of those that masks, sizes and indices pass through.
    ROUNDS = auto()
    ROUNDS_IN_FLOAT16 = auto()
    RANDOM = auto()
    RANDOM_IN_TRAINING = auto()
    ELEMENTWISE = auto()  # All its inputs broadcast, and it treats all axes alike.
    RESHAPES = auto()  # The output has the elements of the first input, in their order.
    REORDERS = auto()  # The same, in any order.
    SELECTS = auto()  # The outputs have some elements of the first input.
    REPEATS = auto()  # The same, some more than once. Resize does so in its nearest mode only.
    COPIES = auto()  # It computes no number, whichever input or attribute it takes them from.
    PREPARES_WEIGHTS = auto()  # On a weight, it only serves the node that reads its result.
    NO_MULTIPLY_ADDS = auto()  # It is no convolution or product, so its work is not counted.


DEQUANTIZE = ("DequantizeLinear", "com.microsoft.DequantizeLinear")
QUANTIZE = ("QuantizeLinear", "com.microsoft.QuantizeLinear")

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
    (
        Trait.KEEPS_SIGN,
        "Add AveragePool Cast Div GlobalAveragePool Mul ReduceMean ReduceSum Reshape Sqrt Squeeze "
        "Transpose Unsqueeze",
    ),
    (
        Trait.ROUNDS,
        "Attention AveragePool BatchNormalization Conv ConvTranspose Einsum Erf GRU Gelu Gemm "
        "GlobalAveragePool GroupNormalization InstanceNormalization LSTM LayerNormalization "
        "LogSoftmax MatMul RMSNormalization RNN ReduceMean Sigmoid Softmax Tanh ms.FusedConv "
        "ms.FusedGemm ms.FusedMatMul ms.MultiHeadAttention ms.SkipLayerNormalization",
    ),
    (Trait.ROUNDS_IN_FLOAT16, "Add Div Exp Log Mul Pow Softplus Sqrt Sub Sum"),
    (
        Trait.RANDOM,
        "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike "
        "ms.Sampling",
    ),
    (Trait.RANDOM_IN_TRAINING, "Dropout"),
    (
        Trait.ELEMENTWISE | Trait.NO_MULTIPLY_ADDS,
        "Abs Add Cast Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Max Min Mul "
        "Neg PRelu Pow Reciprocal Relu Sigmoid Softplus Sqrt Sub Tanh ms.Gelu ms.QuickGelu",
    ),
    (Trait.RESHAPES | Trait.REORDERS | Trait.NO_MULTIPLY_ADDS, "Flatten Reshape Squeeze Unsqueeze"),
    (Trait.REORDERS | Trait.NO_MULTIPLY_ADDS, "DepthToSpace SpaceToDepth Transpose"),
    (Trait.SELECTS | Trait.NO_MULTIPLY_ADDS, "Gather GatherElements MaxPool Slice Split"),
    (Trait.REPEATS | Trait.NO_MULTIPLY_ADDS, "Expand Resize Tile"),
    (
        Trait.COPIES | Trait.NO_MULTIPLY_ADDS,
        "Concat ConstantOfShape Expand Gather Slice Tile Trilu Where",
    ),
    (Trait.PREPARES_WEIGHTS | Trait.NO_MULTIPLY_ADDS, "Cast DequantizeLinear Identity Transpose"),
    (
        Trait.NO_MULTIPLY_ADDS,
        "And AveragePool BatchNormalization Ceil Cos Dropout DynamicQuantizeLinear Equal Floor "
        "GlobalAveragePool Greater GreaterOrEqual If InstanceNormalization IsNaN NonZero "
        "LayerNormalization Less LessOrEqual LogSoftmax Loop Mod Not Or Pad QuantizeLinear "
        "RMSNormalization Range "
        "ReduceL2 ReduceMax ReduceMean ReduceProd ReduceSum Round Scan Shape "
        "SimplifiedLayerNormalization Sin Size Softmax Sum Upsample ms.DequantizeLinear "
        "ms.FastGelu ms.GatherBlockQuantized ms.NhwcMaxPool ms.QLinearAdd ms.QLinearAveragePool "
        "ms.QLinearConcat ms.QLinearGlobalAveragePool ms.QLinearLeakyRelu ms.QLinearMul "
        "ms.QLinearSigmoid ms.QLinearSoftmax ms.QLinearWhere ms.QuantizeLinear",
    ),
)


def _by_label() -> dict[str, Trait]:
    table: dict[str, Trait] = {}
    for traits, row in _ROWS:
        for label in row.replace("ms.", "com.microsoft.").split():
            table[label] = table.get(label, traits) | traits
    return table


TRAITS = _by_label()


def has(label: str, trait: Trait) -> bool:
    return label in TRAITS and trait in TRAITS[label]


def labels_with(traits: Trait) -> tuple[str, ...]:
    """The operators that have any of these."""
    return tuple(label for label, own in TRAITS.items() if own & traits)


def op_types_with(traits: Trait) -> frozenset[str]:
    """The same without their domains, for code that goes by the name alone."""
    return frozenset(label.rpartition(".")[2] for label in labels_with(traits))
