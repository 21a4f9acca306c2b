"""The shape rule for the standard's Attention, whose inference in onnx takes open sizes for 0."""

from ort_convert.graph.value_types import Shape
from ort_convert.target.shapes.site import Dims, Rule, Site


def _by_heads(site: Site, index: int, rank: int, attribute: str) -> Dims:
    shape = site.shape(index, rank)
    if rank == 4:
        return shape
    batch, length, width = shape
    return batch, site.get(attribute), length, site.sizes.floor_divide(width, site.get(attribute))


def _attention(site: Site) -> list[Shape]:
    sizes, rank = site.sizes, max(len(site.shape(i)) for i in range(3) if site.has_rank(i))
    batch, heads, length, width = _by_heads(site, 0, rank, "q_num_heads")
    _, shared, total, _ = _by_heads(site, 1, rank, "kv_num_heads")
    *_, value_width = _by_heads(site, 2, rank, "kv_num_heads")
    if site.has(4):
        total = sizes.add(site.shape(4, rank=4)[2], total)
    joined = (batch, length, sizes.multiply(heads, value_width))
    return [
        (batch, heads, length, value_width) if rank == 4 else joined,
        (batch, shared, total, width),
        (batch, shared, total, value_width),
        (batch, heads, length, total),
    ]


RULES: dict[str, Rule] = {"Attention": _attention}
