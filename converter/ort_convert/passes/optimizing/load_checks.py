"""Find the constants that would make the runtime's checks fail when it loads the file."""

from collections.abc import Sequence

from ort_convert.errors import InvalidModelError
from ort_convert.graph.model import Node, Tensor
from ort_convert.graph.value_types import Dimension, shape_of
from ort_convert.passes.optimizing.rule import Rewriter
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.target.operators.contents import KnownContents
from ort_convert.target.operators.inference import READS_CONSTANTS, infer_outputs
from ort_convert.target.operators.typed_node import TypedNode
from ort_convert.target.shapes.symbols import without_symbols


def loads_with_constant(g: Rewriter, name: str, tensor: Tensor) -> bool:
    """Whether the file would still load with this constant in place of a computed value.

    At load the runtime checks a constant against its declaration, and lets onnx infer sizes from
    it. Those sizes are not always the kernel's.
    """
    graph = g.graph
    declared = shape_of(graph.types.get(name)) if graph.is_output(name) else None
    if declared is not None and not _allows(declared, tensor.dims):
        return False
    return not _misleads(g, graph, name, tensor)


def _allows(claimed: Sequence[Dimension], shape: Sequence[Dimension]) -> bool:
    return len(claimed) == len(shape) and all(
        claim == size for claim, size in zip(claimed, shape, strict=True) if isinstance(claim, int)
    )


def _misleads(g: Rewriter, graph: Editor, name: str, tensor: Tensor) -> bool:
    for reader in graph.consumers(name):
        inner = (editor for editor in graph.subgraphs(reader) if not editor.defines(name))
        if any(_misleads(g, editor, name, tensor) for editor in inner):
            return True
        is_read = reader.operation.label in READS_CONSTANTS
        if is_read and misleads_inference(g, graph, reader, name, tensor):
            return True
    return False


def misleads_inference(g: Rewriter, graph: Editor, reader: Node, name: str, tensor: Tensor) -> bool:
    operation, known = reader.operation, KnownContents({})
    if operation.label == "Squeeze" and name in reader.inputs[1:] and not tensor.element_count:
        return True  # Empty axes mean all axes to the kernel, and none to onnx.
    for x in reader.inputs:
        if found := tensor if x == name else graph.constant(x):
            is_bound = operation.label == "Range" and found.element_count == 1
            known.constants[x] = found._replace(dims=()) if is_bound else found
    constants = list(map(known.small, reader.inputs))
    given = (
        known.constants[x].type if x in known.constants else graph.type(x) for x in reader.inputs
    )
    types = [found and without_symbols(found) for found in given]
    schema = graph.draft.schema(operation.op_type)
    is_typed = list(map(bool, types)) == list(map(bool, reader.inputs))
    if not (schema and known.small(name) and is_typed):
        return False

    def disagree() -> bool:
        try:
            claimed = infer_outputs(schema, TypedNode(operation, types, reader.outputs, constants))
            proved = graph.draft.infer(operation, types, constants, (), reader.outputs).types
        except InvalidModelError:
            return not graph.outer  # A subgraph that cannot run is left to `optimize`.
        pairs = zip(map(shape_of, claimed), map(shape_of, proved), strict=True)
        return any(a and b and not _allows(a, b) for a, b in pairs)

    key = (operation, not graph.outer, tuple(map(bool, reader.outputs)), *types, *constants)
    return g.cache.result(key, disagree)
