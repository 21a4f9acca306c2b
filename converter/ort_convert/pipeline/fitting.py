"""Judge a whole result for the provider and the build, which rules ask about only node by node."""

from collections.abc import Iterator
from typing import NamedTuple

from ort_convert.errors import Reporter, UnsupportedModelError
from ort_convert.graph.model import Model
from ort_convert.target.facts import Provider
from ort_convert.target.target import Target

SLACK = 1e-9


class Coverage(NamedTuple):
    """How much of a model one provider takes."""

    share: float
    partitions: int
    work_left: int  # Folding may lower the share, and yet leave the CPU no more than before.

    def is_as_good_as(self, other: "Coverage") -> bool:
        if self.share < other.share - SLACK and self.work_left > other.work_left:
            return False
        return self.share > other.share + SLACK or self.partitions <= other.partitions


def coverage(model: Model, provider: Provider, target: Target) -> Coverage:
    from ort_convert.target.operators.multiply_adds import count_work
    from ort_convert.target.providers.estimate import partition_numbers

    work = count_work(model.graph).by_node
    numbers = partition_numbers(model, provider, target.release)
    taken, whole = sum(work.get(node, 0) for node in numbers), sum(work.values())
    return Coverage(taken / (whole or 1), max(numbers.values(), default=0), whole - taken)


def on_shortfall(name: str, plain: Coverage, now: Coverage) -> Iterator[str]:
    if not now.is_as_good_as(plain):
        yield (
            f"By our estimate, {name} takes {now.share:.0%} of the work in {now.partitions} "
            f"partitions, where it takes {plain.share:.0%} in {plain.partitions} of the file made "
            "with --optimize none. Time both on the device."
        )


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
