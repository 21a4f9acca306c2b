"""Inline functions: the model's own, and the bodies of operators that have no kernel."""

from collections.abc import Callable, Mapping

from ort_convert.errors import InvalidModelError, one_line, quote, raise_error
from ort_convert.formats.onnx.read_model import read_function
from ort_convert.formats.onnx.write_model import write_node, write_type
from ort_convert.graph.elements import FLOAT
from ort_convert.graph.model import (
    FALLBACK_OPSET,
    Attribute,
    Function,
    Graph,
    Kind,
    Node,
    Operation,
)
from ort_convert.graph.streams.payloads import joined
from ort_convert.graph.walk import all_operations, captured_names, renamed, sorted_nodes
from ort_convert.target.operators.catalogue import Schema, find_schema
from ort_convert.target.operators.inference import stand_in_node
from ort_convert.target.operators.typed_node import TypedNode

IDENTITY = Operation("Identity")


def operator_body(schema: Schema, node: TypedNode, opset: int) -> Function | None:
    standard = schema.standard
    if standard is None:
        return _mixed_layer_norm(node) if node.operation.label == "LayerNormalization" else None
    depends_on_node = standard.has_context_dependent_function
    versions = (
        standard.context_dependent_function_opset_versions
        if depends_on_node
        else standard.function_opset_versions
    )
    version = max((version for version in versions if version <= opset), default=min(versions))
    try:
        if depends_on_node:
            call = joined(write_node(stand_in_node(node)))
            types = [write_type(found) if found else b"" for found in node.inputs]
            body = standard.get_context_dependent_function_with_opset_version(version, call, types)
        else:
            body = standard.get_function_with_opset_version(version)
    except Exception as error:  # onnx's C++ raises several types for a node that is wrong.
        raise InvalidModelError(
            f"{node.operation.label} cannot be expanded: {one_line(error)}. Fix the node."
        ) from None
    function = read_function(body)
    return function if function.body.nodes else None


def fits_opsets(function: Function, opsets: Mapping[str, int]) -> bool:
    """Whether the model's default domain has each operator, whichever domain the body is from."""
    return all(_versions(function, {**function.opsets, **opsets}.get("", FALLBACK_OPSET)))


def runtime_inlines(schema: Schema, function: Function, opset: int) -> bool:
    """The runtime inlines a fixed body from its opset on, until an operator in it changes."""
    standard = schema.standard
    if standard is None or standard.has_context_dependent_function:
        return True
    written_for = max((v for v in standard.function_opset_versions if v <= opset), default=0)
    return _versions(function, written_for) == _versions(function, opset)


def _versions(function: Function, opset: int) -> list[int | None]:
    """The version of each standard operator in the body, or None where the opset lacks it."""
    operations = [op for op in all_operations(function.body) if not op.domain]
    schemas = [find_schema("", operation.op_type, opset) for operation in operations]
    return [schema.since_version if schema else None for schema in schemas]


def _mixed_layer_norm(node: TypedNode) -> Function | None:
    """The runtime's own LayerNormalization, with an input and a scale of different types.

    The runtime inlines it, and its body sees a float16 input rounded. Identity keeps that so.
    """
    operation, scale = node.operation, node.element(1)
    if node.element(0) == scale:
        return None
    call = stand_in_node(node)
    wide, narrow = (Operation("Cast", [Attribute("to", Kind.INT, to)]) for to in (FLOAT, scale))
    nodes = []
    for name in filter(None, call.inputs):
        nodes += [Node(IDENTITY, [name], [f"{name}r"]), Node(wide, [f"{name}r"], [f"{name}w"])]
    widened = [name and f"{name}w" for name in call.inputs]
    nodes += [Node(operation, widened, ["y", *call.outputs[1:]]), Node(narrow, ["y"], ["y0"])]
    formal = [f"x{index}" for index in range(len(node.inputs))]
    return Function(operation.op_type, Graph(nodes, formal, call.outputs), (), {})


def inline(call: Node, function: Function, fresh_name: Callable[[str], str]) -> list[Node]:
    """The body's nodes in running order, with the caller's values and attributes."""
    body = function.body
    if len(call.inputs) > len(body.inputs) or len(call.outputs) > len(body.outputs):
        raise InvalidModelError(
            f"the function {quote(function.label)} has {len(body.inputs)} inputs and "
            f"{len(body.outputs)} outputs, fewer than this call. Export the model again."
        )
    # A subgraph that the call passes as an attribute still reads the caller's values.
    outer = captured_names(call.operation)
    names = {"": ""} | {name: name for name in outer} | dict.fromkeys(body.inputs, "")
    names.update(zip(body.inputs, call.inputs, strict=False))
    passed_on = []
    for formal, actual in zip(body.outputs, call.outputs, strict=False):
        if actual and formal in names:
            passed_on.append(Node(IDENTITY, [names[formal]], [actual]))
        elif actual:
            names[formal] = actual

    def rename(name: str) -> str:
        if name not in names:
            names[name] = fresh_name(f"{function.label}/{name}")
        return names[name]

    arguments = {a.name: a for a in (*function.defaults, *call.operation.attributes)}
    wanted = [formal for formal, actual in zip(body.outputs, call.outputs, strict=False) if actual]
    body = Graph(body.nodes, body.inputs, wanted)
    try:
        body.nodes = sorted_nodes(body, outer, "", raise_error)
    except InvalidModelError as error:
        raise error.within(f"function {quote(function.label)}") from None
    nodes = renamed(body, rename, lambda operation: _bind(operation, arguments)).nodes + passed_on
    for node in nodes:
        node.index = call.index
        node.name = f"{(call.name or function.label)[-200:]}/{node.name or node.operation.op_type}"
    return nodes


def _bind(operation: Operation, arguments: dict[str, Attribute]) -> Operation:
    """Put the caller's attributes in place of references. One that it omits stays omitted."""
    if not any(attribute.reference for attribute in operation.attributes):
        return operation
    attributes = []
    for attribute in operation.attributes:
        if not attribute.reference:
            attributes.append(attribute)
        elif given := arguments.get(attribute.reference):
            attributes.append(Attribute(attribute.name, given.kind, given.value))
    return operation.with_attributes(attributes)
