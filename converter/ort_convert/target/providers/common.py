"""Conditions that CoreML and NNAPI share."""

from ort_convert.target.providers.site import Site, need
from ort_convert.target.providers.units import clip_bounds

OLDEST_VERSIONS = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Pow", "BatchNormalization"], 7),
    **dict.fromkeys(["Sigmoid", "Tanh", "LeakyRelu"], 6),
    **{"Reshape": 5, "Slice": 10, "Pad": 11, "Resize": 11, "Split": 13},
}


def constant_bounds(site: Site) -> tuple[float, float] | None:
    site.need_constant("bounds", 1, 2)
    return clip_bounds(site.values, site.unit.node)


def constant_axes(site: Site) -> None:
    site.need_constant("axes", 1)


def batch_normalization(site: Site) -> None:
    site.need_one_output()
    site.need_attribute("spatial", 1)
    site.need_constant("parameters", 1, 2, 3, 4)


def plain_gemm(site: Site) -> None:
    site.need_attribute("transA", 0)
    site.need_attribute("alpha", 1.0)
    site.need_attribute("beta", 1.0)


def pool(site: Site) -> None:
    site.need_rank(4, 4)
    site.need_attribute("storage_order", 0)
    need(set(site.ints("dilations")) <= {1}, "dilations must be 1")
    site.need_one_output()


def constant_padding(site: Site) -> list[float]:
    site.need_attribute("mode", "constant")
    pads = site.numbers(1, "pads")
    need(min(pads, default=0) >= 0, "pads must not be negative")
    site.need_constant("value", 2)
    return pads


def new_shape(site: Site) -> list[float]:
    shape = site.numbers(1, "shape")
    need(not (site.get("allowzero", 0) and 0 in shape), "allowzero must not make a size 0")
    return shape


def plain_resize(site: Site) -> str:
    """Return the way in which it maps coordinates."""
    site.need_attribute("mode", "nearest", "nearest", "linear")
    site.need_attribute("antialias", 0)
    site.need_attribute("exclude_outside", 0)
    site.need_attribute("keep_aspect_ratio_policy", "stretch")
    if site.get("mode", "nearest") == "nearest":
        site.need_attribute("nearest_mode", "round_prefer_floor", "floor")
        site.need_attribute("coordinate_transformation_mode", "half_pixel", "asymmetric")
    return site.get("coordinate_transformation_mode", "half_pixel")


def even_shrinking(sizes: list[int], scales: list[float]) -> None:
    for size, scale in zip(sizes, scales, strict=True):
        factor = 1 / scale if 0 < scale < 1 else 0.5
        is_even = abs(factor - round(factor)) < 1e-4 and size % round(factor) == 0
        need(is_even, "it must shrink height and width by whole factors of theirs")
