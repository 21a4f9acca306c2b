"""Write an ORT file, from ONNX or from another ORT file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ort_convert.errors import InvalidModelError
from ort_convert.formats.storage.atomic import check_distinct, staged
from ort_convert.formats.storage.formats import identify
from ort_convert.graph.streams.payloads import SIZE_LIMIT, Payload, length_of, total_length
from ort_convert.graph.streams.progress import report_progress
from ort_convert.graph.streams.source import Source
from ort_convert.pipeline.encoding import Encoded, from_onnx, node_count
from ort_convert.pipeline.finishing import Lowered
from ort_convert.pipeline.options import Options
from ort_convert.results import ProviderEstimate, Report
from ort_convert.target.checks.limits import too_large
from ort_convert.target.target import Target


def write_ort(
    source: Source, destination: Path, options: Options, make_folder: bool = False
) -> Report:
    if source.path:
        may_be_ort = source.path.suffix.lower() == ".ort" and destination != source.path
        if not may_be_ort and identify(source) == "ort":
            raise InvalidModelError(
                "the file is ORT already, not ONNX. To write it again, aligned, give it the suffix "
                ".ort and name another output with -o."
            )
        check_distinct(destination, [source.path])
    with staged() as staging, encode(source, options) as encoded:
        shared = map(Path, filter(None, (options.custom_op_library, options.build_config)))
        check_distinct(destination, [*encoded.side_files, *shared])
        if make_folder:
            destination.parent.mkdir(parents=True, exist_ok=True)
        size = staging.write(destination, ".ort", _reporting(encoded.pieces))
    lowered = encoded.lowered
    return Report(
        source=str(source.path) if source.path else None,
        destination=str(destination),
        source_bytes=source.size,
        output_bytes=size,
        exact=encoded.supplement_bytes > 0,
        format_version=lowered.model.format_version,
        oldest_runtime=lowered.releases.oldest,
        warnings=tuple(lowered.warnings),
        notes=tuple(lowered.notes),
        supplement_bytes=encoded.supplement_bytes,
        traces_left_out=encoded.traces_left_out,
        nodes_before=encoded.nodes_before,
        nodes_after=node_count(lowered.model),
        optimizations=dict(lowered.optimizations),
        explanation=encoded.explanation,
        provider=_estimate(lowered, options.target()) if options.provider else None,
        weights=tuple(lowered.weights),
        calibration=lowered.calibration,
        side_files=tuple(dict.fromkeys(map(str, encoded.side_files))),
    )


@contextmanager
def encode(source: Source, options: Options) -> Iterator[Encoded]:
    """Plan the whole file, so that every refusal comes before any weight is copied."""
    options = options.for_model(source.path)
    with ExitStack() as stack:
        if identify(source) == "ort":
            from ort_convert.pipeline.from_ort import from_ort

            encoded = from_ort(source, options, stack)
        else:
            encoded = from_onnx(source, options)
        if (size := total_length(encoded.pieces)) >= SIZE_LIMIT:
            raise too_large(size, encoded.supplement_bytes)
        yield encoded
    source.check_unchanged()


def _estimate(lowered: Lowered, target: Target) -> ProviderEstimate | None:
    from ort_convert.target.providers.estimate import estimate

    return target.provider and estimate(lowered.model, target.provider, target.release)


def _reporting(pieces: list[Payload]) -> Iterator[Payload]:
    size, written = total_length(pieces), 0
    for piece in pieces:
        report_progress("writing", written / size)
        yield piece
        written += length_of(piece)
