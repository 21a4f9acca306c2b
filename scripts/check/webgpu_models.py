"""A small model of each kind that WebGPU treats in its own way. See webgpu.py."""

from typing import Any, NamedTuple

import numpy as np
import onnx

from scripts.common.cases import Case

WIDTH, WORDS = 128, 256  # Smaller weights would be left in float32.
SHAPES = {"k": (32, 32, 3, 3), "k2": (32, 32, 3, 3), "planes": (32, 1, 3, 3), "shift": (32,)}
SHAPES |= dict.fromkeys(("wq", "wk", "wv", "wo"), (WIDTH, WIDTH))
SHAPES |= {"table": (WORDS, WIDTH), "gain": (WIDTH,), "bias": (WIDTH,), "head": (10, 32)}
NUMBERS = {"one": 1, "half": 0.5, "root2": 2**0.5, "scale": 32**-0.5, "hidden": -1e4}
INTEGERS = {"heads": [0, 0, 4, 32], "merged": [0, 0, WIDTH], "between": [1, 2], "turns": 3}
RESIDUALS = """(float[N, 32, 8, 8] x) => (float[N, 10] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, k, shift) b = Relu(a)
    c = Conv<pads = [1, 1, 1, 1]>(b, k2) d = Add(c, x) e = Relu(d)
    f = Conv<group = 32>(e, planes) g = Sigmoid(f) h = Mul(f, g)
    p = GlobalAveragePool(h) q = Flatten(p) y = Gemm<transB = 1>(q, head) }"""
# A file with a FusedConv and no Conv lacks the kernel types that the provider asks for.
FUSED_ONLY = """(float[N, 32, 8, 8] x) => (float[N, 32, 6, 6] y) {
    c = Conv(x, k, shift) y = Relu(c) }"""
LABELS = """(float[N, 32, 8, 8] x) => (int64[N, 1, 6, 6] y, bool[N, 32, 6, 6] z) {
    c = Conv(x, k) y = ArgMax<axis = 1>(c) z = Greater(c, one) }"""
ATTENTION = """(int64[N, T] ids, int64[N, T] mask) => (float[N, T, 128] y) {
    x = Gather(table, ids)
    q0 = MatMul(x, wq) q1 = Reshape(q0, heads) q = Transpose<perm = [0, 2, 1, 3]>(q1)
    k0 = MatMul(x, wk) k1 = Reshape(k0, heads) keys = Transpose<perm = [0, 2, 3, 1]>(k1)
    v0 = MatMul(x, wv) v1 = Reshape(v0, heads) v = Transpose<perm = [0, 2, 1, 3]>(v1)
    m0 = Unsqueeze(mask, between) m1 = Cast<to = 1>(m0) m2 = Sub(one, m1) m = Mul(m2, hidden)
    s0 = MatMul(q, keys) s1 = Mul(s0, scale) s = Add(s1, m) p = Softmax(s)
    o0 = MatMul(p, v) o1 = Transpose<perm = [0, 2, 1, 3]>(o0) o = Reshape(o1, merged)
    r = Add(o, x) n = LayerNormalization(r, gain, bias) h0 = MatMul(n, wo) h = Add(h0, bias)
    d = Div(h, root2) e = Erf(d) a = Add(e, one) t = Mul(h, a) y = Mul(t, half) }"""
ON_THE_CPU = """(float[N, 128] x) => (float[N, 128] y, int64[2, ?] places, float[N, 128] z) {
    a = Neg(x) b = Round(a) c = MatMul(b, wq) y = LogSoftmax(c)
    above = Greater(x, one) places = NonZero(above)
    root = Sqrt(x) lost = IsNaN(root) z = Where(lost, a, x) }"""
SIZES = """(float[N, 128] x) => (float[N, 128] y) {
    size = Shape(x) first = Constant<value_int = 0>() rows = Gather(size, first)
    more = Mul(rows, turns) factor = Cast<to = 1>(more) a = Tanh(x) b = Mul(a, factor)
    flat = Flatten<axis = 0>(b) c = Abs(flat) y = Reshape(c, size) }"""
BRANCHES = """(float[N, 128] x) => (float[N, 128] y, float[N, 128] z) {
    a = Neg(x) top = ReduceMax<keepdims = 0>(a) is = Greater(top, one) not = Not(is)
    b = If(is) <
        then_branch = yes () => (float[N, 128] t) { r = Round(a) t = MatMul(r, wq) },
        else_branch = no () => (float[N, 128] f) { f = Abs(a) }>
    y = Tanh(b)
    z = If(not) <
        then_branch = yes2 () => (float[N, 128] t2) { t2 = Relu(y) },
        else_branch = no2 () => (float[N, 128] f2) { s = Neg(x) f2 = Round(s) }> }"""
LOOP = """(float[N, 128] x) => (float[N, 128] y, float[3, N, 128] z) {
    a = Neg(x)
    last, all = Loop(turns, , a) <body = turn (int64 i, bool go, float[N, 128] state)
        => (bool again, float[N, 128] next, float[N, 128] seen) {
            again = Identity(go) p = MatMul(state, wq) r = Round(a) s = Add(p, r) next = Tanh(s)
            count = Cast<to = 1>(i) seen = Add(next, count) }>
    y = Abs(last) z = Neg(all) }"""


class Sample(NamedTuple):
    case: Case
    weights: str | None = None
    most_error: float = 1e-4  # The relative error of any output.


def samples() -> list[Sample]:
    floats = {"residuals": RESIDUALS, "attention": ATTENTION}
    others = {"a fused Conv alone": FUSED_ONLY, "nodes on the CPU": ON_THE_CPU, "sizes": SIZES}
    others |= {"labels of pixels": LABELS, "If": BRANCHES, "Loop": LOOP}
    found = [Sample(_case(name, text)) for name, text in (floats | others).items()]
    found.append(Sample(_case("residuals at opset 22", RESIDUALS, opset=22)))
    for name, text in floats.items():
        halved = text.replace("float[", "float16[").replace("<to = 1>", "<to = 10>")
        found.append(Sample(_case(f"{name} in float16", halved, np.float16), None, 1e-2))
        for form, error in (("float16", 5e-3), ("int8", 3e-2), ("int4", 0.2)):
            found.append(Sample(_case(f"{name}, {form} weights", text), form, error))
    return found


def _case(name: str, text: str, dtype: type = np.float32, opset: int = 17) -> Case:
    random = np.random.default_rng(0)
    arrays: dict[str, Any] = {key: np.array(value, dtype) for key, value in NUMBERS.items()}
    arrays |= {key: np.array(value, np.int64) for key, value in INTEGERS.items()}
    for key, shape in SHAPES.items():
        spread = 1 if key == "table" else np.prod(shape[1:]) ** -0.5
        arrays[key] = random.normal(0, spread, shape).astype(dtype)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {text}')
    words = set(text.replace(",", " ").replace("(", " ").replace(")", " ").split())
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, key) for key, array in arrays.items() if key in words
    )
    if text.startswith("(int64"):
        mask = (np.arange(6) < np.array([[6], [4]])).astype(np.int64)
        return Case(name, model, {"ids": random.integers(0, WORDS, (2, 6)), "mask": mask})
    sizes = [dim.dim_value or 2 for dim in model.graph.input[0].type.tensor_type.shape.dim]
    return Case(name, model, {"x": random.normal(0, 1, sizes).astype(dtype)})
