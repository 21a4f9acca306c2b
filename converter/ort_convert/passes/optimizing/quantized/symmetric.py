"""Four-bit products without zero points of their own, in a file for both ARM and the web.

Stating zero points of 8 keeps ARM from a kernel that rounds each row of the input as a whole, but
slows the web by a fifth. A last block that is one weight short also avoids that kernel.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.origins import Origin
from ort_convert.graph.streams.payloads import Computed
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.optimizing.context import origin
from ort_convert.passes.optimizing.matching import input_at
from ort_convert.passes.optimizing.quantized.blocks import INT8_PRODUCTS, MATMUL
from ort_convert.passes.optimizing.rule import CPU, Rewriter, Stage, rule
from ort_convert.passes.optimizing.weights import array_of, derived, stacked, tiles

LEAST_WEIGHTS = 1 << 18  # For fewer weights, the added nodes cost x86 more than they gain the web.
MOST_SIBLINGS = 8


@rule(MATMUL, stage=Stage.LAY_OUT, level=CPU)
def cut_last_block_short(g: Rewriter, node: Node) -> bool:
    """MatMulNBits(x, w, zero points all 8)  →  one without them or w's last row, plus that row.

    Small products of one input, as for queries, keys and values, become one on the way.
    """
    platform = g.target.platform
    needs_both = platform.may_have_arm_faults and platform.may_lack_four_bit_kernels
    if not (needs_both and _is_symmetric(g, node)):
        return False
    x, depth, group = node.inputs[0], node.operation.get("K"), [node]
    if node.operation.get("N") * depth < LEAST_WEIGHTS and g.graph.use_count(x) <= MOST_SIBLINGS:
        group = [other for other in g.graph.consumers(x) if _is_sibling(g, node, other)]
    widths = [member.operation.get("N") for member in group]
    if (columns := sum(widths)) * depth < LEAST_WEIGHTS:
        return False
    codes, scales, bias = (_joined(g, group, index) for index in (1, 2, 5))
    assert codes and scales
    codes, row = _with_last_row(codes, scales)
    most, last = g.emit("Split", [x, g.ints(depth - 1, 1)], {"axis": -1}, 2)
    inputs = g.tensor(codes), g.tensor(scales), "", "", g.tensor(bias) if bias else ""
    y = g.again(node, most, *inputs, K=depth - 1, N=columns)
    y = _plus_outer_product(g, y, last, g.tensor(row))
    parts = g.emit("Split", [y, g.ints(*widths)], {"axis": -1}, len(group)) if group[1:] else [y]
    return g.commit({member.outputs[0]: part for member, part in zip(group, parts, strict=True)})


def _plus_outer_product(g: Rewriter, y: str, column: str, row: str) -> str:
    """Draft y + column * row. One Gemm does both, but its Reshape needs `allowzero` of opset 14."""
    if g.opset < 14:
        return g.Add(y, g.MatMul(column, row))
    total = g.Gemm(g.Flatten(column, axis=-1), row, g.Flatten(y, axis=-1))
    return g.Reshape(total, g.Shape(y), allowzero=1)


def _with_last_row(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and each column's last weight, which is noted while the codes are written."""
    columns, noted = codes.dims[0], list[Array]()

    def noting() -> Iterator[Array]:
        ends = []
        for _, tile in tiles(codes._replace(dims=(columns, codes.element_count // columns))):
            ends.append(tile[:, -1] >> 4)
            if sum(map(len, ends)) == columns:
                noted[:] = ends
            yield tile

    def last_row() -> Iterator[bytes]:
        if not noted:
            deque(noting(), 0)
        steps = array_of(scales).reshape(columns, -1)[:, -1]
        yield ((np.concatenate(noted) - np.float32(8)) * steps).tobytes()

    row = Tensor("", FLOAT, (1, columns), Computed(4 * columns, last_row))
    return derived(codes.element, codes.dims, [codes], noting, Origin(codes.payload)), row


def _is_symmetric(g: Rewriter, node: Node) -> bool:
    """Whether a rule has written this four-bit product, and all its zero points are 8."""
    get = node.operation.get
    if node.operation.label != MATMUL or origin(node) in g.tags.exported:
        return False
    zeros, (blocks, rest) = g.graph.constant(input_at(node, 3)), divmod(get("K"), get("block_size"))
    is_rounding = get("bits") == 4 and get("accuracy_level") == INT8_PRODUCTS
    if not (zeros and is_rounding) or rest or g.element(node.inputs[0]) != FLOAT:
        return False
    pairs = array_of(zeros).reshape(get("N"), -1)
    return bool((pairs[:, : blocks // 2] == 0x88).all() and (pairs[:, -1] & 15 == 8).all())


def _is_sibling(g: Rewriter, node: Node, other: Node) -> bool:
    def form(product: Node) -> tuple[object, ...]:
        return product.operation.get("block_size"), len(product.inputs), product.inputs[0]

    return _is_symmetric(g, other) and form(node) == form(other)


def _joined(g: Rewriter, group: list[Node], index: int) -> Tensor | None:
    tensors = list(filter(None, (g.graph.constant(input_at(member, index)) for member in group)))
    return stacked(tensors) if tensors else None
