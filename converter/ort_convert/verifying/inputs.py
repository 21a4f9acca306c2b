"""The sets of inputs to run on: the user's samples, one at a time, or those that are made up."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ort_convert.errors import naming
from ort_convert.graph.model import Graph, Model
from ort_convert.graph.value_types import refined, shape_of
from ort_convert.lowering.sizing import Sizing, fix_sizes
from ort_convert.operators.shapes.symbols import erased
from ort_convert.streams.source import StrPath
from ort_convert.verifying.feeds import missing_inputs
from ort_convert.verifying.given import read_given
from ort_convert.verifying.running import Run
from ort_convert.verifying.samples import find_samples, read_sample
from ort_convert.verifying.trials import Findings, Trial, completed, find_trials

Given = Mapping[str, Any] | StrPath | None


class InputSets:
    """Each comes with the model's outputs. Of a folder's, `findings` has the first alone."""

    def __init__(
        self, model: Model, inputs: Given, run: Run, on_search: Callable[[float], None]
    ) -> None:
        self._model, self._run = model, run
        self._samples: list[Path] = []
        self.given: dict[str, Any] = {}
        if not isinstance(inputs, Mapping | None) and os.path.isdir(inputs):
            self._samples = find_samples(Path(inputs))
            self.findings = Findings([], set(), f"{inputs} holds no .npz file or test_data_set_*.")
            if self._samples:
                self.given = read_sample(self._samples[0], model.graph)
                self.findings = Findings([self._trial(self._samples[0])], set(), "")
        else:
            self.given = read_given({} if inputs is None else inputs)
            is_needed = not isinstance(inputs, Mapping | None) and missing_inputs(model.graph, {})
            if is_needed and not self.given:
                self.findings = Findings([], set(), f"{inputs} holds no arrays.")
            else:
                self.findings = find_trials(model, self.given, run, on_search)
        self.labels = [path.name for path in self._samples] or [
            t.label for t in self.findings.trials
        ]

    @property
    def is_folder(self) -> bool:
        return bool(self._samples)

    def __iter__(self) -> Iterator[Trial]:
        yield from self.findings.trials
        yield from map(self._trial, self._samples[1:])

    def _trial(self, path: Path) -> Trial:
        given = read_sample(path, self._model.graph)
        with naming(path):
            feeds = completed(self._model, given, self._run)
            return Trial(path.name, feeds, self._run(feeds, None), None)


def narrow_inputs(source: Graph, sizes: Sizing, converted: Graph) -> None:
    """Make up inputs of the sizes that were asked for, and of those that the file has fixed."""
    fix_sizes(source, sizes)
    for name in source.inputs:
        declared, stored = source.types.get(name), converted.types.get(name)
        if declared and stored and shape_of(stored) != shape_of(declared):
            source.types[name] = refined(refined(erased(declared), erased(stored)), declared)
