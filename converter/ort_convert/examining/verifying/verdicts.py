"""The three ends of a verification: the same, different, or not judged."""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from ort_convert.findings import Verification


class Verdict(IntEnum):
    SAME = 0
    UNSURE = 1
    DIFFERENT = 2


class Finding(NamedTuple):
    """A verdict with its cause. Of two findings, `max` gives the graver one."""

    verdict: Verdict
    cause: str = ""


SAME, DIFFERENT = Finding(Verdict.SAME), Finding(Verdict.DIFFERENT)


def unsure(cause: str) -> Finding:
    return Finding(Verdict.UNSURE, cause)


def has_wrong_output(found: Verification) -> bool:
    return any(output.judged and not output.matches for output in found.outputs)


def concluded(found: Verification) -> Verification:
    """Set `ok`. One difference is a verdict, and what could not be judged is then only a note."""
    if found.differences or has_wrong_output(found):
        notes = (*found.notes, *found.unjudged)
        return replace(found, ok=False, notes=notes, unjudged=(), needed_inputs=())
    return replace(found, ok=not found.unjudged)
