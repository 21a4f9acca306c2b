"""What a file is for: a release of the runtime, a platform, a provider and a build."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ort_convert.graph.model import Graph, Model, Node
from ort_convert.graph.value_types import ValueType
from ort_convert.target.facts import ANY_PLATFORM, PROVIDERS, Platform, Provider
from ort_convert.target.operators.releases import NEWEST_RELEASE, Releases


class Build(Protocol):
    """A reduced build of the runtime, which has only some kernels."""

    warnings: list[str]

    def has(self, node: Node, graph: Graph) -> bool:
        """Whether the build runs a node. The graph gives the types of its values."""

    def lacks(self, model: Model) -> list[str]:
        """Name each operator or type that the model needs and the build lacks."""


class Target(NamedTuple):
    release: Releases = NEWEST_RELEASE
    allow_unsupported: bool = False
    repacks: bool = False  # Whether the optimiser will run, and can repack four-bit weights.
    # This loads a model of one custom operator with its library, and returns the output types.
    custom_output_types: Callable[[Model], list[ValueType]] | None = None
    is_named: bool = False  # Whether the user gave the release.
    platform: Platform = ANY_PLATFORM
    provider: Provider | None = None
    build: Build | None = None

    @property
    def provider_keeps_float16(self) -> bool:
        """Whether the float16 nodes that the provider takes get no casts for the CPU."""
        return bool(self.provider and self.provider.float16_warning)

    @property
    def is_gpu(self) -> bool:
        return bool(self.provider and self.provider.is_gpu)

    def providers_served(self, is_standard: bool) -> list[Provider]:
        """The providers from which no rewrite may take work."""
        if self.provider:
            return [self.provider]
        return [each for each in PROVIDERS.values() if is_standard and each.shapes_standard]
