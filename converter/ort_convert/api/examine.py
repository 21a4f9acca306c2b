"""The functions that look at a model of either format: `inspect`, `validate` and `weights`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ort_convert.examining.inspecting.dot import to_dot
from ort_convert.examining.inspecting.summary import Summary, as_written, read_either, summarize
from ort_convert.examining.inspecting.validation import refuse_sizes, validate_source
from ort_convert.examining.inspecting.weights import Weights, mapped
from ort_convert.findings import Validation
from ort_convert.formats.onnx.arrays import Array
from ort_convert.formats.storage.inputs import ModelInput, open_input
from ort_convert.graph.model import OrtModel
from ort_convert.graph.streams.source import StrPath, open_source
from ort_convert.pipeline.options import Options, taking_options
from ort_convert.target.providers.estimate import partition_numbers


@taking_options
def inspect(model: ModelInput, **options: Any) -> Summary:
    """Describe a model, given as a path, bytes or a `ModelProto`, without reading its weights.

    A damaged model does not raise: `parse_ok` is false, and one of the two errors says why.
    `provider` adds an estimate of what that execution provider, such as "webgpu", takes. `dims`
    and `shapes` fix an ONNX model's sizes, and give either kind's for `memory`; wrong ones raise.
    For an ONNX model, both estimates are of what `to_ort` writes with the same options.
    """
    checked = Options.of(options)
    with open_input(model) as source:
        return summarize(source, checked)


@taking_options
def validate(model: ModelInput, **options: Any) -> Validation:
    """List all that `to_ort` would refuse with these options, or that is wrong with an ORT file."""
    with open_input(model) as source:
        return validate_source(source, Options.of(options))


def weights(path: StrPath) -> Mapping[str, Array]:
    """The initializers and constants of a model, subgraphs included, as read-only arrays.

    Arrays are views of the mapped file, so it must not change while they are in use, and Windows
    will not replace it. Packed, varint, sparse and string tensors are decoded on each access.
    """
    with open_source(path) as source:
        graph = read_either(source).graph
        data = mapped(Path(path))
        source.use_mapping(data)
    return Weights(graph, source, data)


def draw(path: StrPath, **options: Any) -> str:
    """The execution graph as Graphviz DOT. With a provider or options, as `to-ort` writes it."""
    checked = Options.of(options)
    provider = checked.target().provider
    if not provider and not checked.is_level_named:
        checked = checked._replace(optimize=None, allow_unsupported=True)
    with open_source(path) as source:
        model = read_either(source)
        if isinstance(model, OrtModel):
            refuse_sizes(checked.sizing)
        elif provider or checked.sizing or checked.level:
            model = as_written(model, checked)
        numbers = partition_numbers(model, provider, checked.target().release) if provider else None
        return to_dot(model.graph, numbers)
