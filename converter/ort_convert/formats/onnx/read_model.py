"""Read an ONNX file into a Model.

The reader follows the fields that can lead to a tensor and leaves the others to protobuf. Equal
bytes are read once: most nodes of a model differ in their names alone.
"""

from typing import Any

import onnx

from ort_convert.errors import InvalidModelError
from ort_convert.formats.onnx.fields import MAX_DEPTH, Span, fields, read_varint
from ort_convert.formats.onnx.numbers import (
    FIXED,
    SIGNED_VARINT,
    NumberEncoding,
    encode_numbers,
    pack_floats,
    pack_ints,
)
from ort_convert.formats.onnx.protos import as_text, parse, read_type
from ort_convert.formats.onnx.read_tensors import FindSideFile, Parts, TensorReader
from ort_convert.formats.onnx.source_map import NumberRun
from ort_convert.formats.onnx.tags import ATTRIBUTE, FUNCTION, GRAPH, MODEL, NODE, TRAINING, VALUE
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
from ort_convert.graph.streams.source import Source

NODE_NAMES = {NODE.input, NODE.output, NODE.name}
ATTRIBUTE_PARTS = {
    *(ATTRIBUTE.s, ATTRIBUTE.t, ATTRIBUTE.g, ATTRIBUTE.sparse_tensor),
    *(ATTRIBUTE.strings, ATTRIBUTE.tensors, ATTRIBUTE.graphs, ATTRIBUTE.sparse_tensors),
}
LIST_ENCODINGS = {
    Kind.FLOATS: NumberEncoding(4, FIXED, ATTRIBUTE.floats),
    Kind.INTS: NumberEncoding(8, SIGNED_VARINT, ATTRIBUTE.ints),
}
LIST_TAGS = {ATTRIBUTE.floats, ATTRIBUTE.ints}

SMALL_ATTRIBUTE = 128  # Up to this many bytes, an attribute is graph rather than weights.
TORCH_SCOPES = "pkg.torch.onnx.name_scopes"
SMALL_NODE = 4096
MAX_GRAPH_DEPTH = MAX_DEPTH // 3  # A graph, a node and an attribute per level.


def read_function(data: bytes) -> Function:
    """Read the body that onnx gives for a standard operator."""
    _, function = ModelReader(Source.of_bytes(data)).function(Span(0, len(data)))
    return function


def read_attribute(data: bytes) -> Attribute:
    return ModelReader(Source.of_bytes(data)).attribute(Span(0, len(data)), 0)


class ModelReader(TensorReader):
    def __init__(self, source: Source, find_side_file: FindSideFile | None = None) -> None:
        super().__init__(source, find_side_file)
        self._attributes: dict[bytes, Attribute] = {}
        self._operations: dict[tuple[object, ...], Operation] = {}
        self._tails: dict[bytes, Operation] = {}  # By the bytes that follow a node's names.
        self._graph_doc_string = ""
        self._scopes: dict[str, str] = {}

    def model(self) -> OnnxModel:
        wanted = {MODEL.graph, MODEL.training_info, MODEL.functions}
        parts, rest = self.split([Span(0, self.source.size)], wanted)
        proto = parse(onnx.ModelProto, rest, 0)
        if not parts[MODEL.graph]:
            raise InvalidModelError(
                "not an ONNX model, or a truncated one: it holds no graph. Check the path, or "
                "export the model again."
            )
        model = OnnxModel(self.graph(parts[MODEL.graph], 0), _opsets(proto), proto.ir_version)
        model.producer_name = as_text(proto.producer_name)
        model.producer_version = as_text(proto.producer_version)
        model.domain = as_text(proto.domain)
        model.model_version = proto.model_version
        model.doc_string = as_text(proto.doc_string)
        model.graph_doc_string, model.scopes = self._graph_doc_string, self._scopes
        model.metadata = [(as_text(e.key), as_text(e.value)) for e in proto.metadata_props]
        self._locate_description()
        model.functions = dict(map(self.function, parts[MODEL.functions]))
        model.training_info_count = len(parts[MODEL.training_info])
        for span in parts[MODEL.training_info]:
            # Nothing runs these graphs, but their external data has to be found.
            graphs, rest = self.split([span], {TRAINING.initialization, TRAINING.algorithm})
            parse(onnx.TrainingInfoProto, rest, span.start)
            for spans in graphs.values():
                self.graph(spans, 1)
        return model

    def _locate_description(self) -> None:
        """Note where the metadata lies. It can hold a vocabulary, which must be stored once."""
        for tag, _, start, end in fields(self.source, [Span(0, self.source.size)]):
            if tag == MODEL.doc_string:
                self.text(start, end)
            elif tag == MODEL.metadata_props:
                for _, _, *span in fields(self.source, [Span(start, end)]):
                    self.text(*span)

    def function(self, span: Span) -> tuple[FunctionKey, Function]:
        parts, rest = self.split([span], {FUNCTION.node, FUNCTION.attribute_proto})
        proto = parse(onnx.FunctionProto, rest, span.start)
        nodes = [self.node(*at, index, 0) for index, at in enumerate(parts[FUNCTION.node])]
        body = Graph(nodes, list(map(as_text, proto.input)), list(map(as_text, proto.output)))
        defaults = [self.attribute(at, 0) for at in parts[FUNCTION.attribute_proto]]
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
            if tag == GRAPH.node:
                nodes.append(self.node(start, end, len(nodes), depth))
            elif tag == GRAPH.value_info:
                annotations.append(self._value_info(start, end))
            elif tag == GRAPH.initializer:
                graph.initializers.append(self.tensor([Span(start, end)]))
            elif tag == GRAPH.sparse_initializer:
                graph.sparse_initializers.append(self.sparse_tensor([Span(start, end)]))
            elif tag in (GRAPH.input, GRAPH.output):
                value = self._value_info(start, end)
                name, value_type = as_text(value.name), read_type(value.type)
                (graph.inputs if tag == GRAPH.input else graph.outputs).append(name)
                if value_type and (tag == GRAPH.input or name not in graph.types):
                    graph.types[name] = value_type
            else:
                rest.append(self.source.read(field, end - field))
        proto = parse(onnx.GraphProto, b"".join(rest), spans[0].start)
        graph.name = as_text(proto.name)
        if depth == 0:
            self._graph_doc_string = as_text(proto.doc_string)
        return graph

    def node(self, start: int, end: int, index: int, depth: int) -> Node:
        """Read the leading names. If an earlier node had the same bytes after them, reuse it."""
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
            if tag == NODE.input:
                inputs.append(text)
            elif tag == NODE.output:
                outputs.append(text)
            else:
                name = text
        tail = data[at:] if size < SMALL_NODE else None
        if tail and (operation := self._tails.get(tail)):
            return Node(operation, inputs, outputs, name, index)

        parts, rest = self.split([Span(start + at, end)], {*NODE_NAMES, NODE.attribute})
        has_names = not NODE_NAMES.isdisjoint(parts)
        is_small = all(b - a <= SMALL_ATTRIBUTE for a, b in parts[NODE.attribute])
        attributes = [self.attribute(span, depth) for span in parts[NODE.attribute]]
        proto = parse(onnx.NodeProto, rest, start)
        operation = self._operation(proto, attributes)
        if has_names:
            inputs += [self.text(*span) for span in parts[NODE.input]]
            outputs += [self.text(*span) for span in parts[NODE.output]]
            name = self.text(*parts[NODE.name][-1]) if parts[NODE.name] else name
        elif tail and is_small and not (operation.subgraphs or proto.metadata_props):
            self._tails[tail] = operation
        for entry in proto.metadata_props:
            if entry.key == TORCH_SCOPES and outputs:
                self._scopes[outputs[0]] = as_text(entry.value)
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
        parts, rest = self.split([span], ATTRIBUTE_PARTS, LIST_TAGS)
        proto = parse(onnx.AttributeProto, rest, span.start)
        kind: int = proto.type or _unstated_kind(proto, parts)
        value: Any = None
        if kind == Kind.FLOAT:
            value = proto.f
        elif kind == Kind.INT:
            value = proto.i
        elif kind == Kind.STRING:
            value = self.last_text(parts[ATTRIBUTE.s])
        elif kind in LIST_ENCODINGS:
            value = pack_ints(proto.ints[:]) if kind == Kind.INTS else pack_floats(proto.floats[:])
            if not inline:
                self._locate_list(value, LIST_ENCODINGS[kind], span)
        elif kind == Kind.STRINGS:
            value = [self.text(*at) for at in parts[ATTRIBUTE.strings]]
        elif kind == Kind.TENSORS:
            value = [self.tensor([at], inline) for at in parts[ATTRIBUTE.tensors]]
        elif kind == Kind.TENSOR and parts[ATTRIBUTE.t]:
            value = self.tensor(parts[ATTRIBUTE.t], inline)
        elif kind == Kind.GRAPH and parts[ATTRIBUTE.g]:
            value = self.graph(parts[ATTRIBUTE.g], depth + 1)
        elif kind == Kind.SPARSE_TENSOR and parts[ATTRIBUTE.sparse_tensor]:
            value = self.sparse_tensor(parts[ATTRIBUTE.sparse_tensor], inline)
        # Doc strings stay behind: the tables carry none below the model's own.
        return Attribute(as_text(proto.name), kind, value, "", as_text(proto.ref_attr_name))

    def _locate_list(self, elements: bytes, encoding: NumberEncoding, span: Span) -> None:
        """Note where a list lies. Tree ensembles keep their weights in lists."""
        encoded = b"".join(encode_numbers(elements, encoding))
        found = self.source.read(span.start, span.length).find(encoded)
        if len(encoded) > SMALL_ATTRIBUTE // 2 and found >= 0:
            self.map.data.append(NumberRun(span.start + found, len(encoded), elements, encoding))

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
        if len(data) > 2 and data[0] == VALUE.name:
            length, at = (data[1], 2) if data[1] < 128 else read_varint(data, 1)
            self.map.string_offsets.append(start + at)
            self.map.strings.append(data[at : at + length].decode("utf-8", TEXT_ERRORS))
        return value


def _opsets(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {canonical_domain(as_text(o.domain)): o.version for o in proto.opset_import}


def _unstated_kind(proto: onnx.AttributeProto, parts: Parts) -> int:
    """Models of IR version 1 leave the kind to be seen from the field that is set."""
    present = {
        Kind.FLOAT: proto.HasField("f"),
        Kind.INT: proto.HasField("i"),
        Kind.STRING: parts[ATTRIBUTE.s],
        Kind.TENSOR: parts[ATTRIBUTE.t],
        Kind.GRAPH: parts[ATTRIBUTE.g],
        Kind.FLOATS: proto.floats,
        Kind.INTS: proto.ints,
        Kind.STRINGS: parts[ATTRIBUTE.strings],
    }
    return next((kind for kind, found in present.items() if found), 0)
