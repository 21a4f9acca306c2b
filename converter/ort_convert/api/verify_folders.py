"""Verify a folder of sources against the folder of their outputs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ort_convert.api.batch.jobs import plan_jobs
from ort_convert.errors import ConvertError, describe_error, join_places
from ort_convert.examining.verifying.verdicts import concluded
from ort_convert.findings import Difference, Verification


def verify_folders(
    sources: Path,
    outputs: Path,
    verify: Callable[..., Verification],
    on_progress: Callable[[str, float], None] | None,
) -> Verification:
    """One result, whose entries start with their model. It goes on past a model that fails."""
    results: dict[str, Verification] = {}
    jobs = plan_jobs([sources], outputs)

    def report(stage: str = "restoring", _: float = 0) -> None:
        if on_progress:
            on_progress(
                f"model {len(results) + 1} of {len(jobs)}: {stage}", len(results) / len(jobs)
            )

    for source, output in jobs:
        report()
        try:
            result = verify(source, output, on_progress=report)
        except (ConvertError, OSError) as error:
            result = Verification(False, False, (Difference("", describe_error(error)),), (), ())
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
