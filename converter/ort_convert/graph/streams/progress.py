"""Let long loops tell a progress bar how far they are, from however deep they run."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from ort_convert.results import Progress

T = TypeVar("T")
ONE_WEIGHT = "a large weight"  # This stage is shown only while it holds up the others.
FEW = 16  # A loop of no more steps is not worth a bar.

listener: ContextVar["Progress | None"] = ContextVar("listener", default=None)


@contextmanager
def listening(on_progress: "Progress | None") -> Iterator[None]:
    token = listener.set(on_progress or listener.get())
    try:
        yield
    finally:
        listener.reset(token)


def report_progress(stage: str, share: float) -> None:
    if on_progress := listener.get():
        on_progress(stage, share)


def followed(items: Sequence[T], stage: str) -> Iterable[T]:
    on_progress = listener.get()
    return _reporting(items, stage, on_progress) if on_progress and len(items) > FEW else items


def _reporting(items: Sequence[T], stage: str, on_progress: "Progress") -> Iterator[T]:
    for done, item in enumerate(items):
        on_progress(stage, done / len(items))
        yield item
