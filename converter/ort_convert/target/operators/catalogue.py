"""The schemas and CPU kernels of each runtime release, as scripts/generate/catalogue.py found them.

An operator's line of the catalogue is decoded when a model first uses it.
"""

import json
from collections.abc import Sequence
from functools import cache, cached_property, reduce
from operator import or_
from typing import Any, NamedTuple

import onnx

from ort_convert.errors import UnsupportedModelError
from ort_convert.formats.onnx.read_model import read_attribute
from ort_convert.graph.model import Argument, Attribute, Operation, TypeArguments
from ort_convert.target.operators.releases import (
    CATALOGUE,
    HEADER,
    NEWEST_RELEASE,
    NO_RELEASES,
    Releases,
)

_header, *_lines = CATALOGUE.read_bytes().splitlines()
_OPERATORS = dict(line.split(b"\t") for line in _lines)

RUNTIME_DOMAINS = frozenset(HEADER["opsets"])
STANDARD_DOMAINS = frozenset({"", "ai.onnx.ml"})
OnnxSchema = Any  # onnx.defs.OpSchema, whose type stubs lack its functions and enum values.
SINGLE = 0  # The `option` of a parameter that is neither optional nor variadic.


def newest_opset(domain: str, release: Releases) -> int:
    version: int = HEADER["opsets"][domain][release.bit_length() - 1]
    return version


def releases_with_opset(domain: str, version: int) -> Releases:
    newest_opsets = enumerate(HEADER["opsets"][domain])
    return Releases(sum(1 << position for position, last in newest_opsets if version <= last))


def releases_with_element(name: str) -> Releases:
    return Releases(HEADER["elements"].get(name, 0))


class Parameter(NamedTuple):
    name: str
    type: str  # The name of a type constraint, or a type.
    option: int
    is_homogeneous: bool


class AttributeRule(NamedTuple):
    kind: int
    is_required: bool
    encoded_default: str  # An AttributeProto in hex, or "".


class Kernel(NamedTuple):
    releases: Releases
    types: dict[str, frozenset[str]]


class Schema:
    """One version of an operator. The runtime changes its own without a new version number."""

    def __init__(
        self, key: tuple[str, str, int], releases: Releases, facts: dict[str, Any]
    ) -> None:
        self.domain, self.name, self.since_version = key
        self.releases = releases
        self.is_deprecated: bool = facts["deprecated"]
        self.takes_any_attribute: bool = facts["open"]
        self.inputs = [Parameter(*parameter) for parameter in facts["inputs"]]
        self.outputs = [Parameter(*parameter) for parameter in facts["outputs"]]
        # An arity is the fewest and the most values that a node may have.
        self.input_arity, self.output_arity = facts["arity"][:2], facts["arity"][2:]
        self.types: dict[str, frozenset[str]] = facts["types"]
        self.attributes: dict[str, AttributeRule] = {
            name: AttributeRule(*rule) for name, rule in facts["attributes"].items()
        }

    @cached_property
    def defaults(self) -> list[Attribute]:
        encoded = (rule.encoded_default for rule in self.attributes.values())
        return [_read_default(bytes.fromhex(default)) for default in encoded if default]

    @cached_property
    def type_arguments(self) -> TypeArguments:
        """Map each type constraint to its parameters. One without a constraint gets its own key."""
        arguments: TypeArguments = {}
        for side, parameters in enumerate((self.inputs, self.outputs)):
            for index, parameter in enumerate(parameters):
                key = parameter.type if parameter.type in self.types else parameter.name
                arguments.setdefault(key, []).append(Argument(is_output=side, position=index))
        return arguments

    @cached_property
    def standard(self) -> OnnxSchema | None:
        """onnx's own schema, which can infer shapes. The runtime's operators have none."""
        found = _onnx_schema(self.domain, self.name, self.since_version)
        return found if found and found.since_version == self.since_version else None

    def allowed_types(self, parameter: Parameter) -> frozenset[str]:
        return self.types.get(parameter.type) or frozenset({parameter.type})

    def input_arg_counts(self, count: int) -> tuple[int, ...]:
        formal = len(self.inputs)
        leading = tuple(int(index < count) for index in range(formal - 1))
        return (*leading, max(0, count - formal + 1)) if formal else ()


class OperatorVersion(NamedTuple):
    schemas: list[Schema]  # The oldest comes first.
    kernels: list[Kernel]


_read_default = cache(read_attribute)  # Equal defaults are one object, and so are written once.


@cache
def _type_set(number: int) -> frozenset[str]:
    return frozenset(HEADER["type_sets"][number].split())


def _type_sets(numbers: dict[str, int]) -> dict[str, frozenset[str]]:
    return {name: _type_set(number) for name, number in numbers.items()}


@cache
def _rows(domain: str, name: str) -> dict[int, list[Any]]:
    line = _OPERATORS.get(f"{domain}:{name}".encode(errors="replace"), b"[]")
    return {since: row for since, *row in json.loads(line)}


@cache
def operator_version(domain: str, name: str, since_version: int) -> OperatorVersion:
    schemas, kernels, _ = _rows(domain, name).get(since_version, ((), (), ()))
    key = (domain, name, since_version)
    return OperatorVersion(
        [
            Schema(key, Releases(mask), facts | {"types": _type_sets(facts["types"])})
            for mask, facts in schemas
        ],
        [Kernel(Releases(mask), _type_sets(types)) for mask, types in kernels],
    )


def releases_with_kernel(operation: Operation) -> Releases:
    """The releases that have a kernel for the operation, whatever its types."""
    version = operator_version(operation.domain, operation.op_type, operation.since_version)
    return reduce(or_, (kernel.releases for kernel in version.kernels), NO_RELEASES)


@cache
def arm_kernels() -> dict[str, list[Kernel]]:
    """The kernels that the aarch64 wheels have and x86 lacks, by `Operation.identifier`."""
    kernels: dict[str, list[Kernel]] = {}
    for line in CATALOGUE.with_name("arm_kernels.txt").read_text("ascii").splitlines():
        identifier, mask, constraints = line.split("\t")
        types = {name: frozenset(names.split()) for name, names in json.loads(constraints).items()}
        kernels.setdefault(identifier, []).append(Kernel(Releases(int(mask)), types))
    return kernels


@cache
def find_schema(
    domain: str, name: str, opset: int, release: Releases = NEWEST_RELEASE
) -> Schema | None:
    """The schema that an opset selects: the release's, else the newest release's, else onnx's."""
    since = max((version for version in _rows(domain, name) if version <= opset), default=0)
    if not since or opset > newest_opset(domain, NEWEST_RELEASE):
        standard = _onnx_schema(domain, name, opset)
        if standard and standard.since_version > since:
            return _describe(standard)
    schemas = operator_version(domain, name, since).schemas
    newest = max(schemas, key=lambda schema: schema.releases, default=None)
    return next((schema for schema in schemas if schema.releases & release), newest)


def check_onnx_knows(domain: str, opset: int) -> None:
    """Types, shapes and function bodies of standard operators come from the installed onnx."""
    known = onnx.defs.onnx_ml_opset_version() if domain else onnx.defs.onnx_opset_version()
    if domain in STANDARD_DOMAINS and known < opset <= newest_opset(domain, NEWEST_RELEASE):
        raise UnsupportedModelError(
            f"the model uses opset {opset} of {domain or 'ai.onnx'}, and the installed onnx "
            f"{onnx.__version__} ends at {known}. Upgrade it: `pip install --upgrade onnx`."
        )


def kernel_span(domain: str, name: str, since_version: int) -> Sequence[int]:
    """The first and the last opset that the newest release's kernel for this version serves."""
    row = _rows(domain, name).get(since_version)
    return row[2] if row else (since_version, since_version)


def _onnx_schema(domain: str, name: str, opset: int) -> OnnxSchema | None:
    if not (name.isascii() and domain.isascii() and 0 < opset < 2**31):
        return None
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None


def _describe(schema: OnnxSchema) -> Schema:
    """Make a schema for an operator that onnx has and no runtime release does."""
    inputs, outputs = (
        [(p.name, p.type_str, p.option.value, p.is_homogeneous) for p in parameters]
        for parameters in (schema.inputs, schema.outputs)
    )
    facts = {
        "deprecated": schema.deprecated,
        "open": False,
        "inputs": inputs,
        "outputs": outputs,
        "arity": [schema.min_input, schema.max_input, schema.min_output, schema.max_output],
        "types": {
            c.type_param_str: frozenset(c.allowed_type_strs) for c in schema.type_constraints
        },
        "attributes": {
            name: (a.type.value, a.required, a.default_value.SerializeToString().hex())
            for name, a in sorted(schema.attributes.items())
        },
    }
    return Schema((schema.domain, schema.name, schema.since_version), NO_RELEASES, facts)
