"""Verify a folder of sources against the folder of their outputs."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ort_convert.api.batch.jobs import plan_jobs
from ort_convert.errors import ConvertError, describe_error, join_places, quote
from ort_convert.examining.verifying.verdicts import concluded
from ort_convert.findings import Difference, Verification
from ort_convert.graph.streams.source import open_source

NO_SAMPLES = "--inputs has no samples under this name, so its inputs were made up."


def verify_folders(
    sources: Path,
    outputs: Path,
    inputs: object,
    patterns: list[str],
    verify: Callable[..., Verification],
    on_progress: Callable[[str, float], None] | None,
) -> Verification:
    """One result, whose entries start with their model. It goes on past a model that fails."""
    results: dict[str, Verification] = {}
    jobs = plan_jobs([sources], outputs)
    models = [source for source, _ in jobs]
    samples = {} if inputs is None else _samples_of(models, sources, inputs)
    own_patterns = _patterns_of(models, patterns) if patterns else {}

    def report(stage: str = "restoring", _: float = 0) -> None:
        if on_progress:
            on_progress(
                f"model {len(results) + 1} of {len(jobs)}: {stage}", len(results) / len(jobs)
            )

    for source, output in jobs:
        report()
        try:
            given = {"inputs": samples.get(source), "outputs": own_patterns.get(source, ())}
            result = verify(source, output, on_progress=report, **given)
        except (ConvertError, OSError) as error:
            result = Verification(False, False, (Difference("", describe_error(error)),), (), ())
        if samples and source not in samples:
            result = replace(result, notes=(NO_SAMPLES, *result.notes))
        results[str(source.relative_to(sources))] = result
    named = results.items()
    merged = Verification(
        ok=all(result.ok for result in results.values()),
        identical=all(result.identical for result in results.values()),
        differences=tuple(
            replace(d, path=join_places(n, d.path)) for n, r in named for d in r.differences
        ),
        outputs=tuple(replace(o, name=join_places(n, o.name)) for n, r in named for o in r.outputs),
        notes=tuple(f"{name}: {note}" for name, result in named for note in result.notes),
        input_sets=tuple(
            dict.fromkeys(s for result in results.values() for s in result.input_sets)
        ),
        unjudged=tuple(f"{name}: {why}" for name, result in named for why in result.unjudged),
        needed_inputs=tuple(join_places(n, each) for n, r in named for each in r.needed_inputs),
        by_accuracy=any(result.by_accuracy for result in results.values()),
    )
    return concluded(merged)


def _samples_of(models: list[Path], sources: Path, inputs: object) -> dict[Path, Path]:
    """Each model's samples lie in `inputs` where the model lies in `sources`."""
    found = {}
    for model in models if isinstance(inputs, str | os.PathLike) else ():
        place = Path(str(inputs), model.relative_to(sources))
        for path in filter(Path.exists, (place.with_suffix(".npz"), place.with_suffix(""))):
            found[model] = path
    if not found:
        name = models[0].relative_to(sources).with_suffix("").as_posix()
        raise ConvertError(
            "--inputs has no samples for any of the models. Give a folder with a folder of samples "
            f"for each, such as {quote(name)}."
        )
    return found


def _patterns_of(models: list[Path], patterns: list[str]) -> dict[Path, list[str]]:
    """The patterns that match in each model. Each must match in at least one."""
    from ort_convert.formats.storage.onnx_file import read_onnx
    from ort_convert.running.accuracy import matching, picked_outputs

    outputs = {}
    for model in models:  # A model that cannot be read fails on its own, when its turn comes.
        with suppress(ConvertError, OSError), open_source(model) as source:
            outputs[model] = read_onnx(source).model.graph.outputs
    picked_outputs(list(dict.fromkeys(chain(*outputs.values()))), patterns)
    return {model: [p for p in patterns if matching(names, p)] for model, names in outputs.items()}
