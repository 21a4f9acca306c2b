"""What the runtime accepts in the default domain, though ONNX does not."""

from collections.abc import Callable

import numpy as np

from ort_convert.formats.onnx.numbers import unpack_floats, unpack_ints
from ort_convert.passes.lifting.emitter import Lifter
from ort_convert.passes.rewriting.emitter import INT64_MAX


def affine(g: Lifter, x: str) -> str:
    return g.Add(g.times(x, g.attribute("alpha")), g.like(g.attribute("beta"), x))


def scaled(g: Lifter, function: Callable[[str], str], x: str) -> str:
    return g.times(function(g.times(x, g.attribute("beta", 1))), g.attribute("alpha", 1))


def image_scaler(g: Lifter, x: str) -> str:
    g.require(g.shape(x) is None or g.rank(x) == 4, "its input is not of rank 4")
    bias = np.reshape(unpack_floats(g.attribute("bias") or bytes(4)), (-1, 1, 1))
    return g.Add(g.times(x, g.attribute("scale")), g.like(bias, x))


def crop(g: Lifter, x: str) -> str:
    border, size = (unpack_ints(g.attribute(name, b"")) for name in ("border", "scale"))
    is_complete = len(border) == 4 and len(size) in (0, 2)
    is_in_range = all(0 <= n < 2**31 for n in border + size)
    g.require(is_complete and is_in_range, "its border or scale is malformed")
    left, top, right, bottom = border
    for axis, start, margin in ((2, top, bottom), (3, left, right)):
        end = start + size[axis - 2] if size else -margin or INT64_MAX
        x = g.slice(x, axis, start, end)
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
    g.require(axes, "its input is a scalar")
    centred = g.Sub(x, g.with_axes("ReduceMean", x, axes))
    if g.attribute("normalize_variance") != 1:
        return centred
    return g.Div(centred, g.Sqrt(g.with_axes("ReduceMean", g.Mul(centred, centred), axes)))


def stft_of_rank_two(g: Lifter, signal: str, *others: str) -> str:
    return g.STFT(g.with_axes("Unsqueeze", signal, [2]), *others, **g.attributes("onesided"))
