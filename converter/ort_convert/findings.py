"""What the functions that examine a model return. The commands' `--json` prints the same fields."""

from dataclasses import dataclass, field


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
class Flip:
    """A sample on which the converted model chooses otherwise than the source."""

    sample: str
    changed: int
    choices: int
    margin: float | None
    """The source's top score less its second, the largest of the changed rows. None for labels."""


@dataclass(frozen=True)
class OutputComparison:
    """One output of the source and of the converted model, run on the same inputs."""

    name: str
    matches: bool
    largest_error: float | None
    """The largest absolute difference; None where there is no finite one."""
    allowed_error: float | None = None
    """What the difference was held to; None if the file's parts were judged in its place.

    Both are of the run that failed, or else differed most.
    """
    input_set: str = ""
    """The name of that run's inputs."""
    judged: bool = True
    """If false, so is `matches`, yet no difference was found: the runs prove nothing about it."""
    relative_error: float | None = None
    """The RMS difference over the output's RMS, across all samples.

    For labels it is the share that changed.
    """
    cosine: float | None = None
    """The lowest cosine similarity of any sample."""
    agreement: float | None = None
    """The share of equal labels, or of scores with the same top choice. None for other outputs."""
    worst_sample: str = ""
    samples: int = 0
    sample_agreement: float | None = None
    """The share of samples on which every choice is the same."""
    flips: tuple[Flip, ...] = ()
    """The other samples, the one with the largest margin first."""
    by_spectrum: bool = False
    """The output is a waveform, so the relative error and the cosine are of its spectrum."""


@dataclass(frozen=True, kw_only=True)
class Location:
    """A part of the source's graph, and the error at its end."""

    node: str
    """The layer to suspect, by its name in the source, or else by that of its output."""
    op_type: str
    nodes: tuple[str, ...]
    """All nodes of the part. The converted file has none of the values between them."""
    value: str
    relative_error: float | None
    """None for another shape, or NaN."""
    rules: tuple[str, ...] = ()
    """Those of our optimiser that touched the part."""
    remedy: str = ""
    """The flags to try."""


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
    unjudged: tuple[str, ...] = ()
    """Why there is no verdict. Empty if the result is `ok`, and if a difference was found."""
    needed_inputs: tuple[str, ...] = ()
    """With `unjudged`: the inputs that need real values."""
    by_accuracy: bool = False
    """The outputs were held to an accuracy, and not to what rounding explains."""
    location: Location | None = None
    """With `locate`: where the difference begins."""
    layer_errors: tuple[Location, ...] = ()
    """With `locate`, for smaller weights: the error that each layer adds, the largest first."""


@dataclass(frozen=True, kw_only=True)
class Time:
    """What an operator, or one node, takes of a run."""

    name: str
    op_type: str
    nodes: int
    seconds: float
    share: float


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One model's costs."""

    path: str
    load_seconds: float
    peak_bytes: int | None
    """What loading and one run add to a process. None on Windows."""
    median_seconds: float
    runs: int
    operators: tuple[Time, ...]
    nodes: tuple[Time, ...]


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What `profile` finds, on this machine."""

    models: tuple[Timing, ...]
    ratio: float | None
    """The first model's time over the second's: the median of runs taken in turns."""
    inputs: dict[str, tuple[int, ...]] = field(hash=False)
    """The shapes that were fed."""
    runtime: str
    threads: int
    notes: tuple[str, ...]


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


@dataclass(frozen=True)
class RequiredOperators:
    """What `required_operators` finds."""

    config: str
    """The text of the config, for the runtime's `build.py --include_ops_by_config`."""
    missing: tuple[str, ...] = ()
    """With `check`: each operator or type that is needed and that build lacks."""
    warnings: tuple[str, ...] = ()
    """Lines of `check`, or else of `config`, that a build misreads; kernels few sessions miss."""

    def __str__(self) -> str:
        return self.config
