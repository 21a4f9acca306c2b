"""Turn the signals that end a process into an exception, so that its temporary files go."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Each system has only some of these. Ctrl-C raises an exception by itself.
ENDING_NAMES = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGBREAK")
ENDING_SIGNALS = [number for number in signal.Signals if number.name in ENDING_NAMES]


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Leaves alone a signal that is ignored, as under nohup, or that the caller handles."""
    is_main = threading.current_thread() is threading.main_thread()
    taken = [
        number
        for number in ENDING_SIGNALS
        if is_main and signal.getsignal(number) == signal.SIG_DFL
    ]
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        if not received:  # A second signal must not cut the clean-up short.
            received.append(number)
            sys.exit(128 + number)

    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:  # Exit also if the exception was swallowed, or replaced by another.
            sys.exit(128 + received[0])
