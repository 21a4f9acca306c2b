"""How a derived payload leads back to the payloads that it was made of.

The steps are those of a supplement's recipes, which docs/supplement.md defines.
"""

from enum import IntEnum
from typing import NamedTuple

from ort_convert.graph.streams.payloads import Computed, Payload

MOST_FACTORS = 1 << 20  # Of one scale, which a reader holds in memory.


class Action(IntEnum):
    """Files hold these numbers."""

    PERMUTE = 1
    SLICE = 2
    CAST = 3
    SCALE = 4
    PACK = 5
    UNPACK = 6
    OFFSET = 7
    CORRECT = 8


class Step(NamedTuple):
    action: Action
    numbers: tuple[int, ...] = ()
    data: Payload = b""


class Origin(NamedTuple):
    """The steps turn the derived payload into a stretch of this parent."""

    parent: Payload
    steps: tuple[Step, ...] = ()
    inexact_width: int = 0  # The bytes of an element, if the steps may only come close.
    offset: int = 0


class Derived(Computed):
    __slots__ = ("depth", "origins", "sources")
    depth: int  # The derivations that one reading repeats.
    origins: tuple[Origin, ...]
    sources: list[Payload]


class Held(bytes):
    """A derived payload that is small enough to keep."""

    origins: tuple[Origin, ...] = ()


def origins_of(payload: Payload) -> tuple[Origin, ...]:
    return payload.origins if isinstance(payload, Derived | Held) else ()
