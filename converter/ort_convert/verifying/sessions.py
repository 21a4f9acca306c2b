"""Load models, and keep the progress alive while the runtime works."""

from pathlib import Path

from ort_convert.results import Progress
from ort_convert.runtime import runner
from ort_convert.streams.source import StrPath
from ort_convert.verifying.running import Run


class Sessions:
    def __init__(self, library: StrPath | None, on_progress: Progress | None) -> None:
        self.library, self.on_progress = library, on_progress
        self.latest = ("loading", 0.0)

    def report(self, stage: str, share: float) -> None:
        self.latest = (stage, share)
        if self.on_progress:
            self.on_progress(stage, share)

    def load(
        self, path: Path, kind: str, data: bytes | None = None, optimizes: bool = False, **more: str
    ) -> Run:
        entries = {f"session.{k}": v for k, v in {"load_model_format": kind, **more}.items()}
        return runner(
            path, self.library, optimizes, data, lambda: self.report(*self.latest), **entries
        )
