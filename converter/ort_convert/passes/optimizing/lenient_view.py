"""Tell a pattern that is absent from one that a second reader or an overridable weight spoils."""

from ort_convert.graph.model import Node, Tensor
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.noise import home
from ort_convert.passes.rewriting.reasons import Cause, NotExpressibleError


def other_readers(graph: Editor, name: str) -> NotExpressibleError:
    how = "an output of the graph" if graph.is_output(name) else "read by another node"
    return NotExpressibleError(f"the value {name!r} is also {how}", Cause.READERS)


class LenientView(Editor):
    """A read-only view that overlooks second readers and overridable weights, and notes one."""

    def __init__(self, graph: Editor) -> None:
        vars(self).update(vars(graph))
        self.obstacle: NotExpressibleError | None = None

    def constant(self, name: str) -> Tensor | None:
        if tensor := super().constant(name):
            return tensor
        if tensor := home(self, name)[0].initializers.get(name):
            self.obstacle = self.obstacle or NotExpressibleError(
                f"the weight {name!r} is also an input of the graph, so an app may override it",
                Cause.OVERRIDABLE,
            )
        return tensor

    def sole_producer(self, name: str, *labels: str) -> Node | None:
        if self.use_count(name) < 2:
            return super().sole_producer(name, *labels)
        return self._despite_readers(name, self.producer(name, *labels))

    def sole_consumer(self, name: str, *labels: str) -> Node | None:
        if self.use_count(name) < 2:
            return super().sole_consumer(name, *labels)
        fitting = (n for n in self._consumers[name] if not labels or n.operation.label in labels)
        return self._despite_readers(name, next(fitting, None))

    def _despite_readers(self, name: str, node: Node | None) -> Node | None:
        if node and not self.obstacle:
            self.obstacle = other_readers(self, name)
        return node
