"""Verify a folder of sources against the folder of their outputs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ort_convert.errors import ConvertError, describe_error, join_places
from ort_convert.results import Difference, Verification
from ort_convert.verbs.jobs import plan_jobs


def verify_folders(
    sources: Path, outputs: Path, verify: Callable[[Path, Path], Verification]
) -> Verification:
    """One result, whose entries start with their model. It goes on past a model that fails."""
    results: dict[str, Verification] = {}
    for source, output in plan_jobs([sources], outputs):
        try:
            result = verify(source, output)
        except (ConvertError, OSError) as error:
            result = Verification(False, False, (Difference("", describe_error(error)),), (), ())
        results[str(source.relative_to(sources))] = result
    named = results.items()
    return Verification(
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
    )
