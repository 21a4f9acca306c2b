"""Write a recipe into the graph: each weight's readers get its rounded form."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import count

import numpy as np

from ort_convert.graph.elements import FLOAT, FLOAT16, INT32, INT64, UINT8
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.compressing.recipe import Choice, Form, WeightRecipe
from ort_convert.passes.compressing.rounding import Rounded, in_steps
from ort_convert.passes.compressing.uses import Role, WeightUse
from ort_convert.passes.optimizing.context import CPU, Context, Policy
from ort_convert.passes.optimizing.matching import input_at
from ort_convert.passes.optimizing.quantized.blocks import (
    FLOAT_PRODUCTS,
    INT8_PRODUCTS,
    block_gather,
    block_product,
)
from ort_convert.passes.optimizing.quantized.packing import Packed, packed_rows, paired, per_block
from ort_convert.passes.optimizing.rule import RULES, Rewriter, Setback
from ort_convert.passes.optimizing.sharing import share_names
from ort_convert.passes.optimizing.weights import derived, tiles, transposed
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause, NotExpressibleError

TRACE = 1e-30  # So small a share of a number adds nothing, unless it is NaN or infinite.
STRIP = 3 << 15  # So many weights fit a core's cache in float32.
LANES = 16
PROVIDER_REFUSES = "would not take the layer"
MOST_SPLIT_ROWS = 16  # For more rows, expanding the weights is faster than three products.
# Products of one input share the nodes that prepare it.
RANGING = (
    "Abs",
    "ReduceMax",
    "ReduceSum",
    "ReduceL1",
    "Add",
    "Mul",
    "Div",
    "Cast",
    "QuantizeLinear",
)
# A writer returns a reader's new result and True, or a value for the weight and False.
Writer = Callable[[Rewriter, WeightUse], tuple[str, bool]]


def apply(root: Editor, recipe: WeightRecipe, policy: Policy) -> None:
    context = Context.fresh(policy._replace(releases=recipe.releases, providers=()), root)
    for choice in (choice for choice in recipe.choices if choice.form):
        write, drafts = _writer(choice), []
        for use in choice.uses:
            g = Rewriter(use.graph, use.node, context)
            g.is_exact = True  # Skip the rounding guard: `--weights` is lossy by request.
            drafts.append((g, use, *write(g, use)))
        for g, use, value, is_result in drafts:
            if is_result:
                g.replace(value)
            else:
                g.feed(use.position, value)
    _tidy(root, context)


def rehearse(choice: Choice, policy: Policy) -> Setback | None:
    """Why the target cannot run what `apply` would write. The graph stays as it is."""
    write, numbers = _writer(choice), count()
    for use in choice.uses:
        g = Rewriter(use.graph, use.node, Context.fresh(policy, use.graph))
        g.fresh_name = lambda stem: f"{stem}?{next(numbers)}"
        try:
            value, is_result = write(g, use)
            _check_provider(g, use, value, is_result)
        except NotExpressibleError as error:
            return Setback(str(error), error.cause, g.later_releases.oldest)
    return None


def _check_provider(g: Rewriter, use: WeightUse, value: str, is_result: bool) -> None:
    """Raise if the provider takes the reader now, and would not take what is written."""
    for provider in g.policy.providers:
        inputs = [value if n == use.position else x for n, x in enumerate(use.node.inputs)]
        reader = Node(use.node.operation, inputs, use.node.outputs)
        work = g.drafted_for({value})[-1:] if is_result else [reader]
        if provider.takes(g, [use.node]) and not provider.takes(g, work):
            raise NotExpressibleError(f"{provider.name} {PROVIDER_REFUSES}", Cause.PROVIDER)


def _writer(choice: Choice) -> Writer:
    """Make the weight's writer. All readers share its tensors, so that the file holds them once."""
    form, rounded, first = choice.form, choice.rounded, choice.uses[0]
    assert rounded
    codes, scales, zeros = rounded.codes, rounded.scales, rounded.zeros
    strips = _strips(first.in_float) if form is Form.STRIPS else []
    if scales and not zeros:
        if (
            first.is_by_column and not choice.is_fitted
        ):  # Transposing there and back would take twice the memory.
            codes = in_steps(first.in_float, first.layout, scales)
        elif form is Form.MULTIPLIED_BYTES:
            codes = transposed(codes, (1, 0))

    in_blocks = cache(lambda: _in_blocks(rounded, first.row_length))

    def write(g: Rewriter, use: WeightUse) -> tuple[str, bool]:
        is_packed = g.target.is_gpu and scales
        if use.role is Role.TABLE and is_packed:
            rows = block_gather(g, in_blocks(), use.layout[1], use.node.inputs[1])
            g.require(use.row_length % in_blocks().block == 0, "its rows do not fill their blocks")
            return g.cast(rows, g.element(use.node.outputs[0])), True
        if use.role is Role.TABLE:
            is_turned = use.is_turned or form is Form.MULTIPLIED_BYTES
            return _looked_up(g, use, rounded, codes if is_turned else None), True
        if form in (Form.EXPANDED_BYTES, Form.HALVES):
            dims, element = use.tensor.dims, g.element(use.node.inputs[use.position])
            if scales is None:
                return g.cast(g.tensor(codes._replace(dims=dims)), element), False
            spread = tuple(size if axis in use.outputs else 1 for axis, size in enumerate(dims))
            whole = _expanded(g, codes._replace(dims=dims), scales._replace(dims=spread))
            return g.cast(whole, element), False
        x = g.cast(use.node.inputs[0], FLOAT)
        x = g.Mul(x, g.tensor(choice.evening)) if choice.evening else x
        if zeros or is_packed:
            accuracy = INT8_PRODUCTS if choice.rounds_input and not is_packed else FLOAT_PRODUCTS
            y = block_product(g, x, in_blocks(), (use.layout[1], use.row_length), accuracy)
        elif scales and choice.rounds_input:
            y = _times_rounded(g, x, codes, scales)
        else:
            y = _times_whole(g, use, x, codes, scales) if scales else _times_halves(g, x, strips)
        y = g.Add(y, g.tensor(choice.offset)) if choice.offset else y
        return _finished(g, use.node, y), True

    return write


def strip_width(depth: int) -> int:
    return max(1, STRIP // depth // LANES) * LANES


def _strips(matrix: Tensor) -> list[Tensor]:
    depth, columns = matrix.dims
    width = strip_width(depth)

    def strip(start: int) -> Tensor:
        def produce() -> Iterator[Array]:
            return (tile[:, start : start + width] for _, tile in tiles(matrix, 32 * STRIP))

        return derived(FLOAT16, (depth, min(width, columns - start)), [matrix], produce)

    return list(map(strip, range(0, columns, width)))


def _in_blocks(rounded: Rounded, length: int) -> Packed:
    """As the runtime's kernels read it. A row of bytes has its scale in each block."""
    codes, _, scales, zeros = rounded
    assert scales
    if zeros:
        return Packed(codes, scales, _paired(zeros), 4, 2 * codes.dims[2])
    block = next((size for size in (128, 64, 32) if length % size == 0), 16)
    count, blocks = codes.dims[0], -(-length // block)
    each = per_block(scales._replace(dims=(count, 1)), count, blocks, blocks)
    return Packed(packed_rows(codes, 8, -length % block), each, None, 8, block)


def _paired(zeros: Tensor) -> Tensor:
    length = zeros.dims[0] * -(-zeros.dims[1] // 2)
    return derived(UINT8, (length,), [zeros], lambda: (paired(tile) for _, tile in tiles(zeros)))


def _expanded(g: Rewriter, codes: Tensor, scales: Tensor) -> str:
    """The whole weight in float32. The scales broadcast to the codes."""
    stored = g.tensor(codes)
    axes = [axis for axis, size in enumerate(scales.dims) if size != 1]
    # Along the last axis, the CPU's DequantizeLinear takes ten times as long as Cast and Mul.
    is_slow = g.policy.level == CPU and scales.dims[-1] > 1 and not g.policy.build
    if len(axes) == 1 and g.opset >= 13 and not is_slow:
        row = g.tensor(scales._replace(dims=(scales.element_count,)))
        with suppress(NotExpressibleError):
            return g.DequantizeLinear(stored, row, axis=axes[0])
    return g.Mul(g.cast(stored, FLOAT), g.tensor(scales))


def _looked_up(g: Rewriter, use: WeightUse, table: Rounded, by_columns: Tensor | None) -> str:
    """Draft a look-up that restores only the rows that are asked for."""
    indices = use.node.inputs[1]

    def picked(tensor: Tensor, *dims: int) -> str:
        return g.cast(
            g.Gather(g.tensor(tensor._replace(dims=(tensor.dims[0], *dims))), indices), FLOAT
        )

    if table.scales and table.zeros:
        blocks, block = table.codes.dims[1], 2 * table.codes.dims[2]
        pairs = picked(table.codes, blocks, block // 2, 1)
        high = g.Floor(g.times(pairs, 1 / 16))
        codes = g.Concat(g.Sub(pairs, g.times(high, 16)), high, axis=_last_axis(g, pairs))
        zeros, scales = (picked(part, blocks, 1, 1) for part in (table.zeros, table.scales))
        shape = g.Concat(g.Shape(indices), g.ints(blocks * block), axis=0)
        rows = g.Reshape(g.Mul(g.Sub(codes, zeros), scales), shape)
        if use.tensor.dims[1] % block:
            rows = g.slice(rows, _last_axis(g, rows), 0, use.tensor.dims[1])
    elif by_columns:
        rows = g.cast(g.gather_columns(g.tensor(by_columns), indices), FLOAT)
    else:
        rows = picked(table.codes, table.codes.dims[1])
    if table.scales and not table.zeros:
        rows = g.Mul(rows, picked(table.scales, 1))
    return g.cast(rows, g.element(use.node.outputs[0]))


def _last_axis(g: Rewriter, x: str) -> int:
    """The last axis of x, which old opsets cannot count from the back."""
    return -1 if g.opset >= 11 else g.rank(x) - 1


def quantize(g: Rewriter, *inputs: str, op_type: str = "QuantizeLinear", **attributes: int) -> str:
    """The runtime's own operator serves where the opset, or a release at that opset, has none."""
    return g.either(
        lambda: g.emit(op_type, inputs, attributes)[0],
        lambda: g.emit(f"com.microsoft.{op_type}", inputs, attributes)[0],
    )


def _times_rounded(g: Rewriter, x: str, by_columns: Tensor, scales: Tensor) -> str:
    """Round each row of x to bytes by its own range, so that no other row has a say in it."""
    sizes, last = g.Abs(x), [_last_axis(g, x)]
    # The sum carries a NaN into the range, which bytes cannot hold and a maximum may skip.
    total = g.times(g.with_axes("ReduceSum", sizes, last), TRACE)
    # A row of zeros gets arbitrary bytes, whose product its range of zero cancels.
    ranges = g.Add(g.with_axes("ReduceMax", sizes, last), total)
    step, zero = g.constant(1 / 127), g.constant(128, UINT8)
    codes = quantize(g, g.Div(x, ranges), step, zero)
    y = g.ms.MatMulIntegerToFloat(codes, g.tensor(by_columns), step, g.tensor(scales), zero)
    return g.Mul(y, ranges)


def _times_whole(g: Rewriter, use: WeightUse, x: str, by_columns: Tensor, scales: Tensor) -> str:
    """Multiply without rounding x: by its digits for a few rows, and else in float."""

    def by_digits() -> str:
        # Each row is scaled into [1, 3], and three digits of that number are multiplied apart.
        # Digits of seven bits saturate on no CPU, whatever the weights.
        worth = np.reshape(128.0 ** -np.arange(3) / 32, (3, *[1] * g.rank(x)))
        units = g.Mul(g.with_axes("ReduceL1", x, [g.rank(x) - 1]), g.constant(worth))
        places = g.cast(g.Add(g.Div(x, units), g.constant(64 * worth.sum() / worth)), INT32)
        digits = g.cast(g.Mod(places, g.constant(128, INT32)), UINT8)
        one, zero = g.constant(1), g.constant(64, UINT8)
        sums = g.ms.MatMulIntegerToFloat(digits, g.tensor(by_columns), one, g.tensor(scales), zero)
        return g.with_axes("ReduceSum", g.Mul(sums, units), [0], keepdims=0)

    def in_float() -> str:
        return g.Mul(g.MatMul(x, g.cast(g.tensor(by_columns), FLOAT)), g.tensor(scales))

    if use.rows is not None:
        return by_digits() if use.rows <= MOST_SPLIT_ROWS else in_float()
    is_short = g.Less(g.Size(x), g.constant(MOST_SPLIT_ROWS * use.row_length + 1, INT64))
    return g.branch(is_short, by_digits, in_float)


def _times_halves(g: Rewriter, x: str, strips: list[Tensor]) -> str:
    """Each strip of columns is widened and multiplied while it is in the cache."""
    parts = [g.MatMul(x, g.cast(g.tensor(strip), FLOAT)) for strip in strips]
    return g.Concat(*parts, axis=_last_axis(g, parts[0]))


def _finished(g: Rewriter, node: Node, product: str) -> str:
    """Apply the alpha, bias and activation of a Gemm or a fused product."""
    get = node.operation.get
    y = g.times(g.cast(product, g.element(node.outputs[0])), get("alpha", 1))
    if input_at(node, 2) and get("beta"):
        y = g.Add(y, g.times(node.inputs[2], get("beta")))
    if activation := get("activation"):
        (y,) = g.emit(activation, [y], {x: get(f"activation_{x}") for x in ("alpha", "beta")})
    return y


def _tidy(root: Editor, context: Context) -> None:
    graphs = list(root.walk())
    for graph in graphs:
        share_names(graph)
        for node in graph.nodes():
            if node.operation.label in RANGING and node in graph:
                RULES["share_equal_nodes"].apply(Rewriter(graph, node, context), node)
            if node.operation.label == "Add" and node in graph and context.policy.target.is_gpu:
                RULES["fuse_bias_into_block_matmul"].apply(Rewriter(graph, node, context), node)
    for graph in reversed(graphs):
        graph.drop_dead(n.outputs[0] for n in graph.nodes() if n.operation.label == "Cast")
        graph.drop_unused_constants()
    root.finish()
