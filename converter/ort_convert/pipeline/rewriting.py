"""The stages of a conversion that optimises, shrinks the weights, or keeps to a reduced build."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from ort_convert.errors import ConvertError, Reporter, UnsupportedModelError
from ort_convert.graph.model import SHRUNK_TO, Model
from ort_convert.passes.lowering import legalize, needs_casts, widen, widen_plainly
from ort_convert.passes.lowering.ordering import order_for_memory, unname_token_sizes
from ort_convert.passes.optimizing import RULES, Outcome, Policy, optimize
from ort_convert.passes.optimizing.backends import build_backend, provider_backend
from ort_convert.passes.optimizing.context import CPU, STANDARD
from ort_convert.passes.optimizing.quantized.input_rounding import rounded_products
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.pipeline.finishing import Lowered, finish
from ort_convert.pipeline.fitting import check_build, coverage, on_shortfall
from ort_convert.pipeline.options import Options
from ort_convert.results import StoredWeight
from ort_convert.target.checks.support import check_support, releases_to_keep
from ort_convert.target.checks.wiring import wire
from ort_convert.target.operators.releases import Releases
from ort_convert.target.target import Target

if TYPE_CHECKING:
    from ort_convert.passes.compressing import WeightRequest

FOR_THE_CPU = "optimised for the CPU, and for no other execution provider; see --provider"
FOR_LONG_INPUTS = {"attend_head_by_head", "split_attention_by_heads"}
JOINING_RULE = "spell_for_the_provider"  # This rule joins partitions, but may also begin new ones.


def rewritten(draft: Draft, target: Target, options: Options, report: Reporter) -> Lowered:
    if options.weights == "int4" and options.level != CPU:
        raise UnsupportedModelError(
            "the ORT format holds no four-bit tensors, so only the CPU's own operators can read "
            "such weights. Use --weights int8, or --optimize cpu."
        )
    is_compared = bool(options.level) and not (options.weights or target.is_gpu)
    providers = target.providers_served(options.level == STANDARD) if is_compared else []
    if providers:
        legalize(plain := draft.copy(), target._replace(repacks=False))
    before = {provider: coverage(plain.model, provider, target) for provider in providers}
    request = _weight_request(draft, target, options) if options.weights else None
    if request and options.calibrate is not None:
        lowered, problems = _calibrated(draft, target, options, request)
    else:
        lowered, problems = _best(draft, target, options, request)
    for problem in problems:
        report(problem)
    for provider, plainly in before.items():
        after = coverage(lowered.model, provider, target)
        lowered.warnings.extend(on_shortfall(provider.name, plainly, after))
    check_build(lowered.model, target, report)
    return lowered


def _weight_request(draft: Draft, target: Target, options: Options) -> "WeightRequest":
    from ort_convert.passes import compressing

    names = compressing.Names(draft.model)  # The optimiser renames the weights.
    if options.weights != "float16" and options.level and not target.build:
        compressing.unfuse(draft, spells_steps=options.level == CPU and not target.is_gpu)
    return compressing.WeightRequest(options.weights or "", options.keep_float, names)


def _calibrated(
    draft: Draft, target: Target, options: Options, weights: "WeightRequest"
) -> tuple[Lowered, list[ConvertError]]:
    """Fold the float model, choose on it, and then let the optimiser fuse what was chosen."""
    from ort_convert.passes import calibrating
    from ort_convert.running.accuracy import DEFAULT_ERROR

    samples = calibrating.split_samples(options.calibrate, draft.model.graph, options.outputs)
    widen(draft, target)
    policy = _policy(draft, target, options, keeps_float16=False)
    early = policy._replace(
        skip_rules=policy.skip_rules | calibrating.LATE_RULES, heeds_build=False
    )
    warnings, rounded = [*draft.warnings], {n.outputs[0] for n in rounded_products(draft, target)}
    draft, folded = optimize(draft, early, rounded)
    draft.warnings = warnings  # The second optimiser gives its own again.
    request = calibrating.CalibrationRequest(
        samples, options.max_error, options.outputs, options.custom_op_library
    )

    def finished(draft: Draft, weights: "WeightRequest") -> tuple[Model, Sequence[StoredWeight]]:
        lowered, _ = _best(draft, target, options, weights)
        return lowered.model, lowered.weights

    found = calibrating.Calibrator(draft, policy, weights, request, finished).calibrate()
    lowered, problems = _best(found.draft, target, options, found.request)
    error = found.report.relative_error
    if options.max_error is None and (error is None or error > DEFAULT_ERROR):
        lowered.warnings.append(
            f"The relative error is above {DEFAULT_ERROR}. Set a limit with --max-error."
        )
    touched = {
        at: {*folded.touched.get(at, ()), *lowered.touched.get(at, ())}
        for at in {*folded.touched, *lowered.touched}
    }
    counts = Counter(folded.counts) + Counter(lowered.optimizations)
    return lowered._replace(
        optimizations=dict(sorted(counts.items())),
        touched=touched,
        notes=[*samples.notes, *lowered.notes],
        calibration=found.report,
    ), problems


def _best(
    draft: Draft, target: Target, options: Options, request: "WeightRequest | None"
) -> tuple[Lowered, list[ConvertError]]:
    """Convert once, or twice where only the whole result shows what suits the build or provider."""
    if not (target.build or (target.provider and not target.is_gpu)):
        return _converted(draft, target, options, request)
    recast = draft.copy() if target.build and needs_casts(draft, target) else None
    if recast:
        widen_plainly(recast, target)
    # Ignore the build at first: one made for our own file lacks the kernels of the steps between.
    convert = partial(_converted, target=target, request=request, heeds_build=False)
    best = convert(draft.copy(), options=options)
    if target.build and target.build.lacks(best[0].model):
        convert = partial(_converted, target=target, request=request)
        if recast and not target.build.lacks(wire(recast.model)):  # The plain file's types fit.
            draft, convert = recast, partial(convert, is_cast=True)
        best = convert(draft.copy(), options=options)
    if target.provider and JOINING_RULE in best[0].optimizations:
        fewer = options._replace(skip_rules=(*options.skip_rules, JOINING_RULE))
        other = convert(draft, options=fewer)
        joined, left = (coverage(x.model, target.provider, target) for x, _ in (best, other))
        if left.is_as_good_as(joined) and left != joined:
            return other
    return best


def _converted(
    draft: Draft,
    target: Target,
    options: Options,
    request: "WeightRequest | None",
    heeds_build: bool = True,
    is_cast: bool = False,
) -> tuple[Lowered, list[ConvertError]]:
    rounded = {node.outputs[0] for node in rounded_products(draft, target) if not target.is_gpu}
    keeps_float16 = target.provider_keeps_float16 and not is_cast
    if not (keeps_float16 or is_cast):
        widen(draft, target)
    policy = _policy(draft, target, options, keeps_float16)._replace(heeds_build=heeds_build)
    outcome = Outcome()
    if options.level or target.build:
        draft, outcome = optimize(draft, policy, rounded)
    weights: list[StoredWeight] = []
    notes: list[str] = []
    if request:
        from ort_convert.passes.compressing import compress

        weights, notes = compress(draft, policy, request)
        draft.model.metadata.append((SHRUNK_TO, request.form))
    legalize(draft, target, is_widened=not keeps_float16)
    if options.level or request:
        order_for_memory(draft.model.graph)
    if not FOR_LONG_INPUTS.isdisjoint(outcome.counts):
        unname_token_sizes(draft.model.graph)
    problems: list[ConvertError] = []
    lowered = finish(
        draft, target, problems.append, is_guarded=bool(options.level) and not target.provider
    )
    if options.level == CPU and not (options.is_level_named or target.is_gpu):
        notes.append(FOR_THE_CPU)
    if outcome.gains_from and not target.is_named:
        notes.append(_advice_on_releases(outcome.gains_from))
    lowered = lowered._replace(
        optimizations=outcome.counts,
        notes=notes,
        left=outcome.left,
        touched=outcome.touched,
        weights=weights,
    )
    if options.level == STANDARD and not target.is_gpu:
        lowered = _with_saved_fusions(lowered, draft, policy, problems.append)
    return lowered, problems


def _policy(draft: Draft, target: Target, options: Options, keeps_float16: bool) -> Policy:
    level = options.level or STANDARD
    optional = (name for name, rule in RULES.items() if not rule.is_required)
    providers = target.providers_served(is_standard=level == STANDARD)
    return Policy(
        level=level,
        target=target,
        releases=releases_to_keep(draft.model, target),
        skip_rules=frozenset(
            options.skip_rules if options.level else {*optional} - {"spell_for_the_build"}
        ),
        providers=tuple(provider_backend(provider, target) for provider in providers),
        build=build_backend(target.build) if target.build else None,
        keeps_float16=keeps_float16,
        # A provider wants its weights constant, and the CPU would cast them in each run.
        widens_weights=(level == CPU or bool(target.provider))
        and not (keeps_float16 or target.is_gpu),
        explains=options.explain,
        will_shrink=bool(options.weights),
    )


def _with_saved_fusions(
    lowered: Lowered, draft: Draft, policy: Policy, report: Reporter
) -> Lowered:
    from ort_convert.passes.optimizing.saved_fusions import save_fusions

    wired = Draft(lowered.model, draft.release, draft.shapes, draft.fresh_name)
    counts = save_fusions(wired, policy) + Counter(lowered.optimizations)
    return lowered._replace(
        releases=check_support(lowered.model, policy.target, report).releases,
        optimizations=dict(sorted(counts.items())),
        warnings=lowered.warnings + wired.warnings,
    )


def _advice_on_releases(gains: Releases) -> str:
    more = f", and more so from {gains.newest}" * (gains != gains.first)
    return (
        f"name your app's release with --runtime-version: from {gains.oldest} on, that makes a "
        f"faster file{more}"
    )
