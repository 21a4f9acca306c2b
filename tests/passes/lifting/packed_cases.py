"""Cases for the operators whose weights are packed in blocks."""

import numpy as np

from tests.passes.lifting.nodes import MS, case, u8
from tests.support import floats as f

# Three blocks, so that a row's packed zero points end inside a byte. The last block is not full.
DEPTH, COLUMNS, BLOCK, BLOCKS = 40, 5, 16, 3
SCALES = f(COLUMNS, BLOCKS) / 99
INDICES = np.int64([[4, 0], [-1, 2]])


def zero_points(bits):
    return u8(COLUMNS, -(-BLOCKS * bits // 8))


def product(bits, *optional, opsets=(21,)):
    inputs = (f(2, 3, DEPTH), u8(COLUMNS, BLOCKS, BLOCK * bits // 8), SCALES, *optional)
    layout = {"K": DEPTH, "N": COLUMNS, "bits": bits, "block_size": BLOCK}
    return case(MS + "MatMulNBits", *inputs, opsets=opsets, **layout)


def lookup(bits, indices, *optional, opsets=(21,)):
    inputs = (u8(COLUMNS, BLOCKS * BLOCK * bits // 8), indices, SCALES, *optional)
    return case(MS + "GatherBlockQuantized", *inputs, opsets=opsets, bits=bits, block_size=BLOCK)


CASES = [*product(4, f(COLUMNS, BLOCKS) + 8), *lookup(4, np.int32([5, 1, -6]))]
for bits in (2, 4, 8):
    CASES += [
        *product(bits),
        *product(bits, zero_points(bits)),
        *product(bits, None, None, f(COLUMNS)),
        *product(bits, zero_points(bits), None, f(COLUMNS), opsets=[11]),
        *lookup(bits, INDICES),
        *lookup(bits, INDICES, zero_points(bits), opsets=[11]),
    ]
