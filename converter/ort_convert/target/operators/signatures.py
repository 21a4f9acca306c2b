"""Check a node against its schema, and find the releases that have a kernel for it."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from ort_convert.errors import quote
from ort_convert.graph.model import Node, Operation, TypeArguments, kind_name
from ort_convert.graph.value_types import ValueType, type_name
from ort_convert.target.operators.catalogue import (
    SINGLE,
    Kernel,
    Parameter,
    Schema,
    arm_kernels,
    find_schema,
    operator_version,
)
from ort_convert.target.operators.minimal_builds import with_tensors_as_lists
from ort_convert.target.operators.releases import NEWEST_RELEASE, NO_RELEASES, Releases

UNTYPED = "?"  # Stands for the type of an output that is yet to be inferred.
HALF = "tensor(float16)"


class Signature(NamedTuple):
    """The names of a node's input and output types, with "" where one is omitted."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __str__(self) -> str:
        return f"{_short(self.inputs)} -> {_short(self.outputs)}"

    def widened(self) -> "Signature":
        """The same signature with float32 in place of float16."""
        inputs, outputs = (tuple("tensor(float)" if t == HALF else t for t in s) for s in self)
        return Signature(inputs, outputs)


def _short(names: tuple[str, ...]) -> str:
    short = [name[7:-1] if name.startswith("tensor(") else name for name in names if name]
    return f"({', '.join(short[:12])}{', ...' * (len(short) > 12)})"


def type_names(types: Sequence[ValueType | None]) -> tuple[str, ...]:
    return tuple([type_name(found) if found else "" for found in types])


def signature_of(node: Node, types: dict[str, ValueType]) -> Signature:
    inputs, outputs = ([types.get(name) for name in side] for side in (node.inputs, node.outputs))
    return Signature(type_names(inputs), type_names(outputs))


def parameter_at(parameters: list[Parameter], index: int) -> Parameter:
    return parameters[min(index, len(parameters) - 1)]


def schema_faults(schema: Schema, operation: Operation, signature: Signature) -> Iterator[str]:
    """Every way in which a node breaks its schema."""
    yield from _attribute_faults(schema, operation)
    bound: dict[str, str] = {}
    sides = (
        ("input", signature.inputs, schema.inputs, schema.input_arity),
        ("output", signature.outputs, schema.outputs, schema.output_arity),
    )
    for side, actual, parameters, (fewest, most) in sides:
        if not fewest <= len(actual) <= most:
            span = f"at least {fewest}" if len(actual) < fewest else f"at most {most}"
            yield f"takes {span} {side}{'s' * (not span.endswith(' 1'))}, not {len(actual)}"
            continue
        for index, name in enumerate(actual):
            parameter = parameter_at(parameters, index)
            if not name:
                if parameter.option == SINGLE:
                    yield f"needs {side} {index} ({parameter.name})"
            elif name == UNTYPED:
                continue
            elif name not in schema.allowed_types(parameter):
                yield f"does not take the type {name} for {side} {index} ({parameter.name})"
            elif parameter.is_homogeneous and bound.setdefault(parameter.type, name) != name:
                yield (
                    f"needs the type {bound[parameter.type]} for {side} {index} "
                    f"({parameter.name}) to match its other inputs, not {name}"
                )


def _attribute_faults(schema: Schema, operation: Operation) -> Iterator[str]:
    given = set()
    for attribute in operation.attributes:
        name = attribute.name
        if name in given:
            yield f"has the attribute {quote(name)} twice"
        given.add(name)
        if name not in schema.attributes:
            if not (schema.takes_any_attribute or name.startswith("__")):
                yield f"has no attribute {quote(name)}"
        elif attribute.kind != schema.attributes[name].kind:
            expected, found = kind_name(schema.attributes[name].kind), kind_name(attribute.kind)
            yield f"needs {expected} for the attribute {quote(name)}, not {found}"
    for name, rule in schema.attributes.items():
        if rule.is_required and name not in given:
            yield f"needs the attribute {quote(name)}"


def with_defaults(operation: Operation, schema: Schema) -> Operation:
    given = {attribute.name for attribute in operation.attributes}
    attributes = [*operation.attributes, *(a for a in schema.defaults if a.name not in given)]
    return Operation(operation.op_type, attributes, operation.domain, schema.since_version)


def as_stored(operation: Operation, schema: Schema) -> Operation:
    """The operation with its defaults, since a minimal build has no schema to ask.

    A default that the operator gained later stays out: older releases refuse the attribute, and
    newer kernels do without it.
    """
    complete = with_defaults(with_tensors_as_lists(operation), schema)
    late = _late_defaults(schema)
    kept = [a for a in complete.attributes if late.get(a.name) != (a.kind, a.value)]
    return complete.with_attributes(kept)


@cache
def _late_defaults(schema: Schema) -> dict[str, tuple[int, object]]:
    """Find the defaults that some release with a kernel for the operator does not know.

    Releases without a kernel do not count: a kernel may insist on an attribute as old as itself.
    """
    forms, kernels = operator_version(schema.domain, schema.name, schema.since_version)
    runnable = [f for f in forms if any(f.releases & kernel.releases for kernel in kernels)]
    return {
        default.name: (default.kind, default.value)
        for form in forms
        for default in form.defaults
        if not all(default.name in other.attributes for other in (schema, *runnable))
    }


@cache
def resolver_entry(schema: Schema) -> TypeArguments:
    """The kernel type resolver's entry, with the constraints that later kernels ask for too."""
    newest = find_schema(schema.domain, schema.name, schema.since_version, NEWEST_RELEASE)
    return (newest or schema).type_arguments | schema.type_arguments


def kernel_releases(
    operation: Operation, signature: Signature, entry: TypeArguments, on_arm: bool = False
) -> Releases:
    """The releases that accept the node as it is written and have a CPU kernel for its types."""
    version = operator_version(operation.domain, operation.op_type, operation.since_version)
    matching = accepting = NO_RELEASES
    added = arm_kernels().get(operation.identifier, []) if on_arm else []
    for kernel in version.kernels + added:
        if matches(kernel, signature, entry):
            matching |= kernel.releases
    for schema in version.schemas:
        is_candidate = schema.releases & matching and not schema.is_deprecated
        if is_candidate and not any(schema_faults(schema, operation, signature)):
            accepting |= schema.releases
    return matching & accepting


def matches(kernel: Kernel, signature: Signature, entry: TypeArguments) -> bool:
    """The runtime's MatchKernelDefTypes: a constraint is tried on the first value that it has."""
    for constraint, allowed in kernel.types.items():
        if constraint not in entry:
            return False
        for is_output, index in entry[constraint]:
            side = signature.outputs if is_output else signature.inputs
            if index < len(side) and side[index]:
                if side[index] not in allowed:
                    return False
                break
    return True
