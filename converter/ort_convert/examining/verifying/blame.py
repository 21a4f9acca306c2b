"""Which of our rules have touched a part of the source. A file keeps no record of that."""

from collections.abc import Iterator
from contextlib import suppress

from ort_convert.errors import ConvertError
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.graph.model import Graph, Node
from ort_convert.graph.streams.source import Source
from ort_convert.graph.value_types import shape_of
from ort_convert.passes.optimizing import RULES
from ort_convert.pipeline.finishing import Lowered
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.stages import lower
from ort_convert.target.operators.releases import RELEASES

LEAST_LIKENESS = 0.8


def rules_behind(
    original: Source, converted: Graph, part: list[Node], options: Options, are_known: bool
) -> tuple[str, ...]:
    """Convert again, in the likely ways. None is named if no way gives much the same graph."""
    wanted = _values(converted)
    closest: tuple[float, Lowered | None] = (LEAST_LIKENESS, None)
    for guess in [options] if are_known else _guesses(options, converted):
        with suppress(ConvertError):
            lowered = lower(read_onnx(original).model, guess.target(), guess)
            made = _values(lowered.model.graph)
            if (likeness := len(made & wanted) / len(made | wanted)) > closest[0]:
                closest = likeness, lowered
        if closest[0] == 1:
            break
    touched = closest[1].touched if closest[1] else {}
    names = {name for node in part for name in touched.get(node.index, ())}
    return tuple(name for name, rule in RULES.items() if name in names and not rule.is_required)


def _guesses(options: Options, converted: Graph) -> Iterator[Options]:
    shapes = {name: shape_of(converted.types.get(name)) for name in converted.inputs}
    fixed = {
        name: [size for size in shape if isinstance(size, int)]
        for name, shape in shapes.items()
        if shape is not None and all(isinstance(size, int) for size in shape)
    }
    sized = options._replace(dims=None, shapes=fixed, shares_sizes=True)
    yield sized._replace(optimize=None)
    for level in ("cpu", "standard"):
        for release in (None, RELEASES[-1]):
            yield sized._replace(optimize=level, runtime_version=release)


def _values(graph: Graph) -> set[tuple[str, ...]]:
    return {(node.operation.label, *node.outputs) for node in graph.nodes} | {()}
