"""What kind of thing each operator does. Nothing is assumed of one that is not listed."""

from enum import Flag, auto

from ort_convert.target.operators.labels import labels_in


class Trait(Flag):
    SMOOTH = auto()  # A small change in any float input is a small change in the outputs.
    SMOOTH_IN_DATA = auto()  # Only a small change in the first input is sure to stay small.
    # Noise in an input's last bits reaches the output. An operator that can saturate lacks this.
    SPREADS_NOISE = auto()
    WEIGHS = auto()  # The operator sums products with weights.
    NEVER_NEGATIVE = auto()
    KEEPS_SIGN = auto()  # The output is never negative if no float input is.
    RANDOM = auto()
    RANDOM_IN_TRAINING = auto()
    ELEMENTWISE = auto()  # All inputs broadcast, and all axes are treated alike.
    RESHAPES = auto()  # The output has the elements of the first input, in their order.
    REORDERS = auto()  # The output has the elements of the first input, in any order.
    SELECTS = auto()  # The outputs have some elements of the first input.
    REPEATS = auto()  # The output may repeat them. Resize does so in its nearest mode only.
    PREPARES_WEIGHTS = auto()  # Applied to a weight, the operator only serves the next node.


DEQUANTIZE = ("DequantizeLinear", "com.microsoft.DequantizeLinear")
QUANTIZE = ("QuantizeLinear", "com.microsoft.QuantizeLinear")

REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
    "ReduceSum ReduceSumSquare"
)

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
    (Trait.SPREADS_NOISE, "Cast Log MaxPool Pow Sqrt"),  # Operands decide on smoothness.
    (
        Trait.KEEPS_SIGN,
        "Add AveragePool Cast Div GlobalAveragePool Mul ReduceMean ReduceSum Reshape Sqrt Squeeze "
        "Transpose Unsqueeze",
    ),
    (
        Trait.RANDOM,
        "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike "
        "ms.Sampling",
    ),
    (Trait.RANDOM_IN_TRAINING, "Dropout"),
    (
        Trait.ELEMENTWISE,
        "Abs Add Cast Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Max Min Mul "
        "Neg PRelu Pow Reciprocal Relu Sigmoid Softplus Sqrt Sub Tanh ms.Gelu ms.QuickGelu",
    ),
    (Trait.RESHAPES | Trait.REORDERS, "Flatten Reshape Squeeze Unsqueeze"),
    (Trait.REORDERS, "DepthToSpace SpaceToDepth Transpose"),
    (Trait.SELECTS, "Gather GatherElements MaxPool Slice Split"),
    (Trait.REPEATS, "Expand Resize Tile"),
    (Trait.PREPARES_WEIGHTS, "Cast DequantizeLinear Identity Transpose"),
)


TRAITS: dict[str, int] = {}  # Plain bits, since arithmetic on a Flag is slow.
for _traits, _row in _ROWS:
    for _label in labels_in(_row):
        TRAITS[_label] = TRAITS.get(_label, 0) | _traits.value


def has(label: str, trait: Trait) -> bool:
    return TRAITS.get(label, 0) & trait._value_ == trait._value_


def labels_with(traits: Trait) -> tuple[str, ...]:
    """The operators that have any of these traits."""
    return tuple(label for label, own in TRAITS.items() if own & traits.value)


def op_types_with(traits: Trait) -> frozenset[str]:
    """The operators that have any of these traits, named without their domains."""
    return frozenset(label.rpartition(".")[2] for label in labels_with(traits))
