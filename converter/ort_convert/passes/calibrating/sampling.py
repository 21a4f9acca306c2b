"""Check the samples before any work, and set some aside that nothing is fitted to."""

import hashlib
import os
import pickle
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
    digests = {
        sample: _checked(sample, source) for sample in with_progress(picked, "reading samples")
    }
    notes = [*samples.notes, *[f"Of {count} samples, {MOST} were used."] * (count > MOST)]
    if len(distinct := list({digest: s for s, digest in digests.items()}.values())) >= FEWEST:
        picked = distinct  # A copy of a fitted sample is not held out.
    else:
        notes.append("Most samples repeat, so the error on other inputs may be much higher.")
    checked = picked[1::CHECKED_SHARE]
    fitted = [sample for sample in picked if sample not in checked]
    return Split(renamed(source, str), fitted, checked, notes)


def _checked(sample: Sample, source: Graph) -> bytes:
    """Return the digest of a sound sample."""
    feeds = sample.read()
    with naming(sample.place):
        if lacking := listed(missing_inputs(source, feeds)):
            raise ConvertError(f"the sample has no {lacking}. Save all of the model's inputs.")
        for name, value in feeds.items():
            if any(array.dtype.kind == "f" and np.isnan(array).any() for array in flatten(value)):
                raise ConvertError(f"input {quote(name)} holds NaN. Leave that sample out.")
    return hashlib.sha256(pickle.dumps(sorted(feeds.items()))).digest()
