"""What a model is lowered for."""

from collections.abc import Callable
from typing import NamedTuple

from ort_convert.graph.model import Model
from ort_convert.graph.value_types import ValueType
from ort_convert.operators.releases import NEWEST_RELEASE, Releases


class Target(NamedTuple):
    release: Releases = NEWEST_RELEASE
    allow_unsupported: bool = False
    repacks: bool = False  # Whether the optimiser will get to four-bit weights before the format.
    # Loads a model of one custom operator with its library, and tells the output types.
    custom_output_types: Callable[[Model], list[ValueType]] | None = None
    is_named: bool = False  # Whether the user gave the release.
    platform: str | None = None

    @property
    def is_arm(self) -> bool:
        """It lets a file keep what only ARM runs. Lowering never makes such nodes."""
        return self.platform == "arm"
