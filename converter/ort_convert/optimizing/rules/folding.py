"""Compute at conversion what does not depend on the inputs."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ort_convert.errors import InvalidModelError
from ort_convert.graph.elements import DOUBLE, FLOAT, FLOAT16, STRING, UINT64
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.value_types import shape_of
from ort_convert.graph.walk import all_graphs, defined_names, renamed
from ort_convert.operators.inference import READS_CONSTANTS
from ort_convert.optimizing.evaluation import EVALUATORS, FAILURES, MOVES_DATA
from ort_convert.optimizing.matching import RESHAPES, fixed, known_ints, permutation, scalar
from ort_convert.optimizing.rule import ANY_OPERATOR, Rewriter, Stage, rule
from ort_convert.optimizing.weights import (
    Array,
    array_of,
    derived,
    dtype_of,
    mapped,
    row_blocks,
    transposed,
)
from ort_convert.rewriting.emitter import NotExpressibleError

FREE_GROWTH = 512  # Bytes: about what a node and its types take.
MOST_GROWTH = 1 << 16  # Of all other folds together.
MOST_IN_MEMORY = 1 << 24  # Of the inputs and the result of one operator.
MOST_PRODUCTS = 1 << 27
FOLDABLE = (*EVALUATORS, *RESHAPES, "Cast", "Transpose")


@rule(ANY_OPERATOR, stage=Stage.SIMPLIFY)
def remove_dead_node(g: Rewriter, node: Node) -> bool:
    graph = g.graph
    if any(map(graph.use_count, node.outputs)) or not any(node.outputs):
        return False
    graph.drop_dead(node.outputs)
    return True


@rule(ANY_OPERATOR, stage=Stage.SIMPLIFY)
def fold_shape_arithmetic(g: Rewriter, node: Node) -> bool:
    if len(node.outputs) != 1 or node.outputs[0] not in g.graph.graph.integers:
        return False
    (output,) = node.outputs
    known, dims = known_ints(g.graph, output), fixed(g.graph.shape(output))
    if known is None or dims is None:
        return False
    return g.replace(g.like(np.array(known, np.int64).reshape(dims), output))


@rule(*FOLDABLE, stage=Stage.SIMPLIFY)
def fold_constants(g: Rewriter, node: Node) -> bool:
    graph, label = g.graph, node.operation.label
    if not all(graph.constant(name) for name in node.inputs if name):
        return False
    inputs = list(map(graph.constant, node.inputs))
    given, element = list(filter(None, inputs)), graph.element(node.outputs[0])
    dims = _output_dims(g, node, inputs)
    if label in RESHAPES:
        is_sound = prod(dims) == given[0].element_count
        return is_sound and g.replace(g.tensor(given[0]._replace(dims=dims)))
    if not all(_is_plain(found) for found in (element, *(tensor.element for tensor in given))):
        return False
    growth = _growth(g, node, Tensor("", element, dims))
    if label == "Transpose":
        result = _transpose(g, node, given[0])
    elif label == "Cast":
        result = _cast(g, given[0], element)
    else:
        result = _evaluated(node, inputs, Tensor("", element, dims))
    g.run.growth += growth
    if any(
        reader.operation.op_type in READS_CONSTANTS for reader in graph.consumers(node.outputs[0])
    ):
        g.run.shapes_are_stale = True
    return g.replace(g.tensor(result))


def _is_plain(element: int) -> bool:
    """Whether numpy has the type."""
    return element <= UINT64 and element != STRING


def _output_dims(g: Rewriter, node: Node, inputs: Sequence[Tensor | None]) -> tuple[int, ...]:
    dims = fixed(g.graph.shape(node.outputs[0]))
    if dims is None:
        types = [tensor.type if tensor else None for tensor in inputs]
        try:
            (found,) = g.graph.draft.infer(node.operation, types, inputs, (), node.outputs).types
        except InvalidModelError:
            found = None  # In a branch that never runs, perhaps.
        dims = fixed(shape_of(found))
    if dims is None or min(dims, default=0) < 0:
        raise NotExpressibleError("the size of the result is not known")
    return tuple(dims)


def _growth(g: Rewriter, node: Node, result: Tensor) -> int:
    """What the fold adds to the file. It raises if that is too much."""
    graph, label = g.graph, node.operation.label
    widens = g.is_for_cpu and (graph.element(node.inputs[0]), result.element) == (FLOAT16, FLOAT)
    if label == "Transpose" or (label == "Cast" and widens):
        return 0  # At each run these would cost more than the products that read them.
    given = {name: graph.constant(name) for name in node.inputs}
    freed = sum(t.expected_length // graph.use_count(name) for name, t in given.items() if t)
    growth = max(0, result.expected_length - freed - FREE_GROWTH)
    if growth and g.run.growth + growth > MOST_GROWTH:
        raise NotExpressibleError("the result is much larger than its inputs")
    return growth


def _transpose(g: Rewriter, node: Node, tensor: Tensor) -> Tensor:
    order = permutation(g.graph, node)
    if order is None or len(order) != len(tensor.dims):
        raise NotExpressibleError("the permutation does not fit")
    key = ("transposed", tensor.payload, tensor.type, *order)
    result: Tensor = g.run.memo.get(key) or g.run.memo.setdefault(key, transposed(tensor, order))
    return result


def _cast(g: Rewriter, tensor: Tensor, element: int) -> Tensor:
    before, after = dtype_of(tensor.element), dtype_of(element)
    if element == FLOAT16 and tensor.element != FLOAT:
        raise NotExpressibleError("the kernel may round twice")
    if before.kind == "f" and after.kind != "b" and not np.can_cast(before, after):
        limits = np.finfo(after) if after.kind == "f" else np.iinfo(after)
        for _, block in row_blocks(tensor._replace(dims=(tensor.element_count,))):
            wide = block.astype(np.float64)
            is_inside = (wide >= float(limits.min)) & (wide < float(limits.max))
            if not (is_inside | (np.isinf(wide) & (after.kind == "f"))).all():
                raise NotExpressibleError("a value lies outside the new type")
    key = ("cast", tensor.payload, tensor.type, element)
    result: Tensor = g.run.memo.get(key) or g.run.memo.setdefault(
        key, mapped(tensor, element, np.asarray)
    )
    return result


def _evaluated(node: Node, inputs: Sequence[Tensor | None], result: Tensor) -> Tensor:
    label, given = node.operation.label, list(filter(None, inputs))
    depth = given[0].dims[-1] if label == "MatMul" and given[0].dims else 1
    size = sum(tensor.expected_length for tensor in (*given, result))
    if size > MOST_IN_MEMORY or result.element_count * depth > MOST_PRODUCTS:
        raise NotExpressibleError("the constants are too large")
    if node.operation.get("broadcast"):
        raise NotExpressibleError("it broadcasts by an axis")

    def compute() -> list[Array]:
        arrays = [array_of(tensor) if tensor else None for tensor in inputs]
        found = EVALUATORS[label](node, result.dims, *arrays)
        return [np.asarray(found).astype(dtype_of(result.element))]

    try:
        (array,) = compute()
    except FAILURES:
        raise NotExpressibleError("it fails, or its kernel has rules of its own") from None
    if array.shape != result.dims:
        raise NotExpressibleError("the kernel gives another shape")
    is_arithmetic = result.element in (FLOAT, FLOAT16, DOUBLE) and label not in MOVES_DATA
    # Which NaN an operation makes depends on the CPU.
    if is_arithmetic and (not np.isfinite(array).all() or _has_subnormals(array)):
        raise NotExpressibleError("the result leaves the range of its type")
    return derived(result.element, result.dims, given, compute)


def _has_subnormals(array: Array) -> bool:
    return bool(((np.abs(array) < np.finfo(array.dtype).tiny) & (array != 0)).any())


@rule("If", stage=Stage.SIMPLIFY)
def inline_constant_branch(g: Rewriter, node: Node) -> bool:
    graph, condition = g.graph, scalar(g.graph, node.inputs[0])
    if condition is None or not all(graph.element(name) for name in node.outputs if name):
        return False
    chosen = node.operation.get("then_branch" if condition else "else_branch")
    (editor,) = (inner for inner in graph.subgraphs(node) if inner.graph is chosen)
    if chosen.sparse_initializers or chosen.inputs:
        return False
    editor.finish()
    names = {name: graph.draft.fresh_name(name) for name in sorted(defined_names(chosen) - {""})}
    if any(not names.keys().isdisjoint(inner.inputs) for inner in all_graphs(chosen)):
        return False  # A kernel may go by that name.
    branch = renamed(chosen, lambda name: names.get(name, name))
    graph.types |= {name: branch.types[name] for name in names.values() if name in branch.types}
    for tensor in branch.initializers:
        graph.add_initializer(tensor)
    for inner_node in branch.nodes:
        inner_node.index = node.index
    results = {old: new for old, new in zip(node.outputs, branch.outputs, strict=True) if old}
    graph.splice(branch.nodes, results, node)
    g.run.shapes_are_stale = True
    return True
