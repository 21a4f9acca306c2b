"""Each operator that the optimiser can write is known to the rest of the converter."""

import ast
from functools import cache
from inspect import isfunction
from pathlib import Path

import ort_convert
from ort_convert.passes import optimizing
from ort_convert.passes.lifting.rules import RULES as INVERSES
from ort_convert.passes.rewriting import emitter
from ort_convert.passes.rewriting.operators import RuntimeOperators, StandardOperators
from ort_convert.target.operators import multiply_adds
from ort_convert.target.operators.catalogue import find_schema, newest_opset, operator_version
from ort_convert.target.operators.labels import labels_in
from ort_convert.target.operators.releases import NEWEST_RELEASE
from ort_convert.target.shapes.nodes import RULES as SHAPE_RULES
from ort_convert.target.shapes.trusted import TRUSTED
from scripts.check.runtimes_models import fusion_cases
from tests.support import NEWEST, needs, tables

MS = "com.microsoft."
WITHOUT_COST = labels_in("""
Abs Add And AveragePool BatchNormalization Cast Ceil Clip Concat ConstantOfShape Cos
DepthToSpace DequantizeLinear Div Dropout DynamicQuantizeLinear Elu Equal Erf Exp Expand Flatten
Floor Gather GatherElements Gelu GlobalAveragePool Greater GreaterOrEqual HardSigmoid HardSwish
Identity If InstanceNormalization IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log
LogSoftmax Loop Max MaxPool Min Mod Mul Neg NonZero Not Or PRelu Pad Pow QuantizeLinear
RMSNormalization Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceProd ReduceSum Relu
Reshape Resize Round Scan Shape Sigmoid SimplifiedLayerNormalization Sin Size Slice Softmax
Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh Tile Transpose Trilu Unsqueeze Upsample
Where ms.DequantizeLinear ms.FastGelu ms.GatherBlockQuantized ms.Gelu ms.NhwcMaxPool
ms.QLinearAdd ms.QLinearAveragePool ms.QLinearConcat ms.QLinearGlobalAveragePool
ms.QLinearLeakyRelu ms.QLinearMul ms.QLinearSigmoid ms.QLinearSoftmax ms.QLinearWhere
ms.QuantizeLinear ms.QuickGelu ms.BiasGelu ReduceLogSumExp ReduceMin RotaryEmbedding
""")


def schema(label):
    domain, _, name = label.rpartition(".")
    return find_schema(domain, name, newest_opset(domain, NEWEST_RELEASE))


def reads_op_type(function):
    """Itself, or in a function that it calls."""
    called = (function.__globals__.get(name) for name in function.__code__.co_names)
    return any("op_type" in f.__code__.co_names for f in (function, *filter(isfunction, called)))


def named_in(path):
    """Too many rather than too few: a rule may write again any operator that it starts from or
    names, and may join one's name to a prefix such as `com.microsoft.QLinear`."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    called = {n.attr for n in nodes if isinstance(n, ast.Attribute)}
    called &= {*StandardOperators.__annotations__}
    called |= {
        MS + n.attr
        for n in nodes
        if isinstance(n, ast.Attribute) and getattr(n.value, "attr", "") == "ms"
    }
    texts = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    texts = {text for text in texts if text.isascii() and text.replace(".", "").isalnum()}
    rules = [r for r in optimizing.RULES.values() if Path(r.function.__code__.co_filename) == path]
    writing = [rule for rule in rules if rule.name != "fold_constants"]
    texts |= {label for rule in writing for label in rule.labels}
    endings = {label for rule in rules if reads_op_type(rule.function) for label in rule.labels}
    added = (n.right for n in nodes if isinstance(n, ast.BinOp))
    endings |= texts & {n.value for n in added if isinstance(n, ast.Constant)}
    joined = {prefix + ending for prefix in texts if prefix.startswith(MS) for ending in endings}
    return called | {text for text in texts | joined if text.count(".") in (0, 2) and schema(text)}


@cache
def emitted():
    paths = [*Path(optimizing.__file__).parent.rglob("*.py"), Path(emitter.__file__)]
    paths = [path for path in paths if path.parent.name != "evaluating"]
    found = {label for path in paths for label in named_in(path)}
    found -= {
        MS + "QAttention",
        MS + "DynamicQuantizeLSTM",
    }  # Only the source's own get new weights.
    return sorted(found | {MS + name for name in RuntimeOperators.__annotations__})


def test_each_way_to_name_an_operator_is_seen():
    called, labelled, computed = "Round", MS + "QGemm", MS + "QLinearLeakyRelu"
    assert {called, labelled, computed, MS + "QLinearConv", "SpaceToDepth"} <= set(emitted())


def test_each_has_a_shape_rule():
    by_their_graphs = {"If", "Loop", "Scan"}
    assert set(emitted()) - {*SHAPE_RULES, *TRUSTED, *by_their_graphs} == set()


def test_each_that_is_not_standard_has_an_inverse():
    needs("the newest standard operators", onnx="1.24")
    assert [x for x in emitted() if not schema(x).standard and x not in INVERSES] == []


def test_each_has_a_cost_or_is_said_to_have_none():
    wrong = [x for x in emitted() if (x in multiply_adds.RULES) == (x in WITHOUT_COST)]
    assert wrong == []


def test_each_has_a_kernel_in_some_release():
    def has_kernel(label):
        domain, _, name = label.rpartition(".")
        versions = range(1, schema(label).since_version + 1)
        return any(operator_version(domain, name, version).kernels for version in versions)

    only_matched = ["HardSwish"]  # As the activation of a FusedConv.
    assert [label for label in emitted() if not has_kernel(label)] == only_matched


def test_each_of_the_runtimes_own_is_tried_in_other_releases():
    needs("the newest standard operators", onnx="1.24")
    files = (ort_convert.dumps(case.model, optimize="cpu", **NEWEST) for case in fusion_cases())
    swept = {node.operation.label for data in files for node in tables(data).graph.nodes}
    only_for_webgpu = [MS + "BiasGelu"]  # scripts/check/webgpu.py tries it.
    assert [x for x in emitted() if not schema(x).standard and x not in swept] == only_for_webgpu
