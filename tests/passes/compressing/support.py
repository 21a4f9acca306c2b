"""A layer to shrink, and how far the shrunk file is from its source."""

import numpy as np

import ort_convert
from tests.support import RELEASE, floats, model, run

W = floats(256, 512) / 16
LAYER = "g (float[N, 256] x) => (float[] y) { [fc] y = MatMul(x, w) }"


def behind_a_norm(w):
    text = "g (float[N, 256] x) => (float[] y) { n = LayerNormalization(x, gain) y = MatMul(n, w) }"
    return model(text, w=w, gain=np.ones(256, "f"))


def shrunk(proto, form="int8", **options):
    return ort_convert.to_ort(proto, "small.ort", weights=form, runtime_version=RELEASE, **options)


def error(proto, feeds, file="small.ort"):
    (expected,), (actual,) = run(proto, **feeds), run(file, **feeds)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(np.float64(expected))
