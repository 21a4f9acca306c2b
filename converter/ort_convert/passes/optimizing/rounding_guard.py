"""Where a rewrite may change the last bits of a value."""

from functools import cached_property

from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.jumps import jumping_values, upstream
from ort_convert.passes.rewriting.noise import Value, home, irregular_values, noisy_values


class RoundingGuard:
    """Answers for one state of a model. It searches only when asked, since few models jump."""

    def __init__(self, root: Editor) -> None:
        self._root = root
        self._irregular = irregular_values(counts_shifts=True)

    @cached_property
    def _delicate(self) -> set[Value]:
        return upstream(jumping_values(self._root), stops=noisy_values(irregular_values()))

    def is_irregular(self, graph: Editor, name: str) -> bool:
        """Whether the value has been rounded to arbitrary last bits already."""
        return (graph, name) in self._irregular

    def is_delicate(self, graph: Editor, name: str) -> bool:
        """Whether the value may be exact in the source, and reaches an operator that jumps."""
        return home(graph, name) in self._delicate

    def follow(self, graph: Editor, old: list[str], new: list[str]) -> None:
        """Mark new values as delicate if they replace a delicate one."""
        if "_delicate" in vars(self) and any(self.is_delicate(graph, name) for name in old):
            self._delicate.update((graph, name) for name in new)
