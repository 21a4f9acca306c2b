"""The root of the file: the model, its description and the kernel type resolver."""

from ort_convert.errors import UnsupportedModelError, quote
from ort_convert.formats.ort.builder import Builder, Flatbuffer, Ref
from ort_convert.formats.ort.graphs import load_graph, save_graph
from ort_convert.formats.ort.reader import Table, damaged, required
from ort_convert.graph.model import Argument, OrtModel, Resolver, TypeArguments, canonical_domain

IDENTIFIER = b"ORTM"
OLDEST_MOBILE_VERSION = 5  # The first with a resolver, and the oldest that minimal builds load.
FLOAT8_VERSION = 6
NEWEST_VERSION = 6
UNSET_MODEL_VERSION = 2**63 - 1  # Releases 1.12 to 1.15 store this if the model has no version.
OPERATOR_ENTRY, CONSTRAINT_ENTRY = "OpIdKernelTypeStrArgsEntry", "KernelTypeStrArgsEntry"
TEXT_FIELDS = ("producer_name", "producer_version", "domain", "doc_string", "graph_doc_string")


def build_file(model: OrtModel) -> Flatbuffer:
    builder = Builder()
    return builder.finish(save_session(builder, model), IDENTIFIER)


def save_session(builder: Builder, model: OrtModel) -> Ref:
    return builder.table(
        "InferenceSession",
        ort_version=builder.string(str(model.format_version)),
        model=save_model(builder, model),
        kernel_type_str_resolver=save_resolver(builder, model.resolver),
    )


def load_session(table: Table) -> OrtModel:
    label = required(table.text("ort_version"), "format version")
    if label not in map(str, range(1, NEWEST_VERSION + 1)):
        raise UnsupportedModelError(
            f"the ORT format version is {quote(label)}, and versions 1 to {NEWEST_VERSION} are "
            "known. Upgrade ort-convert."
        )
    model = required(table.child("model", "Model", load_model), "model")
    model.format_version = int(label)
    if model.format_version >= OLDEST_MOBILE_VERSION:
        resolver = table.child("kernel_type_str_resolver", "KernelTypeStrResolver", load_resolver)
        model.resolver = resolver or {}
    return model


def save_model(builder: Builder, model: OrtModel) -> Ref:
    # The default domain is written as "", not left out: the runtime refuses a null domain.
    opsets = [
        builder.table("OperatorSetId", domain=builder.string(domain), version=version)
        for domain, version in model.opsets.items()
    ]
    metadata = [
        builder.table("StringStringEntry", key=builder.string(key), value=builder.string(value))
        for key, value in model.metadata
    ]
    return builder.table(
        "Model",
        ir_version=model.ir_version,
        opset_import=builder.vector(opsets),
        model_version=model.model_version,
        graph=save_graph(builder, model.graph),
        metadata_props=builder.vector(metadata) if metadata else None,
        **{field: builder.optional_string(getattr(model, field)) for field in TEXT_FIELDS},
    )


def load_model(table: Table) -> OrtModel:
    opsets = required(table.children("opset_import", "OperatorSetId", _load_opset), "opset imports")
    graph = required(table.child("graph", "Graph", load_graph), "graph")
    model = OrtModel(graph, dict(opsets), table.scalar("ir_version"))
    for field in TEXT_FIELDS:
        setattr(model, field, table.text(field) or "")
    version = table.scalar("model_version")
    model.model_version = 0 if version == UNSET_MODEL_VERSION else version
    model.metadata = table.children("metadata_props", "StringStringEntry", _load_entry) or []
    return model


def _load_opset(table: Table) -> tuple[str, int]:
    domain = required(table.text("domain"), "domain of an opset import")
    return canonical_domain(domain), table.scalar("version")


def _load_entry(table: Table) -> tuple[str, str]:
    return table.text("key") or "", table.text("value") or ""


def save_resolver(builder: Builder, resolver: Resolver) -> Ref:
    entries = []
    for identifier, constraints in sorted(resolver.items()):
        keyed = [(name, tuple(arguments)) for name, arguments in sorted(constraints.items())]
        vector = builder.vector(builder.shared(_save_constraint, keyed))
        op_id = builder.string(identifier)
        entries.append(builder.table(OPERATOR_ENTRY, op_id=op_id, kernel_type_str_args=vector))
    return builder.table("KernelTypeStrResolver", op_kernel_type_str_args=builder.vector(entries))


def load_resolver(table: Table) -> Resolver:
    entries = table.children("op_kernel_type_str_args", OPERATOR_ENTRY, _load_operator)
    resolver = dict(required(entries, "entries of the kernel type resolver"))
    if len(resolver) < len(entries or []):
        raise damaged("the kernel type resolver lists an operator twice")
    return resolver


def _load_operator(table: Table) -> tuple[str, TypeArguments]:
    identifier = required(table.text("op_id"), "operator of a resolver entry")
    constraints = table.children("kernel_type_str_args", CONSTRAINT_ENTRY, _load_constraint)
    return identifier, dict(required(constraints, f"constraints of {quote(identifier)}"))


def _save_constraint(builder: Builder, constraint: tuple[str, tuple[Argument, ...]]) -> Ref:
    name, arguments = constraint
    vector = builder.vector(builder.shared(_save_argument, arguments))
    return builder.table(CONSTRAINT_ENTRY, kernel_type_str=builder.string(name), args=vector)


def _load_constraint(table: Table) -> tuple[str, list[Argument]]:
    name = required(table.text("kernel_type_str"), "name of a type constraint")
    arguments = table.children("args", "ArgTypeAndIndex", _load_argument)
    return name, required(arguments, f"arguments of the type constraint {quote(name)}")


def _save_argument(builder: Builder, argument: Argument) -> Ref:
    return builder.table("ArgTypeAndIndex", arg_type=argument.is_output, index=argument.position)


def _load_argument(table: Table) -> Argument:
    return Argument(is_output=table.scalar("arg_type"), position=table.scalar("index"))
