"""From an ONNX model in memory to the model of an ORT file."""

from functools import partial

from ort_convert.checks.support import releases_to_keep
from ort_convert.checks.verdict import Lowered, check_and_wire
from ort_convert.errors import Reporter, raise_error
from ort_convert.graph.model import FIRST_IR_WITH_FREE_INITIALIZERS, OnnxModel
from ort_convert.lowering import legalize, resolve, widen
from ort_convert.lowering.sizing import fix_weights
from ort_convert.operators.releases import Releases
from ort_convert.operators.target import Target
from ort_convert.pipeline.options import Options
from ort_convert.rewriting.draft import Draft

FOR_THE_CPU = (
    "optimised for the CPU; for CoreML, NNAPI or another provider, use --optimize standard"
)


def lower(source: OnnxModel, target: Target, options: Options) -> Lowered:
    return lower_draft(drafted(source, target, options), target, options)


def drafted(
    source: OnnxModel, target: Target, options: Options, report: Reporter = raise_error
) -> Draft:
    if options.constant_weights and source.ir_version >= FIRST_IR_WITH_FREE_INITIALIZERS:
        fix_weights(source.graph)
    return resolve(source, target, report, options.sizing)


def lower_draft(
    draft: Draft, target: Target, options: Options, report: Reporter = raise_error
) -> Lowered:
    if options.level:
        return _optimized(draft, target, options, report)
    legalize(draft, target)
    return check_and_wire(draft.model, target, draft.warnings, report)


def _optimized(draft: Draft, target: Target, options: Options, report: Reporter) -> Lowered:
    # Imported here: a plain conversion does without.
    from ort_convert.optimizing import Settings, optimize
    from ort_convert.optimizing.quantized.consent import rounded_products
    from ort_convert.optimizing.recording import with_saved_fusions

    rounded = rounded_products(draft)
    widen(draft, target)
    settings = Settings(
        level=str(options.level),
        target=target,
        releases=releases_to_keep(draft.model, target),
        skip_rules=options.skip_rules,
        on_progress=partial(options.on_progress, "optimising") if options.on_progress else None,
    )
    counts, gains_from, left = optimize(draft, settings, rounded)
    legalize(draft, target, is_widened=True)
    lowered = check_and_wire(draft.model, target, draft.warnings, report)
    notes = [_advice_on_releases(gains_from)] if gains_from and not target.is_named else []
    if options.level == "cpu" and not options.is_level_named:
        notes.insert(0, FOR_THE_CPU)
    lowered = lowered._replace(optimizations=counts, notes=notes, left=left)
    if settings.level == "standard":
        return with_saved_fusions(lowered, draft, settings, report)
    return lowered


def _advice_on_releases(gains: Releases) -> str:
    more = f", and more so from {gains.newest}" * (gains != gains.first)
    return (
        f"name your app's release with --runtime-version: from {gains.oldest} on, that makes a "
        f"faster file{more}"
    )
