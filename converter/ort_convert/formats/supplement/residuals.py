"""A residual: the corrections for a recipe whose result misses the source in its last bits."""

from collections.abc import Iterator

import numpy as np

from ort_convert.formats.supplement.footer import damaged_supplement
from ort_convert.graph.streams.payloads import Payload, chunks_of, even_views

BLOCK = 1 << 16  # Elements that share one count of codes.
SKIP, LITERAL = 3, 7  # Kinds of code. Any kind but LITERAL adds `kind - SKIP` to its element.
GAP_BITS = 5  # A code has these bits for the elements to skip, and three for its kind.


def residual(close: Payload, exact: Payload, width: int) -> Iterator[bytes]:
    blocks = (even_views(payload, BLOCK * width) for payload in (close, exact))
    for guessed, wanted in zip(*blocks, strict=True):
        numbers = np.frombuffer(wanted, f"<i{width}")
        guesses = np.frombuffer(guessed, numbers.dtype)
        wrong = np.flatnonzero(numbers != guesses)
        errors, gaps = numbers[wrong] - guesses[wrong], wrong.astype(np.int32)
        gaps[1:] -= gaps[:-1] + 1
        kinds = np.minimum((errors + SKIP).view(f"<u{width}"), LITERAL).astype(np.uint8)
        places = np.cumsum((gaps >> GAP_BITS) + 1) - 1
        codes = np.full(places[-1] + 1 if len(places) else 0, 0xF8 | SKIP, np.uint8)
        codes[places] = gaps.astype(np.uint8) << 3 | kinds
        literals = numbers[wrong[kinds == LITERAL]]
        yield len(codes).to_bytes(4, "little") + codes.tobytes() + literals.tobytes()


def corrected(close: Payload, stored: Payload, width: int) -> Iterator[bytes]:
    chunks, pending = iter(chunks_of(stored)), bytearray()

    def take(length: int) -> bytearray:
        while len(pending) < length and (chunk := next(chunks, None)) is not None:
            pending.extend(chunk)
        taken = pending[:length]
        if len(taken) < length:
            raise damaged_supplement("a residual ends early")
        del pending[:length]
        return taken

    for block in even_views(close, BLOCK * width):
        numbers = np.frombuffer(block, f"<i{width}").copy()
        count = int.from_bytes(take(4), "little")
        codes = np.frombuffer(take(min(count, len(numbers) + 1)), np.uint8)
        places, kinds = np.cumsum((codes >> 3) + 1, dtype=np.intp) - 1, codes & 7
        if count and places[-1] >= len(numbers):
            raise damaged_supplement("a residual reaches beyond its tensor")
        numbers[places] += kinds.view(np.int8) - np.int8(SKIP)
        literals = places[kinds == LITERAL]
        numbers[literals] = np.frombuffer(take(len(literals) * width), numbers.dtype)
        yield numbers.tobytes()
