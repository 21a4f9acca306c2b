"""Hold a whole result to the provider and the build, which rules ask about only node by node."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from ort_convert.errors import Reporter, UnsupportedModelError
from ort_convert.graph.model import Model
from ort_convert.pipeline.finishing import Lowered
from ort_convert.target.target import PROVIDERS, Target

if TYPE_CHECKING:
    from ort_convert.passes.optimizing import Settings

SLACK = 1e-9
OPTIONAL = "spell_for_the_provider"  # It joins partitions, but may also begin new ones.


class Standing(NamedTuple):
    """With one provider."""

    share: float
    partitions: int
    work_left: int  # To the CPU. Folding may lower the share, and leave no more than before.

    def is_as_good_as(self, plain: "Standing") -> bool:
        if self.share < plain.share - SLACK and self.work_left > plain.work_left:
            return False
        return self.share > plain.share + SLACK or self.partitions <= plain.partitions


def standings(model: Model, target: Target) -> list[Standing]:
    from ort_convert.target.operators.multiply_adds import count_work
    from ort_convert.target.providers.estimate import partition_numbers

    work, found = count_work(model.graph).by_node, []
    for name in [target.provider] if target.provider else PROVIDERS:
        numbers = partition_numbers(model, name, target.release)
        taken, whole = sum(work.get(node, 0) for node in numbers), sum(work.values())
        found.append(
            Standing(taken / (whole or 1), max(numbers.values(), default=0), whole - taken)
        )
    return found


def fitted(
    attempt: Callable[["Settings"], Lowered],
    first: "Settings",
    plain: list[Standing],
    has_casts: bool,
) -> Lowered:
    """The first result that the build runs, and that no provider likes less than the plain one."""
    target = first.target

    def faults(lowered: Lowered) -> tuple[int, bool]:
        missing = len(target.build.lacks(lowered.model)) if target.build else 0
        pairs = zip(standings(lowered.model, target) if plain else [], plain, strict=True)
        return missing, not all(now.is_as_good_as(before) for now, before in pairs)

    best: tuple[tuple[int, bool], Lowered] | None = None
    for settings in _retreats(first, bool(plain), has_casts):
        lowered = attempt(settings)
        if plain and OPTIONAL in lowered.optimizations:
            other = attempt(settings._replace(skip_rules=settings.skip_rules | {OPTIONAL}))
            (ours,), (theirs,) = (standings(each.model, target) for each in (lowered, other))
            lowered = other if theirs.is_as_good_as(ours) and theirs != ours else lowered
        found = faults(lowered)
        if best is None or found < best[0]:
            best = found, lowered
        if not any(best[0]):
            break
    assert best
    return best[1]


def _retreats(first: "Settings", has_providers: bool, has_casts: bool) -> Iterator["Settings"]:
    from ort_convert.passes.optimizing import RULES
    from ort_convert.passes.optimizing.rule import Heed, Stage

    stages = {stage: {n for n, rule in RULES.items() if rule.stage is stage} for stage in Stage}
    quantized = {n for n, rule in RULES.items() if ".quantized." in rule.function.__module__}
    fusing = set().union(
        *(stages[s] for s in (Stage.RECOGNIZE, Stage.FOLD, Stage.FUSE, Stage.LAY_OUT))
    )
    reshaping = (stages[Stage.SIMPLIFY] | stages[Stage.SHARE]) - {
        "fold_constants",
        "remove_dead_node",
    }
    everything = RULES.keys() - {"spell_for_the_build"}
    steps = [quantized, fusing] if has_providers else []
    # For no provider in particular, constants are folded even if that lets one take a few nodes.
    if first.target.provider or first.target.build:
        steps += [reshaping, everything]
    heeds = list(Heed) if first.target.build else [first.heeds_build]
    skipped = set(first.skip_rules)
    for more in (set(), *steps):
        skipped |= {name for name in more if not RULES[name].is_required}
        fewer = first._replace(skip_rules=frozenset(skipped))
        for is_plain, heed in product((False, True) if has_casts else (False,), heeds):
            yield fewer._replace(heeds_build=heed, casts_plainly=is_plain)


def check_build(model: Model, target: Target, report: Reporter) -> None:
    if target.build and (missing := target.build.lacks(model)):
        report(
            UnsupportedModelError(
                f"the build lacks what the model needs, and no equivalent is known: "
                f"{'; '.join(f'({n}) {lack}' for n, lack in enumerate(missing, 1))}. Export the "
                "model without those, or add them to the build: `ops-config` merges this config "
                "with the model's."
                + "".join(f" {warning}" for warning in target.build.warnings)  # Often the cause.
            )
        )
