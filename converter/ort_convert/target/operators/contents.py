"""The contents of the small tensors that shape inference reads: axes, sizes and scales."""

from collections.abc import Iterable
from functools import lru_cache
from struct import unpack

from ort_convert.graph.elements import BOOL, INT32, INT64
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams.payloads import length_of, read_all
from ort_convert.graph.value_types import Dimension

Integers = tuple[Dimension, ...]
SMALL_CONSTANT = 1024  # The most bytes that inference reads of a constant.
MAX_INTEGERS = 64
INTEGER_CODES = {INT64: "q", INT32: "i", BOOL: "B"}


class KnownContents:
    """The constants of one graph, and the integers that its nodes are proved to compute."""

    def __init__(self, computed: dict[str, Integers]) -> None:
        self.computed = computed
        self.constants: dict[str, Tensor] = {}

    def inherit(self, outer: "KnownContents", names: Iterable[str]) -> None:
        for name in names:
            if name in outer.constants:
                self.constants[name] = outer.constants[name]
            elif name in outer.computed:
                self.computed[name] = outer.computed[name]

    def small(self, name: str) -> Tensor | None:
        """Return a small constant without its name, so that equal values compare equal."""
        tensor = self.constants.get(name)
        if tensor is None or length_of(tensor.payload) > SMALL_CONSTANT or tensor.strings:
            return None
        if tensor.name or not isinstance(tensor.payload, bytes):
            tensor = Tensor("", tensor.element, tensor.dims, read_all(tensor.payload))
            self.constants[name] = tensor
        return tensor

    def integers(self, name: str) -> Integers | None:
        if (tensor := self.constants.get(name)) is None:
            return self.computed.get(name)
        return integers_of(self.small(name)) if tensor.element in INTEGER_CODES else None


@lru_cache(1024)
def integers_of(tensor: Tensor | None) -> Integers | None:
    if tensor is None or tensor.element not in INTEGER_CODES:
        return None
    if tensor.element_count > MAX_INTEGERS or length_of(tensor.payload) != tensor.expected_length:
        return None
    layout = f"<{tensor.element_count}{INTEGER_CODES[tensor.element]}"
    return unpack(layout, read_all(tensor.payload))
