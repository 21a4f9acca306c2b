"""From an ONNX model in memory to the model of an ORT file."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ort_convert.errors import ConvertError, Reporter, UnsupportedModelError, raise_error
from ort_convert.graph.model import FIRST_IR_WITH_FREE_INITIALIZERS, SHRUNK_TO, Model, OnnxModel
from ort_convert.graph.walk import all_graphs
from ort_convert.passes.lowering import legalize, needs_casts, resolve, widen, widen_plainly
from ort_convert.passes.lowering.sizing import fix_weights
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.pipeline.finishing import Lowered, check_and_wire
from ort_convert.pipeline.fitting import Standing, check_build, fitted, standings
from ort_convert.pipeline.options import Options
from ort_convert.results import StoredWeight
from ort_convert.target.checks.support import releases_to_keep
from ort_convert.target.operators.releases import Releases
from ort_convert.target.target import Target

if TYPE_CHECKING:
    from ort_convert.passes.optimizing import Settings

    Compress = Callable[[Draft, Settings], tuple[list[StoredWeight], list[str]]]

FOR_THE_CPU = "optimised for the CPU, and for no other execution provider; see --provider"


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
    # A source that has this mark is itself what the file must match.
    draft.model.metadata = [entry for entry in draft.model.metadata if entry[0] != SHRUNK_TO]
    if target.build:
        draft.warnings += target.build.warnings
    if options.level or options.weights or target.build:
        lowered = _rewritten(draft, target, options, report)
        check_build(lowered.model, target, report)
        return lowered
    legalize(draft, target)
    return check_and_wire(draft.model, target, draft.warnings, report)


def _rewritten(draft: Draft, target: Target, options: Options, report: Reporter) -> Lowered:
    # Imported here: a plain conversion does without.
    from ort_convert.passes.optimizing import RULES, Settings
    from ort_convert.passes.optimizing.quantized.consent import rounded_products

    compress = _compressor(draft, options) if options.weights else None
    rounded = {n.outputs[0] for n in rounded_products(draft, releases_to_keep(draft.model, target))}
    is_for_providers = bool(options.level) and (options.level != "cpu" or bool(target.provider))
    plain = _plain_standings(draft, target) if is_for_providers and not compress else []
    recast = _copy_of(draft) if target.build and needs_casts(draft, target) else None
    if recast:
        widen_plainly(recast, target)
    if not target.provider_keeps_float16:
        widen(draft, target)
    unasked = {name for name, rule in RULES.items() if not rule.is_required} - {
        "spell_for_the_build"
    }
    settings = Settings(
        level=options.level or "standard",
        target=target,
        releases=releases_to_keep(draft.model, target),
        skip_rules=options.skip_rules if options.level else frozenset(unasked),
        on_progress=_following(options, "optimising"),
        will_shrink=bool(options.weights),
    )
    if not plain and not target.build:
        return _attempt(draft, settings, rounded, compress, options, report)
    problems: dict[Model, list[ConvertError]] = {}

    def attempt(settings: Settings) -> Lowered:
        found: list[ConvertError] = []
        start = recast if recast and settings.casts_plainly else draft
        lowered = _attempt(_copy_of(start), settings, rounded, compress, options, found.append)
        problems[lowered.model] = found
        return lowered

    lowered = fitted(attempt, settings, plain, has_casts=bool(recast))
    for problem in problems[lowered.model]:
        report(problem)
    return lowered


def _plain_standings(draft: Draft, target: Target) -> list[Standing]:
    plain = _copy_of(draft)
    legalize(plain, target._replace(repacks=False))
    return standings(plain.model, target)


def _copy_of(draft: Draft) -> Draft:
    """With all that inference has found, or rules would see less than in the draft itself."""
    from ort_convert.passes.optimizing.fallback import copied

    graph = copied(draft.model.graph, {})
    for old, new in zip(all_graphs(draft.model.graph), all_graphs(graph), strict=True):
        new.integers = dict(old.integers)
    model = draft.model.with_graph(graph, dict(draft.model.opsets))
    copy = Draft(model, draft.release, draft.shapes, draft.fresh_name)
    copy.warnings += draft.warnings
    return copy


def _attempt(
    draft: Draft,
    settings: "Settings",
    rounded: set[str],
    compress: "Compress | None",
    options: Options,
    report: Reporter,
) -> Lowered:
    from ort_convert.passes.optimizing import Outcome, optimize
    from ort_convert.passes.optimizing.recording import with_saved_fusions

    target = settings.target
    outcome = optimize(draft, settings, rounded) if options.level or target.build else Outcome()
    counts, gains_from, left, touched = outcome
    weights, notes = compress(draft, settings) if compress else ([], [])
    legalize(draft, target, is_widened=not settings.spares_float16)
    lowered = check_and_wire(draft.model, target, draft.warnings, report)
    if options.level == "cpu" and not options.is_level_named:
        notes.append(FOR_THE_CPU)
    if gains_from and not target.is_named:
        notes.append(_advice_on_releases(gains_from))
    lowered = lowered._replace(
        optimizations=counts, notes=notes, left=left, touched=touched, weights=weights
    )
    if options.level == "standard":
        asked = settings._replace(skip_rules=options.skip_rules)
        return with_saved_fusions(lowered, draft, asked, report)
    return lowered


def _compressor(draft: Draft, options: Options) -> "Compress":
    """It learns the names of the weights now, and runs after the optimiser."""
    from ort_convert.passes.compressing import Choice, Names, compress

    if options.weights == "int4" and options.level != "cpu":
        raise UnsupportedModelError(
            "the ORT format holds no four-bit tensors, so only the CPU's own operators can read "
            "such weights. Use --weights int8, or --optimize cpu."
        )
    choice = Choice(str(options.weights), options.keep_float, _following(options, "shrinking"))
    draft.model.metadata = [*draft.model.metadata, (SHRUNK_TO, choice.form)]
    return partial(compress, choice=choice, names=Names(draft.model.graph))


def _following(options: Options, stage: str) -> Callable[[float], None] | None:
    return partial(options.on_progress, stage) if options.on_progress else None


def _advice_on_releases(gains: Releases) -> str:
    more = f", and more so from {gains.newest}" * (gains != gains.first)
    return (
        f"name your app's release with --runtime-version: from {gains.oldest} on, that makes a "
        f"faster file{more}"
    )
