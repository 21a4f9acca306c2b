"""Small networks that are wide enough to gain from integers, and samples for them."""

from collections import Counter

import numpy as np

import ort_convert
from tests.support import RELEASE, floats, model, op_types, session, tables

IMAGE = "float[1, 32, 16, 16]"
PADS = "<pads = [1, 1, 1, 1]>"


def filters(*shape, seed=0):
    return floats(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def between_layers(body, opset=17, inputs=f"{IMAGE} x", channels=32, **constants):
    """Two convolutions make `a` and `b`. The body makes `c`, which a third one reads."""
    text = f"""g ({inputs}) => (float[] y) {{
        [first] t = Conv{PADS}(x, w1, bias) a = Relu(t) [second] b = Conv{PADS}(a, w2)
        {body} [last] y = Conv{PADS}(c, w3) }}"""
    weights = {f"w{n}": filters(32, 32, 3, 3, seed=n) for n in (1, 2)}
    weights |= {"w3": filters(32, channels, 3, 3, seed=3), "bias": floats(32)}
    return model(text, opset=opset, **weights, **constants)


def residual(**options):
    return between_layers("s = Add(a, b) c = Relu(s)", **options)


def samples(count=12, seed=0, shape=(1, 32, 16, 16)):
    return [{"x": floats(*shape, seed=100 * seed + number)} for number in range(count)]


def calibrated(proto, given=None, weights="int8", file="small.ort", **options):
    given = samples() if given is None else given
    options = {"runtime_version": RELEASE} | options
    return ort_convert.to_ort(proto, file, weights=weights, calibrate=given, **options)


def operators(file="small.ort"):
    with open(file, "rb") as opened:
        return Counter(op_types(tables(opened.read()).graph))


def error(proto, given=None, file="small.ort"):
    """On other samples than `calibrated` takes, and measured apart from the product."""
    given = samples(6, seed=1) if given is None else given
    expected, actual = (
        np.concatenate([loaded.run(None, feeds)[0].ravel() for feeds in given])
        for loaded in (session(proto), session(file))
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
