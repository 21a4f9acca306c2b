"""What a model is lowered for."""

from collections.abc import Callable
from typing import NamedTuple

from ort_convert.model import Model
from ort_convert.operators.catalogue import NEWEST_RELEASE
from ort_convert.value_types import ValueType


class Target(NamedTuple):
    release: int = NEWEST_RELEASE
    allow_unsupported: bool = False
    # Loads a model of one custom operator with its library, and tells the output types.
    custom_output_types: Callable[[Model], list[ValueType]] | None = None
