"""The three ends of a verification: the same, different, or not judged."""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from ort_convert.results import Verification

MOST_NAMED = 12


class Verdict(IntEnum):
    SAME = 0
    UNSURE = 1
    DIFFERENT = 2


class Finding(NamedTuple):
    """The graver one is the greater."""

    verdict: Verdict
    cause: str = ""


SAME, DIFFERENT = Finding(Verdict.SAME), Finding(Verdict.DIFFERENT)


def unsure(cause: str) -> Finding:
    return Finding(Verdict.UNSURE, cause)


def listed(items: list[str]) -> str:
    more = len(items) - MOST_NAMED
    return ", ".join(items[:MOST_NAMED]) + f" and {more:,} more" * (more > 0)


def concluded(found: Verification) -> Verification:
    """Set `ok`. One difference is a verdict, and what could not be judged is then only a note."""
    if found.differences or any(output.judged and not output.matches for output in found.outputs):
        notes = (*found.notes, *found.unjudged)
        return replace(found, ok=False, notes=notes, unjudged=(), needed_inputs=())
    return replace(found, ok=not found.unjudged)
