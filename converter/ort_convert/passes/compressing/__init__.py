"""Store weights in fewer bits. This is the one stage that changes what a model computes."""

import numpy as np

from ort_convert.passes.compressing import advice
from ort_convert.passes.compressing.applying import apply
from ort_convert.passes.compressing.choosing import WeightRequest, choose
from ort_convert.passes.compressing.names import Names
from ort_convert.passes.compressing.unfusing import unfuse
from ort_convert.passes.optimizing.context import Policy
from ort_convert.passes.rewriting.draft import Draft
from ort_convert.passes.rewriting.editor import Editor
from ort_convert.results import StoredWeight

__all__ = ["Names", "WeightRequest", "compress", "unfuse"]


def compress(
    draft: Draft, policy: Policy, request: WeightRequest
) -> tuple[list[StoredWeight], list[str]]:
    """Return each weight's form, and notes for the user."""
    root = Editor(draft)
    providers = policy.providers if policy.target.provider else ()
    policy = policy._replace(providers=providers, heeds_build=True, is_last=True)
    with np.errstate(all="ignore"):  # A weight's loss shows whether it overflows.
        recipe = choose(root, policy, request)
        advice.check_provider(recipe, request, policy)
        weights = [*request.stored, *(choice.described(request.names) for choice in recipe.choices)]
        notes = [] if request.stored else list(advice.on_speed(root, recipe, request.form, policy))
        draft.warnings += advice.warnings(root, recipe, request, policy, weights)
        apply(root, recipe, policy)
    return weights, notes
