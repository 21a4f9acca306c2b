"""Trace open sizes and computed shapes back to the inputs, to name the flags that fix them."""

import shlex

from ort_convert.analysis.providers.site import Reason
from ort_convert.analysis.providers.values import Values
from ort_convert.graph.model import Node
from ort_convert.graph.walk import names_read, sorted_nodes

DATA = "data"  # A cause that no flag removes. Every other cause is a flag.
Causes = frozenset[str]
NONE: Causes = frozenset()
SIZED_BY_DATA = ("NonZero", "Unique", "Compress", "NonMaxSuppression")
# From which input on the contents, and not only the shapes, decide the shape of the result.
FIRST_SIZING_INPUT = {
    **dict.fromkeys(["Range", "ConstantOfShape"], 0),
    **dict.fromkeys(["Reshape", "Expand", "Tile", "Slice", "Resize", "Pad", "TopK", "Split"], 1),
}


class Remedies:
    def __init__(self, values: Values) -> None:
        self._values = values
        self._of_symbol: dict[object, Causes] = {}
        self._of_shape: dict[str, Causes] = {}
        self._of_contents: dict[str, Causes] = {}
        for name in values.graph.inputs:
            if name not in values.constants:
                self._add_input(name)
        for node in sorted_nodes(values.graph, (), "", lambda problem: None):
            self._add_node(node)

    def of(self, reason: Reason) -> Causes | None:
        """The flags that `to-ort` needs to remove a reason. None if there are none that do."""
        if not reason.value:
            return None
        if reason.kind == "shape":
            causes = self._of_shape.get(reason.value, NONE)
        else:
            causes = self._of_contents.get(reason.value, NONE) | {"--optimize standard"}
        return None if DATA in causes else causes

    def _add_input(self, name: str) -> None:
        shape = self._values.shape(name)
        self._of_contents[name] = frozenset([DATA])
        if self._values.is_fixed(name):
            return
        symbols = [size for size in shape or () if isinstance(size, str) and size]
        fixed = [size for size in shape or () if isinstance(size, int) and size >= 0]
        if shape is None or len(symbols) + len(fixed) < len(shape):
            sizes = ",".join(str(s) if s in fixed else "N" for s in shape) if shape else "N,..."
            self._of_shape[name] = flag = frozenset([f"--shape {shlex.quote(f'{name}={sizes}')}"])
            self._of_symbol |= dict.fromkeys(set(symbols) - self._of_symbol.keys(), flag)
        else:
            flags = {symbol: f"--dim {shlex.quote(f'{symbol}=N')}" for symbol in symbols}
            self._of_shape[name] = frozenset(flags.values())
            self._of_symbol |= {symbol: frozenset([flag]) for symbol, flag in flags.items()}

    def _add_node(self, node: Node) -> None:
        op_type, names = node.operation.op_type, names_read(node)
        shapes = NONE.union(*(self._of_shape.get(name, NONE) for name in names))
        contents = [self._of_contents.get(name, NONE) for name in names]
        causes = shapes.union(*contents[FIRST_SIZING_INPUT.get(op_type, len(names)) :])
        if op_type in SIZED_BY_DATA:
            causes |= {DATA}
        for name in filter(None, node.outputs):
            self._of_contents[name] = (
                shapes if op_type in ("Shape", "Size") else NONE.union(*contents)
            )
            shape = self._values.shape(name)
            sizes = [None] if shape is None else [s for s in shape if not isinstance(s, int)]
            self._of_shape[name] = NONE.union(
                *(self._of_symbol.setdefault(size, causes) if size else causes for size in sizes)
            )
