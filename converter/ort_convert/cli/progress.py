"""A progress bar, on a terminal only."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ort_convert.graph.streams.progress import ONE_WEIGHT, Progress, listening

QUIET_SECONDS = 0.5  # Shorter work gets no bar, and does not pay for importing rich.
SECONDS_PER_FRAME = 0.1


@contextmanager
def progress_bar(shows_each_call: bool = False) -> Iterator[Progress | None]:
    """Gives a function that shows a stage and its share that is done. None without a terminal."""
    last_stage = time.monotonic()
    due, bar = last_stage + QUIET_SECONDS, None

    def show(stage: str, share: float) -> None:
        nonlocal bar, due, last_stage
        now = time.monotonic()
        if stage != ONE_WEIGHT:
            last_stage = now
        is_early = now < due or (stage == ONE_WEIGHT and now < last_stage + QUIET_SECONDS)
        if is_early and not shows_each_call:
            return
        if bar is None:
            from rich.console import Console
            from rich.progress import Progress as Bar

            # The bar has no thread of its own, since workers may be forked while it is up.
            bar = Bar(console=Console(stderr=True), transient=True, auto_refresh=False)
            stack.enter_context(bar).add_task(stage, total=1)
        bar.update(bar.task_ids[0], description=stage, completed=share, refresh=True)
        due = time.monotonic() + SECONDS_PER_FRAME

    with ExitStack() as stack:
        yield show if sys.stderr.isatty() else None


@contextmanager
def following_stages() -> Iterator[Progress | None]:
    """A progress bar that shows whatever the library reports."""
    with progress_bar() as show, listening(show):
        yield show
