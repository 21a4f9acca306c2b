"""Spelled normalisations become one node, and their near misses do not."""

import re

import numpy as np

from tests.passes.optimizing.fusion_cases import assert_fires, assert_stops, case, rows
from tests.support import floats

MEAN = "ReduceMean<axes = [-1]>"
CENTRED = f"m = {MEAN}(x) d = Sub(x, m) q = Pow(d, $2) v = {MEAN}(q) e = Add(v, $1e-5) s = Sqrt(e) "
BARE = case(CENTRED + "y = Div(d, s)", w=(8,), b=(8,))
LAYER = BARE.but("y = Div(d, s)", "n = Div(d, s) k = Mul(n, w) y = Add(k, b)")
KERAS = BARE.but(
    *("Pow(d, $2)", "Mul(d, d)", "y = Div(d, s)"),
    "r = Reciprocal(s) k = Mul(r, w) p = Mul(x, k) o = Mul(m, k) t = Sub(b, o) y = Add(p, t)",
)
KERAS_3 = KERAS.but("o = Mul(m, k) t = Sub(b, o)", "u = Neg(m) o = Mul(u, k) t = Add(o, b)")
ONE_PASS = KERAS_3.but(
    f"d = Sub(x, m) q = Mul(d, d) v = {MEAN}(q)",
    f"q = Mul(x, x) h = {MEAN}(q) j = Mul(m, m) v = Sub(h, j)",
)
RMS = case(
    f"""q = Pow(x, $2) v = {MEAN}(q) e = Add(v, $1e-6) s = Sqrt(e) r = Div($1, s)
    n = Mul(x, r) y = Mul(w, n)""",
    w=(8,),
)
DYNAMO = RMS.but(
    f"{MEAN}(q)",
    "ReduceMean(q, last)",
    "Div($1, s)",
    "Reciprocal(s)",
    opset=18,
    last=np.array([-1]),
)
IN_FLOAT = case(
    f"""f = Cast<to = 1>(x) q = Pow(f, two) v = {MEAN}(q) e = Add(v, small) s = Sqrt(e)
    r = Reciprocal(s) n = Mul(f, r) h = Cast<to = 10>(n) y = Mul(w, h)""",
    element="float16",
    w=(8,),
    two=np.float32(2),
    small=np.float32(1e-6),
)
IMAGE = "x[N,3,4,8]"
CENTRED = "ReduceMean Sub SimplifiedLayerNormalization Mul Add"
INSTANCE = LAYER.but("[-1]", "[2, 3]", inputs=IMAGE, w=(3, 1, 1), b=(1, 3, 1, 1))
FAR = {"values": lambda x: x + 3000, "tolerance": 1e-3}
SCALED = case("n = LayerNormalization(x, w, b) y = Mul(n, c)", w=(8,), b=(8,), c=(8,))
LN, SIMPLIFIED = "LayerNormalization", "SimplifiedLayerNormalization"
CENTRING = f"ReduceMean Sub {SIMPLIFIED}"


def behind_weights(source, operators=LN, shape=(8,)):
    """Trained weights leave noise in the last bits, and only then may the kernel take the mean."""
    body = "noisy = Add(x, noise) " + re.sub(r"\bx\b", "noisy", source.body)
    return source._replace(body=body).but(noise=shape), f"Add {operators}"


FIRES = {
    "fuse_norm": {
        "PyTorch": behind_weights(LAYER),
        "opset 9": behind_weights(LAYER.but(opset=9)),
        "standard": behind_weights(LAYER.but(level="standard", provider="coreml")),
        "two Subs": behind_weights(LAYER.but("n = Div(d,", "again = Sub(x, m) n = Div(again,")),
        "empty sequence": behind_weights(LAYER.but("[-1]", "[2]", inputs="x[2,N,8]")),
        "tf2onnx": behind_weights(KERAS),
        "Keras 3": behind_weights(KERAS_3),
        "Keras without a bias": behind_weights(
            KERAS_3.but("t = Add(o, b) y = Add(p, t)", "y = Add(p, o)")
        ),
        "one-pass variance": behind_weights(ONE_PASS),
        "gain on the inverse": behind_weights(
            BARE.but("y = Div(d, s)", "r = Reciprocal(s) k = Mul(r, w) y = Mul(d, k)")
        ),
        "float16": behind_weights(LAYER.but("1e-5", "1e-3", element="float16")),
        "branch": behind_weights(LAYER.but(in_branch=True)),
        "inner output": behind_weights(LAYER.but(outputs="y d"), f"ReduceMean Sub {LN}"),
        "large mean": behind_weights(LAYER.but(**FAR)),
        "exact input": (LAYER.but(values=lambda x: x + 3000), f"{CENTRING} Add"),
        "one-pass kernel": behind_weights(LAYER.but(release="1.26", **FAR), f"{CENTRING} Add"),
        "one-pass kernel, standard": behind_weights(
            LAYER.but(level="standard", provider="coreml", release="1.26", **FAR),
            f"ReduceMean Sub {LN}",
        ),
        "channels": behind_weights(
            BARE.but("[-1]", "[1]", inputs="x[N,96,2,3]"), f"Transpose {LN} Transpose", (96, 1, 1)
        ),
        "instance": (INSTANCE, CENTRED),
        "instance, pooled": (
            INSTANCE.but("ReduceMean<axes = [2, 3]>", "GlobalAveragePool"),
            CENTRED,
        ),
        "instance, channels last": (
            BARE.but("[-1]", "[1, 2]", inputs=IMAGE),
            f"Transpose ReduceMean Sub {SIMPLIFIED} Transpose",
        ),
        "RMS": (RMS, SIMPLIFIED),
        "RMS by dynamo": (DYNAMO, SIMPLIFIED),
        "RMS by a power": (RMS.but("s = Sqrt(e) r = Div($1, s)", "r = Pow(e, $-0.5)"), SIMPLIFIED),
        "RMS, 1 + weight": (RMS.but("y = Mul(w,", "k = Add($1, w) y = Mul(k,"), SIMPLIFIED),
        "RMS between casts": (IN_FLOAT, SIMPLIFIED),
        "RMS, standard": (
            DYNAMO.but(opset=23, level="standard", provider="nnapi"),
            "RMSNormalization",
        ),
    },
    "fold_affine_into_norm": {
        "gain": (SCALED, LN),
        "new bias": (SCALED.but(", b)", ")", "Mul", "Sub"), LN),
    },
}
STOPS = {
    "fuse_norm": {
        "fourth power": LAYER.but("$2", "$4"),
        "cube root": LAYER.but("Sqrt(e)", "Pow(e, $0.3)"),
        "negative epsilon": LAYER.but("$1e-5", "$-1e-5"),
        "epsilon per row": LAYER.but("$1e-5", "rows", rows=abs(floats(3, 1))),
        "dropped axis": LAYER.but("[-1]", "[-1], keepdims = 0", inputs="x[8,8]"),
        "another numerator": LAYER.but("Div(d, s)", "Div(x, s)"),
        "upside down": LAYER.but("Div(d, s)", "Div(s, d)"),
        "twice the inverse": RMS.but("Div($1", "Div($2"),
        "mean added": KERAS.but("Sub(b, o)", "Add(b, o)"),
        "bias subtracted": KERAS.but("Sub(b, o)", "Sub(o, b)"),
        "mean without the gain": KERAS.but("Mul(m, k)", "Mul(m, w)"),
        "square of another mean": ONE_PASS.but("Mul(m, m)", "Mul(h, h)", "Sub(h, j)", "Sub(j, h)"),
        "few channels": BARE.but("[-1]", "[1]", inputs=IMAGE),
        "image may be empty": INSTANCE.but(inputs="x[2,3,N,8]"),
        "unknown width": BARE.but(inputs="x[2,N]", sizes=(1, 5)),
        "variance is an output": LAYER.but(outputs="y v"),
        "double": LAYER.but(element="double"),
        "no standard operator": LAYER.but(opset=16, level="standard"),
        "no standard RMS": RMS.but(level="standard"),
    },
    "fold_affine_into_norm": {
        "another axis": SCALED.but(c=(3, 1)),
        "shared": SCALED.but(outputs="y n"),
        "overridable gain": SCALED.but(inputs="x[N,3,8] w[8]"),
        "overflow": SCALED.but(w=np.full(8, 1e30, "f"), c=np.full(8, 1e30, "f")),
        "RMS has no bias": SCALED.but(f"{LN}(x, w, b)", f"{SIMPLIFIED}(x, w)", "Mul", "Add"),
    },
}


@rows(FIRES)
def test_fires(rule, row):
    assert_fires(rule, row)


@rows(STOPS)
def test_stops(rule, row):
    assert_stops(rule, row)
