"""Shape rules for sequences. The shape of a sequence is what holds for every one of its items."""

from functools import reduce

from ort_convert.graph.value_types import SequenceType, Shape, either, shape_of
from ort_convert.target.shapes.site import Dims, Rule, Site, axis_in, fixed, replaced


def _shared_by_items(site: Site, count: int) -> Dims:
    """By the first inputs, which are sequences or tensors."""
    items = (t.item if isinstance(t, SequenceType) else t for t in site.inputs[:count] if t)
    shape = shape_of(reduce(either, items))
    if shape is None:
        raise LookupError
    return shape


def _split(site: Site) -> Shape:
    """Unlike the standard, the kernel heeds `keepdims` also beside one length for all parts."""
    shape, axis, keeps_axis = site.shape(0), site.get("axis"), site.flag("keepdims")
    if not site.has(1):
        return replaced(shape, axis, 1) if keeps_axis else replaced(shape, axis)
    if not keeps_axis and not (site.shape(1) and site.sizes.is_filled(site.shape(1))):
        raise LookupError
    try:
        lengths = {*fixed(site.values(1))}
        if not site.shape(1):
            lengths |= {fixed([shape[axis]])[0] % max(lengths)} - {0}
    except LookupError:
        lengths = set()
    return replaced(shape, axis, max(lengths) if len(lengths) == 1 else None)


def _concat(site: Site) -> Shape:
    shape, axis = _shared_by_items(site, 1), site.get("axis")
    if not site.flag("new_axis"):
        return replaced(shape, axis, None)
    axis = axis_in(axis, len(shape) + 1)
    return (*shape[:axis], None, *shape[axis:])


RULES: dict[str, Rule] = {
    "ConcatFromSequence": _concat,
    "SequenceAt": lambda site: _shared_by_items(site, 1),
    "SequenceConstruct": lambda site: _shared_by_items(site, len(site.inputs)),
    "SequenceErase": lambda site: _shared_by_items(site, 1),
    "SequenceInsert": lambda site: _shared_by_items(site, 2),
    "SequenceLength": lambda _: (),
    "SplitToSequence": _split,
}
