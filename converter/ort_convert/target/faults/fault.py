"""What a fault of a kernel is, and what its condition may ask about a node."""

from collections.abc import Callable
from typing import NamedTuple

from ort_convert.target.operators.releases import Releases
from ort_convert.target.operators.typed_node import TypedNode

MS = "com.microsoft."
# What a condition returns if only some inputs meet the fault. That gives a warning, not a refusal.
FOR_SOME_INPUTS = object()


class KernelFault(NamedTuple):
    """A fault of older releases applies wherever the known sizes do not rule it out."""

    labels: str  # The operators, with spaces between them.
    condition: str  # It follows "cannot compute OPERATOR".
    releases: Releases  # Those that have the fault.
    applies: Callable[[TypedNode], object]
    remedy: str = "Export it in another form"
    is_silent: bool = False  # Whether the file can load and run, to a wrong result.
    is_on_arm: bool = False  # Whether only some ARM processors have the fault.
    # For a rounding that the operator allows, or an input that the app may never give.
    binds_only_rules: bool = False
    is_certain: bool = True  # False where the condition gave FOR_SOME_INPUTS.
