"""Quantised matrices in the layout that MatMulNBits and GatherBlockQuantized share.

Each row is cut into blocks that have a scale and a zero point. The codes are unsigned, and of two
in a byte the first is the low one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ort_convert.graph.elements import INT4, INT8, UINT4, UINT8
from ort_convert.graph.model import Tensor
from ort_convert.graph.streams.origins import Action, Origin, Step, origins_of
from ort_convert.graph.streams.payloads import (
    CHUNK_SIZE,
    Payload,
    chunks_of,
    even_chunks,
    same_bytes,
)
from ort_convert.graph.streams.tiles import Array, tiling
from ort_convert.passes.optimizing.context import Cache, Tags
from ort_convert.passes.optimizing.weights import array_of, derived, tiles

WIDER = {INT4: INT8, UINT4: UINT8}


class Packed(NamedTuple):
    codes: Tensor  # Flat, like the other two.
    scales: Tensor
    zeros: Tensor | None  # None where each is half the range.
    bits: int
    block: int


def widened(cache: Cache, tensor: Tensor) -> Tensor:
    """Four-bit numbers with a byte each."""
    if tensor.element not in WIDER:
        return tensor

    def numbers() -> Iterator[Array]:
        left = tensor.element_count
        for chunk in even_chunks(chunks_of(tensor.payload), CHUNK_SIZE // 2):
            pairs = np.frombuffer(chunk, np.uint8).astype("<u2")
            # Each half goes to the top of a byte, and the shift down extends its sign.
            tops = ((pairs << 4 | pairs << 8) & 0xF0F0).view(
                np.int8 if tensor.element == INT4 else np.uint8
            )
            yield tops[:left] >> 4
            left -= len(tops)

    key = ("widened", tensor.payload, tensor.type)
    # An odd count leaves half a byte, which may hold anything.
    back = Origin(tensor.payload, (Step(Action.PACK),), inexact_width=tensor.element_count % 2)
    return cache.result(
        key, lambda: derived(WIDER[tensor.element], tensor.dims, [tensor], numbers, back)
    )


def needed_bits(*tensors: Tensor) -> int:
    low = -8 if tensors[0].element == INT8 else 0
    blocks = (block for t in tensors if not _had_four_bits(t.payload) for _, block in tiles(t))
    return 4 if all(low <= block.min() and block.max() < low + 16 for block in blocks) else 8


def _had_four_bits(payload: Payload) -> bool:
    """Whether it was only widened, and perhaps transposed."""
    for origin in origins_of(payload):
        actions = [step.action for step in origin.steps]
        return actions == [Action.PACK] or (
            actions == [Action.PERMUTE] and _had_four_bits(origin.parent)
        )
    return False


def packed_rows(cache: Cache, rows: Tensor, bits: int, multiple: int) -> Tensor:
    """A matrix of bytes as unsigned codes, each row padded to a multiple of so many."""
    count, length = rows.dims
    padding, offset = -length % multiple, 1 << bits - 1 if rows.element == INT8 else 0
    size = count * (length + padding) * bits // 8
    if (bits, padding, offset) == (8, 0, 0):
        return rows._replace(dims=(size,))

    def codes() -> Iterator[Array]:
        for (_, columns), block in tiles(rows):
            unsigned = block.view(np.uint8) + np.uint8(offset)
            if padding and columns.stop == length:
                unsigned = np.pad(unsigned, ((0, 0), (0, padding)))
            yield unsigned if bits == 8 else paired(unsigned)

    key = ("packed", rows.payload, rows.type, bits, padding)
    steps = (
        *[Step(Action.UNPACK)] * (bits == 4),
        *[Step(Action.SLICE, (length + padding, 0, length))] * bool(padding),
        *[Step(Action.OFFSET, (256 - offset,))] * bool(offset),
    )
    back = Origin(rows.payload, steps)
    return cache.result(key, lambda: derived(UINT8, (size,), [rows], codes, back))


def per_block(cache: Cache, tensor: Tensor, count: int, repeats: int, blocks: int) -> Tensor:
    """A matrix with one number per row and block, from one for more rows or for larger blocks."""
    if tensor.dims == (count, blocks):
        return tensor

    def spread() -> Iterator[Array]:
        given = np.broadcast_to(array_of(tensor), (count, tensor.dims[1]))
        for rows, columns in tiling((count, blocks), CHUNK_SIZE // 8):
            yield given[rows, np.arange(columns.start, columns.stop) // repeats]

    key = ("per block", tensor.payload, tensor.type, count, repeats, blocks)
    return cache.result(key, lambda: derived(tensor.element, (count, blocks), [tensor], spread))


def stored_once(tags: Tags, tensor: Tensor, is_table: bool) -> Tensor:
    """An exporter may write an embedding table again, transposed, for the last product."""
    key = (tensor.element, tensor.element_count)
    for other in tags.packed.get((*key, not is_table), [])[:2]:
        if other is tensor.payload or same_bytes(chunks_of(other), chunks_of(tensor.payload)):
            return tensor._replace(payload=other)
    tags.packed.setdefault((*key, is_table), []).append(tensor.payload)
    return tensor


def paired(codes: Array) -> Array:
    """Four-bit codes two to a byte along the last axis, the first in the low half."""
    if codes.shape[-1] % 2:
        codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, 1)])
    pairs: Array = codes[..., ::2] + 16 * codes[..., 1::2]
    return pairs
