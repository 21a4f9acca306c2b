"""Which types decide whether a build with type reduction keeps a CPU kernel.

A kernel is either registered once per type, under that type's name, and the build strikes out whole
registrations; or it is registered once and compiles a list of types, which the build shortens.
The registrations are those of release 1.32.
"""

from ort_convert.graph.elements import element_name
from ort_convert.graph.model import canonical_domain
from ort_convert.graph.value_types import ValueType, innermost
from ort_convert.target.builds.operator_config import CUSTOM, Operator, Position
from ort_convert.target.operators.catalogue import find_schema, operator_version
from ort_convert.target.operators.typed_node import element_of

STANDARD, ML, MICROSOFT = "ai.onnx", "ai.onnx.ml", "com.microsoft"
CPP_TYPES = {
    **{name: name for name in ("float", "double", "bool")},
    **{f"{u}int{bits}": f"{u}int{bits}_t" for u in ("", "u") for bits in (8, 16, 32, 64)},
    **{
        f"float8{form.lower()}": f"Float8{form}"
        for form in ("E4M3FN", "E4M3FNUZ", "E5M2", "E5M2FNUZ")
    },
    "float16": "MLFloat16",
    "bfloat16": "BFloat16",
    "string": "std::string",
}
# Kernels use these names, but a global list refuses them and the official tools never write them.
PACKED_TYPES = {"int4": "Int4x2", "uint4": "UInt4x2", "int2": "Int2x4", "uint2": "UInt2x4"}
INPUT_0, INPUT_1 = Position("inputs", "0"), Position("inputs", "1")
OUTPUT_0, TRIPLE = Position("outputs", "0"), Position(CUSTOM, "")
# These two positions are no values of the node. The kernel is registered as float whatever it
# takes, or under a pair of types, such as string_int64, which no global list can hold.
AS_FLOAT, AS_PAIR = Position("kernel", "float"), Position("kernel", "pair")
INDEX_ARITHMETIC = "Add Div Equal Greater Less Mul Neg Sub"

Table = dict[Operator, list[Position]]


def _table(*rows: tuple[str, str, list[Position]]) -> Table:
    return {Operator(domain, name): at for domain, names, at in rows for name in names.split()}


_RECORDED_REGISTRATIONS = _table(
    (
        STANDARD,
        "Abs ArgMax ArgMin BatchNormalization BitShift Ceil CumSum DequantizeLinear Exp Expand "
        "Floor Gemm IsNaN Log LogSoftmax LpNormalization MatMul Max Mean Min NonZero QLinearConv "
        "QLinearMatMul Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax "
        "ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Resize RoiAlign Round "
        f"Sigmoid Sin Softmax Sqrt Sum Tanh TopK {INDEX_ARITHMETIC}",
        [INPUT_0],
    ),
    (STANDARD, "Where", [INPUT_1]),
    (STANDARD, "DynamicQuantizeLinear QuantizeLinear", [OUTPUT_0]),
    (STANDARD, "OneHot", [TRIPLE]),
    (MICROSOFT, "QLinearAdd QLinearConv QLinearMul", [INPUT_0]),
    (MICROSOFT, "GatherPacked", [INPUT_1, OUTPUT_0]),
)
# The values whose types a config gives per operator. The build ignores those of other operators.
RECORDED = _RECORDED_REGISTRATIONS | _table(
    (
        STANDARD,
        "AveragePool Clip Concat Conv MaxPool Pad Range ReverseSequence Scatter ScatterElements "
        "ScatterND Shrink Sign Split SplitToSequence Transpose Unique",
        [INPUT_0],
    ),
    (STANDARD, "Gather GatherElements Pow Slice", [INPUT_0, INPUT_1]),
    (STANDARD, "Cast", [INPUT_0, OUTPUT_0]),
    (
        STANDARD,
        "ConstantOfShape Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
        [OUTPUT_0],
    ),
    (MICROSOFT, "GatherPacked", [INPUT_0, INPUT_1, OUTPUT_0]),
)
# Only a global list limits the operators that are added here.
_REGISTRATIONS = _RECORDED_REGISTRATIONS | _table(
    (
        STANDARD,
        "AffineGrid Attention BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Celu Cos CumProd "
        "DeformConv GreaterOrEqual GridSample LayerNormalization LessOrEqual MatMulInteger "
        "RMSNormalization RotaryEmbedding SimplifiedLayerNormalization Upsample",
        [INPUT_0],
    ),
    (STANDARD, "Erf Gelu", [AS_FLOAT]),
    (STANDARD, "Dropout", [AS_PAIR]),
    (
        ML,
        "ArrayFeatureExtractor OneHotEncoder Scaler TreeEnsemble TreeEnsembleClassifier "
        "TreeEnsembleRegressor",
        [INPUT_0],
    ),
    (ML, "DictVectorizer LabelEncoder", [AS_PAIR]),
    (
        MICROSOFT,
        "BranchwiseRMSNorm CDist DequantizeLinear EngramGate FusedMatMul GatedAdd GatedDeltaNet "
        "GatedRMSNorm GroupQueryAttention HyperConnectionPostMix HyperConnectionPreMix "
        "LinearAttentionGate MRotaryEmbedding MatMulIntegerToFloat MatMulNBits MoEGroupRouter "
        "NGramHashMapping NhwcFusedConv NhwcMaxPool QGemm QLinearLeakyRelu QLinearSigmoid QMoE "
        "RotaryEmbedding ScaledSiLU SkipLayerNormalization SkipSimplifiedLayerNormalization "
        "SparseAttention Tokenizer VarlenCausalConvWithState VarlenNGramHashMapping",
        [INPUT_0],
    ),
    (MICROSOFT, "QuantizeLinear", [OUTPUT_0]),
    (
        MICROSOFT,
        "Attention BeamSearch CausalConvWithState ConvTransposeWithDynamicPads CropAndResize "
        "DecoderMaskedMultiHeadAttention DynamicQuantizeLSTM DynamicQuantizeMatMul "
        "EmbedLayerNormalization ExpandDims FusedConv FusedGemm GreedySearch GridSample "
        "LinearAttention MaxpoolWithMask MoE MultiHeadAttention QAttention "
        "QEmbedLayerNormalization SampleOp Sampling WhisperBeamSearch",
        [AS_FLOAT],
    ),
    (MICROSOFT, "GatherBlockQuantized", [AS_PAIR]),
    (
        "com.microsoft.nchwc",
        "AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput "
        "Upsample",
        [AS_FLOAT],
    ),
)
_GLOBAL_TYPE_LISTS = _table((STANDARD, "IsInf Mod", [INPUT_0]), (STANDARD, "EyeLike", [OUTPUT_0]))
# At other opsets these have one registration for all types.
_REGISTERED_AT = {
    (STANDARD, "Celu"): range(28, 2**31),
    (STANDARD, "Dropout"): range(12, 2**31),
    (STANDARD, "Max"): range(6, 8),
    (STANDARD, "Min"): range(6, 8),
    (ML, "LabelEncoder"): range(2, 2**31),
}
# These types run on a kernel that is registered under another type's name.
REGISTERED_AS = {(STANDARD, "MatMul"): {"uint32_t": "int32_t", "uint64_t": "int64_t"}}
_INDEX_TYPES = frozenset({"int32_t", "int64_t"})
# A build keeps these types whatever the config says.
ALWAYS_KEPT = {
    **{
        ((STANDARD, name), INPUT_0): _INDEX_TYPES
        for name in f"Concat Max Min Pad Range Slice Split {INDEX_ARITHMETIC}".split()
    },
    **{((STANDARD, name), INPUT_1): _INDEX_TYPES for name in ("Gather", "Slice")},
    **{((STANDARD, "Cast"), at): _INDEX_TYPES | {"bool"} for at in (INPUT_0, OUTPUT_0)},
    ((STANDARD, "ConstantOfShape"), OUTPUT_0): frozenset({"int64_t"}),
    ((STANDARD, "DequantizeLinear"), INPUT_0): frozenset({"int8_t", "uint8_t", "int32_t"}),
}


def cpp_type(value: ValueType | None) -> str | None:
    """The C++ name of a tensor's or a sequence's elements, or None if there is none."""
    name = element_name(element_of(value and innermost(value)))
    return CPP_TYPES.get(name) or PACKED_TYPES.get(name)


def has_kernel(operator: Operator, opset: int) -> bool:
    found = find_schema(canonical_domain(operator.domain), operator.name, opset)
    return bool(found and operator_version(found.domain, found.name, found.since_version).kernels)


def registered_by(operator: Operator, opset: int) -> list[Position]:
    """The positions whose types name the operator's registrations, if it has one for each type."""
    if operator in _REGISTERED_AT and opset not in _REGISTERED_AT[operator]:
        return []
    return _REGISTRATIONS.get(operator, [])


def limited_by(operator: Operator, opset: int) -> list[Position]:
    """The positions by whose types a build can lose a kernel of this operator."""
    return (
        RECORDED.get(operator) or _GLOBAL_TYPE_LISTS.get(operator) or registered_by(operator, opset)
    )
