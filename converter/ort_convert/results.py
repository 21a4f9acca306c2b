"""What the public functions return. The commands' `--json` prints the same fields."""

from collections.abc import Callable
from dataclasses import dataclass, field

Progress = Callable[[str, float], None]  # Gets a stage's name, and the share of it that is done.


@dataclass(frozen=True)
class Partition:
    node_count: int
    multiply_adds: int


@dataclass(frozen=True)
class Refusal:
    """The nodes of one operator that are left to the CPU for one reason."""

    op_type: str
    kind: str
    reason: str
    remedy: str | None
    node_count: int
    multiply_adds: int
    first_node: str


@dataclass(frozen=True)
class ProviderEstimate:
    """docs/inspecting.md describes each field."""

    name: str
    node_count: int
    supported_node_count: int
    multiply_add_share: float | None
    partitions: tuple[Partition, ...]
    refusals: tuple[Refusal, ...]
    note: str = "An estimate from the provider's operator list and conditions: no device is asked."


@dataclass(frozen=True, kw_only=True)
class StoredWeight:
    """How `weights=` has stored one float tensor."""

    name: str
    """In the source."""
    layers: tuple[str, ...]
    """The nodes of the source that read it."""
    form: str
    """`int4`, `int8`, `float16` or `float32`."""
    stored_bytes: int
    relative_error: float
    """The RMS change of its numbers, over their RMS."""
    reason: str = ""
    """Why the form is wider than the one that was asked for."""


@dataclass(frozen=True, kw_only=True)
class Obstacle:
    """Why a rule gave up on nodes whose pattern it had recognised."""

    rule: str
    reason: str
    node_count: int
    first_node: str
    remedy: str
    """What would help; empty if nothing is known to."""


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """What a conversion has changed, and what it has left."""

    operators_before: dict[str, int] = field(hash=False)
    operators_after: dict[str, int] = field(hash=False)
    weight_bytes_before: int
    weight_bytes_after: int
    left: tuple[Obstacle, ...]


@dataclass(frozen=True, kw_only=True)
class Report:
    """The outcome of converting one model."""

    source: str | None
    """The path that was read; None for a model in memory."""
    destination: str
    source_bytes: int = 0
    output_bytes: int = 0
    exact: bool = False
    """`to_ort`: the source can be restored. `to_onnx`: it was restored, not lifted."""
    format_version: int | None = None
    """The ORT format version that was written."""
    oldest_runtime: str | None = None
    """The oldest ONNX Runtime release that runs the file on the CPU; None if none is known to."""
    warnings: tuple[str, ...] = ()
    sha256: str | None = None
    """Of the output. Only `convert_all` spends the time on it."""
    error: str | None = None
    """Why `convert_all` wrote nothing for this model. The other functions raise instead."""
    supplement_bytes: int = 0
    """The part of `output_bytes` that only serves to restore the source."""
    nodes_before: int = 0
    """`to_ort`: the nodes of the source, those in subgraphs included."""
    nodes_after: int = 0
    optimizations: dict[str, int] = field(default_factory=dict, hash=False)
    """How often each of our rules has fired."""
    side_files: tuple[str, ...] = ()
    """`to_ort`: the files of external data that were read."""
    unchanged: bool = False
    """`to-ort --update` found the output current, and left it."""
    notes: tuple[str, ...] = ()
    """Advice, such as the release to name for a faster file."""
    traces_left_out: int = 0
    """The exporter's stack traces and paths that the file lacks, or that did not come back."""
    weights: tuple[StoredWeight, ...] = ()
    """With `weights=`: each float tensor that was large enough to consider."""
    explanation: Explanation | None = None
    """With `explain=True`."""
    provider: ProviderEstimate | None = None
    """With `provider=`: what it is likely to take of the file."""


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
    """What the difference was held to; None if the file's parts were judged in its place.

    Both are of the run that failed, or else differed most.
    """
    input_set: str = ""
    """The name of that run's inputs."""
    judged: bool = True
    """If false, so is `matches`, yet no difference was found: the runs prove nothing about it."""
    relative_error: float | None = None
    """The RMS difference over the output's RMS, across all samples. For floats only."""
    cosine: float | None = None
    """The lowest cosine similarity of any sample."""
    agreement: float | None = None
    """The share of equal labels, or of scores with the same top choice. None for other outputs."""
    worst_sample: str = ""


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
