"""Leave out the stack traces that exporters write, with their home folders and lines of code."""

import re
from functools import cache
from typing import Any

import onnx

from ort_convert.graph.model import TEXT_ERRORS, Model
from ort_convert.graph.walk import all_graphs
from ort_convert.onnx_format.field_numbers import ENTRY
from ort_convert.onnx_format.fields import MAX_DEPTH, Span, delimited, fields, varint
from ort_convert.onnx_format.read_model import LIST_TAGS
from ort_convert.streams.payloads import FileRange, Payload, length_of
from ort_convert.streams.source import Source
from ort_convert.streams.spliced import Spliced

FRAME = re.compile(
    rb'File "[^"\n]{1,4096}", line \d'  # Python, and so torch.export.
    rb"|[./\\<][^\s./\\<]{0,200}\(\d+\): [\w<>.]{1,200}\r?$"  # TorchScript.
    rb"|\.py:\d+(?::\d+){0,3} \([\w<>.]{1,200}\)\r?$",  # JAX.
    re.MULTILINE,
)
TRACE_KEY = re.compile(rb"stack_?trace|traceback|call_?(?:stack|site)")
# Bytes that have none of these hold no trace, and this search is far quicker than those above.
HINTS = (b'", line ', b"): ", b".py:", b"stack", b"traceback", b"callsite", b"call_site")
SEARCHED_WHOLE = 1 << 12


def is_trace(text: bytes) -> bool:
    return FRAME.search(text) is not None


def without_traces(source: Source) -> tuple[Source, int]:
    """The ONNX file without doc strings and metadata that are traces, and how many those were."""
    remover = _Remover(source)
    pieces = remover.message(onnx.ModelProto.DESCRIPTOR, Span(0, source.size), 0)
    return (source if pieces is None else Spliced(source, pieces)), remover.count


def drop_traces(model: Model) -> int:
    """The same for the model of an ORT file, in place. The runtime's writer keeps doc strings."""
    count = 0

    def goes(text: str) -> bool:
        nonlocal count
        found = bool(text) and is_trace(text.encode(errors=TEXT_ERRORS))
        count += found
        return found

    model.metadata = [entry for entry in model.metadata if not goes(entry[1])]
    model.doc_string *= not goes(model.doc_string)
    model.graph_doc_string *= not goes(model.graph_doc_string)
    for graph in all_graphs(model.graph):
        graph.initializers = [
            t._replace(doc_string="") if goes(t.doc_string) else t for t in graph.initializers
        ]
        for node in graph.nodes:
            node.doc_string *= not goes(node.doc_string)
            for attribute in node.operation.attributes:
                attribute.doc_string *= not goes(attribute.doc_string)
    return count


@cache
def _parts(message: Any) -> dict[int, Any]:
    """The fields that are text of this kind, or that can lead to some."""
    return {
        delimited(field.number): field
        for field in message.fields
        if field.name == "doc_string" or (field.message_type and field.name != "type")
    }


class _Remover:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.count = 0

    def message(self, kind: Any, span: Span, depth: int) -> list[Payload] | None:
        """The message's new bytes, or None if it has no trace."""
        pieces: list[Payload] = []
        parts, kept_from = _parts(kind), span.start
        lists = LIST_TAGS if kind is onnx.AttributeProto.DESCRIPTOR else ()
        for tag, start, value, end in fields(self.source, [span]):
            if tag in lists:  # A tree ensemble has a tag for each of a million numbers.
                if not _has_hint(self._read(Span(start, span.end))):
                    break
                lists = ()
            if tag not in parts or not self._may_have(value, end) or depth > MAX_DEPTH:
                continue
            if (new := self._field(parts[tag], Span(value, end), depth)) is not None:
                pieces.append(FileRange(self.source, kept_from, start - kept_from))
                pieces += new and [varint(tag) + varint(sum(map(length_of, new))), *new]
                kept_from = end
        return (
            [*pieces, FileRange(self.source, kept_from, span.end - kept_from)] if pieces else None
        )

    def _field(self, field: Any, span: Span, depth: int) -> list[Payload] | None:
        """No pieces at all for a field that goes."""
        if field.name == "doc_string":
            goes = is_trace(self._read(span))
        elif field.name == "metadata_props":
            entry = {tag: Span(*at) for tag, _, *at in fields(self.source, [span])}
            key, text = (
                self._read(entry.get(delimited(n), Span(0, 0))) for n in (ENTRY.key, ENTRY.value)
            )
            goes = is_trace(text) or bool(TRACE_KEY.search(key) and re.search(rb"[:(]\d", text))
        else:
            return self.message(field.message_type, span, depth + 1)
        self.count += goes
        return [] if goes else None

    def _may_have(self, start: int, end: int) -> bool:
        return end - start > SEARCHED_WHOLE or _has_hint(self.source.read(start, end - start))

    def _read(self, span: Span) -> bytes:
        return self.source.read(span.start, span.length)


def _has_hint(data: bytes) -> bool:
    return any(map(data.__contains__, HINTS))
