"""The conditions that CoreML sets for Resize."""

from ort_convert.target.providers import common
from ort_convert.target.providers.conditions import OfferedNode, need


def resize(node: OfferedNode, is_program: bool) -> None:
    node.need_rank(*((3, 5) if is_program else (4, 4)))
    mapping, shape = common.plain_resize(node), node.shape()
    has_sizes = node.has(3)
    given = node.numbers(3, "sizes") if has_sizes else node.numbers(2, "scales")
    axes = [axis % len(shape) for axis in node.ints("axes") or range(len(shape))]
    wanted = dict(zip(axes, given, strict=True))
    before = node.fixed(0, slice(-2) if has_sizes else slice(0))
    for axis in wanted.keys() & range(len(shape) - 2):
        need(wanted[axis] == (before[axis] if has_sizes else 1), "it must resize the last two axes")
    last = [wanted.get(axis) for axis in (len(shape) - 2, len(shape) - 1)]
    if has_sizes:
        sizes = [size for size in last if size is not None]
        if not is_program:
            pairs = zip(last, node.fixed()[-2:], strict=True)
            need(all((new or 0) % old == 0 for new, old in pairs), "it must grow by whole factors")
    else:
        scales, image = [scale or 1 for scale in last], node.fixed(0, slice(-2, None))
        sizes = [size * scale for size, scale in zip(image, scales, strict=True)]
        if min(scales) < 1 and is_program:
            common.even_shrinking(image, scales)
        else:
            need(all(s >= 1 and s % 1 == 0 for s in scales), "it must grow by whole factors")
    allowed = ["asymmetric"]
    if is_program and node.get("mode", "nearest") == "linear":
        allowed = ["half_pixel", "align_corners", *allowed * has_sizes]
        allowed += ["pytorch_half_pixel"] * (min(sizes, default=2) > 1)
    need(mapping in allowed, f"coordinate_transformation_mode must not be {mapping}")
