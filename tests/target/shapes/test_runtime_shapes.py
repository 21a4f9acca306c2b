"""The shapes of the runtime's own operators, against its kernels."""

import numpy as np
import pytest

from ort_convert.target.operators.catalogue import find_schema, newest_opset
from ort_convert.target.operators.releases import NEWEST_RELEASE
from ort_convert.target.shapes.nodes import RULES
from tests.support import floats, model, needs
from tests.target.shapes.claims import Claims

TYPES = {"float32": "float", "uint8": "uint8", "int8": "int8", "int32": "int32", "int64": "int64"}
SCALARS = {"s": np.float32(0.5), "z": np.uint8(1)}


def u8(*shape):
    return np.ones(shape, np.uint8)


def i32(*shape):
    return np.ones(shape, np.int32)


X, ROW = floats(2, 3, 8), floats(8)
CACHE = floats(2, 1, 4, 16)
# The node, with `com.microsoft.` left out, and its inputs a, b, c and so on.
CASES = [
    ("y = BiasGelu(a, b)", X, ROW),
    ("y = QuickGelu(a)", X),
    ("y = FusedMatMul<transB = 1>(a, b)", X, floats(5, 8)),
    ("y = FusedMatMul<transA = 1, transBatchA = 1>(a, b)", X, floats(3, 2, 5)),
    ('y = FusedGemm<transA = 1, activation = "Relu">(a, b)', floats(3, 2), floats(3, 4)),
    ("y = FusedConv<strides = [2, 1]>(a, b)", floats(2, 1, 7, 5), floats(4, 1, 3, 2)),
    ('y, "", "", w = SkipLayerNormalization(a, a, b)', X, ROW),
    ("y = SkipSimplifiedLayerNormalization(a, a, b)", X, ROW),
    ('y, w = EmbedLayerNormalization(a, "", b, b, "", c, c)', i32(2, 3), floats(9, 8), ROW),
    ("y = Attention<num_heads = 2>(a, b, c)", X, floats(8, 12), floats(12)),
    (
        "y = Attention<num_heads = 2, qkv_hidden_sizes = [2, 2, 6]>(a, b, c)",
        *(X, floats(8, 10), floats(10)),
    ),
    (
        'y, w = Attention<num_heads = 2>(a, b, c, "", d)',
        *(X, floats(8, 12), floats(12), floats(2, 2, 2, 5, 2)),
    ),
    ("y = QAttention<num_heads = 2>(a, b, c, s, s)", u8(2, 3, 8), u8(8, 24), floats(24)),
    ("y = MultiHeadAttention<num_heads = 2>(a, b, c)", X, floats(2, 5, 8), floats(2, 5, 4)),
    ("y = MultiHeadAttention<num_heads = 2>(a, b, b)", X, floats(2, 2, 5, 4)),
    (
        'y, w, v = MultiHeadAttention<num_heads = 2>(a, a, a, "", "", "", b, b)',
        *(X, floats(2, 2, 5, 4)),
    ),
    (
        'y, w, v = GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(a, "", "", b, b, c, d)',
        *(floats(2, 1, 64), CACHE, np.int32([4, 4]), np.int32(5)),
    ),
    (
        "y, w, v = GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(a, b, b, c, c, d, e)",
        *(floats(2, 1, 32), floats(2, 1, 16), CACHE, np.int32([2, 2]), np.int32(3)),
    ),
    ("y = RotaryEmbedding(a, b, c, c)", X, np.int64([0]), floats(9, 2)),
    (
        "y = MatMulNBits<K = 16, N = 5, bits = 4, block_size = 16>(a, b, c)",
        *(floats(2, 3, 16), u8(5, 1, 8), floats(5)),
    ),
    ("y = GatherBlockQuantized<block_size = 16>(a, b, c)", u8(5, 8), i32(2, 3), floats(5, 1)),
    ("y = DynamicQuantizeMatMul(a, b, s)", X, u8(8, 5)),
    ("y = MatMulIntegerToFloat(a, b, s, s)", u8(2, 3, 8), u8(8, 5)),
    (
        'y, w, v = DynamicQuantizeLSTM<hidden_size = 2>(a, b, c, "", "", "", "", "", d, e, d, e)',
        *(X, u8(1, 8, 8), u8(1, 2, 8), floats(1), u8(1)),
    ),
    ("y = QGemm<transB = 1>(a, s, z, b, s, z)", u8(2, 8), u8(5, 8)),
    ("y = QLinearAdd(a, s, z, b, s, z, s, z)", u8(2, 1, 8), u8(3, 1)),
    ("y = QLinearConcat<axis = -1>(s, z, a, s, z, b, s, z)", u8(2, 3), u8(2, 4)),
    ("y = QLinearSigmoid(a, s, z, s, z)", u8(2, 3)),
    ("y = QLinearGlobalAveragePool<channels_last = 1>(a, s, z, s, z)", u8(2, 3, 4, 5)),
    (
        "y = QLinearAveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, "
        "channels_last = 1>(a, s, z, s, z)",
        u8(2, 5, 4, 3),
    ),
    ("y = QLinearConv<channels_last = 1>(a, s, z, b, s, z, s, z)", u8(2, 5, 6, 3), u8(4, 3, 2, 3)),
    ("y = NhwcMaxPool<kernel_shape = [2, 3]>(a)", u8(2, 5, 6, 3)),
    ("y = QuantizeLinear(a, s, z)", X),
    ("y = CDist(a, b)", floats(2, 8), floats(3, 8)),
]


def one_node(node, feeds, is_fixed):
    def declared(name, array):
        is_table = "Embed" in node and name != "a"  # The runtime wants those fixed.
        sizes = [str(size) if is_fixed or is_table else "N" for size in array.shape]
        shape = f"[{', '.join(sizes)}]" if sizes else ""
        return f"{TYPES[array.dtype.name]}{shape} {name}"

    inputs = ", ".join(declared(name, array) for name, array in feeds.items())
    body = node.replace(" = ", " = com.microsoft.", 1)
    return model(f"g ({inputs}) => (int64 n) {{ {body} n = Size(y) }}", **SCALARS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].split(" = ")[1].split("(")[0])
def test_a_rule_agrees_with_its_kernel(case):
    if "GatherBlockQuantized" in case[0]:
        needs("a table of bytes", onnxruntime="1.23")
    node, *arrays = case
    feeds = dict(zip("abcde", arrays, strict=False))
    fixed, symbolic = (Claims(one_node(node, feeds, is_fixed)) for is_fixed in (True, False))
    assert {type(size) for size in fixed["y"]} == {int}
    assert len(symbolic["y"]) == len(fixed["y"])
    fixed.assert_hold(**feeds)
    symbolic.assert_hold(**feeds)


def test_every_rule_names_an_operator():
    for label in RULES:
        domain, _, name = label.rpartition(".")
        assert find_schema(domain, name, newest_opset(domain, NEWEST_RELEASE)), label
