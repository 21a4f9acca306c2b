"""Turn an ONNX model into the restricted form that the format can hold and the runtime can run."""

from collections.abc import Callable
from functools import partial

from ort_convert.errors import Reporter, UnsupportedModelError, join_places, quote, raise_error
from ort_convert.graph.elements import FLOAT16, INT4, UINT4, element_name
from ort_convert.graph.model import Node, OnnxModel
from ort_convert.graph.value_types import NO_SIZING, Sizing
from ort_convert.graph.walk import all_graphs, all_operations, placed_graphs
from ort_convert.passes.lowering.casts import insert_float16_casts
from ort_convert.passes.lowering.dequantize import unshare_dequantize_nodes
from ort_convert.passes.lowering.expansion import check_expansion
from ort_convert.passes.lowering.plans import NodePlanner
from ort_convert.passes.lowering.resolve import resolve_graph
from ort_convert.passes.lowering.respelling import respell
from ort_convert.passes.lowering.sizing import check_reshapes, fix_sizes
from ort_convert.passes.lowering.unused import drop_unloadable_constants, lower_unused_opset
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.jumps import jumping_values, upstream
from ort_convert.passes.rewriting.noise import irregular_values, noisy_values
from ort_convert.target.operators.traits import DEQUANTIZE
from ort_convert.target.operators.typed_node import element_of
from ort_convert.target.target import Target


def resolve(
    source: OnnxModel, target: Target, report: Reporter = raise_error, sizing: Sizing = NO_SIZING
) -> Draft:
    """Inline functions, lift constants, sort and type a copy. Errors go to `report`."""
    if sizing:
        fix_sizes(source.graph, sizing)
    check_expansion(source)
    planner = NodePlanner(source, target)
    root = resolve_graph(source.graph, planner, report, is_sized=bool(sizing))
    if sizing:
        check_reshapes(root, report)
    for graph in all_graphs(root):
        drop_unloadable_constants(graph, target)
    model = source.with_graph(root, planner.used_opsets())
    draft = Draft(model, target.release, planner.shapes, planner.fresh_name)
    draft.warnings += planner.warnings
    respell(draft, target, is_cast=False)
    return draft


def widen(draft: Draft, target: Target) -> None:
    """Cast float16 ahead of the optimiser, whose rules then see what the runtime computes in."""
    if not needs_casts(draft, target):
        return
    root = Editor(draft)
    rounded = upstream(jumping_values(root), noisy_values(irregular_values(), spreads=False))
    for editor in root.walk():
        insert_float16_casts(editor, lambda graph, name: (graph, name) not in rounded)
    root.finish()


def widen_plainly(draft: Draft, target: Target) -> None:
    """Insert the casts of the plain file, which leave more nodes to float16 kernels."""
    if needs_casts(draft, target):
        _run(draft, [insert_float16_casts])


def legalize(draft: Draft, target: Target, is_widened: bool = False) -> None:
    """Do what the runtime does at load to every ONNX model, but to no ORT file, in its order."""
    if target.repacks:
        _refuse_four_bits(draft)
    passes: list[Callable[[Editor], None]] = []
    operations = () if target.is_gpu else all_operations(draft.model.graph)
    if any(operation.label in DEQUANTIZE for operation in operations):
        passes.append(unshare_dequantize_nodes)
    if not is_widened and needs_casts(draft, target):
        passes.append(partial(insert_float16_casts, spared=_left_in_float16(draft, target)))
    if passes:
        _run(draft, passes)
    respell(draft, target, is_cast=True)
    lower_unused_opset(draft.model)


def _left_in_float16(draft: Draft, target: Target) -> set[Node]:
    if not (target.provider and target.provider_keeps_float16):
        return set()
    from ort_convert.target.providers.estimate import partition_numbers

    return set(partition_numbers(draft.model, target.provider, target.release))


def _refuse_four_bits(draft: Draft) -> None:
    for graph, place, _ in placed_graphs(draft.model.graph):
        for tensor in graph.initializers:
            if tensor.element in (INT4, UINT4):
                raise UnsupportedModelError(
                    f"the ORT format cannot hold tensors of type {element_name(tensor.element)}, "
                    "and only constant weights of DequantizeLinear, or at `cpu` of "
                    "GatherBlockQuantized, can be repacked. Store it in a wider type, or ship the "
                    ".onnx file.",
                    join_places(place, f"initializer {quote(tensor.name)}"),
                )


def needs_casts(draft: Draft, target: Target) -> bool:
    types = {found for graph in all_graphs(draft.model.graph) for found in graph.types.values()}
    return FLOAT16 in map(element_of, types) and not target.allow_unsupported


def _run(draft: Draft, passes: list[Callable[[Editor], None]]) -> None:
    root = Editor(draft)
    for editor in root.walk():
        for lowering_pass in passes:
            lowering_pass(editor)
    root.finish()
