"""From an ONNX model in memory to the model of an ORT file."""

from functools import partial

from ort_convert.checks.support import releases_to_keep
from ort_convert.checks.verdict import Lowered, check_and_wire
from ort_convert.graph.model import OnnxModel
from ort_convert.lowering import legalize, resolve, widen
from ort_convert.operators.releases import Releases
from ort_convert.operators.target import Target
from ort_convert.pipeline.options import Options
from ort_convert.rewriting.draft import Draft


def lower(source: OnnxModel, target: Target, options: Options) -> Lowered:
    draft = resolve(source, target, sizing=options.sizing)
    if options.level:
        return _optimized(draft, target, options)
    legalize(draft, target)
    return check_and_wire(draft.model, target, draft.warnings)


def _optimized(draft: Draft, target: Target, options: Options) -> Lowered:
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
    lowered = check_and_wire(draft.model, target, draft.warnings)
    notes = [_advice_on_releases(gains_from)] if gains_from and not target.is_named else []
    lowered = lowered._replace(optimizations=counts, notes=notes, left=left)
    if settings.level == "standard":
        return with_saved_fusions(lowered, draft, settings)
    return lowered


def _advice_on_releases(gains: Releases) -> str:
    more = f", and more so from {gains.newest}" * (gains != gains.first)
    return (
        f"name your app's release with --runtime-version: from {gains.oldest} on, that makes a "
        f"faster file{more}"
    )
