"""Write a recipe into the graph: each weight's readers get its rounded form."""

from collections.abc import Callable, Iterator
from itertools import count

from ort_convert.graph.elements import FLOAT, FLOAT16, UINT8
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.tiles import Array
from ort_convert.passes.compressing.recipe import Choice, Form, WeightRecipe
from ort_convert.passes.compressing.rounding import Rounded, in_steps
from ort_convert.passes.compressing.uses import Role, WeightUse
from ort_convert.passes.optimizing.context import Context, Policy
from ort_convert.passes.optimizing.matching import fixed, input_at
from ort_convert.passes.optimizing.quantized.blocks import INT8_PRODUCTS, block_product
from ort_convert.passes.optimizing.quantized.packing import Packed, paired
from ort_convert.passes.optimizing.rule import RULES, Rewriter, Setback
from ort_convert.passes.optimizing.sharing import share_names
from ort_convert.passes.optimizing.weights import derived, tiles, transposed
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import NotExpressibleError

LEAST_RANGE = 1e-30  # This keeps the range of a row of zeros positive.
STRIP = 3 << 15  # So many weights fit a core's cache in float32.
LANES = 16
RANGING = ("Abs", "ReduceMax", "Add", "Div")
# A writer returns a reader's new result and True, or a value for the weight and False.
Writer = Callable[[Rewriter, WeightUse], tuple[str, bool]]


def apply(root: Editor, recipe: WeightRecipe, policy: Policy) -> None:
    context = Context.fresh(policy._replace(releases=recipe.releases), root)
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
            write(g, use)
        except NotExpressibleError as error:
            return Setback(str(error), error.cause, g.later_releases.oldest)
    return None


def _writer(choice: Choice) -> Writer:
    """Make the weight's writer. All readers share its tensors, so that the file holds them once."""
    form, rounded, first = choice.form, choice.rounded, choice.uses[0]
    assert rounded
    codes, scales, zeros = rounded.codes, rounded.scales, rounded.zeros
    strips = _strips(first.in_float) if form is Form.STRIPS else []
    pairs = zeros and _paired(zeros)
    if scales and not zeros:
        if first.is_by_column:  # Transposing there and back would take twice the memory.
            codes = in_steps(first.in_float, scales)
        elif form is Form.MULTIPLIED_BYTES:
            codes = transposed(codes, (1, 0))

    def write(g: Rewriter, use: WeightUse) -> tuple[str, bool]:
        if use.role is Role.TABLE:
            is_turned = use.is_turned or form is Form.MULTIPLIED_BYTES
            return _looked_up(g, use, rounded, codes if is_turned else None), True
        if form in (Form.EXPANDED_BYTES, Form.HALVES):
            return _expanded(g, use, codes._replace(dims=use.tensor.dims), scales), False
        x = g.cast(use.node.inputs[0], FLOAT)
        if scales and pairs:
            packed = Packed(codes, scales, pairs, 4, 2 * codes.dims[2])
            y = block_product(g, x, packed, (codes.dims[0], use.row_length), INT8_PRODUCTS)
        else:
            y = _times_bytes(g, x, codes, scales) if scales else _times_halves(g, x, strips)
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


def _paired(zeros: Tensor) -> Tensor:
    length = zeros.dims[0] * -(-zeros.dims[1] // 2)
    return derived(UINT8, (length,), [zeros], lambda: (paired(tile) for _, tile in tiles(zeros)))


def _expanded(g: Rewriter, use: WeightUse, codes: Tensor, scales: Tensor | None) -> str:
    """The whole weight in float, for a reader that stays."""
    stored, element = g.tensor(codes), g.element(use.node.inputs[use.position])
    if scales is None:
        return g.cast(stored, element)
    kept = 1 if use.role is Role.FILTER else len(codes.dims) - 1
    spread = (*codes.dims[:kept], *[1] * (len(codes.dims) - kept))
    scales = scales._replace(dims=(1, *codes.dims[1:]) if use.is_by_column else spread)
    axes = [axis for axis, size in enumerate(scales.dims) if size != 1]
    if len(axes) == 1 and g.opset >= 13:
        row = g.tensor(scales._replace(dims=(scales.element_count,)))
        y = g.either(
            lambda: g.DequantizeLinear(stored, row, axis=axes[0]),
            lambda: g.Mul(g.cast(stored, FLOAT), g.tensor(scales)),
        )
    else:
        y = g.Mul(g.cast(stored, FLOAT), g.tensor(scales))
    return g.cast(y, element)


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


def _times_bytes(g: Rewriter, x: str, by_columns: Tensor, scales: Tensor) -> str:
    """The kernel rounds its input with one scale, so all rows first get the same range."""
    weights, shape = (g.tensor(by_columns), g.tensor(scales)), g.shape(x)
    if shape is not None and set(fixed(shape[:-1]) or [0] * len(shape[:-1])) <= {1}:
        return g.ms.DynamicQuantizeMatMul(x, *weights)
    largest = g.with_axes("ReduceMax", g.Abs(x), [_last_axis(g, x)])
    if shape is None:  # Many releases leave the last axis of an empty input as it is.
        largest = g.slice(largest, -1, 0, 1)
    ranges = g.Add(largest, g.constant(LEAST_RANGE))
    return g.Mul(g.ms.DynamicQuantizeMatMul(g.Div(x, ranges), *weights), ranges)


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
        for node in graph.nodes():  # Products of one input take the same ranges of its rows.
            if node.operation.label in RANGING and node in graph:
                RULES["share_equal_nodes"].apply(Rewriter(graph, node, context), node)
    for graph in reversed(graphs):
        graph.drop_dead(n.outputs[0] for n in graph.nodes() if n.operation.label == "Cast")
        graph.drop_unused_constants()
    root.finish()
    for graph in graphs:
        graph.graph.nodes = _constant_work_first(graph)


def _constant_work_first(graph: Editor) -> list[Node]:
    """The runtime runs a node's last-listed inputs first, so nodes listed first run just before
    their readers, and only one weight is expanded at a time."""
    early: dict[Node, None] = {}
    for node in graph.graph.nodes:
        read = (graph.constant(x) or graph.producer(x) in early for x in node.inputs if x)
        if node.inputs and not node.operation.subgraphs and all(read):
            early[node] = None
    return [*early, *(node for node in graph.graph.nodes if node not in early)]
