"""Estimate the memory that ONNX Runtime takes for a file: on the CPU, with its default options."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from ort_convert.examining.inspecting.stored_weights import TensorSize, stored_size
from ort_convert.graph.elements import element_name
from ort_convert.graph.model import Graph, Model, Node, OnnxModel
from ort_convert.graph.value_types import Sizing, TensorType, ValueType, shape_of
from ort_convert.graph.walk import all_graphs, renamed
from ort_convert.passes.lowering import resolve
from ort_convert.target.execution import buffers, byte_count, held_bytes, running_order, sources_of
from ort_convert.target.operators.typed_node import fixed_sizes, known_types
from ort_convert.target.target import Target

SESSION_BYTES = 12 << 20  # The runtime's own tables, and the code that a run touches.
GAPS = 1.15  # The first run allocates value by value, and the arena keeps the gaps between them.
LARGEST_VALUES = 10
PACKING = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm")


@dataclass(frozen=True)
class Memory:
    peak_bytes: int
    loading_bytes: int
    later_bytes: int  # Later runs take one more block, for all values but the outputs.
    values: tuple[TensorSize, ...]
    is_complete: bool


def estimate_memory(model: Model, sizing: Sizing) -> Memory | None:
    """Return None if a size of an input is open."""
    graph, graphs = model.graph, all_graphs(model.graph)
    if sizing:
        copy = OnnxModel(renamed(graph, str), model.opsets, model.ir_version)  # type: ignore[arg-type]
        graph = resolve(copy, Target(allow_unsupported=True), sizing=sizing).model.graph
    if any(fixed_sizes(shape_of(graph.types.get(x))) is None for x in graph.inputs):
        return None
    weights = {t.name: stored_size(t) for g in graphs for t in g.initializers}
    # Each product packs a copy of its weight. The original stays only if another node reads it.
    nodes = (node for g in graphs for node in g.nodes)
    copies = {(x, n.operation.op_type in PACKING and n) for n in nodes for x in n.inputs}
    resident = SESSION_BYTES + sum(weights.get(x, 0) for x, _ in copies)
    # Loading holds the file, a copy of each weight, and one more of the weight in hand.
    loading = SESSION_BYTES + 2 * sum(weights.values()) + max(weights.values(), default=0)
    values = _at_peak(graph, {x: found for g in graphs for x, found in g.types.items()})
    first = resident + round(GAPS * _total(values))
    types = (found for g in all_graphs(graph) for found in known_types(g).values())
    return Memory(
        peak_bytes=max(loading, first),
        loading_bytes=loading,
        later_bytes=first + _total([v for v in values if v.name not in graph.outputs]),
        values=tuple(sorted(values, key=lambda value: -value.byte_count)[:LARGEST_VALUES]),
        is_complete=all(fixed_sizes(shape_of(found)) is not None for found in types),
    )


def _at_peak(graph: Graph, stored: Mapping[str, ValueType]) -> list[TensorSize]:
    types = {x: t for x, t in known_types(graph).items() if fixed_sizes(shape_of(t))}
    order = running_order(graph.nodes, sources_of(graph.nodes))
    spans = buffers(order, graph.outputs, stored)
    held = held_bytes(spans, types, len(order))
    inside = [_inside(node, graph, stored) for node in order] or [[]]
    step = max(range(len(order)), key=lambda n: held[n] + _total(inside[n]), default=0)
    return inside[step] + [
        TensorSize(x, element_name(t.element), tuple(fixed_sizes(t.shape) or ()), byte_count(t))
        for x, (first, last) in spans.items()
        if first <= step <= last and isinstance(t := types.get(x), TensorType)
    ]


def _inside(node: Node, graph: Graph, stored: Mapping[str, ValueType]) -> list[TensorSize]:
    """What a node holds while it runs: the values of a subgraph, or its kernel's scratch."""
    operation, bodies = node.operation, [a.value for a in node.operation.subgraphs]
    if operation.label == "If" and (known := graph.integers.get(node.inputs[0])) in ((0,), (1,)):
        bodies = [operation.get("then_branch" if known == (1,) else "else_branch")]
    if bodies:  # A body writes its results straight into those of the node.
        inner = ([v for v in _at_peak(b, stored) if v.name not in b.outputs] for b in bodies)
        size = _total(values := max(inner, key=_total))
        # From its second trip on, an innermost body takes a block for its values, as a run does.
        repeats = operation.label != "If" and len(all_graphs(bodies[0])) == 1
        return values + [TensorSize("block of a loop", "uint8", (size,), size)] * repeats
    x, w, *_ = (fixed_sizes(shape_of(graph.types.get(n))) for n in (*node.inputs[:2], "", ""))
    if not (x and w and operation.op_type in ("ConvTranspose", "MultiHeadAttention")):
        return []
    # Attention copies its three operands, and with a mask or a cache it holds all scores too.
    scores = any(node.inputs[4:]) * operation.get("num_heads", 0) * prod(w[-2:-1])
    shape = (*x[:2], 3 * x[-1] + scores) if operation.domain else (prod(w[1:]), *x[2:])
    return [TensorSize(f"scratch of {node.outputs[0]}", "float", shape, 4 * prod(shape))]


def _total(values: list[TensorSize]) -> int:
    return sum(value.byte_count for value in values)
