"""Shape rules for Fourier transforms."""

from ort_convert.graph.value_types import Dimension, Shape
from ort_convert.target.shapes.site import EXACT_IN_FLOAT, Rule, Site, axis_in, replaced


def _bins(site: Site, length: Dimension) -> Dimension:
    sizes = site.sizes
    return sizes.add(sizes.floor_divide(length, 2), 1) if site.flag("onesided") else length


def _dft(site: Site) -> Shape:
    shape = site.shape(0)
    if len(shape) < 3:
        raise LookupError  # Some releases take two axes for a real signal, and add a third.
    axis = site.number(2) if site.has(2) else site.get("axis", -2)
    if not isinstance(axis, int) or (site.get("inverse") and site.get("onesided")):
        return (None,) * len(shape)
    axis = axis_in(axis, len(shape))
    length = site.number(1) if site.has(1) else shape[axis]
    return replaced((*shape[:-1], 2), axis, _bins(site, length) if axis < len(shape) - 1 else None)


def _stft(site: Site) -> Shape:
    batch, length = site.shape(0)[:2] if site.has_rank(0) else (None, None)
    window = (*site.ends(2).first, None)[0] if site.has(2) else site.number(3)
    step, frames = site.number(1), None
    if isinstance(length, int) and length < EXACT_IN_FLOAT and isinstance(step, int) and step > 0:
        room = site.sizes.subtract(length, window)
        frames = site.sizes.add(site.sizes.floor_divide(room, step), 1)
    return batch, frames, _bins(site, window), 2


RULES: dict[str, Rule] = {"DFT": _dft, "STFT": _stft}
