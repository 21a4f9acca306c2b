"""The functions that look at a model of either format: `inspect`, `validate` and `weights`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ort_convert.graph.model import Model, OrtModel
from ort_convert.inspecting.dot import to_dot
from ort_convert.inspecting.summary import Summary, as_written, refuse_sizes, summarize
from ort_convert.inspecting.validation import validate_source
from ort_convert.inspecting.weights import Weights, mapped
from ort_convert.onnx_format.arrays import Array
from ort_convert.pipeline.options import sizing
from ort_convert.providers.estimate import partition_numbers
from ort_convert.providers.placement import provider_named
from ort_convert.results import Validation
from ort_convert.storage.formats import identify
from ort_convert.storage.inputs import ModelInput, open_input
from ort_convert.storage.onnx_file import read_onnx
from ort_convert.storage.ort_file import read_ort
from ort_convert.streams.source import Source, StrPath, open_source


def inspect(
    model: ModelInput,
    *,
    provider: str | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Summary:
    """Describe a model, given as a path, bytes or a `ModelProto`, without reading its weights.

    A damaged model does not raise: `parse_ok` is false, and one of the two errors says why.
    `provider` adds an estimate of what "coreml", "coreml-neuralnetwork" or "nnapi" takes. `dims`
    and `shapes` fix an ONNX model's sizes for it and for the multiply-adds; wrong ones raise.
    """
    if provider is not None:
        provider_named(provider)
    with open_input(model) as source:
        return summarize(source, provider, sizing(dims, shapes))


def validate(
    model: ModelInput,
    *,
    runtime_version: str | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Validation:
    """List all that `to_ort` would refuse in an ONNX model, or that is wrong with an ORT file."""
    with open_input(model) as source:
        return validate_source(source, runtime_version, sizing(dims, shapes))


def weights(path: StrPath) -> Mapping[str, Array]:
    """The initializers and constants of a model, subgraphs included, as read-only arrays.

    Arrays are views of the mapped file, so it must not change while they are in use. Packed,
    varint, sparse and string tensors are decoded on each access.
    """
    with open_source(path) as source:
        graph = read_either(source).graph
        data = mapped(Path(path))
        source.use_mapping(data)
    return Weights(graph, source, data)


def draw(
    path: StrPath,
    *,
    provider: str | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> str:
    """The execution graph as Graphviz DOT. With a provider or sizes, as `to-ort` writes it."""
    sizes = sizing(dims, shapes)
    with open_source(path) as source:
        model = read_either(source)
        if isinstance(model, OrtModel):
            refuse_sizes(sizes)
        elif provider or sizes:
            model = as_written(model, sizes)
        return to_dot(model.graph, partition_numbers(model, provider) if provider else None)


def read_either(source: Source) -> Model:
    return read_ort(source).model if identify(source) == "ort" else read_onnx(source).model
