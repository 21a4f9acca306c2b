"""Find shapes for the model's outputs where the file has none: onnx.checker asks for their rank."""

from ort_convert.errors import ConvertError
from ort_convert.graph.model import Graph, Model, Tensor
from ort_convert.graph.value_types import TensorType, ValueType, refined
from ort_convert.operators.catalogue import find_schema
from ort_convert.operators.inference import SMALL_CONSTANT, infer_outputs
from ort_convert.operators.signatures import UNTYPED, Signature, schema_faults, type_names
from ort_convert.streams.payloads import length_of, read_all


def infer_missing_shapes(model: Model) -> None:
    graph = model.graph
    missing = [name for name in graph.outputs if _lacks_rank(graph.types[name])]
    if missing:
        inferred = _infer(graph, model.opsets)
        graph.types |= {name: refined(graph.types[name], inferred.get(name)) for name in missing}


def _lacks_rank(value_type: ValueType) -> bool:
    return isinstance(value_type, TensorType) and value_type.shape is None


def _infer(graph: Graph, opsets: dict[str, int]) -> dict[str, ValueType]:
    types: dict[str, ValueType] = {t.name: t.type for t in graph.initializers} | graph.types
    constants = {
        tensor.name: Tensor("", tensor.element, tensor.dims, read_all(tensor.payload))
        for tensor in graph.initializers
        if 0 < length_of(tensor.payload) <= SMALL_CONSTANT and tensor.name not in graph.inputs
    }
    for node in graph.nodes:
        operation = node.operation
        schema = find_schema(operation.domain, operation.op_type, opsets[operation.domain])
        inputs = [types.get(name) for name in node.inputs]
        signature = Signature(type_names(inputs), tuple(name and UNTYPED for name in node.outputs))
        if schema is None or any(schema_faults(schema, operation, signature)):
            continue
        try:
            values = list(map(constants.get, node.inputs))
            found = infer_outputs(schema, operation, inputs, values, node.outputs)
        except ConvertError:
            continue
        types |= {name: t for name, t in zip(node.outputs, found, strict=True) if t}
    return types
