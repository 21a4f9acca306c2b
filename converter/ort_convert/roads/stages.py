"""From an ONNX model in memory to the model of an ORT file."""

from functools import partial
from typing import TYPE_CHECKING

from ort_convert.checks.target import Target
from ort_convert.checks.verdict import Lowered, check_and_wire
from ort_convert.graph.model import OnnxModel
from ort_convert.lowering import legalize, resolve, widen
from ort_convert.rewriting.draft import Draft
from ort_convert.roads.options import OWN_LEVELS, Options

if TYPE_CHECKING:  # The optimiser is imported where it is used: a plain conversion does without.
    from ort_convert.optimizing import Settings


def lower(source: OnnxModel, target: Target, options: Options | None = None) -> Lowered:
    options = options or Options()
    level = options.optimize
    target = target._replace(repacks=level in OWN_LEVELS)
    draft = resolve(source, target, sizing=options.sizing)
    counts = _optimize(draft, target, options) if level in OWN_LEVELS else {}
    legalize(draft, target, is_widened=level == "cpu")
    lowered = check_and_wire(draft.model, target, draft.warnings)._replace(optimizations=counts)
    return _with_saved_fusions(lowered, draft, options) if level == "standard" else lowered


def _optimize(draft: Draft, target: Target, options: Options) -> dict[str, int]:
    from ort_convert.optimizing import optimize

    if options.optimize == "cpu":
        widen(draft, target)
    return optimize(draft, _settings(options))


def _with_saved_fusions(lowered: Lowered, draft: Draft, options: Options) -> Lowered:
    from ort_convert.optimizing.recording import with_saved_fusions

    return with_saved_fusions(lowered, draft, _settings(options))


def _settings(options: Options) -> "Settings":
    from ort_convert.optimizing import Settings

    return Settings(
        level=str(options.optimize),
        skip_rules=options.skip_rules,
        target_platform=options.target_platform,
        casts_follow=options.optimize == "standard" and not options.allow_unsupported,
        on_progress=partial(options.on_progress, "optimising") if options.on_progress else None,
    )
