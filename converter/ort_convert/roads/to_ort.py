"""The road to ORT: from ONNX, from the runtime's optimised file, or from another ORT file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ort_convert import runtime
from ort_convert.checks.limits import too_large
from ort_convert.checks.portability import portability_warnings
from ort_convert.checks.stored import check_graph
from ort_convert.checks.support import supporting_releases
from ort_convert.checks.target import Target
from ort_convert.checks.verdict import Lowered, check_and_wire, wire_and_check
from ort_convert.errors import ConvertError, InvalidModelError, UnsupportedModelError, raise_error
from ort_convert.graph.model import Model, OnnxModel, OrtModel
from ort_convert.graph.walk import all_graphs, defined_names
from ort_convert.lowering import legalize, resolve, widen
from ort_convert.lowering.renewal import renew
from ort_convert.lowering.repairs import needs_renewal
from ort_convert.operators.releases import NEWEST_RELEASE, parse_release
from ort_convert.ort_format.models import build_file
from ort_convert.results import Report
from ort_convert.rewriting.draft import Draft
from ort_convert.roads.to_onnx import decode
from ort_convert.storage.atomic import check_distinct, staged
from ort_convert.storage.external import stage_side_files
from ort_convert.storage.formats import identify
from ort_convert.storage.onnx_file import read_onnx
from ort_convert.storage.ort_file import read_ort
from ort_convert.streams.payloads import SIZE_LIMIT, FileRange, Payload, length_of
from ort_convert.streams.source import Source, StrPath, open_source
from ort_convert.supplement.footer import read_footer
from ort_convert.supplement.restore import Supplement
from ort_convert.supplement.subtract import make_supplement

OWN_LEVELS, RUNTIME_LEVELS = ("cpu", "standard"), ("fixed", "runtime")
QDQ_WARNING = (
    "The model is in QDQ form, and the runtime never fuses a .ort file at load. Without --optimize "
    "it computes in float on the CPU, and can be several times slower."
)
FLOAT16_WARNING = (
    "The runtime's optimiser would cast float16 to float32, so the model is not optimised."
)
MADE_BY_OPTIMISER = "the runtime's optimiser made this, and the model converts without --optimize."


class Options(NamedTuple):
    """The keyword arguments of `to_ort`, and one that only the drop-in entry point has."""

    supplement: bool = True
    optimize: str | None = None
    runtime_version: str | None = None
    allow_unsupported: bool = False
    custom_op_library: StrPath | None = None
    target_platform: str | None = None
    optimization_level: str = "all"
    skip_rules: frozenset[str] = frozenset()

    def session_settings(self) -> runtime.Settings:
        return runtime.Settings(
            level=self.optimization_level,
            target_platform=self.target_platform,
            custom_op_library=self.custom_op_library,
        )

    def target(self) -> Target:
        """Check the options, and say what they mean to lowering."""
        if self.optimize not in (None, *OWN_LEVELS, *RUNTIME_LEVELS):
            raise ValueError(
                f"optimize is 'cpu', 'standard', 'fixed', 'runtime' or None, not {self.optimize!r}"
            )
        if self.target_platform not in (None, "arm", "amd64"):
            raise ValueError(f"target_platform is 'arm' or 'amd64', not {self.target_platform!r}")
        release = parse_release(self.runtime_version) if self.runtime_version else NEWEST_RELEASE
        library = self.custom_op_library
        if self.optimize in RUNTIME_LEVELS or library:
            runtime.require()
        probe = runtime.custom_type_probe(library) if library else None
        return Target(
            release=release, allow_unsupported=self.allow_unsupported, custom_output_types=probe
        )


class Encoded(NamedTuple):
    """An ORT file that is yet to be written."""

    pieces: list[Payload]
    lowered: Lowered
    exact: bool
    side_files: list[Path]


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
        check_distinct(destination, encoded.side_files)
        if make_folder:
            destination.parent.mkdir(parents=True, exist_ok=True)
        size = staging.write(destination, encoded.pieces)
    model, releases, warnings, _ = encoded.lowered
    return Report(
        source=str(source.path) if source.path else None,
        destination=str(destination),
        source_bytes=source.size,
        output_bytes=size,
        exact=encoded.exact,
        format_version=model.format_version,
        oldest_runtime=releases.oldest,
        warnings=tuple(warnings),
    )


@contextmanager
def encode(source: Source, options: Options) -> Iterator[Encoded]:
    """Plan the whole file, so that every refusal comes before any weight is copied."""
    target = options.target()
    if identify(source) == "ort":
        if options.optimize:
            raise UnsupportedModelError(
                "the runtime optimises ONNX models only. Run `to-onnx` on this file first."
            )
        if _is_outdated(source, target):
            with _restored(source) as restored:
                encoded = _within_limit(_from_onnx(restored, target, options))
                yield encoded._replace(side_files=[])
        else:
            yield _within_limit(_from_ort(source, target, options.supplement))
    elif options.optimize in RUNTIME_LEVELS:
        with _optimized(source, options, target) as encoded:
            yield encoded
    else:
        yield _within_limit(_from_onnx(source, target, options))
    source.check_unchanged()


def lower(source: OnnxModel, target: Target, options: Options | None = None) -> Lowered:
    level = options.optimize if options else None
    target = target._replace(repacks=level in OWN_LEVELS)
    draft = resolve(source, target)
    if level == "cpu":
        widen(draft, target)
    counts = _optimize(draft, options) if options and level in OWN_LEVELS else {}
    legalize(draft, target, is_widened=level == "cpu")
    lowered = check_and_wire(draft.model, target, draft.warnings)._replace(optimizations=counts)
    if options and level == "standard":
        from ort_convert.optimizing import Settings
        from ort_convert.optimizing.recording import with_saved_fusions

        settings = Settings(level, options.skip_rules, options.target_platform)
        lowered = with_saved_fusions(lowered, draft, settings)
    return lowered


def _optimize(draft: Draft, options: Options) -> dict[str, int]:
    from ort_convert.optimizing import Settings, optimize  # A plain conversion imports none of it.

    level = str(options.optimize)
    return optimize(draft, Settings(level, options.skip_rules, options.target_platform))


def _within_limit(encoded: Encoded) -> Encoded:
    if (size := sum(map(length_of, encoded.pieces))) >= SIZE_LIMIT:
        raise too_large(size)
    return encoded


def _from_onnx(source: Source, target: Target, options: Options) -> Encoded:
    model, source_map = read_onnx(source)
    supplement = options.supplement
    lowered = lower(model, target, options)
    if not options.optimize and _is_qdq(lowered.model):
        lowered.warnings.append(QDQ_WARNING)
    plain = build_file(lowered.model)
    pieces = [plain.tables, *plain.weights]
    if supplement:
        source_map.check_external_data()
        unused = (data for file in source_map.external.values() for data in file)
        spare = sum(data.length for data in unused if data not in plain.data)
        if plain.length + spare >= SIZE_LIMIT:  # Its positions would not fit the index.
            raise too_large(plain.length + spare)
        pieces.append(make_supplement(source, source_map, plain))
    return Encoded(pieces, lowered, supplement, [file.path for file in source_map.external])


def _is_qdq(model: OrtModel) -> bool:
    """Whether it has quantised values, but no operator that computes on them."""
    return any(":DequantizeLinear:" in identifier for identifier in model.resolver) and not any(
        "Integer" in identifier or ":QLinear" in identifier for identifier in model.resolver
    )


def _from_ort(source: Source, target: Target, supplement: bool) -> Encoded:
    file = read_ort(source)
    footer = read_footer(source)
    if footer is None:
        return _rewritten(file.model, target)
    # We wrote this file, so it is in order already, and its supplement needs it as it is.
    check_graph(file.model, raise_error)
    releases = supporting_releases(file.model, target, raise_error)
    if supplement:
        Supplement(source, footer)
    length = source.size if supplement else file.plain_length
    lowered = Lowered(file.model, releases, portability_warnings(file.model))
    return Encoded([FileRange(source, 0, length)], lowered, supplement, [])


def _rewritten(model: OrtModel, target: Target) -> Encoded:
    lowered = wire_and_check(model, target, renew(model, target))
    plain = build_file(lowered.model)
    return Encoded([plain.tables, *plain.weights], lowered, False, [])


def _is_outdated(source: Source, target: Target) -> bool:
    """Whether a file of ours has what we no longer write, since it keeps some builds out."""
    return read_footer(source) is not None and needs_renewal(read_ort(source).model, target)


@contextmanager
def _restored(source: Source) -> Iterator[Source]:
    from tempfile import TemporaryDirectory

    with TemporaryDirectory() as scratch:
        path = Path(scratch, f"{Path(scratch).name}.onnx")  # No side file has such a name.
        decoded = decode(source, portable=False)
        with staged() as staging:
            stage_side_files(staging, path, decoded.side_files)
            staging.write(path, decoded.pieces)
        with open_source(path) as restored:
            yield restored


@contextmanager
def _optimized(source: Source, options: Options, target: Target) -> Iterator[Encoded]:
    from tempfile import TemporaryDirectory

    model, source_map = read_onnx(source)
    source_map.check_external_data()
    with TemporaryDirectory() as scratch:
        theirs, ours = Path(scratch, "theirs.ort"), Path(scratch, "ours.ort")
        try:
            mode = "save" if options.optimize == "runtime" else None
            runtime.optimize(source, theirs, options.session_settings(), mode)
            with open_source(theirs) as optimized, staged() as staging:
                stored = read_ort(optimized).model
                if target.allow_unsupported and _widens_float16(model, stored):
                    encoded = _within_limit(_from_onnx(source, target, options))
                    encoded.lowered.warnings.append(FLOAT16_WARNING)
                else:
                    encoded = _within_limit(_rewritten(stored, target))
                size = staging.write(ours, encoded.pieces)
            if FLOAT16_WARNING not in encoded.lowered.warnings:
                runtime.check_loads(ours, options.custom_op_library)
        except ConvertError as error:
            # Our own refusal of the source, if there is one, names the place and the remedy.
            lower(model, target)
            if not error.place:
                raise
            raise type(error)(f"{MADE_BY_OPTIMISER} {error.cause}", error.place) from None
        with open_source(ours) as checked:
            side_files = [file.path for file in source_map.external]
            yield Encoded([FileRange(checked, 0, size)], encoded.lowered, encoded.exact, side_files)


def _widens_float16(source: Model, optimized: Model) -> bool:
    """The runtime's casts cannot be switched off. It names the values that it widens."""

    def widened(model: Model) -> set[str]:
        names = (name for graph in all_graphs(model.graph) for name in defined_names(graph))
        return {name for name in names if name.startswith("InsertedPrecisionFreeCast_")}

    return bool(widened(optimized) - widened(source))
