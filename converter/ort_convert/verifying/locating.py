"""Where a difference begins, by the values that the source and the converted file both have."""

import glob
import math
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ort_convert.graph.model import Graph, Node
from ort_convert.graph.value_types import TensorType
from ort_convert.graph.walk import names_read, sorted_nodes
from ort_convert.lifting.casts import RUNTIME_PREFIX
from ort_convert.onnx_format.dtypes import dtype_of
from ort_convert.operators.traits import Trait, has
from ort_convert.results import Location
from ort_convert.verifying.accuracy import sums_of
from ort_convert.verifying.exposing import FED, exposed_file, exposed_source
from ort_convert.verifying.running import HALF_TOLERANCE, REARRANGING, Run
from ort_convert.verifying.trials import Trial

Load = Callable[[Path, str, bytes], Run]
ROUNDING = 1e-5  # The relative error that is no stray yet.
SHARE_OF_FINAL = 0.02  # Of the outputs' error. A smaller stray is hardly its cause.
PARALLEL = 1 - 1e-9  # The cosine of a value with a multiple of itself.
CONVERTING = ("Cast", "DequantizeLinear", "QuantizeLinear")


class _Flow:
    """The nodes of a main graph that depend on its inputs, in running order."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.varying = set(graph.inputs) - set(graph.constant_names)
        for node in sorted_nodes(graph, (), "", lambda problem: None):
            if not self.varying.isdisjoint(names_read(node)):
                self.nodes.append(node)
                self.varying.update(filter(None, node.outputs))
        self.makers = {name: node for node in self.nodes for name in node.outputs if name}
        self._places = {node: place for place, node in enumerate(self.nodes)}

    def part_before(self, names: Iterable[str], ends: Collection[str]) -> list[Node]:
        found: set[Node] = set()
        pending = list(names)
        while pending:
            node = self.makers.get(pending.pop())
            if node and node not in found:
                found.add(node)
                if node.operation.label not in ("Shape", "Size"):
                    pending += (name for name in names_read(node) if name not in ends)
        return sorted(found, key=self._places.__getitem__)

    def twin_of(self, name: str) -> str | None:
        """The first of a source's value and its float32 form, as we or the runtime name that."""
        names = (name, f"{name}/float32", RUNTIME_PREFIX + name)
        made = (
            n for n in names if n in self.makers and isinstance(self.graph.types.get(n), TensorType)
        )
        return min(made, key=lambda n: self._places[self.makers[n]], default=None)

    def is_layer(self, node: Node) -> bool:
        """Whether it applies weights."""
        label, fixed = node.operation.label, [x and x not in self.varying for x in node.inputs]
        return (has(label, Trait.WEIGHS) and any(fixed[:2])) or (
            label == "Gather" and bool(fixed[0])
        )


class Locator:
    def __init__(
        self, paths: tuple[Path, Path], graphs: tuple[Graph, Graph], trial: Trial, load: Load
    ) -> None:
        self.paths, self.feeds, self.load = paths, trial.feeds, load
        self.source, self.converted = map(_Flow, graphs)
        twins = {name: self.converted.twin_of(name) for name in self.source.makers}
        # A source that came from an .ort file has such names itself.
        self.shared = {
            name: name if twin in twins else twin
            for name, twin in twins.items()
            if twin and (twin not in twins or name in self.converted.makers)
        }
        self.expected = self._in_source(self.shared)

    def _in_source(self, names: Iterable[str]) -> dict[str, Any]:
        path, outputs = self.paths[0], set(self.source.graph.outputs)
        data = exposed_source(path, (name for name in names if name not in outputs))
        return self.load(path, "ONNX", data)(self.feeds, None)

    def _in_converted(self, names: Iterable[str], cuts: Collection[str] = ()) -> dict[str, Any]:
        fed = {self.shared[name]: self.expected[name] for name in cuts}
        run = self.load(self.paths[1], "ORT", exposed_file(self.paths[1], names, fed))
        return run(
            self.feeds | {FED + name: self._as_fed(name, v) for name, v in fed.items()}, None
        )

    def _as_fed(self, name: str, value: Any) -> Any:
        declared = self.converted.graph.types[name]
        assert isinstance(declared, TensorType)
        return value.astype(dtype_of(declared.element), copy=False)

    def _rounding(self, name: str) -> float:
        return HALF_TOLERANCE if _is_half(self.expected[name]) else ROUNDING

    def _errors(self, cuts: Collection[str] = ()) -> dict[str, float]:
        """An inner value of another shape or type is another value, under an old name."""
        outputs, found = (
            set(self.source.graph.outputs),
            self._in_converted(self.shared.values(), cuts),
        )
        with np.errstate(all="ignore"):
            actual = {
                name: found[twin].astype(np.float16)
                if twin != name and _is_half(self.expected[name])
                else found[twin]
                for name, twin in self.shared.items()
            }
        return {
            name: sums_of(self.expected[name], actual[name]).relative_error
            for name in self.shared
            if name in outputs or _form(self.expected[name]) == _form(actual[name])
        }

    def first_stray(self) -> tuple[Location, list[Node]] | None:
        errors = self._errors()
        final = max((errors.get(name, 0) for name in self.source.graph.outputs), default=0)
        least = SHARE_OF_FINAL * min(final, 1)
        strays = self._lasting(
            {n: error >= min(final, max(self._rounding(n), least)) for n, error in errors.items()}
        )
        if not (final and strays):
            return None
        part = self.source.part_before(strays[:1], errors)
        suspects = self._suspects(part, strays[0], errors)
        return _location(suspects[0], part, strays[0], errors[strays[0]]), part

    def _lasting(self, is_stray: Mapping[str, bool]) -> list[str]:
        """Those from which an output is reached by strays alone. Others are set right again."""
        leads = set(self.source.graph.outputs)
        for node in reversed(self.source.nodes):
            if any(name in leads and is_stray.get(name, True) for name in node.outputs):
                leads.update(names_read(node))
        return [name for name, strays in is_stray.items() if strays and name in leads]

    def _suspects(self, part: list[Node], value: str, ends: Collection[str]) -> list[Node]:
        layers = list(filter(self.source.is_layer, part))
        if len(layers) > 1:
            cleared = set(self.source.part_before(self._sound(part, value, ends), ends))
            layers = [node for node in layers if node not in cleared] or layers
        computing = [
            node for node in part if node.operation.label not in (*REARRANGING, *CONVERTING)
        ]
        return layers or computing or part

    def _sound(self, part: list[Node], value: str, ends: Collection[str]) -> Iterable[str]:
        """Values of the part that the converted file has too, but renamed and perhaps scaled."""
        inner = [name for node in part for name in node.outputs if name and name not in ends]
        before = self.converted.part_before([self.shared[value]], {self.shared[n] for n in ends})
        made = (n for node in before for n in node.outputs if n)
        others = [n for n in made if isinstance(self.converted.graph.types.get(n), TensorType)]
        expected, actual = self._in_source(inner), self._in_converted(others)
        for name in filter(lambda name: _is_lively(expected[name]), inner):
            flat = expected[name].ravel()
            pairs = (sums_of(flat, actual[other].ravel()) for other in others)
            if any(abs(sums.cosine) > PARALLEL for sums in pairs):
                yield name

    def layer_errors(self) -> list[Location]:
        """Each part runs on the source's own values, so its error is none that it has inherited."""
        cuts = dict.fromkeys(name for name in self.shared if self.expected[name].dtype.kind == "f")
        errors, found = self._errors(cuts), []
        for name, error in errors.items():
            part = self.source.part_before([name], cuts)
            layers = list(filter(self.source.is_layer, part))
            if layers and name in cuts and error > self._rounding(name):
                flags = " ".join(_sparing(_name(node)) for node in layers)
                found.append(_location(layers[0], part, name, error, flags))
        return sorted(found, key=lambda place: -(place.relative_error or math.inf))


def _form(array: Any) -> object:
    return (array.dtype, array.shape) if isinstance(array, np.ndarray) else type(array)


def _sparing(name: str) -> str:
    """The flag, such that it still matches once it has been printed and pasted."""
    if not name.isprintable():
        name = "".join(c if c.isprintable() else "?" for c in glob.escape(name))
    return f"--keep-float{'=' if name.startswith('-') else ' '}{shlex.quote(name)}"


def _is_half(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype == np.float16


def _is_lively(array: Any) -> bool:
    is_float = isinstance(array, np.ndarray) and array.dtype.kind == "f"
    return bool(is_float and array.size > 1 and array.min() < array.max())


def _name(node: Node) -> str:
    return node.name or node.outputs[0]


def _location(node: Node, part: list[Node], value: str, error: float, remedy: str = "") -> Location:
    return Location(
        node=_name(node),
        op_type=node.operation.op_type,
        nodes=tuple(map(_name, part)),
        value=value,
        relative_error=error if math.isfinite(error) else None,
        remedy=remedy,
    )
