"""Plan the bytes of an ORT file from an ONNX file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ort_convert.formats.onnx.source_map import SourceMap
from ort_convert.formats.onnx.traces import without_traces
from ort_convert.formats.ort.models import build_file
from ort_convert.formats.storage.external import file_name
from ort_convert.formats.storage.links import side_path
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.formats.supplement.subtract import with_supplement
from ort_convert.graph.model import Model, OrtModel
from ort_convert.graph.streams.payloads import SIZE_LIMIT, Payload, total_length
from ort_convert.graph.streams.source import Source
from ort_convert.graph.walk import all_nodes
from ort_convert.pipeline.explaining import explained
from ort_convert.pipeline.finishing import Lowered
from ort_convert.pipeline.growth import growth_warnings
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.stages import lower
from ort_convert.results import Explanation
from ort_convert.target.checks.limits import too_large

QDQ_WARNING = (
    "The model is in QDQ form, and the runtime never fuses a .ort file at load. With --optimize "
    "none it computes in float on the CPU, and can be several times slower."
)


class Encoded(NamedTuple):
    """An ORT file that is planned, and yet to be written."""

    pieces: list[Payload]
    lowered: Lowered
    nodes_before: int
    supplement_bytes: int = 0
    traces_left_out: int = 0
    side_files: Sequence[Path] = ()
    explanation: Explanation | None = None


def from_onnx(source: Source, options: Options, traces: int = 0) -> Encoded:
    """`traces` counts the traces that the source has lost in an earlier conversion."""
    target = options.target()
    if not options.keep_traces and source.size <= SIZE_LIMIT:
        source, found = without_traces(source)
        traces += found
    file = model, source_map = read_onnx(source)
    lowered = lower(model, target, options)
    bare = build_file(lowered.model)
    pieces = bare.pieces
    if not options.level and _is_qdq(lowered.model):
        lowered.warnings.append(QDQ_WARNING)
    if options.level and lowered.optimizations and not options.weights:
        remedy = "--skip-rule" if options.level == "standard" else "--optimize standard"
        lowered.warnings.extend(
            growth_warnings(file, source.size, lowered.model, bare.length, remedy)
        )
    if options.supplement:
        source_map.check_external_data()
        try:
            pieces = with_supplement(source, source_map, bare, traces)
        except OverflowError as error:
            raise too_large(error.args[0], error.args[0] - bare.length) from None
    return Encoded(
        pieces,
        lowered,
        nodes_before=node_count(model),
        supplement_bytes=total_length(pieces) - bare.length,
        traces_left_out=traces,
        side_files=side_paths(source, source_map),
        explanation=explained(model, lowered) if options.explain else None,
    )


def side_paths(source: Source, source_map: SourceMap) -> list[Path]:
    return [
        side_path(source.path, file_name(file.location)) if source.path else file.path
        for file in source_map.external
    ]


def node_count(model: Model) -> int:
    return len(all_nodes(model.graph))


def _is_qdq(model: OrtModel) -> bool:
    """Whether the model has quantised values, but no operator that computes on them."""
    return any(":DequantizeLinear:" in identifier for identifier in model.resolver) and not any(
        "Integer" in identifier or ":QLinear" in identifier for identifier in model.resolver
    )
