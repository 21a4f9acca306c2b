"""Load models, and keep the progress alive while the runtime works."""

from pathlib import Path

from ort_convert.examining.verifying.running import Run
from ort_convert.graph.streams.source import StrPath
from ort_convert.results import Progress
from ort_convert.running.session import Setup, runner


class Sessions:
    def __init__(self, library: StrPath | None, on_progress: Progress | None) -> None:
        self.library, self.on_progress = library, on_progress
        self.latest = ("loading", 0.0)

    def report(self, stage: str, share: float) -> None:
        self.latest = (stage, share)
        if self.on_progress:
            self.on_progress(stage, share)

    def load(
        self,
        path: Path,
        kind: str,
        data: bytes | None = None,
        optimizes: bool = False,
        save_to: Path | None = None,
    ) -> Run:
        setup = Setup(path, kind, self.library, optimizes)
        return runner(setup, data, save_to, lambda: self.report(*self.latest))
