"""Check the samples before any work, and set some aside that nothing is fitted to."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ort_convert.errors import ConvertError, listed, naming, quote
from ort_convert.graph.model import Graph
from ort_convert.graph.streams.progress import with_progress
from ort_convert.graph.walk import renamed
from ort_convert.running.accuracy import picked_outputs
from ort_convert.running.made_up import missing_inputs
from ort_convert.running.measures import flatten
from ort_convert.running.samples import GivenInputs, Sample, Samples
from ort_convert.running.session import require

FEWEST, MOST = 8, 256  # More samples than the most change little, and take long.
CHECKED_SHARE = 4


class Split(NamedTuple):
    source: Graph
    fitted: list[Sample]
    checked: list[Sample]
    notes: list[str]


def split_samples(given: GivenInputs, source: Graph, outputs: Sequence[str]) -> Split:
    require()
    picked_outputs(source.outputs, outputs)
    samples = Samples(given, source)
    if (count := len(samples.all)) < FEWEST:
        if samples.path is not None:
            os.stat(samples.path)  # A missing path would otherwise count as one sample.
        cause = (
            f"--calibrate needs {FEWEST} samples or more, and got {count}. Give it a folder with "
            "an .npz file for each, and 32 if you can."
        )
        raise ConvertError(" ".join([cause, *samples.notes]), samples.path or "")
    picked = [samples.all[at * count // min(count, MOST)] for at in range(min(count, MOST))]
    for sample in with_progress(picked, "reading samples"):
        _check(sample, source)
    notes = [*samples.notes, *[f"Of {count} samples, {MOST} were used."] * (count > MOST)]
    checked = picked[1::CHECKED_SHARE]
    return Split(
        renamed(source, str), [sample for sample in picked if sample not in checked], checked, notes
    )


def _check(sample: Sample, source: Graph) -> None:
    feeds = sample.read()
    with naming(sample.place):
        if lacking := listed(missing_inputs(source, feeds)):
            raise ConvertError(f"the sample has no {lacking}. Save all of the model's inputs.")
        for name, value in feeds.items():
            if any(array.dtype.kind == "f" and np.isnan(array).any() for array in flatten(value)):
                raise ConvertError(f"input {quote(name)} holds NaN. Leave that sample out.")
