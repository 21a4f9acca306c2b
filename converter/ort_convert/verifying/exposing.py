"""Copies of both models that also return their inner values."""

from collections.abc import Collection, Iterable
from pathlib import Path

import onnx

from ort_convert.checks.wiring import wire
from ort_convert.graph.model import OrtModel
from ort_convert.ort_format.models import build_file
from ort_convert.storage.ort_file import read_ort
from ort_convert.streams.payloads import joined
from ort_convert.streams.source import open_source

FED = "ort_convert/fed/"


def exposed_source(path: Path, names: Iterable[str]) -> bytes:
    more = onnx.ModelProto()
    more.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return path.read_bytes() + more.SerializeToString()  # A parser merges them.


def exposed_file(path: Path, names: Iterable[str], cuts: Collection[str] = ()) -> bytes:
    """Nodes read each value among `cuts` from a new input, whose name starts with `FED`."""
    with open_source(path) as source:
        model: OrtModel = read_ort(source).model
        graph = model.graph
        graph.outputs = list(dict.fromkeys([*graph.outputs, *names]))
        graph.inputs = [*graph.inputs, *(FED + name for name in cuts)]
        graph.types |= {FED + name: graph.types[name] for name in cuts}
        graph.saved_optimizations = []
        for node in graph.nodes:
            node.inputs = [FED + name if name in cuts else name for name in node.inputs]
        file = build_file(wire(model))
        return joined([file.tables, *file.weights])
