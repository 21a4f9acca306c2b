"""Compute on one plane of the last two axes at a time, where the whole would take much memory."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod

import numpy as np

from ort_convert.graph.elements import BOOL, INT64
from ort_convert.passes.optimizing.rule import Rewriter
from ort_convert.passes.rewriting.reasons import NoMatchError
from ort_convert.target.operators.typed_node import fixed_sizes

LEAST_ROWS = 64  # With fewer queries, starting each plane would cost time.
LEAST_WORK = 1 << 25  # With fewer multiplications, the scores take a few MB at most.
Write = Callable[[], Sequence[str]]


class Planes:
    """For each operand, a tensor that says which of its planes serves each plane of the result."""

    def __init__(self, g: Rewriter) -> None:
        self.g = g
        self._planes: list[str] = []
        self._numbers: dict[int, str] = {}

    def add(self, x: str, repeats: int = 1) -> int:
        """Return the operand's place in `each`. So many heads in a row share each of its planes."""
        g, at, leading = self.g, len(self._planes), self.g.rank(x) - 2
        is_single = set((g.shape(x) or ())[:-2]) <= {1}
        if is_single and not self._numbers:
            raise NoMatchError("its queries are one plane")
        if is_single and leading <= max(map(g.rank, self._numbers.values())):
            self._planes.append(g.with_axes("Squeeze", x, range(leading)) if leading > 0 else x)
            return at
        sizes = g.Shape(x)
        planes = g.Reshape(x, g.Concat(g.ints(-1), g.slice(sizes, 0, leading), axis=0))
        zero, one = (g.constant(number, INT64) for number in (0, 1))
        numbers = g.Range(zero, g.Gather(g.Shape(planes), zero), one)
        numbers = g.Reshape(numbers, g.slice(sizes, 0, 0, leading))
        if repeats > 1:
            heads = int((g.shape(x) or ())[1] or 0)
            numbers = g.Gather(numbers, g.constant(np.arange(heads).repeat(repeats), INT64), axis=1)
        self._planes.append(planes)
        self._numbers[at] = numbers
        return at

    def broadcast(self) -> str:
        """Give all the numbers one shape, and return that."""
        g = self.g
        shape = g.Shape(reduce(g.Add, self._numbers.values()))
        self._numbers = {at: g.Expand(x, shape) for at, x in self._numbers.items()}
        return shape

    def reshape(self, target: str) -> None:
        """Follow a Reshape of the result that keeps its planes."""
        self.broadcast()
        leading = self.g.slice(target, 0, 0, -2)
        self._numbers = {at: self.g.Reshape(x, leading) for at, x in self._numbers.items()}

    def each(self, write: Callable[[list[str]], Sequence[str]]) -> Sequence[str]:
        """A Scan for each leading axis writes the planes straight into the results."""
        g = self.g

        def within(*numbers: str) -> Sequence[str]:
            if g.rank(numbers[0]):
                return g.scan(numbers, within)
            picked = dict(zip(self._numbers, numbers, strict=True))
            planes = enumerate(self._planes)
            return write([g.Gather(x, picked[at]) if at in picked else x for at, x in planes])

        return within(*self._numbers.values())


def by_size(g: Rewriter, operands: Sequence[str], whole: Write, in_planes: Write) -> Sequence[str]:
    """Draft the form that suits the sizes of queries and keys, or an If if those are open.

    The queries and the keys come first among the operands. An empty one takes the whole form.
    """
    outer, owner = g.graph.outer, g.graph.owner  # A file keeps no names of graphs to go by.
    branches = outer.subgraphs(owner) if outer and owner else []
    if any(n.operation.label == "Scan" for x in branches if x is not g.graph for n in x.nodes()):
        raise NoMatchError("it is the whole form already")
    (queries, keys), shapes = operands[:2], [g.shape(name) or () for name in operands]
    rows, sizes = g.graph.size(queries, g.rank(queries) - 2), fixed_sizes(shapes[1])
    if isinstance(rows, int) and (rows < LEAST_ROWS or (sizes and prod(sizes) * rows < LEAST_WORK)):
        raise NoMatchError("its scores are small")
    known = {*shapes[1], rows} - {None}
    doubtful = [
        name
        for name, shape in zip(operands, shapes, strict=True)
        if not all(size in known or g.graph.is_positive(size) for size in shape) and name != keys
    ]
    if isinstance(rows, int) and sizes and not doubtful:
        return in_planes()
    count = g.Gather(g.Shape(queries), g.constant(len(shapes[0]) - 2, INT64))
    tests = [g.Less(g.constant(LEAST_WORK - 1, INT64), g.Mul(g.Size(keys), count))]
    tests += [g.Less(g.constant(LEAST_ROWS - 1, INT64), count)] * (not isinstance(rows, int))
    tests += [g.cast(g.Size(name), BOOL) for name in doubtful]
    with g.graph.draft.shapes.conditionally():
        return g.branches(reduce(g.And, tests), in_planes, whole)
