"""Shape rules for reductions. Each release has its own idea of what an empty input gives."""

from collections.abc import Sequence

from ort_convert.graph.value_types import Dimension, Shape
from ort_convert.target.shapes.site import Rule, Site, axis_in, for_each


def _reduction(site: Site) -> Shape:
    shape, listed = site.shape(0), site.known_list("axes", 1)
    if listed is None:
        return (None,) * len(shape) if site.flag("keepdims") else None
    if listed or not site.flag("noop_with_empty_axes"):
        return _reduced(site, listed or range(len(shape)))
    # Old kernels reduce all axes in spite of the attribute: always, or if there are no elements.
    is_ignored = site.may_run_before("1.17") and site.operation.op_type != "ReduceSum"
    if is_ignored or (site.may_run_before("1.30") and not site.sizes.is_filled(shape)):
        return tuple(_one_or(site, size) for size in shape) if site.flag("keepdims") else None
    return shape


def _reduced(site: Site, listed: Sequence[int]) -> Shape:
    shape = site.shape(0)
    axes = {axis_in(axis, len(shape)) for axis in listed}
    # Of an empty input, the releases from 1.17 to 1.31 leave out the axes that count from the end.
    is_skipping = site.may_run_before("1.32") and not site.sizes.is_filled(shape)
    skipped = axes - {*listed} if is_skipping else set()
    if not site.flag("keepdims"):
        return None if skipped else tuple(n for axis, n in enumerate(shape) if axis not in axes)
    result = list(shape)
    for axis in axes:
        keeps_zero = site.may_run_before("1.17") and site.sizes.lowest(shape[axis]) < 1
        result[axis] = _one_or(site, shape[axis]) if keeps_zero or axis in skipped else 1
    return tuple(result)


def _one_or(site: Site, size: Dimension) -> Dimension:
    """Equal for the nodes that reduce one shape in one way, as a norm's mean and variance do."""
    axes = tuple(site.known_list("axes", 1) or ())
    return site.sizes.one_or(size, site.operation, site.shape(0), axes)


RULES: dict[str, Rule] = {
    **for_each("ArgMax ArgMin", lambda site: _reduced(site, [site.get("axis")])),
    **for_each(
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
        "ReduceSum ReduceSumSquare",
        _reduction,
    ),
}
