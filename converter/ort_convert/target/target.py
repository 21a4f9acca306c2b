"""What a model is lowered for."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ort_convert.graph.model import Graph, Model, Node
from ort_convert.graph.value_types import ValueType
from ort_convert.target.operators.releases import NEWEST_RELEASE, Releases

PROVIDERS = ("coreml", "coreml-neuralnetwork", "nnapi")


class Build(Protocol):
    """A reduced build of the runtime, which has only some kernels."""

    warnings: list[str]

    def has(self, node: Node, graph: Graph) -> bool:
        """Whether it runs a node, whose values the graph gives types."""

    def lacks(self, model: Model) -> list[str]: ...


class Target(NamedTuple):
    release: Releases = NEWEST_RELEASE
    allow_unsupported: bool = False
    repacks: bool = False  # Whether the optimiser will get to four-bit weights before the format.
    # Loads a model of one custom operator with its library, and tells the output types.
    custom_output_types: Callable[[Model], list[ValueType]] | None = None
    is_named: bool = False  # Whether the user gave the release.
    platform: str | None = None
    provider: str | None = None
    build: Build | None = None

    @property
    def provider_keeps_float16(self) -> bool:
        """Whether the float16 nodes that the provider takes get no casts for the CPU."""
        return self.provider == "coreml"

    @property
    def is_arm(self) -> bool:
        """It lets a file keep what only ARM runs. Lowering never makes such nodes."""
        return self.platform == "arm"
