"""Turn an ONNX model into the restricted form that the format can hold and the runtime can run."""

from ort_convert.checks.target import Target
from ort_convert.errors import Reporter, raise_error
from ort_convert.graph.elements import FLOAT16
from ort_convert.graph.model import OnnxModel
from ort_convert.graph.value_types import TensorType
from ort_convert.graph.walk import all_graphs, all_operations
from ort_convert.lowering.casts import insert_float16_casts
from ort_convert.lowering.dequantize import DEQUANTIZE, unshare_dequantize_nodes
from ort_convert.lowering.plans import Planner
from ort_convert.lowering.repairs import lower_unused_opset
from ort_convert.lowering.resolve import resolve_graph
from ort_convert.lowering.unused import drop_unloadable_constants
from ort_convert.rewriting.draft import Draft
from ort_convert.rewriting.editor import Editor


def resolve(source: OnnxModel, target: Target, report: Reporter = raise_error) -> Draft:
    """Inline functions, lift constants, sort and type a copy. If `report` returns, so does this."""
    planner = Planner(source, target)
    root = resolve_graph(source.graph, planner, report)
    for graph in all_graphs(root):
        drop_unloadable_constants(graph, target)
    model = source.with_graph(root, planner.used_opsets())
    draft = Draft(model, target.release, planner.shapes, planner.fresh_name)
    draft.warnings += planner.warnings
    return draft


def legalize(draft: Draft, target: Target) -> None:
    """Do what the runtime does to every ONNX model, and to no ORT file. The order is its own."""
    model = draft.model
    graphs = all_graphs(model.graph)
    passes = []
    if any(operation.label in DEQUANTIZE for operation in all_operations(model.graph)):
        passes.append(unshare_dequantize_nodes)
    types = {found for graph in graphs for found in graph.types.values()}
    has_float16 = any(isinstance(t, TensorType) and t.element == FLOAT16 for t in types)
    if has_float16 and not target.allow_unsupported:
        passes.append(insert_float16_casts)
    if passes:
        root = Editor(draft)
        for editor in root.walk():
            for lowering_pass in passes:
                lowering_pass(editor)
        root.finish()
    lower_unused_opset(model)
