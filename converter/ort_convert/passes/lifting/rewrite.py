"""Replace a node of the runtime's own with standard nodes, by the table in `rules`."""

import inspect
from collections.abc import Sequence

from ort_convert.errors import UnsupportedModelError, printable, quote
from ort_convert.graph.model import Node, Operation
from ort_convert.graph.walk import all_graphs, make_node_names_unique, node_place, subgraph_place
from ort_convert.passes.lifting.emitter import Lifter
from ort_convert.passes.lifting.rules import RULES, Rule
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.passes.rewriting.emitter import NotExpressibleError, is_default
from ort_convert.target.operators.catalogue import STANDARD_DOMAINS, Schema, find_schema
from ort_convert.target.operators.inference import is_stft_of_rank_two
from ort_convert.target.operators.signatures import schema_faults, signature_of, with_defaults
from ort_convert.target.operators.typed_node import TypedNode
from ort_convert.target.shapes.symbols import without_symbols

# The standard dropped these operators without an equivalent, but onnx.checker lets them pass.
TOLERATED = {"DynamicSlice", "GRUUnit", "GivenTensorFill"}


def needs_rewrite(operation: Operation, opset: int, portable: bool) -> bool:
    if operation.domain:
        return portable and operation.domain not in STANDARD_DOMAINS
    # The runtime adds operators to the default domain, where they make a model invalid.
    schema = find_schema("", operation.op_type, opset)
    return not (schema and schema.standard) and (portable or operation.op_type not in TOLERATED)


def rewrite_nodes(draft: Draft, portable: bool) -> None:
    """Replace what ONNX does not allow, and keep only the types that onnx cannot infer again."""
    graphs = all_graphs(draft.model.graph)
    stored = [graph.types for graph in graphs]
    for graph in graphs:
        # Nothing proves that two sizes of one name in the file are equal.
        graph.types = {name: without_symbols(found) for name, found in graph.types.items()}
    root = Editor(draft)
    _rewrite_graph(root, portable, "")
    root.finish()
    for graph, types in zip(graphs, stored, strict=True):
        foreign = (node for node in graph.nodes if node.operation.domain not in STANDARD_DOMAINS)
        typed = [*graph.inputs, *graph.outputs, *(name for n in foreign for name in n.outputs)]
        graph.types = {name: types[name] for name in typed if name in types}
        make_node_names_unique(graph.nodes)


def _rewrite_graph(graph: Editor, portable: bool, place: str) -> None:
    opset = graph.draft.model.opsets[""]
    for node in graph.nodes():
        operation = node.operation
        for attribute, inner in zip(operation.subgraphs, graph.subgraphs(node), strict=True):
            _rewrite_graph(inner, portable, subgraph_place(place, node, attribute))
        is_lax = is_stft_of_rank_two(TypedNode.of(operation, node.inputs[:1], graph.type))
        if not (is_lax or needs_rewrite(operation, opset, portable)):
            continue
        try:
            lift_node(graph, node)
        except NotExpressibleError as reason:
            remedy = "Leave out --portable to keep it" if operation.domain else "Keep the .ort file"
            raise UnsupportedModelError(
                f"{printable(operation.label)} cannot be written with standard operators: "
                f"{reason}. {remedy}, or convert from the original ONNX model.",
                node_place(place, node),
            ) from None


def lift_node(graph: Editor, node: Node) -> None:
    operation = node.operation
    schema = find_schema(operation.domain, operation.op_type, operation.since_version)
    if operation.label not in RULES or schema is None:
        raise NotExpressibleError("there is no rule for it")
    for fault in schema_faults(schema, operation, signature_of(node, graph.types)):
        raise NotExpressibleError(f"it {fault}")
    node.operation = with_defaults(operation, schema)
    g = Lifter(graph, node)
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
    g.replace(*results)


def _arguments(rule: Rule, inputs: Sequence[str], schema: Schema) -> list[str]:
    """Return one input for each parameter of the rule. Any further inputs must be omitted."""
    padded = [*inputs, *[""] * (len(schema.inputs) - len(inputs))]
    code = rule.__code__
    count = len(padded) if code.co_flags & inspect.CO_VARARGS else code.co_argcount - 1
    for name, parameter in zip(padded[count:], schema.inputs[count:], strict=False):
        if name:
            raise NotExpressibleError(f"there is no rule for its input {quote(parameter.name)}")
    return padded[:count]
