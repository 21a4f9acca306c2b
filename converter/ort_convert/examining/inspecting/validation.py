"""Every problem of a model at once, found by the checks that conversion itself runs."""

from collections import Counter
from collections.abc import Iterator

from ort_convert.errors import ConvertError, InvalidModelError, printable, quote
from ort_convert.findings import Problem, Validation
from ort_convert.formats.onnx.protos import declared_types
from ort_convert.formats.ort.models import OLDEST_MOBILE_VERSION
from ort_convert.formats.storage.formats import MODEL_SUFFIXES, identify
from ort_convert.formats.storage.onnx_file import read_onnx
from ort_convert.formats.storage.ort_file import OrtFile, check_not_cut_off, read_ort
from ort_convert.formats.supplement.restore import open_supplement
from ort_convert.graph.model import Model
from ort_convert.graph.streams.payloads import SIZE_LIMIT
from ort_convert.graph.streams.progress import report_progress
from ort_convert.graph.streams.source import Source
from ort_convert.graph.value_types import Sizing, types_agree
from ort_convert.graph.walk import all_graphs, all_operations
from ort_convert.passes.lowering import needs_casts
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.pipeline.finishing import Lowered
from ort_convert.pipeline.options import Options
from ort_convert.pipeline.stages import drafted, lower_draft
from ort_convert.target.checks.limits import too_large, verifier_errors
from ort_convert.target.checks.portability import portability_warnings
from ort_convert.target.checks.stored import check_graph
from ort_convert.target.checks.support import KernelFaultError, check_support
from ort_convert.target.checks.wiring import schema_of
from ort_convert.target.checks.wiring_faults import wiring_faults
from ort_convert.target.operators.releases import NO_RELEASES
from ort_convert.target.target import Target


class Diagnosis:
    """What the checks have found so far."""

    def __init__(self) -> None:
        self.errors: list[ConvertError] = []
        self.warnings: list[str] = []
        self.releases = NO_RELEASES

    @property
    def oldest_runtime(self) -> str | None:
        return None if self.errors else self.releases.oldest


def validate_source(source: Source, options: Options) -> Validation:
    target, diagnosis = options.target(), Diagnosis()
    try:
        kind = identify(source)
        diagnosis.errors += _name_faults(source, kind)
        if kind == "ort":
            refuse_sizes(options.sizing)
            check_ort(source, read_ort(source), target, diagnosis)
        else:
            _check_onnx(source, target, diagnosis, options)
    except ConvertError as error:
        diagnosis.errors.append(error)
    problems = dict.fromkeys(
        Problem(error.place, printable(error.cause)) for error in diagnosis.errors
    )
    return Validation(
        not problems, tuple(problems), tuple(diagnosis.warnings), diagnosis.oldest_runtime
    )


def refuse_sizes(sizing: Sizing) -> None:
    if sizing:
        raise ConvertError("the sizes of an ORT file are set. Give them for its source.")


def _name_faults(source: Source, kind: str) -> Iterator[ConvertError]:
    """The runtime tells the format of a file by its suffix."""
    suffix = source.path.suffix.lower() if source.path else ""
    if suffix in MODEL_SUFFIXES and suffix != f".{kind}":
        remedy = "Rename it to .onnx, and run `to-ort`" if kind == "onnx" else "Rename it to .ort"
        yield InvalidModelError(
            f"the file is {kind.upper()}, but the runtime takes it for {suffix[1:].upper()} by its "
            f"name. {remedy}."
        )


def _check_onnx(source: Source, target: Target, diagnosis: Diagnosis, options: Options) -> None:
    model, source_map = read_onnx(source)
    report_progress("checking", 1 / 3)
    draft = drafted(model, target, options, diagnosis.errors.append)
    report_progress("checking", 2 / 3)
    diagnosis.warnings += _harmless_faults(model, draft.model)
    if source_map.external_errors:  # The rules would need the missing weights.
        target, options = target._replace(repacks=False), options._replace(optimize=None)
    lowered = check_draft(draft, target, diagnosis, options)
    reported = {error.cause for error in diagnosis.errors}
    diagnosis.errors += [e for e in source_map.external_errors if e.cause not in reported]
    diagnosis.warnings += lowered.warnings


def check_draft(draft: Draft, target: Target, diagnosis: Diagnosis, options: Options) -> Lowered:
    """Run the remaining stages of `to-ort`, and collect their errors."""
    is_unsound = any(isinstance(error, InvalidModelError) for error in diagnosis.errors)
    if is_unsound and needs_casts(draft, target):
        target = target._replace(allow_unsupported=True)  # Casts need a sound graph.
    if diagnosis.errors:  # The rules need a sound graph too.
        target, options = target._replace(repacks=False), options._replace(optimize=None)
    lowered = lower_draft(draft, target, options, diagnosis.errors.append)
    diagnosis.releases = lowered.releases
    return lowered


def _harmless_faults(source: Model, lowered: Model) -> Iterator[str]:
    """What is wrong with a model, but does no harm to its conversion."""
    for name, declared in declared_types(source.graph).items():
        inferred = lowered.graph.types.get(name)
        if inferred and not types_agree(declared, inferred):
            yield f"The declared type or shape of {quote(name)} is wrong, and is ignored."
    for graph in all_graphs(source.graph):
        for name, count in Counter(graph.constant_names).items():
            if count > 1:
                yield f"The initializer {quote(name)} is defined {count} times; the last counts."


def check_ort(
    source: Source, file: OrtFile, target: Target, diagnosis: Diagnosis, reads_weights: bool = True
) -> None:
    """A file may be meant for another provider, so only a named release must have its kernels."""
    model, report = file.model, diagnosis.errors.append
    report_progress("checking", 0)
    check_graph(model, report)
    report_progress("checking", 1 / 3)
    diagnosis.errors += wiring_faults(model)
    report_progress("checking", 2 / 3)
    diagnosis.errors += verifier_errors(file.table_count, file.table_depth)
    if source.size >= SIZE_LIMIT:
        report(too_large(source.size))
    lacking: list[ConvertError] = []
    diagnosis.releases, doubts = check_support(model, target, lacking.append)
    diagnosis.warnings += doubts
    for lack in lacking:
        if target.is_named or isinstance(lack, KernelFaultError):
            report(lack)
        else:
            diagnosis.warnings.append(str(lack))
    if target.is_gpu:
        from ort_convert.target.providers.webgpu import KNOWN_RELEASES, hazards

        release = target.release & KNOWN_RELEASES or KNOWN_RELEASES.first
        diagnosis.releases &= KNOWN_RELEASES
        for place, cause, is_silent in hazards(model, release):
            outcome = "may be silently wrong" if is_silent else "fails"
            remedy = "Convert the source with --provider webgpu"
            report(ConvertError(f"on WebGPU this {outcome}: {cause}. {remedy}.", place))
    for label in sorted({op.label for op in all_operations(model.graph) if not schema_of(op)}):
        diagnosis.warnings.append(f"The app must register the custom operator {printable(label)}.")
    diagnosis.warnings += portability_warnings(model)
    if model.format_version < OLDEST_MOBILE_VERSION:
        diagnosis.warnings.append(
            f"Minimal builds do not load format version {model.format_version}. Run `to-ort` on "
            "the file, with -o, to renew it."
        )
    try:
        if not open_supplement(source, reads_weights):
            check_not_cut_off(source, file)
    except ConvertError as error:
        report(error)
