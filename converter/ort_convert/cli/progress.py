"""Progress bars, on a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from ort_convert.graph.streams.progress import ONE_WEIGHT, listener, listening

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

QUIET_SECONDS = 0.5  # Shorter work gets no bar, and does not pay for importing rich.
SECONDS_PER_FRAME = 0.1


@contextmanager
def counting_models(total: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each model. A single model shows its stages instead."""
    if total < 2 or not sys.stderr.isatty():
        with following_stages():
            yield lambda: None
        return
    from rich.progress import MofNCompleteColumn

    with _bar(MofNCompleteColumn()) as bar:
        task = bar.add_task("converting", total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)


@contextmanager
def following_stages() -> Iterator[Callable[[str, float], None] | None]:
    """Show what the library reports. Gives the function that takes a stage and its share."""
    due = last_stage = time.monotonic()
    due += QUIET_SECONDS
    bar: Progress | None = None

    def show(stage: str, share: float) -> None:
        nonlocal bar, due, last_stage
        now = time.monotonic()
        if stage != ONE_WEIGHT:
            last_stage = now
        elif now < last_stage + QUIET_SECONDS:
            return
        if now < due:
            return
        if bar is None:
            bar = stack.enter_context(_bar())
            bar.add_task(stage, total=1)
        bar.update(bar.task_ids[0], description=stage, completed=share, refresh=True)
        due = time.monotonic() + SECONDS_PER_FRAME

    with ExitStack() as stack, listening(show if sys.stderr.isatty() else None):
        yield listener.get()


def _bar(*more: "ProgressColumn") -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    columns = (*Progress.get_default_columns(), *more)
    # No refresh thread: the workers are forked while the bar is up.
    return Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
