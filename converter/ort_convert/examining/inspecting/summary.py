"""What is in a model, found without reading its weights."""

from collections import Counter
from dataclasses import dataclass, field, replace

from ort_convert.errors import ConvertError, InvalidModelError, UnsupportedModelError
from ort_convert.examining.inspecting.peak import Memory, estimate_memory
from ort_convert.examining.inspecting.stored_weights import TensorSize, stored_size, stored_weights
from ort_convert.examining.inspecting.validation import (
    Diagnosis,
    check_draft,
    check_ort,
    refuse_sizes,
)
from ort_convert.formats.ort.builder import LARGE_ALIGNMENT, LARGE_PAYLOAD
from ort_convert.formats.storage.formats import identify
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.formats.storage.ort_file import read_ort
from ort_convert.graph.elements import element_name
from ort_convert.graph.model import Graph, Model, OnnxModel, OrtModel, Tensor
from ort_convert.graph.streams.payloads import FileRange, Unavailable
from ort_convert.graph.streams.source import SideFile, Source
from ort_convert.graph.value_types import NO_SIZING, Dimension, Sizing, shape_of, type_name
from ort_convert.graph.walk import all_graphs, placed_graphs
from ort_convert.passes.lowering import legalize, resolve
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.stages import drafted, lower
from ort_convert.results import ProviderEstimate
from ort_convert.target.operators.multiply_adds import MultiplyAdds, count_work
from ort_convert.target.providers.estimate import estimate
from ort_convert.target.target import Target

LARGEST_TENSORS = 10


@dataclass(frozen=True)
class Value:
    name: str
    type: str | None
    shape: tuple[Dimension, ...] | None


@dataclass(frozen=True)
class Opset:
    domain: str
    version: int


@dataclass(frozen=True)
class Subgraph:
    owner: str
    """The node and the attribute that hold it."""
    depth: int
    node_count: int


@dataclass(frozen=True)
class OperatorCost:
    op_type: str
    byte_count: int
    multiply_adds: int


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What `inspect` finds. docs/inspecting.md describes each field."""

    byte_count: int
    format: str | None = None
    parse_ok: bool = False
    proto_parse_error: str | None = None
    parse_error: str | None = None
    ir_version: int | None = None
    producer_name: str | None = None
    producer_version: str | None = None
    domain: str | None = None
    model_version: int | None = None
    model_doc_string: str | None = None
    opset_import: tuple[Opset, ...] = ()
    model_metadata_props: dict[str, str] = field(default_factory=dict)
    training_info_count: int = 0
    functions_count: int = 0
    graph_name: str | None = None
    raw_node_count: int = 0
    graph_node_count: int = 0
    initializer_count: int = 0
    sparse_initializer_count: int = 0
    value_info_count: int = 0
    graph_input_count: int = 0
    graph_output_count: int = 0
    external_initializer_count: int = 0
    op_type_counts: dict[str, int] = field(default_factory=dict)
    graph_inputs: tuple[Value, ...] = ()
    graph_outputs: tuple[Value, ...] = ()
    weight_bytes: dict[str, int] = field(default_factory=dict)
    external_bytes: int = 0
    graph_bytes: int = 0
    supplement_bytes: int = 0
    largest_tensors: tuple[TensorSize, ...] = ()
    format_version: int | None = None
    alignment: int | None = None
    subgraphs: tuple[Subgraph, ...] = ()
    oldest_runtime: str | None = None
    multiply_adds: int = 0
    multiply_adds_exact: bool = False
    operator_costs: tuple[OperatorCost, ...] = ()
    memory: Memory | None = None
    provider: ProviderEstimate | None = None
    provider_error: str | None = None


def summarize(source: Source, options: Options) -> Summary:
    sizing, provider = options.sizing, options.target().provider
    diagnosis, kind = Diagnosis(), None
    model: OnnxModel | OrtModel
    try:
        kind = identify(source)
        if kind == "ort":
            refuse_sizes(sizing if provider else NO_SIZING)
            file = read_ort(source)
            model = file.model
            summary, stored = _describe(model, source.size, source.size - file.bare_length)
            check_ort(source, file, Target(), diagnosis, reads_weights=False)
            work = count_work(model.graph)
        else:
            model, source_map = read_onnx(source)
            summary, stored = _describe(model, source.size, 0)
            work = _check_and_count(model, diagnosis, sizing)
            diagnosis.errors += source_map.external_errors
    except ConvertError as error:
        if sizing and type(error) is ConvertError:  # Wrong sizes are the caller's fault.
            raise
        return Summary(byte_count=source.size, format=kind, proto_parse_error=str(error))
    if sizing and (wrong_sizes := [e for e in diagnosis.errors if type(e) is ConvertError]):
        raise wrong_sizes[0]
    # A model that we cannot convert may still be sound.
    unsound = next((e for e in diagnosis.errors if isinstance(e, InvalidModelError)), None)
    summary = replace(
        summary,
        format=kind,
        parse_ok=unsound is None,
        parse_error=str(unsound) if unsound else None,
        oldest_runtime=diagnosis.oldest_runtime,
        multiply_adds=sum(work.by_node.values()),
        multiply_adds_exact=work.is_exact and unsound is None,
        operator_costs=_costs(stored, work),
    )
    if unsound:
        return replace(summary, provider_error=provider and str(unsound))
    if not (provider or sizing or options.is_level_named or kind == "ort"):
        return summary  # Optimising takes time, and reads weights.
    try:  # The model's sizes are fixed by now, so the names in `dims` need not match again.
        written = as_written(model, options._replace(shares_sizes=True))
        taken = provider and estimate(written, provider, options.target().release)
    except ConvertError as error:
        return replace(summary, provider_error=provider and str(error))
    memory = estimate_memory(written, sizing if kind == "ort" else NO_SIZING)
    return replace(summary, provider=taken, memory=memory)


def read_either(source: Source) -> Model:
    return read_ort(source).model if identify(source) == "ort" else read_onnx(source).model


def _check_and_count(model: OnnxModel, diagnosis: Diagnosis, sizing: Sizing) -> MultiplyAdds:
    """Run the checks of `to-ort`, and count the work as soon as the graph is typed."""
    draft = resolve(model, Target(), diagnosis.errors.append, sizing)
    work = count_work(draft.model.graph)
    is_whole = not diagnosis.errors  # A node that cannot be typed is left out.
    check_draft(draft, Target(), diagnosis, Options(optimize=None))
    return MultiplyAdds(work.by_node, work.is_exact and is_whole)


def _costs(stored: list[tuple[Tensor, str]], work: MultiplyAdds) -> tuple[OperatorCost, ...]:
    weights: Counter[str] = Counter()
    products: Counter[str] = Counter()
    for tensor, op_type in stored:
        weights[op_type] += stored_size(tensor)
    for node, count in work.by_node.items():
        products[node.operation.op_type] += count
    names = sorted(weights + products, key=lambda name: (-products[name], -weights[name], name))
    return tuple(OperatorCost(name, weights[name], products[name]) for name in names)


def _describe(
    model: OnnxModel | OrtModel, size: int, supplement_size: int
) -> tuple[Summary, list[tuple[Tensor, str]]]:
    graph = model.graph
    graphs = all_graphs(graph)
    functions = model.functions if isinstance(model, OnnxModel) else {}
    stored = stored_weights([*graphs, *(function.body for function in functions.values())])
    tensors = [tensor for tensor, _ in stored]
    weights: Counter[str] = Counter()
    for tensor in tensors:
        weights[element_name(tensor.element)] += stored_size(tensor)
    external = sum(stored_size(tensor) for tensor in tensors if _is_external(tensor))
    operators = Counter(node.operation.op_type for inner in graphs for node in inner.nodes)
    summary = Summary(
        byte_count=size,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        model_doc_string=model.doc_string,
        opset_import=tuple(Opset(*opset) for opset in model.opsets.items()),
        model_metadata_props=dict(model.metadata),
        raw_node_count=len(graph.nodes),
        graph_node_count=operators.total(),
        initializer_count=len(graph.initializers),
        sparse_initializer_count=len(graph.sparse_initializers),
        value_info_count=len(graph.types.keys() - {*graph.inputs, *graph.outputs}),
        graph_input_count=len(graph.inputs),
        graph_output_count=len(graph.outputs),
        external_initializer_count=sum(map(_is_external, graph.initializers)),
        op_type_counts=dict(sorted(operators.items(), key=lambda item: (-item[1], item[0]))),
        graph_inputs=tuple(_value(graph, name) for name in graph.inputs),
        graph_outputs=tuple(_value(graph, name) for name in graph.outputs),
        weight_bytes=dict(weights.most_common()),
        external_bytes=external,
        graph_bytes=max(0, size - supplement_size - weights.total() + external),
        supplement_bytes=supplement_size,
        largest_tensors=tuple(
            TensorSize(tensor.name, element_name(tensor.element), tensor.dims, stored_size(tensor))
            for tensor in sorted(tensors, key=lambda t: (-stored_size(t), t.name))[:LARGEST_TENSORS]
        ),
        subgraphs=tuple(
            Subgraph(place, depth, len(inner.nodes))
            for inner, place, depth in placed_graphs(graph)
            if depth
        ),
    )
    if isinstance(model, OrtModel):
        alignment = _alignment(tensors)
        return replace(summary, format_version=model.format_version, alignment=alignment), stored
    return replace(
        summary,
        training_info_count=model.training_info_count,
        functions_count=len(functions),
        graph_name=graph.name,
        value_info_count=summary.value_info_count + len(model.graph.annotations),
    ), stored


def _value(graph: Graph, name: str) -> Value:
    found = graph.types.get(name)
    return Value(name, found and type_name(found), shape_of(found))


def _is_external(tensor: Tensor) -> bool:
    payload = tensor.payload
    is_in_side_file = isinstance(payload, FileRange) and isinstance(payload.file, SideFile)
    return is_in_side_file or isinstance(payload, Unavailable)


def _alignment(tensors: list[Tensor]) -> int:
    """The largest power of two, up to 64, at whose multiples all large payloads start."""
    bits = LARGE_ALIGNMENT
    for tensor in tensors:
        if isinstance(tensor.payload, FileRange) and tensor.payload.length >= LARGE_PAYLOAD:
            bits |= tensor.payload.offset
    return bits & -bits


def as_written(model: Model, options: Options) -> Model:
    """The model as `to-ort` would write it with these options."""
    if not isinstance(model, OnnxModel):
        return model
    try:
        return _lowered(model, options)
    except UnsupportedModelError:  # A provider may take what the CPU cannot run.
        return _lowered(model, options._replace(allow_unsupported=True, shares_sizes=True))


def _lowered(model: OnnxModel, options: Options) -> Model:
    if options.level or options.weights:
        return lower(model, options.target(), options).model
    # The plain graph is shown even with four-bit weights, which no file can hold.
    draft = drafted(model, options.target()._replace(repacks=True), options)
    legalize(draft, options.target())
    return draft.model
