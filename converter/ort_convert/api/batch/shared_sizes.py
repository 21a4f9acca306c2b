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
from ort_convert.pipeline.to_onnx import decode, temporary_onnx


def with_shared_sizes(options: Options, paths: Sequence[Path]) -> Options:
    """Check that each name in `dims` and `shapes` occurs in at least one of the models."""
    sizing = options.sizing
    if not sizing or len(paths) < 2:
        return options
    dimensions: dict[str, None] = {}
    inputs: dict[str, None] = {}
    for path in paths:
        # A model that cannot be read fails on its own, when its turn comes.
        with suppress(ConvertError, OSError), ExitStack() as stack:
            source = stack.enter_context(open_source(path))
            if identify(source) == "ort":
                source = stack.enter_context(temporary_onnx(decode(source).pieces))
            graph = read_onnx(source).model.graph
            dimensions |= dict.fromkeys(dimension_names(graph))
            inputs |= dict.fromkeys(graph.inputs)
        if dimensions.keys() >= sizing.dims.keys() and inputs.keys() >= sizing.shapes.keys():
            break
    check_names(sizing, dimensions, inputs, "the models have")
    return options._replace(shares_sizes=True)
