"""Read an ONNX file into a Model.

The reader follows the fields that can lead to a tensor and leaves the others to protobuf. Equal
bytes are read once: most nodes of a model differ in their names alone.
"""

from collections import defaultdict
from typing import Any

import onnx

from ort_convert.errors import InvalidModelError
from ort_convert.formats.onnx.field_numbers import (
    ATTRIBUTE,
    FUNCTION,
    GRAPH,
    MODEL,
    NODE,
    TRAINING,
    VALUE,
)
from ort_convert.formats.onnx.fields import (
    FIXED32,
    MAX_DEPTH,
    VARINT,
    Span,
    delimited,
    fields,
    read_varint,
    tag_of,
)
from ort_convert.formats.onnx.numbers import pack_floats, pack_ints, spell
from ort_convert.formats.onnx.protos import as_text, parse, read_type
from ort_convert.formats.onnx.read_tensors import FindSideFile, TensorReader
from ort_convert.formats.onnx.source_map import DataSite, SourceMap
from ort_convert.graph.model import (
    TEXT_ERRORS,
    Attribute,
    Function,
    FunctionKey,
    Graph,
    Kind,
    Node,
    OnnxGraph,
    OnnxModel,
    Operation,
    canonical_domain,
)
from ort_convert.graph.streams.payloads import FIXED, SIGNED_VARINT, Spelling
from ort_convert.graph.streams.source import Source

MODEL_GRAPH = delimited(MODEL.graph)
MODEL_TRAINING_INFO = delimited(MODEL.training_info)
MODEL_FUNCTION = delimited(MODEL.functions)
MODEL_DOC_STRING = delimited(MODEL.doc_string)
MODEL_METADATA = delimited(MODEL.metadata_props)
MODEL_PARTS = {MODEL_GRAPH, MODEL_TRAINING_INFO, MODEL_FUNCTION}
TRAINING_GRAPHS = {delimited(TRAINING.initialization), delimited(TRAINING.algorithm)}
FUNCTION_NODE = delimited(FUNCTION.node)
FUNCTION_DEFAULT = delimited(FUNCTION.attribute_proto)
GRAPH_NODE = delimited(GRAPH.node)
GRAPH_INITIALIZER = delimited(GRAPH.initializer)
GRAPH_SPARSE_INITIALIZER = delimited(GRAPH.sparse_initializer)
GRAPH_INPUT = delimited(GRAPH.input)
GRAPH_OUTPUT = delimited(GRAPH.output)
GRAPH_VALUE_INFO = delimited(GRAPH.value_info)
NODE_INPUT = delimited(NODE.input)
NODE_OUTPUT = delimited(NODE.output)
NODE_NAME = delimited(NODE.name)
NODE_ATTRIBUTE = delimited(NODE.attribute)
NODE_NAMES = {NODE_INPUT, NODE_OUTPUT, NODE_NAME}
VALUE_NAME = delimited(VALUE.name)
ATTRIBUTE_STRING = delimited(ATTRIBUTE.s)
ATTRIBUTE_TENSOR = delimited(ATTRIBUTE.t)
ATTRIBUTE_GRAPH = delimited(ATTRIBUTE.g)
ATTRIBUTE_STRINGS = delimited(ATTRIBUTE.strings)
ATTRIBUTE_TENSORS = delimited(ATTRIBUTE.tensors)
ATTRIBUTE_GRAPHS = delimited(ATTRIBUTE.graphs)
ATTRIBUTE_SPARSE = delimited(ATTRIBUTE.sparse_tensor)
ATTRIBUTE_SPARSES = delimited(ATTRIBUTE.sparse_tensors)
ATTRIBUTE_PARTS = {
    *(ATTRIBUTE_STRING, ATTRIBUTE_TENSOR, ATTRIBUTE_GRAPH, ATTRIBUTE_STRINGS, ATTRIBUTE_TENSORS),
    *(ATTRIBUTE_GRAPHS, ATTRIBUTE_SPARSE, ATTRIBUTE_SPARSES),
}
LIST_SPELLINGS = {
    Kind.FLOATS: Spelling(4, FIXED, tag=tag_of(ATTRIBUTE.floats, FIXED32)),
    Kind.INTS: Spelling(8, SIGNED_VARINT, tag=tag_of(ATTRIBUTE.ints, VARINT)),
}
LIST_TAGS = {spelling.tag for spelling in LIST_SPELLINGS.values()}

SMALL_ATTRIBUTE = 128  # Up to this many bytes, an attribute is graph rather than weights.
SMALL_NODE = 4096
MAX_GRAPH_DEPTH = MAX_DEPTH // 3  # A graph, a node and an attribute per level.


def read_model(source: Source, find_side_file: FindSideFile) -> tuple[OnnxModel, SourceMap]:
    reader = ModelReader(source, find_side_file)
    return reader.model(), reader.map


def read_function(data: bytes) -> Function:
    """Read the body that onnx gives for a standard operator."""
    _, function = ModelReader(Source.of_bytes(data), _no_side_file).function(Span(0, len(data)))
    return function


def read_attribute(data: bytes) -> Attribute:
    return ModelReader(Source.of_bytes(data), _no_side_file).attribute(Span(0, len(data)), 0)


def _no_side_file(location: str) -> Any:
    raise AssertionError("onnx's own functions and defaults have no external data")


class ModelReader(TensorReader):
    def __init__(self, source: Source, find_side_file: FindSideFile) -> None:
        super().__init__(source, find_side_file)
        self._attributes: dict[bytes, Attribute] = {}
        self._operations: dict[tuple[object, ...], Operation] = {}
        self._tails: dict[bytes, Operation] = {}  # By the bytes that follow a node's names.
        self._graph_doc_string = ""

    def model(self) -> OnnxModel:
        parts, rest = self._split([Span(0, self.source.size)], MODEL_PARTS)
        proto = parse(onnx.ModelProto, rest, 0)
        if not parts[MODEL_GRAPH]:
            raise InvalidModelError(
                "not an ONNX model, or a truncated one: it holds no graph. Check the path, or "
                "export the model again."
            )
        model = OnnxModel(self.graph(parts[MODEL_GRAPH], 0), _opsets(proto), proto.ir_version)
        model.producer_name = as_text(proto.producer_name)
        model.producer_version = as_text(proto.producer_version)
        model.domain = as_text(proto.domain)
        model.model_version = proto.model_version
        model.doc_string = as_text(proto.doc_string)
        model.graph_doc_string = self._graph_doc_string
        model.metadata = [(as_text(e.key), as_text(e.value)) for e in proto.metadata_props]
        self._locate_description()
        model.functions = dict(map(self.function, parts[MODEL_FUNCTION]))
        model.training_info_count = len(parts[MODEL_TRAINING_INFO])
        for span in parts[MODEL_TRAINING_INFO]:
            # Nothing runs these graphs, but their external data has to be found.
            graphs, rest = self._split([span], TRAINING_GRAPHS)
            parse(onnx.TrainingInfoProto, rest, span.start)
            for spans in graphs.values():
                self.graph(spans, 1)
        return model

    def _locate_description(self) -> None:
        """Metadata can hold a whole vocabulary, which the supplement must not repeat."""
        for tag, _, start, end in fields(self.source, [Span(0, self.source.size)]):
            if tag == MODEL_DOC_STRING:
                self.text(start, end)
            elif tag == MODEL_METADATA:
                for _, _, *span in fields(self.source, [Span(start, end)]):
                    self.text(*span)

    def function(self, span: Span) -> tuple[FunctionKey, Function]:
        parts, rest = self._split([span], {FUNCTION_NODE, FUNCTION_DEFAULT})
        proto = parse(onnx.FunctionProto, rest, span.start)
        nodes = [self.node(*at, index, 0) for index, at in enumerate(parts[FUNCTION_NODE])]
        body = Graph(nodes, list(map(as_text, proto.input)), list(map(as_text, proto.output)))
        defaults = [self.attribute(at, 0) for at in parts[FUNCTION_DEFAULT]]
        name = as_text(proto.name)
        key = (canonical_domain(as_text(proto.domain)), name, as_text(proto.overload))
        return key, Function(name, body, defaults, _opsets(proto))

    def graph(self, spans: list[Span], depth: int) -> OnnxGraph:
        if depth > MAX_GRAPH_DEPTH:
            raise InvalidModelError(
                f"subgraphs are nested more than {MAX_GRAPH_DEPTH} deep, beyond what protobuf "
                "reads. Flatten the model's control flow."
            )
        graph = OnnxGraph()
        annotations = graph.annotations = []
        nodes, rest = graph.nodes, []
        for tag, field, start, end in fields(self.source, spans):
            if tag == GRAPH_NODE:
                nodes.append(self.node(start, end, len(nodes), depth))
            elif tag == GRAPH_VALUE_INFO:
                annotations.append(self._value_info(start, end))
            elif tag == GRAPH_INITIALIZER:
                graph.initializers.append(self.tensor([Span(start, end)]))
            elif tag == GRAPH_SPARSE_INITIALIZER:
                graph.sparse_initializers.append(self.sparse_tensor([Span(start, end)]))
            elif tag in (GRAPH_INPUT, GRAPH_OUTPUT):
                value = self._value_info(start, end)
                name, value_type = as_text(value.name), read_type(value.type)
                (graph.inputs if tag == GRAPH_INPUT else graph.outputs).append(name)
                if value_type and (tag == GRAPH_INPUT or name not in graph.types):
                    graph.types[name] = value_type
            else:
                rest.append(self.source.read(field, end - field))
        proto = parse(onnx.GraphProto, b"".join(rest), spans[0].start)
        graph.name = as_text(proto.name)
        if depth == 0:
            self._graph_doc_string = as_text(proto.doc_string)
        return graph

    def node(self, start: int, end: int, index: int, depth: int) -> Node:
        """Read the leading names, then look for an earlier node with the same tail."""
        size = end - start
        data = self.source.read(start, size if size < SMALL_NODE else SMALL_NODE)
        inputs: list[str] = []
        outputs: list[str] = []
        name, at, last = "", 0, len(data) - 3
        offsets, strings = self.map.string_offsets, self.map.strings
        while at < last and (tag := data[at]) in NODE_NAMES:
            length, first = data[at + 1], at + 2
            if length > 127:
                if data[first] > 127:
                    break
                length, first = read_varint(data, at + 1)
            if first + length > len(data):
                break
            at = first + length
            text = data[first:at].decode("utf-8", TEXT_ERRORS)
            offsets.append(start + first)
            strings.append(text)
            if tag == NODE_INPUT:
                inputs.append(text)
            elif tag == NODE_OUTPUT:
                outputs.append(text)
            else:
                name = text
        tail = data[at:] if size < SMALL_NODE else None
        if tail and (operation := self._tails.get(tail)):
            return Node(operation, inputs, outputs, name, index)

        parts, rest = self._split([Span(start + at, end)], {*NODE_NAMES, NODE_ATTRIBUTE})
        has_names = not NODE_NAMES.isdisjoint(parts)
        is_small = all(b - a <= SMALL_ATTRIBUTE for a, b in parts[NODE_ATTRIBUTE])
        attributes = [self.attribute(span, depth) for span in parts[NODE_ATTRIBUTE]]
        operation = self._operation(parse(onnx.NodeProto, rest, start), attributes)
        if has_names:
            inputs += [self.text(*span) for span in parts[NODE_INPUT]]
            outputs += [self.text(*span) for span in parts[NODE_OUTPUT]]
            name = self.text(*parts[NODE_NAME][-1]) if parts[NODE_NAME] else name
        elif tail and is_small and not operation.subgraphs:
            self._tails[tail] = operation
        return Node(operation, inputs, outputs, name, index)

    def attribute(self, span: Span, depth: int) -> Attribute:
        start, end = span
        if end - start > SMALL_ATTRIBUTE:
            return self._read_attribute(span, depth, inline=False)
        data = self.source.read(start, end - start)
        attribute = self._attributes.get(data)
        if attribute is None:
            attribute = self._read_attribute(span, depth, inline=True)
            if attribute.kind != Kind.GRAPH:
                self._attributes[data] = attribute
        return attribute

    def _read_attribute(self, span: Span, depth: int, inline: bool) -> Attribute:
        parts, rest = self._split([span], ATTRIBUTE_PARTS, LIST_TAGS)
        proto = parse(onnx.AttributeProto, rest, span.start)
        kind: int = proto.type or _unstated_kind(proto, parts)
        value: Any = None
        if kind == Kind.FLOAT:
            value = proto.f
        elif kind == Kind.INT:
            value = proto.i
        elif kind == Kind.STRING:
            value = self.text(*parts[ATTRIBUTE_STRING][-1]) if parts[ATTRIBUTE_STRING] else ""
        elif kind in LIST_SPELLINGS:
            value = pack_ints(proto.ints[:]) if kind == Kind.INTS else pack_floats(proto.floats[:])
            if not inline:
                self._locate_list(value, LIST_SPELLINGS[kind], span)
        elif kind == Kind.STRINGS:
            value = [self.text(*at) for at in parts[ATTRIBUTE_STRINGS]]
        elif kind == Kind.TENSORS:
            value = [self.tensor([at], inline) for at in parts[ATTRIBUTE_TENSORS]]
        elif kind == Kind.TENSOR and parts[ATTRIBUTE_TENSOR]:
            value = self.tensor(parts[ATTRIBUTE_TENSOR], inline)
        elif kind == Kind.GRAPH and parts[ATTRIBUTE_GRAPH]:
            value = self.graph(parts[ATTRIBUTE_GRAPH], depth + 1)
        elif kind == Kind.SPARSE_TENSOR and parts[ATTRIBUTE_SPARSE]:
            value = self.sparse_tensor(parts[ATTRIBUTE_SPARSE], inline)
        # Doc strings stay behind: the plain file carries none below the model's own.
        return Attribute(as_text(proto.name), kind, value, "", as_text(proto.ref_attr_name))

    def _locate_list(self, elements: bytes, spelling: Spelling, span: Span) -> None:
        """Tree ensembles keep their weights in lists, so the supplement must not repeat those."""
        spelled = b"".join(spell(elements, spelling))
        found = self.source.read(span.start, span.length).find(spelled)
        if len(spelled) > SMALL_ATTRIBUTE // 2 and found >= 0:
            self.map.data.append(DataSite(span.start + found, len(spelled), elements, spelling))

    def _operation(self, proto: onnx.NodeProto, attributes: list[Attribute]) -> Operation:
        names = (proto.op_type, proto.domain, proto.overload)
        key = (*names, *attributes)
        if key not in self._operations:
            op_type, domain, overload = map(as_text, names)
            operation = Operation(op_type, attributes, canonical_domain(domain), 0, overload)
            self._operations[key] = operation
        return self._operations[key]

    def _value_info(self, start: int, end: int) -> onnx.ValueInfoProto:
        data = self.source.read(start, end - start)
        value = parse(onnx.ValueInfoProto, data, start)
        if len(data) > 2 and data[0] == VALUE_NAME:
            length, at = (data[1], 2) if data[1] < 128 else read_varint(data, 1)
            self.map.string_offsets.append(start + at)
            self.map.strings.append(data[at : at + length].decode("utf-8", TEXT_ERRORS))
        return value

    def _split(
        self, spans: list[Span], wanted: set[int], last: set[int] | tuple[()] = ()
    ) -> tuple[dict[int, list[Span]], bytes]:
        """Return the spans of the wanted fields, and the others' bytes for protobuf to parse.

        The walk ends at a tag in `last`: a list with a tag per element is long and leads nowhere.
        """
        parts: dict[int, list[Span]] = defaultdict(list)
        rest = []
        for tag, field, start, end in fields(self.source, spans):
            if tag in wanted:
                parts[tag].append(Span(start, end))
            elif tag in last:
                rest.append(self.source.read(field, spans[-1].end - field))
                break
            else:
                rest.append(self.source.read(field, end - field))
        return parts, b"".join(rest)


def _opsets(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {canonical_domain(as_text(o.domain)): o.version for o in proto.opset_import}


def _unstated_kind(proto: onnx.AttributeProto, parts: dict[int, list[Span]]) -> int:
    """Models of IR version 1 leave the kind to be seen from the field that is set."""
    present = {
        Kind.FLOAT: proto.HasField("f"),
        Kind.INT: proto.HasField("i"),
        Kind.STRING: parts[ATTRIBUTE_STRING],
        Kind.TENSOR: parts[ATTRIBUTE_TENSOR],
        Kind.GRAPH: parts[ATTRIBUTE_GRAPH],
        Kind.FLOATS: proto.floats,
        Kind.INTS: proto.ints,
        Kind.STRINGS: parts[ATTRIBUTE_STRINGS],
    }
    return next((kind for kind, found in present.items() if found), 0)
