"""Write an ORT file, from ONNX or from another ORT file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ort_convert.checks.portability import portability_warnings
from ort_convert.checks.stored import check_graph
from ort_convert.checks.support import check_support
from ort_convert.checks.verdict import Lowered
from ort_convert.errors import InvalidModelError, UnsupportedModelError, raise_error
from ort_convert.lowering.repairs import needs_renewal
from ort_convert.operators.target import Target
from ort_convert.pipeline.encoding import Encoded, from_onnx, node_count, rewritten, within_limit
from ort_convert.pipeline.fitting import check_build
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.to_onnx import restored
from ort_convert.results import Progress, ProviderEstimate, Report
from ort_convert.storage.atomic import check_distinct, staged
from ort_convert.storage.formats import identify
from ort_convert.storage.ort_file import check_plain, read_ort
from ort_convert.streams.payloads import FileRange, Payload, length_of
from ort_convert.streams.source import Source
from ort_convert.supplement.footer import read_footer
from ort_convert.supplement.restore import Supplement


def write_ort(
    source: Source, destination: Path, options: Options, make_folder: bool = False
) -> Report:
    if source.path:
        is_meant = source.path.suffix.lower() == ".ort" and destination != source.path
        if not is_meant and identify(source) == "ort":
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
        on_progress = options.on_progress
        pieces = _reporting(encoded, on_progress) if on_progress else encoded.pieces
        size = staging.write(destination, ".ort", pieces)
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
        provider=_estimate(lowered, options),
        weights=tuple(lowered.weights),
        side_files=tuple(dict.fromkeys(map(str, encoded.side_files))),
    )


@contextmanager
def encode(source: Source, options: Options) -> Iterator[Encoded]:
    """Plan the whole file, so that every refusal comes before any weight is copied."""
    is_ort = identify(source) == "ort"
    if is_ort and not (options.is_level_named or options.weights or options.provider):
        options = options._replace(level=None)
    target = options.target()
    if is_ort:
        if needs_source := bool(
            options.level or options.sizing or options.constant_weights or options.weights
        ):
            _check_optimizable(source)
        if needs_source or _is_outdated(source, target):
            with restored(source) as original:
                yield from_onnx(original, target, options)._replace(side_files=[])
        else:
            encoded = _from_ort(source, target, options)
            check_build(encoded.lowered.model, target, raise_error)
            yield encoded
    else:
        yield from_onnx(source, target, options)
    source.check_unchanged()


def _estimate(lowered: Lowered, options: Options) -> ProviderEstimate | None:
    if not options.provider:
        return None
    from ort_convert.providers.estimate import estimate

    return estimate(lowered.model, options.provider, options.release)


def _reporting(encoded: Encoded, on_progress: Progress) -> Iterator[Payload]:
    size, written = encoded.size, 0
    for piece in encoded.pieces:
        on_progress("writing", written / size)
        yield piece
        written += length_of(piece)


def _check_optimizable(source: Source) -> None:
    if read_footer(source) is None:
        check_plain(source, read_ort(source))
        raise UnsupportedModelError(
            "the file is ORT and has no supplement, so there is no source to optimise, to shrink "
            "or to fix sizes in. Run `to-onnx` on it first, and convert the result."
        )


def _is_outdated(source: Source, target: Target) -> bool:
    """Whether a file of ours has what we no longer write, since it keeps some builds out."""
    return read_footer(source) is not None and needs_renewal(read_ort(source).model, target)


def _from_ort(source: Source, target: Target, options: Options) -> Encoded:
    supplement = options.supplement
    file = read_ort(source)
    footer = read_footer(source)
    if footer is None:
        check_plain(source, file)
        return rewritten(file.model, target, options)
    # We wrote this file, so it is in order already, and its supplement needs it as it is.
    check_graph(file.model, raise_error)
    releases, doubts = check_support(file.model, target, raise_error)
    Supplement(source, footer)  # Also if it is left out: this is the last check of the weights.
    whole = FileRange(source, 0, source.size if supplement else file.plain_length)
    lowered = Lowered(file.model, releases, doubts + portability_warnings(file.model))
    supplement_bytes = whole.length - file.plain_length
    return within_limit(Encoded([whole], lowered, supplement_bytes, node_count(file.model), []))
