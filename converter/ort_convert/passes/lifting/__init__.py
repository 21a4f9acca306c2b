"""Make valid ONNX of the tables of any ORT file."""

from typing import NamedTuple

import onnx

from ort_convert.errors import quote
from ort_convert.graph.model import (
    FALLBACK_OPSET,
    FIRST_IR_WITH_FREE_INITIALIZERS,
    Graph,
    Model,
    OnnxModel,
    OrtModel,
)
from ort_convert.graph.walk import FreshNames, all_graphs, all_operations
from ort_convert.passes.lifting.casts import settle_casts
from ort_convert.passes.lifting.graphs import lift_graph
from ort_convert.passes.lifting.outputs import infer_missing_shapes, lacks_rank
from ort_convert.passes.lifting.rewrite import needs_rewrite, rewrite_nodes
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.target.operators.catalogue import STANDARD_DOMAINS, check_onnx_knows
from ort_convert.target.operators.releases import NEWEST_RELEASE
from ort_convert.target.shapes.engine import ShapeInference

OLDEST_IR = 3


class LiftedModel(NamedTuple):
    model: Model
    warnings: list[str]


def lift(source: OrtModel, portable: bool) -> LiftedModel:
    """The source's nodes are sorted in place."""
    opsets = {"": FALLBACK_OPSET} | source.opsets
    for domain in {operation.domain for operation in all_operations(source.graph)} & opsets.keys():
        check_onnx_knows(domain, opsets[domain])
    fresh_name = FreshNames(source.graph)
    for stored in all_graphs(source.graph):
        # The runtime's numbers are all that is left of the order of the source's nodes.
        stored.nodes.sort(key=lambda node: node.number)
    graph = lift_graph(source.graph, "main", opsets[""], fresh_name)
    shapes = ShapeInference(opsets, NEWEST_RELEASE)
    draft = Draft(source.with_graph(graph, opsets), NEWEST_RELEASE, shapes, fresh_name)
    rewrite_nodes(draft, portable)
    settle_casts(graph)
    operations = all_operations(graph)
    # The runtime lists every domain that it knows, so only the used ones are kept.
    used = {operation.domain: operation.since_version for operation in operations} | {"": 0}
    model = source.with_graph(graph, {d: opsets.get(d, max(1, used[d])) for d in sorted(used)})
    _settle_ir_version(model)
    infer_missing_shapes(model)

    warnings = [
        "This is an equivalent model, not the source: the tables do not tell its graph names, "
        "functions or node order, and any optimisation stays."
    ]
    if any(inner.saved_optimizations for inner in all_graphs(source.graph)):
        warnings.append("The saved runtime optimisations were left out.")
    if foreign := sorted({op.label for op in operations if op.domain not in STANDARD_DOMAINS}):
        warnings.append(
            f"These operators are not standard ONNX: {', '.join(foreign)}. --portable rewrites "
            "the runtime's own."
        )
    for name in dict.fromkeys(graph.inputs + graph.outputs):
        if lacks_rank(graph.types.get(name)):
            warnings.append(f"The rank of {quote(name)} is not known; onnx.checker asks for it.")
    return LiftedModel(model, warnings)


def is_portable(model: OnnxModel) -> bool:
    """Whether the graph, and each function that it calls, has standard operators only."""
    pending: list[tuple[Graph, dict[str, int]]] = [(model.graph, model.opsets)]
    called = set()
    while pending:
        graph, opsets = pending.pop()
        for operation in all_operations(graph):
            key = (operation.domain, operation.op_type, operation.overload)
            function = model.functions.get(key)
            if function is None:
                if needs_rewrite(operation, opsets.get("", FALLBACK_OPSET), portable=True):
                    return False
            elif key not in called:
                called.add(key)
                pending.append((function.body, model.opsets | function.opsets))
    return True


def _settle_ir_version(model: Model) -> None:
    model.ir_version = min(max(model.ir_version, OLDEST_IR), onnx.IR_VERSION)
    graphs = all_graphs(model.graph)
    if model.ir_version >= FIRST_IR_WITH_FREE_INITIALIZERS:
        return
    if all(set(graph.constant_names) <= set(graph.inputs) for graph in graphs):
        return
    model.ir_version = FIRST_IR_WITH_FREE_INITIALIZERS
    for graph in graphs:
        constants = set(graph.constant_names)
        graph.inputs = [name for name in graph.inputs if name not in constants]
        graph.types = {
            n: t for n, t in graph.types.items() if n not in constants or n in graph.outputs
        }
