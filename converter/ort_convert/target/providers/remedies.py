"""Trace open sizes and computed shapes back to the inputs, to name the flags that fix them."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from ort_convert.graph.model import Node
from ort_convert.graph.walk import names_read, sorted_nodes
from ort_convert.target.operators.labels import by_label
from ort_convert.target.providers.conditions import RefusalReason
from ort_convert.target.providers.values import GraphValues

SIZED_BY_DATA = ("NonZero", "Unique", "Compress", "NonMaxSuppression")
# From this input on, the contents and not only the shapes decide the shape of the result.
FIRST_SIZING_INPUT = by_label(
    {"ConstantOfShape Range": 0, "Expand Pad Reshape Resize Slice Split Tile TopK": 1}
)


@dataclass(frozen=True, eq=False, slots=True)
class CauseTree:
    """Why a value is not known. Earlier causes are linked, as copies take quadratic memory."""

    flag: str = ""
    earlier: tuple["CauseTree", ...] = ()
    has_data: bool = False  # If the data is a cause, no flag can fix the value.


NONE, DATA, UNFOLDED = CauseTree(), CauseTree(has_data=True), CauseTree("--optimize standard")


def _joined(parts: Iterable[CauseTree]) -> CauseTree:
    distinct = tuple({*parts} - {NONE})
    if len(distinct) < 2:
        return distinct[0] if distinct else NONE
    return CauseTree(earlier=distinct, has_data=any(part.has_data for part in distinct))


def flags_for(causes: Iterable[CauseTree]) -> list[str]:
    """The sorted flags with which `to-ort` removes these causes."""
    seen = set(causes)
    pending = list(seen)
    while pending:
        new = set(pending.pop().earlier) - seen
        seen |= new
        pending += new
    return sorted({cause.flag for cause in seen} - {""})


class RemedyFinder:
    def __init__(self, values: GraphValues) -> None:
        self._values = values
        self._of_symbol: dict[object, CauseTree] = {}
        self._of_shape: dict[str, CauseTree] = {}
        self._of_contents: dict[str, CauseTree] = {}
        for name in values.graph.inputs:
            if name not in values.constants:
                self._add_input(name)
        for node in sorted_nodes(values.graph, (), "", lambda problem: None):
            self._add_node(node)

    def of(self, reason: RefusalReason) -> CauseTree | None:
        """The causes that flags must remove for a refusal to end, or None if no flags can."""
        if not reason.value:
            return None
        if reason.kind == "shape":
            causes = self._of_shape.get(reason.value, NONE)
        else:
            causes = _joined([self._of_contents.get(reason.value, NONE), UNFOLDED])
        return None if causes.has_data else causes

    def _add_input(self, name: str) -> None:
        shape = self._values.shape(name)
        self._of_contents[name] = DATA
        symbols = [size for size in shape or () if isinstance(size, str) and size]
        fixed = [size for size in shape or () if isinstance(size, int) and size >= 0]
        if shape is None or len(symbols) + len(fixed) < len(shape):
            sizes = ",".join(str(s) if s in fixed else "N" for s in shape) if shape else "N,..."
            self._of_shape[name] = flag = CauseTree(f"--shape {shlex.quote(f'{name}={sizes}')}")
            self._of_symbol |= {symbol: flag for symbol in symbols if symbol not in self._of_symbol}
        else:
            flags = {symbol: CauseTree(f"--dim {shlex.quote(f'{symbol}=N')}") for symbol in symbols}
            self._of_shape[name] = _joined(flags.values())
            self._of_symbol |= flags.items()

    def _add_node(self, node: Node) -> None:
        op_type, names = node.operation.op_type, names_read(node)
        shapes = _joined(self._of_shape.get(name, NONE) for name in names)
        contents = [self._of_contents.get(name, NONE) for name in names]
        causes = _joined([shapes, *contents[FIRST_SIZING_INPUT.get(op_type, len(names)) :]])
        if op_type in SIZED_BY_DATA:
            causes = DATA
        computed_from = shapes if op_type in ("Shape", "Size") else _joined(contents)
        for name in filter(None, node.outputs):
            self._of_contents[name] = computed_from
            shape = self._values.shape(name)
            sizes = [None] if shape is None else [s for s in shape if not isinstance(s, int)]
            self._of_shape[name] = _joined(
                self._of_symbol.setdefault(size, causes) if size else causes for size in sizes
            )
