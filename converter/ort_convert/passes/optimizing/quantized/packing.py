"""Quantised matrices in the layout that MatMulNBits and GatherBlockQuantized share.

Each row is cut into blocks that have a scale and a zero point. The codes are unsigned, and of two
in a byte the first is the low one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ort_convert.formats.onnx.arrays import dtype_of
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
from ort_convert.passes.optimizing.context import Tags
from ort_convert.passes.optimizing.weights import array_of, derived, tiles

WIDER = {INT4: INT8, UINT4: UINT8}


class Packed(NamedTuple):
    codes: Tensor  # All three tensors are flat.
    scales: Tensor
    zeros: Tensor | None  # None where every zero point is the middle of the range.
    bits: int
    block: int


def widened(tensor: Tensor) -> Tensor:
    """The tensor with a byte for each four-bit number."""
    if tensor.element not in WIDER:
        return tensor
    element = WIDER[tensor.element]

    def numbers() -> Iterator[Array]:
        left = tensor.element_count
        for chunk in even_chunks(chunks_of(tensor.payload), CHUNK_SIZE // 2):
            pairs = np.frombuffer(chunk, np.uint8).astype("<u2")
            # Each half goes to the top of a byte, and the shift down extends its sign.
            tops = ((pairs << 4 | pairs << 8) & 0xF0F0).view(dtype_of(element))
            yield tops[:left] >> 4
            left -= len(tops)

    # An odd count leaves half a byte, which may hold anything.
    back = Origin(tensor.payload, (Step(Action.PACK),), inexact_width=tensor.element_count % 2)
    return derived(element, tensor.dims, [tensor], numbers, back)


def needed_bits(*tensors: Tensor) -> int:
    low = -8 if tensors[0].element == INT8 else 0
    blocks = (block for t in tensors if not _had_four_bits(t.payload) for _, block in tiles(t))
    return 4 if all(low <= block.min() and block.max() < low + 16 for block in blocks) else 8


def _had_four_bits(payload: Payload) -> bool:
    """Whether the payload was only widened from four bits, and perhaps transposed."""
    origins = origins_of(payload)
    actions = [step.action for step in origins[0].steps] if origins else []
    if actions == [Action.PERMUTE]:
        return _had_four_bits(origins[0].parent)
    return actions == [Action.PACK]


def packed_rows(rows: Tensor, bits: int, padding: int) -> Tensor:
    """Store a matrix of bytes as unsigned codes, with `padding` more at the end of each row."""
    count, length = rows.dims
    offset = 1 << bits - 1 if rows.element == INT8 else 0
    size = count * (length + padding) * bits // 8
    if (bits, padding, offset) == (8, 0, 0):
        return rows._replace(dims=(size,))

    def codes() -> Iterator[Array]:
        for (_, columns), block in tiles(rows):
            unsigned = block.view(np.uint8) + np.uint8(offset)
            if padding and columns.stop == length:
                unsigned = np.pad(unsigned, ((0, 0), (0, padding)))
            yield unsigned if bits == 8 else paired(unsigned)

    steps = (
        *[Step(Action.UNPACK)] * (bits == 4),
        *[Step(Action.SLICE, (length + padding, 0, length))] * bool(padding),
        *[Step(Action.OFFSET, (256 - offset,))] * bool(offset),
    )
    return derived(UINT8, (size,), [rows], codes, Origin(rows.payload, steps))


def per_block(tensor: Tensor, count: int, repeats: int, blocks: int) -> Tensor:
    """Repeat scales or zero points, so that each block of each row has its own."""
    if tensor.dims == (count, blocks):
        return tensor

    def spread() -> Iterator[Array]:
        given = np.broadcast_to(array_of(tensor), (count, tensor.dims[1]))
        for rows, columns in tiling((count, blocks), CHUNK_SIZE // 8):
            yield given[rows, np.arange(columns.start, columns.stop) // repeats]

    return derived(tensor.element, (count, blocks), [tensor], spread)


def stored_once(tags: Tags, tensor: Tensor, is_table: bool) -> Tensor:
    """Share a payload between a table and a product: exporters may write tied weights twice."""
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
