"""An existing reduced build, as the target of a conversion."""

from pathlib import Path

from ort_convert.errors import join_places, naming, printable
from ort_convert.graph.model import Graph, Model, Node
from ort_convert.graph.streams.source import StrPath
from ort_convert.target.builds.build_reading import read_as_build
from ort_convert.target.builds.requirements import KernelNeed, NeededWhen, need_of, needs_of
from ort_convert.target.builds.shortfall import model_shortfall


class ReducedBuild:
    def __init__(self, path: StrPath) -> None:
        with naming(path):
            self.config, misread = read_as_build(Path(path).read_bytes())
        self.warnings = [printable(join_places(str(path), line)) for line in misread]
        self._answers: dict[KernelNeed, bool] = {}

    def has(self, node: Node, graph: Graph) -> bool:
        need = need_of(node, graph, NeededWhen.ALWAYS)
        if need not in self._answers:
            self._answers[need] = not model_shortfall(self.config, {need})[0]
        return self._answers[need]

    def lacks(self, model: Model) -> list[str]:
        return model_shortfall(self.config, needs_of(model))[0]
