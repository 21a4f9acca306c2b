"""Let long loops tell a progress bar how far they are, from however deep they run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Progress = Callable[[str, float], None]  # Gets a stage's name, and the share of it that is done.
T = TypeVar("T")
ONE_WEIGHT = "a large weight"  # This stage is shown only when no other makes progress.
FEW = 16  # A loop of so few steps is not worth a bar.

listener: ContextVar[Progress | None] = ContextVar("listener", default=None)


@contextmanager
def listening(on_progress: Progress | None) -> Iterator[None]:
    """Report progress to this function, or if it is None, to the one that listens already."""
    token = listener.set(on_progress or listener.get())
    try:
        yield
    finally:
        listener.reset(token)


def report_progress(stage: str, share: float) -> None:
    if on_progress := listener.get():
        on_progress(stage, share)


def with_progress(items: Sequence[T], stage: str) -> Iterable[T]:
    """The items. Iterating over them reports the share that is done."""
    return _reporting(items, stage) if len(items) > FEW and listener.get() else items


def _reporting(items: Sequence[T], stage: str) -> Iterator[T]:
    for done, item in enumerate(items):
        report_progress(stage, done / len(items))
        yield item
