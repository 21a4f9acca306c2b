"""The record of one fault of a kernel."""

from collections.abc import Callable
from typing import NamedTuple

from ort_convert.target.operators.releases import ALL_RELEASES, Releases, releases_before
from ort_convert.target.operators.typed_node import TypedNode

Applies = Callable[[TypedNode], object]
# `applies` returns this if only some inputs meet the fault. That gives a warning, not a refusal.
FOR_SOME_INPUTS = object()


class KernelFault(NamedTuple):
    """A fault of older releases applies wherever the known sizes do not rule it out."""

    labels: str  # The operators, as `labels_in` reads them.
    condition: str  # The words that follow "cannot compute OPERATOR" in a message.
    releases: Releases  # The releases that have the fault.
    applies: Applies
    remedy: str = "Export it in another form"
    is_silent: bool = False  # Whether the file can load and run, to a wrong result.
    is_on_arm: bool = False  # Whether only some ARM processors have the fault.
    # Whether only rules avoid the fault: the operator allows it, or the app may never meet it.
    binds_only_rules: bool = False
    is_certain: bool = True  # False where `applies` returned FOR_SOME_INPUTS.


def always_refused(labels: str, condition: str, applies: Applies, remedy: str) -> KernelFault:
    """Every release refuses such a node."""
    return KernelFault(labels, condition, ALL_RELEASES, applies, remedy)


def refused_before(release: str, labels: str, condition: str, applies: Applies) -> KernelFault:
    """Older releases refuse such a node."""
    return KernelFault(labels, condition, releases_before(release), applies)


def wrong_before(release: str, labels: str, condition: str, applies: Applies) -> KernelFault:
    """Older releases may run such a node and compute something else."""
    return KernelFault(labels, condition, releases_before(release), applies, is_silent=True)
