"""Let a product read tied weights as they lie, so that the file holds them once."""

from functools import partial

from ort_convert.formats.onnx.arrays import dtype_of
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.streams.origins import Action, Origin, Step
from ort_convert.graph.streams.payloads import chunks_of, head_of, same_bytes
from ort_convert.passes.optimizing.failing_branches import CONTROL_FLOW
from ort_convert.passes.optimizing.matching import FLOATS, permutation
from ort_convert.passes.optimizing.rule import Rewriter, Stage, rule
from ort_convert.passes.optimizing.weights import HELD, derived, elements_of, transposed
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.target.operators.traits import DEQUANTIZE
from ort_convert.target.operators.typed_node import fixed_sizes

MOST_TABLES = 16


@rule("Transpose", stage=Stage.SIMPLIFY)
def read_tied_weights_transposed(g: Rewriter, node: Node) -> bool:
    """MatMul(x, Transpose(w))  →  Gemm or FusedMatMul(x, w, transB=1), for large tied w."""
    graph, (name,), (turned,) = g.graph, node.inputs, node.outputs
    weights, source = graph.constant(name), graph.producer(name, *DEQUANTIZE)
    if source and graph.constant(source.inputs[0]) and graph.is_captured(turned):
        return _transpose_in_subgraphs(graph, node)
    if weights is None or weights.element not in FLOATS or weights.expected_length <= HELD:
        return False
    is_tied = g.is_shared(name, weights) or name not in graph.initializers
    if not is_tied or graph.is_output(turned):
        return False
    if list(permutation(graph, node) or ()) != [1, 0]:
        return False
    if graph.is_captured(turned):
        return _transpose_in_subgraphs(graph, node)
    results = {}
    for reader in graph.consumers(turned):
        label, (x, *others) = reader.operation.label, reader.inputs
        if label == "Identity" and graph.can_merge(reader.outputs[0], turned):
            graph.touched.append(node)
            return g.commit({reader.outputs[0]: turned})
        if label not in ("MatMul", "Gemm") or x == turned or turned in others[1:]:
            return False
        if label == "Gemm":
            y = g.again(reader, x, name, *others[1:], transB=1 - reader.operation.get("transB"))
        else:
            y = _product(g, reader, name, weights.dims[0])
        results[reader.outputs[0]] = y
    return bool(results) and g.commit(results)


def _transpose_in_subgraphs(graph: Editor, node: Node) -> bool:
    """Give each subgraph that reads the result a Transpose of its own, beside its products."""
    (name,), (turned,) = node.inputs, node.outputs
    owners = [owner for owner in graph.consumers(turned) if owner.operation.label in CONTROL_FLOW]
    readers = [
        inner for owner in owners for inner in graph.subgraphs(owner) if turned in inner.captures()
    ]
    if not readers or any(inner.defines(name) for inner in readers):
        return False
    for inner in readers:
        copy = inner.fresh_value(turned, graph.types[turned])
        inner.insert(Node(node.operation, [name], [copy], index=node.index), inner.nodes()[0])
        inner.redirect(turned, copy)
    graph.touched.append(node)
    return True


def _product(g: Rewriter, reader: Node, weights: str, columns: int) -> str:
    x = reader.inputs[0]
    if g.is_for_cpu and g.rank(x) > 1 and not g.target.is_gpu:
        return g.ms.FusedMatMul(x, weights, transB=1)
    if g.rank(x) == 2:
        return g.Gemm(x, weights, transB=1)
    sizes = fixed_sizes(g.shape(x))
    if sizes and all(sizes):
        return unflattened(g, g.Gemm(g.reshape(x, -1, sizes[-1]), weights, transB=1), x, columns)
    # CoreML and NNAPI take no Reshape to open sizes.
    is_taken = not g.target.is_gpu and any(p.takes(g, [reader]) for p in g.policy.providers)
    if g.rank(x) > 2 and (g.opset < 10 or is_taken):
        order = [*range(g.rank(x) - 2), g.rank(x) - 1, g.rank(x) - 2]
        return g.Transpose(g.MatMul(weights, g.Transpose(x, perm=order)), perm=order)
    return unflattened(g, g.Gemm(g.Flatten(x, axis=g.rank(x) - 1), weights, transB=1), x, columns)


def unflattened(g: Rewriter, product: str, x: str, columns: int) -> str:
    """Give a product of the rows of x the leading axes of x, even where they are empty."""
    if (sizes := fixed_sizes(g.shape(x))) and all(sizes):
        return g.reshape(product, *sizes[:-1], columns)
    shape = g.Concat(g.slice(g.Shape(x), 0, 0, -1), g.ints(columns), axis=0)
    if g.opset >= 14 or g.rank(x) == 1:
        return g.Reshape(product, shape, allowzero=int(g.opset >= 14))
    # In old opsets a size of 0 copies the input's, so an empty product gets more empty axes.
    axes = range(1, g.rank(x) - 1)
    ends = g.Gather(g.Shape(product), g.ints(*[0] * len(axes)))
    spread = g.with_axes("Unsqueeze", product, axes)
    return g.Reshape(g.Slice(spread, g.ints(*[0] * len(axes)), ends, g.ints(*axes)), shape)


@rule("MatMul", stage=Stage.SIMPLIFY)
def share_transposed_table(g: Rewriter, node: Node) -> bool:
    """MatMul(x, a transposed copy of Gather's table)  →  a product with transB=1 on that table."""
    graph, (x, name) = g.graph, node.inputs
    copy = graph.constant(name)
    if copy is None or copy.element not in FLOATS or len(copy.dims) != 2 or x == name:
        return False
    if copy.expected_length <= HELD or g.is_shared(name, copy):
        return False
    for owner, table in _tables(g, copy.element, copy.dims[::-1]):
        if _is_transposed(table, copy):
            rotation = (dtype_of(table.element).itemsize, *table.dims, 1, 0)
            ways = Origin(table.payload), Origin(copy.payload, (Step(Action.PERMUTE, rotation),))
            shared = derived(table.element, table.dims, [table], partial(elements_of, table), *ways)
            g.replace(_product(g, node, g.tensor(shared), table.dims[0]))
            owner.add_initializer(shared._replace(name=table.name))
            g.tags.tied.add(shared.payload)
            return True
    return False


def _tables(g: Rewriter, element: int, dims: tuple[int, ...]) -> list[tuple[Editor, Tensor]]:
    """The constants of this type and shape that a Gather reads, in this or an outer graph."""
    found: list[tuple[Editor, Tensor]] = []
    graph: Editor | None = g.graph
    while graph:
        names = g.cache.result(("tables", graph), partial(_gathered, graph))
        tables = filter(None, map(graph.constant, names))
        found += [(graph, t) for t in tables if (t.element, t.dims) == (element, dims)]
        graph = graph.outer
    return found


def _gathered(graph: Editor) -> list[str]:
    gathers = (node for node in graph.nodes() if node.operation.label == "Gather")
    read = filter(None, (graph.initializers.get(node.inputs[0]) for node in gathers))
    return list(dict.fromkeys(t.name for t in read if t.expected_length > HELD))[:MOST_TABLES]


def _is_transposed(table: Tensor, copy: Tensor) -> bool:
    width = dtype_of(table.element).itemsize
    if head_of(table.payload, width) != head_of(copy.payload, width):
        return False
    return same_bytes(chunks_of(table.payload), chunks_of(transposed(copy, (1, 0)).payload))
