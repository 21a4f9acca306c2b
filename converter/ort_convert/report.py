"""What a conversion returns."""

from dataclasses import dataclass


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
    """Why `convert_all` wrote nothing for this model. The other verbs raise instead."""
