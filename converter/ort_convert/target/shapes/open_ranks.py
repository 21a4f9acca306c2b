"""Follow the sizes at the ends of a shape whose rank is unknown, until an operator demands a rank.

An image times a scalar input is such a value, and the Conv that reads it gets its sizes back.
"""

from collections.abc import Callable

from ort_convert.graph.model import MAX_RANK
from ort_convert.target.shapes.arithmetic import RULES as ARITHMETIC_RULES
from ort_convert.target.shapes.arithmetic import elementwise, like_input
from ort_convert.target.shapes.doubts import Ends
from ort_convert.target.shapes.reductions import RULES as REDUCTIONS
from ort_convert.target.shapes.site import Site, axis_in, broadcast, fixed, for_each


def _like_input(site: Site) -> Ends:
    return site.ends(0)


def _elementwise(site: Site) -> Ends:
    lasts = [site.ends(index).last for index in range(len(site.inputs))]
    length = max(map(len, lasts))
    shapes = [
        last if site.has_rank(index) else (None,) * (length - len(last)) + last
        for index, last in enumerate(lasts)
    ]
    wide = [index for index, last in enumerate(lasts) if last or not site.has_rank(index)]
    return Ends(site.ends(wide[0]).first if len(wide) == 1 else (), broadcast(site.sizes, *shapes))


def _reduction(site: Site) -> Ends:
    """The axes before and after the reduced ones stay, whatever a release does with those."""
    shape = site.shape(0)
    listed = site.known_list("axes", 1) or [site.get("axis", None)]
    axes = [axis_in(axis, len(shape)) for axis in fixed(listed)]
    return Ends(shape[: min(axes)], shape[max(axes) + 1 :])


def _matmul(site: Site) -> Ends:
    left, right = site.ends(0).last, site.ends(1).last
    if len(right) < 2:
        raise LookupError
    is_matrix = site.has_rank(1) and len(right) == 2
    return Ends(last=(*left[0 if is_matrix else -2 : -1], right[-1]))


def _unsqueeze(site: Site) -> Ends:
    (first, last), axes = site.ends(0), site.listed("axes", 1)
    if len(first) + len(last) > MAX_RANK:
        raise LookupError
    if axes == (0,):
        return Ends((1, *first), last)
    return Ends(first, (*last, 1)) if axes == (-1,) else Ends()


RULES: dict[str, Callable[[Site], Ends]] = {
    **{label: _like_input for label, rule in ARITHMETIC_RULES.items() if rule is like_input},
    **{label: _elementwise for label, rule in ARITHMETIC_RULES.items() if rule is elementwise},
    **for_each("BatchNormalization Dropout LayerNormalization", _like_input),
    **dict.fromkeys(REDUCTIONS, _reduction),
    "MatMul": _matmul,
    "Unsqueeze": _unsqueeze,
}
