"""Conditions that CoreML and NNAPI share."""

from ort_convert.target.operators.labels import by_label
from ort_convert.target.providers.conditions import OfferedNode, need
from ort_convert.target.providers.units import clip_bounds

POOLS = "AveragePool MaxPool GlobalAveragePool GlobalMaxPool"
OLDEST_VERSIONS = by_label(
    {
        "Add Sub Mul Div Pow BatchNormalization": 7,
        "Sigmoid Tanh LeakyRelu Elu": 6,
        **{"Reshape": 5, "Slice": 10, "Pad Resize": 11, "Split": 13},
    }
)


def constant_bounds(node: OfferedNode) -> tuple[float, float] | None:
    node.need_constant("bounds", 1, 2)
    return clip_bounds(node.values, node.unit.node)


def constant_axes(node: OfferedNode) -> None:
    node.need_constant("axes", 1)


def batch_normalization(node: OfferedNode) -> None:
    node.need_one_output()
    node.need_attribute("spatial", 1)
    node.need_constant("parameters", 1, 2, 3, 4)


def plain_gemm(node: OfferedNode) -> None:
    node.need_attribute("transA", 0)
    node.need_attribute("alpha", 1.0)
    node.need_attribute("beta", 1.0)


def pool(node: OfferedNode) -> None:
    node.need_rank(4, 4)
    node.need_attribute("storage_order", 0)
    need(set(node.ints("dilations")) <= {1}, "dilations must be 1")
    node.need_one_output()


def constant_padding(node: OfferedNode) -> list[float]:
    node.need_attribute("mode", "constant")
    pads = growing_pads(node)
    node.need_constant("value", 2)
    return pads


def growing_pads(node: OfferedNode) -> list[float]:
    pads = node.numbers(1, "pads")
    need(min(pads, default=0) >= 0, "pads must not be negative")
    return pads


def new_shape(node: OfferedNode) -> list[float]:
    shape = node.numbers(1, "shape")
    need(not (node.get("allowzero", 0) and 0 in shape), "allowzero must not make a size 0")
    return shape


def plain_resize(node: OfferedNode) -> str:
    """Check the attributes of a Resize, and return its coordinate_transformation_mode."""
    node.need_attribute("mode", "nearest", "nearest", "linear")
    node.need_attribute("antialias", 0)
    node.need_attribute("exclude_outside", 0)
    node.need_attribute("keep_aspect_ratio_policy", "stretch")
    if node.get("mode", "nearest") == "nearest":
        node.need_attribute("nearest_mode", "round_prefer_floor", "floor")
        node.need_attribute("coordinate_transformation_mode", "half_pixel", "asymmetric")
    return str(node.get("coordinate_transformation_mode", "half_pixel"))


def even_shrinking(sizes: list[int], scales: list[float]) -> None:
    for size, scale in zip(sizes, scales, strict=True):
        factor = 1 / scale if 0 < scale < 1 else 0.5
        is_even = abs(factor - round(factor)) < 1e-4 and size % round(factor) == 0
        need(is_even, "it must shrink height and width by whole factors of theirs")
