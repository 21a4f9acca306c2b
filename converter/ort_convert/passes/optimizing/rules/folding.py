"""Compute at conversion what does not depend on the inputs."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from ort_convert.errors import InvalidModelError
from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.elements import DOUBLE, FLOAT, FLOAT16
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.tiles import Array
from ort_convert.graph.value_types import shape_of
from ort_convert.passes.optimizing import matching
from ort_convert.passes.optimizing.budget import FOLDABLE, growth_by, readers_of
from ort_convert.passes.optimizing.evaluating import EVALUATORS, is_like_kernel, only_moves
from ort_convert.passes.optimizing.evaluating.elementwise import CORRECTLY_ROUNDED
from ort_convert.passes.optimizing.evaluating.forms import FAILURES, expect
from ort_convert.passes.optimizing.evaluating.parts import MOST_IN_MEMORY, parts_of, works_in_parts
from ort_convert.passes.optimizing.evaluating.ways_back import ways_back
from ort_convert.passes.optimizing.load_checks import loads_with_constant, misleads_inference
from ort_convert.passes.optimizing.rule import ANY_OPERATOR, Rewriter, Stage, rule
from ort_convert.passes.optimizing.weights import (
    HELD,
    array_of,
    cast,
    check_float16,
    derived,
    is_plain,
    tiles,
    transposed,
)
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.reasons import Cause, NotExpressibleError
from ort_convert.target.operators.inference import READS_CONSTANTS
from ort_convert.target.operators.typed_node import fixed_sizes

MOST_READINGS = 64  # Folds may read one large constant so often, since each reads all of it.


def _is_dead(graph: Editor, node: Node) -> bool:
    return not any(map(graph.use_count, node.outputs)) and any(node.outputs)


def _computes_sizes(graph: Editor, node: Node) -> bool:
    return len(node.outputs) == 1 and node.outputs[0] in graph.graph.integers


def _reads_no_result(graph: Editor, node: Node) -> bool:
    # Search from the back, since the inputs of a long Concat become constants from the front.
    return not any(map(graph.producer, reversed(node.inputs)))


@rule(ANY_OPERATOR, stage=Stage.SIMPLIFY, exact=True, when=_is_dead)
def remove_dead_node(g: Rewriter, node: Node) -> bool:
    """A node whose outputs nothing reads  →  nothing."""
    g.graph.drop_dead(node.outputs)
    return True


@rule(ANY_OPERATOR, stage=Stage.SIMPLIFY, exact=True, when=_computes_sizes)
def fold_shape_arithmetic(g: Rewriter, node: Node) -> bool:
    """Shape(x), and arithmetic on it  →  a constant, where those sizes are known."""
    (output,) = node.outputs
    known, dims = matching.known_ints(g.graph, output), fixed_sizes(g.graph.shape(output))
    if known is None or dims is None:
        return False
    result = g.like(np.array(known, np.int64).reshape(dims), output)
    return loads_with_constant(g, output, g.constants[result]) and g.replace(result)


@rule(*FOLDABLE, stage=Stage.SIMPLIFY, exact=True, when=_reads_no_result)
def fold_constants(g: Rewriter, node: Node) -> bool:
    """An operator on constants  →  its result, unless that is much larger than they are."""
    graph, label = g.graph, node.operation.label
    if not g.match(lambda view: all(view.constant(x) for x in reversed(node.inputs) if x)):
        return False
    if any(map(graph.use_count, node.outputs[1:])):
        return False
    inputs = list(map(graph.constant, node.inputs))
    given, element = list(filter(None, inputs)), graph.element(node.outputs[0])
    dims = _output_dims(g, node, inputs)
    if label in matching.RESHAPES:
        if prod(dims) != given[0].element_count:
            return False
        if readers_of(graph, node.inputs[0]) > 1:
            g.tags.tied.add(given[0].payload)
        return _replace(g, node, given[0]._replace(dims=dims))
    if not all(is_plain(found) for found in (element, *(tensor.element for tensor in given))):
        return False
    growth, covered = growth_by(g, node, Tensor("", element, dims))
    if label == "Transpose":
        result = _transpose(g, node, given[0])
    elif label == "Cast":
        result = _cast(g, given[0], element)
    else:
        result = _evaluated(g, node, inputs, Tensor("", element, dims))
    if label in ("Transpose", "Cast") and given[0].payload in g.tags.tied:
        g.tags.tied.add(result.payload)
    if not _replace(g, node, result):
        return False
    g.budget.growth += growth
    g.budget.paid.update(covered)
    return True


@rule("Split", stage=Stage.SIMPLIFY, exact=True)
def fold_split(g: Rewriter, node: Node) -> bool:
    """Split(a constant)  →  a Slice for each part, which folds."""
    tensor, axis = g.graph.constant(node.inputs[0]), node.operation.get("axis")
    sizes = fixed_sizes(tuple(g.graph.size(name, axis) for name in node.outputs))
    if tensor is None or sizes is None or not is_plain(tensor.element):
        return False
    if sum(sizes) != g.graph.size(node.inputs[0], axis) or min(sizes) < 0:
        return False
    g.require(len(sizes) <= MOST_READINGS, "it has too many parts")
    axis, ends = axis % len(tensor.dims), list(accumulate(sizes, initial=0))
    return g.replace(*(g.slice(node.inputs[0], axis, *span) for span in pairwise(ends)))


@rule("Range", stage=Stage.SIMPLIFY, exact=True, required=True)
def make_range_bounds_scalar(g: Rewriter, node: Node) -> bool:
    """Range([a], [b], [c])  →  Range(a, b, c), for constant bounds.

    The kernel takes lists of one number, but once all are constant the file would not load.
    """
    bounds = list(filter(None, map(g.graph.constant, node.inputs)))
    if [bound.element_count for bound in bounds] != [1, 1, 1] or not any(b.dims for b in bounds):
        return False
    g.graph.draft.shapes_are_stale = True
    return g.replace(g.again(node, *(g.tensor(bound._replace(dims=())) for bound in bounds)))


@rule("Resize", "Upsample", "Slice", stage=Stage.SHARE, exact=True, required=True)
def hide_disputed_operand(g: Rewriter, node: Node) -> bool:
    """Resize or Slice(x, c)  →  the same on Identity(c), where onnx would infer a wrong size.

    Folding can reveal an input's size, from which onnx infers a result that is not the kernel's.
    """
    position = min(2, len(node.inputs) - 1)  # Resize has its scales here, and Slice its ends.
    if node.operation.label == "Slice":
        if min(matching.known_ints(g.graph, matching.input_at(node, 4)) or [1]) > 0:
            return False
    elif len(node.inputs) > 3 and node.inputs[3]:
        position = 3  # This Resize is given sizes.
    name = node.inputs[position]
    tensor = g.graph.constant(name)
    if not (position and tensor and misleads_inference(g, g.graph, node, name, tensor)):
        return False
    inputs = [*node.inputs[:position], g.Identity(name), *node.inputs[position + 1 :]]
    return g.replace(g.again(node, *inputs))


def _replace(g: Rewriter, node: Node, result: Tensor) -> bool:
    if not loads_with_constant(g, node.outputs[0], result):
        return False
    readers = g.graph.consumers(node.outputs[0])
    if any(reader.operation.op_type in READS_CONSTANTS for reader in readers):
        g.graph.draft.shapes_are_stale = True
    return g.replace(g.tensor(result))


def _count_reading(g: Rewriter, tensor: Tensor) -> None:
    if tensor.expected_length > HELD:
        g.budget.readings[tensor.payload] += 1
        readings = g.budget.readings[tensor.payload]
        g.require(readings <= MOST_READINGS, "the constant has been read too often")


def _output_dims(g: Rewriter, node: Node, inputs: Sequence[Tensor | None]) -> tuple[int, ...]:
    dims = fixed_sizes(g.graph.shape(node.outputs[0]))
    if node.operation.label == "NonZero" and (x := inputs[0]) and is_plain(x.element):
        _count_reading(g, x)
        g.graph.draft.shapes_are_stale = True
        return len(x.dims), sum(int(np.count_nonzero(tile)) for _, tile in tiles(x))
    if dims is None:
        types = [tensor.type if tensor else None for tensor in inputs]
        try:
            found, *_ = g.graph.draft.infer(node.operation, types, inputs, (), node.outputs).types
        except InvalidModelError:
            found = None  # The node may lie in a branch that never runs.
        dims = fixed_sizes(shape_of(found))
    if dims is None or min(dims, default=0) < 0:
        raise NotExpressibleError("the size of the result is not known")
    return tuple(dims)


def _transpose(g: Rewriter, node: Node, tensor: Tensor) -> Tensor:
    order = matching.permutation(g.graph, node)
    if order is None or len(order) != len(tensor.dims):
        raise NotExpressibleError("the permutation does not fit")
    known = len(g.cache)
    result = g.cache.derive(transposed, tensor, tuple(order))
    if len(g.cache) == known:  # Another node has the same result already.
        g.tags.tied.add(result.payload)
    return result


def _cast(g: Rewriter, tensor: Tensor, element: int) -> Tensor:
    before, after = dtype_of(tensor.element), dtype_of(element)
    if element == FLOAT16 and tensor.element != FLOAT:
        raise NotExpressibleError("the kernel may round twice", Cause.ROUNDING)
    if before.kind == "f" and after.kind != "b" and not np.can_cast(before, after):
        _count_reading(g, tensor)
        limits = np.finfo(after) if after.kind == "f" else np.iinfo(after)
        for _, block in tiles(tensor):
            wide = block.astype(np.float64)
            is_inside = (wide >= float(limits.min)) & (wide < float(limits.max))
            if not (is_inside | (np.isinf(wide) & (after.kind == "f"))).all():
                raise NotExpressibleError("a value lies outside the new type")
    if element == FLOAT16 and tensor.expected_length <= HELD:
        # Between float16 nodes the CPU keeps float32, in which an epsilon survives.
        exact = array_of(tensor)
        if exact.any() and not exact.astype(np.float16).any():
            raise NotExpressibleError("the constant would vanish in float16", Cause.ROUNDING)
    return g.cache.derive(cast, tensor, element)


def _evaluated(g: Rewriter, node: Node, inputs: Sequence[Tensor | None], result: Tensor) -> Tensor:
    label, given = node.operation.label, list(filter(None, inputs))
    # An empty tensor counts by its other axes, for which numpy may allocate.
    size = sum(prod(filter(None, t.dims)) * dtype_of(t.element).itemsize for t in (*given, result))
    is_large = size > MOST_IN_MEMORY
    g.require(not is_large or works_in_parts(label), "the constants are too large")
    g.require(not node.operation.get("broadcast"), "it broadcasts by an axis")
    for tensor in given:
        _count_reading(g, tensor)
    dtype = dtype_of(result.element)
    is_arithmetic = result.element in (FLOAT, FLOAT16, DOUBLE) and not only_moves(node)

    def compute(inputs: Sequence[Tensor | None] = inputs) -> Iterable[Array]:
        if is_large:
            return parts_of(node, result.dims, inputs)
        found = np.asarray(EVALUATORS[label](node, result.dims, *_arrays(inputs)))
        expect(found.shape == result.dims)
        return [found]

    try:
        for part in compute():
            if is_arithmetic:
                _check_range(part.astype(dtype, copy=False))
        if is_arithmetic and result.element == FLOAT16:
            widened = [cast(t, FLOAT) if t and t.element == FLOAT16 else t for t in inputs]
            for part in compute(widened):
                check_float16(part, FLOAT16)
    except FAILURES:
        raise NotExpressibleError("it fails, or its kernel has rules of its own") from None
    may_differ = is_arithmetic and label not in CORRECTLY_ROUNDED
    if may_differ and (is_large or not is_like_kernel(node, result.dims, _arrays(inputs))):
        g.check_rounding(node.outputs[0])
    return derived(result.element, result.dims, given, compute, *ways_back(node, inputs, result))


def _arrays(inputs: Sequence[Tensor | None]) -> list[Array | None]:
    return [array_of(tensor) if tensor else None for tensor in inputs]


def _check_range(array: Array) -> None:
    """Which NaN an operation makes, and whether it keeps a subnormal number, depends on the CPU."""
    sizes, limits = np.abs(array), np.finfo(array.dtype)
    has_subnormals = sizes.min(initial=1) < limits.tiny and (sizes[sizes < limits.tiny] > 0).any()
    if has_subnormals or not sizes.max(initial=0) <= limits.max:
        raise NotExpressibleError("the result leaves the range of its type")
