"""What a reduced build must keep for a model, and what a given build lacks of it."""

from collections.abc import Iterator

from ort_convert.analysis.operator_config import CUSTOM, Operator, OperatorConfig, Position, Types
from ort_convert.elements import element_name
from ort_convert.errors import printable
from ort_convert.model import Graph, Model, Node
from ort_convert.operators.catalogue import find_schema, kernel_span
from ort_convert.value_types import TensorType, innermost
from ort_convert.walk import all_graphs

STANDARD, MICROSOFT = "ai.onnx", "com.microsoft"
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
INPUT_0, INPUT_1, OUTPUT_0 = ("inputs", "0"), ("inputs", "1"), ("outputs", "0")
INDEX_ARITHMETIC = "Add Concat Div Equal Greater Less Mul Neg Sub"

# The values by whose types a build can leave kernels out. It keeps all types of other operators.
_RECORDED = (
    (
        STANDARD,
        "Abs ArgMax ArgMin AveragePool BatchNormalization BitShift Ceil Clip Conv CumSum "
        "DequantizeLinear Exp Expand Floor Gemm IsNaN Log LogSoftmax LpNormalization MatMul Max "
        "MaxPool Mean Min NonZero Pad QLinearConv QLinearMatMul Range Reciprocal ReduceL1 ReduceL2 "
        "ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
        "ReduceSumSquare Relu Resize ReverseSequence RoiAlign Round Scatter ScatterElements "
        "ScatterND Shrink Sigmoid Sign Sin Softmax Split SplitToSequence Sqrt Sum Tanh TopK "
        f"Transpose Unique {INDEX_ARITHMETIC}",
        [INPUT_0],
    ),
    (STANDARD, "Where", [INPUT_1]),
    (STANDARD, "Gather GatherElements Pow Slice", [INPUT_0, INPUT_1]),
    (STANDARD, "Cast", [INPUT_0, OUTPUT_0]),
    (
        STANDARD,
        "ConstantOfShape DynamicQuantizeLinear Multinomial QuantizeLinear RandomNormal "
        "RandomNormalLike RandomUniform RandomUniformLike",
        [OUTPUT_0],
    ),
    (STANDARD, "OneHot", [(CUSTOM, "")]),
    (MICROSOFT, "QLinearAdd QLinearConv QLinearMul", [INPUT_0]),
    (MICROSOFT, "GatherPacked", [INPUT_0, INPUT_1, OUTPUT_0]),
)
RECORDED = {(domain, name): at for domain, names, at in _RECORDED for name in names.split()}
# Types that a build keeps whatever the config says.
ALWAYS_KEPT = {
    **{(STANDARD, name): {"int32_t", "int64_t"} for name in INDEX_ARITHMETIC.split()},
    (STANDARD, "DequantizeLinear"): {"int8_t", "uint8_t", "int32_t"},
}


def needs_of(model: Model) -> OperatorConfig:
    """The config for a model as an ORT file holds it."""
    config = OperatorConfig()
    for graph in all_graphs(model.graph):
        for node in graph.nodes:
            operation = node.operation
            operator = (operation.domain or STANDARD, operation.op_type)
            config.add(operator, {operation.since_version}, _types_used(operator, node, graph))
    # A saved fusion may or may not be replayed. The types of what it makes are not recorded.
    for graph in all_graphs(model.graph):
        for identifier in (i for saved in graph.saved_optimizations for i in saved.produced):
            domain, _, rest = identifier.partition(":")
            name, _, version = rest.rpartition(":")
            if version.isascii() and version.isdigit() and len(version) < 10:
                config.add((domain or STANDARD, name), {int(version)}, None)
    return config


def _types_used(operator: Operator, node: Node, graph: Graph) -> Types | None:
    """None where the build has no name for a type, and so has to keep them all."""

    def cpp_type(name: str) -> str | None:
        inner = innermost(graph.types[name]) if name in graph.types else None
        return CPP_TYPES.get(element_name(inner.element)) if isinstance(inner, TensorType) else None

    types: Types = {}
    for side, index in RECORDED.get(operator, ()):
        values = node.outputs if side == "outputs" else node.inputs
        # OneHot's triple is indices, values, depth.
        picked = [0, 2, 1] if side == CUSTOM else [int(index)]
        if max(picked) < len(values):
            names = tuple(cpp_type(values[at]) for at in picked)
            if None in names:
                return None
            types[side, index] = {names if side == CUSTOM else names[0]}
    return types


def merge(configs: list[OperatorConfig]) -> OperatorConfig:
    """A config that keeps all that any of these keeps."""
    merged = OperatorConfig()
    merged.keeps_all_operators = any(config.keeps_all_operators for config in configs)
    for config in configs:
        for operator, opsets in config.opsets.items():
            merged.add(operator, opsets, config.types.get(operator))
    if any(config.global_types is not None for config in configs):
        merged.global_types = _common_limit(configs)
        merged.types.clear()  # The build takes one kind of limit or the other.
    elif merged.keeps_all_operators:
        merged.types.clear()
    return merged


def _common_limit(configs: list[OperatorConfig]) -> set[str] | None:
    allowed: set[str] = set()
    for config in configs:
        if config.global_types is None:
            return None  # It relies on all types of some operators, which a global list would cut.
        allowed |= config.global_types
    return allowed


def missing_from(build: OperatorConfig, needed: OperatorConfig) -> Iterator[str]:
    """Each operator or type that `needed` has and the build leaves out."""
    if needed.keeps_all_operators and not build.keeps_all_operators:
        yield "all operators"
    for operator, opsets in sorted(needed.opsets.items()):
        label = printable(";".join(operator))
        for opset in sorted(opsets):
            if not build.keeps_all_operators and not _keeps(build, operator, opset):
                yield printable(f"operator {operator[0]};{opset};{operator[1]}")
        is_limited = operator in RECORDED and (
            build.global_types is not None or operator in build.types
        )
        if is_limited and operator not in needed.types:
            yield f"types of {label}: the build limits them, and all are needed"
        elif is_limited:
            for position, names in sorted(needed.types[operator].items()):
                for name in sorted(n for n in names if not _allows(build, operator, position, n)):
                    where = "" if position[0] == CUSTOM else f" {position[0][:-1]} {position[1]}"
                    yield f"type {name if where else ', '.join(name)} for {label}{where}"


def _keeps(build: OperatorConfig, operator: Operator, opset: int) -> bool:
    """A kernel stays when any listed opset lies in its range of versions."""
    domain, name = "" if operator[0] == STANDARD else operator[0], operator[1]
    listed = build.opsets.get(operator, set())
    schema = find_schema(domain, name, opset)
    if schema is None:
        return bool(listed)
    first, last = kernel_span(domain, name, schema.since_version)
    return any(first <= version <= last for version in listed)


def _allows(build: OperatorConfig, operator: Operator, position: Position, name: object) -> bool:
    if name in ALWAYS_KEPT.get(operator, ()):
        return True
    if build.global_types is not None:
        return build.global_types.issuperset(name if isinstance(name, tuple) else [name])
    limits = build.types[operator]
    return position not in limits or name in limits[position]
