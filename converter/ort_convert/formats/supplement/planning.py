"""Find, for each tensor of the source, the cheapest way to get it back from the bare file."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ort_convert.errors import InvalidModelError
from ort_convert.formats.supplement.recipes import MOST_STEPS, Part, Rebuilt, allowed_work
from ort_convert.formats.supplement.residuals import BLOCK, residual
from ort_convert.formats.supplement.steps import applied
from ort_convert.graph.streams.origins import Action, Origin, Step, origins_of
from ort_convert.graph.streams.payloads import (
    Computed,
    FileRange,
    Payload,
    Stretch,
    Summed,
    checksum,
    chunks_of,
    head_of,
    length_of,
    read_all,
    same_bytes,
)

HEAD = 256  # So many first bytes tell most tensors apart. Smaller tensors are compared whole.
MOST_KEPT = 1 << 24  # Bytes of residuals to hold. Further ones are computed a second time.
RECIPE_COST, STEP_COST = 48, 24  # About the bytes that a recipe and a step take in the index.
Link = tuple[Payload, Origin]  # A derived payload, and its way back to one parent.


class _Route(NamedTuple):
    """The links that lead from a stored payload back to a stretch of one that it came from."""

    offset: int
    length: int
    stored: Payload
    links: tuple[Link, ...]


class RecipePlanner:
    def __init__(self, stored: Collection[Payload], file_size: int) -> None:
        self._stored = stored
        self._routes: dict[Payload, list[_Route]] = {}
        self._residuals: dict[tuple[Payload, Payload], Payload] = {}
        self._summed: dict[Payload, Summed] = {}  # The tensors whose checksum is known.
        self._work_left = allowed_work(file_size)
        self._room = MOST_KEPT
        for payload in stored:
            if origins_of(payload):
                self._follow(payload, payload, ())

    def ways_back(self, wanted: Sequence[Payload]) -> dict[Payload, Payload]:
        """For each wanted payload that needs no copy: an equal stored payload, or a recipe."""
        ways: dict[Payload, Payload] = {p: p for p in wanted if p in self._stored}
        for payload in dict.fromkeys(p for p in wanted if p not in ways):
            known_as = read_all(payload) if length_of(payload) <= HEAD else payload
            if known_as in self._stored and length_of(payload) > RECIPE_COST // 2:
                ways[payload] = known_as
            elif recipe := self._recipe(known_as):
                ways[payload] = recipe
        missing = [p for p in wanted if p not in ways and length_of(p) > HEAD]
        lengths = set(map(length_of, missing))
        twins = {(length_of(p), head_of(p, HEAD)): p for p in ways if length_of(p) in lengths}
        for payload in missing:  # The optimiser stores equal weights once.
            twin = twins.get((length_of(payload), head_of(payload, HEAD)))
            is_equal = twin is not None and same_bytes(chunks_of(twin), chunks_of(payload))
            if twin is not None and is_equal and self._affords(ways[twin]):
                ways[payload] = ways[twin]
        return ways

    def _affords(self, way: Payload) -> bool:
        """Charge one use of a recipe as the reader will, unless that passes the reader's limit."""
        work = way.work if isinstance(way, Rebuilt) else 0
        if work > self._work_left:
            return False
        self._work_left -= work
        return True

    def _follow(self, stored: Payload, child: Payload, links: tuple[Link, ...]) -> None:
        for origin in origins_of(child) if len(links) < MOST_STEPS else ():
            parent = origin.parent
            length = length_of(parent if origin.steps else child)
            route = _Route(origin.offset, length, stored, (*links, (child, origin)))
            routes = self._routes.setdefault(parent, [])
            if all(other[:2] != route[:2] for other in routes[-MOST_STEPS:]):
                routes.append(route)
                if length == length_of(parent):
                    self._follow(stored, parent, route.links)

    def _recipe(self, payload: Payload) -> Rebuilt | None:
        if payload not in self._routes:
            return None
        with suppress(InvalidModelError):  # The recipe would pass a reader's limits.
            parts = list(self._parts(payload))
            steps = [step for part in parts for step in part.steps]
            cost = RECIPE_COST * len(parts) + sum(STEP_COST + length_of(s.data) for s in steps)
            cost += sum(
                length_of(p.stored) for p in parts if whole_of(p.stored) not in self._stored
            )
            if cost < length_of(payload):
                summed = self._summed.get(payload)
                recipe = Rebuilt(parts, summed.checksum if summed else checksum(chunks_of(payload)))
                return recipe if self._affords(recipe) else None
        return None

    def _parts(self, payload: Payload) -> Iterator[Part]:
        reached = 0
        for route in sorted(self._routes[payload], key=lambda r: (r.offset, -r.length)):
            if route.offset > reached:
                yield Part(Stretch(payload, reached, route.offset - reached))
            if route.offset >= reached:
                yield self._part(route)
                reached = route.offset + route.length
        if reached < length_of(payload):
            yield Part(Stretch(payload, reached, length_of(payload) - reached))

    def _part(self, route: _Route) -> Part:
        stored, steps = route.stored, list[Step]()
        for child, origin in route.links:
            steps += origin.steps
            if origin.inexact_width and (misses := self._residual(child, origin)):
                steps.append(Step(Action.CORRECT, (origin.inexact_width,), misses))
        if steps and steps[0].action == Action.SLICE and steps[0].numbers[0] == length_of(stored):
            stored = Stretch(stored, *steps.pop(0).numbers[1:])
        return Part(stored, tuple(steps))

    def _residual(self, child: Payload, origin: Origin) -> Payload:
        """The corrections that the origin's steps need. Empty if the steps are exact."""
        if (child, origin.parent) not in self._residuals:
            close = child
            for step in origin.steps:
                close = applied(step, close)
            exact = origin.parent
            if isinstance(exact, FileRange):
                exact = self._summed[exact] = Summed(exact)
            produce = partial(residual, close, exact, origin.inexact_width)
            kept, length = [], 0
            for block in produce():
                length += len(block)
                kept += [block] * (length <= self._room)
            found: Payload = Computed(length, produce)
            if length == 4 * -(-length_of(close) // (BLOCK * origin.inexact_width)):
                found = b""
            elif length <= self._room:
                found, self._room = b"".join(kept), self._room - length
            self._residuals[child, origin.parent] = found
        return self._residuals[child, origin.parent]


def whole_of(payload: Payload) -> Payload:
    return payload.whole if isinstance(payload, Stretch) else payload
