"""What the runtime accepts in the default domain, though ONNX does not."""

import numpy as np

from ort_convert.formats.onnx.numbers import unpack_floats, unpack_ints
from ort_convert.passes.lifting.emitter import Lifter
from ort_convert.passes.lifting.rules.activations import thresholded
from ort_convert.passes.rewriting.emitter import NotExpressibleError


def affine(g: Lifter, x: str) -> str:
    return g.Add(g.times(x, g.attribute("alpha")), g.like(g.attribute("beta"), x))


def scaled_tanh(g: Lifter, x: str) -> str:
    return g.times(g.Tanh(g.times(x, g.attribute("beta", 1))), g.attribute("alpha", 1))


def parametric_softplus(g: Lifter, x: str) -> str:
    return g.times(g.Softplus(g.times(x, g.attribute("beta", 1))), g.attribute("alpha", 1))


def thresholded_relu(g: Lifter, x: str) -> str:
    return thresholded(g, x, g.attribute("alpha", 1.0))


def image_scaler(g: Lifter, x: str) -> str:
    if g.shape(x) is not None and g.rank(x) != 4:
        raise NotExpressibleError("its input is not of rank 4")
    bias = np.reshape(unpack_floats(g.attribute("bias") or bytes(4)), (-1, 1, 1))
    return g.Add(g.times(x, g.attribute("scale")), g.like(bias, x))


def crop(g: Lifter, x: str) -> str:
    border, size = (unpack_ints(g.attribute(name, b"")) for name in ("border", "scale"))
    if (
        len(border) != 4
        or len(size) not in (0, 2)
        or not all(0 <= n < 2**31 for n in border + size)
    ):
        raise NotExpressibleError("its border or scale is malformed")
    left, top, right, bottom = border
    for axis, start, margin in ((2, top, bottom), (3, left, right)):
        if size or margin:
            x = g.slice(x, axis, start, start + size[axis - 2] if size else -margin)
        else:
            x = g.slice(x, axis, start)
    return x


def mean_variance_norm(g: Lifter, x: str) -> str:
    """The kernel drops the axes that the input lacks, and never reduces past the fourth."""
    if g.shape(x) is not None:
        return _standardized(g, x, g.rank(x))
    shape = g.Shape(x)
    first_four = g.slice(g.Concat(shape, g.ints(1, 1, 1, 1), axis=0), 0, 0, 4)
    folded = g.Reshape(x, g.Concat(first_four, g.ints(-1), axis=0))
    return g.Reshape(_standardized(g, folded, 5), shape)


def _standardized(g: Lifter, x: str, rank: int) -> str:
    axes = [0, 1, 2, 3] if g.attribute("across_channels") == 1 else [0, 2, 3]
    axes = [axis for axis in axes if axis < rank]
    if not axes:
        raise NotExpressibleError("its input is a scalar")
    centred = g.Sub(x, g.with_axes("ReduceMean", x, axes))
    if g.attribute("normalize_variance") != 1:
        return centred
    return g.Div(centred, g.Sqrt(g.with_axes("ReduceMean", g.Mul(centred, centred), axes)))


def stft_of_rank_two(g: Lifter, signal: str, *others: str) -> str:
    return g.STFT(g.with_axes("Unsqueeze", signal, [2]), *others, **g.attributes("onesided"))
