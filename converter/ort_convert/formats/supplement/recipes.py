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
    checksum,
    chunks_of,
    length_of,
)
from ort_convert.graph.streams.tiles import PASS_SIZE, passes

MOST_STEPS = 24
MOST_BUFFERED = 2 * PASS_SIZE
LEAST_WORK = 1 << 12  # What a step costs however small its tensor.
WITH_DATA = (Action.SCALE, Action.CORRECT)


class Part(NamedTuple):
    stored: Payload
    steps: tuple[Step, ...] = ()


def allowed_work(file_size: int) -> int:
    """The bytes that all steps may read together. A damaged recipe must not take for ever."""
    return (1 << 26) + 128 * file_size


class Rebuilt(Stream):
    """The results of the parts, one after the other, held to a checksum."""

    def __init__(self, parts: Sequence[Part], expected_checksum: int) -> None:
        self.parts = parts
        self.expected_checksum = expected_checksum
        self.work = 0
        self._results = list(map(self._result, parts))
        self.length = sum(map(length_of, self._results))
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
                readings = len(
                    passes(width, numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :])
                )
                work *= max(1, readings)
                buffered += min(given, PASS_SIZE) * bool(readings)
        if len(part.steps) > MOST_STEPS or buffered > MOST_BUFFERED:
            raise damaged_supplement("a recipe has too many steps")
        self.work += work
        return payload

    def chunks(self) -> Iterator[bytes]:
        running = 0
        for result in self._results:
            for chunk in chunks_of(result):
                running = checksum([chunk], running)
                yield chunk
        if running != self.expected_checksum:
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
