"""Plan the bytes of an ORT file, from an ONNX file or from the model of another ORT file."""

from pathlib import Path
from typing import NamedTuple

from ort_convert.formats.onnx.source_map import SourceMap
from ort_convert.formats.onnx.traces import drop_traces, without_traces
from ort_convert.formats.ort.models import build_file
from ort_convert.formats.storage.external import file_name
from ort_convert.formats.storage.links import side_path
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.formats.supplement.subtract import with_supplement
from ort_convert.graph.model import Model, OrtModel
from ort_convert.graph.streams.payloads import SIZE_LIMIT, Payload, length_of
from ort_convert.graph.streams.source import Source
from ort_convert.graph.walk import all_graphs
from ort_convert.passes.lowering.renewal import renew
from ort_convert.pipeline.explaining import explained
from ort_convert.pipeline.finishing import Lowered, wire_and_check
from ort_convert.pipeline.growth import growth_warnings
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.stages import lower
from ort_convert.results import Explanation
from ort_convert.target.checks.limits import too_large
from ort_convert.target.target import Target

QDQ_WARNING = (
    "The model is in QDQ form, and the runtime never fuses a .ort file at load. With --optimize "
    "none it computes in float on the CPU, and can be several times slower."
)


class Encoded(NamedTuple):
    """An ORT file that is yet to be written."""

    pieces: list[Payload]
    lowered: Lowered
    supplement_bytes: int
    nodes_before: int
    side_files: list[Path]
    traces_left_out: int = 0
    explanation: Explanation | None = None

    @property
    def size(self) -> int:
        return sum(map(length_of, self.pieces))


def from_onnx(source: Source, target: Target, options: Options, traces: int = 0) -> Encoded:
    """`traces` are those that the source has lost in an earlier conversion."""
    if not options.keep_traces and source.size <= SIZE_LIMIT:
        source, found = without_traces(source)
        traces += found
    file = model, source_map = read_onnx(source)
    lowered = lower(model, target, options)
    plain = build_file(lowered.model)
    pieces = [plain.tables, *plain.weights]
    if not options.level:
        lowered.warnings.extend([QDQ_WARNING] * _is_qdq(lowered.model))
    elif lowered.optimizations and not options.weights:
        remedy = "--skip-rule" if options.level == "standard" else "--optimize standard"
        lowered.warnings.extend(
            growth_warnings(file, source.size, lowered.model, plain.length, remedy)
        )
    if options.supplement:
        source_map.check_external_data()
        try:
            pieces = with_supplement(source, source_map, plain, traces)
        except OverflowError as error:
            raise too_large(error.args[0], error.args[0] - plain.length) from None
    supplement_bytes = length_of(pieces[-1]) if options.supplement else 0
    side_files = side_paths(source, source_map)
    encoded = Encoded(pieces, lowered, supplement_bytes, node_count(model), side_files, traces)
    return within_limit(
        encoded._replace(explanation=explained(model, lowered) if options.explain else None)
    )


def side_paths(source: Source, source_map: SourceMap) -> list[Path]:
    return [
        side_path(source.path, file_name(file.location)) if source.path else file.path
        for file in source_map.external
    ]


def rewritten(model: OrtModel, target: Target, options: Options) -> Encoded:
    traces = 0 if options.keep_traces else drop_traces(model)
    nodes_before = node_count(model)
    lowered = wire_and_check(model, target, renew(model, target))
    plain = build_file(lowered.model)
    pieces = [plain.tables, *plain.weights]
    return within_limit(Encoded(pieces, lowered, 0, nodes_before, [], traces))


def within_limit(encoded: Encoded) -> Encoded:
    if encoded.size >= SIZE_LIMIT:
        raise too_large(encoded.size, encoded.supplement_bytes)
    return encoded


def node_count(model: Model) -> int:
    return sum(len(graph.nodes) for graph in all_graphs(model.graph))


def _is_qdq(model: OrtModel) -> bool:
    """Whether it has quantised values, but no operator that computes on them."""
    return any(":DequantizeLinear:" in identifier for identifier in model.resolver) and not any(
        "Integer" in identifier or ":QLinear" in identifier for identifier in model.resolver
    )
