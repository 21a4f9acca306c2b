"""What the functions that convert return. The commands' `--json` prints the same fields."""

from dataclasses import dataclass, field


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
    rounds_input: bool = False
    """Whether the layers that read it also round their input to bytes."""
    reason: str = ""
    """Why the form is wider than the one that was asked for."""


@dataclass(frozen=True, kw_only=True)
class CalibratedLayer:
    """A node of the source that has weights."""

    name: str
    operator: str
    form: str
    """`integer` if it reads and writes bytes, and otherwise how its weights are stored."""
    computes_in_float: bool
    reason: str
    """Why it computes in float, or why its weights are wider than was asked for."""


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """What `calibrate=` has chosen, and measured on the samples that it did not fit to."""

    fitted_samples: int
    checked_samples: int
    relative_error: float | None
    """That of the worst output, as `verify` measures it. None if it is infinite."""
    agreement: float | None
    """The lowest share of same choices, among the outputs that hold labels or scores."""
    layers: tuple[CalibratedLayer, ...]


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
    calibration: Calibration | None = None
    """With `calibrate=`."""
    explanation: Explanation | None = None
    """With `explain=True`."""
    provider: ProviderEstimate | None = None
    """With `provider=`: what it is likely to take of the file."""
