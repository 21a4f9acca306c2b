"""A recipe: how stored bytes give a tensor of the source back. Saved and loaded as 32-bit words."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ort_convert.formats.supplement.footer import damaged_supplement
from ort_convert.formats.supplement.steps import applied
from ort_convert.graph.streams.origins import Action, Step
from ort_convert.graph.streams.payloads import (
    SIZE_LIMIT,
    Payload,
    Stream,
    Summed,
    length_of,
    total_length,
)
from ort_convert.graph.streams.tiles import PART_SIZE, transposed_parts

MOST_STEPS = 24
MOST_BUFFERED = 2 * PART_SIZE
LEAST_WORK = 1 << 12  # What a step is charged, however small its tensor.
WITH_DATA = (Action.SCALE, Action.CORRECT)


class Part(NamedTuple):
    """Stored bytes, and the steps that turn them into a piece of the source's tensor."""

    stored: Payload
    steps: tuple[Step, ...] = ()


def allowed_work(file_size: int) -> int:
    """The bytes that all steps may read together. A damaged recipe must not take for ever."""
    return (1 << 26) + 128 * file_size


class Rebuilt(Stream):
    """A recipe. It reads as the results of its parts, which must match the checksum."""

    def __init__(self, parts: Sequence[Part], expected_checksum: int) -> None:
        self.parts = parts
        self.expected_checksum = expected_checksum
        self.work = 0
        self._results = list(map(self._result, parts))
        self.length = total_length(self._results)
        if self.length > SIZE_LIMIT:
            raise damaged_supplement("a recipe describes a tensor of 2 GiB or more")

    def _result(self, part: Part) -> Payload:
        payload, buffered = part.stored, 0
        work = length_of(payload)
        for step in part.steps[:MOST_STEPS]:
            given, payload = length_of(payload), applied(step, payload)
            work += max(given, length_of(payload), LEAST_WORK) + length_of(step.data)
            buffered += length_of(step.data) * (step.action == Action.SCALE)
            if step.action == Action.PERMUTE:
                width, *numbers = step.numbers
                rank = len(numbers) // 2
                readings = len(transposed_parts(width, numbers[:rank], numbers[rank:]))
                work *= max(1, readings)
                buffered += min(given, PART_SIZE) * bool(readings)
        if len(part.steps) > MOST_STEPS or buffered > MOST_BUFFERED:
            raise damaged_supplement("a recipe has too many steps")
        self.work += work
        return payload

    def chunks(self) -> Iterator[bytes]:
        summed = Summed(*self._results)
        yield from summed.chunks()
        if summed.checksum != self.expected_checksum:
            raise damaged_supplement("a recipe does not give the source's tensor")


def save_recipe(recipe: Rebuilt, position_of: Callable[[Payload], int]) -> list[int]:
    words = [recipe.expected_checksum, len(recipe.parts)]
    for stored, steps in recipe.parts:
        words += [position_of(stored), length_of(stored), len(steps)]
        for action, numbers, data in steps:
            words += [action, len(numbers), *numbers]
            if action in WITH_DATA:
                words += [position_of(data), length_of(data)]
    return words


def load_recipe(words: Iterator[int], file_range: Callable[[int, int], Payload]) -> Rebuilt:
    def take(count: int) -> tuple[int, ...]:
        taken = tuple(islice(words, count))
        if len(taken) < count:
            raise damaged_supplement("a recipe ends early")
        return taken

    def step() -> Step:
        action, count = take(2)
        if action not in set(Action):
            raise damaged_supplement("a recipe has a step that is not known")
        return Step(
            Action(action), take(count), file_range(*take(2)) if action in WITH_DATA else b""
        )

    def part() -> Part:
        position, length, count = take(3)
        return Part(file_range(position, length), tuple(step() for _ in range(count)))

    expected_checksum, count = take(2)
    return Rebuilt([part() for _ in range(count)], expected_checksum)
