"""Write an ORT file, from ONNX or from another ORT file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ort_convert.errors import InvalidModelError, UnsupportedModelError, raise_error
from ort_convert.formats.onnx.traces import drop_traces, without_traces
from ort_convert.formats.ort.models import build_file
from ort_convert.formats.storage.atomic import check_distinct, staged
from ort_convert.formats.storage.formats import identify
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.formats.storage.ort_file import check_plain, read_ort
from ort_convert.formats.supplement.carrying import carried_over
from ort_convert.formats.supplement.footer import read_footer
from ort_convert.formats.supplement.restore import Supplement
from ort_convert.graph.streams.payloads import FileRange, Payload, length_of
from ort_convert.graph.streams.progress import listener
from ort_convert.graph.streams.source import Source
from ort_convert.graph.streams.spliced import Spliced
from ort_convert.passes.lowering.repairs import needs_renewal
from ort_convert.pipeline.encoding import Encoded, from_onnx, node_count, rewritten, within_limit
from ort_convert.pipeline.finishing import Lowered
from ort_convert.pipeline.fitting import check_build
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.to_onnx import restored
from ort_convert.results import Progress, ProviderEstimate, Report
from ort_convert.target.checks.portability import portability_warnings
from ort_convert.target.checks.stored import check_graph
from ort_convert.target.checks.support import check_support
from ort_convert.target.facts import PROVIDERS
from ort_convert.target.target import Target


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
        on_progress = listener.get()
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
        options = options._replace(optimize=None)
    target = options.target()
    if is_ort:
        footer = read_footer(source)
        needs_source = (
            options.level or options.sizing or options.constant_weights or options.weights
        )
        if needs_source and not footer:
            _refuse_optimizing(source)
        # A file of ours may have what we no longer write, since it keeps some builds out.
        if footer and (needs_source or needs_renewal(read_ort(source).model, target)):
            with restored(source) as original:
                earlier = Supplement(source, footer, reads_weights=False).traces_left_out
                yield from_onnx(original, target, options, earlier)._replace(side_files=[])
        else:
            with ExitStack() as stack:
                encoded = _from_ort(source, target, options, stack)
                check_build(encoded.lowered.model, target, raise_error)
                yield encoded
    else:
        yield from_onnx(source, target, options)
    source.check_unchanged()


def _estimate(lowered: Lowered, options: Options) -> ProviderEstimate | None:
    if not (provider := PROVIDERS.get(options.provider or "")):
        return None
    from ort_convert.target.providers.estimate import estimate

    return estimate(lowered.model, provider, options.target().release)


def _reporting(encoded: Encoded, on_progress: Progress) -> Iterator[Payload]:
    size, written = encoded.size, 0
    for piece in encoded.pieces:
        on_progress("writing", written / size)
        yield piece
        written += length_of(piece)


def _refuse_optimizing(source: Source) -> None:
    check_plain(source, read_ort(source))
    raise UnsupportedModelError(
        "the file is ORT and has no supplement, so there is no source to optimise, to shrink "
        "or to fix sizes in. Run `to-onnx` on it first, and convert the result."
    )


def _from_ort(source: Source, target: Target, options: Options, stack: ExitStack) -> Encoded:
    """The stack keeps what the pieces read until they are written."""
    file = read_ort(source)
    model, footer = file.model, read_footer(source)
    if footer is None:
        check_plain(source, file)
        return rewritten(model, target, options)
    # We wrote this file, so it is in order already.
    check_graph(model, raise_error)
    releases, doubts = check_support(model, target, raise_error)
    old = Supplement(source, footer)  # Also if it is left out, since it checks the weights.
    spare = footer.supplement_length * options.supplement
    pieces: list[Payload] = [FileRange(source, 0, file.plain_length + spare)]
    traces, in_tables = old.traces_left_out, 0 if options.keep_traces else drop_traces(model)
    if options.supplement and not options.keep_traces:
        cleaned, found = without_traces(
            stack.enter_context(restored(source, with_side_files=False))
        )
        if isinstance(cleaned, Spliced):
            traces += found
            source_map = read_onnx(cleaned).source_map
            pieces = carried_over(old, cleaned, source_map, build_file(model), traces)
            spare = length_of(pieces[-1])
    elif in_tables:
        plain = build_file(model)
        pieces, traces = [plain.tables, *plain.weights], traces + in_tables
    lowered = Lowered(model, releases, doubts + portability_warnings(model))
    return within_limit(Encoded(pieces, lowered, spare, node_count(model), [], traces))
