"""How a derived payload leads back to the payloads that it was made of.

The steps are those of a supplement's recipes, which docs/supplement.md defines.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from ort_convert.graph.streams.payloads import Computed, Payload

MOST_FACTORS = 1 << 20  # A reader holds all factors of a scale step in memory.


class Action(IntEnum):
    """What a step does. Files hold these numbers, so they must never change."""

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
    """The steps that turn a derived payload into the bytes of `parent` from `offset` on."""

    parent: Payload
    steps: tuple[Step, ...] = ()
    inexact_width: int = 0  # The bytes of an element, if the steps may only come close.
    offset: int = 0


class Derived(Computed):
    """A weight that the optimiser has computed from others."""

    depth: int  # How many derivations deep the payload is. Each reading repeats them all.
    origins: tuple[Origin, ...]
    sources: list[Payload]


class Held(bytes):
    """A derived payload that is small enough to hold in memory."""

    origins: tuple[Origin, ...] = ()
    sources: Sequence[Payload] = ()  # The largest one that is not held, by which users know it.


def origins_of(payload: Payload) -> tuple[Origin, ...]:
    return payload.origins if isinstance(payload, Derived | Held) else ()
