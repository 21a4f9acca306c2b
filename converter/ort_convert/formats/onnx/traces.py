"""Leave out exporters' traces: stack traces and absolute paths, which name folders and code."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import onnx

from ort_convert.formats.onnx.fields import DELIMITED, MAX_DEPTH, Span, fields, varint
from ort_convert.formats.onnx.read_model import LIST_TAGS
from ort_convert.formats.onnx.tags import ENTRY, MODEL, tag_of
from ort_convert.formats.onnx.trace_forms import HINTS, cleaned_doc, cleaned_entry
from ort_convert.formats.onnx.write_model import write_entry
from ort_convert.graph.model import TEXT_ERRORS, Kind, Model, Tensor
from ort_convert.graph.streams.payloads import FileRange, total_length
from ort_convert.graph.streams.source import Source
from ort_convert.graph.streams.spliced import Piece, Spliced
from ort_convert.graph.walk import all_graphs

SEARCHED_WHOLE = 1 << 12  # Larger fields may be weights, so they are walked and not searched.


def without_traces(source: Source) -> tuple[Source, int]:
    """The ONNX file without the traces in its doc strings and metadata, and how many those were."""
    remover = _TraceRemover(source)
    pieces = remover.message(onnx.ModelProto.DESCRIPTOR, Span(0, source.size), 0)
    return (source if pieces is None else Spliced(source, pieces)), remover.count


def drop_traces(model: Model) -> int:
    """Remove the traces from the model of an ORT file, and return how many those were."""
    count = 0

    def doc(text: str, is_of_graph: bool = False) -> str:
        nonlocal count
        kept = text and cleaned_doc(text, is_of_graph)
        count += kept != text
        return kept

    def tensor(found: Tensor) -> Tensor:
        return found._replace(doc_string=doc(found.doc_string))

    known = dict(model.metadata)
    entries = [(key, text, cleaned_entry(key, text, known)) for key, text in model.metadata]
    model.metadata = [(key, kept) for key, text, kept in entries if kept or not text]
    count += sum(kept != text for _, text, kept in entries)
    model.doc_string = doc(model.doc_string, is_of_graph=True)
    model.graph_doc_string = doc(model.graph_doc_string, is_of_graph=True)
    for graph in all_graphs(model.graph):
        graph.initializers = list(map(tensor, graph.initializers))
        graph.sparse_initializers = [
            sparse._replace(values=tensor(sparse.values)) for sparse in graph.sparse_initializers
        ]
        for node in graph.nodes:
            node.doc_string = doc(node.doc_string)
            for attribute in node.operation.attributes:
                attribute.doc_string = doc(attribute.doc_string)
                if attribute.kind == Kind.TENSOR:
                    attribute.value = tensor(attribute.value)
    return count


@cache
def _parts(message: Any) -> dict[int, Any]:
    """The fields of a message that are a doc string, or that can lead to one or to metadata."""
    return {
        tag_of(field): field
        for field in message.fields
        if field.name == "doc_string" or (field.message_type and field.name != "type")
    }


class _TraceRemover:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.count = 0
        found = fields(source, [Span(0, source.size)])
        entries = (Span(*at) for tag, _, *at in found if tag == MODEL.metadata_props)
        self._metadata = dict(map(self._entry, entries))

    def message(self, kind: Any, span: Span, depth: int) -> list[Piece] | None:
        """The message's new bytes, or None if it has no trace."""
        pieces: list[Piece] = []
        parts, kept_from = _parts(kind), span.start
        lists = LIST_TAGS if kind is onnx.AttributeProto.DESCRIPTOR else ()
        spans = self._suspects(span) if kind is onnx.GraphProto.DESCRIPTOR else [span]
        for tag, start, value, end in fields(self.source, spans):
            if tag in lists:  # A tree ensemble has a tag for each of a million numbers.
                if not _has_hint(self.source.read(start, span.end - start)):
                    break
                lists = ()
            if (
                tag not in parts
                or (depth and not self._may_have_trace(value, end))
                or depth > MAX_DEPTH
            ):
                continue
            if (new := self._field(parts[tag], Span(value, end), depth)) is not None:
                pieces.append(FileRange(self.source, kept_from, start - kept_from))
                pieces += new and [varint(tag) + varint(total_length(new)), *new]
                kept_from = end
        rest = FileRange(self.source, kept_from, span.end - kept_from)
        return [*pieces, rest] if pieces else None

    def _suspects(self, span: Span) -> Iterator[Span]:
        """The stretches of a graph that may hold a trace. Small fields are searched in runs."""
        start, end = span
        while start < end:
            block = self.source.read(start, min(SEARCHED_WHOLE, end - start))
            at, size = 0, len(block)
            while at + 3 < size and block[at] & 0x87 == DELIMITED:
                length = block[at + 1] + 2
                if length > 129:  # The length takes a second byte, or more if this exceeds `size`.
                    length += (block[at + 2] << 7) - 127
                if at + length > size:
                    break
                at += length
            stop = start + at if at else next(fields(self.source, [Span(start, end)]))[-1]
            if not at or _has_hint(block[:at]):
                yield Span(start, stop)
            start = stop

    def _field(self, field: Any, span: Span, depth: int) -> list[Piece] | None:
        """The field's new value: no pieces if the whole field goes, and None if it stays."""
        if field.name == "doc_string":
            text = self._text(span)
            kept = cleaned_doc(text, field.containing_type.name in ("GraphProto", "ModelProto"))
            new = kept.encode(errors=TEXT_ERRORS)
        elif field.name == "metadata_props":
            key, text = self._entry(span)
            kept = cleaned_entry(key, text, {} if depth else self._metadata)
            new = write_entry(key, kept)
        else:
            return self.message(field.message_type, span, depth + 1)
        self.count += kept != text
        return None if kept == text else [new] if kept else []

    def _entry(self, span: Span) -> tuple[str, str]:
        texts = {tag: self._text(Span(*at)) for tag, _, *at in fields(self.source, [span])}
        return texts.get(ENTRY.key, ""), texts.get(ENTRY.value, "")

    def _may_have_trace(self, start: int, end: int) -> bool:
        return end - start > SEARCHED_WHOLE or _has_hint(self.source.read(start, end - start))

    def _text(self, span: Span) -> str:
        return self.source.read(span.start, span.length).decode(errors=TEXT_ERRORS)


def _has_hint(data: bytes) -> bool:
    return any(map(data.__contains__, HINTS))
