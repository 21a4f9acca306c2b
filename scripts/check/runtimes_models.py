"""Small models for the operators that the optimiser writes, and their faults. See runtimes.py."""

import re
from typing import Any

import numpy as np
import onnx

from scripts.check.drawing import draw
from scripts.check.drawing.builder import FLOAT
from scripts.common.cases import Case

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "zero": 0, "eps": 1e-5}
NUMBERS |= {
    "root2": 2**0.5,
    "cubic": 0.044715,
    "slope": (2 / np.pi) ** 0.5,
    "far": 100,
    "fine": 1 / 256,
}
SHAPES = {"k": (8, 8, 3, 3), "w": (8, 8), "g": (8,), "b": (8,), "m": (8,)}
SHAPES |= {"halves": (8, 4, 3, 3), "taps": (2, 1, 40), "down": (3, 96), "along": (96, 3)}
SHAPES |= {"planes": (64, 1, 5, 5), "deep": (64, 64, 3, 3), "steps": (16, 512)}
# Of each tensor of bytes, the bound and the shape.
INTEGERS = (
    *(("nibbles", 8, (96, 96)), ("octets", 60, (96, 96)), ("wide", 60, (128, 128))),
    ("square", 8, (512, 512)),
    *(("down_zeros", 2, (3, 96)), ("along_zeros", 2, (96, 3))),
)
IMAGE, TOKENS, ROWS = (1, 8, 6, 6), (2, 5, 8), (5, 8)
CONV = "c = Conv<pads = [1, 1, 1, 1]>(x, k)"
DEPTHWISE = "c = Conv<group = 64, pads = [2, 2, 2, 2]>(x, planes)"
BIASED = "p = MatMul(x, w) h = Add(p, b)"
NORM = """mean = ReduceMean<axes = [-1]>(s) d = Sub(s, mean) q = Pow(d, two)
    v = ReduceMean<axes = [-1]>(q) e = Add(v, eps) r = Sqrt(e) n = Div(d, r)
    scaled = Mul(n, g) y = Add(scaled, b)"""
RMS_NORM = """q = Pow(s, two) v = ReduceMean<axes = [-1]>(q) e = Add(v, eps) r = Sqrt(e)
    n = Div(s, r) y = Mul(n, g)"""
GELU = "d = Div(h, root2) e = Erf(d) a = Add(e, one) t = Mul(h, a) y = Mul(t, half)"
TANH_GELU = """c = Pow(h, three) d = Mul(c, cubic) s = Add(h, d) u = Mul(s, slope) e = Tanh(u)
    a = Add(e, one) t = Mul(h, half) y = Mul(t, a)"""
QUANTIZED = """q, step, point = DynamicQuantizeLinear(x) i = MatMulInteger(q, bytes, point)
    f = Cast<to = 1>(i) both = Mul(step, cubic) p = Mul(f, both)"""
INPUT = "q = QuantizeLinear(x, cubic, middle) a = DequantizeLinear(q, cubic, middle)"
OUTPUT = "r = QuantizeLinear(h, slope, middle) y = DequantizeLinear(r, slope, middle)"
MATRIX = "u = DequantizeLinear(bytes, cubic, none)"
FILTER = "u = DequantizeLinear(filter, cubic, none) c = Conv(a, u)"
AGAIN = "s = QuantizeLinear(c, half, middle) d = DequantizeLinear(s, half, middle)"
POOL = "<kernel_shape = [2, 2]>"
# The nodes of a QDQ model, from `a` to `h`, by the operator that they become.
GROUPS = {
    "QLinearConv": (IMAGE, f"{FILTER} h = Relu(c)"),
    "NhwcMaxPool": (IMAGE, f"{FILTER} {AGAIN} h = MaxPool{POOL}(d)"),
    "QLinearAveragePool": (IMAGE, f"{FILTER} {AGAIN} h = AveragePool{POOL}(d)"),
    "QLinearGlobalAveragePool": (IMAGE, f"{FILTER} {AGAIN} h = GlobalAveragePool(d)"),
    "QLinearMatMul": (TOKENS, f"{MATRIX} h = MatMul(a, u)"),
    "QGemm": (ROWS, f"{MATRIX} h = Gemm(a, u)"),
    "QLinearAdd": (ROWS, f"c = Tanh(x) {AGAIN} h = Add(a, d)"),
    "QLinearMul": (ROWS, f"c = Tanh(x) {AGAIN} h = Mul(a, d)"),
    "QLinearConcat": (ROWS, f"c = Tanh(x) {AGAIN} h = Concat<axis = 0>(a, d)"),
    "QLinearWhere": (ROWS, f"c = Tanh(x) {AGAIN} is = Less(x, half) h = Where(is, a, d)"),
    "QLinearSigmoid": (ROWS, "h = Sigmoid(a)"),
    "QLinearLeakyRelu": (ROWS, "h = LeakyRelu(a)"),
}
# The input's shape, the nodes, and the runtime's operator that `cpu` makes of them.
FUSIONS = {
    "conv_norm_relu": (
        IMAGE,
        f"{CONV} v = Mul(g, g) n = BatchNormalization(c, g, b, m, v) y = Relu(n)",
        "FusedConv",
    ),
    "residual_conv": (IMAGE, f"{CONV} s = Add(c, x) y = Relu(s)", "FusedConv"),
    "hard_swish": (
        IMAGE,
        f"{CONV} a = Add(c, three) l = Clip(a, zero, six) t = Mul(c, l) y = Div(t, six)",
        "FusedConv",
    ),
    "gemm_relu": (ROWS, f"{BIASED} y = Relu(h)", "FusedGemm"),
    "scores": (
        TOKENS,
        "t = Transpose<perm = [0, 2, 1]>(x) p = MatMul(x, t) y = Mul(p, half)",
        "FusedMatMul",
    ),
    "layer_norm": (TOKENS, f"s = MatMul(x, w) {NORM}", "LayerNormalization"),
    "rms_norm": (TOKENS, f"s = Tanh(x) {RMS_NORM}", "SimplifiedLayerNormalization"),
    "gelu": (TOKENS, f"h = Tanh(x) {GELU}", "Gelu"),
    "tanh_gelu": (TOKENS, f"{BIASED} {TANH_GELU}", "FastGelu"),
    "silu": (TOKENS, "s = Sigmoid(x) y = Mul(x, s)", "QuickGelu"),
    "dynamic_quantization": (TOKENS, f"{QUANTIZED} y = Add(p, b)", "DynamicQuantizeMatMul"),
    "shared_quantization": (
        TOKENS,
        f"{QUANTIZED} back = DequantizeLinear(q, step, point) y = Max(p, back)",
        "MatMulIntegerToFloat",
    ),
    "unsigned_dynamic_quantization": (
        TOKENS,
        f"{QUANTIZED.replace('bytes', 'unsigned')} y = Add(p, b)",
        "MatMulIntegerToFloat",
    ),
    "grouped_conv": (IMAGE, "c = Conv<group = 2>(x, halves) y = Relu(c)", "FusedConv"),
    "hard_sigmoid": (
        ROWS,
        "a = Add(x, three) l = Clip(a, zero, six) y = Div(l, six)",
        "HardSigmoid",
    ),
    "large_mean": (TOKENS, f"t = Add(x, g) s = Add(t, far) {NORM}", "LayerNormalization"),
    "instance_norm": (
        IMAGE,
        "s = Tanh(x) "
        + NORM.replace("[-1]", "[2, 3]").replace(", g)", ", two)").replace(", b)", ", one)"),
        "SimplifiedLayerNormalization",
    ),
    "attention": (
        (2, 5, 2, 4),
        """t = Tanh(x) q = Transpose<perm = [0, 2, 1, 3]>(x)
        keys = Transpose<perm = [0, 2, 3, 1]>(x) v = Transpose<perm = [0, 2, 1, 3]>(t)
        s = MatMul(q, keys) p = Softmax(s) o = MatMul(p, v)
        y = Transpose<perm = [0, 2, 1, 3]>(o)""",
        "MultiHeadAttention",
    ),
    "inner_softmax": ((1, 4, 16, 16), "y = Softmax<axis = 1>(x)", "Exp"),
    "small_planes": ((1, 64, 7, 7), f"{DEPTHWISE} y = Relu(c)", "MatMul"),
    "depthwise_rows": ((1, 64, 14, 14), f"{DEPTHWISE} y = Relu(c)", "Transpose"),
    "few_pixels": ((1, 64, 5, 5), "c = Conv(x, deep) y = Relu(c)", "FusedMatMul"),
    "long_filter": ((1, 1, 1100), "y = Conv(x, taps)", "Transpose"),
    "QLinearSoftmax": (
        ROWS,
        f"{INPUT} h = Softmax(a) r = QuantizeLinear(h, fine) y = DequantizeLinear(r, fine)",
        "QLinearSoftmax",
    ),
    "own_quantizers": (
        ROWS,
        re.sub(r"\w+Linear", r"com.microsoft.\g<0>", f"{INPUT} h = Transpose(a) {OUTPUT}"),
        "Transpose",
    ),
    **{name: (shape, f"{INPUT} {nodes} {OUTPUT}", name) for name, (shape, nodes) in GROUPS.items()},
}
BLOCKS = "u = DequantizeLinear<axis = {axis}, block_size = 32>({bits}, steps{zeros})"
# The same at opset 21. Sums and rows of 96 have an odd count of blocks.
LATER_FUSIONS = {
    "uneven_pad": (IMAGE, f"p = Pad(x, uneven) y = AveragePool{POOL}(p)", "AveragePool"),
    "split_input": (
        (3, 128),
        "u = DequantizeLinear(wide, cubic) p = MatMul(x, u) y = MatMul(p, u)",
        "If",
    ),
    "product_cut_short": (
        (2, 1, 512),
        BLOCKS.format(axis=0, bits="square", zeros="") + " y = MatMul(x, u)",
        "Split",
    ),
    **{
        f"{kind}_{bits}{'_with_zero_points' * bool(zeros)}": (
            (2, 1, 96),
            f"{BLOCKS.format(axis=axis, bits=bits, zeros=zeros)} {nodes}".replace("steps", steps),
            label,
        )
        for bits in ("nibbles", "octets")
        for kind, axis, steps, nodes, label in (
            ("product", 0, "down", "p = MatMul(x, u) y = Sin(p)", "MatMulNBits"),
            ("table", 1, "along", "r = Gather(u, rows) y = Add(r, x)", "GatherBlockQuantized"),
        )
        for zeros in ("", f", {steps}_zeros")
    },
}


def fusion_cases() -> list[Case]:
    tables = ((FUSIONS, 13), (LATER_FUSIONS, 21))
    return [
        _case(name, shape, nodes, opset)
        for table, opset in tables
        for name, (shape, nodes, _) in table.items()
    ]


def drawn_cases(count: int) -> list[Case]:
    """Those in float32: releases differ in which float16 kernels they have."""
    graphs = ((seed, draw(seed)) for seed in range(count))
    return [Case(f"seed {n}", g.model, g.feeds[0]) for n, g in graphs if g.element == FLOAT]


def _case(name: str, shape: tuple[int, ...], nodes: str, opset: int) -> Case:
    random = np.random.default_rng(0)
    arrays: dict[str, Any] = {key: np.array(value, np.float32) for key, value in NUMBERS.items()}
    arrays |= {key: random.standard_normal(dims, np.float32) for key, dims in SHAPES.items()}
    arrays["bytes"] = random.integers(-60, 60, (8, 8), np.int8)  # Too small to saturate on x86.
    arrays["filter"] = random.integers(-60, 60, SHAPES["k"], np.int8)
    arrays |= {"middle": np.array(128, np.uint8), "none": np.array(0, np.int8)}
    arrays |= {"unsigned": arrays["bytes"].view(np.uint8) // 2 + 100, "rows": np.array([5, -1])}
    arrays["uneven"] = np.array([0, 0, 0, 0, 0, 0, 1, 1])
    for key, top, dims in INTEGERS:
        arrays[key] = random.integers(-top, top, dims, np.int8)
    arrays |= {key: abs(arrays[key]) / 99 for key in ("down", "along", "steps")}
    unknown = ", ".join("?" * len(shape))
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> '
        f"{name} (float{list(shape)} x) => (float[{unknown}] y) {{ {nodes} }}"
    )
    if any(node.domain for node in model.graph.node):
        model.opset_import.add(domain="com.microsoft", version=1)
    read = {value for node in model.graph.node for value in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, key) for key, array in arrays.items() if key in read
    )
    x = random.standard_normal(shape, np.float32)
    if name.startswith("product"):  # Each block of it is whole steps, which rounding leaves alone.
        x = np.rint(x * 30).clip(-127, 127) / 128
        x[..., ::32] = 127 / 128
        x[..., :32] *= 8
    if name == "dynamic_quantization":  # With SME each row has a range of its own.
        x[..., :2] = -4, 4.5
    return Case(name, model, {"x": x})
