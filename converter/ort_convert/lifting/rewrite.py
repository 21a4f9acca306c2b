"""Replace a node of the runtime's own with standard nodes, by the table in `rules`."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache

from ort_convert.errors import UnsupportedModelError, printable, quote
from ort_convert.graph.model import Graph, Node, Operation
from ort_convert.graph.value_types import ValueType
from ort_convert.lifting.emitter import Emitter, NotExpressibleError, is_default
from ort_convert.lifting.rules import RULES, Rule
from ort_convert.operators.catalogue import STANDARD_DOMAINS, Schema, find_schema
from ort_convert.operators.signatures import schema_faults, signature_of, with_defaults

# Dropped from the standard with no equivalent in their opsets, but onnx.checker lets them pass.
TOLERATED = {"DynamicSlice", "GRUUnit", "GivenTensorFill"}


def needs_rewrite(operation: Operation, opset: int, portable: bool) -> bool:
    if operation.domain:
        return portable and operation.domain not in STANDARD_DOMAINS
    # The runtime adds operators to the default domain, where they make a model invalid.
    schema = find_schema("", operation.op_type, opset)
    return not (schema and schema.standard) and (portable or operation.op_type not in TOLERATED)


def rewrite(
    node: Node,
    types: dict[str, ValueType],
    graph: Graph,
    opset: int,
    fresh_name: Callable[[str], str],
) -> None:
    """Append the node's equivalent to the graph."""
    try:
        g, results = _apply_rule(node, types, opset, fresh_name)
    except NotExpressibleError as reason:
        remedy = (
            "Leave out --portable to keep it" if node.operation.domain else "Keep the .ort file"
        )
        raise UnsupportedModelError(
            f"{printable(node.operation.label)} cannot be written with standard operators: "
            f"{reason}. {remedy}, or convert from the original ONNX model."
        ) from None
    made = {name for emitted in g.nodes for name in emitted.outputs}
    names: dict[str, str] = {}
    for result, output in zip(results, node.outputs, strict=False):
        if output:
            names[result if result in made and result not in names else g.Identity(result)] = output
    for emitted in g.nodes:
        emitted.inputs = [names.get(name, name) for name in emitted.inputs]
        emitted.outputs = [names.get(name, name) for name in emitted.outputs]
        if node.outputs[0] in emitted.outputs:
            emitted.name = node.name
    read, needed = set(node.outputs), []
    for emitted in reversed(g.nodes):
        if not read.isdisjoint(emitted.outputs):
            needed.append(emitted)
            read.update(emitted.inputs)
    graph.nodes += reversed(needed)
    graph.initializers += [tensor for name, tensor in g.constants.items() if name in read]


def _apply_rule(
    node: Node, types: dict[str, ValueType], opset: int, fresh_name: Callable[[str], str]
) -> tuple[Emitter, list[str]]:
    operation = node.operation
    schema = find_schema(operation.domain, operation.op_type, operation.since_version)
    if operation.label not in RULES or schema is None:
        raise NotExpressibleError("there is no rule for it")
    for fault in schema_faults(schema, operation, signature_of(node, types)):
        raise NotExpressibleError(f"it {fault}")
    node.operation = with_defaults(operation, schema)
    g = Emitter(node, types, opset, fresh_name)
    rule = RULES[operation.label]
    result = rule(g, *_arguments(rule, node.inputs, schema))
    for attribute in operation.attributes:
        # Names that start with two underscores are the runtime's notes to itself.
        name = attribute.name
        if not (name in g.considered or is_default(attribute, schema) or name.startswith("__")):
            raise NotExpressibleError(f"there is no rule for its attribute {quote(name)}")
    results = [result] if isinstance(result, str) else list(result)
    for index in range(len(node.outputs)):
        if g.wants(index) and not (index < len(results) and results[index]):
            raise NotExpressibleError(f"there is no rule for its output {index}")
    return g, results


def _arguments(rule: Rule, inputs: Sequence[str], schema: Schema) -> list[str]:
    """One input for each parameter of the rule. Those behind must be omitted."""
    padded = [*inputs, *[""] * (len(schema.inputs) - len(inputs))]
    count = _input_count(rule) or len(padded)
    for name, parameter in zip(padded[count:], schema.inputs[count:], strict=False):
        if name:
            raise NotExpressibleError(f"there is no rule for its input {quote(parameter.name)}")
    return padded[:count]


@cache
def _input_count(rule: Rule) -> int | None:
    """None for a rule that takes any number."""
    found = inspect.getfullargspec(rule)
    return None if found.varargs else len(found.args) - 1
