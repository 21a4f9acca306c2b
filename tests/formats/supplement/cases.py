"""Models whose weights the optimiser replaces, one for each kind of recipe."""

import ml_dtypes
import numpy as np

from tests.support import floats, model

PRODUCT = "g (float[2, 64] x) => (float[2, ?] y)"


def codes(dtype, *shape):
    return np.random.default_rng(0).integers(-8, 8, shape).astype(dtype)


def normalized_conv(channels=16):
    text = """g (float[1, 32, 6, 6] x) => (float[1, ?, 4, 4] y) {
        c = Conv(x, w) y = BatchNormalization(c, s, b, m, v) }"""
    vectors = {name: floats(channels, seed=seed) ** 2 + 1 for seed, name in enumerate("sbmv")}
    return model(text, w=floats(channels, 32, 3, 3), **vectors)


CASES = {
    "scale": normalized_conv,
    "transpose and scale": lambda: model(
        f"{PRODUCT} {{ t = Transpose(w) m = MatMul(x, t) y = Mul(m, s) }}",
        w=floats(96, 64),
        s=floats(96),
    ),
    "folded product": lambda: model(
        f"{PRODUCT} {{ p = Mul(s, w) q = Div(p, s2) y = MatMul(x, q) }}",
        w=floats(64, 96),
        s=floats(96),
        s2=floats(64, 1),
    ),
    "cast": lambda: model(
        "g (float16[2, 64] x) => (float16[2, 96] y) { y = MatMul(x, w) }",
        w=floats(64, 96).astype(np.float16),
    ),
    "gates in another order": lambda: model(
        f"""{PRODUCT} {{ a = Slice(w, i0, i1) b = Slice(w, i1, i2) c = Concat<axis = 0>(b, a)
            y = MatMul(x, c) }}""",
        w=floats(64, 96),
        **{f"i{n}": np.int64([at]) for n, at in enumerate((0, 24, 64))},
    ),
    "first rows": lambda: model(
        f"{PRODUCT} {{ r = Gather(w, rows) y = MatMul(x, r) }}",
        w=floats(65, 96),
        rows=np.arange(64),
    ),
    "joined columns": lambda: model(
        f"{PRODUCT} {{ c = Concat<axis = 1>(w, v) y = MatMul(x, c) }}",
        w=floats(64, 96),
        v=floats(64, 32),
    ),
    "four bits, padded": lambda: model(
        """g (float[2, 200] x) => (float[2, 128] y) {
            d = DequantizeLinear<axis = 0, block_size = 128>(w, s) y = MatMul(x, d) }""",
        21,
        10,
        w=codes(ml_dtypes.int4, 200, 128),
        s=floats(2, 128),
    ),
    "equal weights": lambda: model(
        "g (float[2, 64] x) => (float[2, 64] y) { a = MatMul(x, w) b = Sin(a) y = MatMul(b, v) }",
        w=floats(64, 64),
        v=floats(64, 64),
    ),
}
