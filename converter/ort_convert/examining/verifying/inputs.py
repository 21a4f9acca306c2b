"""The sets of inputs to run on: the user's samples, one at a time, or those that are made up."""

from collections.abc import Callable, Iterator

from ort_convert.errors import naming
from ort_convert.examining.verifying.feeds import Feeds, missing_inputs
from ort_convert.examining.verifying.running import Run
from ort_convert.examining.verifying.samples import Samples
from ort_convert.examining.verifying.trials import Findings, Trial, completed, find_trials
from ort_convert.graph.model import Graph, Model
from ort_convert.graph.value_types import Sizing, refined, shape_of
from ort_convert.passes.lowering.sizing import fix_sizes
from ort_convert.target.shapes.symbols import without_symbols


class InputSets:
    """Each comes with the model's outputs. Of a folder's, `findings` has the first alone."""

    def __init__(
        self, model: Model, samples: Samples, run: Run, on_search: Callable[[float], None]
    ) -> None:
        self._model, self._samples, self._run = model, samples, run
        self.given = samples.first()
        labels = list(samples.paths)
        if labels:
            self.findings = Findings([self._trial(labels[0], self.given)], set(), "")
        elif samples.is_folder:
            refusal = f"{samples.inputs} holds no .npz file or test_data_set_*."
            self.findings = Findings([], set(), refusal)
        elif samples.is_stored and not self.given and missing_inputs(model.graph, {}):
            self.findings = Findings([], set(), f"{samples.inputs} holds no arrays.")
        else:
            self.findings = find_trials(model, self.given, run, on_search)
        self.labels = labels or [trial.label for trial in self.findings.trials]

    def __iter__(self) -> Iterator[Trial]:
        yield from self.findings.trials
        for label, path in list(self._samples.paths.items())[1:]:
            yield self._trial(label, self._samples.read(path))

    def _trial(self, label: str, given: Feeds) -> Trial:
        with naming(self._samples.paths[label]):
            feeds = completed(self._model, given, self._run)
            return Trial(label, feeds, self._run(feeds, None), None)


def narrow_inputs(source: Graph, sizes: Sizing, converted: Graph) -> None:
    """Make up inputs of the sizes that were asked for, and of those that the file has fixed."""
    fix_sizes(source, sizes)
    for name in source.inputs:
        declared, stored = source.types.get(name), converted.types.get(name)
        if declared and stored and shape_of(stored) != shape_of(declared):
            source.types[name] = refined(
                refined(without_symbols(declared), without_symbols(stored)), declared
            )
