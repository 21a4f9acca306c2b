"""Why a rewrite is given up."""

from enum import Enum, auto


class Cause(Enum):
    """The kind of obstacle, by which a report can name the remedy."""

    READERS = auto()  # A value inside the pattern has another reader, or is an output.
    OPEN_SIZE = auto()  # A size or a rank is not known.
    OVERRIDABLE = auto()  # A weight is also an input of the graph.
    RELEASE = auto()  # A targeted release lacks what the newest has.
    LEVEL = auto()  # Only the level `cpu` may make this rewrite.
    PROVIDER = auto()  # The provider takes the nodes as they are, and not the result.
    BUILD = auto()  # The reduced build lacks a kernel.
    OPSET = auto()  # The model's opset lacks the operator.
    ROUNDING = auto()  # The result could change by more than its last bits.
    FILE_SIZE = auto()  # The file would grow.
    STORAGE = auto()  # The node expands a constant that is stored compactly on purpose.
    OTHER = auto()


class NotExpressibleError(Exception):
    """The rewrite cannot be made, for a reason that users may see. The graph is unchanged."""

    def __init__(self, reason: str, cause: Cause = Cause.OTHER) -> None:
        super().__init__(reason)
        self.cause = cause


class NoMatchError(NotExpressibleError):
    """The pattern is not there, so there is nothing to report."""
