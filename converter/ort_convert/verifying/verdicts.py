"""The three ends of a verification: the same, different, or not judged."""

from dataclasses import replace

from ort_convert.results import Verification


def concluded(found: Verification) -> Verification:
    """Set `ok`. One difference is a verdict, and what could not be judged is then only a note."""
    if found.differences or any(output.judged and not output.matches for output in found.outputs):
        notes = (*found.notes, *found.unjudged)
        return replace(found, ok=False, notes=notes, unjudged=(), needed_inputs=())
    return replace(found, ok=not found.unjudged)
