"""What is in a model, found without reading its weights."""

from collections import Counter
from dataclasses import dataclass, field, replace

from ort_convert.analysis.validation import Findings, check_onnx, check_ort
from ort_convert.checks.target import Target
from ort_convert.errors import ConvertError, InvalidModelError
from ort_convert.graph.elements import STRING, element_name
from ort_convert.graph.model import TEXT_ERRORS, Graph, OnnxModel, OrtModel, Tensor
from ort_convert.graph.value_types import Dimension, shape_of, type_name
from ort_convert.graph.walk import all_graphs, attribute_tensors, placed_graphs
from ort_convert.onnx_format.numbers import Varints
from ort_convert.ort_format.builder import LARGE_ALIGNMENT, LARGE_PAYLOAD
from ort_convert.storage.formats import identify
from ort_convert.storage.onnx_file import read_onnx
from ort_convert.storage.ort_file import read_ort
from ort_convert.streams.payloads import FileRange, Unavailable, length_of
from ort_convert.streams.source import SideFile, Source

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
class TensorSize:
    name: str
    type: str
    shape: tuple[int, ...]
    byte_count: int


@dataclass(frozen=True)
class Subgraph:
    owner: str
    """The node and the attribute that hold it."""
    depth: int
    node_count: int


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


def summarize(source: Source) -> Summary:
    findings, kind = Findings(), None
    try:
        kind = identify(source)
        if kind == "ort":
            file = read_ort(source)
            summary = _describe(file.model, source.size, source.size - file.plain_length)
            check_ort(source, file, Target(), findings)
        else:
            model, source_map = read_onnx(source)
            summary = _describe(model, source.size, 0)
            check_onnx(model, source_map, Target(), findings)
    except ConvertError as error:
        return Summary(byte_count=source.size, format=kind, proto_parse_error=str(error))
    # What we cannot convert may still be sound.
    unsound = next(
        (error for error in findings.errors if isinstance(error, InvalidModelError)), None
    )
    return replace(
        summary,
        format=kind,
        parse_ok=unsound is None,
        parse_error=str(unsound) if unsound else None,
        oldest_runtime=findings.oldest_runtime,
    )


def _describe(model: OnnxModel | OrtModel, size: int, supplement_size: int) -> Summary:
    graph = model.graph
    graphs = all_graphs(graph)
    functions = model.functions if isinstance(model, OnnxModel) else {}
    tensors = _stored_tensors([*graphs, *(function.body for function in functions.values())])
    weights: Counter[str] = Counter()
    for tensor in tensors:
        weights[element_name(tensor.element)] += _size(tensor)
    external = sum(_size(tensor) for tensor in tensors if _is_external(tensor))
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
            TensorSize(tensor.name, element_name(tensor.element), tensor.dims, _size(tensor))
            for tensor in sorted(tensors, key=lambda t: (-_size(t), t.name))[:LARGEST_TENSORS]
        ),
        subgraphs=tuple(
            Subgraph(place, depth, len(inner.nodes))
            for inner, place, depth in placed_graphs(graph)
            if depth
        ),
    )
    if isinstance(model, OrtModel):
        return replace(summary, format_version=model.format_version, alignment=_alignment(tensors))
    return replace(
        summary,
        training_info_count=model.training_info_count,
        functions_count=len(functions),
        graph_name=graph.name,
        value_info_count=summary.value_info_count + len(model.graph.annotations),
    )


def _value(graph: Graph, name: str) -> Value:
    found = graph.types.get(name)
    return Value(name, found and type_name(found), shape_of(found))


def _stored_tensors(graphs: list[Graph]) -> list[Tensor]:
    """Every tensor that takes room in the file: those that share their bytes count once."""
    found: list[Tensor] = []
    for graph in graphs:
        found += graph.initializers
        found += [
            part for sparse in graph.sparse_initializers for part in (sparse.values, sparse.indices)
        ]
        for node in graph.nodes:
            name = node.outputs[0] if node.outputs else ""
            found += [t._replace(name=t.name or name) for t in attribute_tensors(node.operation)]
    shared: dict[object, Tensor] = {
        t.payload: t for t in reversed(found) if isinstance(t.payload, FileRange)
    }
    return [t for t in found if shared.get(t.payload, t) is t]


def _size(tensor: Tensor) -> int:
    if tensor.element == STRING:
        return sum(len(text.encode("utf-8", TEXT_ERRORS)) for text in tensor.strings)
    payload = tensor.payload
    return payload.encoded.length if isinstance(payload, Varints) else length_of(payload)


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
