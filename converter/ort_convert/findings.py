"""What `diff`, `verify` and `validate` return. The commands' `--json` prints the same fields."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Difference:
    """One place in which two models differ."""

    path: str
    description: str
    differing_elements: int | None = None
    """For the data of two tensors of one type and shape."""
    largest_error: float | None = None
    """The largest absolute difference among them; None for strings, or where it is not finite."""


@dataclass(frozen=True)
class OutputComparison:
    """One output of the source and of the converted model, run on the same inputs."""

    name: str
    matches: bool
    largest_error: float | None
    """The largest absolute difference; None where there is no finite one."""
    allowed_error: float | None = None
    """What the difference was held to. Both are of the run that failed, or else differed most."""
    input_set: str = ""
    """The name of that run's inputs."""


@dataclass(frozen=True)
class Verification:
    """Whether a converted file gives its source back, and with `run`, computes the same."""

    ok: bool
    identical: bool
    """The restored files equal the source's, byte for byte."""
    differences: tuple[Difference, ...]
    outputs: tuple[OutputComparison, ...]
    notes: tuple[str, ...]
    input_sets: tuple[str, ...] = ()
    """The names of the sets of inputs that both models ran on."""


@dataclass(frozen=True)
class Problem:
    """A reason why a model would be refused, or would not load."""

    place: str
    """Such as `graph.node[12] "conv1"`; empty for the model as a whole."""
    message: str


@dataclass(frozen=True)
class Validation:
    """Everything that is wrong with a model."""

    ok: bool
    problems: tuple[Problem, ...]
    warnings: tuple[str, ...]
    oldest_runtime: str | None
