"""Sizes that are given for several models at once."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ort_convert.errors import ConvertError
from ort_convert.formats.storage.formats import identify
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.graph.streams.source import open_source
from ort_convert.passes.lowering.sizing import check_names, dimension_names
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.to_onnx import restored


def for_all(options: Options, paths: Sequence[Path]) -> Options:
    """A name need only occur in one of the models."""
    if not options.sizing or len(paths) < 2:
        return options
    dimensions: dict[str, None] = {}
    inputs: dict[str, None] = {}
    for path in paths:
        # A model that cannot be read fails on its own, when its turn comes.
        with suppress(ConvertError, OSError), ExitStack() as stack:
            source = stack.enter_context(open_source(path))
            if identify(source) == "ort":
                source = stack.enter_context(restored(source))
            graph = read_onnx(source).model.graph
            dimensions |= dict.fromkeys(dimension_names(graph))
            inputs |= dict.fromkeys(graph.inputs)
        if dimensions.keys() >= {*options.sizing.dims} and inputs.keys() >= {
            *options.sizing.shapes
        }:
            break
    check_names(options.sizing, dimensions, inputs, "the models have")
    return options._replace(shares_sizes=True)
